"""Every fenced block of the manual is run or compiled, or is listed here with a reason."""

import functools
import os
import re
import shutil
import sys
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pages import ROOT, Block, blocks
from programs import BUILD, NO_GPU, OPEN_MPI, SIMULATED_GPU, loopback_address, run

# Shell commands that are not run here, by a pattern that is searched for.
NOT_RUN = {
    r"mpirun -H |\bsrun ": "needs a cluster",
    r"^scripts/test-hardware|torchrun .* train\.py": "needs a GPU",
    r"^scripts/(run|test|compare|figures|coverage)( |$)": "installs packages, and builds again",
    r"^(cmake -S|cmake --preset|ctest --preset) ": "the release and sanitizer stages run these",
    r"^(cmake --install|cpack) |pkg-config|PKG_CONFIG_PATH": "project.packages runs these",
    r"^pip |\bpytest |python/benchmarks|RLX_REPLACE_GLOO": "needs the pytorch stage",
}

# Blocks that are not run here, by their language.
NOT_CHECKED = {
    "text": "what a program prints",
    "cmake": "project.packages and the fetch stage build such projects",
    "python": "tests/python/test_manual.py runs them",
}

# Commands show that they work, and take no figures.
SMALLER = [
    (r"(?<= -e )\d+[MG]\b", "8K"),
    (r"(?<= -b )(\d\d+K|\d+[MG])\b", "8K"),
    (r"(?<= -f )\d+", "1024"),
    (r"(?<= -G )\d+", "1"),
    (r"(?<= -np )\d\d+|(?<=mpirun -n )\d\d+", "2"),
    (r"(?<= --nodes )\d\d+", "2"),
    (r"(?<= --rounds )\d+", "1"),
    (r"(?<=/rlx-tune) ", " -e 8 --rounds 1 --collective allreduce "),
    (r" --simulate", " -e 8K --simulate"),
    (r"(?<=_perf) ", " -n 1 -w 0 "),
    # NVIDIA's NCCL cannot start on the simulated GPU, so the drop-in stands in for it.
    (r"(.*) -g \d(.* --compare nccl)", r"LD_LIBRARY_PATH+=:build/lib/nccl \1 -g 2\2 -e 8"),
]

ON_GPU = r" -g \d|simgpu"

# The manual's ./program, which loads NCCL and must get rlx.
NCCL_PROGRAM = f"""#!{sys.executable}
import ctypes
ctypes.CDLL("libnccl.so.2")
assert "librlx" in open("/proc/self/maps").read()
"""

# What the fragments of C take for granted.
C_CONTEXT = """
#include <rlx/rlx.h>
#define MAX_RANKS 64
extern rlxComm_t comm;
extern rlxStream_t stream;
extern int argc, rank, nranks, peer;
extern char **argv;
extern size_t n, count, bytes, *sendcounts, *recvcounts;
extern uint64_t *indices, *values;
extern float *d_in, *d_out, *h_in, *h_out, *gradients, *data, *x;
void compute_next_layer(void);
"""


class Absent(Exception):
    """An optional dependency or a privilege."""


def commands(block):
    lines = block.text.replace("\\\n", " ").splitlines()
    return [command for line in lines if (command := re.sub(r"(^|\s+)#.*", "", line))]


def is_listed(command):
    return any(re.search(pattern, command) for pattern in NOT_RUN)


def need(condition, what):
    if not condition:
        raise Absent(what)


@functools.cache
def has_open_mpi():
    mpirun = os.environ.get("TEST_MPIRUN")
    return mpirun and re.search("Open MPI|OpenRTE", run([mpirun, "--version"], {}).out)


def check(result, what):
    if result.status != 0:
        raise AssertionError(f"{what}\nexited with {result.status}\n{result.out}{result.err}")


