"""Every row of the benchmark, with its target."""

from collections.abc import Callable, Iterator

from . import probes
from .flows import MIB
from .lab import Network
from .probes import Figures, Probe
from .table import Figure, Row, Target

DIRECT = Network("direct")
SMALL_MTU = Network("direct", mtu=1500)
ONE_LINK = Network("routed 1 1gbit", link_gbps=1)
FOUR_LINKS = Network("routed 4 500mbit", link_gbps=0.5)

WRITE, ROCEV2 = "--op write", "--protocol rocev2"
# Each client of the congestion rows: its name for the probes, its rows' suffix, and its label.
CLIENTS = (("bench", "", "Writes"), ("perftest", "-perftest", "`ib_write_bw`"))
# nftables counts megabytes in powers of two.
MARKING_GBPS = 50 * MIB * 8e-9


class On:
    """Names figures on one network, with one fault."""

    def __init__(self, network: Network, faults: tuple[str, str] | None = None):
        self.network, self.faults = network, faults

    def __call__(self, measure: Callable[..., Figures], *arguments: str | int, key: str = "gbps") -> Figure:
        return Figure(Probe(self.network, measure, arguments, self.faults), key)

    def bench(self, flags: str, key: str = "gbps") -> Figure:
        return self(probes.bench, flags, key=key)

    def peers(self) -> dict[str, Figure]:
        return {"cubic": self(probes.cubic), "RoCEv2": self.bench(f"{WRITE} {ROCEV2}")}


def lossy(network: Network, percent: int) -> On:
    return On(network, (f"loss {percent}", "loss 0") if percent else None)


def with_peers(row: Row, tcp: Figure | None = None) -> Row:
    """Sets a `veroce bench` row beside the same measurement of RoCEv2, and of TCP where it has one."""
    probe = row.ours.probe
    if probe.arguments[:1] != ("bench",):
        return row
    rocev2 = row.ours._replace(probe=probe._replace(arguments=("rocev2", *probe.arguments[1:])))
    return row._replace(beside={**row.beside, **({"cubic": tcp} if tcp else {}), "RoCEv2": rocev2})


def direct() -> Iterator[Row]:
    on = On(DIRECT)
    writes = on.bench(WRITE)
    ping = ("udp-ceiling ping", on(probes.udp_ping, key="p50_us"))
    ucx_rate = ("UCX over TCP", on(probes.ucx_over_tcp, "tag_bw", 64, key="mmps"))
    ceiling = ("udp-ceiling", on(probes.udp_ceiling, 4096))
    yield Row("write", "1 MiB Writes", writes, Target(0.85), ceiling, {"RoCEv2": on.peers()["RoCEv2"]})
    for op in ("read", "send"):
        yield Row(op, f"1 MiB {op.title()}s", on.bench(f"--op {op}"), Target(0.85), ("Writes", writes))
    yield Row("write-tcp", "1 MiB Writes", writes, None, ("cubic", on(probes.cubic)))
    yield Row(
        "write-ucx", "1 MiB Writes", writes, None, ("UCX puts", on(probes.ucx_over_tcp, "ucp_put_bw", MIB))
    )
    yield Row(
        "latency", "64-byte Send, one way", on.bench("--op send --latency", "p50_us"), Target(most=1.3), ping
    )
    yield Row("rate", "64-byte Writes", on.bench(f"{WRITE} --size 64", "mmps"), Target(10), ucx_rate)
    for client, suffix, label in CLIENTS:
        capped = on(probes.writes, client, "--receive-buffer 208KiB", key="resent")
        test, goodput = f"{label} resent, with 208 KiB buffers", {"at": capped._replace(key="gbps")}
        yield with_peers(Row(f"small-buffer{suffix}", test, capped, Target(most=1), None, goodput))
    many, one = (on.bench(f"{WRITE} --size 64KiB --qps {qps}") for qps in (1000, 1))
    yield Row("many-qps", "64 KiB Writes on 1,000 QPs", many, Target(0.7), ("one QP", one))

    bulk = on(probes.perftest, "ib_write_bw", MIB, 2000)
    yield Row("perftest-write", "`ib_write_bw -s 1048576`", bulk, Target(0.9), ("`veroce bench`", writes))
    small = on(probes.perftest, "ib_write_bw", 64, 500_000, key="mmps")
    yield Row("perftest-rate", "`ib_write_bw -s 64`", small, Target(5), ucx_rate)
    for op, most in (("send", 1.4), ("write", 3)):
        latency = on(probes.perftest, f"ib_{op}_lat", 64, 3000, key="p50_us")
        yield Row(f"perftest-{op}-latency", f"`ib_{op}_lat -s 64`", latency, Target(most=most), ping)

    on = On(SMALL_MTU)
    ceiling = ("udp-ceiling", on(probes.udp_ceiling, 1024))
    yield Row("mtu-1500", "1 MiB Writes", on.bench(WRITE), Target(0.7), ceiling, {"cubic": on(probes.cubic)})


