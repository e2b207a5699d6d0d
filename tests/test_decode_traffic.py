"""Our own traffic, recorded from the wire and by `--pcap`, before tshark, scapy and `veroce decode`."""

import contextlib
import json
import signal

import pytest
from decoders import agree, decode, dissector_agrees, load_scapy
from support import need_programs


@contextlib.contextmanager
def recording(lab, name):
    """Records RoCE frames at host b, and on leaving waits until all of them are in the file."""
    need_programs("tcpdump")
    options = ("-i", "eth0", "-U", "--immediate-mode", "-B", 262144, "-Z", "root", "-w", name)
    tcpdump = lab.b.start("tcpdump", *options, "udp or ether proto 0x8915", root=True)
    tcpdump.wait_for_output("listening on")
    yield
    marker = "the end of the recording"
    lab.b.run("bash", "-c", f"echo {marker} > /dev/udp/{lab.a.address}/9")
    tcpdump.wait_until(lambda: marker.encode() in (lab.b.directory / name).read_bytes(), "recording the end")
    tcpdump.signal(signal.SIGINT)
    tcpdump.wait()


def benches(lab, *tests, root=False, address=None, listen=()):
    """Runs `veroce bench` from a to b with each list of options, and returns the reports."""
    listener = lab.b.start("veroce", "bench", "--listen", "--port", 7000, *listen, root=root)
    listener.wait_for_port(7000)
    connect = ("veroce", "bench", "--connect", address or lab.b.address, "--port", 7000, "--json")
    reports = [json.loads(lab.a.run(*connect, *options, root=root).stdout) for options in tests]
    listener.kill()
    return reports


def every_operation(*options):
    sizes = {"write": 9001, "read": 9001, "send": 9001, "atomic": 8}
    return [
        ("--op", op, "--size", size, "--depth", 4, "--duration", "500us", *options)
        for op, size in sizes.items()
    ]


def assert_sound(records, protocol):
    names = {record["opcode_name"] for record in records}
    assert names >= {"RC Write Middle", "RC Send Last", "RC Read Response First", "RC Atomic Acknowledge"}
    assert {(record["protocol"], record["icrc"], record.get("malformed")) for record in records} == {
        (protocol, "ok", None)
    }


def assert_scapy_confirms_icrcs(capture, records):
    scapy = load_scapy()
    frames = scapy.utils.rdpcap(str(capture))
    for record in records:
        ip = frames[record["frame"] - 1]["IP"].copy()
        sent = bytes(ip["UDP"].payload)
        ip["UDP"].remove_payload()
        bth = scapy.contrib.roce.BTH(sent)
        bth.icrc = None
        assert bytes(ip / bth)[-len(sent) :] == sent, record


def summary(host, capture):
    """The two directions of the only connection, with the client's first."""
    (connection,) = json.loads(host.run("veroce", "decode", capture, "--summary", "--json").stdout)[
        "connections"
    ]
    return connection["directions"]


@pytest.mark.parametrize("protocol", ["rocev2", "veroce"])
def test_segmented_ipv4_traffic_satisfies_scapy_and_tshark(make_lab, protocol):
    lab = make_lab("routed", mtu=1500)
    with recording(lab, "wire.pcap"):
        benches(lab, *every_operation("--protocol", protocol, "--cc", "none"))
    records = decode(lab.b, "wire.pcap")
    assert_sound(records, protocol)
    assert not any("segment" in record for record in records), "the capture is from before segmentation"
    assert any(record["ipv4_id"] > 1 for record in records), "no packet came from a batch"
    assert_scapy_confirms_icrcs(lab.b.directory / "wire.pcap", records)
    if protocol == "veroce":
        assert dissector_agrees(lab.b, "wire.pcap") == records
    else:
        assert agree(lab.b, "wire.pcap")["psn"] == len(records)


def test_rocev2_over_ipv6_satisfies_tshark(make_lab):
    lab = make_lab("routed", mtu=1500)
    with recording(lab, "wire.pcap"):
        benches(lab, *every_operation("--protocol", "rocev2"), address=lab.b.address6)
    records = decode(lab.b, "wire.pcap")
    assert_sound(records, "rocev2")
    assert records[0]["source"] == lab.a.address6
    assert agree(lab.b, "wire.pcap")["psn"] == len(records)


