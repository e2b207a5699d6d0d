"""The C ABI, driven by the C programs in tests/verbs, which are built against rdma-core's own headers."""

import os
import re
from pathlib import Path

import pytest
from support import REPOSITORY, need, need_programs
from support.cases import build_verbs_cases, cases_in
from support.placements import CLEAN, LOSSY

SOURCES = REPOSITORY / "tests/verbs"
VALGRIND = [
    *("valgrind", "-q", "--error-exitcode=99", "--fair-sched=yes"),
    *("--leak-check=full", "--show-leak-kinds=definite", "--errors-for-leak-kinds=definite"),
]
EXPLAINED = {
    "a_transition_lacks_an_attribute": "IBV_QP_ACCESS_FLAGS",
    "a_write_passes_its_bound": "rkey",
    "a_datagram_too_long_for_its_buffer_is_dropped": "40 more bytes",
    "a_queue_of_another_xrc_domain_is_out_of_reach": "ibv_get_srq_num",
}
NEEDS_A_LINK = "the_port_follows_the_link"
ORDERING = ["last_byte", "flag_write", "empty_write_with_immediate", "atomic_write"]


def cases_of(*files):
    return [name for file in files for name in cases_in(SOURCES / file)]


ONE_PROCESS = [case for case in cases_of("device.c", "memory.c", "queues.c") if case != NEEDS_A_LINK]
ONE_PROCESS += ["a_file_names_an_xrc_domain_for_every_context", "a_custom_allocator_gives_declines_or_fails"]


@pytest.fixture(scope="module")
def cases(veroce):
    return build_verbs_cases(veroce)


def run_both(placement, *words):
    for name in ("there", "back"):
        os.mkfifo(placement.client.directory / name)
        os.chmod(placement.client.directory / name, 0o666)
    second = placement.start(placement.server, *words, "second")
    first = placement.start(placement.client, *words, "first").wait(check=False)
    assert first.returncode == 0, f"{first}\n{second.kill()}"
    assert first.stderr + second.wait().stderr == ""


@pytest.mark.parametrize("case", ONE_PROCESS)
def test_case_is_clean_under_valgrind(host, cases, case):
    need_programs("valgrind")
    # A forked child has lost its parent's threads, and so whatever they held.
    leaks = ["--leak-check=no"] if "fork" in case else []
    host.run("veroce", "run", "--", *VALGRIND, *leaks, cases, case)


@pytest.mark.parametrize("case", ["threads_share_a_qp", "a_forked_child_opens_its_own_device"])
def test_case_at_full_speed(host, cases, case):
    assert host.run("veroce", "run", "--", cases, case).stderr == ""


def test_arguments_are_judged_as_by_linux(host, cases):
    for case in cases_of("arguments.c"):
        host.run("veroce", "run", "--", cases, case)
    host.run("veroce", "run", "--protocol", "rocev2", "--", cases, "a_query_gives_the_psns_that_come_next")


@pytest.mark.parametrize(
    "way",
    [
        "shared-memory",
        "encrypted",
        *(pytest.param(way, marks=pytest.mark.exhaustive) for way in ["udp", "rocev2"]),
    ],
)
def test_xrc_and_the_other_extensions(host, cases, way):
    host.run("veroce", "keygen", "key")
    options = {
        "shared-memory": [],
        "udp": ["--shared-memory", "off"],
        "rocev2": ["--protocol", "rocev2"],
        "encrypted": ["--shared-memory", "off", "--key-file", "key"],
    }[way]
    for case in cases_of("xrc.c", "extensions.c"):
        host.run("veroce", "run", *options, "--", cases, case)


@pytest.mark.parametrize("placement", CLEAN, indirect=True)
def test_a_receiver_acknowledges_before_it_ends_abruptly(placement, cases):
    run_both(placement, cases, "the_receiver_skips_its_exit_handlers")


@pytest.mark.parametrize("placement", ["two-hosts"], indirect=True)
def test_transfers_are_clean_under_valgrind(placement, cases):
    need_programs("valgrind")
    run_both(placement, *VALGRIND, cases, "rc_sizes")


@pytest.mark.parametrize(
    ("placement", "case"),
    [(where, case) for where in CLEAN for case in cases_of("transfers.c", "event_loop.c")]
    + [(where, case) for where in LOSSY for case in ["rc_sizes", "xrc_sizes", *ORDERING]],
    indirect=["placement"],
)
def test_transfers(placement, cases, case):
    run_both(placement, cases, case)


def test_port_events_follow_the_link(host, cases):
    watcher = host.start("veroce", "run", "--", cases, NEEDS_A_LINK)
    watcher.wait_for_output("active\n")
    host.run("ip", "link", "set", "stub", "down", root=True)
    watcher.wait_for_output("down\n")
    host.run("ip", "link", "set", "stub", "up", root=True)
    assert watcher.wait().stdout == "active\ndown\nactive\n"


@pytest.mark.parametrize("case", EXPLAINED)
def test_a_failure_is_explained_once(host, cases, case):
    assert host.run("veroce", "run", "--", cases, case).stderr.count(EXPLAINED[case]) == 1
    assert host.run("veroce", "run", "--", cases, case, env={"VEROCE_QUIET": "1"}).stderr == ""


@pytest.mark.parametrize("case", ["the_inline_limit_is_found_by_trying", "what_is_left_out_says_so"])
def test_probing_is_met_with_silence(host, cases, case):
    assert host.run("veroce", "run", "--", cases, case).stderr == ""


def test_every_limit_names_itself(host, cases):
    said = host.run("veroce", "run", "--", cases, "reported_limits_hold_exactly").stderr
    for limit in ["scatter-gather", "completion queue entries", "65536 protection domains", "bytes inline"]:
        assert limit in said


@pytest.mark.parametrize("name", ["libibverbs.so.1", "librdmacm.so.1"])
def test_every_symbol_of_rdma_core_is_exported_with_its_version(local, name):
    def exports(library, at="@@"):
        return set(re.findall(rf" (\w+){at}(\w\S+)", local.run("nm", "-D", "--defined-only", library).stdout))

    need_programs("nm")
    # VEROCE_TEST_RDMA_CORE names the prefix of another release to hold to the same standard.
    theirs = next(Path(os.environ.get("VEROCE_TEST_RDMA_CORE", "/usr")).glob(f"lib/**/{name}"), None)
    need(theirs, f"rdma-core's {name}")
    local.run("veroce", "env", "--library-dir", "lib")
    assert len(exports(theirs)) > 60
    assert exports(theirs) - exports(f"lib/{name}", "@@?") == set()
