"""`veroce doctor` finds each fault that we build into a network, and no other."""

import json

import pytest

# These depend on the limits of the machine that runs the tests.
BUFFERS = {"receive buffer", "send buffer", "peer's buffer"}


def troubles(host, *words):
    result = host.run("veroce", "doctor", "--json", *words, check=False)
    findings = json.loads(result.stdout)["findings"]
    assert result.returncode == any(it["verdict"] == "fail" for it in findings)
    assert all((it["verdict"] == "ok") == (it["remedy"] is None) for it in findings)
    bad = [it for it in findings if it["verdict"] != "ok" and it["check"] not in BUFFERS]
    return {it["check"]: f"{it['verdict']}: {it['detail']}; {it['remedy']}" for it in bad}


def listening(lab):
    lab.b.start("veroce", "doctor", "--listen").wait_for_output("listening on")
    return lab


def on_router(lab, *words):
    lab.a.run("ip", "netns", "exec", f"{lab.name}-r1", *words, root=True)


def test_a_sound_path_has_no_troubles(make_lab):
    lab = listening(make_lab("routed", 2))
    assert troubles(lab.a, lab.b.address) == troubles(lab.a, lab.b.address6) == {}
    assert (
        "ok   path mtu        the path carries 9000 bytes"
        in lab.a.run("veroce", "doctor", lab.b.address).stdout
    )
    assert "--listen" in troubles(lab.b)["ports"]


def test_faults_of_the_host(host):
    assert troubles(host) == {}
    host.run("ip", "link", "set", "eth0", "mtu", 1500, root=True)
    host.run("ethtool", "-K", "eth0", "tx", "off", root=True)
    host.run("sysctl", "-w", "net.ipv4.ip_local_port_range=1024 65535", root=True)
    squat = "import socket, signal; s = socket.socket(type=2); s.bind(('', 4791)); signal.pause()"
    host.start("/usr/bin/python3", "-c", squat).wait_for_port(4791, "udp")
    found = troubles(host)
    assert set(found) == {"mtu", "offloads", "source ports", "ports"}
    assert found["ports"].startswith("fail: UDP port 4791") and "ethtool -K eth0 tx on" in found["offloads"]
    greedy = host.run("veroce", "doctor", "--receive-buffer", "512MiB", check=False)
    assert "sysctl -w net.core.rmem_max=536870912" in greedy.stdout


def test_a_peer_that_is_not_listening(make_lab):
    lab = make_lab("direct")
    found = troubles(lab.a, lab.b.address)
    assert set(found) == {"reach RoCEv2", "reach veRoCE"} and "doctor --listen" in found["reach veRoCE"]


@pytest.mark.parametrize(
    ("hook", "rule", "check", "text"),
    [
        ("filter", "udp dport 4794 drop", "reach veRoCE", "fail: 10.78.2.2 does not answer on UDP 4794"),
        ("nat", "oifname path0 masquerade", "nat", "arrives as 10.78.100.1"),
        ("filter", "oifname path0 ip dscp 48 ip dscp set 0", "dscp", "warn: 48 becomes 0 on the way there"),
        ("filter", "oifname host ip ecn set not-ect", "ecn", "warn: ECT(0) becomes Not-ECT on the way back"),
        ("filter", "ip length gt 1400 drop", "path mtu", "fail: the path carries 1400 bytes"),
    ],
    ids=["firewall", "nat", "dscp", "ecn", "black-hole"],
)
def test_faults_of_the_path(make_lab, hook, rule, check, text):
    lab = listening(make_lab("routed"))
    on_router(
        lab, "nft", f"table ip fault {{ chain it {{ type {hook} hook postrouting priority 0; {rule}; }}; }}"
    )
    found = troubles(lab.a, lab.b.address)
    assert list(found) == [check] and text in found[check]


def test_faults_of_one_link_among_two(make_lab):
    lab = listening(make_lab("routed", 2))
    on_router(lab, "ip", "link", "set", "path1", "mtu", 1500)
    assert "carries 1500 bytes" in troubles(lab.a, lab.b.address)["path mtu"]
    assert troubles(lab.a, lab.b.address, "--mtu", 1024) == {}
    rule = "oifname path0 ip dscp 48 ip dscp set 0"
    on_router(
        lab, "nft", f"table ip fault {{ chain it {{ type filter hook postrouting priority 0; {rule}; }}; }}"
    )
    assert list(troubles(lab.a, lab.b.address, "--mtu", 1024)) == ["dscp"]


def test_a_dead_link_is_not_taken_for_a_firewall(make_lab):
    lab = listening(make_lab("routed", 2))
    lab.netlab("cut", 1)
    found = troubles(lab.a, lab.b.address, "--paths", 128)
    assert list(found) == ["paths"] and "of 128 source ports get an answer" in found["paths"]
