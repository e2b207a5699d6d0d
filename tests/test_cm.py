"""The connection manager, under rdma-core's programs, perftest -R and the C programs of tests/cm."""

import itertools
import json
import re
from pathlib import Path

import pytest
from rdmacm import PROGRAMS, SOURCES, build_cases, converse, event_cases
from support import need_programs
from support.cases import cases_in
from support.placements import CLEAN, LOSSY, Placement

VALGRIND = [
    *("valgrind", "-q", "--error-exitcode=99", "--fair-sched=yes"),
    *("--leak-check=full", "--show-leak-kinds=definite", "--errors-for-leak-kinds=definite"),
]
FAMILIES = ["address", "address6"]
PERFTEST = [f"ib_{verb}_{kind}" for verb in ("write", "read", "send", "atomic") for kind in ("bw", "lat")]


@pytest.fixture(scope="module")
def cases(veroce):
    return build_cases(veroce.parent)


def run_pair(placement, server, client):
    started = placement.start(placement.server, *server.split())
    return converse(started, lambda: placement.start(placement.client, *client.split()))


def run_program(placement, name, address, listen_on=None):
    program = PROGRAMS[name]
    need_programs(program.client.split()[0])
    results = run_pair(placement, program.server.format(listen_on or address), program.client.format(address))
    assert program.success in results[0].stdout
    return results


def program_runs():
    """Under loss, each protocol takes one address family, and the other too if exhaustive."""
    for where, name, family in itertools.product(CLEAN + LOSSY, PROGRAMS, FAMILIES):
        if where in CLEAN:
            yield pytest.param(where, name, family)
        elif name != "udaddy":
            chosen = FAMILIES[LOSSY.index(where)]
            yield pytest.param(
                where, name, family, marks=[] if family == chosen else [pytest.mark.exhaustive]
            )


@pytest.mark.parametrize(("placement", "name", "family"), program_runs(), indirect=["placement"])
def test_program(placement, name, family):
    for result in run_program(placement, name, getattr(placement.server, family)):
        assert placement.options or "help:" not in result.stderr


def test_a_program_may_send_inline_without_asking(host):
    need_programs("rdma_xclient")
    client, _ = run_pair(Placement(host, host, ()), "rdma_xserver", f"rdma_xclient -s {host.address}")
    assert "end 0" in client.stdout


@pytest.mark.parametrize(
    ("listen_on", "address"),
    [("0.0.0.0", "127.0.0.1"), ("0.0.0.0", "10.79.0.2"), ("::", "::1"), ("::", "10.79.0.2"), ("::1", "::1")],
)
@pytest.mark.parametrize("options", [(), ("--device", "eth0")], ids=["every-device", "one-device"])
def test_wildcard_and_loopback_addresses(host, options, listen_on, address):
    run_program(Placement(host, host, options), "rping", address, listen_on)


@pytest.mark.parametrize(
    ("placement", "command"),
    [
        *(
            pytest.param(where, program, marks=[pytest.mark.exhaustive] if (turn + index) % 2 else [])
            for turn, where in enumerate(CLEAN + LOSSY)
            for index, program in enumerate(PERFTEST)
        ),
        *(
            ("two-hosts", f"ib_send_bw {option}")
            for option in ["-a -n 5", "-b", "-q 16", "-e", "--use-srq", "-c UD"]
        ),
    ],
    indirect=["placement"],
)
def test_perftest(placement, command):
    program, _, options = command.partition(" ")
    need_programs(program)
    command = f"{program} -R -F -n 200 {options}"
    client, _ = run_pair(placement, command, f"{command} {placement.server.address}")
    assert re.search(r"^ \d+ +\d+ +[\d.]", client.stdout, re.M), client


@pytest.mark.parametrize("name", ["rping", "rping-own-qp"])
@pytest.mark.parametrize(
    ("client", "server", "agreed"),
    [("veroce", "veroce", "veroce"), ("veroce", "rocev2", "rocev2"), ("rocev2", "veroce", "rocev2")],
)
def test_the_protocol_is_negotiated(make_lab, directory, name, client, server, agreed):
    lab, program = make_lab("direct"), PROGRAMS[name]
    serve, ask = (command.format(lab.b.address).split() for command in (program.server, program.client))
    listening = lab.b.start("veroce", "run", "--protocol", server, "--pcap", "server.pcap", "--", *serve)
    converse(listening, lambda: lab.a.start("veroce", "run", "--protocol", client, "--", *ask))
    packets = map(
        json.loads, lab.b.run("veroce", "decode", "--json", directory / "server.pcap").stdout.splitlines()
    )
    assert {packet["protocol"] for packet in packets if packet["dest_qp"] != 1} == {agreed}


