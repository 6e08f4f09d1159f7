"""Times multirail's NIXL back end beside UCX's, through NIXL's Python API, in interleaved pairs. It needs root.

usage: make nixl && $(scripts/nixl-wheel 1.5.2) benches/nixl.py
"""

import argparse
import contextlib
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.dont_write_bytecode = True
sys.path.insert(0, str(ROOT / "tests/nixl"))

from agent import Failed, Process  # noqa: E402

POOL = 1 << 30
PAGES = 2000
KIB = 1024
CORES = sorted(os.sched_getaffinity(0))
BED = f"multirail-bench-{os.getpid()}"


class Row(NamedTuple):
    operation: str
    page: int
    is_scattered: bool

    def __str__(self) -> str:
        return f"{'scattered' if self.is_scattered else 'adjacent'} {self.page // KIB} KiB {self.operation.lower()}s"


ROWS = [
    Row("WRITE", 16 * KIB, True),
    Row("WRITE", 64 * KIB, True),
    Row("READ", 16 * KIB, True),
    Row("WRITE", 4 * KIB, False),
]


class Pair:
    """An initiator and a target, each in a namespace and on a core of its own."""

    def __init__(self, backend: str, stack: contextlib.ExitStack) -> None:
        plugins = {"NIXL_PLUGIN_DIR": str(ROOT / "target/release/nixl"), "MULTIRAIL_INTERFACES": "rail"}
        variables = plugins if backend == "MULTIRAIL" else {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "rail0"}
        # UCX is faster if its initiator has no progress thread. multirail ignores that setting.
        self.near, self.far = (
            Process(
                side,
                backend,
                None,
                ["ip", "netns", "exec", f"{BED}-{side}", "taskset", "-c", str(core)],
                variables,
                side == "b",
            )
            for side, core in [("a", CORES[0]), ("b", CORES[-1])]
        )
        for agent in [self.near, self.far]:
            stack.callback(agent.close)
        self.here, self.there = self.near.allocate(POOL), self.far.allocate(POOL)
        self.near.meet(self.far)
        self.signal(signal.SIGSTOP)
        stack.callback(self.signal, signal.SIGCONT)

    def signal(self, number: int) -> None:
        for agent in [self.near, self.far]:
            agent.child.send_signal(number)

    @contextlib.contextmanager
    def running(self) -> Iterator[Process]:
        """Gives the initiator. At other times the pair is stopped, since an idle UCX keeps its cores busy."""
        self.signal(signal.SIGCONT)
        yield self.near
        self.signal(signal.SIGSTOP)

    def prepare(self, row: Row, count: int = PAGES) -> int:
        places = range(0, POOL, row.page)
        local, remote = (
            random.Random(seed).sample(places, count) if row.is_scattered else places[:count] for seed in [1, 2]
        )
        pages = [(self.here + at, self.there + to, row.page) for at, to in zip(local, remote, strict=True)]
        with self.running() as agent:
            transfer: int = agent.prepare(row.operation, self.far.name, pages)
            agent.run(transfer, 2)
        return transfer

    def rate(self, row: Row, transfer: int, seconds: float) -> float:
        """In GB/s."""
        with self.running() as agent:
            count = max(1, round(seconds / agent.run(transfer, 2)))
            return PAGES * row.page / float(agent.run(transfer, count)) / 1e9


@contextlib.contextmanager
def bed(*rates: str) -> Iterator[contextlib.ExitStack]:
    with contextlib.ExitStack() as stack:
        subprocess.run([ROOT / "scripts/railbed", "up", BED, *rates], check=True)
        stack.callback(subprocess.check_call, [ROOT / "scripts/railbed", "down", BED])
        yield stack


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def one_rail(pairs: int, seconds: float) -> None:
    with bed("none") as stack:
        both = [Pair(backend, stack) for backend in ["MULTIRAIL", "UCX"]]
        for row in ROWS:
            transfers = [pair.prepare(row) for pair in both]
            rates = [
                [pair.rate(row, it, seconds) for pair, it in zip(both, transfers, strict=True)] for _ in range(pairs)
            ]
            ours, theirs = (statistics.median(side) for side in zip(*rates, strict=True))
            print(f"{row}: {ours:.2f} GB/s, UCX {theirs:.2f}; ratio {spread([a / b for a, b in rates])}", flush=True)
        for name, pair in zip(["", "UCX: "], both, strict=True):
            large, small = (pair.prepare(Row("WRITE", 64 * KIB, True), count) for count in [PAGES, 4])
            with pair.running() as agent:
                times = [1e3 * agent.overtake(large, small) for _ in range(3 * pairs)]
            print(f"{name}four pages behind 125 MiB: {spread(times)} ms", flush=True)


def four_rails(pairs: int, seconds: float) -> None:
    with bed(*["1gbit"] * 4) as stack:
        pair = Pair("MULTIRAIL", stack)
        for row in [Row("WRITE", 4 * KIB, True), Row("READ", 4 * KIB, True)]:
            transfer = pair.prepare(row)
            rates = [1e3 * pair.rate(row, transfer, seconds) for _ in range(pairs)]
            print(f"{row} on four 1 Gbit/s rails: {spread(rates)} MB/s", flush=True)


def busy_target(pairs: int, seconds: float) -> None:
    with bed("none") as stack:
        pair = Pair("MULTIRAIL", stack)
        spin = stack.enter_context(
            subprocess.Popen(["taskset", "-c", str(CORES[-1]), "sh", "-c", "while :; do :; done"])
        )
        stack.callback(spin.kill)
        transfer = pair.prepare(ROWS[0])
        rates = [pair.rate(ROWS[0], transfer, seconds) for _ in range(pairs)]
        print(f"{ROWS[0]} to a target whose core another program keeps busy: {spread(rates)} GB/s", flush=True)


def killed_peer(runs: int) -> None:
    times = []
    for _ in range(runs):
        with bed("none") as stack:
            pair = Pair("MULTIRAIL", stack)
            transfer, start = pair.prepare(ROWS[0]), time.monotonic()
            with pair.running() as agent, contextlib.suppress(Failed):
                pair.far.child.kill()
                agent.run(transfer, sys.maxsize)
            times.append(1e3 * (time.monotonic() - start))
    print(f"a killed peer is reported after {spread(times)} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=9, help="measurements of each row")
    parser.add_argument("--seconds", type=float, default=0.4, help="the length of each")
    options = parser.parse_args()
    print("medians, with the least and the most")
    one_rail(options.pairs, options.seconds)
    four_rails(options.pairs, options.seconds)
    busy_target(options.pairs, options.seconds)
    killed_peer(3)


if __name__ == "__main__":
    main()
