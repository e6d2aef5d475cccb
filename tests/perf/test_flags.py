"""Bad flags get a clear error."""

import os

from programs import NO_GPU, ProgramTest, main, perf

BAD = {
    "--bogus": "unknown flag '--bogus'",
    "-Q": "unknown flag '-Q'",
    "extra": "unexpected argument 'extra'",
    "-b": "-b needs a value",
    "-b 8X": "-b (--minbytes) takes a size",
    "-b -1": "not '-1'",
    "-e nan": "not 'nan'",
    "-e 99999999999999999999G": "up to 64T",
    "-e 60T": "no memory for buffers",
    "-b 2K -e 1K": "is above the last",
    "-i 0": "-i (--stepbytes) takes a size from 1",
    "-f 0": "-f (--stepfactor) takes a whole number",
    "-f 1.5": "not '1.5'",
    "-n 0": "-n (--iters) takes a whole number from 1",
    "-w 4294967296": "not '4294967296'",
    "-a 4": "from 0 to 3",
    "-t 0": "-t (--nthreads)",
    "-d float128": "bfloat16",
    "-o mean": "mulsum",
    "-o bxor": "-o bxor takes integers, not -d float",
    "-r 2 -g 2": "the last rank is 1",
    "-r -2": "-r (--root)",
    "--ranks 0": "--ranks takes a whole number from 1",
    "--mem disk": "--mem takes host, device",
    "--mem device": "need a GPU",
    "--ranks 2 --mem symmetric-device": "need a GPU",
    "-G 1": "need a GPU",
    "-G 1 --mem host": "-G needs device memory",
    "-G 1 -z 1": "-z cannot wait",
    "--share-gpu --mem host": "--share-gpu needs device memory",
    "--compare gloo": "--compare takes mpi, nccl, plain, bare or pipes",
    "--compare pipes": "--compare pipes is for all_reduce_perf",
    "--compare nccl --mem host": "--compare nccl needs device memory",
    "--compare nccl -d int32 -o bxor": "NCCL has no operator to match -o bxor",
    "--rewrite --mem device": "--rewrite needs host memory",
    "-J /dev/null/out.json": "cannot write '/dev/null/out.json'",
    "-b 8 -e 8 -J /dev/full": "cannot write '/dev/full'",
}
UNMATCHED = {
    "": "needs processes that mpirun started",
    "-d half": "no type to match -d half",
    "-o avg": "no operator to match -o avg",
    "--mem device": "no device memory",
    "-t 2": "one rank in a process",
    "-e 8G": "no counts above",
}


class FlagsTest(ProgramTest):
    def test_bad_flags(self):
        for flags, message in BAD.items():
            with self.subTest(flags):
                self.refused(perf("reduce", flags), message)

    def test_comparisons_that_mpi_cannot_make(self):
        for flags, message in UNMATCHED.items():
            with self.subTest(flags):
                expected = message if os.environ.get("TEST_MPIRUN") else "this build has no MPI"
                self.refused(perf("reduce", f"--compare mpi {flags}"), expected)

    def test_bad_setting(self):
        result = perf("all_reduce", "--ranks 2", env={**NO_GPU, "RLX_TIMEOUT": "soon"})
        self.refused(result, "RLX_TIMEOUT")

    def test_help(self):
        result = perf("all_reduce", "--help")
        self.assertEqual(result.status, 0)
        self.assertIn("-G, --cudagraph", result.out)


if __name__ == "__main__":
    main()
