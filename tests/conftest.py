"""Fixtures of the system tests, which drive the `veroce` binary as an ordinary user.

def test_two_hosts(make_lab):
    lab = make_lab("routed", 4, "500mbit")
    lab.netlab("loss", 2)
    server = lab.b.start("veroce", "run", "--", "ib_write_bw")
    server.wait_for_port(18515)
    assert "BW average" in lab.a.run("veroce", "run", "--", "ib_write_bw", lab.b.address).stdout
    server.wait()
"""

import contextlib
import os
import shutil
import signal
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from support import REPOSITORY, Host, Lab
from support.hosts import Word
from support.namespaces import lone_host, two_hosts
from support.placements import Placement, place


def pytest_configure() -> None:
    # So that `timeout` and CI runners, like Ctrl-C, leave no namespace or process behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--exhaustive", action="store_true", help="also run the tests that CI has no time for")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not config.getoption("exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


@contextlib.contextmanager
def _open_directory(mode: int) -> Iterator[Path]:
    # pytest's own temporary directories are closed to other users.
    with tempfile.TemporaryDirectory(prefix="veroce-test-") as name:
        os.chmod(name, mode)
        yield Path(name)


@pytest.fixture(scope="session")
def veroce() -> Iterator[Path]:
    """The binary under test ($TEST_VEROCE, or the debug build), copied where anyone can run it."""
    target = Path(os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target"))
    built = Path(os.environ.get("TEST_VEROCE", target / "debug/veroce"))
    if not built.is_file():
        pytest.exit(f"{built} is missing: run `cargo build`, or set TEST_VEROCE", returncode=2)
    with _open_directory(0o755) as directory:
        yield Path(shutil.copy(built, directory / "veroce"))


@pytest.fixture
def directory() -> Iterator[Path]:
    """An empty directory that anyone may write, in which the test's commands start."""
    with _open_directory(0o1777) as path:
        yield path


@pytest.fixture
def local(veroce: Path, directory: Path) -> Iterator[Host]:
    """This machine itself, for commands that open no device. Needs no root."""
    with contextlib.closing(Host(veroce, directory)) as this:
        yield this


@pytest.fixture
def host(veroce: Path, directory: Path) -> Iterator[Host]:
    """One host in a namespace of its own: loopback, and eth0 with the default route."""
    with lone_host(veroce, directory) as alone:
        yield alone


@pytest.fixture
def make_lab(veroce: Path, directory: Path) -> Iterator[Callable[..., Lab]]:
    """Takes the arguments of `netlab up`, and `mtu=`; gives a lab with hosts `a` and `b`."""
    with contextlib.ExitStack() as labs:

        def make(*shape: Word, mtu: int = 9000) -> Lab:
            return labs.enter_context(two_hosts(veroce, directory, *shape, mtu=mtu))

        yield make


@pytest.fixture
def placement(request: pytest.FixtureRequest, make_lab: Callable[..., Lab]) -> Placement:
    """Takes a name from `support.placements` as its indirect parameter."""
    return place(request.param, lambda: request.getfixturevalue("host"), make_lab)
