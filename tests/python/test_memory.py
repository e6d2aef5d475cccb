"""Symmetric memory and the calls on it: views, put and get, atomics and distributed arrays."""

import contextlib
import gc
import io
import runpy
from pathlib import Path

import numpy as np
import pytest
import rlx
import simulated
import torch
from numpy.testing import assert_array_equal
from ranks import fork, interrupted, on_communicators, on_one_node_and_two


def heaps():
    with open("/proc/self/maps") as maps:
        return sum("rlx-heap" in line for line in maps)


def zeros(comm, shape, dtype):
    array = np.asarray(comm.empty(shape, dtype))
    array[...] = 0
    comm.barrier()
    return array


@on_communicators(2)
def test_numpy_and_pytorch_share_the_memory(comm):
    memory = comm.empty((3, 2000), np.float32)
    assert (memory.shape, memory.dtype) == ((3, 2000), "float32")
    array, tensor = np.asarray(memory), torch.from_dlpack(memory)
    assert array.ctypes.data == tensor.data_ptr() == np.from_dlpack(memory).ctypes.data
    assert array.shape == tensor.shape == (3, 2000)
    tensor.fill_(comm.rank + 1)
    for each in memory, array, tensor:
        comm.all_reduce(each)
    assert_array_equal(array, 12)

    comm.barrier()
    np.asarray(memory.peer(1 - comm.rank))[2, 5] = comm.rank
    comm.barrier()
    assert tensor[2, 5] == 1 - comm.rank


@on_communicators(1)
def test_every_type_and_shape(comm):
    for name in rlx._core.DTYPES:
        assert torch.from_dlpack(comm.empty(3, getattr(torch, name))).dtype == getattr(torch, name)
        if hasattr(np, name):
            for spelling in name, getattr(np, name), np.dtype(name):
                assert np.asarray(comm.empty(3, spelling)).dtype == name
    for shape in (), (0,), (2, 0, 3), [4, 1]:
        memory = comm.empty(shape, float)
        assert np.asarray(memory).shape == torch.from_dlpack(memory).shape == tuple(shape)
    for kind, message, call in [
        (TypeError, "dtype is 'text'", lambda: comm.empty(1, "text")),
        (TypeError, ">f4", lambda: comm.empty(1, np.dtype(">f4"))),
        (ValueError, "shape is -1", lambda: comm.empty((2, -1), int)),
        (ValueError, "too large", lambda: comm.empty((2**40, 2**40), int)),
        (rlx.Error, "RLX_HEAP_SIZE", lambda: comm.empty(2**50, int)),
        (rlx.Error, "GPU", lambda: comm.empty(1, int, on_gpu=True)),
        (BufferError, "only through DLPack", lambda: np.asarray(comm.empty(1, "bfloat16"))),
    ]:
        with pytest.raises(kind, match=message):
            call()


@on_communicators(2)
def test_memory_is_freed_only_without_views(comm):
    memory = comm.empty(100, "int32")
    address = np.asarray(memory).ctypes.data
    for view in np.asarray, torch.from_dlpack, lambda m: m.__dlpack__(), lambda m: m.peer(0):
        held = view(memory)
        with pytest.raises(BufferError, match="1 views"):
            memory.free()
        del held
    with comm.group():
        comm.all_reduce(memory)
        with pytest.raises(BufferError):
            memory.free()
    memory.free()
    for use in np.asarray, torch.from_dlpack, comm.all_reduce:
        with pytest.raises(ValueError, match="freed"):
            use(memory)
    assert np.asarray(comm.empty(100, "int32")).ctypes.data == address
    with pytest.raises(rlx.Error, match="rank 0 asks for 8 bytes"):
        comm.empty(comm.rank + 1, float)


@pytest.mark.parametrize("end", ["close", "abort"])
def test_views_outlive_their_communicator(end):
    def main(_):
        comm = rlx.Communicator(rlx.unique_id(local=True), 0, 1)
        array = np.asarray(comm.empty(1 << 20, int))
        tensor = torch.from_dlpack(comm.distributed_array(1 << 20, int).local)
        array[:] = 7
        getattr(comm, end)()
        comm.close()
        assert array.sum() == 7 << 20 and not tensor.any()
        del array, tensor
        gc.collect()
        assert heaps() == 0

    fork(1, main)


