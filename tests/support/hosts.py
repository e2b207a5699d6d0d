"""Runs commands on a host, which is a network namespace or this machine, as an ordinary user."""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from .needs import SYSTEM_PATH

NOBODY = 65534
TIMEOUT_SECONDS = 60.0

Word = str | int | Path


@dataclass(frozen=True)
class Result:
    command: str
    returncode: int
    stdout: str
    stderr: str

    def __str__(self) -> str:
        return f"$ {self.command}\n{self.stdout}{self.stderr}[status {self.returncode}]"


class Process:
    """A running command. Its output goes to files, so it never blocks on a full pipe."""

    def __init__(self, wrapper: Sequence[str], words: Sequence[str], env: Mapping[str, str], cwd: Path):
        self.command = shlex.join(words)
        self._stdout = tempfile.TemporaryFile("ab+")  # noqa: SIM115
        self._stderr = tempfile.TemporaryFile("ab+")  # noqa: SIM115
        self._child = subprocess.Popen(
            [*wrapper, *words],
            stdin=subprocess.DEVNULL,
            stdout=self._stdout,
            stderr=self._stderr,
            env=env,
            cwd=cwd,
            start_new_session=True,
        )
        self.pid = self._child.pid

    @property
    def stdout(self) -> str:
        return _contents(self._stdout)

    @property
    def stderr(self) -> str:
        return _contents(self._stderr)

    @property
    def running(self) -> bool:
        return self._child.poll() is None

    def signal(self, number: int) -> None:
        self._child.send_signal(number)

    def wait(self, timeout: float = TIMEOUT_SECONDS, check: bool = True) -> Result:
        try:
            self._child.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {timeout} s:\n{self.kill()}") from None
        result = self._result()
        assert not check or result.returncode == 0, str(result)
        return result

    def wait_until(self, ready: Callable[[], object], what: str, timeout: float = TIMEOUT_SECONDS) -> None:
        """Waits for `ready()`, and fails at once if the command ends first."""
        deadline = time.monotonic() + timeout
        while True:
            running = self.running
            if ready():
                return
            assert running, f"ended before {what}:\n{self._result()}"
            assert time.monotonic() < deadline, f"{timeout} s passed before {what}:\n{self.kill()}"
            time.sleep(0.005)

    def wait_for_output(self, text: str, timeout: float = TIMEOUT_SECONDS) -> None:
        self.wait_until(lambda: text in self.stdout or text in self.stderr, f"printing {text!r}", timeout)

    def wait_for_port(self, port: int, protocol: str = "tcp", timeout: float = TIMEOUT_SECONDS) -> None:
        """Waits until something on this command's host listens on a "tcp" or "udp" port."""
        self.wait_until(lambda: self._listening(port, protocol), f"listening on {protocol} {port}", timeout)

    def kill(self) -> Result:
        """Kills the command, with the children that stayed in its process group."""
        if self.running:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self._child.wait()
        return self._result()

    def close(self) -> None:
        self.kill()
        self._stdout.close()
        self._stderr.close()

    def _result(self) -> Result:
        return Result(self.command, self._child.returncode, self.stdout, self.stderr)

    def _listening(self, port: int, protocol: str) -> bool:
        state = {"tcp": "0A", "udp": "07"}[protocol]
        with contextlib.suppress(OSError):
            # Until `ip netns exec` has done its work, the tables are those of the wrong host.
            if Path(f"/proc/{self.pid}/comm").read_text() == "ip\n":
                return False
            for table in (protocol, protocol + "6"):
                rows = map(str.split, Path(f"/proc/{self.pid}/net/{table}").read_text().splitlines())
                if any(row[1].endswith(f":{port:04X}") and row[3] == state for row in rows):
                    return True
        return False


@dataclass
class Host:
    """Commands start in `directory`, which is also their HOME, with `veroce` on their PATH."""

    veroce: Path
    directory: Path
    namespace: str | None = None
    address: str = "127.0.0.1"
    address6: str = "::1"
    _processes: list[Process] = field(default_factory=list)

    def start(self, *words: Word, env: Mapping[str, str] | None = None, root: bool = False) -> Process:
        """Starts a command, which is killed when the test ends."""
        wrapper = ["ip", "netns", "exec", self.namespace] if self.namespace else []
        if os.geteuid() == 0 and not root:
            wrapper += ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        base = {"PATH": f"{self.veroce.parent}:{SYSTEM_PATH}", "HOME": str(self.directory), "LANG": "C.UTF-8"}
        process = Process(wrapper, [str(word) for word in words], {**base, **(env or {})}, self.directory)
        self._processes.append(process)
        return process

    def run(
        self,
        *words: Word,
        env: Mapping[str, str] | None = None,
        root: bool = False,
        check: bool = True,
        timeout: float = TIMEOUT_SECONDS,
    ) -> Result:
        """Runs a command to its end. With `check`, a status other than 0 fails the test."""
        return self.start(*words, env=env, root=root).wait(timeout, check)

    def close(self) -> None:
        while self._processes:
            self._processes.pop().close()


def _contents(file: IO[bytes]) -> str:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")
