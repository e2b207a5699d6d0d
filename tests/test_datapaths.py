"""What both datapaths put on the wire and in their captures, as tshark and scapy see it."""

import json

import pytest
from support import need_programs

PINGPONG_PORT = 18515


@pytest.fixture(autouse=True)
def programs():
    need_programs("ibv_rc_pingpong", "ib_write_bw", "rping", "tshark", "tcpdump")


def converse(client, server, options, *words, server_options=None, root=True, check=True):
    theirs = options if server_options is None else server_options
    listener = server.start("veroce", "run", *theirs, "--", *words, root=root)
    listener.wait_for_port(PINGPONG_PORT)
    result = client.run("veroce", "run", *options, "--", *words, server.address, root=root, check=check)
    if check:
        listener.wait()
    return result


def pingpong(kind="rc", gid=0, size=9001):
    return f"ibv_{kind}_pingpong", "-g", gid, "-e", "-c", "-n", 20, "-s", size


def fields(host, capture, *names, only="frame"):
    columns = [word for name in names for word in ("-e", name)]
    check = ("-o", "udp.check_checksum:TRUE", "-o", "ip.check_checksum:TRUE")
    lines = host.run(
        "tshark", "-r", capture, *check, "-Y", only, "-T", "fields", *columns
    ).stdout.splitlines()
    return [tuple(line.split("\t")) for line in lines]


def record(host, expression, count):
    # The default ring holds about 32 frames of an interface with offloads.
    words = ("-i", "eth0", "--immediate-mode", "-B", 65536, "-Z", "root", "-c", count, "-w", "wire.pcap")
    tcpdump = host.start("tcpdump", *words, expression, root=True)
    tcpdump.wait_for_output("listening on")
    return tcpdump


def assert_icrcs_are_right(capture):
    from scapy.contrib.roce import BTH
    from scapy.layers.l2 import Ether
    from scapy.utils import rdpcap

    frames = rdpcap(str(capture), count=40)
    assert len(frames) == 40
    for frame in frames:
        blank = Ether(bytes(frame))
        blank[BTH].icrc = None
        assert bytes(blank)[-4:] == bytes(frame)[-4:]


def test_each_process_captures_its_own_view(host, directory):
    converse(host, host, ("--protocol", "rocev2", "--pcap", "run.pcap"), *pingpong(), root=False)
    for name in ("run.pcap", "run.2.pcap"):
        assert_icrcs_are_right(directory / name)
    sends = fields(
        host, "run.pcap", "infiniband.bth.destqp", "infiniband.bth.psn", only="infiniband.bth.opcode <= 2"
    )
    assert len({qp for qp, _ in sends}) == 2 and len(set(sends)) == 2 * 20 * 9
    assert fields(host, "run.pcap", "frame.number", only="_ws.malformed || ip.checksum.status != 1") == []


def test_a_capture_over_ipv6_is_whole_after_a_kill(host, directory):
    words = ("veroce", "run", "--protocol", "rocev2", "--pcap", "run.pcap", "--", *pingpong(gid=1, size=64))
    server = host.start(*words, "-n", 1_000_000)
    server.wait_for_port(PINGPONG_PORT)
    client = host.start(*words, "-n", 1_000_000, host.address)
    client.wait_until(lambda: (directory / "run.pcap").stat().st_size > 20_000, "capturing")
    server.kill()
    client.kill()
    host.run("editcap", "-r", "run.pcap", "start.pcap", "1-100", check=False)
    assert fields(host, "start.pcap", "ipv6.src", "udp.checksum.status") == [(host.address6, "1")] * 100


def test_a_link_without_offloads_works(make_lab):
    lab = make_lab("direct")
    lab.a.run("ethtool", "-K", "eth0", "tx", "off", root=True)
    assert "20 iters" in converse(lab.a, lab.b, (), *pingpong(size=100_000), root=False).stdout


@pytest.mark.parametrize(
    "words",
    [
        pingpong(),
        pingpong(gid=2),
        pingpong("uc"),
        pingpong("ud", size=1024),
        pingpong("srq"),
        ("ib_write_bw", "-n", 100),
        ("ib_read_bw", "-n", 100),
        ("ib_send_bw", "-n", 100, "-e"),
        ("ib_atomic_bw", "-n", 100),
    ],
    ids=lambda words: f"{words[0]}-{words[2]}",
)
def test_programs_run_over_rocev1(make_lab, words):
    lab = make_lab("direct")
    tcpdump = record(lab.b, "ether proto 0x8915", 20)
    assert "veroce:" not in converse(lab.a, lab.b, ("--protocol", "rocev1"), *words).stderr
    tcpdump.wait()


