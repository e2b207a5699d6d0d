"""Encryption, as people use it and as somebody on the path would attack it, within one namespace."""

import collections
import contextlib
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import time
import zlib
from pathlib import Path
from typing import NamedTuple

import pytest
from stand_in import eventually, stand_ins
from support import REPOSITORY, need, need_programs
from support.placements import Placement

SOURCES = REPOSITORY / "tests/encryption"
KEY = ("--key-file", "cluster.key")
ROCEV2_PORT, PATH = 4791, 0xFA01
DATA, INITIATION, FAREWELL, CHALLENGE, STOPPED, INQUIRY = 1, 2, 8, 9, 11, 12
PINGPONG = ("ibv_rc_pingpong", "-g", 0, "-e")
# Whatever shortcut two processes on one host have, faults put them on the wire.
ON_THE_WIRE = ("--impair", "delay=1us")


class Datagram(NamedTuple):
    source_port: int
    port: int
    data: bytes


def keygen(host, *names):
    """Makes key files, and returns their fingerprints."""
    return [host.run("veroce", "keygen", name).stdout.split()[-1] for name in names or ["cluster.key"]]


def build(veroce, name):
    need_programs("cc")
    need(Path("/usr/include/rdma/rdma_cma.h").exists(), "librdmacm-dev")
    program = veroce.with_name(name)
    subprocess.run(["cc", SOURCES / f"{name}.c", "-o", program, "-libverbs", "-lrdmacm"], check=True)
    return program


@contextlib.contextmanager
def recording(host, interface="lo"):
    """Records RoCE's ports in wire.pcap, and on leaving waits until everything is in the file."""
    need_programs("tcpdump")
    options = ("-i", interface, "-U", "--immediate-mode", "-B", 65536, "-Z", "root", "-w", "wire.pcap")
    tcpdump = host.start("tcpdump", *options, "udp", root=True)
    tcpdump.wait_for_output("listening on")
    yield
    marker, to = "the end of the recording", host.address if interface == "lo" else "10.78.1.2"
    host.run("bash", "-c", f"echo {marker} > /dev/udp/{to}/9")
    tcpdump.wait_until(lambda: marker.encode() in (host.directory / "wire.pcap").read_bytes(), "the end")
    tcpdump.signal(signal.SIGINT)
    tcpdump.wait()


def datagrams(path):
    """RoCE's datagrams in a capture of Ethernet, IPv4 and UDP."""
    data, at, found = path.read_bytes(), 24, []
    while at + 16 <= len(data):
        (length,) = struct.unpack_from("<I", data, at + 8)
        frame, at = data[at + 16 : at + 16 + length], at + 16 + length
        found += [Datagram(*struct.unpack_from(">HH", frame, 34), frame[42:])] if len(frame) == length else []
    return [it for it in found if {it.port, it.source_port} & {4791, 4794}]


def decoded(host, name):
    return [json.loads(line) for line in host.run("veroce", "decode", "--json", name).stdout.splitlines()]


def assert_all_sealed_and_no_nonce_repeats(host):
    packets = decoded(host, "wire.pcap")
    assert [it for it in packets if "sealed" not in it] == []
    nonces = [
        (it["destination"], it["dest_slot"], it["session"], it["counter"])
        for it in packets
        if it["sealed"] == "data"
    ]
    assert len(nonces) == len(set(nonces)) > 10
    return packets


def devices(host):
    return json.loads(host.run("veroce", "stat", "--json").stdout)["devices"]


def counters(host, *pids):
    chosen = [collections.Counter(it["counters"]) for it in devices(host) if not pids or it["pid"] in pids]
    return sum(chosen, collections.Counter())


def send(host, packets):
    lines = [f"{it.source_port} {it.port} {it.data.hex()}\n" for it in packets]
    (host.directory / "datagrams").write_text("".join(lines))
    shutil.copy(SOURCES / "send.py", host.directory)
    host.run("/usr/bin/python3", "send.py", host.address, "datagrams")


def rocev2(host, packet):
    """A clear packet with its ICRC, from the host to itself."""
    length, address = len(packet) + 4, socket.inet_aton(host.address)
    masked = struct.pack(">BBHHHBBH", 0x45, 0xFF, length + 28, 0, 0x4000, 0xFF, 17, 0xFFFF) + 2 * address
    masked += struct.pack(">4H", PATH, ROCEV2_PORT, length + 8, 0xFFFF)
    icrc = zlib.crc32(b"\xff" * 8 + masked + packet[:4] + b"\xff" + packet[5:])
    return Datagram(PATH, ROCEV2_PORT, packet + struct.pack("<I", icrc))


