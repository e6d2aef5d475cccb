"""Makes the machine short of cores in the ways that users' machines are."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
PERIOD_MICROSECONDS = 100_000


@dataclass(frozen=True)
class Load:
    cores: int = 0  # that the ranks and the busy processes may use; 0 for all
    busy: int = 0  # processes that never sleep
    quota: float = 0  # in CPUs, as a container's; 0 for none


@contextmanager
def quota_of(cpus: float) -> Iterator[None]:
    """Moves this process into a cgroup of its own for a while. That takes root."""
    is_v1 = (CGROUPS / "cpu" / "cpu.cfs_quota_us").exists()
    entries = [line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = next(path for _, names, path in entries if ("cpu" if is_v1 else "") in names.split(","))
    top = CGROUPS / "cpu" if is_v1 else CGROUPS
    group = top / f"rlx-compare-{os.getpid()}"
    group.mkdir()
    try:
        limit = group / ("cpu.cfs_quota_us" if is_v1 else "cpu.max")
        limit.write_text(str(int(cpus * PERIOD_MICROSECONDS)))
        (group / "cgroup.procs").write_text("0")
        yield
    finally:
        (top / own.lstrip("/") / "cgroup.procs").write_text("0")
        group.rmdir()


@contextmanager
def under(load: Load) -> Iterator[None]:
    """What this process starts meanwhile runs under that load."""
    with ExitStack() as undo:
        cores = os.sched_getaffinity(0)
        undo.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, sorted(cores)[: load.cores or None])
        for _ in range(load.busy):
            process = undo.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
            undo.callback(process.kill)
        if load.quota:
            undo.enter_context(quota_of(load.quota))
        yield