def test_the_smaller_mtu_is_negotiated(make_lab):
    lab = make_lab("routed")
    lab.b.run("ip", "link", "set", "eth0", "mtu", 1500, root=True)
    run_program(Placement(lab.a, lab.b), "rping", lab.b.address)


@pytest.mark.parametrize("case", [*event_cases(), "what_is_left_out_says_so"])
def test_events_are_clean_under_valgrind(host, cases, case):
    need_programs("valgrind")
    host.run("veroce", "run", "--", *VALGRIND, cases, case, env={"ADDRESS": host.address})


def test_a_wildcard_listener_has_one_backlog(host, cases):
    host.run(
        "veroce", "run", "--", cases, "a_wildcard_listener_has_one_backlog", env={"ADDRESS": host.address}
    )


@pytest.mark.parametrize("case", cases_in(SOURCES / "portability.c"))
def test_what_linux_refuses_works_but_is_reported_and_fails_under_a_profile(host, cases, case):
    def run(*options, **env):
        env["ADDRESS"] = host.address
        return host.start("veroce", "run", *options, "--", cases, case, env=env)

    host.run("ip", "route", "del", "default", root=True)
    assert "Linux" not in run(LENIENT="1").wait().stderr
    run("--profile", "rxe").wait()
    checked = run("--check=portability", LENIENT="1").wait(check=False)
    reported = re.findall(r"error: check portability: .*\n.* in (\w+):", checked.stderr)
    assert (checked.returncode, reported) == (66 if reported else 0, checked.stdout.split()), checked


def start_server(placement, cases):
    server = placement.start(placement.server, cases, "serve", env={"ADDRESS": placement.server.address})
    server.wait_for_output("listening")
    return server


def provoke_faults(placement, cases):
    return placement.start(
        placement.client, cases, "provoke_faults", env={"ADDRESS": placement.server.address}
    ).wait()


@pytest.mark.parametrize("placement", CLEAN, indirect=True)
def test_faults_are_reported_and_explained(placement, cases):
    server = start_server(placement, cases)
    assert f"{placement.server.address}:7501" in provoke_faults(placement, cases).stderr
    server.wait()


def test_connections_leave_memory_and_descriptors_flat(host, cases):
    output = host.run(
        "veroce", "run", "--", cases, "churn", env={"ADDRESS": host.address}, timeout=300
    ).stdout
    descriptors, kib, later_descriptors, later_kib = map(int, output.split())
    assert later_descriptors == descriptors
    # Over 10,000 connections, this is under 100 bytes each.
    assert later_kib - kib < 900


@pytest.mark.parametrize("placement", ["two-hosts"], indirect=True)
def test_a_flood_of_requests_leaves_memory_bounded(placement, cases):
    server = start_server(placement, cases)
    script = (SOURCES / "flood.py").read_text()

    def flood(first, count, burst=50):
        return placement.client.start(
            "/usr/bin/python3", "-c", script, placement.server.address, 7500, first, count, burst
        )

    def resident_kib():
        return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1])

    flood(1, 10_000).wait()
    before = resident_kib()
    flood(100_000, 50_000).wait()
    # A request that was kept would take over 500 bytes: 25 MB in all.
    assert resident_kib() - before < 3_000
    # Slowly enough for the server to keep up: with its queue full, a request gets in only by luck.
    flooding = flood(1_000_000, 10_000_000, burst=5)
    flooding.wait_for_output("flooding")
    provoke_faults(placement, cases)
    server.wait()


@pytest.mark.parametrize("client", [("--device", "127.0.2.1"), ()], ids=["own-address", "default"])
def test_a_server_on_the_address_of_the_hosts_name_is_reached(host, client):
    server = host.start("veroce", "run", "--device", "127.0.1.1", "--", "rping", "-s", "-C", 1)
    server.wait_for_port(4791, "udp")
    converse(
        server, lambda: host.start("veroce", "run", *client, "--", "rping", "-c", "-C", 1, "-a", "127.0.1.1")
    )


def test_a_low_port_needs_privilege(host):
    refused = host.run("veroce", "run", "--", "rping", "-s", "-p", 1023, check=False, timeout=10)
    assert "Permission denied" in refused.stderr and "CAP_NET_BIND_SERVICE" in refused.stderr


@pytest.mark.exhaustive
def test_a_connection_costs_the_same_among_many(host, cases):
    need_programs("valgrind")

    def instructions(count):
        counter = ["valgrind", "--tool=cachegrind", "--cache-sim=no", "--fair-sched=yes"]
        env = {"ADDRESS": host.address, "COUNT": str(count)}
        report = host.run("veroce", "run", "--", *counter, cases, "many_at_once", env=env, timeout=300).stderr
        return int(re.findall(r"I +refs: +([\d,]+)", report)[-1].replace(",", "")) / count

    # The tables are trees, and a longer run repeats more messages: together those add up to half.
    assert instructions(1000) < 2 * instructions(100)
