"""The arithmetic of scripts/compare."""

import sys
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "perf" / "peers"))
from ratios import Comparison, Sample  # noqa: E402


def runs(*pairs):
    return [
        {8: Sample(time, small), 2048: Sample(10 * time, large)} for time, small, large in pairs
    ]


class RatiosTest(unittest.TestCase):
    def setUp(self):
        self.found = Comparison.of(
            {
                "a": runs((1, 2, 9), (3, 100, 9), (3, 1, 9)),
                "b": runs((3, 4, 8), (5, 4, 8), (90, 4, 0.1)),
            }
        )

    def test_each_size_has_its_own_best_rival_and_outliers_do_not_count(self):
        self.assertEqual(self.found.against_best(), {8: 2, 2048: 8})
        self.assertEqual(self.found.row("x"), "| x | 4.00 | 2.00, at 8 B |")

    def test_a_limit_scales_the_ratios(self):
        bare = Comparison.of({"bare": runs((1, 0.5, 0.25))})
        self.assertEqual(self.found.limited_by(bare).against_best(), {8: 4, 2048: 32})

    def test_another_runs_times_are_put_on_one_scale_by_their_ratios(self):
        slower_machine = Comparison.of({"a": runs((100, 4, 8))})
        scaled = slower_machine.on_the_scale_of(self.found)
        self.assertEqual(scaled.microseconds, {8: 1.5, 2048: 30})

    def test_a_rivals_time_is_scaled_by_its_ratio(self):
        self.assertEqual(self.found.rival_microseconds("b"), {8: 12, 2048: 240})


if __name__ == "__main__":
    unittest.main()
