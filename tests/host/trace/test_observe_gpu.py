"""The trace, NVTX ranges, counters and rlx-info --check, on simulated GPUs."""

import os
import unittest

from programs import BUILD, NO_GPU, SIMULATED_GPU, main, run_job
from traces import ObserveTest

GPU = {**SIMULATED_GPU, "RLX_MAX_CTAS": "2"}


def on_gpus(count, **settings):
    return [{**GPU, "LOCAL_RANK": str(rank), **settings} for rank in range(count)]


class StreamsTest(ObserveTest):
    def test_spans_say_that_they_are_only_the_queueing(self):
        self.observe("streams", 2 * [self.traced(env=GPU)])
        expected = [
            ("rlxBroadcast (queueing)", "stream", "0x0"),
            ("rlxSend (queueing)", "stream", "0x0"),
            ("rlxRecv (queueing)", "stream", "0x0"),
            ("group (queueing)", "stream", None),
            ("rlxBarrier", "host", None),
            ("rlxBarrier", "host", None),
        ]
        self.assertEqual([(s.name, s.side, s.args.get("stream")) for s in self.spans()], expected)

    @unittest.skipUnless(os.environ.get("TEST_NVTX"), "this build has no NVTX")
    def test_each_launch_is_inside_a_pushed_range(self):
        env = {**GPU, "NVTX_INJECTION64_PATH": os.environ["TEST_NVTX"]}
        pushed = [
            r[1:] for r in self.ranges(self.observe("streams", [env, GPU])[0]) if r[0] == "push"
        ]
        self.assertEqual(pushed[:2], [("rlxBroadcast (queueing)", 4000), ("group (queueing)", 80)])

    def test_counters(self):
        for link, second, both in [
            ("IPC", {}, {}),
            ("pinned host memory", {}, {"RLX_P2P_DISABLE": "1"}),
            ("tcp", {"RLX_HOSTID": "b"}, {"RLX_NET": "tcp"}),
        ]:
            with self.subTest(link):
                results = self.observe("streams", [{**GPU, **both}, {**GPU, **both, **second}])
                self.assertEqual(self.table(results[0].err)[1], (0, 1, "device", 4040, 40, link))
                self.assertEqual(self.table(results[1].err)[1], (1, 0, "device", 40, 4040, link))


class CheckTest(ObserveTest):
    def report(self, ranks):
        results = run_job([BUILD / "bin" / "rlx-info", "--check"], ranks)
        self.assertEqual({result.status for result in results}, {0}, results)
        return results[0].out

    def test_each_kind_of_link(self):
        ranks = on_gpus(4, SIMGPU_PEER="pairs", RLX_NET="tcp")
        ranks[3]["RLX_HOSTID"] = "b"
        out = self.report(ranks)
        links = (
            r"device +rank 1 +IPC\n +device +rank 2 +pinned host memory\n +device +rank 3 +tcp\n"
        )
        self.assertRegex(out, links + r" +path +rank 3 .*\nrank 1 on \S+, GPU 1\n")
        self.assertIn("Slow: rank 0 and rank 2 pass GPU data through pinned host memory", out)
        self.assertIn("no peer access", out)
        self.assertIn("OK: 4 ranks, host and device memory", out)

    def test_multicast_and_gpudirect(self):
        out = self.report(on_gpus(2))
        self.assertIn("Multicast: off, as RLX_MULTICAST is 0\nGPUDirect RDMA: off, as RLX_GP", out)
        self.assertIn("Multicast: on", self.report(on_gpus(2, RLX_MULTICAST="1")))

        broken = on_gpus(3, RLX_MULTICAST="1", SIMGPU_MULTICAST="broken")
        apart = on_gpus(3, RLX_GPUDIRECT="1", RLX_NET="tcp")
        apart[2]["RLX_HOSTID"] = "b"
        for ranks, line in [(broken, "Multicast: off, as .*wrong"), (apart, "RDMA: off, as .*tcp")]:
            results = run_job([BUILD / "bin" / "rlx-info", "--check"], ranks)
            self.assertEqual({result.status for result in results}, {0}, results)
            self.assertRegex(results[0].out, line)
            warnings = [result.err.count("all ranks go on without it") for result in results]
            self.assertEqual(warnings, [1, 0, 0], results)

    def test_advice(self):
        self.assertNotIn("To fix", self.report(on_gpus(2)))
        self.assertIn("unset RLX_P2P_DISABLE", self.report(on_gpus(2, RLX_P2P_DISABLE="On")))
        out = self.report([GPU, NO_GPU])
        self.assertIn("Unchecked: device links, as rank 0 has a GPU and rank 1 has none", out)
        self.assertIn("OK: 2 ranks, host memory", out)


if __name__ == "__main__":
    main(needs="TEST_SIMGPU", absent="there is no simulated GPU")