def loss() -> Iterator[Row]:
    for op in ("write", "read"):
        lossless = On(ONE_LINK).bench(f"--op {op}")
        test, is_write = f"1 MiB {op.title()}s", op == "write"
        peers = On(ONE_LINK).peers() if is_write else {}
        yield Row(f"link-{op}", test, lossless, Target(0.93), ("the link", 1.0), peers)
        for percent, least in ((2, 0.96), (5, 0.92)):
            on, name = lossy(ONE_LINK, percent), f"loss-{percent}"
            ours, peers = on(probes.bench_counting_drops, f"--op {op}"), on.peers() if is_write else {}
            yield Row(
                f"{name}-{op}", f"{test}, {percent}% loss", ours, Target(least), ("lossless", lossless), peers
            )
            if is_write:
                resent, dropped = (
                    ours._replace(key="resent_packets"),
                    ("dropped", ours._replace(key="dropped")),
                )
                yield Row(f"{name}-resent", "Write packets resent", resent, Target(most=1.15), dropped)


def sharing(client: str, suffix: str, label: str) -> Iterator[Row]:
    on, link = On(ONE_LINK), ("the link", 1.0)
    eight = on(probes.eight_qps, client)
    yield with_peers(
        Row(f"fair{suffix}", f"{label} on 8 QPs from 4 processes", eight, Target(0.9), link), on(probes.cubic)
    )
    yield with_peers(
        Row(f"fair-index{suffix}", "Their Jain's index", eight._replace(key="jain"), Target(0.95))
    )
    yield with_peers(
        Row(f"fair-resent{suffix}", "Their packets resent", eight._replace(key="resent"), Target(most=1))
    )
    rival = on(probes.beside_cubic, client)
    yield with_peers(Row(f"cubic{suffix}", f"{label} beside a cubic flow", rival, Target(0.2), link))
    yield with_peers(
        Row(f"cubic-theirs{suffix}", "That cubic flow", rival._replace(key="cubic_gbps"), Target(0.2), link)
    )
    ours, theirs = (on(probes.ping_beside, bulk, key="p99_us") for bulk in (client, "cubic"))
    test = f"64-byte Send's p99, beside {label}"
    yield with_peers(Row(f"queue{suffix}", test, ours, Target(most=0.5), ("beside cubic", theirs)))
    on, rate = On(ONE_LINK, ("mark 50", "mark 10000")), ("marking above", MARKING_GBPS)
    for cc in ("window", "dcqcn"):
        for echo in ("cnp", "becn"):
            test, settled = f"{label}, `{cc}`, marks by {echo.upper()}", on(probes.marked, client, cc, echo)
            yield with_peers(
                Row(f"mark-{cc}-{echo}{suffix}", test, settled, Target(0.7, 1.3), rate), on(probes.cubic)
            )


def paths(client: str, suffix: str, label: str) -> Iterator[Row]:
    for name, fault, on, capacity, least in (
        ("paths", "no fault", On(FOUR_LINKS), 2.0, 0.88),
        ("paths-loss", "2% loss", lossy(FOUR_LINKS, 2), 2.0, 0.85),
        ("paths-slow", "one link at 100mbit", On(FOUR_LINKS, ("rate 0 100mbit", "rate 0 500mbit")), 1.6, 0.8),
    ):
        ours, peers = on(probes.writes, client), {} if suffix else on.peers()
        yield Row(name + suffix, f"{label}, {fault}", ours, Target(least), ("the links", capacity), peers)
    resent = On(FOUR_LINKS)(probes.writes, client, key="resent")
    yield with_peers(Row(f"paths-resent{suffix}", f"{label} resent, no fault", resent, Target(most=0.5)))
    cut = Probe(FOUR_LINKS, probes.cut_link, (client,), turns=4)
    tcp = Figure(Probe(FOUR_LINKS, probes.cut_link_under_cubic, turns=4), "gbps", min)
    test, rest = f"{label}, one link cut, the worst of four", ("three links", 1.5)
    yield with_peers(Row(f"cut{suffix}", test, Figure(cut, "gbps", min), Target(0.85), rest), tcp)
    yield with_peers(
        Row(f"cut-pause{suffix}", "The longest pause", Figure(cut, "pause_ms", max), Target(most=100))
    )
    back = Figure(cut, "return_s", max)
    yield Row(f"cut-return{suffix}", "Until the mended link is used", back, Target(most=2))


def collectives() -> Iterator[Row]:
    for name, percent in (("mpi", 0), ("mpi-loss", 1)):
        on, test = lossy(FOUR_LINKS, percent), f"MPI all-to-all, 2 ranks, {percent}% loss"
        for peer, label in (("tcp", "TCP"), ("rocev2", "RoCEv2")):
            against = (label, on(probes.all_to_all, peer))
            yield Row(f"{name}-{peer}", test, on(probes.all_to_all, "veroce"), Target(2), against)


ROWS = [
    *direct(),
    *loss(),
    *(row for rows in (sharing, paths) for client in CLIENTS for row in rows(*client)),
    *collectives(),
]
