"""Every row of the benchmark, with its target."""

from collections.abc import Iterator

from . import encryption, grid, one_host, probes, tcp, valkey
from .flows import MIB
from .lab import Network
from .probes import Probe
from .row import AHEAD, TCP, TCP_AND_MPTCP, WRITE, Figure, On, Row, Target

DIRECT = Network("direct")
SMALL_MTU = Network("direct", mtu=1500)
ONE_LINK = Network("routed 1 1gbit", link_gbps=1)
FOUR_LINKS = Network("routed 4 500mbit", link_gbps=0.5)
UNEQUAL_LINKS = Network("routed 4 100mbit,200mbit,300mbit,500mbit", seconds=4)

# Each client of the congestion rows: its name for the probes, its rows' suffix, and its label.
CLIENTS = (("bench", "", "Writes"), ("perftest", "-perftest", "`ib_write_bw`"))
# nftables counts megabytes in powers of two.
MARKING_GBPS = 50 * MIB * 8e-9


def lossy(network: Network, percent: int) -> On:
    return On(network, (f"loss {percent}", "loss 0") if percent else None)


def with_peers(row: Row, others: dict[str, Figure] | None = None) -> Row:
    """Sets a `veroce bench` row beside the same measurement of RoCEv2, and of `others`."""
    probe = row.ours.probe
    if probe.arguments[:1] != ("bench",):
        return row
    rocev2 = row.ours._replace(probe=probe._replace(arguments=("rocev2", *probe.arguments[1:]), is_peer=True))
    return row._replace(beside={**row.beside, **(others or {}), "RoCEv2": rocev2})


def direct() -> Iterator[Row]:
    on = On(DIRECT)
    writes = on.bench(WRITE)
    ping = ("udp-ceiling ping", on.peer(probes.udp_ping, key="p50_us"))
    ucx_rate = ("UCX over TCP", on.peer(probes.ucx_over_tcp, "tag_bw", 64, key="mmps"))
    ceiling = ("udp-ceiling", on.peer(probes.udp_ceiling, 4096))
    yield Row("write", "1 MiB Writes", writes, Target(0.97), ceiling, {"RoCEv2": on.peers()["RoCEv2"]})
    for op in ("read", "send"):
        yield Row(op, f"1 MiB {op.title()}s", on.bench(f"--op {op}"), Target(0.85), ("Writes", writes))
    for label, kind in TCP.items():
        name = "write-tcp" if kind == "cubic" else f"write-{kind}"
        yield Row(name, "1 MiB Writes", writes, None, (label, on.peer(probes.tcp_flows, kind)))
    yield Row(
        "write-ucx",
        "1 MiB Writes",
        writes,
        None,
        ("UCX puts", on.peer(probes.ucx_over_tcp, "ucp_put_bw", MIB)),
    )
    yield Row(
        "latency", "64-byte Send, one way", on.bench("--op send --latency", "p50_us"), Target(most=1.25), ping
    )
    yield Row("rate", "64-byte Writes", on.bench(f"{WRITE} --size 64", "mmps"), Target(15), ucx_rate)
    for client, suffix, label in CLIENTS:
        capped = on(probes.writes, client, "--receive-buffer 208KiB", key="resent")
        test, goodput = f"{label} resent, with 208 KiB buffers", {"Goodput": capped._replace(key="gbps")}
        yield with_peers(Row(f"small-buffer{suffix}", test, capped, Target(most=1), None, goodput))
    capped, roomy = (on(probes.writes, "bench", f"--receive-buffer {size}") for size in ("208KiB", "4MiB"))
    yield Row("small-buffer-write", "Writes with 208 KiB buffers", capped, Target(0.85), ("4 MiB", roomy))
    many, one = (on.bench(f"{WRITE} --size 64KiB --qps {qps}") for qps in (1000, 1))
    yield Row("many-qps", "64 KiB Writes on 1,000 QPs", many, Target(0.7), ("one QP", one))

    bulk = on(probes.perftest, "ib_write_bw", MIB, 2000)
    yield Row("perftest-write", "`ib_write_bw -s 1048576`", bulk, Target(0.9), ("`veroce bench`", writes))
    yield Row("perftest-ceiling", "`ib_write_bw -s 1048576`", bulk, Target(0.93), ceiling)
    small = on(probes.perftest, "ib_write_bw", 64, 500_000, key="mmps")
    yield Row("perftest-rate", "`ib_write_bw -s 64`", small, Target(10), ucx_rate)
    for op, most in (("send", 1.4), ("write", 3)):
        latency = on(probes.perftest, f"ib_{op}_lat", 64, 3000, key="p50_us")
        yield Row(f"perftest-{op}-latency", f"`ib_{op}_lat -s 64`", latency, Target(most=most), ping)

    on = On(SMALL_MTU)
    ceiling = ("udp-ceiling", on.peer(probes.udp_ceiling, 1024))
    yield Row("mtu-1500", "1 MiB Writes", on.bench(WRITE), Target(0.85), ceiling, on.tcp())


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


