"""Interoperation with Linux Soft-RoCE, which tools/rxe-peer boots in a virtual machine."""

import contextlib
import os
import platform
import random
import re
import subprocess
from dataclasses import dataclass

import pytest
from rdmacm import PROGRAMS, SOURCES, build_cases, converse, event_cases
from support import REPOSITORY, Host, need, need_programs, need_root
from support.cases import build_verbs_cases, cases_in

SCRIPT = REPOSITORY / "tools/rxe-peer"
NAMESPACE = f"veroce{os.getpid()}rxe"
ADDRESSES = {4: ("10.77.0.1", "10.77.0.2"), 6: ("fd77::1", "fd77::2")}
GIDS = {4: (0, 1), 6: (1, 2)}
ROCEV2 = ("--protocol", "rocev2")
# Who serves, and the IP version. CI has each of both once.
LINKS = [
    "veroce-6",
    "linux-4",
    *(pytest.param(it, marks=pytest.mark.exhaustive) for it in ("veroce-4", "linux-6")),
]
VERBS = ["write", "read", "send", "atomic"]


@pytest.fixture(scope="module")
def guest():
    need_root()
    need(platform.machine() == "x86_64", "an x86-64 machine, whose programs the guest runs")
    need_programs("qemu-system-x86_64", "busybox", "cpio", "nft", "rping", "ibv_rc_pingpong", "ib_write_bw")
    env = {**os.environ, "RXE_PEER_NS": NAMESPACE}
    try:
        subprocess.run([SCRIPT, "up"], env=env, check=True, timeout=600)
        yield
    finally:
        subprocess.run([SCRIPT, "down"], env=env, check=True, timeout=60)


@pytest.fixture(scope="module")
def cases(veroce):
    return build_cases(veroce.parent)


