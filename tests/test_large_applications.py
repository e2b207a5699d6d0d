"""Mooncake, NIXL, PyTorch's RPC, Gloo, Ceph, Valkey and SPDK. Counters show that none falls back to TCP.

`tools/test --exhaustive` installs all but Valkey and SPDK, which are built from source.
"""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import time
import uuid
from pathlib import Path

import pytest
from support import REPOSITORY, need, need_programs
from support.counters import ReceivedBytes
from support.placements import LOSSY

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.parametrize("placement", ["one-address", "two-hosts", *LOSSY], indirect=True),
]

MIB = 1 << 20
PATIENCE_SECONDS = 240
SOURCES = REPOSITORY / "tests/applications"
# It has the packages of tools/packages/exhaustive/requirements.txt, and the system's.
PYTHON = Path(os.environ.get("VEROCE_TEST_PYTHON", "/var/cache/veroce-tests/bin/python"))
VALKEY = Path(os.environ.get("VEROCE_TEST_VALKEY", "/nonexistent"))
with_valkey = pytest.mark.skipif(
    not VALKEY.exists(), reason="needs VEROCE_TEST_VALKEY, a source tree built with BUILD_RDMA=yes"
)
SPDK = Path(os.environ.get("VEROCE_TEST_SPDK", "/nonexistent"))


def finish(*processes):
    try:
        return [process.wait(PATIENCE_SECONDS) for process in processes]
    except AssertionError as error:
        raise AssertionError("\n".join(map(str, [error, *(it.kill() for it in processes)]))) from None


def exchange_16_mib(placement, script, server_words, client_words, env=None):
    need(PYTHON.exists(), f"{PYTHON}, which `tools/test --exhaustive` makes")
    shutil.copy(SOURCES / script, placement.client.directory)
    counters = [ReceivedBytes(host) for host in (placement.server, placement.client)]
    server = placement.start(placement.server, PYTHON, script, *server_words, env=env)
    results = finish(placement.start(placement.client, PYTHON, script, *client_words, env=env), server)
    assert min(received() for received in counters) >= 16 * MIB
    assert "veroce:" not in "".join(result.stderr for result in results)


def test_mooncake(placement):
    target, initiator = ["target", placement.server.address], ["initiator", placement.client.address]
    exchange_16_mib(placement, "mooncake_pair.py", target, initiator)


def test_nixl(placement):
    exchange_16_mib(placement, "nixl_pair.py", ["target"], ["initiator"])


def test_pytorch_rpc(placement):
    # The namespaces share one host name, by which PyTorch would choose its address.
    env = {"TP_SOCKET_IFNAME": "eth0", "GLOO_SOCKET_IFNAME": "eth0"}
    master = placement.server.address
    exchange_16_mib(placement, "torch_rpc.py", [0, master], [1, master], env)


@pytest.fixture(scope="module")
def gloo_allreduce(veroce):
    need_programs("g++")
    need(Path("/usr/include/gloo").exists(), "libgloo-dev")
    program = veroce.with_name("gloo-allreduce")
    libraries = ["-lgloo", "-libverbs", "-pthread"]
    subprocess.run(
        ["g++", "-std=c++17", SOURCES / "gloo_allreduce.cc", "-o", program, *libraries], check=True
    )
    return program


def test_gloo(placement, gloo_allreduce):
    received = ReceivedBytes(placement.server)
    hosts = [placement.server, placement.client] * 2
    finish(*(placement.start(host, gloo_allreduce, rank, len(hosts)) for rank, host in enumerate(hosts)))
    # Twenty all-reduces of 1 MiB, for each of the host's ranks.
    assert received() >= 2 * 20 * MIB


CEPH_CONF = """
[global]
ms_type = async+rdma
fsid = {fsid}
mon_host = v2:{address}:3300
auth_cluster_required = none
auth_service_required = none
auth_client_required = none
ms_bind_msgr1 = false
run_dir = {home}
crash_dir = {home}
log_file = {home}/$name.log
mon_cluster_log_file = {home}/cluster.log
mon_data = {home}/mon
osd_data = {home}/osd
osd_objectstore = memstore
osd_pool_default_size = 1
osd_crush_chooseleaf_type = 0
[osd]
public_addr = {address}
"""


def test_ceph(placement, directory):
    need_programs("ceph-mon", "ceph-osd", "rados")
    server, client, fsid = placement.server, placement.client, uuid.UUID(int=1)
    (directory / "ceph.conf").write_text(CEPH_CONF.format(fsid=fsid, address=server.address, home=directory))
    contents = random.Random(1).randbytes(16 * MIB)
    (directory / "original").write_bytes(contents)
    counters = [ReceivedBytes(host) for host in (server, client)]

    def start(host, command):
        return placement.start(host, *command.split(), env={"CEPH_CONF": str(directory / "ceph.conf")})

    server.run("mkdir", "mon", "osd")
    finish(start(server, f"monmaptool --create --fsid {fsid} --addv a [v2:{server.address}:3300] monmap"))
    finish(start(server, "ceph-mon -i a --mkfs --monmap monmap"))
    start(server, "ceph-mon -i a -f")
    finish(start(client, "ceph osd create"))
    finish(start(server, "ceph-osd -i 0 --mkfs --no-mon-config"))
    start(server, "ceph-osd -i 0 -f")
    for command in ["ceph osd pool create p 1", "rados -p p put o original", "rados -p p get o copy"]:
        finish(start(client, command))
    assert (directory / "copy").read_bytes() == contents
    assert min(received() for received in counters) >= 16 * MIB


