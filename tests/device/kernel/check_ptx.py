"""Checks what running a kernel on the simulated GPU does not: scopes, caches, widths, resources.

Usage: check_ptx.py --ptxas PATH [--registers KERNEL=N]... PTX...
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

# Read-modify-writes that a kernel may use, by their full name. Pinned and peer memory may not
# support any, so each entry needs a reason why it only ever meets the GPU's own memory.
# These two count a launch's blocks as they end, in the rank's own channel.
LISTED_ATOMICS = frozenset({"red.relaxed.gpu.global.add.u64", "atom.relaxed.gpu.global.add.u64"})

# A block that has failed sends no release. The tests count the fences of calls that succeed.
FAILURE_FENCE = "fence.sc.sys"

# The simulated GPU refuses a multimem access that lacks this, in any mode.
ALIAS_FENCE = "fence.proxy.alias"

ORDERINGS = {"relaxed", "acquire", "release", "acq_rel"}
WIDE = r"\.(v2\.[bus]64|v4\.[bus]32)"

# A kernel without one of these has lost it to the compiler, or this script has misread it.
REQUIRED = {
    "acquire load": r"ld\.acquire\..*",
    "release store": r"st\.release\..*",
    "128-bit bulk load": r"ld\.global" + WIDE,
    "128-bit bulk store": r"st\.global" + WIDE,
}

# Blocks of one launch order their gates at this scope. All else may concern a peer or the host.
GATES = {"ld.acquire.gpu.global.u64", "st.release.gpu.global.u64"}


def instructions(ptx: str) -> Iterator[str]:
    """Yields each instruction's name with its qualifiers, such as ld.global.u64."""
    code = re.sub(r"//[^\n]*|/\*.*?\*/", "", ptx, flags=re.DOTALL)
    for statement in re.split(r"[;\n]", re.sub(r"[{}]", " ", code)):
        found = re.match(r"\s*(?:[\w$]+:\s+)?(?:@!?[%\w]+\s+)?([a-z][\w.:]*)(\s|$)", statement)
        if found:
            yield found[1]


def objection(instruction: str) -> str | None:
    """Says why a kernel must not contain this instruction, if it must not."""
    name, *rest = instruction.split(".")
    qualifiers = set(rest)
    if instruction in LISTED_ATOMICS or instruction in (FAILURE_FENCE, ALIAS_FENCE):
        return None
    if name in ("atom", "red"):
        return "an atomic that is not listed"
    if name in ("fence", "membar") and "cta" not in qualifiers:
        return "a stand-alone fence, which mutate.py would not weaken"
    if name == "trap":
        return "a trap ends the whole context"
    if name == "ldu" or "nc" in qualifiers:
        return "a load through a cache that no acquire invalidates"
    if qualifiers & ORDERINGS and "sys" not in qualifiers and instruction not in GATES:
        return "an ordered access below system scope"
    if "volatile" in qualifiers and "shared" not in qualifiers:
        return "a volatile access in place of a scoped one"
    return None


def check_ptx(ptx: str) -> list[str]:
    """Returns what is wrong with the PTX."""
    counts = Counter(instructions(ptx))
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


def check_resources(report: str, most_registers: dict[str, int]) -> list[str]:
    """Returns what is wrong according to the output of ptxas -v."""
    uses = re.findall(r"(\d+) bytes (stack frame|spill stores|spill loads)", report)
    if not uses:
        return ["ptxas reported no function"]
    registers = dict(re.findall(r"entry function '(\w+)'.*?Used (\d+) reg", report, re.DOTALL))
    print(", ".join(f"{kernel} has {count} registers" for kernel, count in registers.items()))
    return [f"{size} bytes of {what}" for size, what in uses if int(size)] + [
        f"{kernel} has more than {most} registers"
        for kernel, most in most_registers.items()
        if int(registers[kernel]) > most
    ]


def run(command: Sequence[str]) -> str:
    """Returns all that the command prints, or exits with that if it fails."""
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)}\n{done.stdout}")
    return done.stdout


def check_file(ptx: Path, ptxas: str, most_registers: dict[str, int]) -> list[str]:
    """Assembles the kernels that have a limit, or else all, and returns what is wrong."""
    text = ptx.read_text()
    (architecture,) = re.findall(r"^\.target (\w+)", text, re.MULTILINE)
    head, *kernels = re.split(r"(?=\.visible \.entry )", text)
    limited = [k for k in kernels if re.findall(r"entry (\w+)", k)[0] in most_registers]
    with tempfile.TemporaryDirectory() as folder:
        part, cubin = Path(folder, "part.ptx"), str(Path(folder, "part.cubin"))
        part.write_text(head + "".join(limited or kernels))
        report = run([ptxas, "-v", "--fmad=false", f"-arch={architecture}", "-o", cubin, str(part)])
    problems = check_ptx(text) + check_resources(report, most_registers)
    return [f"{architecture}: {problem}" for problem in problems]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ptxas", required=True)
    parser.add_argument("--registers", action="append", default=[])
    parser.add_argument("ptx", nargs="+", type=Path)
    options = parser.parse_args()

    limits = {name: int(most) for name, most in (each.split("=") for each in options.registers)}
    problems = [each for ptx in options.ptx for each in check_file(ptx, options.ptxas, limits)]
    for problem in problems:
        print(f"error: {problem}")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