def test_keygen_makes_a_private_file_and_never_overwrites(local):
    first, second = keygen(local, "cluster.key", "other.key")
    file = local.directory / "cluster.key"
    text = file.read_text()
    assert file.stat().st_mode & 0o777 == 0o600
    assert first != second
    assert "never overwritten" in local.run("veroce", "keygen", "cluster.key", check=False).stderr
    assert file.read_text() == text

    assert local.run("veroce", "run", *KEY, "--", "true").stderr == ""
    file.chmod(0o644)
    assert "other users can read" in local.run("veroce", "run", *KEY, "--", "true").stderr


def test_a_bad_key_file_is_refused_before_the_program_starts_and_is_never_quoted(local):
    keygen(local)
    text = (local.directory / "cluster.key").read_text().strip()
    secret = text.split(":")[1]
    contents = {
        "empty": "",
        "short": text[:60],
        "damaged": text.replace(secret, secret[::-1]),
        "bare": secret,
    }
    for name, content in contents.items():
        (local.directory / name).write_text(content)
    local.run("mkfifo", "pipe")
    causes = {"missing": "No such file", "empty": "no key", "short": "cut short", "damaged": "is damaged"}
    causes |= {"bare": "not a key", "pipe": "regular", ".": "regular", "": "it is empty", text: "not a file"}
    for name, cause in causes.items():
        result = local.run("veroce", "run", "--key-file", name, "--", "echo", "started", check=False)
        assert (result.returncode, result.stdout) == (1, ""), str(result)
        assert cause in result.stderr, str(result)
        assert secret[:16] not in result.stderr
    unset = local.run("veroce", "run", "--", "true", env={"VEROCE_KEY_FILE": ""}, check=False)
    assert "it is empty" in unset.stderr


@pytest.mark.parametrize("protocol", ["veroce", "rocev2"])
def test_every_service_is_sealed_through_loss(make_lab, protocol):
    need_programs("rping", "ibv_rc_pingpong", "ibv_uc_pingpong", "ibv_ud_pingpong")
    lab = make_lab("routed", 2, mtu=1500)
    keygen(lab.a)
    placement = Placement(lab.a, lab.b, (*KEY, "--protocol", protocol))
    with recording(lab.b, "eth0"):
        for service in ("uc", "ud"):
            placement.converse(18515, f"ibv_{service}_pingpong", "-g", 0, "-e", "-n", 20, "-s", 1024)
        lab.netlab("loss", 5)
        words = ("rping", "-a", lab.b.address, "-C", 30, "-S", 20000, "-V")
        server = placement.start(lab.b, *words, "-s")
        server.wait_until(lambda: devices(lab.b), "opening the device")
        lab.a.run("veroce", "run", *placement.options, "--pcap", "inside.pcap", "--", *words, "-c")
        server.wait()
        lab.netlab("loss", 0)
    packets = assert_all_sealed_and_no_nonce_repeats(lab.a)
    assert 1024 + 28 < max(it["sealed_len"] for it in packets) < 1500 - 28
    assert len({it["source_port"] for it in packets if it["sealed"] == "data"}) > (
        8 if protocol == "veroce" else 2
    )
    assert " sealed initiation " in lab.a.run("veroce", "decode", "wire.pcap").stdout
    assert "sealed packets left out" in lab.a.run("veroce", "decode", "--summary", "wire.pcap").stdout

    assert {it["icrc"] for it in decoded(lab.a, "inside.pcap")} == {"ok"}
    wire, inside = ((lab.a.directory / name).read_bytes() for name in ("wire.pcap", "inside.pcap"))
    assert (b"rdma-ping-" in wire, b"rdma-ping-" in inside) == (False, True)
    secret = (lab.a.directory / "cluster.key").read_text().split(":")[1]
    assert not any(it in wire + inside for it in (secret.encode(), bytes.fromhex(secret)))


