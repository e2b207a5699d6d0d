"""Skips a test for want of something, with the reason. In CI the same want is a failure."""

import os
import shutil
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def need(condition: object, what: str) -> None:
    if condition:
        return
    if os.environ.get("CI") == "true":
        pytest.fail(f"needs {what}, and CI skips nothing", pytrace=False)
    pytest.skip(f"needs {what}")


def need_root() -> None:
    need(os.geteuid() == 0, "root, to make network namespaces")


def need_programs(*names: str) -> None:
    path = os.environ.get("PATH", "") + ":" + SYSTEM_PATH
    for name in names:
        need(shutil.which(name, path=path), f"the program {name} (see tools/packages)")