@pytest.fixture
def valkey(placement):
    """A server, and a function that starts one of its clients."""
    address = placement.server.address
    options = ["--save", "", "--protected-mode", "no", "--rdma-port", 6379, "--rdma-bind", address]
    placement.start(placement.server, VALKEY / "src/valkey-server", *options).wait_for_output(
        "connections rdma"
    )
    return lambda program, *words: placement.start(placement.client, VALKEY / program, "-h", address, *words)


@with_valkey
def test_valkey(placement, valkey):
    received = ReceivedBytes(placement.server)
    own, benchmark = finish(
        valkey("tests/rdma/rdma-test", "--thread", 4),
        valkey("src/valkey-benchmark", "--rdma", "--csv", "-t", "set,get", "-n", 2000, "-d", 8192),
    )
    assert "[OK]" in own.stdout and "FAILED" not in own.stdout
    assert re.findall(r'^"(\w+)","[1-9]', benchmark.stdout, re.M) == ["SET", "GET"]
    assert received() >= 2000 * 8192


@with_valkey
def test_valkey_drops_a_killed_client(placement, valkey):
    def clients():
        # Over TCP, on the server's own host.
        return placement.server.run(VALKEY / "src/valkey-cli", "client", "list").stdout.count("cmd=blpop")

    victim = valkey("src/valkey-cli", "--rdma", "blpop", "nothing", 0)
    victim.wait_until(clients, "it was listed")
    victim.signal(signal.SIGKILL)
    killed = time.monotonic()
    while clients():
        assert time.monotonic() - killed < 2


NQN = "nqn.2016-06.io.spdk:test"


def start_spdk(placement, host, program, core, subsystems, *words):
    """`subsystems` has, for each, the calls that configure it."""
    name = Path(program).name
    calls = [
        {
            "subsystem": subsystem,
            "config": [{"method": method, "params": it} for method, it in config.items()],
        }
        for subsystem, config in subsystems.items()
    ]
    (host.directory / f"{name}.json").write_text(json.dumps({"subsystems": calls}))
    options = f"--no-huge --no-pci -s 512 -m [{core}] --disable-cpumask-locks -c {name}.json"
    options += f" -r {host.directory}/{name}.sock"
    env = {
        "XDG_RUNTIME_DIR": str(host.directory),
        "LD_LIBRARY_PATH": f"{SPDK}/build/lib:{SPDK}/dpdk/build/lib",
    }
    return placement.start(host, SPDK / program, *options.split(), *words, env=env)


@pytest.mark.skipif(not SPDK.exists(), reason="needs VEROCE_TEST_SPDK, a source tree built --with-rdma")
# Data within the command's Send, in one Read or Write, and in several with several buffers each.
@pytest.mark.parametrize("size", [4096, 64 << 10, MIB])
def test_spdk(placement, size):
    server, client, cores = placement.server, placement.client, sorted(os.sched_getaffinity(0))
    address = {"trtype": "RDMA", "adrfam": "IPv4", "traddr": server.address, "trsvcid": "4420"}
    target = {
        "bdev": {"bdev_malloc_create": {"name": "disk", "num_blocks": 16384, "block_size": 4096}},
        "nvmf": {
            "nvmf_create_transport": {"trtype": "RDMA"},
            "nvmf_create_subsystem": {"nqn": NQN, "allow_any_host": True},
            "nvmf_subsystem_add_ns": {"nqn": NQN, "namespace": {"bdev_name": "disk"}},
            "nvmf_subsystem_add_listener": {"nqn": NQN, "listen_address": address},
        },
    }
    initiator = {"bdev": {"bdev_nvme_attach_controller": {"name": "remote", "subnqn": NQN, **address}}}
    counters = [ReceivedBytes(host) for host in (server, client)]
    serving = start_spdk(placement, server, "build/bin/nvmf_tgt", cores[0], target)
    serving.wait_for_output("Target Listening")
    # It reads back each block that it writes, and fails if they differ.
    workload = f"-w verify -q 16 -o {size} -t 2".split()
    (result,) = finish(
        start_spdk(placement, client, "build/examples/bdevperf", cores[-1], initiator, *workload)
    )
    serving.signal(signal.SIGTERM)
    (served,) = finish(serving)
    iops, failures = map(float, re.search(r"Total +: +(\S+) +\S+ +(\S+)", result.stdout).groups())
    assert iops > 0 and failures == 0, str(result)
    # Each host has had at least one second's worth, and one whole queue.
    assert min(received() for received in counters) >= max(iops, 16) * size
    assert "veroce:" not in result.stderr + served.stderr
