"""Runs one benchmark beside a rival, and reads its times."""

import json
import os
import platform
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
    preload: str = ""  # a library in the build folder
    lacks: tuple[str, ...] = ()  # the benchmarks for which it has no call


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
INTEL_MPI = Peer("Intel MPI", "intel", {"I_MPI_FABRICS": "shm", "FI_PROVIDER": "tcp"})
# oneCCL runs in the caller's thread here, since a worker thread would need a core of its own.
ONECCL = Peer(
    "oneCCL",
    "intel",
    INTEL_MPI.settings
    | {"CCL_PLUGIN": "ONECCL_LEGACY_CPU", "CCL_WORKER_OFFLOAD": "0", "CCL_KVS_IFACE": "lo"},
    preload="oneccl.so",
    lacks=("gather", "scatter", "sendrecv"),
)
PEERS = (OPEN_MPI, UCC, MPICH, *((INTEL_MPI, ONECCL) if platform.machine() == "x86_64" else ()))
# This one starts no mpirun: the benchmark forks its ranks, and leaves them unbound.
FORKED = Peer("pipes", "openmpi")

# Open MPI 5 refuses loopback while there is another interface, so each run gets a network namespace
# that has no other.
ISOLATED = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
ISOLATED += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
LOCAL = {"RLX_SOCKET_IFNAME": "lo", "UCX_TLS": "self,sm"}


def launcher(work: Path, peer: Peer, ranks: int) -> list[str]:
    """With a core for each rank, they are bound to those. Otherwise MPI is told to yield."""
    crowded = ranks > len(os.sched_getaffinity(0))
    prefix = work / peer.mpi
    command = [str(prefix / "bin" / "mpiexec"), "-n", str(ranks)]
    if peer.mpi == "intel":  # it binds them by default
        paths = [f"{name}={prefix}/lib" for name in ("LD_LIBRARY_PATH", "FI_PROVIDER_PATH")]
        command += ["-bootstrap", "fork", "-hosts", "localhost", "-iface", "lo"]
        preload = f"LD_PRELOAD={prefix}-build/{peer.preload}" if peer.preload else "LD_PRELOAD="
        return ["env", f"I_MPI_ROOT={prefix}", *paths, *command, "env", preload]
    command += ["--bind-to", "none" if crowded else "core"]
    if peer.mpi == "mpich":
        return [*command, "-hosts", "localhost", "-iface", "lo"]
    command += ["--allow-run-as-root", "--oversubscribe"]
    return [*command, "--mca", "mpi_yield_when_idle", "1" if crowded else "0"]


def output_of(work: Path, peer: Peer, program: str, flags: list[str], ranks: int = 2) -> str:
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("OMPI_MCA_")}
    binary = str(work / f"{peer.mpi}-build" / "perf" / f"{program}_perf")
    if peer is FORKED:
        command = [binary, "--ranks", str(ranks)]
    else:
        command = [*launcher(work, peer, ranks), binary]
    return subprocess.run(
        [*ISOLATED, *command, *flags],
        env={**inherited, **LOCAL, **peer.settings},
        stdout=subprocess.PIPE,
        text=True,
        timeout=TIMEOUT_SECONDS,
        check=True,
    ).stdout


def run(work: Path, peer: Peer, program: str, flags: str, ranks: int = 2) -> Run:
    """The out-of-place times. `flags` has --compare."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        output_of(work, peer, program, [*flags.split(), "--out-of-place", f"-J{results}"], ranks)
        rows = json.loads(results.read_text())["results"]
    return {
        row["size"]: Sample(row["out_of_place"]["time"], row["out_of_place"]["ratio"])
        for row in rows
    }
