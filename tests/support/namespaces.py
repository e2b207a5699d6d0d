"""Makes hosts out of network namespaces: one alone, or two joined by tools/netlab."""

import contextlib
import itertools
import os
import signal
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .hosts import Host, Word
from .needs import REPOSITORY, SYSTEM_PATH, need_programs, need_root

_serial = itertools.count()

# The interface leads nowhere: programs such as libfabric merely refuse to use loopback.
_LONE_HOST = """
link set lo up
link add eth0 mtu 9000 type veth peer stub mtu 9000
link set eth0 addrgenmode none
link set stub addrgenmode none
address add 10.79.0.2/24 dev eth0
address add fd79::2/64 dev eth0 nodad
link set stub up
link set eth0 up
route add default via 10.79.0.1
"""


@dataclass(frozen=True)
class Lab:
    name: str
    mtu: int
    a: Host
    b: Host

    def netlab(self, *words: Word) -> str:
        """Runs tools/netlab on this lab, as in `lab.netlab("loss", 2)`."""
        return _run(REPOSITORY / "tools/netlab", *words, NETLAB=self.name, NETLAB_MTU=str(self.mtu))


@contextlib.contextmanager
def lone_host(veroce: Path, directory: Path) -> Iterator[Host]:
    need_root()
    need_programs("ip", "setpriv")
    name = _unique_name()
    host = Host(veroce, directory, name, "10.79.0.2", "fd79::2")
    _run("ip", "netns", "add", name)
    try:
        _run("ip", "-netns", name, "-batch", "-", stdin=_LONE_HOST)
        yield host
    finally:
        _empty(host)
        _run("ip", "netns", "delete", name)


@contextlib.contextmanager
def two_hosts(veroce: Path, directory: Path, *shape: Word, mtu: int) -> Iterator[Lab]:
    need_root()
    need_programs("ip", "setpriv", "ethtool", "nft")
    name = _unique_name()
    a = Host(veroce, directory, f"{name}-a", "10.78.1.2", "fd78:1::2")
    b = Host(veroce, directory, f"{name}-b", "10.78.2.2", "fd78:2::2")
    lab = Lab(name, mtu, a, b)
    try:
        lab.netlab("up", *shape)
        yield lab
    finally:
        _empty(a)
        _empty(b)
        lab.netlab("down")


def _unique_name() -> str:
    return f"veroce{os.getpid()}n{next(_serial)}"


def _empty(host: Host) -> None:
    """Ends what a test left in its own namespace, detached processes too."""
    host.close()
    with contextlib.suppress(AssertionError):
        for pid in _run("ip", "netns", "pids", str(host.namespace)).split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)


def _run(*words: Word, stdin: str = "", **env: str) -> str:
    command = [str(word) for word in words]
    done = subprocess.run(
        command, input=stdin, env={"PATH": SYSTEM_PATH, **env}, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, f"{' '.join(command)}: {done.stderr}"
    return done.stdout