def sealed() -> Iterator[Row]:
    test, ping = "1 MiB Writes with a key", "--op send --latency"
    for on, suffix, least, to_tls in (
        (On(DIRECT), "", Target(0.5), AHEAD),
        (On(SMALL_MTU), "-1500", None, None),
    ):
        writes, tls = on(encryption.sealed_bench, WRITE), on.peer(encryption.tls_stream)
        yield Row(f"sealed-write{suffix}", test, writes, least, ("clear", on.bench(WRITE)))
        yield Row(f"sealed-tls{suffix}", test, writes, to_tls, ("TLS 1.3", tls))
    on = On(DIRECT)
    ours, clear = on(encryption.sealed_bench, ping, key="p50_us"), on.bench(ping, "p50_us")
    yield Row("sealed-latency", "64-byte Send with a key, one way", ours, Target(most=1.15), ("clear", clear))
    on = lossy(ONE_LINK, 2)
    ours = on(encryption.sealed_bench, WRITE)
    yield Row("sealed-loss", f"{test}, 2% loss", ours, Target(0.95), ("clear", on.bench(WRITE)))


def sharing(client: str, suffix: str, label: str) -> Iterator[Row]:
    on, link = On(ONE_LINK), ("the link", 1.0)
    eight = on(probes.eight_qps, client)
    yield with_peers(
        Row(f"fair{suffix}", f"{label} on 8 QPs from 4 processes", eight, Target(0.9), link), on.tcp()
    )
    yield with_peers(
        Row(f"fair-index{suffix}", "Their Jain's index", eight._replace(key="jain"), Target(0.95))
    )
    yield with_peers(
        Row(f"fair-resent{suffix}", "Their packets resent", eight._replace(key="resent"), Target(most=1))
    )
    for tcp_label, kind in TCP.items():
        ours = on(probes.beside_tcp, client, kind)
        theirs, test = ours._replace(key="tcp_gbps"), f"{label} beside a {tcp_label} flow"
        yield with_peers(Row(f"{kind}{suffix}", test, ours, Target(0.2), link))
        yield with_peers(Row(f"{kind}-theirs{suffix}", f"That {tcp_label} flow", theirs, Target(0.2), link))
    ours = on(probes.ping_beside, client, key="p99_us")
    cubic, bbr = (on.peer(probes.ping_beside, kind, key="p99_us") for kind in ("cubic", "bbr"))
    test = f"64-byte Send's p99, beside {label}"
    yield with_peers(
        Row(f"queue{suffix}", test, ours, Target(most=0.5), ("beside cubic", cubic)), {"BBR": bbr}
    )
    on, rate = On(ONE_LINK, ("mark 50", "mark 10000")), ("marking above", MARKING_GBPS)
    for cc in ("default", "window", "dcqcn"):
        for echo in ("cnp", "becn"):
            test, settled = f"{label}, `{cc}`, marks by {echo.upper()}", on(probes.marked, client, cc, echo)
            yield with_peers(
                Row(f"mark-{cc}-{echo}{suffix}", test, settled, Target(0.7, 1.3), rate), on.tcp()
            )


def paths(client: str, suffix: str, label: str) -> Iterator[Row]:
    for name, fault, on, capacity, least in (
        ("paths", "no fault", On(FOUR_LINKS), 2.0, 0.88),
        ("paths-loss", "2% loss", lossy(FOUR_LINKS, 2), 2.0, 0.85),
        ("paths-slow", "one link at 100mbit", On(FOUR_LINKS, ("rate 0 100mbit", "rate 0 500mbit")), 1.6, 0.8),
    ):
        ours, peers = on(probes.writes, client), {} if suffix else on.peers(TCP_AND_MPTCP)
        yield Row(name + suffix, f"{label}, {fault}", ours, Target(least), ("the links", capacity), peers)
    resent = On(FOUR_LINKS)(probes.writes, client, key="resent")
    yield with_peers(Row(f"paths-resent{suffix}", f"{label} resent, no fault", resent, Target(most=0.5)))
    cut = Probe(FOUR_LINKS, probes.cut_link, (client,), turns=4)
    others = {
        name: Figure(
            Probe(FOUR_LINKS, probes.cut_link_under_tcp, (kind,), turns=4, is_peer=True), "gbps", min
        )
        for name, kind in TCP_AND_MPTCP.items()
    }
    test, rest = f"{label}, one link cut, the worst of four", ("three links", 1.5)
    yield with_peers(Row(f"cut{suffix}", test, Figure(cut, "gbps", min), Target(0.85), rest), others)
    yield with_peers(
        Row(f"cut-pause{suffix}", "The longest pause", Figure(cut, "pause_ms", max), Target(most=100))
    )
    back = Figure(cut, "return_s", max)
    yield Row(f"cut-return{suffix}", "Until the mended link is used", back, Target(most=2))


