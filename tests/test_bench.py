"""`veroce bench`: its table, its JSON, its checks, and a listener among difficult clients."""

import json
import signal
from pathlib import Path

import pytest

PORT = 18794
OPS = ["write", "read", "send", "atomic"]
FAULTS = "loss=2%,reorder=5%,duplicate=0.5%,corrupt=0.5%,seed=7"

# Stands between a client and the listener, and rewrites the client's lines with a regular expression.
MEDDLER = f"""
import re, socket, sys, threading
client, _ = socket.create_server(("127.0.0.1", {PORT + 1})).accept()
listener = socket.create_connection(("127.0.0.1", {PORT}))
def back():
    for line in listener.makefile("rb"):
        client.sendall(line)
threading.Thread(target=back, daemon=True).start()
for line in client.makefile("r"):
    listener.sendall(re.sub(sys.argv[1], sys.argv[2], line).encode())
"""

# Sends the listener some bytes, and prints its answer.
STRANGER = f"""
import contextlib, socket, sys
with socket.create_connection(("127.0.0.1", {PORT})) as listener:
    with contextlib.suppress(OSError):
        listener.sendall(sys.argv[1].encode() * int(sys.argv[2]))
    print(listener.makefile().readline())
"""


def bench(host, *flags, duration="100ms"):
    return json.loads(host.run("veroce", "bench", "--json", "--duration", duration, *flags).stdout)


def listen(host, *flags):
    listener = host.start("veroce", "bench", "--listen", *flags)
    listener.wait_for_output("listening on")
    return listener


def meddled(host, pattern, replacement, *flags):
    host.start("/usr/bin/python3", "-c", MEDDLER, pattern, replacement).wait_for_port(PORT + 1)
    flags = ["--connect", "127.0.0.1", "--port", PORT + 1, "--duration", "50ms", *flags]
    return host.run("veroce", "bench", *flags, check=False)


def wait_for_device(client):
    """A client opens its device once it has asked the listener for a test."""
    threads = Path(f"/proc/{client.pid}/task")
    client.wait_until(lambda: len(list(threads.iterdir())) > 1, "opening the device")


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_the_table_shows_both_protocols(host):
    table = host.run("veroce", "bench", "--duration", "50ms").stdout
    assert table.count("veRoCE") == table.count("RoCEv2") == 2
    for label in [
        "no loss",
        "0.1% loss",
        "2% loss ",
        "5% reordered",
        "Send, one way, median",
        "Writes a second",
    ]:
        [row] = [line for line in table.splitlines() if line.startswith(label)]
        figures = [word for word in row.removeprefix(label).split() if word.replace(".", "").isdigit()]
        assert len(figures) == 2 and all(float(figure) > 0 for figure in figures), row


@pytest.mark.parametrize("protocol", ["veroce", "rocev2"])
@pytest.mark.parametrize("op", OPS)
def test_every_operation_survives_faults(host, op, protocol):
    report = bench(host, "--op", op, "--protocol", protocol, "--impair", FAULTS, "--qps", 2)
    assert (report["verified"], report["op"], report["protocol"]) == (True, op, protocol)
    assert 0 < report["packets"]["retransmitted"] < report["packets"]["sent"]
    bits = 8 * report["messages"] * report["size"]
    assert report["goodput_gbps"] == pytest.approx(bits / report["seconds"] / 1e9)
    assert sum(report["goodput_gbps_by_qp"]) == pytest.approx(report["goodput_gbps"])
    if op != "atomic":
        destination = report["counters"]["client" if op == "read" else "listener"]
        assert 8 * destination["bytes_received"] == bits


@pytest.mark.parametrize("op", OPS)
def test_latency_is_half_the_round_trip(host, op):
    report = bench(host, "--op", op, "--latency", "--impair", "delay=2ms")
    latency = report["latency_us"]
    assert report["verified"] and 1990 <= latency["min"] <= latency["p50"] <= latency["p99"]
    assert 2 * latency["min"] * report["messages"] <= report["seconds"] * 1e6


@pytest.mark.parametrize("size", [0, 1, 4095, 4097, "20MiB"])
def test_awkward_sizes(host, size):
    for op in ["write", "read", "send"]:
        assert bench(host, "--op", op, "--size", size, duration="10ms")["verified"]


def test_ten_thousand_qps(host):
    report = bench(host, "--op", "send", "--qps", 10_000, "--size", 1000)
    assert report["verified"] and len(report["goodput_gbps_by_qp"]) == 10_000
    assert min(report["goodput_gbps_by_qp"]) > 0