@pytest.mark.parametrize("on_one_host", [False, True])
def test_rping_connects_over_rocev1(make_lab, on_one_host):
    lab = make_lab("direct")
    rping = ("rping", "-a", lab.b.address, "-C", 5, "-V")
    server = lab.b.start("veroce", "run", "--protocol", "rocev1", "--", *rping, "-s", root=True)
    client = ("veroce", "run", "--protocol", "rocev1", "--pcap", "client.pcap", "--", *rping, "-c")
    host = lab.b if on_one_host else lab.a
    # A client that comes before the listener is rejected.
    server.wait_until(lambda: host.run(*client, root=True, check=False).returncode == 0, "serving")
    seen = fields(lab.a, "client.pcap", "eth.type", "infiniband.mad.attributeid", "_ws.malformed")
    assert {(kind, malformed) for kind, _, malformed in seen} == {("0x8915", "")}
    assert {"0x0010", "0x0013", "0x0014"} <= {attribute for _, attribute, _ in seen}


def test_rocev1_says_that_it_does_not_route(make_lab):
    lab = make_lab("routed")
    run = ("veroce", "run", "--protocol", "rocev1", "--")
    server = lab.b.start(*run, *pingpong(), root=True)
    server.wait_for_port(PINGPONG_PORT)
    assert lab.a.run(*run, *pingpong(), lab.b.address, root=True, check=False).returncode != 0
    # The server is the first to name its peer.
    assert "RoCEv1 does not route" in server.wait(check=False).stderr
    rping = lab.a.run(*run, "rping", "-c", "-a", lab.b.address, root=True, check=False)
    assert rping.returncode != 0 and "RoCEv1 does not route" in rping.stderr


def test_frames_carry_the_tag_and_no_udp_checksum(make_lab, directory):
    lab = make_lab("direct")
    tcpdump = record(lab.b, "vlan and udp", 100)
    options = ("--datapath", "packet", "--protocol", "rocev2", "--vlan", 100, "--priority", 5)
    converse(lab.a, lab.b, options, *pingpong())
    tcpdump.wait()
    seen = fields(lab.a, "wire.pcap", "vlan.id", "vlan.priority", "udp.checksum", "ip.dsfield.dscp")
    assert set(seen) == {("100", "5", "0x0000", "24")}
    assert_icrcs_are_right(directory / "wire.pcap")


@pytest.mark.parametrize(("shape", "gid"), [("direct", 0), ("routed", 0), ("routed", 1)])
def test_the_two_datapaths_understand_each_other(make_lab, shape, gid):
    lab = make_lab(shape)
    words = pingpong(gid=gid, size=100_000)
    assert "20 iters" in converse(lab.a, lab.b, ("--datapath", "packet"), *words, server_options=()).stdout


def test_the_two_datapaths_share_an_address(host):
    assert "20 iters" in converse(host, host, ("--datapath", "packet"), *pingpong(), server_options=()).stdout


@pytest.mark.parametrize(
    ("options", "message"), [(("--datapath", "packet"), "CAP_NET_RAW"), (("--vlan", 7), "--datapath packet")]
)
def test_what_cannot_be_done_is_refused_with_the_reason(host, options, message):
    result = host.run("veroce", "run", *options, "--", *pingpong(), check=False)
    assert result.returncode != 0 and message in result.stderr


def test_a_path_that_is_too_narrow_is_named(make_lab):
    lab = make_lab("routed")
    lab.a.run("ip", "netns", "exec", f"{lab.name}-r1", "ip", "link", "set", "path0", "mtu", 1500, root=True)
    result = converse(lab.a, lab.b, (), *pingpong(), "-m", 4096, root=False, check=False)
    assert result.returncode != 0 and "too big for the path's MTU of 1500" in result.stderr


@pytest.mark.parametrize("datapath", ["udp", "packet"])
def test_a_full_socket_holds_back_a_sender_that_has_no_window(make_lab, datapath):
    """Several times what the socket holds goes into a queue that drops nothing."""
    lab, size, count = make_lab("direct"), 65536, 500
    shaper = (
        "qdisc",
        "add",
        "dev",
        "eth0",
        "root",
        "tbf",
        "rate",
        "1gbit",
        "burst",
        "256kb",
        "limit",
        "64mb",
    )
    lab.a.run("tc", *shaper, root=True)
    writes = ("ib_write_bw", "-F", "-c", "UC", "-s", size, "-n", count)
    converse(lab.a, lab.b, ["--device", "eth0", "--datapath", datapath], *writes)
    queue = json.loads(lab.a.run("tc", "-s", "-j", "qdisc", "show", "dev", "eth0").stdout)[0]
    assert queue["overlimits"] > 0 and queue["bytes"] + queue["backlog"] > size * count
