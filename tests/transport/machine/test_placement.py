"""Jobs on machines that hwloc makes up. machine_test.c describes two_sockets.xml."""

# Labels: heavy long

import os
import re
import sys
import tempfile
import unittest
from pathlib import Path

from programs import BUILD, NO_GPU, SIMULATED_GPU, ProgramTest, perf, run, run_job

HERE = Path(__file__).resolve().parent
PLACED = BUILD / "tests" / "transport" / "machine" / "placed"
INFO = BUILD / "bin" / "rlx-info"
TWO_SOCKETS = {"HWLOC_XMLFILE": str(HERE / "two_sockets.xml"), "RLX_DEBUG": "info"}
SYNTHETIC = {"HWLOC_SYNTHETIC": "pack:2 [numa] pu:1", "RLX_DEBUG": "info"}
AS_IF_REAL = {**TWO_SOCKETS, "HWLOC_THISSYSTEM": "1"}
RING = {"RLX_ALGO": "ring"}

needs_gpu = unittest.skipUnless(os.environ.get("TEST_SIMGPU"), "there is no simulated GPU")
needs_cores = unittest.skipUnless({0, 1} <= os.sched_getaffinity(0), "it needs cores 0 and 1")
needs_numa = unittest.skipUnless(
    Path("/proc/self/numa_maps").exists() and Path("/sys/devices/system/node/node0").exists(),
    "the kernel has no NUMA",
)


def on_buses(*buses):
    """The simulated GPU number n is on bus 0x10 + n."""
    visible = ",".join(str(bus - 0x10) for bus in buses)
    return {**SIMULATED_GPU, "SIMGPU_DEVICES": "18", "CUDA_VISIBLE_DEVICES": visible}


def on_cores(*cores):
    return [{**NO_GPU, "CORE": str(core)} for core in cores]


def said(result, name):
    return re.findall(rf"^{name}: *(.*)", result.out, re.M)


class Jobs(ProgramTest):
    def job(self, ranks, **common):
        results = run_job([PLACED], [{**common, **own} for own in ranks])
        for result in results:
            self.assertEqual(result.status, 0, result.err)
        return results

    def ring(self, results, kind):
        """The order in which data really went round, from rank 0."""
        order = [0]
        for _ in results[1:]:
            order.append(int(said(results[order[-1]], f"{kind} receivers")[0]))
        return order


class OneNode(Jobs):
    @needs_cores
    def test_a_ring_enters_each_socket_once(self):
        results = self.job(on_cores(0, 1, 0, 1), **SYNTHETIC, **RING)
        self.assertEqual(self.ring(results, "host"), [0, 2, 1, 3])
        self.assertIn("for host memory: 0 2 1 3\n", results[0].err)
        self.assertIn("rank 3 is nearest to NUMA node 1,", results[3].err)
        self.assertEqual(said(results[0], "placed"), [])

    @needs_cores
    def test_ranks_agree_though_one_has_no_hwloc(self):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "libhwloc.so.15").touch()
            ranks = on_cores(0, 0, 1, 0)
            ranks[1]["LD_LIBRARY_PATH"] = folder
            results = self.job(ranks, **SYNTHETIC, **RING)
        self.assertEqual(self.ring(results, "host"), [0, 3, 2, 1])
        self.assertIn("cannot load hwloc", results[1].err)

    @needs_cores
    def test_reproducible_sums_do_not_depend_on_placement(self):
        for reproducible, variants in [("0", 2), ("1", 1)]:
            bits = {
                said(result, "bits")[0]
                for cores in [(0, 0, 1, 1), (1, 0, 1, 0)]
                for result in self.job(
                    on_cores(*cores), **SYNTHETIC, **RING, RLX_REPRODUCIBLE=reproducible
                )
            }
            self.assertEqual(len(bits), variants)

    @needs_cores
    def test_the_machine_is_read_only_where_it_can_matter(self):
        everywhere = len(os.sched_getaffinity(0)) == os.cpu_count()
        for ranks, reads in [(on_cores(0, 1), False), ([NO_GPU] * 3, not everywhere)]:
            self.assertEqual(bool(said(self.job(ranks)[0], "hwloc")), reads)

    @needs_cores
    @needs_numa
    def test_incoming_links_lie_near_the_rank(self):
        results = self.job(on_cores(1, 0, 1), **AS_IF_REAL)
        self.assertRegex("\n".join(said(results[1], "placed")), "prefer:0 .*rlx-links")

    @needs_gpu
    @needs_numa
    def test_gpus_order_the_ring_and_place_pinned_memory(self):
        ranks = [on_buses(bus) for bus in (0x10, 0x20, 0x14, 0x11)]
        results = self.job(ranks, **AS_IF_REAL, **RING, RLX_P2P_DISABLE="1")
        self.assertEqual(self.ring(results, "device"), [0, 3, 2, 1])
        placed = said(results[2], "placed")
        self.assertRegex("\n".join(placed), "prefer:0 .*rlx-gpu-links")
        self.assertTrue([line for line in placed if "file=" not in line], "no pool of programs")

    @needs_gpu
    def test_collectives_are_right_on_scattered_gpus(self):
        env = {**TWO_SOCKETS, **on_buses(0x20, 0x10, 0x14, 0x21, 0x11)}
        for program, algorithm in [("reduce_scatter", "ring"), ("broadcast", "tree")]:
            result = perf(program, "-g 5 -r 2 -b 40K -e 40K", env={**env, "RLX_ALGO": algorithm})
            self.right(result)
            self.assertIn("for device memory: 1 4 2 0 3\n", result.err)

    @needs_gpu
    def test_rlx_info(self):
        out = run([INFO], {**TWO_SOCKETS, **on_buses(0x20, 0x14)}).out
        places = re.findall(r"GPU \d: NUMA node (\d), .* position (\d+)", out)
        self.assertEqual([numa for numa, _ in places], ["1", "0"])
        self.assertGreater(int(places[0][1]), int(places[1][1]))

    def test_a_damaged_description(self):
        result = run([INFO], {**NO_GPU, "HWLOC_XMLFILE": __file__})
        self.assertIn("Topology\n  none: hwloc cannot read", result.out)
        self.assertIn("HWLOC_XMLFILE", result.err)


