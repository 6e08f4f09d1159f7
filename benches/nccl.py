#!/usr/bin/env python3
"""Times an all-reduce of the real NCCL on multirail and on NCCL's Socket transport, in interleaved pairs.

Two ranks run over loopback, on the imitated GPUs of tests/beds/nccl. It needs `make`, and matplotlib for --plot.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PLUGIN = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve() / "release/libnccl_net_multirail.so"
PLUGINS = {"Socket": "none", "multirail": str(PLUGIN)}
SIZES = {"4 B": 4, "1 KiB": 1 << 10, "16 KiB": 16 << 10, "64 KiB": 64 << 10, "256 KiB": 256 << 10}
SIZES |= {"1 MiB": 1 << 20, "4 MiB": 4 << 20, "16 MiB": 16 << 20}

# For each transport and then each size, the microseconds that each run took.
Times = dict[str, dict[int, list[float]]]


def sweep(release: str, transport: str) -> dict[int, float]:
    steps = [f"bench:allreduce:{size}:{min(1000, (128 << 20) // size)}" for size in SIZES.values()]
    command = ["timeout", "300", str(ROOT / "tests/beds/nccl/run"), release, "init", *steps, "destroy"]
    variables = {"NCCL_NET": transport, "NCCL_NET_PLUGIN": PLUGINS[transport], "STANDIN_NO_COPY": "1"}
    done = subprocess.run(command, env=os.environ | variables, text=True, capture_output=True, check=False)
    if done.returncode:
        sys.exit(f"NCCL on {transport} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
    found = re.findall(r"(\d+) bytes: (\S+) us each", done.stdout)
    # Each rank prints its own time.
    return {size: max(float(time) for text, time in found if int(text) == size) for size in SIZES.values()}


def ratios(times: Times, size: int) -> list[float]:
    return sorted(ours / theirs for ours, theirs in zip(times["multirail"][size], times["Socket"][size], strict=True))


def plot(times: Times, file: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 3.5), layout="constrained")
    axes.boxplot([ratios(times, size) for size in SIZES.values()], whis=(0, 100))
    axes.axhline(1, color="grey", linestyle="dashed")
    axes.set_xticks(range(1, len(SIZES) + 1), list(SIZES))
    axes.set(title="All-reduce of two ranks; lower is better", ylabel="multirail's time over Socket's", ylim=(0, None))
    figure.savefig(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=7, choices=range(1, 100), metavar="COUNT", help="runs of each")
    parser.add_argument("--release", default="2.30.7", help="of NCCL")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg", help="plot each size's ratios")
    options = parser.parse_args()
    if not PLUGIN.exists():
        parser.error(f"{PLUGIN} is missing; run make")
    times: Times = {transport: {size: [] for size in SIZES.values()} for transport in PLUGINS}
    for pair in range(options.pairs):
        for transport in sorted(PLUGINS, reverse=pair % 2 == 1):
            for size, time in sweep(options.release, transport).items():
                times[transport][size].append(time)
    print(f"{f'us, medians of {options.pairs} pairs':26}{'Socket':>9}{'multirail':>10}{'ratio':>7}   range")
    for name, size in SIZES.items():
        each = ratios(times, size)
        theirs, ours, ratio = map(statistics.median, [times["Socket"][size], times["multirail"][size], each])
        print(f"{name:26}{theirs:9.1f}{ours:10.1f}{ratio:7.2f}   {each[0]:.2f} to {each[-1]:.2f}")
    if options.plot:
        plot(times, options.plot)


if __name__ == "__main__":
    main()
