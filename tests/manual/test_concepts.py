"""The program of docs/concepts.md, as it stands after each section.

The page's first block of C is a whole program, and each later one goes in at the marked line.
"""

import os
import shutil
import signal
import subprocess
import tempfile
import unittest
from pathlib import Path

from pages import ROOT, blocks
from programs import BUILD, NO_GPU, SIMULATED_GPU, run_job

MARK = "    /* Each later section adds its lines here. */\n"
PAGE = [block for block in blocks() if block.page == "docs/concepts.md"]
RANKS = 3
CC = [os.environ["CC"], "-Wall", "-Wextra", "-Werror"]
NVCC = ["nvcc", "-x", "cu", "-cudart", "shared", "-arch=compute_75", "--no-compress"]


def stages():
    """Each program, with the lines that the page says it prints by then."""
    program, printed = "", []
    for block, following in zip(PAGE, PAGE[1:]):
        if block.language == "c":
            program = program.replace(MARK, block.text + MARK) if program else block.text
        if following.language == "text":
            printed += following.text.splitlines()
            yield program, list(printed)


class ConceptsTest(unittest.TestCase):
    def check(self, program, printed, compiler, env):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "tour.c").write_text(program)
            flags = [f"-I{ROOT}/include", "tour.c", f"-L{BUILD}/lib", "-lrlx", "-o", "tour"]
            subprocess.run([*compiler, *flags], cwd=folder, check=True, timeout=120)
            results = run_job([Path(folder, "tour")], [env] * RANKS)
        last = -signal.SIGKILL if "SIGKILL" in program else 0
        self.assertEqual([r.status for r in results], [0] * (RANKS - 1) + [last], results)
        self.assertCountEqual("".join(result.out for result in results).splitlines(), printed)

    def test_each_stage_on_the_host(self):
        self.assertGreater(len(list(stages())), 5)
        for program, printed in stages():
            with self.subTest(printed[-1]):
                on_host = [line for line in printed if "GPU" not in line]
                self.check(program, on_host, CC, {**NO_GPU, "LD_LIBRARY_PATH": f"{BUILD}/lib"})

    @unittest.skipUnless(os.environ.get("TEST_SIMGPU") and shutil.which("nvcc"), "there is no nvcc")
    def test_the_whole_with_gpus(self):
        path = f"{os.environ['TEST_SIMGPU']}:{BUILD}/lib"
        self.check(*list(stages())[-1], NVCC, {**SIMULATED_GPU, "LD_LIBRARY_PATH": path})


if __name__ == "__main__":
    unittest.main()
