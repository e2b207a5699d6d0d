"""Valkey's SET over RDMA and over TCP. No package has its RDMA transport, so these rows need a built tree."""

import os
import re
from collections.abc import Iterator

from .lab import B, Failure, Lab
from .one_host import ONE_HOST, TWO_HOSTS
from .probes import Figures
from .row import On, Row, Target

TREE = os.environ.get("VEROCE_TEST_VALKEY")
PORT = 6379


def sets(lab: Lab, host: str, clients: int, transport: str) -> Figures:
    """From `host` to a server on host b."""
    launch, listen, flag = "", "", ""
    if transport == "rdma":
        launch, listen, flag = "veroce run --", f"--rdma-port {PORT} --rdma-bind {B}", "--rdma"
    options = f"--save '' --protected-mode no --bind {B} --port {PORT} {listen}"
    lab.serve(f"{launch} {TREE}/src/valkey-server {options}", PORT)
    count = round(lab.seconds * (20_000 if clients == 1 else 100_000))
    load = f"-h {B} -p {PORT} -t set -c {clients} -n {count} --csv {flag}"
    output = lab.run(host, f"{launch} {TREE}/src/valkey-benchmark {load}")
    if not (found := re.search(r'^"SET","([\d.]+)"', output, re.M)):
        raise Failure(f"no result in:\n{output}")
    return {"mmps": float(found[1]) / 1e6}


def rows() -> Iterator[Row]:
    if not TREE:
        return
    for prefix, network, host, least in (("host-", ONE_HOST, "b", 1.0), ("", TWO_HOSTS, "a", 0.8)):
        on = On(network)
        for clients, label in ((1, "1 client"), (50, "50 clients")):
            ours, tcp = (
                on(sets, host, clients, "rdma", key="mmps"),
                on.peer(sets, host, clients, "tcp", key="mmps"),
            )
            yield Row(
                f"{prefix}valkey-{clients}", f"Valkey's SET, {label}", ours, Target(least), ("TCP", tcp)
            )