@on_one_node_and_two(2)
def test_put_get_and_signals(comm):
    peer = 1 - comm.rank
    table, signals = zeros(comm, (5, 3000), float), zeros(comm, 2, "uint64")
    mine, got = np.arange(3000.0) + comm.rank, np.zeros(3000)
    theirs = np.arange(3000.0) + peer

    comm.put(table[0], mine, peer)
    comm.flush()
    comm.get(got, table[0], peer)
    assert_array_equal(got, mine)
    comm.put(table[1], mine.copy(), peer, wait=False).wait()
    with comm.group():
        comm.put(table[2], mine.copy(), peer)
        comm.get(got, table[4], peer)
    assert not got.any()
    comm.put_signal(table[3], mine, signals[:1], 2**63, peer)
    comm.wait_signal(signals[:1], 2**63)
    assert_array_equal(table[:4], [theirs] * 4)
    comm.put_signal(None, None, signals[1:], 1, peer)
    comm.wait_signal(signals[1:], 1)
    assert comm.one_sided_bytes() == (4 * mine.nbytes, 2 * mine.nbytes)

    comm.put_all(table[4, comm.rank :][:1], np.array([comm.rank + 1.0]))
    comm.barrier()
    assert_array_equal(table[4, :3], [1, 2, 0])
    for kind, message, call in [
        (rlx.Error, "symmetric|rlxSymAlloc", lambda: comm.put(got, mine, peer)),
        (ValueError, "dest has 3000 elements, but needs 2", lambda: comm.put(got, mine[:2], peer)),
        (TypeError, "signal is float64", lambda: comm.wait_signal(table[0, :1], 1)),
        (rlx.Error, "symmetric|rlxSymAlloc", lambda: comm.wait_signal(np.zeros(1, int), 1)),
        (ValueError, "value is -1", lambda: comm.wait_signal(signals[:1], -1)),
    ]:
        with pytest.raises(kind, match=message):
            call()
    comm.barrier()


@on_one_node_and_two(2)
def test_atomics(comm):
    counter, words = zeros(comm, 1, "int64"), zeros(comm, 2, "int32")
    tickets = np.array([comm.atomic(counter, 1, 0) for _ in range(50)])
    everyone = np.zeros(100, int)
    comm.all_gather(tickets, everyone)
    assert sorted(everyone) == list(range(100))

    word, peer = words[comm.rank :][:1], 1 - comm.rank
    assert comm.atomic(word, -5, peer, "min") == 0
    assert comm.compare_swap(word, 4, 9, peer) == comm.compare_swap(word, -5, 6, peer) == -5
    assert comm.atomic(word, 3, peer, "xor") == 6
    with pytest.raises(ValueError, match="value is 2147483648"):
        comm.atomic(word, 2**31, peer)
    comm.barrier()
    assert words[peer] == 5


@on_communicators(2)
def test_a_long_wait_for_a_signal_ends_with_it_or_with_ctrl_c(comm):
    signal = zeros(comm, 1, "uint64")
    if comm.rank == 0:
        comm.wait_signal(signal, 1)
        with interrupted():
            comm.wait_signal(signal, 2)
        return
    with pytest.raises(TimeoutError):
        comm.recv(np.zeros(1), 0, wait=False).wait(0.05)
    comm.put_signal(None, None, signal, 1, 0)
    with pytest.raises(rlx.Error, match="rank 0 .* aborted"):
        comm.barrier()


