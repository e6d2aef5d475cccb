"""A path of UCX's or libfabric's that fails is replaced by TCP, and no call notices."""

# Labels: long

import os
import unittest

from nodes import HERE, has_ucx, main
from programs import BUILD, run

RANK = BUILD / "tests" / "cluster" / "cluster_fallback_rank"


class FallbackTest(unittest.TestCase):
    def falls_back(self, fault, nodes, calls, **settings):
        if not has_ucx():
            self.skipTest("there is no UCX")
        result = run([HERE / "fallback.sh", fault, str(nodes), RANK, calls], settings)
        self.assertEqual(result.status, 0, result.out + result.err)
        self.assertEqual(result.out.count("right;"), nodes, result.out)
        return "goes on over tcp" in result.err

    def test_packets_vanish(self):
        self.assertTrue(self.falls_back("cut", 3, "two-sided"))

    def test_a_link_goes_down_among_slices_that_wait_to_be_cleared(self):
        self.assertTrue(self.falls_back("unplug", 3, "two-sided", RLX_NET_BUFFSIZE="65536"))

    def test_one_sided_calls(self):
        self.assertTrue(self.falls_back("cut", 2, "one-sided"))

    @unittest.skipUnless(os.environ.get("TEST_OFI"), "there is no libfabric")
    def test_libfabric(self):
        for calls in ["two-sided", "one-sided"]:
            self.assertTrue(self.falls_back("cut", 2, calls, NET="ofi"))

    def test_a_path_that_never_works(self):
        self.assertTrue(self.falls_back("dead", 2, "two-sided"))

    def test_an_outage_of_all_wires_is_no_reason_to_leave_ucx(self):
        self.assertFalse(self.falls_back("outage", 2, "two-sided"))

    def test_container_bridges_are_not_given_to_ucx(self):
        self.assertFalse(self.falls_back("bridges", 2, "one-sided"))


if __name__ == "__main__":
    main(only_in_namespaces=True)
