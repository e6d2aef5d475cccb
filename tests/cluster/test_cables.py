"""Nodes that are cabled in a ring, or that have only a slow network."""

# Labels: long

import os
import re
from collections import defaultdict

from nodes import HERE, Layout, main
from programs import BUILD, NO_GPU, SIMULATED_GPU, ProgramTest, perf_command, run

COLLECTIVES = BUILD / "tests" / "cluster" / "cluster_collectives"
MEETING = {"RLX_COMM_ID": "10.77.1.1:7000", "RLX_SECRET": "s"}
ORDER = (1, 3, 2, 4)


def listed(numbers):
    return ",".join(map(str, numbers)) or "none"


def launch(counts, order, command, **settings):
    assignments = [f"{name}={value}" for name, value in {**MEETING, **settings}.items()]
    script = [HERE / "cabled.sh", listed(counts), listed(order)]
    return run([*script, "env", "RLX_DEBUG=info", *assignments, *command], {})


class CablesTest(ProgramTest):
    def test_every_collective_keeps_to_the_cables(self):
        counts = (1, 2, 1, 1)
        result = launch(counts, ORDER, [COLLECTIVES], **NO_GPU)
        self.assertEqual(result.status, 0, result.err)
        places = [ORDER.index(node + 1) for node in Layout(counts).nodes]
        distances = defaultdict(set)
        for line in result.out.splitlines():
            comm, collective, a, b = line.split()
            distances[comm, collective].add((places[int(a)] - places[int(b)]) % len(ORDER))
        self.assertEqual(len(distances), 3 * 8)
        for (comm, collective), used in distances.items():
            # Without rank 0's node, the cables make a line.
            if comm != "part" or collective in ["allreduce", "reduce", "broadcast"]:
                self.assertNotIn(2, used, (comm, collective, result.err))
        self.assertLessEqual({1, 3}, distances["job", "allreduce"])

    def test_a_gpu_all_reduce_goes_round_the_cables(self):
        if not os.environ.get("TEST_SIMGPU"):
            self.skipTest("there is no simulated GPU")
        command = perf_command("all_reduce", "--mem device -b 256K -e 256K --show-plan")
        result = launch((1, 1, 1, 1), ORDER, command, **SIMULATED_GPU)
        self.right(result)
        self.assertRegex(result.err, "cables of .* join the nodes of ranks 0 (2 1 3|3 1 2);")
        self.assertRegex(result.out, r"# Plan for \d+ B: ring")

    def test_check_shows_each_pairs_paths(self):
        result = launch((1, 1, 1, 1), ORDER, [BUILD / "bin" / "rlx-info", "--check"], **NO_GPU)
        self.assertEqual(result.status, 0, result.err)
        found = re.findall(r"path +rank \d +(\w+), [\d.]+ to [\d.]+: (\d+) Mbit/s", result.out)
        cables = [f"ring{k}" for k in range(1, 5)]
        self.assertEqual(sorted(name for name, _ in found), 6 * ["eth0"] + cables, result.out)

    def test_a_slow_network_is_noticed(self):
        """Init discards a measurement in which it was kept off its core, as other tests may do."""
        noticed = "the network between the nodes is slow"
        for _ in range(10):
            result = launch((1, 1, 1), (), [BUILD / "tests" / "cluster" / "cluster_probe"])
            self.assertEqual(result.out, 3 * "right\n", result.err)
            self.assertNotIn("cables of", result.err)
            if noticed in result.err:
                break
        self.assertIn(noticed, result.err)


if __name__ == "__main__":
    main(only_in_namespaces=True)