@on_one_node_and_two(2)
def test_distributed_arrays(comm):
    for layout, owned in (
        ("block", np.arange(5) + 5 * comm.rank),
        ("cyclic", range(comm.rank, 10, 2)),
    ):
        array, got = comm.distributed_array(10, "int64", layout), np.zeros(10, int)
        assert (array.size, array.dtype, array.locate(owned[3])) == (10, "int64", (comm.rank, 3))
        array.put(5 * comm.rank, np.arange(5) + 5 * comm.rank)
        comm.barrier()
        assert_array_equal(np.asarray(array.local), owned)
        comm.barrier()
        array.update(np.array([9, 0, 9]), np.array([10, -3, 10]))
        assert (array.reduce(), array.reduce("min"), array.reduce("max")) == (79, -6, 49)
        array.get(got, 0)
        assert_array_equal(got, [-6, *range(1, 9), 49])
        array.gather(got[:2], np.array([9, 2]), wait=False).wait()
        array.get(got[2:3], 4, rank=1)
        assert_array_equal(got[:3], [49, 2, 49])
        comm.barrier()
        array.put(comm.rank, np.array([20]), rank=1)
        array.put_all(2 + comm.rank, np.array([30]))
        comm.barrier()
        assert_array_equal(
            np.asarray(array.local)[2 - 2 * comm.rank : 4], [20, 20, 30, 30][2 - 2 * comm.rank :]
        )

        with pytest.raises(rlx.Error, match="10"):
            array.gather(got[:1], np.array([-1]))
        with pytest.raises(TypeError, match="source is float64, but the array is int64"):
            array.put(0, np.ones(1))
        with comm.group():
            array.get(got, 0)
            with pytest.raises(BufferError):
                array.free()
        array.free()
        with pytest.raises(ValueError, match="freed"):
            array.get(got, 0)


@on_communicators(1)
def test_a_reduction_returns_every_narrow_number_as_pytorch_reads_it(comm):
    for name in "int8", "uint8", "float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32":
        array = comm.distributed_array(1, name)
        element = torch.from_dlpack(array.local)
        for byte in range(256):
            element.view(torch.uint8).fill_(byte)
            if not (name == "float8_e5m2" and element.double().isinf()):  # rlx saturates those.
                assert_array_equal(array.reduce("max"), element.double().item())


@simulated.needs_driver
def test_gpu_memory_is_shared_through_dlpack_and_outlives_its_communicator():
    @on_communicators(2, device=True)
    def run(comm):
        simulated.use_device(comm.rank)
        memory, signal = (comm.empty(n, "int64", on_gpu=True) for n in (5000, 1))
        assert memory.__dlpack_device__() == (2, comm.rank) and memory.peer(0) is None
        with pytest.raises(BufferError, match="GPU memory"):
            np.asarray(memory)
        mine = simulated.DeviceArray(np.full(5000, comm.rank + 1), comm.rank)
        comm.put(signal, simulated.DeviceArray(np.zeros(1, int), comm.rank), comm.rank, stream=0)
        comm.barrier(stream=0)
        comm.put_signal(memory, mine, signal, 1, 1 - comm.rank, stream=0)
        comm.wait_signal(signal, 1, stream=0)
        comm.all_reduce(memory, stream=0)
        comm.close()
        with rlx.Communicator(rlx.unique_id(local=True), 0, 1, device=comm.rank) as later:
            later.put(later.empty(5000, "int64", on_gpu=True), mine, 0, stream=0)
        assert_array_equal(simulated.read(memory, np.zeros(5000, int)), 3)

    run()


@on_one_node_and_two(3)
def test_the_example(comm):
    example = runpy.run_path(Path(__file__).parents[2] / "python" / "examples" / "one_sided.py")
    with contextlib.redirect_stdout(io.StringIO()) as out:
        example["count_words"](comm)
    assert out.getvalue().startswith("64000 words, right") == (comm.rank == 0)


@on_communicators(2)
def test_errors_have_the_expected_and_the_actual_value(comm):
    table = comm.distributed_array(10, np.int64)
    with pytest.raises(rlx.Error) as raised:
        table.gather(np.empty(1, np.int64), np.array([12]))
    assert (raised.value.quantity, raised.value.expected, raised.value.actual) == ("index", 10, 12)

    types = ["int32", "float32"]
    with pytest.raises(rlx.Error) as raised:
        comm.all_reduce(np.ones(4, types[comm.rank]))
    error = raised.value
    assert (error.quantity, error.expected) == ("type", types[comm.rank])
    assert error.actual == types[1 - comm.rank]
