"""What the tests of the connection manager and of Soft-RoCE share: its programs, and how to pair them."""

import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from support import REPOSITORY, Process, Result, need, need_programs
from support.cases import cases_in

SOURCES = REPOSITORY / "tests/cm"
# How a client fails when it starts before its server listens. Nothing else is tried again.
TOO_EARLY = re.compile(
    r"nothing listens on that port|Couldn't connect to|REJECTED, error:? 8\b|UNREACHABLE, error: 1\b"
    r"|(rdma_|r)connect: Connection refused"
)


@dataclass(frozen=True)
class Program:
    """The two command lines, in which {} is the server's address, and what the client prints at the end."""

    server: str
    client: str
    success: str


PROGRAMS = {
    "rping": Program(
        "rping -s -a {} -V -S 9000 -C 50", "rping -c -a {} -V -v -S 9000 -C 50", "rdma-ping-49:"
    ),
    "rping-own-qp": Program("rping -s -a {} -V -q -C 5", "rping -c -a {} -V -v -q -C 5", "rdma-ping-4:"),
    "ucmatose": Program("ucmatose -b {} -C 50", "ucmatose -s {} -C 50", "return status 0"),
    "udaddy": Program("udaddy -b {}", "udaddy -s {}", "return status 0"),
    "rdma_client": Program("rdma_server -s {}", "rdma_client -s {}", "rdma_client: end 0"),
}


def build_cases(directory: Path) -> Path:
    """Compiles tests/cm, against rdma-core's own headers and libraries."""
    need_programs("cc")
    need(Path("/usr/include/rdma/rdma_cma.h").exists(), "librdmacm-dev")
    program = directory / "cm-cases"
    sources = [*sorted(SOURCES.glob("*.c")), REPOSITORY / "tests/verbs/harness.c"]
    if not program.exists():
        subprocess.run(["cc", "-g", "-pthread", *sources, "-o", program, "-lrdmacm", "-libverbs"], check=True)
    return program


def event_cases() -> list[str]:
    """The cases of events.c that hold for any librdmacm."""
    return cases_in(SOURCES / "events.c", before="about veroce alone")


def converse(server: Process, start_client: Callable[[], Process]) -> tuple[Result, Result]:
    """Runs a client against a server that gives no sign of listening. Both must succeed."""
    results: list[Result] = []

    def was_heard() -> bool:
        results.append(last := start_client().wait(check=False))
        return last.returncode == 0 or not TOO_EARLY.search(last.stdout + last.stderr)

    try:
        server.wait_until(was_heard, "a client was heard")
        assert results[-1].returncode == 0
        return results[-1], server.wait()
    except AssertionError as error:
        raise AssertionError("\n".join(map(str, [error, *results[-1:], server.kill()]))) from None