def test_our_cm_satisfies_tshark_and_joins_the_directions(make_lab):
    need_programs("rping")
    lab = make_lab("routed", mtu=1500)
    rping = ("veroce", "run", "--", "rping", "-a", lab.b.address, "-C", 2, "-d")
    with recording(lab, "wire.pcap"):
        server = lab.b.start("stdbuf", "-oL", *rping, "-s")
        server.wait_for_output("rdma_listen")
        # It prints that just before it listens.
        server.wait_until(lambda: lab.a.run(*rping, "-c", check=False).returncode == 0, "a client's success")
        server.wait()
    records = decode(lab.b, "wire.pcap")
    assert {record.get("cm") for record in records} >= {"REQ", "REP", "RTU", "DREQ"}
    assert {"cm_source_port", "cm_starting_psn", "cm_target_ack_delay"} <= set(agree(lab.b, "wire.pcap"))
    assert_scapy_confirms_icrcs(lab.b.directory / "wire.pcap", records)
    assert dissector_agrees(lab.b, "wire.pcap")
    named = [record["cm_qp"] for record in records if record.get("cm") in ("REQ", "REP")]
    assert {direction["dest_qp"] for direction in summary(lab.b, "wire.pcap")} == set(named[-2:])


def test_rocev1_satisfies_tshark(make_lab):
    lab = make_lab("direct", mtu=1500)
    with recording(lab, "wire.pcap"):
        benches(lab, *every_operation("--protocol", "rocev1", "--datapath", "packet"), root=True)
    records = decode(lab.b, "wire.pcap")
    assert_sound(records, "rocev1")
    assert agree(lab.b, "wire.pcap")["traffic_class"] == len(records)


def test_unsplit_batches_give_the_packets_that_the_sender_recorded(make_lab):
    lab = make_lab("direct", mtu=1500)
    test = ("--size", 20_001, "--depth", 4, "--duration", "500us", "--cc", "none", "--pcap", "sent.pcap")
    with recording(lab, "wire.pcap"):
        benches(lab, test)
    on_wire = dissector_agrees(lab.b, "wire.pcap")
    assert any(record.get("segment", 0) > 2 for record in on_wire)

    def sent(records):
        names = ("opcode", "psn", "source_port", "ipv4_id", "payload_len", "icrc_value", "icrc")
        return sorted(
            [record[name] for name in names] for record in records if record["source"] == lab.a.address
        )

    assert sent(on_wire) == sent(decode(lab.a, "sent.pcap"))


def test_the_dissector_agrees_on_a_recovery(make_lab):
    lab = make_lab("routed", 1, "20mbit", mtu=1500)
    impair = (
        "--impair",
        "loss=5%,reorder=5%,trim=5%,seed=7",
        "--size",
        "128KiB",
        "--depth",
        2,
        "--duration",
        "1ms",
    )
    with recording(lab, "wire.pcap"):
        benches(lab, ("--op", "write", *impair), ("--op", "read", *impair))
    records = dissector_agrees(lab.b, "wire.pcap")
    assert {record["opcode_name"] for record in records} >= {"RC SACK", "RC SACK_Rsp"}
    assert {record.get("syndrome_name") for record in records} >= {"Packet Drop NAK"}
    assert all(any(record.get(flag) for record in records) for flag in ("trimmed", "retransmission"))


@pytest.mark.parametrize("protocol", ["veroce", "rocev2"])
def test_the_summary_finds_the_loss_that_the_kernel_made(make_lab, protocol):
    lab = make_lab("routed", mtu=1500)
    lab.netlab("loss", 2)
    test = ("--protocol", protocol, "--size", "2MiB", "--depth", 2, "--duration", "1ms", "--pcap", "a.pcap")
    (report,) = benches(lab, test, listen=("--pcap", "b.pcap"))
    (sent, _), (arrived, answers) = summary(lab.a, "a.pcap"), summary(lab.b, "b.pcap")
    dropped = sent["data_packets"] - arrived["data_packets"]
    delivered = report["counters"]["listener"]["bytes_received"]
    assert sent["bytes"] == arrived["bytes"] == delivered and arrived["unseen"] == 0
    assert sent["retransmitted"] == sent["data_packets"] - delivered // 1024
    assert len(sent["paths"]) > 1 if protocol == "veroce" else answers["naks"] > 0
    # The receiver cannot see a retransmission that was lost, and go-back-N makes many.
    if protocol == "veroce":
        duplicates = arrived["data_packets"] - delivered // 1024
        assert 0.8 * dropped <= arrived["lost"] <= dropped + duplicates
        assert 0.8 * dropped <= sent["lost"] <= dropped + duplicates
        assert arrived["needless"] <= duplicates
    else:
        assert answers["naks"] / 2 <= arrived["lost"] <= dropped + arrived["needless"]
        assert arrived["needless"] > arrived["needed"]
