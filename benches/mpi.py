#!/usr/bin/env python3
"""Times MPI programs on multirail and on Open MPI's default, ob1, in interleaved pairs.

It needs root, two idle cores, `make -C openmpi`, and Debian's netpipe-openmpi, lammps and lammps-examples.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
COMPONENT = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve() / "release/openmpi"
PEPTIDE = Path("/usr/share/lammps/examples/peptide")
CORES = [str(core) for core in sorted(os.sched_getaffinity(0))[-2:]]
BED = f"multirail-bench-{os.getpid()}"
# Each namespace passes for a host, so mpirun would bind both ranks to the first core.
PIN = ["bash", "-c", 'exec taskset -c "${@:1+OMPI_COMM_WORLD_RANK:1}" "${@:3}"', "bash", *CORES]

# Runs a program in a folder, and gives its output.
Launch = Callable[[list[str], Path], str]


class Run(NamedTuple):
    time: float
    # What the program has computed, which must not depend on the transport.
    result: str = ""


class Row(NamedTuple):
    title: str
    program: Callable[[Launch], Run]
    # With no rails, both ranks are on one host.
    rails: int = 0
    # multirail's contexts in the baseline and in the contender. ob1 has none.
    contexts: tuple[int, int] = (0, 1)
    # A rank that is alone has both cores.
    ranks: int = 2


def output_of(*command: str | Path, **variables: str) -> str:
    done = subprocess.run(command, env=os.environ | variables, text=True, capture_output=True, check=False)
    if done.returncode:
        sys.exit(f"{command[0]} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def launcher(rails: int, ranks: int, contexts: int) -> Launch:
    if contexts:
        system = output_of("ompi_info", "--parsable", "--path", "pkglibdir").strip().split(":", 2)[2]
        path = f"OMPI_MCA_mca_base_component_path={COMPONENT}:{system}"
        flags, btl = ["--mca", "pml", "cm", "--mca", "mtl", "multirail", "-x", path], "self"
        flags += ["-x", f"MULTIRAIL_MPI_CONTEXTS={contexts}"]
    else:
        interfaces = ",".join(f"rail{rail}" for rail in range(rails)) or "lo"
        flags, btl = ["--mca", "pml", "ob1", "--mca", "btl_tcp_if_include", interfaces], "self,vader,tcp"
    mpirun = [str(ROOT / "scripts/mpi-launch"), "300", BED if rails else "lo", "--bind-to", "none", *flags]
    job = ["-np", str(ranks), *(PIN if ranks == 2 else ["taskset", "-c", ",".join(CORES)])]
    return lambda program, folder: output_of(*mpirun, "--wdir", folder, *job, *program, OMPI_MCA_btl=btl)


def netpipe(size: int, repeats: int) -> Callable[[Launch], Run]:
    def run(launch: Launch) -> Run:
        with tempfile.TemporaryDirectory() as folder:
            launch(f"NPopenmpi -l {size} -u {size} -p 0 -n {repeats} -o times".split(), Path(folder))
            # Its time column is rounded to 10 ns, and its rate is in 2^20 bits a second.
            rate = float((Path(folder) / "times").read_text().split()[1])
        return Run(1e6 * 8 * size / (rate * 2**20))

    return run


def lammps(launch: Launch) -> Run:
    output = launch(["lmp", "-in", "in.peptide", "-log", "none"], PEPTIDE)
    loop, energies = (
        re.search(r"^Loop time of (\S+)", output, re.MULTILINE),
        re.findall(r"^TotEng .*", output, re.MULTILINE),
    )
    if not loop or not energies:
        sys.exit(f"LAMMPS has not finished:\n{output}")
    return Run(float(loop[1]), "\n".join(energies))


def threads(launch: Launch) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        output_of("mpicc", "-O2", "-pthread", "-o", f"{folder}/threads", ROOT / "benches/mpi_threads.c")
        return Run(float(launch([f"{folder}/threads"], Path(folder))))


ROWS = {
    "host-8": Row("NetPIPE, 8 B one way on one host (us)", netpipe(8, 20000)),
    "host-1m": Row("NetPIPE, 1 MiB one way on one host (us)", netpipe(1 << 20, 300)),
    "host-lammps": Row("LAMMPS on one host (s)", lammps),
    "rails-lammps": Row("LAMMPS on four 1 Gbit/s rails (s)", lammps, 4),
    "contexts": Row("Two threads, one context and two (us each)", threads, contexts=(1, 2), ranks=1),
}


@contextlib.contextmanager
def bed(rails: int) -> Iterator[None]:
    # The last rail is for Open MPI's own traffic.
    output_of(ROOT / "scripts/railbed", "up", BED, *["1gbit"] * rails, "none")
    try:
        yield
    finally:
        output_of(ROOT / "scripts/railbed", "down", BED)


def bytes_sent(rails: int) -> list[int]:
    links = json.loads(output_of("ip", "-json", "-stats", "-netns", f"{BED}-a", "link"))
    sent = {link["ifname"]: link["stats64"]["tx"]["bytes"] for link in links}
    return [sent[f"rail{rail}"] for rail in range(rails)]


def compare(row: Row, pairs: int) -> None:
    times: dict[bool, list[float]] = {False: [], True: []}
    results, sent = set(), {}
    for pair in range(pairs):
        for is_ours in [pair % 2 == 0, pair % 2 == 1]:
            before = bytes_sent(row.rails)
            run = row.program(launcher(row.rails, row.ranks, row.contexts[is_ours]))
            sent[is_ours] = [now - then for now, then in zip(bytes_sent(row.rails), before, strict=True)]
            times[is_ours].append(run.time)
            results.add(run.result)
    if len(results) > 1:
        sys.exit(f"{row.title}: the results differ:\n" + "\n\n".join(results))
    ratios = sorted(ours / theirs for ours, theirs in zip(times[True], times[False], strict=True))
    theirs, ours, ratio = (statistics.median(figures) for figures in [times[False], times[True], ratios])
    print(f"{row.title:44}{theirs:9.2f}{ours:10.2f}{ratio:7.3f}   {ratios[0]:.2f} to {ratios[-1]:.2f}", flush=True)
    for is_ours, name in [(False, "ob1"), (True, "multirail")] if row.rails else []:
        print(f"  MB that rank 0 sent on each rail, {name}:", *(round(count / 1e6) for count in sent[is_ours]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=5, choices=range(1, 100), metavar="COUNT", help="runs of each")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    options = parser.parse_args()
    missing = [name for name in ["NPopenmpi", "lmp"] if not shutil.which(name)]
    missing += [str(path) for path in [PEPTIDE, COMPONENT / "mca_mtl_multirail.so"] if not path.exists()]
    if missing or len(CORES) < 2:
        parser.error(f"missing: {', '.join(missing) or 'a second core'}; see --help")
    print(f"{f'medians of {options.pairs} pairs':44}{'baseline':>9}{'multirail':>10}{'ratio':>7}   range")
    for name in options.rows:
        with bed(ROWS[name].rails):
            compare(ROWS[name], options.pairs)


if __name__ == "__main__":
    main()
