"""`veroce decode` and the dissector, against tshark and scapy, on recorded and on made-up packets."""

import json
import os
import random
import shutil
import signal
import struct
from pathlib import Path

import pytest
from decoders import NAMES, agree, decode, dissector_agrees, load_scapy
from support import REPOSITORY, need_programs

# VEROCE_TEST_CAPTURES names another folder of captures to hold to the same standard.
OURS = REPOSITORY / "crates/wire/tests/captures"
RECORDED = sorted(Path(os.environ.get("VEROCE_TEST_CAPTURES", OURS)).glob("*.pcap"))

# Each opcode's bytes of extension headers, written out apart from the codec's table.
SENDS_AND_WRITES = [0, 0, 0, 4, 0, 4, 16, 0, 0, 4, 16, 20]
ROCE = {
    **dict(enumerate([*SENDS_AND_WRITES, 16, 4, 0, 4, 4, 4, 12, 28, 28])),
    **dict(enumerate(SENDS_AND_WRITES, 0x20)),
    **{0x16: 4, 0x17: 4, 0x64: 8, 0x65: 12, 0x81: 16},
}
VEROCE = {
    **dict(enumerate([8, 12, 12, 16, 8, 12, 20, 24, 24, 32, 20, 28, 20, 8, 12, 12, 8, 8, 16, 32, 32])),
    **{0x16: 16, 0x17: 12, 0x18: 28, 0x19: 8, 0x1C: 24, 0x1D: 20, 0x1E: 28},
}
# XRC has RC's opcodes, with one more word in each request.
REQUESTS = {*range(0x0D), 0x13, 0x14, 0x16, 0x17, 0x1C, 0x1D}
VEROCE |= {0xA0 | opcode: size + 4 * (opcode in REQUESTS) for opcode, size in VEROCE.items()}
VEROCE |= {0x81: 0, 0x82: 20, 0x83: 20, 0x84: 0}
WITHOUT_PAYLOAD = {0x0C, 0x11, 0x12, 0x13, 0x14, 0x18, 0x19, 0x1C, 0x1E}
WITHOUT_PAYLOAD |= {0xA0 | opcode for opcode in WITHOUT_PAYLOAD} | {0x81, 0x82, 0x83, 0x84}


@pytest.fixture
def scapy():
    return load_scapy()


def made_up(rng, opcode, extensions):
    """A packet of random fields, with an ICRC of zero."""
    size = 0 if opcode in WITHOUT_PAYLOAD else 256 - rng.randrange(4) * (opcode in (2, 4, 8, 10))
    pad = -size % 4
    headers = bytearray([opcode, rng.randrange(4) << 6 | pad << 4]) + rng.randbytes(10 + extensions[opcode])
    if extensions is VEROCE and opcode & ~0xA0 in (*range(6, 12), 0x1D):
        struct.pack_into(">I", headers, 32 if opcode & 0xA0 else 28, size)
    return bytes(headers) + rng.randbytes(size) + bytes(pad + 4)


def udp(scapy, port):
    layers = scapy.layers
    ethernet = layers.l2.Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
    tagged = ethernet / layers.l2.Dot1Q(vlan=7, prio=3)
    return (
        tagged
        / layers.inet.IP(src="10.0.0.1", dst="10.0.0.2", tos=0x63)
        / layers.inet.UDP(sport=64000, dport=port)
    )


@pytest.mark.parametrize("recorded", RECORDED, ids=lambda path: path.stem)
def test_recorded_packets_agree_with_tshark(local, recorded):
    capture = shutil.copy(recorded, local.directory)
    records = decode(local, capture)
    assert agree(local, capture)["psn"] == len(records) > 0
    assert {record["icrc"] for record in records} == {"ok"}


def test_every_opcode_agrees_with_tshark_and_its_icrc_with_scapy(local, scapy):
    rng, frames = random.Random(1), []
    for opcode in list(ROCE) * 4:
        packet = made_up(rng, opcode, ROCE)
        bth = scapy.contrib.roce.BTH(packet[:12] + bytes(4))
        bth.icrc = None
        frames.append(udp(scapy, 4791) / bth / packet[12:-4])
    for control in (b"\x00\x01\x12\x34", b"\x01\x01\x00\x4a" + rng.randbytes(16)):
        pause = scapy.layers.l2.Ether(src="02:00:00:00:00:01", dst="01:80:c2:00:00:01", type=0x8808)
        frames.append(pause / control.ljust(46, b"\0"))
    scapy.utils.wrpcap(str(local.directory / "all.pcap"), frames)
    transport = {ours for ours in NAMES.values() if not ours.startswith("cm_")} - {"traffic_class"}
    assert set(agree(local, "all.pcap")) >= transport | {"quanta_3"}
    assert [record["icrc"] for record in decode(local, "all.pcap")[:-2]] == ["ok"] * 4 * len(ROCE)