@pytest.mark.parametrize("datapath", ["udp", "packet"])
def test_bulk_data_is_right_under_faults_and_stays_in_batches(make_lab, datapath):
    lab = make_lab("direct")
    keygen(lab.a)
    lab.b.start("veroce", "bench", "--listen", *KEY, root=True).wait_for_port(18794)
    bench = ("veroce", "bench", "--json", "--duration", 0.1, "--datapath", datapath, *KEY)
    faults = "loss=1%,trim=1%,reorder=5%,duplicate=1%,corrupt=1%,seed=3"
    for op, address in (("write", lab.b.address), ("read", lab.b.address6)):
        report = json.loads(
            lab.a.run(*bench, "--connect", address, "--op", op, "--impair", faults, root=True).stdout
        )
        assert report["goodput_gbps"] > 0
    with recording(lab.b, "eth0"):
        lab.a.run(*bench, "--connect", lab.b.address, "--op", "write", "--impair", "delay=5ms", root=True)
    packets = assert_all_sealed_and_no_nonce_repeats(lab.a)
    assert datapath == "packet" or max(it.get("segment", 0) for it in packets) > 1


def test_the_path_mtu_allows_for_sealing_and_what_cannot_be_sealed_is_refused(host):
    need_programs("ibv_devinfo", "mckey")
    keygen(host)
    for link, clear, sealed in ((1500, 1024, 1024), (2171, 2048, 1024), (2172, 2048, 2048)):
        host.run("ip", "link", "set", "eth0", "mtu", link, root=True)
        for options, mtu in (((), clear), (KEY, sealed)):
            words = host.run("veroce", "run", *options, "--", "ibv_devinfo").stdout.split()
            assert words[words.index("active_mtu:") + 1] == str(mtu)
    rocev1 = host.run(
        "veroce", "run", *KEY, "--protocol", "rocev1", "--", "ibv_devinfo", root=True, check=False
    )
    assert "RoCEv1 cannot be encrypted" in rocev1.stderr
    multicast = host.run(
        "veroce", "run", *KEY, "--", "mckey", "-m", "239.1.1.1", "-b", host.address, "-s", check=False
    )
    assert "multicast cannot be encrypted" in multicast.stderr


@pytest.mark.parametrize("program", ["ibv_rc_pingpong", "ibv_ud_pingpong", "rping"])
def test_a_wrong_or_a_missing_key_is_named_at_both_ends(host, program):
    need_programs(program)
    ours, theirs = keygen(host, "ours", "theirs")
    has, lacks = "it has no key, and this end has one", "it has a key, and this end has no key"
    differs = [
        f"different key (fingerprint {a}, and ours is {b})" for a, b in ((ours, theirs), (theirs, ours))
    ]
    for keys, messages in (
        (("theirs", "ours"), differs),
        (("ours", "none"), (has, lacks)),
        (("none", "ours"), (lacks, has)),
    ):
        run = [("veroce", "run", "--key-file", key, "--", program) for key in keys]
        if program == "rping":
            server = host.start(*run[0], "-s", "-a", host.address)
            server.wait_until(lambda: devices(host), "starting")
            client = host.start(*run[1], "-c", "-a", host.address)
        else:
            server = host.start(*run[0], "-g", 0, "-e")
            server.wait_for_port(18515)
            client = host.start(*run[1], "-g", 0, "-e", host.address)
        for process, message in zip((server, client), messages, strict=True):
            process.wait_for_output(message, timeout=10)
        if program == "ibv_rc_pingpong":
            (gave_up,) = [it for it in client.wait(check=False).stderr.splitlines() if "gave up" in it]
            assert messages[1] in gave_up
        server.kill()
        client.kill()


def test_doctor_names_a_wrong_or_a_missing_key(make_lab):
    lab = make_lab("direct")
    ours, theirs = keygen(lab.a, "ours", "theirs")

    def findings(key):
        result = lab.a.run("veroce", "doctor", "--json", "--key-file", key, lab.b.address, check=False)
        return {
            it["check"]: f"{it['verdict']}: {it['detail']}" for it in json.loads(result.stdout)["findings"]
        }

    listener = lab.b.start("veroce", "doctor", "--listen", "--key-file", "theirs")
    listener.wait_for_output("listening on")
    assert findings("theirs")["peer's key"].startswith("ok")
    wrong = findings("ours")
    assert wrong["key file"] == f"ok: fingerprint {ours}"
    assert (
        f"fail: cannot work with {lab.b.address}: it has a different key (fingerprint {theirs}"
        in wrong["peer's key"]
    )
    assert "this end has no key" in findings("none")["peer's key"]
    assert findings("missing")["key file"].startswith("fail")
    listener.kill()
    lab.b.start("veroce", "doctor", "--listen").wait_for_output("listening on")
    assert "it has no key" in findings("ours")["peer's key"]


