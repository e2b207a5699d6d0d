"""Several threads of one verbs program, and the shards that serve them."""

import json
import os
import platform
import subprocess
from pathlib import Path

import pytest
from support import REPOSITORY, need, need_programs


@pytest.fixture(scope="module")
def threads(veroce):
    need_programs("cc")
    program = veroce.with_name("threads")
    subprocess.run(
        ["cc", "-O1", "-o", program, REPOSITORY / "tools/threads.c", "-libverbs", "-pthread"], check=True
    )
    return program


def slots(host, process, qps):
    """The top bytes of a process's QP numbers, once that many QPs have had traffic."""

    def report():
        result = host.run("veroce", "stat", "--json", "--pid", process.pid, check=False)
        return json.loads(result.stdout)["devices"] if result.returncode == 0 else []

    def busy():
        return [qp for it in report() for qp in it["qps"] if any(qp["counters"].values())]

    process.wait_until(lambda: len(busy()) == qps, "moving data on every QP")
    assert len(report()) == 1
    return {qp["qpn"] >> 16 for qp in busy()}


@pytest.mark.parametrize(
    ("maker", "flags", "shards"),
    [
        ("worker", [], 2),
        ("main", ["--protocol", "veroce"], min(2, os.cpu_count())),
        ("worker", ["--profile", "rxe"], 1),
    ],
)
def test_each_thread_gets_a_shard(host, threads, maker, flags, shards):
    process = host.start("veroce", "run", *flags, "--", threads, 2, maker, 64, 600)
    assert len(slots(host, process, 4)) == shards


def test_each_shard_seals_its_own_packets(host, threads):
    host.run("veroce", "keygen", "cluster.key")
    process = host.start("veroce", "run", "--key-file", "cluster.key", "--", threads, 2, "worker", 64, 600)
    assert len(slots(host, process, 4)) == 2


def test_shards_take_a_small_share_of_the_descriptors(host, threads):
    process = host.start("prlimit", "--nofile=128", "veroce", "run", "--", threads, 2, "worker", 64, 600)
    assert len(slots(host, process, 4)) == 1


def test_more_threads_than_shards_move_their_data_and_exit(host, threads):
    assert float(host.run("veroce", "run", "--", threads, 20, "worker", 10_000, 0.2).stdout) > 0


@pytest.mark.parametrize("rule", ["qp-error", "device-fatal"])
def test_a_rule_that_is_set_later_reaches_every_shard(host, threads, rule):
    process = host.start("veroce", "run", "--", threads, 2, "worker", 64, 600)
    last = max(slots(host, process, 4))
    qps = json.loads(host.run("veroce", "stat", "--json", "--pid", process.pid).stdout)["devices"][0]["qps"]
    victim = next(qp for qp in qps if qp["qpn"] >> 16 == last and qp["counters"]["requests_completed"])
    host.run("veroce", "set", "--pid", process.pid, "--qp", hex(victim["qpn"]), "--fail", rule)
    result = process.wait(check=False)
    assert result.returncode == 1 and "IBV_WC_SUCCESS" in result.stderr


@pytest.mark.exhaustive
def test_thread_sanitizer_finds_no_race():
    """The standard library is built anew, or the sanitizer would not see its locks."""
    need_programs("cargo")
    sysroot = subprocess.run(["rustc", "--print", "sysroot"], capture_output=True, text=True, check=True)
    library = Path(os.environ.get("RUST_SRC_PATH", f"{sysroot.stdout.strip()}/lib/rustlib/src/rust/library"))
    need(library.is_dir(), "`rustup component add rust-src`, or RUST_SRC_PATH")
    env = os.environ | {
        "RUSTC_BOOTSTRAP": "1",
        "RUSTFLAGS": "-Zsanitizer=thread",
        "__CARGO_TESTS_ONLY_SRC_ROOT": str(library),
    }
    build = ["-Zbuild-std", f"--target={platform.machine()}-unknown-linux-gnu", "--target-dir=target/tsan"]
    command = ["cargo", "test", "--locked", *build, "-p", "veroce-device", "--test", "shards"]
    done = subprocess.run(command, cwd=REPOSITORY, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "ThreadSanitizer" not in done.stderr, done.stdout + done.stderr
