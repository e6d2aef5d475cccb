"""Times rlx beside its peers and prints the ratios as Markdown. scripts/compare starts it."""

import argparse
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from busy import Load, under
from launch import FORKED, OPEN_MPI, PEERS, Peer, output_of, run
from plot import draw
from ratios import Comparison, Run, name_size

SWEEP = "-b 8 -e 64M -f 2 -n 1 -w 1"
TABLE_SIZES = (8, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20)


@dataclass(frozen=True)
class Case:
    title: str
    flags: str
    program: str = "all_reduce"
    peers: tuple[Peer, ...] = PEERS
    ranks: int = 2
    load: Load = Load()


def against_plain(title: str, flags: str) -> Case:
    return Case(f"{title}, against aligned floats", f"{flags} --compare plain", peers=(OPEN_MPI,))


def against_pipes(title: str, ranks: int, load: Load) -> Case:
    flags = f"-b 4 -e 4 -n {5000 if load.quota else 500} --compare pipes"
    return Case(
        f"{ranks} ranks {title}, against pipes", flags, "all_reduce", (FORKED,), ranks, load
    )


MPI = f"{SWEEP} --compare mpi"
ORDINARY = Case("all-reduce", MPI)
SYMMETRIC = Case("all-reduce, symmetric memory", f"{MPI} --mem symmetric-host")
BARE = Case(
    "all-reduce, symmetric memory, against the bare loop",
    f"{SWEEP} --mem symmetric-host --compare bare",
    peers=(Peer("bare loop", "openmpi", OPEN_MPI.settings),),
)
ROOTED = ["reduce", "broadcast", "gather", "scatter"]
COPYING = ["all_gather", "alltoall", "sendrecv"]
OTHERS = [*ROOTED, "reduce_scatter", *COPYING]
PARTS = {
    "allreduce": [ORDINARY, SYMMETRIC, BARE],
    "rewritten": [
        Case(f"{case.title}, input rewritten", f"{case.flags} --rewrite")
        for case in (ORDINARY, SYMMETRIC)
    ],
    "others": [Case(name, MPI, name) for name in OTHERS],
    "others-rewritten": [
        Case(f"{name}, input rewritten", f"{MPI} --rewrite", name) for name in COPYING
    ],
    "shapes": [
        against_plain("bf16", f"{SWEEP} -d bfloat16"),
        against_plain("fp16", f"{SWEEP} -d half"),
        against_plain("unaligned", f"{SWEEP} -u 1"),
        against_plain("odd counts", "-b 12 -e 64M -f 3"),
    ],
    "crowded": [
        Case(
            f"all-reduce, {ranks} ranks, against Open MPI",
            "-b 8 -e 32M -f 4 --compare mpi",
            peers=(OPEN_MPI,),
            ranks=ranks,
        )
        for ranks in (4, 8)
    ],
    "busy": [
        against_pipes("on 2 idle cores", 2, Load(2)),
        against_pipes("on 2 idle cores", 5, Load(2)),
        *(against_pipes("beside 2 busy processes", n, Load(2, busy=2)) for n in (2, 5, 8)),
        against_pipes("in a cpuset of 1 core", 4, Load(1)),
        *(against_pipes("with a quota of half a core", n, Load(2, quota=0.5)) for n in (2, 5)),
    ],
    "overlap": [],
}


def measure(work: Path, cases: list[Case], count: int) -> dict[str, Comparison]:
    """The cases take turns, so that drift in the machine's speed affects them all."""
    runs: dict[str, dict[str, list[Run]]] = {case.title: {} for case in cases}
    for _ in range(count):
        for case in cases:
            for peer in (peer for peer in case.peers if case.program not in peer.lacks):
                with under(case.load):
                    found = run(work, peer, case.program, case.flags, case.ranks)
                runs[case.title].setdefault(peer.name, []).append(found)
    return {title: Comparison.of(by_peer) for title, by_peer in runs.items()}


def print_times(ordinary: Comparison, symmetric: Comparison, limit: Comparison) -> None:
    rows = {"rlx": ordinary.microseconds, "rlx, symmetric memory": symmetric.microseconds}
    rows["bare loop"] = limit.microseconds
    rows |= {name: ordinary.rival_microseconds(name) for name in ordinary.ratios}
    print("\n| µs |", " | ".join(map(name_size, TABLE_SIZES)), "|")
    print("|---" * (1 + len(TABLE_SIZES)) + "|")
    for name, times in rows.items():
        print(f"| {name} |", " | ".join(f"{float(f'{times[s]:.3g}'):,g}" for s in TABLE_SIZES), "|")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/compare", description=__doc__)
    parser.add_argument("work", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--runs", type=int, default=3, help="of each benchmark (default: 3)")
    parser.add_argument("--plot", type=Path, help="the SVG file that allreduce draws")
    parser.add_argument("--sizes", action="store_true", help="also print each size's ratio")
    options = parser.parse_intermixed_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(sorted(unknown))}; there are {', '.join(PARTS)}")
    if options.runs < 1:
        parser.error("--runs takes 1 or more")

    found: dict[str, Comparison] = {}
    print("| Times as fast as the best rival | Geometric mean | Worst size |\n|---|---|---|")
    for part in options.parts or PARTS:
        for title, comparison in measure(options.work, PARTS[part], options.runs).items():
            found[title] = comparison
            print(comparison.row(title), flush=True)
            if options.sizes:
                ratios = comparison.against_best().items()
                print("; ".join(f"{name_size(s)}: {r:.2f}" for s, r in ratios), file=sys.stderr)
    if ORDINARY.title in found:
        ordinary = found[ORDINARY.title]
        symmetric = found[SYMMETRIC.title].on_the_scale_of(ordinary)
        limit = symmetric.limited_by(found[BARE.title])
        print(limit.row("the bare loop, as a limit"))
        print_times(ordinary, symmetric, limit)
        plot = options.plot or options.work / "allreduce.svg"
        draw(plot, ordinary, symmetric)
        print(f"\nThe plot is {plot}")
    if "overlap" in (options.parts or PARTS):
        print("\n" + output_of(options.work, OPEN_MPI, "overlap", []), end="")


if __name__ == "__main__":
    try:
        main()
    except (subprocess.SubprocessError, OSError) as error:
        sys.exit(f"scripts/compare: {error}")
