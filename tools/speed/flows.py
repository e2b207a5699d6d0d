"""A flow of Writes from host a to host b, by `veroce bench` or by `ib_write_bw`, and what it achieved."""

import itertools
import json
import statistics
import time
from typing import Any, NamedTuple, Protocol

from .lab import B, Failure, Lab

MIB = 1 << 20


class Writes(NamedTuple):
    seconds: float
    settings: str = ""
    size: int = MIB
    depth: int = 8
    qps: int = 1


class Outcome(NamedTuple):
    start: float
    """In seconds since 1970."""
    seconds: float
    gbps_by_qp: list[float]
    sent: int
    resent: int
    pause_ms: float
    """The longest time with no completion."""
    timeline: list[tuple[float, float]]
    """The middle of each step, and its Gbit/s."""

    @property
    def gbps(self) -> float:
        return sum(self.gbps_by_qp)

    def gbps_between(self, start: float, end: float) -> float:
        return statistics.fmean([gbps for middle, gbps in self.timeline if start <= middle < end] or [0])


class Flow(Protocol):
    def start(self) -> None:
        """Starts it, and returns at once."""

    def outcome(self) -> Outcome:
        """Waits for its end."""


def prepare(lab: Lab, client: str, writes: Writes) -> Flow:
    """`client` is bench, perftest, or rocev2 for bench in that protocol."""
    if client == "rocev2":
        writes = writes._replace(settings=f"{writes.settings} --protocol rocev2")
    return _Perftest(lab, writes) if client == "perftest" else _Bench(lab, writes)


def start(lab: Lab, client: str, writes: Writes) -> Flow:
    """Returns once data is moving."""
    flow = prepare(lab, client, writes)
    flow.start()
    deadline = time.monotonic() + 10
    while not any(
        device["totals"]["requests_completed"]
        for device in json.loads(lab.run("a", "veroce stat --json"))["devices"]
    ):
        if time.monotonic() > deadline:
            raise Failure(f"no Write completed: {flow.outcome()}")
    return flow


class _Bench:
    def __init__(self, lab: Lab, writes: Writes):
        self._lab = lab
        self._command = f"veroce bench --connect {B} --json --op write --duration {writes.seconds}"
        self._command += f" --size {writes.size} --depth {writes.depth} --qps {writes.qps} {writes.settings}"

    def start(self) -> None:
        self._client = self._lab.start("a", self._command)

    def outcome(self) -> Outcome:
        report = json.loads(self._client.wait())
        first, step, steps = (
            report["timeline"][key] for key in ("start_unix_seconds", "step_seconds", "goodput_gbps")
        )
        return Outcome(
            start=first,
            seconds=report["seconds"],
            gbps_by_qp=report["goodput_gbps_by_qp"],
            sent=report["packets"]["sent"],
            resent=report["packets"]["retransmitted"],
            pause_ms=report["longest_pause_ms"],
            timeline=[(first + (n + 0.5) * step, gbps) for n, gbps in enumerate(steps)],
        )


class _Perftest:
    """It reports one mean, so `veroce stat` watches its completions."""

    _ports = itertools.count(18600)

    def __init__(self, lab: Lab, writes: Writes):
        self._lab, self._size, port = lab, writes.size, next(self._ports)
        self._command = f"veroce run --device eth0 {writes.settings} -- ib_write_bw -F -p {port} -Q 1"
        self._command += f" -s {writes.size} -t {writes.depth} -q {writes.qps}"
        self._command += f" -D {max(2, round(writes.seconds))} -f 0"
        lab.serve(self._command, port)

    def start(self) -> None:
        self._watcher = self._lab.start("a", "veroce stat --json --watch 20ms")
        self._client = self._lab.start("a", f"{self._command} {B}")

    def outcome(self) -> Outcome:
        self._client.wait()
        surveys = map(json.loads, self._watcher.interrupt().split("\n")[:-1])
        samples: list[tuple[float, list[dict[str, Any]]]] = [
            (survey["unix_seconds"], [qp["counters"] for qp in device["qps"]])
            for survey in surveys
            for device in survey["devices"]
            if device["pid"] == self._client.pid
        ]
        done = [sum(qp["requests_completed"] for qp in qps) for _, qps in samples]
        moved = [n for n in range(1, len(done)) if done[n] > done[n - 1]]
        if len(moved) < 2:
            raise Failure("`veroce stat` saw no Writes of ib_write_bw complete")
        # The last step in which something moved was not full.
        (first, before), (last, after) = samples[moved[0]], samples[moved[-1] - 1]
        times, gigabits = [when for when, _ in samples], self._size * 8e-9
        return Outcome(
            start=first,
            seconds=last - first,
            gbps_by_qp=[
                (late["requests_completed"] - early["requests_completed"]) * gigabits / (last - first)
                for early, late in zip(before, after, strict=True)
            ],
            sent=sum(qp["packets_sent"] for qp in after),
            resent=sum(qp["packets_retransmitted"] for qp in after),
            # A completion may have come at the start of one step, and the next at the end of another.
            pause_ms=1e3 * max(times[b] - times[a - 1] for a, b in itertools.pairwise(moved)),
            timeline=[
                (
                    (times[n - 1] + times[n]) / 2,
                    (done[n] - done[n - 1]) * gigabits / (times[n] - times[n - 1]),
                )
                for n in range(moved[0] + 1, moved[-1])
            ],
        )
