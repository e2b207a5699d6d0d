"""A connection that cannot work says why, at both ends."""

import subprocess

import pytest
from support import need_programs

PORT = 20000
KEY = ("--key-file", "key")
OPTIONS = {"veroce": (), "rocev2": ("--protocol", "rocev2"), "key": KEY}
DROPS_LARGE = "silently drops large packets, and carries a path MTU of only {}"


@pytest.fixture
def lab(make_lab):
    routed = make_lab("routed", 1)
    routed.a.run("veroce", "keygen", "key")
    return routed


def on_router(lab, router, chain, rule):
    """The rule acts on UDP from the router's own host, which is a for r1 and b for r2."""
    script = f"add table inet t; add chain inet t c {{ type {chain} priority 0; }}; "
    script += f"add rule inet t c iifname host meta l4proto udp {rule}"
    subprocess.run(["ip", "netns", "exec", f"{lab.name}-{router}", "nft", script], check=True)


def drop_over(lab, router, length):
    on_router(lab, router, "filter hook forward", f"meta length > {length} drop")


def masquerade(lab, router, is_ipv6=False):
    on_router(lab, router, "nat hook postrouting", "masquerade")
    host = router[1]
    old, new = (
        (f"fd78:{host}::2", f"fd78:100::{host}") if is_ipv6 else (f"10.78.{host}.2", f"10.78.100.{host}")
    )
    return f"NAT on the way changes {old} to {new}"


def pingpong(service="rc", gid=0, mtu=4096):
    return (f"ibv_{service}_pingpong", "-g", gid, "-e", "-p", PORT, *(("-m", mtu) if service != "ud" else ()))


def complaints(lab, words, causes, server_options=(), client_options=None):
    """Runs a server and its client, until both have named the cause."""
    need_programs(words[0])
    server = lab.b.start("veroce", "run", *server_options, "--", *words)
    server.wait_for_port(PORT)
    options = server_options if client_options is None else client_options
    client = lab.a.start("veroce", "run", *options, "--", *words, lab.b.address)
    for process, text in zip((client, server), causes, strict=True):
        process.wait_for_output(text, timeout=10)


def rping(lab, address, server_options=(), client_options=None):
    need_programs("rping")
    server = lab.b.start("veroce", "run", *server_options, "--", "rping", "-s")
    server.wait_for_port(4791, "udp")
    options = server_options if client_options is None else client_options
    return lab.a.start("veroce", "run", *options, "--", "rping", "-c", "-a", address), server


@pytest.mark.parametrize("way", OPTIONS)
def test_a_path_that_drops_large_packets(lab, way):
    drop_over(lab, "r1", 1400)
    complaints(lab, pingpong(), [DROPS_LARGE.format(1024)] * 2, OPTIONS[way])


def test_a_path_that_drops_only_what_sealing_has_lengthened(lab):
    drop_over(lab, "r1", 1024 + 70)
    complaints(lab, pingpong(mtu=1024), [DROPS_LARGE.format(512)] * 2, KEY)


@pytest.mark.parametrize("way", ["veroce", "key"])
def test_a_way_back_that_drops_a_reads_responses(lab, way):
    drop_over(lab, "r2", 1400)
    complaints(
        lab, ("ib_read_bw", "-e", "-F", "-t", 2, "-p", PORT), [DROPS_LARGE.format(1024)] * 2, OPTIONS[way]
    )


def test_nat_between_qps(lab):
    complaints(lab, pingpong(), [masquerade(lab, "r1"), "cannot cross NAT"])


@pytest.mark.parametrize(
    ("service", "way", "router", "gid"),
    [("rc", "key", "r1", 0), ("rc", "key", "r2", 1), ("ud", "key", "r1", 0), ("uc", "veroce", "r1", 0)],
)
def test_nat_in_one_direction(lab, service, way, router, gid):
    complaints(lab, pingpong(service, gid), [masquerade(lab, router, is_ipv6=gid == 1)] * 2, OPTIONS[way])


def test_nat_between_later_users(lab):
    for host in (lab.a, lab.b):
        host.start("veroce", "run", "--", *pingpong(), "-p", PORT + 1, root=True).wait_for_port(PORT + 1)
    complaints(lab, pingpong(), [masquerade(lab, "r2")] * 2, KEY)


@pytest.mark.parametrize(("way", "router"), [("veroce", "r1"), ("veroce", "r2"), ("key", "r1")])
def test_nat_in_a_handshake(lab, way, router):
    cause = masquerade(lab, router)
    for process in rping(lab, lab.b.address, OPTIONS[way]):
        process.wait_for_output(cause, timeout=10)


def test_a_published_port_with_a_key(lab):
    on_router(lab, "r1", "nat hook prerouting", f"dnat ip to {lab.b.address}")
    for process in rping(lab, "10.78.9.9", KEY):
        process.wait_for_output(f"NAT on the way changes 10.78.9.9 to {lab.b.address}", timeout=10)


@pytest.mark.exhaustive
def test_a_handshake_that_times_out_gives_one_reason(make_lab):
    """They run together, since each takes 11 s."""
    clear, keyed, mismatched, cut = labs = [make_lab("routed", 1) for _ in range(4)]
    keyed.a.run("veroce", "keygen", "key")
    drop_over(cut, "r1", 0)
    causes = [masquerade(clear, "r2"), masquerade(keyed, "r1"), "it has no key", "did not answer"]
    options = {clear.name: ((), ()), keyed.name: (KEY, KEY), mismatched.name: ((), KEY), cut.name: ((), ())}
    pairs = [rping(lab, lab.b.address, *options[lab.name]) for lab in labs]
    for (client, server), cause in zip(pairs, causes, strict=True):
        said = client.wait(check=False).stderr
        assert "UNREACHABLE" in said and cause in said and said.count("veroce: error") == 1, said
        assert "did not answer" not in server.stderr


def test_a_gid_of_loopback(make_lab):
    causes = ["that is a loopback address, which means this host", "our own GID is a loopback address"]
    complaints(make_lab("direct"), pingpong(mtu=1024), causes, ("--device", "lo"), ())
