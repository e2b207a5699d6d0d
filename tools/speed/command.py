"""The command line: picks rows, prepares the tools, and runs the probes in turn."""

import argparse
import fnmatch
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .lab import TOOLS, Failure, Lab
from .probes import Probe
from .rows import ROWS
from .table import Row, Samples, markdown

PACKAGES = (
    "ethtool gcc iperf3 iproute2 libisal-dev libopenmpi-dev nftables openmpi-bin perftest tcpdump ucx-utils"
)


def main(description: str) -> int:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="names or patterns; default: all")
    parser.add_argument("--list", action="store_true", help="list the rows, and measure nothing")
    parser.add_argument("--runs", type=int, default=5, help="the runs that each median is of; default: 5")
    parser.add_argument("--seconds", type=float, default=1.5, help="the length of a plain run; default: 1.5")
    parser.add_argument("--brief", action="store_true", help="leave out the peers that no target needs")
    parser.add_argument("--veroce", type=Path, metavar="PATH", help="measure this binary, and build none")
    options = parser.parse_args()
    if options.runs < 1 or not 0.2 <= options.seconds <= 60:
        parser.error("--runs is at least 1, and --seconds from 0.2 to 60")
    for pattern in options.rows:
        if not fnmatch.filter([row.name for row in ROWS], pattern):
            parser.error(f"no row is named {pattern}; --list shows them")
    rows = [row for row in ROWS if any(fnmatch.fnmatch(row.name, it) for it in options.rows or ["*"])]
    if options.list:
        print("\n".join(f"{row.name:24}{row.ours.probe.network.name:20}{row.test}" for row in rows))
        return 0
    if options.brief:
        rows = [row._replace(beside={}) for row in rows]

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        veroce = (options.veroce or build()).resolve()
        if os.geteuid() != 0:
            # Cargo has run as the user; only the rest needs root.
            os.execvp("sudo", ["sudo", "-E", sys.executable, *sys.argv, "--veroce", str(veroce)])
        install()
        started = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="veroce-benchmark-") as directory:
            shutil.copy(veroce, Path(directory, "veroce"))
            samples = measure(rows, Path(directory), options.runs, options.seconds)
    except (Failure, OSError, subprocess.CalledProcessError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    print(markdown(rows, samples))
    print(f"\nMedians of {options.runs} runs of {options.seconds:g} s, on {machine()}.")
    print(f"took {time.monotonic() - started:.0f} s", file=sys.stderr)
    return int(any(None in runs for runs in samples.values()))


def build() -> Path:
    subprocess.run(["cargo", "build", "--release", "--locked"], cwd=TOOLS.parent, check=True)
    return TOOLS.parent / os.environ.get("CARGO_TARGET_DIR", "target") / "release/veroce"


def install() -> None:
    if not shutil.which("dpkg-query"):
        return
    query = ["dpkg-query", "-Wf", "${Package}:${db:Status-Status} ", *PACKAGES.split()]
    known = subprocess.run(query, capture_output=True, text=True).stdout.split()
    if missing := [package for package in PACKAGES.split() if f"{package}:installed" not in known]:
        quietly = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
        for words in (["update"], ["install", "-y", "--no-install-recommends", *missing]):
            subprocess.run(["apt-get", "-qq", *words], env=quietly, stdout=sys.stderr, check=True)


def measure(rows: list[Row], directory: Path, runs: int, seconds: float) -> Samples:
    """On each network, every probe runs once before any runs again, so that drift affects all alike."""
    samples: Samples = {figure.probe: [] for row in rows for figure in row.figures()}
    for network in dict.fromkeys(probe.network for probe in samples):
        probes = [probe for probe in samples if probe.network == network]
        with Lab(network, directory, seconds) as lab:
            for lab.turn in range(max(probe.turns or runs for probe in probes)):
                for probe in probes:
                    if lab.turn < (probe.turns or runs):
                        samples[probe].append(attempt(lab, probe))
    return samples


def attempt(lab: Lab, probe: Probe) -> dict[str, float] | None:
    print(f"{probe}: ", end="", file=sys.stderr, flush=True)
    try:
        with lab.trial(probe.faults):
            found = probe.measure(lab, *probe.arguments)
    except Failure as error:
        print(f"FAILED: {error}", file=sys.stderr)
        return None
    print(" ".join(f"{name}={value:.4g}" for name, value in found.items()), file=sys.stderr)
    return found


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(":")[1].strip() for line in lines if "model name" in line), platform.machine())
    return f"{len(os.sched_getaffinity(0))} cores of {model}, Linux {platform.release().split('-')[0]}"