def test_running_programs_follow_their_key_files_to_a_new_key(host):
    need_programs("ibv_rc_pingpong")
    keygen(host, "old", "new")
    host.run("sh", "-c", "cp old server.key; cp old client.key")
    words = (*PINGPONG, "-n", 2_000_000_000)
    server = host.start("veroce", "run", "--key-file", "server.key", "--", *words)
    server.wait_for_port(18515)
    client = host.start("veroce", "run", "--key-file", "client.key", "--", *words, host.address)
    client.wait_until(lambda: counters(host)["sessions_established"] >= 2, "connecting")
    before = counters(host)
    host.run(
        "sh",
        "-c",
        "cat new >> server.key; cat new >> client.key; sleep 1.5; cp new server.key; cp new client.key",
    )
    client.wait_until(
        lambda: counters(host)["sessions_established"] >= before["sessions_established"] + 2, "changing keys"
    )
    # Past the time for which the old session is still sent on.
    time.sleep(2.2)
    after = counters(host)
    client.wait_until(lambda: counters(host)["packets_sent"] > after["packets_sent"] + 100, "going on")
    assert [name for name in after if name.startswith("dropped")] == []
    secret = (host.directory / "new").read_text().split(":")[1]
    assert secret not in host.run("veroce", "stat", "--json").stdout
    (host.directory / "server.key").unlink()
    server.wait_for_output("the keys stay as they were")


def test_no_nonce_repeats_over_forks_and_restarts(host, veroce):
    keygen(host)
    with recording(host):
        host.run("veroce", "run", *KEY, "--", build(veroce, "forks"))
    packets = assert_all_sealed_and_no_nonce_repeats(host)
    assert len({it["session"] for it in packets if it["sealed"] == "data"}) >= 6


class Victims:
    """The two processes of victim.c, and the clear packets that would harm them."""

    def __init__(self, host, veroce, *options):
        self.host = host
        self.process = host.start(
            "veroce", "run", *options, "--protocol", "rocev2", "--", build(veroce, "victim")
        )
        self.process.wait_until(lambda: self.process.stdout.count("\n") == 2, "connecting")
        ends = {
            name: list(map(int, rest)) for name, *rest in map(str.split, self.process.stdout.splitlines())
        }
        _, self.qpn, address, rkey = ends["requester"]
        write = struct.pack(">BxHIIQII", 0x0A, 0xFFFF, self.qpn, 0, address, rkey, 4) + b"evil"
        remote_access_nak = struct.pack(">BxHIII", 0x11, 0xFFFF, self.qpn, 0, 0x62 << 24)
        self.forgeries = [rocev2(host, write), rocev2(host, remote_access_nak)]

    def fate(self):
        (self.host.directory / "attacked").touch()
        return sorted(self.process.wait().stdout.splitlines()[2:])


def test_with_no_key_the_forgeries_work(host, veroce):
    victims = Victims(host, veroce, *ON_THE_WIRE)
    send(host, victims.forgeries)
    victims.process.wait_for_output("veroce: error")
    assert victims.fate()[0] == "requester: overwritten, failed, remote access error"


def test_with_a_key_no_attack_changes_anything_and_each_is_counted(host, veroce):
    keygen(host)
    with recording(host):
        victims = Victims(host, veroce, *KEY)
        victims.process.wait_until(lambda: counters(host)["packets_received"] > 20, "talking")
    recorded = datagrams(host.directory / "wire.pcap")
    # A lone RNR NAK, since a batch would have to be cut up.
    answers = [it for it in recorded if it.data[1] == DATA and len(it.data) == 48][:20]
    initiation = next(it for it in recorded if it.data[1] == INITIATION)
    packet = answers[0]

    def changed(datagram, at, new):
        return datagram._replace(data=datagram.data[:at] + new + datagram.data[at + len(new) :])

    def attack(packets, *names):
        before = counters(host)
        send(host, packets)

        def counted():
            now = counters(host)
            return sum(now[name] - before[name] for name in names)

        victims.process.wait_until(lambda: counted() >= len(packets), f"counting {names}", timeout=10)

    def flips(places):
        return [changed(packet, at, bytes([packet.data[at] ^ 1 << bit])) for at in places for bit in range(8)]

    attack(victims.forgeries, "dropped_clear")
    attack(answers, "dropped_replayed")
    # With a counter that is yet to come, so that only the tag stands in the way.
    packet = changed(packet, 12, struct.pack(">I", 3 << 20))
    attack(flips(range(13, 48)), "dropped_forged")
    attack(
        flips([0, 1, 2, 3, 4, 6, 7, 8, 9, 10, 11]), "dropped_forged", "dropped_clear", "dropped_no_session"
    )
    # To another QP: counter mode would let these bits through, were there no tag.
    attack([changed(packet, 16 + 6, b"\x12\x34")], "dropped_forged")
    attack([changed(packet, 4, bytes([packet.data[5], packet.data[4]]))], "dropped_no_session")
    attack([initiation] * 200, "handshakes_repeated")
    sessions = counters(host)["sessions_established"]
    attack([changed(initiation, 8, struct.pack(">I", number)) for number in range(2000)], "dropped_forged")
    send(host, [it for it in recorded if len(it.data) < 200][:200])
    assert counters(host)["sessions_established"] == sessions
    assert " forged" in host.run("veroce", "stat").stdout
    assert victims.fate() == [
        f"{end}: untouched, connected, no completion" for end in ("requester", "responder")
    ]


