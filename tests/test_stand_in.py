"""The process that stands in for the kernel: for programs that die or stop, and for other users."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from rdmacm import build_cases
from stand_in import eventually, stand_ins
from support import REPOSITORY, need_programs

RUN = ("veroce", "run", "--")
PORT = 20000


@pytest.fixture(scope="module")
def cases(veroce):
    return build_cases(veroce.parent)


def pingpong(host, *words, options=(), **how):
    """Its QPs give up after 0.54 s of silence."""
    need_programs("ibv_rc_pingpong")
    command = ("ibv_rc_pingpong", "-g", 0, "-e", "-c", "-p", PORT, *words)
    return host.start("veroce", "run", *options, "--", *command, **how)


def conversation(server_host, client_host, count, options=(), **how):
    server = pingpong(server_host, "-n", count, options=options, **how)
    server.wait_for_port(PORT)
    return server, pingpong(client_host, "-n", count, server_host.address, options=options)


def await_traffic(host, client, **how):
    def sent():
        devices = json.loads(
            host.run("veroce", "stat", "--json", "--pid", client.pid, check=False, **how).stdout or "{}"
        )
        return any(device["totals"]["packets_sent"] > 10 for device in devices.get("devices", []))

    client.wait_until(sent, "sending")


def kill_stand_in(host, user=None):
    """Returns once it is dead."""
    (old,) = [pid for pid in stand_ins(host) if user in (None, os.stat(f"/proc/{pid}").st_uid)]
    os.kill(old, signal.SIGKILL)
    eventually(lambda: old not in stand_ins(host))


def holder(host):
    """An idle program of root's, which has the ports."""
    process = pingpong(host, "-p", PORT + 1, root=True)
    process.wait_for_port(PORT + 1)
    return process


@pytest.mark.parametrize("story", ["alone", "under loss", "as a guest", "after its stand-in"])
def test_a_killed_process_disconnects_its_peer_on_another_host(make_lab, cases, story):
    lab = make_lab("routed")
    env = {"ADDRESS": lab.b.address}
    if story == "as a guest":
        holder(lab.a)
    server = lab.b.start(*RUN, cases, "accept_and_await_the_end", env=env)
    server.wait_for_output("listening")
    client = lab.a.start(*RUN, cases, "connect_and_stay", env=env)
    server.wait_for_output("established")
    if story == "under loss":
        lab.netlab("loss", 10)
    if story == "after its stand-in":
        kill_stand_in(lab.a)
        eventually(lambda: stand_ins(lab.a))
    client.kill()
    assert "disconnected" in server.wait(timeout=2).stdout
    if story != "as a guest":
        eventually(lambda: not lab.a.run("ss", "-Huax").stdout and not stand_ins(lab.a))


@pytest.mark.parametrize("story", ["a key", "a changed key", "rocev1"])
def test_a_killed_process_disconnects_its_peer_however_they_talk(make_lab, cases, story):
    lab = make_lab("direct")
    lab.a.run("sh", "-c", "veroce keygen key; veroce keygen new", root=True)
    options = ("--protocol", "rocev1") if story == "rocev1" else ("--key-file", "key")
    run, how = ("veroce", "run", *options, "--", cases), {"env": {"ADDRESS": lab.b.address}, "root": True}
    server = lab.b.start(*run, "accept_and_await_the_end", **how)
    server.wait_for_output("listening")
    client = lab.a.start(*run, "connect_and_stay", **how)
    server.wait_for_output("established")

    def handshakes():
        (device,) = json.loads(lab.a.run("veroce", "stat", "--json", root=True).stdout)["devices"]
        return device["counters"]["sessions_established"]

    if story == "a changed key":
        before = handshakes()
        lab.a.run("mv", "new", "key", root=True)
        eventually(lambda: handshakes() > before)
    client.kill()
    assert "disconnected" in server.wait(timeout=2).stdout