def run_shell(block, folder):
    script = "\n".join(command for command in commands(block) if not is_listed(command))
    for pattern, replacement in SMALLER:
        script = re.sub(pattern, replacement, script)
    gpu = re.search(ON_GPU, script)
    need(not gpu or os.environ.get("TEST_SIMGPU"), "the simulated GPU")
    need(not re.search("mpirun|/cluster", script) or has_open_mpi(), "Open MPI")
    need("nvcc " not in script or shutil.which("nvcc"), "nvcc")
    need("jq " not in script or shutil.which("jq"), "jq")
    need("--net ucx" not in script or os.environ.get("TEST_UCX"), "UCX")

    (folder / "build").symlink_to(BUILD)
    for name in ["examples", "include", "scripts", "tests"]:
        (folder / name).symlink_to(ROOT / name)
    (folder / "program").write_text(NCCL_PROGRAM)
    (folder / "program").chmod(0o755)
    for source in ["main.c", "kernel.cu"]:
        (folder / source).write_text("#include <nccl.h>\n")
    env = {**OPEN_MPI, "UCX_NET_DEVICES": "lo", **(SIMULATED_GPU if gpu else NO_GPU)}
    with loopback_address() as address:
        script = re.sub(r"RLX_COMM_ID=\S+", f"RLX_COMM_ID={address}", script)
        shell = ["bash", "-euo", "pipefail", "-c", f'cd "$0"\n{script}', folder]
        result = run(["timeout", "--kill-after=10", "100", *shell], env)
    need(result.status != 77, result.err.strip())
    check(result, script)


def compile_c(block, folder):
    includes = re.findall(r"^#include .*", block.text, re.M)
    mpi = os.environ.get("TEST_MPI_INCLUDES")
    need(mpi is not None or "mpi.h" not in block.text, "MPI")
    body = re.sub(r"^#include .*", "", block.text, flags=re.M)
    place = f'#line {block.line} "{block.page}"'
    source = folder / "fragment.c"
    source.write_text("\n".join([*includes, C_CONTEXT, "void fragment(void) {", place, body, "}"]))
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", f"-I{ROOT}/include"]
    flags += [f"-isystem{path}" for path in (mpi or "").split(":") if path]
    check(run([os.environ["CC"], *flags, source], {}), block.text)


def load_tuning(block, folder):
    (folder / "file").write_text(block.text)
    flags = ["--plan", "allreduce", "--nodes", "2", "--ranks-per-node", "8", "--mem", "host"]
    result = run([BUILD / "bin/rlx-info", *flags], {**NO_GPU, "RLX_TUNE_FILE": f"{folder}/file"})
    check(result, block.text)
    assert "*" in result.out, f"the file chose nothing:\n{result.out}"


RUNNERS = {"sh": run_shell, "c": compile_c, "tuning": load_tuning}


def try_block(block):
    """test_concepts.py runs the blocks of that page, which depend on each other."""
    if block.language not in NOT_CHECKED and block.page != "docs/concepts.md":
        assert block.language in RUNNERS, f"nothing runs the language '{block.language}'"
        with tempfile.TemporaryDirectory() as folder:
            RUNNERS[block.language](block, Path(folder))


class BlocksTest(unittest.TestCase):
    def test_every_block(self):
        with ThreadPoolExecutor(2) as pool:
            for block, outcome in [(b, pool.submit(try_block, b)) for b in blocks()]:
                with self.subTest(str(block)):
                    try:
                        outcome.result()
                    except Absent as absent:
                        print(f"{block} skipped, for want of: {absent}")

    def test_every_reason_is_needed(self):
        shell = [command for block in blocks("sh") for command in commands(block)]
        self.assertEqual([p for p in NOT_RUN if not any(re.search(p, c) for c in shell)], [])
        self.assertEqual([kind for kind in [*NOT_CHECKED, *RUNNERS] if not blocks(kind)], [])

    def test_wrong_blocks_fail(self):
        for language, text in [
            ("sh", "build/bin/rlx-info --no-such-flag\ntrue\n"),
            ("c", "rlxBarrier(comm);\n"),
            ("tuning", "rlx-tuning 1\n"),
            ("", "anything\n"),
        ]:
            with self.subTest(language), self.assertRaises(AssertionError):
                try_block(Block("page.md", 1, language, text))


if __name__ == "__main__":
    unittest.main()