def test_tunnels_and_mirrors_give_the_packet_inside(local, scapy):
    from scapy.contrib.erspan import ERSPAN_II, ERSPAN_III, ERSPAN_PlatformSpecific
    from scapy.contrib.geneve import GENEVE, GeneveOptions
    from scapy.layers.inet import IP, UDP
    from scapy.layers.inet6 import IPv6, IPv6ExtHdrDestOpt, IPv6ExtHdrHopByHop, IPv6ExtHdrSegmentRouting
    from scapy.layers.l2 import GRE, Ether
    from scapy.layers.vxlan import VXLAN

    frame = bytes(udp(scapy, 4791) / scapy.contrib.roce.BTH(opcode=4, dqpn=9, psn=77) / bytes(256))
    packet = frame[18:]
    link = Ether(src="02:00:00:00:00:03", dst="02:00:00:00:00:04")
    v4, v6 = link / IP(src="10.9.0.1", dst="10.9.0.2"), link / IPv6(src="fd00::1", dst="fd00::2")
    mirror = v4 / GRE(proto=0x88BE, seqnum_present=1) / ERSPAN_II()
    vxlan = v6 / UDP(dport=4789) / VXLAN(flags=8) / frame
    frames = [
        vxlan,
        v4 / UDP(dport=6081) / GENEVE(proto=0x6558, options=[GeneveOptions(data=bytes(8))]) / frame,
        v4 / GRE(proto=0x0800, chksum_present=1, key_present=1) / packet,
        link / IPv6(src="fd00::1", dst="fd00::2", nh=4) / packet,
        # Linux adds the option that limits nesting to its IPv6 tunnels.
        v6 / IPv6ExtHdrDestOpt(nh=4) / packet,
        v6 / IPv6ExtHdrHopByHop() / IPv6ExtHdrSegmentRouting(addresses=["fd00::2", "fd00::9"], nh=4) / packet,
        v6 / IPv6ExtHdrSegmentRouting(addresses=["fd00::2"], nh=143) / frame,
        v4 / GRE(proto=0x88BE) / frame,
        mirror / frame,
        mirror / bytes(vxlan),
        v4 / GRE(proto=0x22EB, seqnum_present=1) / ERSPAN_III(o=1) / ERSPAN_PlatformSpecific() / frame,
        v4 / GRE(proto=0x8949) / frame,
        mirror / frame[:100],
    ]
    scapy.utils.wrpcap(str(local.directory / "all.pcap"), frames)
    records = decode(local, "all.pcap")
    assert {(it["source"], it["dscp"], it["psn"], it["payload_len"]) for it in records} == {
        ("10.0.0.1", 24, 77, 256)
    }
    assert [it["icrc"] for it in records] == ["ok"] * 12 + ["unchecked"]


@pytest.mark.parametrize("snap_length", [65535, 80])
def test_the_dissector_agrees_on_every_opcode(local, scapy, snap_length):
    rng = random.Random(2)
    packets = [made_up(rng, opcode, VEROCE) for opcode in list(VEROCE) * 4]
    # Batches of three, and a trimmed packet.
    packets += [packet * 3 for packet in packets[: len(VEROCE)] if snap_length > 80] + [packets[7][:20]]
    frames = [udp(scapy, 4794) / packet for packet in packets]
    # Others that are known by their DSCP: with some payload, with none, and in a batch.
    for packet in [packets[1][:86], packets[7][:40], packets[1][:28] * (3 if snap_length > 80 else 1)]:
        frames.append(udp(scapy, 4794) / packet)
        frames[-1]["IP"].tos = 25 << 2
    scapy.utils.wrpcap(str(local.directory / "whole.pcap"), frames)
    need_programs("editcap")
    local.run("editcap", "-s", snap_length, "whole.pcap", "all.pcapng")
    records = dissector_agrees(local, "all.pcapng")
    trimmed = [record["payload_len"] for record in records if record.get("trimmed")]
    assert trimmed == [0, 58, 0, 0] + [0, 0] * (snap_length > 80)
    assert len(records) - len(trimmed) == len(VEROCE) * (7 if snap_length > 80 else 4)


