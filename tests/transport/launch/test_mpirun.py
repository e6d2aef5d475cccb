"""rlxCommInitEnv under Open MPI's mpirun and MPICH's Hydra, with no address, port or secret."""

import functools
import os
import re
import shutil
import tempfile
import unittest
from pathlib import Path

from jobs import (
    HERE,
    MPI_PROBE,
    PROBE,
    ROOT,
    JobTest,
    has_library,
    needs_namespaces,
    on_two_nodes,
)
from programs import BUILD, OPEN_MPI, Result, run

BESIDE_MPI = [["init", "join", "finalize", "join"], ["join", "init", "join", "finalize"]]

# Both mpirun and its child set the child's process group. mpirun warns if it comes after the exec.
LATE_SETPGID = re.compile(r"^\S+ plm:[rs]sh: Warning: setpgid\S+ failed in parent .*\n", re.M)


@functools.cache
def has_open_mpi() -> bool:
    version = run(["sh", "-c", "mpirun --version"], {}).out
    return bool(re.search("Open MPI|OpenRTE", version))


@unittest.skipUnless(has_open_mpi(), "mpirun is not Open MPI's")
class OpenMpiTest(JobTest):
    def mpirun(self, *command: object, **variables: str) -> Result:
        return run(["mpirun", "-np", "2", *command], {**OPEN_MPI, **variables})

    def across_nodes(self, *command: object) -> Result:
        result = on_two_nodes('cluster_mpirun 2,1 eth0 "$@"', *command)
        return result._replace(err=LATE_SETPGID.sub("", result.err))

    def test_one_node_opens_no_port(self) -> None:
        self.joined(self.mpirun(PROBE, "closed", "closed", "_exit"), 0, 1)

    def test_a_containers_variables_are_refused_or_agree(self) -> None:
        result = self.mpirun(PROBE, RANK="0", WORLD_SIZE="1", LOCAL_RANK="0")
        self.failed(result, 2, "RANK=0 and WORLD_SIZE=1 disagree .*OMPI_COMM_WORLD_SIZE=2")
        copy = 'RANK=$OMPI_COMM_WORLD_RANK WORLD_SIZE=2 exec "$0"'
        self.joined(self.mpirun("sh", "-c", copy, PROBE), 0, 1)

    @needs_namespaces
    @unittest.skipUnless(has_library("libpmix.so.2"), "there is no PMIx library")
    def test_two_nodes(self) -> None:
        self.joined(self.across_nodes(PROBE, "join", "join", "_exit"), 0, 1, 0)
        for actions in BESIDE_MPI if MPI_PROBE.exists() else []:
            with self.subTest(actions):
                self.joined(self.across_nodes(MPI_PROBE, *actions), 0, 1, 0)

    @needs_namespaces
    @unittest.skipUnless(has_library("libpmix.so.2"), "there is no PMIx library")
    def test_two_nodes_with_ports_that_differ_or_are_missing(self) -> None:
        only_here = '[ "$OMPI_COMM_WORLD_RANK" = 2 ] || export MASTER_PORT=29500; exec "$0"'
        self.joined(self.across_nodes("sh", "-c", only_here, PROBE), 0, 1, 0)
        differ = 'MASTER_PORT=2950$OMPI_COMM_WORLD_RANK RLX_TIMEOUT=3 exec "$0"'
        self.failed(self.across_nodes("sh", "-c", differ, PROBE), 2, "and 29500 on rank 0")

    @needs_namespaces
    def test_two_nodes_without_the_library(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "libpmix.so.2").touch()
            result = self.across_nodes("env", f"LD_LIBRARY_PATH={folder}", PROBE)
        self.failed(result, 3, "libpmix.so.2.*RLX_COMM_ID.*RLX_SECRET")


@unittest.skipUnless(shutil.which("mpiexec.hydra"), "there is no Hydra")
@needs_namespaces  # Hydra listens on all addresses
class HydraTest(JobTest):
    def hydra(self, hosts: str, *command: object) -> Result:
        launcher = "mpiexec.hydra -launcher rsh -launcher-exec /run/rsh -localhost 10.77.1.254"
        return on_two_nodes(f'{launcher} -hosts {hosts} -np 3 "$@"', *command)

    def test_one_node_opens_no_port(self) -> None:
        self.joined(self.hydra("node1:3", PROBE, "closed", "closed", "_exit"), 0, 1, 2)

    @unittest.skipUnless(has_library("libpmi2.so.0"), "there is no PMI-2 library")
    def test_two_nodes(self) -> None:
        self.joined(self.hydra("node1:2,node2:1", PROBE, "join", "join", "_exit"), 0, 1, 0)

    @unittest.skipUnless(has_library("libpmi2.so.0"), "there is no PMI-2 library")
    @unittest.skipUnless(shutil.which("mpicc.mpich"), "there is no MPICH")
    @unittest.skipIf(os.environ.get("TEST_SANITIZE"), "the probe would need the sanitizer too")
    def test_two_nodes_beside_mpich(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe")
            flags = ["-DWITH_MPI", f"-I{ROOT}/include", f"-L{BUILD}/lib", f"-Wl,-rpath,{BUILD}/lib"]
            built = run(["mpicc.mpich", HERE / "probe.c", *flags, "-lrlx", "-o", probe], {})
            self.assertEqual(built.status, 0, built.err)
            # Over TCP, MPICH 4.0 can hang in MPI_Finalize. So its two hosts share memory.
            hydra = "on node1 UCX_TLS=sm,self mpiexec.hydra -launcher fork -localhost 10.77.1.1"
            hydra += ' -hosts a:2,b:1 -np 3 "$@"'
            for actions in [*BESIDE_MPI, ["join"]]:
                with self.subTest(actions):
                    self.joined(on_two_nodes(hydra, probe, *actions), 0, 1, 0)


if __name__ == "__main__":
    unittest.main(verbosity=2)