@pytest.mark.parametrize("key", ["none", "cluster.key"])
def test_a_forged_disconnect_works_only_with_no_key(host, key):
    need_programs("rping")
    keygen(host)
    run = ("veroce", "run", "--key-file", key, *ON_THE_WIRE)
    server = host.start(*run, "--", "rping", "-s", "-a", host.address, "-V")
    server.wait_until(lambda: devices(host), "starting")
    client = host.start(*run, "--pcap", "inside.pcap", "--", "rping", "-c", "-a", host.address, "-V")
    client.wait_until(lambda: counters(host, server.pid)["packets_received"] > 50, "connecting")
    messages = {
        it.data[37]: it.data for it in datagrams(host.directory / "inside.pcap") if it.data[5:8] == b"\0\0\1"
    }
    rep, rtu = messages[0x13], messages[0x14]
    # A DREQ is an RTU's two ids, then the receiver's QP number, which its REP gave.
    send(host, [rocev2(host, rtu[:37] + b"\x15" + rtu[38:52] + rep[56:59] + rtu[55:-4])])
    if key == "none":
        server.wait_for_output("DISCONNECT EVENT")
        return
    server.wait_until(lambda: counters(host)["dropped_clear"] == 1, "counting it")
    seen = counters(host, server.pid)["packets_received"]
    server.wait_until(lambda: counters(host, server.pid)["packets_received"] > seen + 50, "going on")
    assert "DISCONNECT" not in server.stderr + client.stderr


def idle_process(host):
    """One that has a key. If it is alone, it has slot 1."""
    need_programs("ibv_rc_pingpong")
    process = host.start("veroce", "run", *KEY, "--", *PINGPONG)
    process.wait_for_port(18515)
    return process


def test_a_replayed_farewell_is_counted_and_never_answered(host):
    need_programs("rping")
    keygen(host)
    run = ("veroce", "run", *KEY, "--impair", "delay=5ms", "--", "rping", "-a", host.address)
    server = host.start(*run, "-s")
    server.wait_until(lambda: devices(host), "starting")
    client = host.start(*run, "-c")
    client.wait_until(lambda: counters(host, server.pid)["packets_received"] > 20, "connecting")
    with recording(host):
        client.kill()
        server.wait_for_output("DISCONNECT EVENT")
    server.kill()
    farewell = next(it for it in datagrams(host.directory / "wire.pcap") if it.data[1] == FAREWELL)

    successor = idle_process(host)
    send(host, [farewell._replace(source_port=PATH)] * 50)
    successor.wait_until(lambda: counters(host)["dropped_replayed"] >= 50, "counting them", timeout=10)
    assert counters(host)["packets_sent"] == 0


def inquiry_fields(host, statement, subject):
    """They claim to have been sent from another address."""
    gids = [bytes(10) + b"\xff\xff" + socket.inet_aton(it) for it in ("10.9.9.9", host.address)]
    return b"veroce" + struct.pack(">BxQQII", statement, 0, subject, 1024, 0) + b"".join(gids)


def sealed_inquiry(host, statement, subject):
    header = struct.pack(">BB4xH8x", 0xFE, INQUIRY, ROCEV2_PORT)
    return (header + inquiry_fields(host, statement, subject)).ljust(280, b"\0")


def inquiry(host, statement, subject):
    """A clear one."""
    mad = b"\x01\x0f\x01\x03".ljust(32, b"\0") + inquiry_fields(host, statement, subject)
    return rocev2(host, struct.pack(">BxHIIII", 0x64, 0xFFFF, 1, 0, 0x7665_726F, 1) + mad.ljust(256, b"\0"))