@dataclass
class Link:
    """Our side runs as an ordinary user. `server` says which side serves: "veroce" or "linux"."""

    ours: Host
    machine: Host
    server: str
    family: int

    @property
    def address(self):
        return ADDRESSES[self.family][self.server == "linux"]

    def start(self, role, command, options=()):
        """Starts a command line, in which {} is the server's address and {gid} this side's GID index."""
        in_guest = (role == "server") == (self.server == "linux")
        words = command.format(self.address, gid=GIDS[self.family][in_guest]).split()
        if in_guest:
            return self.machine.start(SCRIPT, "exec", *words, env={"RXE_PEER_NS": NAMESPACE}, root=True)
        return self.ours.start("veroce", "run", "--device", "br0", *options, "--", *words)

    def converse(self, server, client, options=()):
        started = self.start("server", server, options)
        if self.server == "veroce":
            # Linux waits four seconds before it repeats a request that found no socket.
            started.wait_for_port(4791, "udp")
        return converse(started, lambda: self.start("client", client, options))

    def nft(self, *words):
        return self.ours.run("nft", *words, root=True).stdout

    @contextlib.contextmanager
    def losing(self, packets):
        """Drops 1% of the first so many RoCE packets each way. Later ones are spared, because these programs
        exit without waiting to see that their last ACK arrived."""
        rules, chance = "table netdev loss {\n", random.Random(1)
        for hook in ("ingress", "egress"):
            lost = ",".join(map(str, chance.sample(range(packets), packets // 100)))
            rules += f"chain {hook}_loss {{ type filter hook {hook} device rxe1 priority 0;"
            rules += f" udp dport 4791 numgen inc mod 100000000 {{ {lost} }} counter drop; }}\n"
        self.nft(rules + "}")
        try:
            yield
            dropped = re.findall(r"counter packets (\d+)", self.nft("list table netdev loss"))
            assert sum(map(int, dropped)) >= packets // 100
        finally:
            self.nft("delete table netdev loss")


@pytest.fixture(params=LINKS, ids=lambda name: f"served-by-{name}")
def link(request, guest, veroce, directory):
    server, family = request.param.split("-")
    with (
        contextlib.closing(Host(veroce, directory, NAMESPACE)) as ours,
        contextlib.closing(Host(veroce, directory)) as machine,
    ):
        yield Link(ours, machine, server, int(family))


def only(*names):
    return pytest.mark.parametrize("link", names, indirect=True, ids=lambda name: f"served-by-{name}")


def exchange_address(link):
    """These programs trade QP numbers over TCP, on IPv4 whatever family their GIDs have."""
    return ADDRESSES[4][link.server == "linux"]


def pingpong(link, kind, options):
    command = f"ibv_{kind}_pingpong -g {{gid}} -c {options}"
    for result in link.converse(command, f"{command} {exchange_address(link)}", ROCEV2):
        assert "iters in" in result.stdout
        assert "invalid data" not in result.stdout
        assert ("GID fd77::" in result.stdout) == (link.family == 6)


def perftest(link, command, options=ROCEV2):
    client, _ = link.converse(command, f"{command} {exchange_address(link)}", options)
    assert re.search(r"^ \d+ +\d+ +[\d.]", client.stdout, re.M), client


def run_program(link, name):
    program = PROGRAMS[name]
    client, _ = link.converse(program.server, program.client)
    assert program.success in client.stdout


# It comes first: the guest does not finish these once the later tests have run in it.
@only("linux-4")
def test_linux_passes_our_cases_for_the_api(link, cases, veroce):
    marker = "Soft-RoCE 6.1 or rdma-core 44 lacks"
    programs = {
        cases: event_cases() + cases_in(SOURCES / "portability.c", before=marker),
        build_verbs_cases(veroce): cases_in(REPOSITORY / "tests/verbs/arguments.c", before=marker),
    }
    for program, names in programs.items():
        for case in names:
            link.start("server", f"env ADDRESS={{}} SOFT_ROCE=1 {program} {case}").wait()


@pytest.mark.parametrize("kind", ["rc", "uc", "ud", "srq"])
def test_pingpong(link, kind):
    pingpong(link, kind, "-n 100 -r 50" + ("" if kind == "ud" else " -s 9001"))


@pytest.mark.parametrize("kind", ["bw", pytest.param("lat", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("verb", VERBS)
def test_perftest(link, verb, kind):
    perftest(link, f"ib_{verb}_{kind} -F -x {{gid}} -n 50")


@only("veroce-4", "linux-4")
def test_perftest_through_the_cm(link):
    perftest(link, "ib_read_bw -F -R -n 50", options=())


@pytest.mark.parametrize("name", PROGRAMS)
def test_default_settings_fall_back_through_the_cm(link, name):
    run_program(link, name)


def test_rejection_rnr_access_errors_and_read_depth(link, cases):
    server = link.start("server", f"env ADDRESS={{}} {cases} serve")
    server.wait_for_output("listening")
    link.start("client", f"env ADDRESS={{}} {cases} provoke_faults").wait()
    server.wait()


@pytest.mark.parametrize("kind", ["rc", "srq"])
def test_pingpong_with_loss(link, kind):
    with link.losing(600):
        pingpong(link, kind, "-n 100 -r 50 -s 9001")


@pytest.mark.parametrize("verb", VERBS)
def test_perftest_with_loss(link, verb):
    with link.losing(600):
        perftest(link, f"ib_{verb}_bw -F -x {{gid}} -n {600 if verb == 'atomic' else 50}")


def test_rping_with_loss(link):
    with link.losing(200):
        run_program(link, "rping")


@only("linux-4")
def test_a_mismatch_of_protocols_names_the_option(link):
    command = "ibv_rc_pingpong -g {gid}"
    server = link.start("server", command)
    clients = []

    def connected():
        clients.append(link.start("client", f"{command} {{}}").wait(check=False))
        return "Couldn't connect" not in clients[-1].stderr

    server.wait_until(connected, "the server listened")
    assert clients[-1].returncode != 0
    assert "--protocol rocev2" in clients[-1].stderr
    # We have asked why it was silent, with datagrams too long for its QP 1. Its CM must have survived.
    run_program(link, "rdma_client")