def test_later_users_ports_are_decoded_and_other_programs_on_them_are_not(local, scapy):
    rng = random.Random(3)

    def frame(port, payload, source_port=64000):
        made = udp(scapy, port) / payload
        made["UDP"].sport = source_port
        return made

    def send(slot, extensions):
        packet = made_up(rng, 4, extensions)
        return packet[:4] + bytes([0, slot]) + packet[6:]

    def sealed(slot):
        return bytes([0xFE, 2, 0, 0, 1, slot]) + struct.pack(">H", 4794) + bytes(72)

    # An answer leaves from the port that its request came from, which may be in the same range.
    ours = [frame(61762, send(161, VEROCE)), frame(61948, send(254, VEROCE), 61800)]
    ours += [frame(61762, sealed(161)), frame(61762, sealed(0)), frame(61949, send(254, ROCE))]
    ours += [frame(61763, bytes.fromhex("6400ffff00000001") + bytes(272))]
    others = [frame(61760, send(160, VEROCE)), frame(61950, send(255, VEROCE)), frame(61762, sealed(162))]
    others += [frame(61762, send(162, VEROCE)), frame(61762, send(161, VEROCE), 40000)]
    others += [frame(62000, send(161, VEROCE), 61762), frame(61762, b"veroce?1" + bytes(8))]
    others += [frame(rng.randrange(61762, 61950), rng.randbytes(rng.randrange(60))) for _ in range(300)]
    scapy.utils.wrpcap(str(local.directory / "guests.pcap"), ours + others)
    protocols = ["veroce"] * 4 + ["rocev2"] * 2
    assert [(it["frame"], it["protocol"]) for it in decode(local, "guests.pcap")] == [
        *enumerate(protocols, 1)
    ]

    need_programs("tshark")
    (local.directory / "veroce.lua").write_text(local.run("veroce", "dissector").stdout)
    options = ["-X", "lua_script:veroce.lua", "-Y", "veroce or infiniband or _ws.lua.error"]
    fields = ["-T", "fields", "-e", "frame.number", "-e", "veroce.opcode", "-e", "infiniband.bth.opcode"]
    rows = local.run("tshark", "-n", "-r", "guests.pcap", *options, *fields).stdout.splitlines()
    assert rows == ["1\t0x04\t", "2\t0x04\t", "3\t\t", "4\t\t", "5\t\t4", "6\t\t100"]


@pytest.fixture
def nak(local):
    return Path(shutil.copy(OURS / "rc-seq-nak.pcap", local.directory))


def test_wiresharks_other_formats_and_a_pipe_read_alike(local, nak):
    need_programs("editcap")
    expected = local.run("veroce", "decode", "-v", nak).stdout
    for form in ("pcapng", "nsecpcap"):
        assert (
            local.run("sh", "-c", f"editcap -F {form} {nak} - | gzip | veroce decode -v").stdout == expected
        )


def test_a_cut_file_gives_what_it_has_and_a_warning(local, nak):
    whole = local.run("veroce", "decode", nak).stdout.splitlines()
    cut = local.run("sh", "-c", f"head -c -10 {nak} | veroce decode -")
    assert cut.stdout.splitlines() == whole[:-1]
    assert cut.stderr.startswith("warning: ") and f"after {len(whole) - 1} whole frames" in cut.stderr


def test_the_filter_takes_a_qp_in_either_base(local):
    capture = shutil.copy(OURS / "cm-rping.pcap", local.directory)
    records = decode(local, capture)
    qp = next(record["dest_qp"] for record in records if record["dest_qp"] != 1)
    expected = [record for record in records if qp in (record["dest_qp"], record.get("cm_qp"))]
    assert (
        decode(local, capture, "--qp", qp) == decode(local, capture, "--qp", hex(qp)) == expected != records
    )
    assert (
        json.loads(local.run("veroce", "decode", capture, "--summary", "--json", "--qp", 999).stdout)[
            "connections"
        ]
        == []
    )


def test_the_page_never_overwrites_a_capture(local, nak):
    nak.chmod(0o666)
    refused = local.run("veroce", "decode", nak, "--html", nak, check=False)
    assert refused.returncode == 1 and "help: " in refused.stderr
    assert nak.read_bytes() == (OURS / nak.name).read_bytes()


def test_an_interrupted_live_capture_still_gets_its_summary(local, directory):
    os.mkfifo(directory / "live")
    decoder = local.start("veroce", "decode", "live", "--summary", "--json")
    with open(directory / "live", "wb", buffering=0) as pipe:
        # More than a pipe holds, so the decoder has begun to read by the time that this returns.
        capture = (OURS / "rc-write.pcap").read_bytes()
        pipe.write(capture + capture[24:] * (1 + (1 << 17) // len(capture)))
        decoder.signal(signal.SIGINT)
        decoder.signal(signal.SIGTERM)
        result = decoder.wait()
    assert "interrupted" in result.stderr
    assert len(json.loads(result.stdout)["connections"]) == 1