@pytest.mark.parametrize("mode", [[], ["--latency"]], ids=["stream", "latency"])
@pytest.mark.parametrize("op", OPS)
def test_wrong_bytes_fail_the_run(host, op, mode):
    listen(host)
    # With another seed, the two sides disagree on every byte.
    result = meddled(host, r'"seed":\d+', '"seed":1', "--op", op, "--json", *mode)
    assert result.returncode == 1 and "delivered wrong data" in result.stderr, result
    assert json.loads(result.stdout)["verified"] is False


def test_a_listener_serves_unlike_clients_at_once(make_lab, directory):
    lab = make_lab("direct")
    listen(lab.b)
    flags = ["veroce", "bench", "--json", "--duration", "300ms", "--op", "read", "--connect"]
    clients = [
        lab.a.start(*flags, lab.b.address, "--protocol", "rocev2"),
        lab.a.start(*flags, lab.b.address, "--impair", "loss=5%"),
        lab.a.start(*flags, lab.b.address6, "--size", 64, "--depth", 1, "--pcap", "client.pcap"),
    ]
    rocev2, lossy, _ = reports = [json.loads(client.wait().stdout) for client in clients]
    assert all(report["verified"] for report in reports)
    assert rocev2["counters"]["client"]["sacks_sent"] == 0
    assert lossy["counters"]["listener"]["packets_retransmitted"] > 0
    assert [path.name for path in directory.glob("*.pcap")] == ["client.pcap"]


def test_a_listener_outlasts_bad_clients(host, directory):
    listener = listen(host, "--max-memory", "64MiB")
    for text, times, answer in [("GET / HTTP/1.0\n", 1, "does not speak"), ("x" * 4096, 1025, "too long")]:
        host.run("/usr/bin/python3", "-c", STRANGER, text, times, check=False)
        listener.wait_for_output(answer)
    for pattern, replacement, reason in [
        (r'"size":\d+', '"size":1000000000', "--max-memory"),
        (r'"qps":\d+', '"qps":4000000000', "--qps is from"),
        (r'"settings":{', '"settings":{"pcap":"theirs.pcap"', "cannot choose"),
        (r"127\.0\.0\.1", "127.0.0.9", "but its connection is with"),
    ]:
        result = meddled(host, pattern, replacement, "--op", "write")
        assert result.returncode == 1 and reason in result.stderr, result
    assert not list(directory.glob("*.pcap"))

    vanishing = host.start("veroce", "bench", "--connect", "127.0.0.1", "--op", "send", "--duration", 60)
    wait_for_device(vanishing)
    before = listener.stderr.count("went away")
    vanishing.kill()
    listener.wait_until(lambda: listener.stderr.count("went away") > before, "noticing")
    assert bench(host, "--connect", "127.0.0.1")["verified"]


@pytest.mark.parametrize("mode", [[], ["--latency"]], ids=["stream", "latency"])
def test_a_client_outlasts_its_listener(host, mode):
    listener = listen(host)
    client = host.start("veroce", "bench", "--connect", "127.0.0.1", "--op", "send", "--duration", 600, *mode)
    wait_for_device(client)
    listener.kill()
    result = client.wait(check=False)
    assert result.returncode == 1 and "error: " in result.stderr, result


def test_a_killed_run_leaves_no_process(host):
    run = host.start("veroce", "bench", "--op", "write", "--duration", 600)
    wait_for_device(run)
    children = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
    assert children
    run.signal(signal.SIGKILL)
    host.start("sleep", 60).wait_until(lambda: all(map(has_ended, children)), "the second process ended")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--connect 127.0.0.1", "veroce bench --listen"),
        ("--op atomic --size 64", "8 bytes"),
        ("--size 3GiB", "at most 2GiB"),
        ("--impair loss=100%", "gave up on 127.0.0.1"),
        ("--depth 0", "--depth is from 1"),
        ("--duration 0", "more than zero"),
        ("--impair los=2%", "did you mean `loss`"),
        ("--listen --op read", "cannot be used with"),
    ],
)
def test_mistakes_are_explained(host, flags, reason):
    result = host.run("veroce", "bench", *flags.split(), check=False)
    assert result.returncode != 0 and reason in result.stderr, result


def test_no_setting_is_ignored(host):
    lossy = host.run("env", "VEROCE_IMPAIR=loss=10%", "veroce", "bench", "--duration", "100ms")
    assert "of them again" in lossy.stdout and "no loss" not in lossy.stdout
    assert "add --connect" in host.run("veroce", "bench", "--device", "eth0", check=False).stderr
    listen(host)
    astray = host.run("veroce", "bench", "--connect", host.address, "--device", "lo", check=False)
    assert astray.returncode == 1 and "leave out --device" in astray.stderr