@pytest.mark.parametrize("way", ["veroce", "rocev2", "rocev1", "key"])
def test_a_stopped_peer_is_awaited_and_a_dead_host_is_not(make_lab, way):
    need_programs("ib_write_bw")
    is_v1 = way == "rocev1"
    lab = make_lab("direct") if is_v1 else make_lab("routed", 1, "20mbit")
    lab.a.run("veroce", "keygen", "key")
    options = ("--key-file", "key") if way == "key" else ("--protocol", way)
    command = ("veroce", "run", *options, "--", "ib_write_bw", "-F", "-n", 10**6, "-t", 2)
    server = lab.b.start(*command, root=is_v1)
    server.wait_for_port(18515)
    client = lab.a.start(*command, lab.b.address, root=is_v1)
    await_traffic(lab.a, client, root=is_v1)
    server.signal(signal.SIGSTOP)
    time.sleep(1.5)
    assert client.running and client.stderr == ""
    if is_v1:
        lab.b.run("ip", "address", "flush", "to", lab.b.address, root=True)
    else:
        lab.netlab("loss", 100)
    assert "gave up on" in client.wait(timeout=3, check=False).stderr


def test_a_stopped_peer_that_is_killed_is_named(make_lab):
    lab = make_lab("direct")
    command = (*RUN, "ib_write_bw", "-F", "-n", 10**6, "-t", 2)
    bystander = pingpong(lab.b)
    bystander.wait_for_port(PORT)
    server = lab.b.start(*command)
    server.wait_for_port(18515)
    client = lab.a.start(*command, lab.b.address)
    await_traffic(lab.a, client)
    server.signal(signal.SIGSTOP)
    time.sleep(0.8)
    server.kill()
    assert "no running program there has such a QP" in client.wait(timeout=3, check=False).stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("key", ["none", "key"])
def test_a_stopped_listener_outlasts_the_handshakes_retries(make_lab, cases, key):
    lab = make_lab("direct")
    lab.a.run("veroce", "keygen", "key")
    env = {"ADDRESS": lab.b.address, "VEROCE_KEY_FILE": key}
    server = lab.b.start(*RUN, cases, "accept_and_await_the_end", env=env)
    server.wait_for_output("listening")
    server.signal(signal.SIGSTOP)
    client = lab.a.start(*RUN, cases, "connect_and_stay", env=env)
    time.sleep(13)
    server.signal(signal.SIGCONT)
    server.wait_for_output("established", timeout=5)
    assert client.running


@pytest.mark.parametrize("story", ["member", "guest", "guest of one who has left"])
def test_killing_a_stand_in_loses_no_connection(make_lab, story):
    lab = make_lab("direct")
    first = holder(lab.b) if story != "member" else None
    server, client = conversation(lab.b, lab.a, 300, options=("--impair", "delay=2ms"))
    await_traffic(lab.a, client)
    if story == "guest of one who has left":
        first.kill()
    kill_stand_in(lab.b, 0 if first else None)
    assert client.running
    for result in (client.wait(), server.wait()):
        assert "300 iters" in result.stdout and not result.stderr, str(result)


def test_users_see_nothing_of_each_other(make_lab, cases, directory):
    lab = make_lab("direct")
    first = pingpong(lab.b, "-p", PORT + 1, options=("--pcap", "first.pcap"), root=True)
    first.wait_for_port(PORT + 1)
    server, client = conversation(lab.b, lab.a, 20)
    assert "20 iters" in client.wait().stdout and server.wait()
    assert lab.b.run("veroce", "decode", directory / "first.pcap", root=True).stdout == ""

    env = {"ADDRESS": lab.b.address}
    guest = lab.b.start(*RUN, cases, "accept_and_await_the_end", env=env)
    guest.wait_for_output("listening")
    assert f"pid={guest.pid}," not in lab.b.run("ss", "-Huanp", "sport = 4791", root=True).stdout
    refused = lab.b.run(*RUN, cases, "accept_and_await_the_end", env=env, root=True, check=False, timeout=10)
    assert "port 7502 is already taken" in refused.stderr


ASK = """
import socket, sys
name = f"\\0veroce/2/link{socket.if_nametoindex('eth0')}/user0"
for message in [b"\\1", b"\\3\\1", b"\\3\\2", b"\\7" + bytes(400), b"\\xff", b""]:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as asker:
        asker.connect(name)
        asker.send(message)
        print(socket.recv_fds(asker, 100, 8)[:2])
"""


def test_another_user_is_given_nothing_and_cannot_claim_a_slot(host):
    holder(host)
    before = stand_ins(host)
    assert host.run("/usr/bin/python3", "-c", ASK, timeout=10).stdout == "(b'', [])\n" * 6
    assert stand_ins(host) == before


