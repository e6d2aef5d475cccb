"""rlx-info, and the page that is made from it."""

import os
import re
import unittest
from pathlib import Path

from programs import BUILD, NO_GPU, SIMULATED_GPU, ProgramTest, main, run

SETTINGS_PAGE = Path(__file__).resolve().parents[2] / "docs" / "settings.md"


def info(flags="", env=NO_GPU, **settings):
    return run([BUILD / "bin" / "rlx-info", *flags.split()], {**env, **settings})


class InfoTest(ProgramTest):
    def output(self, result):
        self.assertEqual(result.status, 0, result.err)
        return result.out

    def plan(self, flags, **settings):
        """For each size, the choice and the estimates of the algorithms that apply."""
        lines = self.output(info(f"--plan {flags}", **settings)).splitlines()
        self.assertIn("the cost model's estimates", lines[1])
        names = next(line for line in lines if "choice" in line).split()[3:]
        rows = [line.split() for line in lines if not line.startswith("#")]
        self.assertEqual([int(row[0]) for row in rows], [2**power for power in range(3, 31)])
        self.assertEqual({len(row) for row in rows}, {2 + len(names)})
        return [(row[1], {n: float(t) for n, t in zip(names, row[2:]) if t != "-"}) for row in rows]

    def test_build_devices_and_settings(self):
        out = self.output(info(RLX_TIMEOUT="12", RLX_SECRET="hunter2"))
        self.assertRegex(out, r"^Build\n  \S+: ")
        self.assertRegex(out, r"\nDevices\n  none: \S")
        self.assertRegex(out, r"\nNetworks\n  tcp\n  (ucx: \d|no ucx: \S)")
        self.assertRegex(out, r"\n  (ofi: \d+\.\d+ \w|no ofi: \S)")
        self.assertIn("RLX_TIMEOUT = 12 (default: 600)", out)
        self.assertIn("RLX_DEBUG (default: warn)", out)
        self.assertNotIn("hunter2", out)

    @unittest.skipUnless(os.environ.get("TEST_SIMGPU"), "there is no simulated GPU")
    def test_simulated_gpu(self):
        self.assertRegex(self.output(info(env=SIMULATED_GPU)), r"\n  8: .*simulated")
        self.assertIn("on device memory", self.output(info("--plan gather", env=SIMULATED_GPU)))

    def test_bad_setting(self):
        result = info(RLX_TIMEOUT="soon")
        self.refused(result, "RLX_TIMEOUT")
        self.assertIn("RLX_TIMEOUT = soon (INVALID", result.out)
        self.refused(info("--plan allreduce", RLX_TIMEOUT="soon"), "RLX_TIMEOUT")

    def test_the_choice_has_the_lowest_estimate(self):
        section = self.output(info()).split("Algorithms\n")[1].split("\n\n")[0]
        collectives = re.findall(r"^  (\w+):", section, re.M)
        self.assertEqual(len(collectives), 8)
        for collective in collectives:
            for shape in ["--nodes 1 --ranks-per-node 4 --mem host", "--nodes 4 --mem device"]:
                with self.subTest(collective=collective, shape=shape):
                    for choice, estimates in self.plan(f"{collective} {shape}"):
                        self.assertEqual(estimates[choice], min(estimates.values()))

    def test_the_plan_follows_the_shape_and_the_settings(self):
        base = self.plan("all_reduce")
        for change in ["--nodes 2", "--ranks-per-node 3", "--mem device"]:
            self.assertNotEqual(self.plan(f"allreduce {change}"), base, change)
        self.assertEqual({row[0] for row in self.plan("allreduce", RLX_ALGO="tree")}, {"tree"})

    def test_the_plan_prices_multicast_and_gpudirect(self):
        for setting, shape in [("RLX_MULTICAST", ""), ("RLX_GPUDIRECT", "--nodes 4")]:
            off, on = (
                self.plan(f"allreduce --mem device {shape}", **{setting: value})[-1][1]
                for value in "01"
            )
            self.assertLess(min(on.values()), 0.9 * min(off.values()), setting)

    def test_eight_nodes_go_from_tree_to_ring(self):
        choices = [row[0] for row in self.plan("allreduce --nodes 8 --ranks-per-node 1")]
        self.assertEqual((choices[0], choices[-1]), ("tree", "ring"))

    def test_bad_flags(self):
        for flags, message in {
            "--plan everything": "allreduce",
            "--plan": "--plan needs a value",
            "--plan reduce --nodes 0": "--nodes takes a whole number",
            "--plan reduce --ranks-per-node 2x": "not '2x'",
            "--plan reduce --nodes 2000000000 --ranks-per-node 2000000000": "ranks",
            "--plan reduce --mem disk": "host or device",
            "--plan reduce --settings-markdown": "do not go together",
            "--plan reduce --check": "do not go together",
            "--nodes 2": "need --plan",
            "--bogus": "unknown flag '--bogus'",
            "extra": "unexpected argument 'extra'",
        }.items():
            with self.subTest(flags):
                self.refused(info(flags), message)

    def test_the_settings_page_is_current(self):
        table = self.output(info("--settings-markdown", RLX_TIMEOUT="soon")).splitlines()
        page = [line for line in SETTINGS_PAGE.read_text().splitlines() if line.startswith("|")]
        self.assertEqual(page, table, "run scripts/update-settings-doc")


if __name__ == "__main__":
    main()
