"""Builds the tests' C programs, once each, and lists their cases."""

import functools
import re
import subprocess
from pathlib import Path

from .needs import REPOSITORY, need, need_programs

SOURCES = REPOSITORY / "tests/testing"


def cases_in(source: Path, before: str | None = None) -> list[str]:
    """The names of a file's cases, or of those that come before a remark in it."""
    text = source.read_text()
    return re.findall(r"^CASE\((\w+)\)", text[: text.index(before)] if before else text, re.M)


@functools.cache
def build_verbs_cases(veroce: Path) -> Path:
    """Compiles tests/verbs, against rdma-core's own headers and library."""
    need_programs("cc")
    need(Path("/usr/include/infiniband/verbs.h").exists(), "libibverbs-dev")
    program = veroce.with_name("verbs-cases")
    sources = sorted((REPOSITORY / "tests/verbs").glob("*.c"))
    subprocess.run(["cc", "-O1", "-g", "-pthread", *sources, "-o", program, "-libverbs"], check=True)
    return program


@functools.cache
def build(veroce: Path, name: str) -> Path:
    need_programs("cc")
    need(Path("/usr/include/rdma/rdma_cma.h").exists(), "librdmacm-dev")
    program = veroce.with_name(name)
    command = [
        "cc",
        "-g",
        str(SOURCES / f"{name}.c"),
        "-o",
        str(program),
        "-libverbs",
        "-lrdmacm",
        "-pthread",
    ]
    subprocess.run(command, check=True)
    return program
