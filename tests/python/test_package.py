"""The installed package, in whole programs: launchers, exits, and what the wheel carries."""

import atexit
import importlib.metadata
import importlib.util
import os
import shutil
import socket
import sys
from pathlib import Path

import pytest
import rlx
from ranks import run

HERE = Path(__file__).parent
ROOT = HERE.parents[1]

ALL_REDUCE = """
x = numpy.full(1000, comm.rank + 1.0)
comm.all_reduce(x)
assert (x == 3).all()
os.write(1, b"ok")
"""

# With --strict, a line that ignores an error fails unless it has that error.
TYPED = """
import numpy as np, rlx
with rlx.Communicator.from_env(timeout=5) as comm:
    x = np.asarray(comm.empty((2, 3), np.float32))
    comm.all_gatherv(x[0], x, np.array([3, 3]), displacements=[0, 3], wait=False).wait()
    comm.broadcast(bytearray(3))
    comm.all_reduce(x, op="mean")  # type: ignore[arg-type]
    comm.send([1.0], 1)  # type: ignore[arg-type]
    comm.split(0, timeot=1)  # type: ignore[call-arg]
"""

# Open MPI packs a strided message only while its sender is inside MPI.
BESIDE_MPI = """
import mpi4py, numpy, os, rlx
mpi4py.rc.thread_level = "funneled"
from mpi4py import MPI
world = MPI.COMM_WORLD
comm = rlx.Communicator.from_mpi(world, timeout=60)
data, request = numpy.full(200000, float(comm.rank)), MPI.REQUEST_NULL
strided = MPI.DOUBLE.Create_vector(100000, 1, 2).Commit()
box = comm.mailbox()
def exchange():
    box.send(b"", 1 - comm.rank)
    box.recv()
for wait in (comm.barrier, lambda: comm.split(0), exchange):
    if comm.rank == 0:
        request = world.Isend([data, 1, strided], 1)
    else:
        world.Recv([data, 1, strided], 0)
    wait()
    request.Wait()
assert not data[::2].any()
"""

# Rank 0 looks for new listening sockets once it has made the ID.
LISTENERS = """
import os, sys, numpy, rlx
from mpi4py import MPI
nodes = int(sys.argv[1])
os.environ.update(RLX_HOSTID=str(MPI.COMM_WORLD.rank % nodes), RLX_NET="tcp")
def listeners():
    rows = [line.split() for line in open("/proc/net/tcp")]
    own = {os.path.realpath(entry).split("/")[-1] for entry in os.scandir("/proc/self/fd")}
    return {row[9] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}
class Watched(MPI.Intracomm):
    def bcast(self, made, root):
        assert self.rank or bool(listeners() - before) == (nodes > 1)
        return super().bcast(made, root)
before = listeners()
comm = rlx.Communicator.from_mpi(Watched(MPI.COMM_WORLD))
"""

# Both ranks go through the interpreter's exit, after one import of PyTorch.
EXIT = """
import os, sys, time, torch, torch.distributed as dist
def rank(number, store, crash):
    dist.init_process_group("rlx", f"file://{store}", rank=number, world_size=2)
    global x
    x = torch.ones(1 << 20)
    if crash and number == 0:
        raise KeyError("a bug")
    if crash:
        try:
            dist.recv(x, 0)
        except dist.DistBackendError as error:
            print(error)
        return
    dist.irecv(torch.ones(1), tag=7)
    time.sleep(0.3 * number)
    dist.all_reduce(x, async_op=True).get_future().then(
        lambda future: os.write(1, b"sum %d;" % future.value()[0].mean())
    )
for crash in False, True:
    children = []
    for number in range(2):
        children.append(os.fork())
        if not children[-1]:
            sys.exit(rank(number, f"{sys.argv[1]}/{crash}", crash))
    print([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children], flush=True)
"""


# Rank 0 exits while a callback is running on a thread that closing the group does not join.
CALLBACK_AT_EXIT = """
import os, sys, threading, time, torch, torch.distributed as dist
how, store = sys.argv[1:]
child = os.fork()
dist.init_process_group("rlx", f"file://{store}", rank=int(not child), world_size=2)
x, began = torch.ones(1), threading.Event()
def slow(_):
    began.set()
    for _ in range(50):
        time.sleep(0.01)
    os.write(1, b"ended")
def receive(_):
    dist.irecv(x, 1).get_future().then(slow)
    began.wait()
def destroy(future):
    dist.destroy_process_group()
    slow(future)
if child:
    dist.all_reduce(x, async_op=True).get_future().then(globals()[how])
    began.wait()
else:
    time.sleep(0.3)
    dist.all_reduce(x)
    if how == "receive":
        time.sleep(0.3)
        dist.send(x, 0)
"""


