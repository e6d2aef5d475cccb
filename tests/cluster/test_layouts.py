"""The benchmarks, checking their results, on several nodes and every network.

Each network meets each layout once, with programs and memories taking turns. TEST_EVERYTHING=1
runs every combination, which takes minutes.
"""

# Labels: heavy long

import itertools
import os
import re

from nodes import Layout, bytes_sent, has_namespaces, has_ucx, launch, main, needs_namespaces
from programs import NO_GPU, PROGRAMS, SIMULATED_GPU, ProgramTest, perf_command

LAYOUTS = [Layout((2, 2)), Layout((3, 2)), Layout((1, 1, 1, 1)), Layout((2, 2), round_robin=True)]
NETWORKS = ["tcp", "ucx", "mpi", "ofi"]
MEMORIES = ["host", "device"]
MIB = 1 << 20


def combinations(net):
    if os.environ.get("TEST_EVERYTHING"):
        return itertools.product(LAYOUTS, MEMORIES, PROGRAMS)
    turns = enumerate(LAYOUTS, start=NETWORKS.index(net))
    return [
        (layout, MEMORIES[i % 2], PROGRAMS[(i + 3 * NETWORKS.index(net)) % 9])
        for i, layout in turns
    ]


class LayoutsTest(ProgramTest):
    def check(self, net, layout, memory, program):
        if memory == "device" and not os.environ.get("TEST_SIMGPU"):
            self.skipTest("there is no simulated GPU")
        command = perf_command(program, f"--net {net} --mem {memory} -b 256 -e 1M -f 64")
        gpu = SIMULATED_GPU if memory == "device" else NO_GPU
        result = launch(layout, command, "--mpi-apart", RLX_DEBUG="info", **gpu)

        self.assertEqual(len(self.right(result)), 3)
        side = "host" if memory == "host" else "GPU"
        self.assertIn(f"{side} links to other nodes: {net}", result.err)
        self.assertIn(f"; {len(layout.counts)} nodes", result.err)
        if has_namespaces():
            # Every collective moves at least one rank's share across, in each of four calls.
            used, unused = ("mpi0", "eth0") if net == "mpi" else ("eth0", "mpi0")
            self.assertGreater(sum(bytes_sent(result, used)), 4 * MIB // len(layout.nodes))
            self.assertLess(sum(bytes_sent(result, unused)), MIB // 2)

    def check_all(self, net):
        for layout, memory, program in combinations(net):
            with self.subTest(layout=layout, memory=memory, program=program):
                self.check(net, layout, memory, program)

    def test_tcp(self):
        self.check_all("tcp")

    def test_ucx(self):
        if not has_ucx():
            self.skipTest("there is no UCX")
        self.check_all("ucx")

    def test_ofi(self):
        if not os.environ.get("TEST_OFI"):
            self.skipTest("there is no libfabric")
        self.check_all("ofi")

    def test_mpi(self):
        self.check_all("mpi")

    @needs_namespaces
    def test_a_large_all_reduce_crosses_once(self):
        command = perf_command("all_reduce", "--mem host -b 16M -e 16M")
        result = launch(Layout((2, 2), round_robin=True), command, "--mpi-apart")
        self.right(result)
        least = 4 * 16 * MIB  # timed and checked, in place and not; headers count against it
        first, second = bytes_sent(result, "eth0")
        self.assertTrue(least <= second <= 1.05 * least, second / least)
        self.assertTrue(least <= first <= second + 16 * MIB, first / least)  # it times the network

    def test_the_plan_goes_from_tree_to_ring(self):
        command = perf_command("all_reduce", "--net tcp --mem host -b 8 -e 8M -f 1024 --show-plan")
        result = launch(Layout((1,) * 8), command)
        self.right(result)
        plans = re.findall(r"# Plan for \d+ B: (\w+)", result.out)
        self.assertEqual((plans[0], plans[-1]), ("tree", "ring"))


if __name__ == "__main__":
    main()
