"""The measurements. Each runs once on a lab, and gives its figures by name."""

import json
import re
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from .lab import A, B, Failure, Lab, Network, Process

Figures = dict[str, float]
Report = dict[str, Any]
MIB = 1 << 20


class Probe(NamedTuple):
    network: Network
    measure: Callable[..., Figures]
    arguments: tuple[str | int, ...] = ()
    faults: tuple[str, str] | None = None
    """The netlab commands that make a fault, and undo it."""
    turns: int | None = None
    """How often it runs, if that is not a matter of choice."""

    def __str__(self) -> str:
        network = self.network.name + (f", {self.faults[0]}" if self.faults else "")
        return " ".join([f"[{network}]", self.measure.__name__, *map(str, self.arguments)])


def bench(lab: Lab, flags: str) -> Figures:
    return _figures(_report(_start_bench(lab, flags, lab.seconds)))


def bench_counting_drops(lab: Lab, flags: str) -> Figures:
    before = int(lab.netlab("dropped"))
    report = _report(_start_bench(lab, flags, lab.seconds))
    dropped = int(lab.netlab("dropped")) - before
    return {**_figures(report), "resent_packets": report["packets"]["retransmitted"], "dropped": dropped}


def udp_ceiling(lab: Lab, mtu: int) -> Figures:
    program = lab.compiled("udp-ceiling", "cc", "-lisal")
    sink = lab.serve(f"{program} sink {B} {mtu} {lab.seconds}", 14794)
    lab.run("a", f"{program} blast {B} {mtu} {lab.seconds}")
    return {"gbps": float(sink.wait())}


def udp_ping(lab: Lab) -> Figures:
    program = lab.compiled("udp-ceiling", "cc", "-lisal")
    lab.serve(f"{program} echo {B}", 14794)
    return {"p50_us": float(lab.run("a", f"{program} ping {B}"))}


def cubic(lab: Lab) -> Figures:
    # iperf3 counts whole seconds.
    return {"gbps": _cubic_gbps(_start_cubic(lab, max(1, int(lab.seconds))))}


def ucx_over_tcp(lab: Lab, test: str, size: int) -> Figures:
    count = round(lab.seconds * min(100_000, 3e8 / size))
    command = "env UCX_TLS=tcp UCX_NET_DEVICES=eth0 ucx_perftest"
    lab.serve(command, 13337)
    output = lab.run("a", f"{command} {B} -t {test} -s {size} -n {count} -w {count // 20} -f")
    rate = _last_row(output, 8)[7]
    return {"gbps": rate * size * 8e-9, "mmps": rate / 1e6}


def perftest(lab: Lab, program: str, size: int, per_second: int) -> Figures:
    """`per_second` is about the rate expected, from which comes the number of messages."""
    is_latency = program.endswith("_lat")
    flags = "" if is_latency else "--report_gbits --noPeak"
    command = (
        f"veroce run --device eth0 -- {program} -F -s {size} -n {round(per_second * lab.seconds)} {flags}"
    )
    server = lab.serve(command, 18515)
    output = lab.run("a", f"{command} {B}")
    server.wait()
    if is_latency:
        return {"p50_us": _last_row(output, 9)[4]}
    _, _, _, gbps, mmps = _last_row(output, 5)
    return {"gbps": gbps, "mmps": mmps}


def cut_link(lab: Lab) -> Figures:
    """Each turn cuts another link in mid-transfer, and mends it."""
    client = _start_bench(lab, "--op write", 4.2)
    time.sleep(0.6)
    lab.netlab(f"cut {lab.turn}")
    cut = time.time()
    time.sleep(1.3)
    mended = time.time()
    lab.netlab(f"mend {lab.turn}")
    report = _report(client)
    # Only all four links together can carry more than three, for longer than a queue could explain.
    three_links = 3 * lab.network.link_gbps
    waits = (step / 10 for step in range(21))
    wait = next((s for s in waits if _gbps_between(report, mended + s, mended + s + 0.4) > three_links), None)
    return {
        "pause_ms": report["longest_pause_ms"],
        "gbps": _gbps_between(report, cut + 0.1, mended),
        "return_s": float("inf") if wait is None else wait + 0.1,
    }


def eight_qps(lab: Lab, flags: str) -> Figures:
    flags += " --op write --qps 2 --size 256KiB --depth 4"
    clients = [_start_bench(lab, flags, 1.5 * lab.seconds) for _ in range(4)]
    reports = [_report(client) for client in clients]
    starts = [report["timeline"]["start_unix_seconds"] for report in reports]
    span = max(start + report["seconds"] for start, report in zip(starts, reports, strict=True)) - min(starts)
    shares = [gbps for report in reports for gbps in report["goodput_gbps_by_qp"]]
    sent, resent = (sum(report["packets"][key] for report in reports) for key in ("sent", "retransmitted"))
    return {
        "gbps": sum(report["goodput_gbps"] * report["seconds"] for report in reports) / span,
        "jain": sum(shares) ** 2 / (len(shares) * sum(share**2 for share in shares)),
        "resent": 100 * resent / sent,
    }


