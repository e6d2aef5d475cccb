"""Checks what the simulated GPU cannot see in a kernel: scopes, caches, widths, overlap, stack.

Usage: check_ptx.py --ptxas PATH [--arch NN]... [--{bulk,packet}-loops N] -- NVCC FLAG... SOURCE
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# The oldest GPU that rlx runs on, and the PTX that it embeds.
PTX_ARCH = "75"

# Read-modify-writes that a kernel may use, by their full name. Pinned and peer memory may not
# support any, so each entry needs a reason why it only ever meets the GPU's own memory.
LISTED_ATOMICS: frozenset[str] = frozenset()

ORDERINGS = {"relaxed", "acquire", "release", "acq_rel"}
WIDE = r"\.(v2\.[bus]64|v4\.[bus]32)"

# A kernel without one of these has lost it to the compiler, or this script has misread it.
REQUIRED = {
    "acquire load": r"ld\.acquire\..*",
    "release store": r"st\.release\..*",
    "128-bit bulk load": r"ld\.global" + WIDE,
    "128-bit bulk store": r"st\.global" + WIDE,
}


# For each kind of hot loop: its load, and how many of them it issues before it uses any.
HOT_LOOPS = {"bulk": (r"ld\.global" + WIDE, 8), "packet": (r"ld\.relaxed\.sys\.global" + WIDE, 16)}


def statements(ptx: str) -> Iterator[tuple[str, str]]:
    """Yields each instruction's name with its qualifiers, such as ld.global.u64, and operands."""
    code = re.sub(r"//[^\n]*|/\*.*?\*/", "", ptx, flags=re.DOTALL)
    for statement in re.split(r"[;\n]", re.sub(r"[{}]", " ", code)):
        found = re.match(r"\s*(?:[\w$]+:\s+)?(?:@!?[%\w]+\s+)?([a-z][\w.:]*)(\s.*|$)", statement)
        if found:
            yield found[1], found[2]


def loads_in_flight(ptx: str, load: str) -> Iterator[int]:
    """Yields the length of each run of such loads with no branch in it, and no use of one."""
    count = 0
    awaited: set[str] = set()
    for instruction, operands in statements(ptx):
        if re.fullmatch(load, instruction):
            count += 1
            awaited.update(re.findall(r"%\w+", operands.partition("[")[0]))
        elif instruction.startswith("bra") or awaited.intersection(
            re.findall(r"%\w+", operands.partition(",")[2])
        ):
            yield count
            count, awaited = 0, set()


def check_hot_loops(ptx: str, wanted: dict[str, int]) -> list[str]:
    """Returns what is wrong if there are fewer hot loops of some kind than `wanted`."""
    problems = []
    for kind, loops in wanted.items():
        load, least = HOT_LOOPS[kind]
        found = sum(count >= least for count in loads_in_flight(ptx, load))
        if found < loops:
            problems.append(f"{found} of {loops} {kind} loops have {least} loads in flight")
    return problems


def objection(instruction: str) -> str | None:
    """Says why a kernel must not contain this instruction, if it must not."""
    name, *rest = instruction.split(".")
    qualifiers = set(rest)
    if name in ("atom", "red") and instruction not in LISTED_ATOMICS:
        return "an atomic that is not listed"
    if name in ("fence", "membar"):
        return "a stand-alone fence, which ThreadSanitizer cannot follow"
    if name == "trap":
        return "a trap ends the whole context"
    if name == "ldu" or "nc" in qualifiers:
        return "a load through a cache that no acquire invalidates"
    if qualifiers & ORDERINGS and "sys" not in qualifiers:
        return "an ordered access below system scope"
    if "volatile" in qualifiers and "shared" not in qualifiers:
        return "a volatile access in place of a scoped one"
    return None


def check_ptx(ptx: str) -> list[str]:
    """Returns what is wrong with the PTX."""
    counts = Counter(instruction for instruction, _ in statements(ptx))
    problems = [
        f"{instruction} ({count} in all): {why}"
        for instruction, count in sorted(counts.items())
        if (why := objection(instruction))
    ]
    problems += [
        f"no {what}"
        for what, pattern in REQUIRED.items()
        if not any(re.fullmatch(pattern, instruction) for instruction in counts)
    ]
    # printf, assert and malloc: the driver allocates for them at launch, which may block.
    externals = re.findall(r"\.extern\s+\.func\s+(?:\([^)]*\)\s*)?(\w+)", ptx)
    return problems + [f"a call to {name}" for name in externals]


def check_resources(report: str) -> list[str]:
    """Returns what is wrong according to the output of ptxas -v."""
    uses = re.findall(r"(\d+) bytes (stack frame|spill stores|spill loads)", report)
    if not uses:
        return ["ptxas reported no function"]
    return [f"{size} bytes of {what}" for size, what in uses if int(size)]


def run(command: Sequence[str]) -> str:
    """Returns all that the command prints, or exits with that if it fails."""
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)}\n{done.stdout}")
    return done.stdout


def check_kernel(
    nvcc: Sequence[str], ptxas: str, archs: Sequence[str], loops: dict[str, int]
) -> list[str]:
    """Compiles to PTX once, assembles that for each architecture, and returns what is wrong."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        ptx = Path(folder, "kernel.ptx")
        run([*nvcc, "-ptx", f"-arch=compute_{PTX_ARCH}", "-o", str(ptx)])

        def assemble(arch: str) -> str:
            cubin = str(Path(folder, f"{arch}.cubin"))
            return run([ptxas, "-v", "--fmad=false", f"-arch=sm_{arch}", "-o", cubin, str(ptx)])

        problems = check_ptx(ptx.read_text()) + check_hot_loops(ptx.read_text(), loops)
        for arch, report in zip(archs, pool.map(assemble, archs)):
            for usage in re.findall(r"Used .*", report):
                print(f"sm_{arch}: {usage}")
            problems += [f"sm_{arch}: {problem}" for problem in check_resources(report)]
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ptxas", required=True)
    parser.add_argument("--arch", action="append")
    for kind in HOT_LOOPS:
        parser.add_argument(f"--{kind}-loops", type=int, default=0)
    parser.add_argument("nvcc", nargs="+")
    options = parser.parse_args()

    loops = {kind: getattr(options, f"{kind}_loops") for kind in HOT_LOOPS}
    problems = check_kernel(options.nvcc, options.ptxas, options.arch or [PTX_ARCH], loops)
    for problem in problems:
        print(f"error: {problem}")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