def collectives() -> Iterator[Row]:
    for name, percent in (("mpi", 0), ("mpi-loss", 1)):
        on, test = lossy(FOUR_LINKS, percent), f"MPI all-to-all, 2 ranks, {percent}% loss"
        ours = on(probes.all_to_all, "veroce")
        cubic, bbr, rocev2 = (on.peer(probes.all_to_all, peer) for peer in ("cubic", "bbr", "rocev2"))
        yield Row(f"{name}-tcp", test, ours, Target(2), ("cubic", cubic), {"BBR": bbr})
        yield Row(f"{name}-rocev2", test, ours, Target(2), ("RoCEv2", rocev2))


def unequal_links() -> Iterator[Row]:
    on = On(UNEQUAL_LINKS)
    for op in ("write", "read"):
        ours, links = on.bench(f"--op {op}"), ("the links", 1.1)
        yield Row(
            f"unequal-{op}", f"1 MiB {op.title()}s", ours, Target(0.85), links, on.tcp(TCP_AND_MPTCP), AHEAD
        )


def buffered(rate: str, buffer: str, title: str) -> On:
    return On(Network(f"routed 1 {rate}", setup=(f"rate 0 {rate} {buffer}",), seconds=4, title=title))


def beside_tcp() -> Iterator[Row]:
    link = ("the link", 0.5)
    for buffer, size in (("256kb", "256 KiB"), ("1mb", "1 MiB"), ("6mb", "6 MiB")):
        on = buffered("500mbit", buffer, "Beside TCP, at 500 Mbit/s")
        for label, kind in TCP.items():
            ours, name = on(probes.beside_tcp, "bench", kind), f"beside-{kind}-{buffer}"
            yield Row(name, f"Writes beside {label}, {size} buffer", ours, Target(0.25), link)
            yield Row(
                f"{name}-theirs", f"That {label} flow", ours._replace(key="tcp_gbps"), Target(0.25), link
            )


def many_processes() -> Iterator[Row]:
    on = buffered("500mbit", "192kb", "24 processes, through a 192 KiB buffer at 500 Mbit/s")
    for name, test, key, target, against in (
        ("processes", "Their Writes", "gbps", None, ("the link", 0.5)),
        ("processes-index", "Their Jain's index", "jain", None, None),
        ("processes-resent", "Their packets resent", "resent", Target(most=5), None),
    ):
        peers = {label: on.peer(probes.tcp_flows, kind, 24, key=key) for label, kind in TCP.items()}
        yield Row(name, test, on(probes.many_processes, "bench", 24, key=key), target, against, peers)


def busy_host() -> Iterator[Row]:
    title = "Two busy loops for each core, at 300 Mbit/s with 1% loss"
    on = On(Network("routed 1 300mbit", setup=(tcp.loss_command(1),), seconds=4, title=title))
    bbr, cubic = (on.peer(probes.among_busy_loops, kind) for kind in ("bbr", "cubic"))
    ours = on(probes.among_busy_loops, "bench")
    yield Row("busy", "1 MiB Writes", ours, Target(0.85), ("BBR", bbr), {"cubic": cubic})


def policers() -> Iterator[Row]:
    title = "A policer at 300 Mbit/s, with no queue"
    for rtt_ms, bucket, size in ((0, "128kb", "128 KiB"), (10, "128kb", "128 KiB"), (10, "4mb", "4 MiB")):
        setup = (f"police 0 300mbit {bucket}",)
        on = On(Network("routed 1", setup=setup, rtt_ms=rtt_ms, seconds=4, title=title))
        name, test = f"policer-{rtt_ms}ms-{bucket}", f"Writes, {rtt_ms} ms, {size} bucket"
        yield Row(name, test, on.bench(WRITE), Target(0.9), ("its rate", 0.3), on.tcp())
        resent = on.bench(WRITE, "resent")
        yield Row(
            f"{name}-resent", "Their packets resent", resent, Target(most=10), None, on.tcp(key="resent")
        )


def all_rows(cells: list[grid.Cell]) -> list[Row]:
    return [
        *one_host.rows(),
        *valkey.rows(),
        *direct(),
        *loss(),
        *sealed(),
        *(row for rows in (sharing, paths) for client in CLIENTS for row in rows(*client)),
        *collectives(),
        *unequal_links(),
        *(row for cell in cells for row in cell.rows()),
        *beside_tcp(),
        *many_processes(),
        *busy_host(),
        *policers(),
    ]
