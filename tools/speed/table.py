"""What a row is, and how rows and their samples become a Markdown table."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from .probes import Figures, Probe

Samples = dict[Probe, list[Figures | None]]
"""Each probe's runs, with None for one that failed."""

UNITS = {"gbps": " Gbit/s", "us": " µs", "ms": " ms", "s": " s", "mmps": " M/s", "resent": "%"}


class Figure(NamedTuple):
    probe: Probe
    key: str = "gbps"
    summary: Callable[[Iterable[float]], float] = statistics.median

    def value(self, samples: Samples) -> float:
        """NaN if any run failed: the others' median would flatter."""
        values = [run[self.key] for run in samples[self.probe] if run is not None]
        return self.summary(values) if len(values) == len(samples[self.probe]) else math.nan

    def show(self, value: float) -> str:
        return _number(value) + (UNITS.get(self.key.split("_")[-1], "") if math.isfinite(value) else "")


class Target(NamedTuple):
    least: float = -math.inf
    most: float = math.inf

    def __str__(self) -> str:
        if math.isinf(self.most):
            return f"≥ {self.least:g}"
        return f"≤ {self.most:g}" if math.isinf(self.least) else f"{self.least:g} to {self.most:g}"


class Row(NamedTuple):
    name: str
    test: str
    ours: Figure
    target: Target | None
    """For the ratio; or for our figure itself, if it is against nothing."""
    against: tuple[str, Figure | float] | None = None
    beside: Mapping[str, Figure] = {}
    """Peers that are shown, and enter no ratio."""

    def figures(self) -> list[Figure]:
        against = [self.against[1]] if self.against and isinstance(self.against[1], Figure) else []
        return [self.ours, *against, *self.beside.values()]


def markdown(rows: list[Row], samples: Samples) -> str:
    sections = []
    for network in dict.fromkeys(row.ours.probe.network for row in rows):
        lines = [
            f"### `{network.name}`\n",
            "| Row | Test | veRoCE | Against | Ratio | Target | Met | Beside |",
            "|---|---|--:|---|--:|---|---|---|",
        ]
        lines += [_line(row, samples) for row in rows if row.ours.probe.network == network]
        sections.append("\n".join(lines))
    return "\n\n".join(sections)


def _line(row: Row, samples: Samples) -> str:
    ours = judged = row.ours.value(samples)
    against = ratio = target = met = ""
    if row.against:
        label, peer = row.against
        theirs = peer.value(samples) if isinstance(peer, Figure) else peer
        judged = ours / theirs if theirs else math.nan
        against, ratio = f"{label} {row.ours.show(theirs)}", _number(judged)
    if row.target:
        target, met = str(row.target), "yes" if row.target.least <= judged <= row.target.most else "**no**"
    beside = ", ".join(f"{label} {peer.show(peer.value(samples))}" for label, peer in row.beside.items())
    return f"| {' | '.join([row.name, row.test, row.ours.show(ours), against, ratio, target, met, beside])} |"


def _number(value: float) -> str:
    if not math.isfinite(value):
        return "failed" if math.isnan(value) else "never"
    decimals = 2 - math.floor(math.log10(value)) if value else 0
    return f"{value:.{min(max(decimals, 0), 4)}f}"