def free_port():
    """It stays bound, and not listening, so that the job can have it and nobody else gets it."""
    reserved = socket.socket()
    atexit.register(reserved.close)
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    return reserved.getsockname()[1]


def torchrun(*arguments):
    return run(
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--master-addr=127.0.0.1", f"--master-port={free_port()}", *arguments),
    )


def test_the_wheel_serves_any_python():
    assert not Path(rlx.__file__).is_relative_to(ROOT / "python")
    wheel = importlib.metadata.distribution("rlx")
    assert "Tag: cp310-abi3-manylinux_" in wheel.read_text("WHEEL")
    assert {"rlx/py.typed", "rlx/_core.pyi", "rlx/_core.abi3.so"} <= set(map(str, wheel.files))
    assert not [file for file in wheel.files if "rlx.libs" in file.parts]
    assert run(sys.executable, "-m", "rlx", "--version").stdout.strip() == wheel.version


@pytest.mark.skipif(not importlib.util.find_spec("mypy"), reason="there is no mypy")
def test_the_types_match_the_module_and_catch_mistakes(tmp_path):
    # Python gives the buffer protocol's methods names only from 3.12.
    (tmp_path / "absent").write_text(r"rlx\._core\.SymmetricArray\.__(release_)?buffer__")
    stubtest = "mypy.stubtest", "rlx._core", "--allowlist=absent", "--ignore-unused-allowlist"
    run(sys.executable, "-m", *stubtest, cwd=tmp_path)
    run(sys.executable, "-m", "mypy", "--strict", "-c", TYPED, cwd=tmp_path)


def test_the_drop_in_loads_the_library_beside_it():
    folder = run(sys.executable, "-m", "rlx", "--nccl-dir").stdout.strip()
    assert run(sys.executable, "-m", "rlx", "--nccl").stdout.strip() == f"{folder}/libnccl.so.2"
    program = """
import ctypes, os, rlx
version = ctypes.c_int()
ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(version))
rlx.version()
print(version.value, *{line.split()[-1] for line in open("/proc/self/maps") if "librlx" in line})
"""
    printed = run(sys.executable, "-c", program, env={**os.environ, "LD_LIBRARY_PATH": folder})
    assert printed.stdout.split() == ["23207", str(Path(folder).resolve().parent / "librlx.so.0")]


@pytest.mark.skipif(not shutil.which("mpirun"), reason="there is no mpirun")
@pytest.mark.parametrize("source", ["mpi4py", "environment"])
def test_under_mpirun(source):
    if source == "environment":
        start = "comm = rlx.Communicator.from_env()"
    elif importlib.util.find_spec("mpi4py"):
        start = "from mpi4py import MPI; comm = rlx.Communicator.from_mpi(MPI.COMM_WORLD)"
    else:
        pytest.skip("there is no mpi4py")
    program = f"import os, numpy, rlx; {start}{ALL_REDUCE}"
    assert run("mpirun", "-np", 2, sys.executable, "-c", program).stdout == "okok"


@pytest.mark.skipif(not shutil.which("mpirun"), reason="there is no mpirun")
@pytest.mark.skipif(not importlib.util.find_spec("mpi4py"), reason="there is no mpi4py")
def test_a_wait_keeps_mpi_moving():
    assert run("mpirun", "-np", 2, sys.executable, "-c", BESIDE_MPI + ALL_REDUCE).stdout == "okok"


@pytest.mark.skipif(not shutil.which("mpirun"), reason="there is no mpirun")
@pytest.mark.skipif(not importlib.util.find_spec("mpi4py"), reason="there is no mpi4py")
@pytest.mark.parametrize("nodes", [1, 2])
def test_mpi_ranks_listen_on_the_network_only_with_several_nodes(nodes):
    done = run("mpirun", "-np", 2, sys.executable, "-c", LISTENERS + ALL_REDUCE, nodes)
    assert done.stdout == "okok"


def test_importing_torch_loads_nothing_and_exits_are_clean(tmp_path):
    check = 'import torch; assert "librlx" not in open("/proc/self/maps").read()'
    done = run(sys.executable, "-c", check + EXIT, tmp_path)
    finished, aborted, codes = done.stdout.splitlines()
    assert finished == "sum 2;sum 2;[0, 0]"
    assert "rank 0" in aborted and "aborted" in aborted
    assert codes == "[1, 0]"
    assert done.stderr.count("Traceback") == 1, done.stderr


@pytest.mark.parametrize("how", ["receive", "destroy"])
def test_an_exit_waits_for_a_running_callback(how, tmp_path):
    done = run(sys.executable, "-c", CALLBACK_AT_EXIT, how, tmp_path / "store")
    assert done.stdout == "ended", done.stderr


def test_the_hardware_checks_pass_on_the_cpu():
    assert "all passed" in torchrun(HERE / "device_checks.py", "--device=cpu").stdout
