"""The rows in which both ends run on one host, and those in which programs sleep."""

import re
from collections.abc import Iterator

from . import probes
from .flows import MIB
from .lab import B, Failure, Lab, Network
from .probes import Figures
from .row import AHEAD, On, Row, Target

ONE_HOST = Network("direct", title="One host")
TWO_HOSTS = Network("direct")
QPERF_PORT = 19765
UDP = "--shared-memory off"


def shm_ceiling(lab: Lab) -> Figures:
    return {"gbps": float(lab.run("b", f"{lab.compiled('shm-ceiling', 'cc')} stream"))}


def qperf(lab: Lab, host: str, test: str, size: int) -> Figures:
    """TCP from `host` to host b."""
    lab.serve("qperf", QPERF_PORT)
    output = lab.run(host, f"qperf {B} -uu -t {max(1, round(lab.seconds))} -m {size} {test}")
    if not (found := re.search(r"= +([\d.]+) (ns|bytes/sec)", output)):
        raise Failure(f"no result in:\n{output}")
    return {"mean_us": float(found[1]) / 1e3} if found[2] == "ns" else {"gbps": float(found[1]) * 8e-9}


def ucx_in_shared_memory(lab: Lab, test: str) -> Figures:
    command, count = "env UCX_TLS=posix,cma,self ucx_perftest", round(lab.seconds * 500_000)
    lab.serve(command, 13337)
    row = probes.last_row(lab.run("b", f"{command} {B} -t {test} -s 64 -n {count} -w {count // 20} -f"), 8)
    return {"p50_us": row[1], "mmps": row[7] / 1e6}


def threads(lab: Lab, count: int, maker: str, settings: str) -> Figures:
    program = lab.compiled("threads", "cc", "-libverbs", "-pthread")
    command = f"veroce run --device eth0 {settings} -- {program} {count} {maker} 64 {lab.seconds}"
    return {"mmps": float(lab.run("b", command))}


def rows() -> Iterator[Row]:
    on = On(ONE_HOST)
    bulk = on(probes.perftest, "ib_write_bw", MIB, 10_000, "b")
    test, over_udp = "`ib_write_bw -s 1048576`", on(probes.perftest, "ib_write_bw", MIB, 2000, "b", UDP)
    yield Row("host-write", test, bulk, Target(0.8), ("shm-ceiling", on.peer(shm_ceiling)), {"UDP": over_udp})
    yield Row("host-write-tcp", test, bulk, AHEAD, ("TCP", on.peer(qperf, "b", "tcp_bw", MIB)))

    latency = on(probes.perftest, "ib_send_lat", 64, 100_000, "b", key="p50_us")
    ucx = ("UCX in shared memory", on.peer(ucx_in_shared_memory, "tag_lat", key="p50_us"))
    yield Row("host-latency", "`ib_send_lat -s 64`, polling", latency, Target(most=4), ucx)
    rate = on(probes.perftest, "ib_write_bw", 64, 2_000_000, "b", key="mmps")
    ucx = ("UCX in shared memory", on.peer(ucx_in_shared_memory, "tag_bw", key="mmps"))
    yield Row("host-rate", "`ib_write_bw -s 64`", rate, Target(0.4), ucx)

    for name, maker, settings, test in (
        ("threads", "worker", "", "made by each thread"),
        ("threads-main", "main", "", "made by the main thread"),
        ("threads-udp", "worker", "--protocol veroce", "made by each thread, `--protocol veroce`"),
    ):
        one, two = (on(threads, count, maker, settings, key="mmps") for count in (1, 2))
        yield Row(name, f"Two threads' 64-byte Writes, QPs {test}", two, Target(1.6), ("One thread", one))

    for name, network, host, most in (("host-sleep", ONE_HOST, "b", 1.0), ("sleep", TWO_HOSTS, "a", 1.3)):
        on = On(network)
        # qperf gives only the mean.
        ours = on(probes.perftest, "ib_send_lat -e", 64, 10_000, host, key="mean_us")
        tcp = ("TCP", on.peer(qperf, host, "tcp_lat", 64, key="mean_us"))
        yield Row(name, "`ib_send_lat -e -s 64`, sleeping", ours, Target(most=most), tcp)
