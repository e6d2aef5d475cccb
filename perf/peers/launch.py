"""Runs one benchmark beside a rival, and reads its times."""

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from ratios import Run, Sample

TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Peer:
    name: str
    mpi: str  # the folder that it is installed in
    settings: dict[str, str] = field(default_factory=dict)


OPEN_MPI = Peer("Open MPI", "openmpi", {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm"})
UCC = Peer(
    "UCC",
    "openmpi",
    {
        "OMPI_MCA_pml": "ucx",
        "OMPI_MCA_opal_common_ucx_tls": "any",
        "OMPI_MCA_opal_common_ucx_devices": "any",
        "OMPI_MCA_btl": "self",
        "OMPI_MCA_coll_ucc_enable": "1",
        "OMPI_MCA_coll_ucc_priority": "100",
    },
)
MPICH = Peer("MPICH", "mpich")
PEERS = (OPEN_MPI, UCC, MPICH)

# Open MPI 5 refuses loopback while there is another interface, so each run gets a network namespace
# that has no other.
ISOLATED = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
ISOLATED += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
LOCAL = {"RLX_SOCKET_IFNAME": "lo", "UCX_TLS": "self,sm"}


def launcher(work: Path, peer: Peer, ranks: int) -> list[str]:
    """With a core for each rank, they are bound to those. Otherwise MPI is told to yield."""
    crowded = ranks > len(os.sched_getaffinity(0))
    command = [str(work / peer.mpi / "bin" / "mpiexec"), "-n", str(ranks)]
    command += ["--bind-to", "none" if crowded else "core"]
    if peer.mpi == "mpich":
        return [*command, "-hosts", "localhost", "-iface", "lo"]
    command += ["--allow-run-as-root", "--oversubscribe"]
    return [*command, "--mca", "mpi_yield_when_idle", "1" if crowded else "0"]


def run(work: Path, peer: Peer, program: str, flags: str, ranks: int = 2) -> Run:
    """The out-of-place times. `flags` has --compare."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("OMPI_MCA_")}
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        binary = work / f"{peer.mpi}-build" / "perf" / f"{program}_perf"
        subprocess.run(
            [*ISOLATED, *launcher(work, peer, ranks), binary, *flags.split(), "-J", results],
            env={**inherited, **LOCAL, **peer.settings},
            stdout=subprocess.DEVNULL,
            timeout=TIMEOUT_SECONDS,
            check=True,
        )
        rows = json.loads(results.read_text())["results"]
    return {
        row["size"]: Sample(row["out_of_place"]["time"], row["out_of_place"]["ratio"])
        for row in rows
    }