@needs_gpu
class TwoNodes(Jobs):
    def wired(self, bus, *settings, command=PLACED, **env):
        """The result, and the wires that carried the data."""
        env = {**TWO_SOCKETS, **on_buses(bus), **env}
        result = run([HERE / "two_nics.sh", *settings, command], env)
        if result.status == 77:
            self.skipTest(result.err)
        if "cannot use UCX" in result.err:
            self.skipTest("there is no UCX")
        self.assertEqual(result.status, 0, result.err)
        sent = re.findall(r"^node1 (\w+): sent (\d+)", result.err, re.M)
        return result, [wire for wire, count in sent if int(count) > 100_000]

    @needs_cores
    def test_the_proxy_runs_near_the_gpu(self):
        ranks = [{**on_buses(bus), "RLX_HOSTID": str(bus)} for bus in (0x21, 0x15, 0x10)]
        ranks[2]["CORE"] = "1"
        results = self.job(ranks, **AS_IF_REAL, RLX_NET="tcp")
        self.assertEqual([said(r, "proxy")[0].split()[-1] for r in results], ["1", "0", "1"])

    def test_tcp_uses_every_wire_that_it_may(self):
        wires = ["fab0", "fab1", "fab2", "fab3", "mgmt0"]
        self.assertEqual(self.wired(0x15, "RLX_NET=tcp")[1], wires)
        self.assertEqual(self.wired(0x15, "RLX_NET=tcp", "RLX_SOCKET_IFNAME=mgmt")[1], ["mgmt0"])

    def test_ucx(self):
        self.assertEqual(self.wired(0x20, "RLX_NET=ucx")[1], ["fab3"])
        self.assertEqual(self.wired(0x20, "RLX_NET=ucx", "UCX_NET_DEVICES=fab1")[1], ["fab1"])

    def test_the_default_is_tcp_unless_rdma_works(self):
        for rdma, reason in [("", None), ("hidden", "/dev/infiniband/"), ("1", "UCX cannot")]:
            err = self.wired(0x15, "RLX_SOCKET_IFNAME=mgmt", RDMA=rdma)[0].err
            self.assertIn("other nodes: tcp", err)
            warnings = re.findall(r"(?i)warn.* has RDMA hardware.*", err)
            self.assertEqual([reason in line for line in warnings], [True] if reason else [], err)

    @unittest.skipUnless(os.environ.get("TEST_OFI"), "there is no libfabric")
    def test_libfabric_takes_the_nearest_interface(self):
        self.assertEqual(self.wired(0x20, "RLX_NET=ofi")[1], ["fab3"])

    @unittest.skipUnless(os.environ.get("TEST_OFI"), "there is no libfabric")
    def test_the_default_tries_libfabric_on_its_own_fabrics(self):
        err = self.wired(0x15, "RLX_SOCKET_IFNAME=mgmt", RDMA="cxi")[0].err
        self.assertRegex(err, r"WARN.* has RDMA hardware.* and not its provider cxi")
        for rdma, is_tried in [("efa", True), ("1", False)]:
            err = self.wired(0x15, "RLX_SOCKET_IFNAME=mgmt", "LD_DEBUG=files", RDMA=rdma)[0].err
            self.assertEqual("libfabric.so.1" in err, is_tried)
            self.assertIn("other nodes: tcp", err)

    def test_ucx_is_given_the_nearest_rdma_ports_that_are_up(self):
        result, _ = self.wired(0x15, "RLX_SOCKET_IFNAME=mgmt", RDMA="1")
        self.assertIn("UCX may use mlx5_1:1\n", result.err)

    def test_ucx_is_given_only_the_allowed_adapters(self):
        for allowed, wanted in [
            ("=mlx5_0:1,mlx5_2", "UCX may use mlx5_0:1\n"),
            ("^mlx5_0,mlx5_1", "UCX may use mlx5_3:1\n"),
            ("mlx5:2", "RLX_IB_HCA is mlx5:2, which allows none"),
            ("=mlx5", "RLX_IB_HCA is =mlx5, which allows none"),
        ]:
            result, _ = self.wired(
                0x15, "RLX_SOCKET_IFNAME=mgmt", f"RLX_IB_HCA={allowed}", RDMA="1"
            )
            self.assertIn(wanted, result.err)


if __name__ == "__main__":
    if re.search("none: .*(without|load) hwloc", run([INFO], NO_GPU).out):
        print("skipped: there is no hwloc")
        sys.exit(77)
    unittest.main()
