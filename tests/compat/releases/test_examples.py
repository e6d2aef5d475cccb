"""An earlier release's examples, built against that release's headers, run on this library.

Each archive here comes from `git archive RELEASE include examples | xz`.
"""

import os
import shutil
import subprocess
import tarfile
import tempfile
import unittest
from pathlib import Path

from programs import BUILD, NO_GPU, SIMULATED_GPU, run, run_job

LINK = [f"-L{BUILD}/lib", "-lrlx", "-lm"]
LOAD = {"LD_LIBRARY_PATH": f"{BUILD}/lib"}


@unittest.skipIf(os.environ.get("TEST_SANITIZE"), "a plain program cannot load this library")
class Release010Test(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = Path(tempfile.mkdtemp())
        cls.addClassCleanup(shutil.rmtree, cls.folder)
        with tarfile.open(Path(__file__).with_name("0.1.0.tar.xz")) as archive:
            archive.extractall(cls.folder)

    def build(self, source, compiler=(os.environ["CC"], "-pthread")):
        program = self.folder / Path(source).stem
        command = [*compiler, "-Iinclude", f"examples/{source}", *LINK, "-o", program]
        subprocess.run(command, cwd=self.folder, check=True, timeout=120)
        return [program]

    def prints(self, result, pattern):
        self.assertEqual(result.status, 0, result.out + result.err)
        self.assertRegex(result.out, f"^{pattern}$")

    def test_those_that_start_their_own_ranks(self):
        for source, output in [
            ("all_reduce_host.c", r"(rank [0-3]: 1 \+ 2 \+ 3 \+ 4 = 10\n){4}"),
            ("histogram.c", "10 of 63 bytes are the letter e\n"),
            ("survive.c", r"(rank [013]: 1 \+ 2 \+ 4 = 7\n){3}"),
        ]:
            with self.subTest(source):
                self.prints(run(self.build(source), {**NO_GPU, **LOAD}), output)

    def test_those_that_a_launcher_starts(self):
        for source in ["train.c", "halo.c", "experts.c"]:
            with self.subTest(source):
                for result in run_job(self.build(source), [{**NO_GPU, **LOAD}] * 3):
                    self.prints(result, r"rank \d: .*; 0 wrong\n")

    @unittest.skipUnless(os.environ.get("TEST_SIMGPU") and shutil.which("nvcc"), "there is no nvcc")
    def test_the_one_for_gpus(self):
        nvcc = ["nvcc", "-cudart", "shared", "-arch=compute_75", "--no-compress"]
        path = f"{os.environ['TEST_SIMGPU']}:{BUILD}/lib"
        env = {**SIMULATED_GPU, "LD_LIBRARY_PATH": path, "SIMGPU_DEVICES": "2"}
        self.prints(run(self.build("all_reduce_cuda.cu", nvcc), env), r"(GPU \d: .* is 3\n){2}")


if __name__ == "__main__":
    unittest.main()