PARENT = """
import ctypes, os, signal, sys
PR_SET_CHILD_SUBREAPER = 36
ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
signal.signal(signal.SIGCHLD, lambda *_: sys.exit("SIGCHLD"))
reader, writer = os.pipe()
os.set_inheritable(writer, True)
verbs = ctypes.CDLL("libibverbs.so.1")
verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
assert verbs.ibv_open_device(ctypes.c_void_p(verbs.ibv_get_device_list(None)[0]))
os.close(writer)
assert os.read(reader, 1) == b""
try:
    os.waitpid(-1, os.WNOHANG | 0x40000000)
except ChildProcessError:
    print("childless", flush=True)
signal.pause()
"""


@pytest.mark.parametrize(
    "wrapper", [(), ("unshare", "--pid", "--fork", "--mount-proc")], ids=["plain", "pid-1"]
)
def test_the_stand_in_is_nobodys_child_and_holds_no_pipe(host, wrapper):
    host.start(*wrapper, *RUN, "/usr/bin/python3", "-c", PARENT, root=True).wait_for_output("childless", 10)
    assert len(stand_ins(host)) == (0 if wrapper else 1)


@pytest.mark.parametrize(
    "tool", [("strace", "-f", "-o", "/dev/null"), ("gdb", "-batch", "-ex", "run", "--args")]
)
def test_a_tracer_does_not_wait_for_the_stand_in(host, tool):
    need_programs(tool[0])
    first = host.start(*RUN, *tool, "ibv_rc_pingpong", "-g", 0, "-e", "-n", 5, "-p", PORT)
    first.wait_for_port(PORT)
    pingpong(host, "-p", PORT + 1).wait_for_port(PORT + 1)
    host.run(*RUN, "ibv_rc_pingpong", "-g", 0, "-e", "-n", 5, "-p", PORT, host.address)
    assert "5 iters" in first.wait(timeout=20).stdout and len(stand_ins(host)) == 1


OLDER = """
import os, signal, socket, sys
door = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
door.bind(f"\\0veroce/1/{os.geteuid()}/link{socket.if_nametoindex('eth0')}/door")
door.listen()
port = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
port.bind((sys.argv[1], 4794))
signal.pause()
"""


def test_a_program_of_the_first_release_is_named(host):
    host.start("/usr/bin/python3", "-c", OLDER, host.address).wait_for_port(4794, "udp")
    assert "runs on an older veroce" in pingpong(host).wait(check=False).stderr


@pytest.mark.parametrize("manner", ["refuse", "ignore"])
def test_a_sandbox_with_no_socket_options_works(host, veroce, manner):
    shim = veroce.with_name("no-options.so")
    subprocess.run(
        ["cc", "-shared", "-fPIC", REPOSITORY / "tests/sandbox/no_options.c", "-o", shim], check=True
    )
    env = {"LD_PRELOAD": str(shim), "MANNER": manner}
    server = pingpong(host, "-n", 20, "-s", 20000, env=env)
    server.wait_for_port(PORT)
    assert "no-options.so" in Path(f"/proc/{server.pid}/maps").read_text()
    assert "20 iters" in pingpong(host, "-n", 20, "-s", 20000, host.address, env=env).wait(timeout=20).stdout
    server.wait()


STORM = """
    for round in 1 2 3 4 5 6; do
        for user in 1 2 3; do
            port=$((21000 + 10 * round + user))
            as="setpriv --reuid 6100$user --regid 6100$user --clear-groups veroce run --library-dir lib --"
            pingpong="timeout 20 $as ibv_rc_pingpong -g 0 -e -n 50 -p $port"
            ($pingpong & server=$!
             until $pingpong localhost; do kill -0 $server || break; done
             wait $server && echo finished) &
        done
        wait
    done
"""


def test_users_who_start_and_end_at_once_all_get_through(host):
    need_programs("ibv_rc_pingpong")
    host.run("veroce", "env", "--library-dir", "lib", root=True)
    storm = host.run("bash", "-c", STORM, root=True)
    assert storm.stdout.count("finished") == 18 and "veroce:" not in storm.stderr, str(storm)
    eventually(lambda: not stand_ins(host))
