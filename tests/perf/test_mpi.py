"""The benchmarks under mpirun."""

# Labels: heavy long

import json
import math
import os
import re
import tempfile
import unittest
from pathlib import Path

from programs import (
    NO_GPU,
    OPEN_MPI,
    PROGRAMS,
    SIMULATED_GPU,
    ProgramTest,
    corrupted,
    main,
    perf_command,
    run,
)


def mpirun(processes, program, flags, *more, env=NO_GPU):
    settings = [f"{name}={value}" for name, value in env.items()]
    launcher = [os.environ["TEST_MPIRUN"], "-np", str(processes), "env", *settings]
    return run(launcher + perf_command(program, flags, *more), OPEN_MPI)


class MpiTest(ProgramTest):
    def test_every_program_and_its_match_in_mpi(self):
        for program in PROGRAMS:
            with self.subTest(program):
                result = mpirun(3, program, "-r 2 -b 24 -e 24K -f 1024 --compare mpi")
                self.assertEqual([row.size for row in self.right(result)], [24, 24576])
                self.assertIn("# Ranks: 3 (processes: 3, launcher: MPI)", result.out)
                self.assertIn("geometric mean", result.out)
                self.assertNotIn("MPI's result differs", result.out)

    def test_ratios(self):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "out.json")
            result = mpirun(2, "all_reduce", "-b 8 -e 512 -f 8 --compare mpi -J", path)
            self.right(result)
            saved = json.loads(path.read_text())
        for half in ["out_of_place", "in_place"]:
            ratios = [row[half]["mpi_time"] / row[half]["time"] for row in saved["results"]]
            expected = [min(ratios), math.prod(ratios) ** (1 / 3)]
            line = rf"# MPI / rlx, {half.replace('_', '-')} *: minimum (\S+), geometric mean (\S+)"
            printed = re.search(line, result.out).groups()
            for right, shown, kept in zip(expected, printed, saved[f"{half}_ratio"].values()):
                self.assertAlmostEqual(float(shown), right, delta=0.006)
                self.assertAlmostEqual(kept / right, 1, places=6)

    def test_all_means_all_that_mpi_has(self):
        rows = self.right(mpirun(1, "all_reduce", "-d double -o all -b 8 -e 8 --compare mpi"))
        self.assertEqual([row.redop for row in rows], ["sum", "prod", "max", "min"])

    def test_threads_and_groups(self):
        result = mpirun(2, "reduce_scatter", "-t 2 -g 2 -b 4K -e 4K")
        self.assertEqual(self.right(result)[0].elements, 128)

    def test_a_wrong_result_in_another_process_fails_the_job(self):
        result = mpirun(2, "all_reduce", "-b 64 -e 64", env={**NO_GPU, **corrupted("low-bit")})
        self.refused(result, "2 elements were wrong")

    def test_two_launchers(self):
        self.refused(mpirun(1, "all_reduce", "--ranks 2"), "either it or mpirun")

    @unittest.skipUnless(os.environ.get("TEST_SIMGPU"), "there is no simulated GPU")
    def test_simulated_gpu(self):
        result = mpirun(2, "all_reduce", "-b 8 -e 8K -f 32", env=SIMULATED_GPU)
        self.right(result)
        self.assertEqual(re.findall(r"Pid .* device +(\d+)", result.out), ["0", "1"])
        result = mpirun(1, "all_reduce", "--mem symmetric --compare mpi", env=SIMULATED_GPU)
        self.refused(result, "say --mem symmetric-host")


if __name__ == "__main__":
    main(needs="TEST_MPIRUN", absent="this build has no MPI")
