"""Which devices a program is shown, through verbs and under /sys."""

import re

import pytest
from rdmacm import converse
from support import need_programs

RUN = ("veroce", "run", "--")
DEVICE = "/sys/class/infiniband/veroce0"
SECOND_LINK = """
    ip link add eth1 type veth peer stub1 && ip link set stub1 addrgenmode none && ip link set stub1 up
    ip address add 10.79.1.2/24 dev eth1 && ip link set eth1 up
"""


def listed(host, *words, **how):
    need_programs("ibv_devices")
    return re.findall(r"veroce\d+", host.run(*RUN, "ibv_devices", *words, **how).stdout)


def shell(host, script):
    result = host.run(*RUN, "bash", "-ec", script)
    assert result.stderr == ""
    return result.stdout.splitlines()


def test_loopback_is_listed_only_if_it_is_alone_or_named(host):
    host.run("sh", "-ec", SECOND_LINK, root=True)
    assert listed(host) == ["veroce0", "veroce2"]
    assert listed(host, "-dveroce1") == ["veroce0", "veroce1", "veroce2"]
    assert listed(host, env={"NCCL_IB_HCA": "=veroce1:1"}) == ["veroce0", "veroce1", "veroce2"]
    assert listed(host, "veroce10") == ["veroce0", "veroce2"]
    assert listed(host, env={"VEROCE_DEVICE": "eth0,lo"}) == ["veroce0", "veroce1"]
    host.run("sh", "-ec", "ip link delete eth0; ip link delete eth1", root=True)
    assert shell(host, f"cat {DEVICE}/ports/1/gid_attrs/ndevs/0") == ["lo"]


def test_with_no_default_route_the_first_working_interface_is_first(host):
    host.run("sh", "-ec", f"{SECOND_LINK} ip route delete default", root=True)
    netdevs = "cat /sys/class/infiniband/*/ports/1/gid_attrs/ndevs/0"
    assert (listed(host), shell(host, netdevs)) == (["veroce0", "veroce2"], ["eth0", "eth1"])
    host.run("ip", "link", "set", "stub", "down", root=True)
    assert shell(host, netdevs) == ["eth1", "eth0"]


PARENT = "/sys/devices/virtual/veroce/eth0"
WAYS = {
    "ls /sys/class/infiniband_verbs | xargs": "abi_version uverbs0",
    f"cd {DEVICE}/ports/1; cat gid_attrs/types/0 state rate | xargs": "RoCE v2 4: ACTIVE 25 Gb/sec (1X EDR)",
    "cat /sys/class/infiniband/*/ports/1/gids/0": "0000:0000:0000:0000:0000:ffff:0a4f:0002",
    f"cd -P {DEVICE} && /bin/pwd": f"{PARENT}/infiniband/veroce0",
    f"realpath {DEVICE}/../..": PARENT,
    f"readlink {DEVICE}": "../../devices/virtual/veroce/eth0/infiniband/veroce0",
    f"ls -l {DEVICE}/ | grep -o 'device -> .*'": "device -> ../../../eth0",
    f"cat {DEVICE}/./device/../eth0/numa_node": "-1",
    f"find {DEVICE}/ -name state": f"{DEVICE}/ports/1/state",
    f"grep -rl ACTIVE {DEVICE}/ports/": f"{DEVICE}/ports/1/state",
    f"cp -r {DEVICE}/ports copy && cat copy/1/counters/symbol_error": "0",
    "cd /sys/class && ls infiniband": "veroce0",
    "ls -d /sys/class/infiniband/../net": "/sys/class/infiniband/../net",
    "ls /sys/class/net/eth0/device/infiniband": "veroce0",
    "test -c /dev/infiniband/uverbs0 && ls /dev/infiniband | xargs": "rdma_cm uverbs0",
    "test -e /sys/class/infiniband/veroce9 || echo absent": "absent",
    f"(echo 1 >{DEVICE}/node_desc) 2>&1 | grep -o 'Permission denied'": "Permission denied",
    f"python3 -c 'import os; print(os.path.realpath(\"{DEVICE}/device\", strict=True))'": PARENT,
}


@pytest.mark.parametrize("way", WAYS, ids=range(len(WAYS)))
def test_sysfs_answers_every_way_of_asking(host, way):
    assert shell(host, way) == [WAYS[way]]


def test_sysfs_follows_the_interface(host):
    look = f"cd {DEVICE}/ports/1; cat state; ls gid_attrs/types"
    assert shell(host, look) == ["4: ACTIVE", "0", "1"]
    host.run("sh", "-ec", "ip link set stub down; ip address delete fd79::2/64 dev eth0", root=True)
    assert shell(host, look) == ["1: DOWN", "0"]


def test_counters_keep_what_programs_that_have_ended_sent(host):
    need_programs("rping")
    script = f"""
        cd {DEVICE}/ports/1/counters; cat port_xmit_data
        rping -s -S 4096 -C 10 & until rping -c -S 4096 -C 10 -a {host.address}; do :; done 2>/dev/null; wait
        cat port_xmit_data port_rcv_data"""
    before, sent, received = map(int, host.run(*RUN, "bash", "-c", script).stdout.split()[-3:])
    # Each ping reads 4096 bytes and writes them back, and the unit is four bytes.
    assert 10 * 2 * 1024 <= sent - before < 2 * 10 * 2 * 1024 and received >= 10 * 2 * 1024


def test_a_more_specific_route_still_wins_over_the_devices_own_link(make_lab):
    """As when a container reaches its host by the host's outer address."""
    need_programs("rping")
    lab = make_lab("direct")
    lab.b.run("sh", "-ec", f"{SECOND_LINK} ip route add default dev eth1 metric 500", root=True)
    lab.a.run("ip", "route", "add", "10.79.1.2", "via", lab.b.address, root=True)
    server = lab.b.start(*RUN, "rping", "-s", "-C", 2)
    converse(server, lambda: lab.a.start(*RUN, "rping", "-c", "-C", 2, "-a", "10.79.1.2"))
