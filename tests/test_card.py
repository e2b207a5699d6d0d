"""What programs expect of a card and its kernel. Each program in tests/card opens with its rule."""

import re
import subprocess
from pathlib import Path

import pytest
from support import REPOSITORY, need, need_programs

SOURCES = REPOSITORY / "tests/card"
CASES = sorted(source.stem for source in SOURCES.glob("*.c"))


def build(veroce, case):
    """A line `// cc: FLAGS` in a case gives it compiler flags."""
    need_programs("cc")
    need(Path("/usr/include/rdma/rdma_cma.h").exists(), "librdmacm-dev")
    source, program = SOURCES / f"{case}.c", veroce.with_name(case)
    flags = " ".join(re.findall(r"^// cc: (.*)", source.read_text(), re.M)).split()
    command = ["cc", "-g", "-O1", *flags, source, "-o", program, "-libverbs", "-lrdmacm", "-pthread"]
    subprocess.run(command, check=True)
    return program


@pytest.mark.parametrize("case", CASES)
def test_case(host, veroce, case):
    # As root, since some change their network or their user.
    host.run("veroce", "run", "--", build(veroce, case), env={"CASE_OWN_NETWORK": "1"}, root=True, timeout=30)


def test_memory_that_goes_away_on_rocev2(host, veroce):
    host.run("veroce", "run", "--protocol", "rocev2", "--", build(veroce, "own_fault_handler"), timeout=30)


@pytest.mark.exhaustive
@pytest.mark.parametrize("datapath", ["udp", "packet"])
def test_a_stopped_peer_with_a_key(host, veroce, datapath):
    host.run("veroce", "keygen", "key", root=True)
    options = ("--key-file", "key", "--datapath", datapath)
    host.run("veroce", "run", *options, "--", build(veroce, "stopped_peer"), root=True, timeout=30)


def test_a_limit_on_file_size_names_itself(host, veroce):
    # Standard error is a file too, and must hold the message.
    command = ("veroce", "run", "--", "prlimit", "--fsize=340", build(veroce, "peer_ends_while_connecting"))
    host.start(*command).wait_for_output("ulimit -f", timeout=10)


def test_a_message_does_not_pass_the_limit_on_file_size(host, veroce):
    program = build(veroce, "read_depth")
    assert "veroce: error" in host.run("veroce", "run", "--", program).stderr
    host.run("veroce", "run", "--", "prlimit", "--fsize=0", program)


@pytest.mark.parametrize("case", ["peer_ends_while_connecting", "no_descriptor_left"])
def test_case_with_a_key(host, veroce, case):
    host.run("veroce", "keygen", "key")
    host.run("veroce", "run", "--key-file", "key", "--", build(veroce, case), timeout=30)


@pytest.mark.parametrize(
    "case", ["quick_events", "two_events", "stopped_peer", "unmapped_region", "peer_ends", "closed_streams"]
)
def test_case_over_udp(host, veroce, case):
    host.run("veroce", "run", "--shared-memory", "off", "--", build(veroce, case), root=True, timeout=30)
