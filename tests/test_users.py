"""Users who share an address. Root comes first, and so has ports 4791 and 4794."""

import json
import re
import signal
import time

import pytest
from rdmacm import build_cases, converse
from support import need_programs

PORT = 20000
GUEST_PORTS = "61762-61949"
THIRD_USER = ("setpriv", "--reuid=61003", "--regid=61003", "--clear-groups")


def come_first(host):
    need_programs("ibv_rc_pingpong", "nft")
    process = host.start("veroce", "run", "--", "ibv_rc_pingpong", "-g", 0, "-e", "-p", PORT + 1, root=True)
    process.wait_for_port(PORT + 1)
    return process


def watch(host, ports, verdict="accept"):
    """Gives a function that counts the packets that have come to these UDP ports."""
    rule = f"udp dport {{ {ports} }} counter {verdict}"
    host.run(
        "nft", f"table inet it {{ chain it {{ type filter hook input priority 0; {rule}; }}; }}", root=True
    )
    return lambda: int(re.findall(r"packets (\d+)", host.run("nft", "list ruleset", root=True).stdout)[0])


def pingpong(server_host, client_host, program="ibv_rc_pingpong", options=()):
    command = ("veroce", "run", "--shared-memory", "off", *options, "--", program, "-g", 0, "-e", "-c")
    command += ("-n", 20, "-s", 1000, "-p", PORT)
    server = server_host.start(*command)
    server.wait_for_port(PORT)
    for result in (client_host.run(*command, server_host.address, timeout=20), server.wait()):
        assert "20 iters" in result.stdout and not result.stderr, str(result)


def test_on_one_host_nothing_of_later_users_reaches_the_first(host):
    need_programs("rping")
    come_first(host)
    seen = watch(host, "4791, 4794")
    host.run("veroce", "keygen", "key")
    pingpong(host, host)
    pingpong(host, host, "ibv_ud_pingpong")
    pingpong(host, host, options=("--protocol", "rocev2"))
    pingpong(host, host, options=("--key-file", "key"))
    assert seen() == 0


def test_on_one_host_two_later_users_connect_without_the_first(host, veroce):
    come_first(host)
    cases, env = build_cases(veroce.parent), {"ADDRESS": host.address}
    server = host.start("veroce", "run", "--", cases, "accept_and_await_the_end", env=env)
    server.wait_for_output("listening")
    seen = watch(host, "4791, 4794")
    run = ("veroce", "run", "--library-dir", "lib", "--")
    host.start(*THIRD_USER, *run, cases, "connect_and_stay", env=env, root=True)
    server.wait_for_output("established", timeout=20)
    assert seen() == 0


def test_what_another_host_sends_to_a_later_user_does_not_reach_the_first(make_lab, veroce):
    lab = make_lab("routed")
    come_first(lab.b)
    seen = watch(lab.b, "4791, 4794")
    pingpong(lab.b, lab.a)
    pingpong(lab.b, lab.a, "ibv_ud_pingpong")
    cases, env = build_cases(veroce.parent), {"ADDRESS": lab.a.address}
    server = lab.a.start("veroce", "run", "--", cases, "accept_and_await_the_end", env=env)
    server.wait_for_output("listening")
    # A listener that is slow finds the request repeated, and asks for patience before it has a QP.
    server.signal(signal.SIGSTOP)
    requests = watch(lab.a, "4791")
    client = lab.b.start("veroce", "run", "--", cases, "connect_and_stay", env=env)
    client.wait_until(lambda: requests() >= 2, "repeating its request")
    server.signal(signal.SIGCONT)
    server.wait_for_output("established", timeout=20)
    assert seen() == 0


def test_a_later_users_listener_is_reached_from_another_host(make_lab):
    need_programs("rping")
    lab = make_lab("direct")
    come_first(lab.b)
    direct = watch(lab.b, GUEST_PORTS)
    rping = ("veroce", "run", "--", "rping", "-a", lab.b.address, "-V", "-C", 50)
    converse(lab.b.start(*rping, "-s"), lambda: lab.a.start(*rping, "-c"))
    assert direct() >= 50


@pytest.mark.parametrize("verdict", ["drop", "reject"])
def test_behind_a_firewall_a_later_user_is_relayed(make_lab, verdict):
    lab = make_lab("direct")
    come_first(lab.b)
    refused = watch(lab.b, GUEST_PORTS, verdict)
    # No datagram is resent, so this also shows that none was lost while the port was tried.
    pingpong(lab.b, lab.a, "ibv_ud_pingpong")
    assert refused() > 0


def test_a_later_users_stopped_process_is_awaited_with_a_key_and_its_dead_one_is_not(make_lab):
    need_programs("ib_write_bw")
    lab = make_lab("direct")
    come_first(lab.b)
    lab.a.run("veroce", "keygen", "key")
    # Its QPs give up after 0.54 s of silence.
    run = ("veroce", "run", "--key-file", "key", "--impair", "delay=2ms", "--")
    run += ("ib_write_bw", "-F", "-n", 10**6, "-t", 2)
    server = lab.b.start(*run)
    server.wait_for_port(18515)
    client = lab.a.start(*run, lab.b.address)
    direct = watch(lab.b, GUEST_PORTS)
    client.wait_until(lambda: direct() > 20, "writing")
    server.signal(signal.SIGSTOP)
    # This outlasts a connection between the two stand-ins.
    time.sleep(3)
    server.signal(signal.SIGCONT)
    before = direct()
    client.wait_until(lambda: direct() > before + 20, "going on")
    assert client.stderr == ""
    server.kill()
    assert "gave up" in client.wait(check=False, timeout=10).stderr


def test_both_users_take_up_an_address_that_is_added_later(make_lab):
    host = make_lab("direct").b
    first = come_first(host)
    later = host.start("veroce", "run", "--", "ibv_rc_pingpong", "-g", 0, "-e", "-p", PORT)
    later.wait_for_port(PORT)
    host.run("ip", "address", "add", "10.78.2.9/16", "dev", "eth0", root=True)

    def lists_it(root):
        devices = json.loads(host.run("veroce", "stat", "--json", root=root).stdout)["devices"]
        return devices and all("10.78.2.9" in device["addresses"] for device in devices)

    first.wait_until(lambda: lists_it(True), "seeing the address")
    later.wait_until(lambda: lists_it(False), "seeing the address")


TAKE = """
import errno, socket, sys
for address in (sys.argv[1], "0.0.0.0"):
    for port in (4791, 4794, 61762, 61763):
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as it:
            it.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            it.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            try:
                it.bind((address, port))
            except OSError as error:
                print(errno.errorcode[error.errno])
"""


def test_no_other_user_can_bind_a_port_that_is_in_use(host):
    come_first(host)
    host.start("veroce", "run", "--", "ibv_rc_pingpong", "-g", 0, "-e", "-p", PORT).wait_for_port(PORT)
    taken = host.run(*THIRD_USER, "/usr/bin/python3", "-c", TAKE, host.address, root=True)
    assert taken.stdout == "EADDRINUSE\n" * 8


HOLD = """
import signal, socket
it = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
it.bind(("0.0.0.0", 61763))
signal.pause()
"""


def test_a_slot_whose_port_another_program_has_is_passed_over(host):
    come_first(host)
    host.start("/usr/bin/python3", "-c", HOLD, root=True).wait_for_port(61763, "udp")
    seen = watch(host, "4791, 4794, 61763")
    pingpong(host, host, "ibv_ud_pingpong")
    assert seen() == 0