def beside_cubic(lab: Lab, flags: str) -> Figures:
    seconds = max(1, round(2 * lab.seconds))
    flow = _start_cubic(lab, seconds)
    report = _report(_start_bench(lab, f"--op write {flags}", seconds))
    return {"gbps": report["goodput_gbps"], "cubic_gbps": _cubic_gbps(flow)}


def marked(lab: Lab, cc: str, echo: str) -> Figures:
    """The settled rate, in a run whose marks must come back by `echo` alone."""
    # The marker starts with a second's credit, and marks nothing until that is spent.
    settling = 1.2
    flags = f"--op write --size 256KiB --depth 8 --cc {cc} --ecn-echo {echo}"
    report = _report(_start_bench(lab, flags, settling + lab.seconds))
    echoes = {kind: report["counters"]["client"][f"{kind}s_received"] for kind in ("cnp", "becn")}
    if [kind for kind, count in echoes.items() if count] != [echo]:
        raise Failure(f"marks should have come back by {echo} alone, and came by {echoes}")
    settled = report["timeline"]["start_unix_seconds"] + settling
    return {"gbps": _gbps_between(report, settled, settled + lab.seconds), **echoes}


def ping_beside(lab: Lab, bulk: str) -> Figures:
    seconds = round(lab.seconds + 1.2)
    flow = _start_cubic(lab, seconds) if bulk == "cubic" else _start_bench(lab, "--op write", seconds)
    time.sleep(0.4)
    figures = bench(lab, "--op send --latency")
    if not flow.running:
        raise Failure(f"the bulk flow ended before the ping-pong\n{flow.wait()}")
    return figures


def all_to_all(lab: Lab, transport: str) -> Figures:
    """One rank on each host. `transport` is tcp, or one of our protocols."""
    program = lab.compiled("all-to-all", "mpicc")
    # Stands in for ssh. Open MPI keeps its session in TMPDIR, which two real hosts would not share.
    agent, scratch = lab.directory / "agent", lab.directory / "b"
    scratch.mkdir(exist_ok=True)
    agent.write_text(f'#!/bin/sh\nshift\nexec ip netns exec {lab.name}-b env TMPDIR={scratch} sh -c "$*"\n')
    agent.chmod(0o755)
    mpirun = f"mpirun --allow-run-as-root --host {A}:1,{B}:1 --bind-to none"
    mpirun += f" --mca plm_rsh_agent {agent} --mca mpi_yield_when_idle 1"
    if transport == "tcp":
        # Open MPI has no flag for the algorithm, and hosts differ in their default.
        for host, address in (("a", A), ("b", B)):
            lab.run(host, f"ip route change default via {address[:-1]}1 congctl cubic")
        mpirun += " --mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include eth0"
    else:
        mpirun += f" {lab.directory}/veroce run --device eth0 --protocol {transport} --"
    return {"gbps": _last_row(lab.run("a", f"{mpirun} {program} {4 * MIB} {lab.seconds}"), 1)[0]}


def _start_bench(lab: Lab, flags: str, seconds: float) -> Process:
    return lab.start("a", f"veroce bench --connect {B} --json --duration {seconds} {flags}")


def _report(client: Process) -> Report:
    report: Report = json.loads(client.wait())
    return report


def _figures(report: Report) -> Figures:
    resent = 100 * report["packets"]["retransmitted"] / report["packets"]["sent"]
    if latency := report["latency_us"]:
        return {"p50_us": latency["p50"], "p99_us": latency["p99"], "resent": resent}
    return {"gbps": report["goodput_gbps"], "mmps": report["messages_per_second"] / 1e6, "resent": resent}


def _gbps_between(report: Report, start: float, end: float) -> float:
    """The mean over the timeline's steps whose middles lie between two times."""
    timeline = report["timeline"]
    first, step = timeline["start_unix_seconds"], timeline["step_seconds"]
    steps = [
        gbps for n, gbps in enumerate(timeline["goodput_gbps"]) if start <= first + (n + 0.5) * step < end
    ]
    return statistics.fmean(steps or [0])


def _start_cubic(lab: Lab, seconds: int) -> Process:
    lab.serve("iperf3 -s -1", 5201)
    return lab.start("a", f"iperf3 -c {B} -C cubic -l 1M -t {seconds} -J")


def _cubic_gbps(flow: Process) -> float:
    result = json.loads(flow.wait())
    if "error" in result:
        raise Failure(f"iperf3: {result['error']}")
    return float(result["end"]["sum_received"]["bits_per_second"]) / 1e9


def _last_row(output: str, columns: int) -> list[float]:
    """The last line that is so many numbers."""
    for words in map(str.split, reversed(output.replace("Final:", "").splitlines())):
        if len(words) == columns and all(re.fullmatch(r"\d+(\.\d+)?", word) for word in words):
            return [float(word) for word in words]
    raise Failure(f"no result in:\n{output}")
