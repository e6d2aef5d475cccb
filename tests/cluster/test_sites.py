"""Sites that are odd or set up wrongly: the job works, or every rank says why not."""

import os
import tempfile
import unittest
from pathlib import Path

from nodes import HERE, Layout, bytes_sent, has_ucx, launch, main
from programs import BUILD, run

PROBE = BUILD / "tests" / "cluster" / "cluster_probe"
PAIR = Layout((1, 1))


def probe(layout, *options, first=":", root="10.77.1.1", **settings):
    """`first` is shell code that each rank runs beforehand, with its rank in $r."""
    command = ["sh", "-c", f'r=$OMPI_COMM_WORLD_RANK; {first}; exec "$0"', PROBE]
    settings = {"RLX_COMM_ID": f"{root}:7000", "RLX_SECRET": "s", "RLX_DEBUG": "info", **settings}
    return launch(layout, command, *options, **settings)


class SitesTest(unittest.TestCase):
    def right(self, result, ranks):
        self.assertEqual((result.status, result.out), (0, "right\n" * ranks), result.err)

    def failed(self, result, ranks, *phrases):
        lines = result.out.splitlines()
        self.assertEqual((result.status, len(lines)), (0, ranks), result.out + result.err)
        for line in lines:
            for phrase in ["failed: ", *phrases]:
                self.assertIn(phrase, line)

    def test_ipv6_only(self):
        present = {"tcp": True, "ucx": has_ucx(), "ofi": os.environ.get("TEST_OFI")}
        for net in filter(present.get, present):
            with self.subTest(net):
                result = probe(PAIR, "--ipv6", root="[fd77:1::1]", RLX_NET=net)
                self.right(result, 2)
                self.assertGreater(min(bytes_sent(result, "eth0")), 1 << 20)

    def test_the_first_interface_is_unroutable(self):
        settings = ["RLX_COMM_ID=10.77.2.1:7000", "RLX_DEBUG=trace", "RLX_NET=tcp"]
        result = run([HERE / "dead_wire.sh", "env", *settings, PROBE], {})
        self.right(result, 2)
        self.assertRegex(result.err, r"calling rank \d at 10\.77\.1\.")

    def test_a_missing_interface(self):
        result = probe(Layout((2, 1)), RLX_SOCKET_IFNAME="absent", RLX_TIMEOUT="20")
        self.failed(result, 3, "RLX_SOCKET_IFNAME", '"absent"', "eth0")

    def test_an_unreachable_root(self):
        wrong = "[ $r = 0 ] || export RLX_COMM_ID=10.77.1.99:7000"
        result = probe(PAIR, first=wrong, RLX_TIMEOUT="0.5")
        self.failed(result, 2)
        self.assertRegex(result.out, r"10\.77\.1\.99:7000.*RLX_")
        self.assertIn("rank 1", result.out)

    def test_a_node_without_ucx(self):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "libucp.so.0").touch()
            hide = f"[ $r != 2 ] || export LD_LIBRARY_PATH={folder}"
            result = probe(Layout((2, 1)), first=hide, RLX_NET="ucx")
            self.failed(result, 3, "cannot use UCX", "install", "RLX_NET=tcp")
            result = probe(Layout((2, 1)), first=hide)
        self.right(result, 3)
        self.assertIn("links to other nodes: tcp", result.err)

    def test_two_nodes_with_one_host_name(self):
        result = probe(PAIR, first="hostname twin")
        self.right(result, 2)
        self.assertNotIn("node1:", result.err)
        self.assertGreater(min(bytes_sent(result, "eth0")), 1 << 20)

    def test_two_host_names_on_one_node(self):
        rename = """exec unshare --uts sh -c 'hostname box$1; exec "$0"' "$0" $r"""
        result = probe(Layout((2,)), first=rename)
        self.right(result, 2)
        self.assertRegex(result.err, "box1:.* rank 1 of 2 is ready")
        self.assertNotIn("links to other nodes", result.err)


if __name__ == "__main__":
    main(only_in_namespaces=True)