def test_with_a_key_clear_findings_are_counted_and_not_believed(host):
    need_programs("rping")
    keygen(host)
    server = host.start("veroce", "run", *KEY, "--", "rping", "-s", "-a", host.address, "-p", 7174)
    server.wait_until(lambda: devices(host), "starting")
    drops_large, translated, listener = 4, 5, 0x0106_0000 + 7174

    def are_counted():
        send(host, [inquiry(host, it, listener) for it in (drops_large, translated)] * 10)
        return counters(host)["dropped_clear"] >= 20 or server.stderr

    server.wait_until(are_counted, "counting them", timeout=10)
    assert server.stderr == ""


def test_a_finding_with_no_valid_tag_is_counted_and_not_believed(host):
    keygen(host)
    process = idle_process(host)
    findings = [Datagram(PATH, ROCEV2_PORT, sealed_inquiry(host, it, 1)) for it in (4, 5, 6)]

    def are_counted():
        send(host, findings)
        return counters(host)["dropped_forged"] >= 3 or process.stderr

    process.wait_until(are_counted, "counting them", timeout=10)
    assert process.stderr == ""


@pytest.mark.parametrize("kind", ["sealed", "clear", "inquiry"])
def test_a_flood_of_questions_about_a_process_is_limited_and_counted(host, kind):
    keygen(host)
    process = idle_process(host)
    challenge = struct.pack(">BB4xH8xQ", 0xFE, CHALLENGE, ROCEV2_PORT, 1).ljust(76, b"\0")
    packet = {"sealed": challenge, "clear": inquiry(host, 0, 1).data, "inquiry": sealed_inquiry(host, 0, 1)}[
        kind
    ]
    shutil.copy(SOURCES / "flood.py", host.directory)
    flood = host.start("/usr/bin/python3", "flood.py", host.address, packet.hex())
    process.wait_until(lambda: counters(host)["dropped_challenges"] > 0, "counting them", timeout=10)
    flood.kill()


@pytest.mark.exhaustive
def test_a_stopped_process_is_awaited_under_a_new_key_and_a_new_stand_in(host):
    need_programs("ib_write_bw")
    keygen(host, "cluster.key", "new")
    run = ("veroce", "run", *KEY, "--impair", "delay=2ms", "--", "ib_write_bw", "-F", "-n", 10**6, "-t", 2)
    server = host.start(*run)
    server.wait_for_port(18515)
    # The server is idle, and reads its file within a second.
    host.run("mv", "new", "cluster.key")
    time.sleep(1.7)
    client = host.start(*run, host.address)
    client.wait_until(lambda: counters(host)["packets_sent"] > 20, "talking")

    def outlast_a_stop():
        server.signal(signal.SIGSTOP)
        time.sleep(0.9)
        server.signal(signal.SIGCONT)
        received = counters(host, client.pid)["packets_received"]
        client.wait_until(lambda: counters(host, client.pid)["packets_received"] > received + 20, "going on")
        assert client.stderr == ""

    outlast_a_stop()
    (old,) = stand_ins(host)
    os.kill(old, signal.SIGKILL)
    eventually(lambda: set(stand_ins(host)) - {old})
    outlast_a_stop()


def test_recorded_and_forged_answers_keep_nobody_waiting_for_a_dead_process(make_lab):
    need_programs("ib_write_bw")
    lab = make_lab("routed", 1, "20mbit")
    keygen(lab.a)
    # Its QPs give up after 2.1 s of silence.
    run = ("veroce", "run", *KEY, "--", "ib_write_bw", "-F", "-n", 10**6, "-t", 2, "-u", 16)
    server = lab.b.start(*run)
    server.wait_for_port(18515)
    client = lab.a.start(*run, lab.b.address)
    client.wait_until(lambda: counters(lab.a)["packets_received"] > 10, "writing")
    server.signal(signal.SIGSTOP)
    with recording(lab.b, "eth0"):
        time.sleep(1.6)
    recorded = datagrams(lab.a.directory / "wire.pcap")
    assert {it.data[0] for it in recorded} == {0xFE}
    answer = next(it.data for it in recorded if it.data[1] == STOPPED)

    server.kill()
    eventually(lambda: not stand_ins(lab.b))
    shutil.copy(SOURCES / "impostor.py", lab.b.directory)
    lab.b.start("/usr/bin/python3", "impostor.py", lab.b.address, answer.hex())

    def are_both_counted():
        now = counters(lab.a)
        return now["dropped_replayed"] > 1 and now["dropped_forged"] > 1

    client.wait_until(are_both_counted, "counting them")
    assert "gave up on" in client.wait(timeout=4, check=False).stderr
