"""The one-sided benchmarks."""

import os
import unittest

from programs import (
    NO_GPU,
    OPEN_MPI,
    SIMULATED_GPU,
    ProgramTest,
    corrupted,
    main,
    perf,
    perf_command,
    run,
)

TRANSFERS = ["put", "get"]
BATCHES = ["histogram", "index_gather"]
SIZES = "-b 8 -e 8K -f 1024 -m 5"
TSAN = bool(os.environ.get("TEST_TSAN"))


class OneSidedTest(ProgramTest):
    def table(self, result):
        """The rows of a right run over SIZES, as lists of (column, word)."""
        self.assertEqual(result.status, 0, result.out + result.err)
        self.assertIn("# Out of bounds values : 0 OK", result.out)
        lines = result.out.splitlines()
        columns = next(line for line in lines if "#wrong" in line)[1:].split()
        rows = [line.split() for line in lines if not line.startswith("#")]
        self.assertEqual([row[:2] for row in rows], [["8", "5"], ["8192", "5"]])
        for row in rows:
            self.assertEqual((len(row), row[columns.index("#wrong")]), (len(columns), "0"))
        return [list(zip(columns, row)) for row in rows]

    def test_every_program(self):
        for program in TRANSFERS + BATCHES:
            for ranks in (1, 3):
                with self.subTest(program, ranks=ranks):
                    self.table(perf(program, f"{SIZES} --ranks {ranks}"))

    def test_fetch_add_and_a_target_that_computes(self):
        self.table(perf("put", f"--target computes {SIZES} --ranks 2"))
        result = perf("fetch_add", "--ranks 2 -m 5 --target=computes")
        rows = [line.split() for line in result.out.splitlines() if line[0] != "#"]
        self.assertEqual([(row[0], row[2]) for row in rows], [("1", "0"), ("5", "0")], result)
        wrong = perf("fetch_add", "--ranks 2", env={**NO_GPU, **corrupted("short")})
        self.assertIn("values were wrong", wrong.err)
        self.refused(perf("put", "--target sleeps"), "waits or computes")
        self.refused(perf("histogram", "--target waits"), "unknown flag '--target'")

    def test_symmetric_buffers(self):
        self.table(perf("get", f"{SIZES} --ranks 2 --mem symmetric-host"))

    @unittest.skipIf(TSAN or not os.environ.get("TEST_SIMGPU"), "needs the simulated GPU")
    def test_device_memory(self):
        for program in TRANSFERS:
            with self.subTest(program):
                result = perf(program, f"{SIZES} --ranks 2 --mem device", env=SIMULATED_GPU)
                self.assertIn(("memcpy", "N/A"), self.table(result)[0])

    def test_a_wrong_result_fails(self):
        for program in TRANSFERS + BATCHES:
            with self.subTest(program):
                result = perf(program, f"{SIZES} --ranks 2", env={**NO_GPU, **corrupted("short")})
                self.assertEqual(result.status, 1)
                self.assertIn("values were wrong", result.err)

    def test_flags(self):
        self.assertIn("--compare mpi", perf("put", "--help").out)
        self.refused(perf("put", "-d float"), "unknown flag '-d'")
        self.refused(perf("put", "-b 0"), "must be above 0")
        self.refused(perf("get", "-e"), "needs a value")
        self.refused(perf("histogram", "--mem device"), "host memory only")

    @unittest.skipIf(TSAN or not os.environ.get("TEST_MPIRUN"), "needs MPI")
    def test_against_mpi_and_across_nodes(self):
        for program in TRANSFERS + BATCHES:
            with self.subTest(program):
                command = perf_command(program, f"{SIZES} --compare mpi --net tcp")
                nodes = [["-np", "1", "env", f"RLX_HOSTID={node}", *command] for node in "ab"]
                result = run(
                    [os.environ["TEST_MPIRUN"], *nodes[0], ":", *nodes[1]],
                    {**OPEN_MPI, **NO_GPU, "OMPI_MCA_osc": "sm", "ASAN_OPTIONS": "detect_leaks=0"},
                )
                ratios = [word for column, word in sum(self.table(result), []) if column == "ratio"]
                self.assertIn(f"minimum {min(ratios, key=float)}", result.out)


if __name__ == "__main__":
    main()
