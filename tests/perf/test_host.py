"""The benchmarks on host memory, without MPI."""

import json
import os
import re
import tempfile
from pathlib import Path

from programs import BUILD, NO_GPU, NO_IN_PLACE, PROGRAMS, REDUCTIONS, ProgramTest, main, perf, run

# For 3 ranks: blocks in the reported size, redop, root, and busbw / algbw.
COLUMNS = {
    "all_reduce": (1, "sum", -1, 4 / 3),
    "all_gather": (3, "none", -1, 2 / 3),
    "reduce_scatter": (3, "sum", -1, 2 / 3),
    "broadcast": (1, "none", 0, 1),
    "reduce": (1, "sum", 0, 1),
    "alltoall": (3, "none", -1, 2 / 3),
    "gather": (3, "none", 0, 2 / 3),
    "scatter": (3, "none", 0, 2 / 3),
    "sendrecv": (1, "none", -1, 1),
}
HEADING = "# size count type redop root" + " time algbw busbw #wrong" * 2


class HostTest(ProgramTest):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.json = Path(folder.name, "out.json")

    def check_half(self, printed, exact, size, factor):
        self.assertAlmostEqual(exact["alg_bw"] * exact["time"] * 1000 / size, 1, places=6)
        self.assertAlmostEqual(exact["bus_bw"] / exact["alg_bw"], factor, places=6)
        for shown, key in zip(printed, ["time", "alg_bw", "bus_bw"]):
            self.assertAlmostEqual(shown, exact[key], delta=max(1e-4, exact[key] / 1000))

    def test_columns_of_every_program(self):
        for program in PROGRAMS:
            with self.subTest(program):
                blocks, redop, root, factor = COLUMNS[program]
                result = perf(program, "--ranks 3 -b 24 -e 400K -f 25 -J", self.json)
                rows = self.right(result)
                saved = json.loads(self.json.read_text())["results"]
                self.assertIn(HEADING, re.sub(" +", " ", result.out))
                self.assertIn("# Memory: host\n", result.out)
                self.assertEqual([row.size for row in rows], [24, 600, 15000, 375000])
                self.assertEqual(len(saved), len(rows))
                for row, entry in zip(rows, saved):
                    self.assertEqual(row[1:5], (row.size // 4 // blocks, "float", redop, root))
                    self.assertEqual(row[:2], (entry["size"], entry["count"]))
                    self.check_half(row.out_of_place, entry["out_of_place"], row.size, factor)
                    self.assertEqual(row.in_place.wrong is None, program in NO_IN_PLACE)
                    self.assertEqual("in_place" in entry, program not in NO_IN_PLACE)
                    if program not in NO_IN_PLACE:
                        self.check_half(row.in_place, entry["in_place"], row.size, factor)

    def test_every_type_and_operator(self):
        for program, ranks, algo in [
            ("all_reduce", 1, "auto"),
            ("all_reduce", 2, "auto"),
            ("all_reduce", 7, "ring"),
            ("all_reduce", 9, "tree"),
            ("reduce_scatter", 6, "auto"),
            ("reduce", 5, "auto"),
        ]:
            with self.subTest(program=program, ranks=ranks):
                flags = f"-g {ranks} -d all -o all -b 2000 -e 2000"
                rows = self.right(perf(program, flags, env={**NO_GPU, "RLX_ALGO": algo}))
                self.assertCountEqual([(row.type, row.redop) for row in rows], REDUCTIONS)

    def test_every_root(self):
        for program in ["broadcast", "reduce", "gather", "scatter"]:
            with self.subTest(program):
                rows = self.right(perf(program, "-t 3 -r all -b 3K -e 3K"))
                self.assertEqual([row.root for row in rows], [0, 1, 2])

    def test_symmetric_memory_with_processes_threads_and_groups(self):
        for program in PROGRAMS:
            with self.subTest(program):
                result = perf(program, "--ranks 2 -g 2 --mem symmetric -u 1 -b 0 -e 256K -f 64")
                self.right(result)
                self.assertIn("# Memory: symmetric-host\n", result.out)

    def test_ranks_are_numbered_by_process_then_thread(self):
        result = perf("all_gather", "--ranks 2 -t 2 -g 2 -b 1K -e 1K")
        self.assertEqual(self.right(result)[0].elements, 32)
        pids = re.findall(r"Rank +\d+ Pid +(\d+)", result.out)
        self.assertEqual(pids, [pids[0]] * 4 + [pids[4]] * 4)
        self.assertNotEqual(pids[0], pids[4])

    def test_ways_to_iterate(self):
        for flags in ["-m 3", "-z 1 -a 0", "-z 2 -a 2", "-z 3 -a 3", "-w 2 -c 3", "-R 1 -T 100"]:
            with self.subTest(flags):
                self.right(perf("sendrecv", f"--ranks 2 -b 4K -e 4K {flags}"))

    def test_rewritten_inputs_and_plain_rivals_leave_the_checks_right(self):
        flags = "--ranks 2 -d bfloat16 -u 1 -b 12 -e 3K -f 250 --rewrite --compare plain"
        for program in ["all_reduce", "scatter"]:
            with self.subTest(program):
                result = perf(program, flags)
                self.assertEqual([row.size for row in self.right(result)], [12, 3000])
                self.assertIn("# Times include overwriting", result.out)
                self.assertIn("# plain / rlx, out-of-place: minimum", result.out)

    def test_baselines(self):
        for rival, flags in [("bare", "--ranks 2 --mem symmetric-host"), ("pipes", "--ranks 3")]:
            with self.subTest(rival):
                result = perf("all_reduce", f"{flags} -b 4 -e 4K -f 1024 --compare {rival}")
                self.assertEqual([row.size for row in self.right(result)], [4, 4096])
                self.assertIn(f"# {rival} / rlx, out-of-place: minimum", result.out)
        self.refused(perf("all_reduce", "--ranks 2 -b 8K -e 8K --compare pipes"), "up to 4096")

    def test_sizes(self):
        for flags, sizes in [
            ("-b 1K -e 3K -i 1024", [1024, 2048, 3072]),
            ("-b 0 -e 4 -f 2 -d int8", [0, 1, 2, 4]),
            ("-b 1.5k -e 1.5KiB -N 2", [1536, 1536]),
            ("--minbytes 7 --maxbytes=30 --stepfactor 3 --datatype double", [0, 16]),
        ]:
            with self.subTest(flags):
                self.assertEqual([row.size for row in self.right(perf("reduce", flags))], sizes)

    def test_iterations_are_as_given_or_at_least_twenty(self):
        def iterations(*flags):
            program = BUILD / "perf" / "all_reduce_perf"
            self.right(run([program, "-b", "8", "-e", "8", "-J", self.json, *flags], NO_GPU))
            return json.loads(self.json.read_text())["results"][0]["in_place"]["iters"]

        self.assertEqual(iterations("-n", "3"), 3)
        self.assertGreaterEqual(iterations(), 20)

    def test_unchecked_results_do_not_claim_to_be_right(self):
        result = perf("all_reduce", "-b 8 -e 8 -c 0")
        self.assertEqual(result.status, 0)
        self.assertIsNone(result.rows[0].out_of_place.wrong)
        self.assertNotIn("OK", result.out)

    def test_plan(self):
        env = {**NO_GPU, "RLX_ALGO": "ring"}
        result = perf("all_reduce", "-g 3 -b 8 -e 16 -f 2 --show-plan", env=env)
        self.right(result)
        plans = re.findall(r"^# Plan for (\d+) B: (\w+); the model's", result.out, re.M)
        self.assertEqual(plans, [("8", "ring"), ("16", "ring")])

    def test_json_replaces_earlier_results_only_with_new_ones(self):
        earlier = "x" * 10000
        self.json.write_text(earlier)
        for flags in ["-r 5", "-N 0"]:
            self.assertEqual(perf("reduce", f"-b 8 -e 8 {flags} -J", self.json).status, 2)
            self.assertEqual(self.json.read_text(), earlier)
        self.right(perf("reduce", "-b 8 -e 8 -J", self.json))
        self.assertEqual(len(json.loads(self.json.read_text())["results"]), 1)

    def test_json_escapes_what_the_user_wrote(self):
        name = 'a"b\\c\n\té€😀'
        path = os.fsencode(self.json.with_name(name)) + b"\xff\xed\xa0\x80\xc3"
        self.right(perf("all_reduce", "-b 8 -e 8 -J", path))
        saved = json.loads(Path(os.fsdecode(path)).read_text(encoding="utf-8"))
        self.assertEqual(Path(saved["args"][-1]).name, name + "\ufffd" * 5)


if __name__ == "__main__":
    main()
