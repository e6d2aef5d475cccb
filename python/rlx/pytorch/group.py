"""The ProcessGroup. It is written in Python, so it needs no build for each version of PyTorch."""

from __future__ import annotations

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _exit
from .._errors import Result
from .._handle import Handle, check_int
from .._library import ANY
from . import collectives
from .cuda import Lanes
from .host import Completer, HostWork
from .joining import BackendError, join
from .messages import PostOffice, Receive
from .staging import HOST, Transfer

Tensors = Sequence[Tensor]

_SUM = dist.ReduceOp(dist.ReduceOp.SUM)


class _NoOptions:
    reduceOp = _SUM
    rootRank = 0


_DEFAULT: Any = _NoOptions()


def _only(items: Any) -> Any:
    """Lists with an item for each of a rank's devices are a relic."""
    if isinstance(items, Tensor):
        return items
    if len(items) != 1:
        raise ValueError(f"rlx takes one tensor, or one list, from each rank, not {len(items)}")
    return items[0]


def _pairs(outputs: Sequence[Any], inputs: Tensors) -> zip[tuple[Any, Tensor]]:
    if len(outputs) != len(inputs):
        raise ValueError(f"there are {len(outputs)} outputs for {len(inputs)} inputs")
    return zip(outputs, inputs)


def _first(tensors: Tensors) -> Tensor:
    if not tensors:
        raise ValueError("the list of tensors is empty")
    return tensors[0]


class _Lifetime:
    """All that a group has to end. A thread that outlived the interpreter could crash it."""

    def __init__(self, host: Handle, post: PostOffice, completer: Completer, lanes: Lanes) -> None:
        self._host, self._post, self._completer, self._lanes = host, post, completer, lanes
        _exit.remember(self)

    def abort(self) -> None:
        self._host.abort()
        for lane in list(self._lanes.made.values()):
            lane.handle.abort()

    def close(self) -> None:
        self._completer.finish_collectives()  # first, since callbacks may start more work
        self._post.close()
        self._completer.finish_messages()
        for lane in self._lanes.made.values():
            _exit.close_or_warn(lane)
        _exit.close_or_warn(self._host)
        _exit.forget(self)  # last: after Ctrl-C, work may still be running


class Group(dist.ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._store, self._rank, self._size = store, rank, size
        self._name = self._description = ""
        # PyTorch always passes a timeout, so its default stands for none.
        is_unset = timeout == dist.default_pg_timeout and "RLX_TIMEOUT" in os.environ
        self._timeout = None if is_unset else timeout.total_seconds()
        self._is_over = False
        self._host = self._join("cpu", rank, size, None)
        self._post = PostOffice(self._host)
        self._completer = Completer()
        self._lanes = Lanes(self._join, rank, size)
        self._lifetime = _Lifetime(self._host, self._post, self._completer, self._lanes)

    def _join(self, name: str, rank: int, size: int, device: int | None) -> Handle:
        if self._is_over:
            raise BackendError("the group has been shut down or aborted", Result.INVALID_USAGE)
        return join(self._store, name, rank, size, device, self._timeout)

    def _run(self, transfer: Transfer, outputs: Any, opts: Any) -> dist.Work:
        blocking = not getattr(opts, "asyncOp", True)
        if transfer.device != HOST:
            return self._lanes.run(transfer, outputs, blocking)
        epilogue = transfer.copy_back if transfer.copies else None
        request = self._host.start(transfer.calls, transfer, epilogue, blocking)
        return HostWork(request, outputs, self._completer)

    def _root(self, opts: Any) -> int:
        return check_int("the root", opts.rootRank, 0, self._size - 1)

    def allreduce(self, tensors: Any, opts: Any = _DEFAULT) -> dist.Work:
        tensor = _only(tensors)
        transfer = Transfer(tensor, self._lanes.catch_up)
        collectives.all_reduce(transfer, tensor, opts.reduceOp)
        return self._run(transfer, [tensor], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = _DEFAULT) -> dist.Work:
        transfer = Transfer(_first(tensors), self._lanes.catch_up)
        for tensor in tensors:
            collectives.all_reduce(transfer, tensor, opts.reduceOp)
        return self._run(transfer, list(tensors), opts)

    def reduce(self, tensors: Any, opts: Any = _DEFAULT) -> dist.Work:
        tensor = _only(tensors)
        transfer = Transfer(tensor, self._lanes.catch_up)
        collectives.reduce(transfer, tensor, opts.reduceOp, self._root(opts), self._rank)
        return self._run(transfer, [tensor], opts)

    def broadcast(self, tensors: Any, opts: Any = _DEFAULT) -> dist.Work:
        tensor = _only(tensors)
        transfer = Transfer(tensor, self._lanes.catch_up)
        collectives.broadcast(transfer, tensor, self._root(opts), self._rank)
        return self._run(transfer, [tensor], opts)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = _DEFAULT) -> dist.Work:
        transfer = Transfer(_only(inputs), self._lanes.catch_up)
        collectives.all_gather(transfer, _only(outputs), _only(inputs), self._rank, self._size)
        return self._run(transfer, list(_only(outputs)), opts)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = _DEFAULT
    ) -> dist.Work:
        """`outputs` has a list for each rank, like its `inputs`."""
        transfer = Transfer(_first(inputs), self._lanes.catch_up)
        if any(len(row) != len(inputs) for row in outputs):
            raise ValueError(f"each list of outputs needs {len(inputs)} tensors")
        for column, input in _pairs(list(zip(*outputs)), inputs):
            collectives.all_gather(transfer, column, input, self._rank, self._size)
        return self._run(transfer, [tensor for row in outputs for tensor in row], opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = _DEFAULT) -> dist.Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULT
    ) -> dist.Work:
        transfer = Transfer(_first(inputs), self._lanes.catch_up)
        for output, input in _pairs(outputs, inputs):
            collectives.all_gather_single(transfer, output, input, self._size)
        return self._run(transfer, list(outputs), opts)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = _DEFAULT) -> dist.Work:
        output = _only(outputs)
        transfer = Transfer(output, self._lanes.catch_up)
        collectives.reduce_scatter(
            transfer, output, _only(inputs), opts.reduceOp, self._rank, self._size
        )
        return self._run(transfer, [output], opts)

    def reduce_scatter_single(
        self, output: Tensor, input: Tensor, opts: Any = _DEFAULT
    ) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULT
    ) -> dist.Work:
        transfer = Transfer(_first(inputs), self._lanes.catch_up)
        for output, input in _pairs(outputs, inputs):
            collectives.reduce_scatter_single(transfer, output, input, opts.reduceOp, self._size)
        return self._run(transfer, list(outputs), opts)

    def gather(self, outputs: Any, inputs: Any, opts: Any = _DEFAULT) -> dist.Work:
        input, root = _only(inputs), self._root(opts)
        gathered = _only(outputs) if root == self._rank else None
        transfer = Transfer(input, self._lanes.catch_up)
        collectives.gather(transfer, gathered, input, root, self._size)
        return self._run(transfer, list(gathered or []), opts)

    def scatter(self, outputs: Any, inputs: Any, opts: Any = _DEFAULT) -> dist.Work:
        output, root = _only(outputs), self._root(opts)
        transfer = Transfer(output, self._lanes.catch_up)
        collectives.scatter(
            transfer, output, _only(inputs) if root == self._rank else None, root, self._size
        )
        return self._run(transfer, [output], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULT) -> dist.Work:
        transfer = Transfer(_first(inputs), self._lanes.catch_up)
        collectives.all_to_all(transfer, outputs, inputs, self._size)
        return self._run(transfer, list(outputs), opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = _DEFAULT,
    ) -> dist.Work:
        transfer = Transfer(input, self._lanes.catch_up)
        collectives.all_to_all_single(
            transfer, output, input, output_splits, input_splits, self._size
        )
        return self._run(transfer, [output], opts)

    # Their names in older versions.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = _DEFAULT) -> dist.Work:
        self._lanes.synchronize()
        transfer = Transfer(None, self._lanes.catch_up)
        collectives.barrier(transfer)
        work = self._run(transfer, [], opts)
        timeout = getattr(opts, "timeout", timedelta())
        if timeout > timedelta() and not getattr(opts, "asyncOp", True):
            work.wait(timeout)
        return work

    def _check_peer(self, peer: int, tag: int, tensor: Tensor) -> None:
        check_int("the peer", peer, 0, self._size - 1)
        check_int("the tag", tag, 0)
        if peer == self._rank and not tensor.is_cuda:
            raise ValueError(f"rank {peer} cannot exchange a CPU tensor with itself")

    def send(self, tensors: Any, dstRank: int, tag: int = 0) -> dist.Work:
        tensor = _only(tensors)
        self._check_peer(dstRank, tag, tensor)
        if tensor.is_cuda:
            return self._lanes.exchange(collectives.send, tensor, dstRank)
        transfer = Transfer(tensor, self._lanes.catch_up)
        request = self._post.send(transfer.read(tensor), tensor.nbytes, dstRank, tag, transfer)
        return HostWork(request, [tensor], self._completer, is_message=True)

    def recv(self, tensors: Any, srcRank: int, tag: int = 0) -> dist.Work:
        tensor = _only(tensors)
        self._check_peer(srcRank, tag, tensor)
        if tensor.is_cuda:
            return self._lanes.exchange(collectives.recv, tensor, srcRank)
        return self._receive(tensor, srcRank, tag)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> dist.Work:
        tensor = _only(tensors)
        if tensor.is_cuda:
            raise ValueError("a receive into a CUDA tensor needs a source rank")
        return self._receive(tensor, ANY, check_int("the tag", tag, 0))

    def _receive(self, tensor: Tensor, source: int, tag: int) -> dist.Work:
        transfer = Transfer(tensor, self._lanes.catch_up)
        address = transfer.update(tensor)  # a shorter message leaves the rest as it is
        epilogue = transfer.copy_back if transfer.copies else None
        receive = Receive(address, tensor.nbytes, source, tag, transfer, epilogue)
        self._post.post(receive)
        return HostWork(receive, [tensor], self._completer, is_message=True)

    def set_timeout(self, timeout: timedelta) -> None:
        for handle in (self._host, *(lane.handle for lane in self._lanes.made.values())):
            handle.set_timeout(timeout.total_seconds())
        self._timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        self._is_over = True
        self._lifetime.close()

    def abort(self) -> None:
        self._is_over = True
        self._lifetime.abort()

    # PyTorch keeps what follows in C++ backends, and this group has none.

    def getBackendName(self) -> str:
        return "rlx"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")] + [torch.device("cuda")] * torch.backends.cuda.is_built()

    def _get_backend(self, device: torch.device) -> Any:
        return _Backend(self._lanes)


class _Backend:
    """Answers what PyTorch's Python code asks of a group's backend."""

    # It is what makes init_process_group pass on its device_id. Nothing is ever split, since that
    # takes a group that reports a bound device.
    supports_splitting = True
    supports_coalescing = supports_time_estimate = False

    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes

    def name(self) -> str:
        return "rlx"

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def eager_connect_single_device(self, device: torch.device) -> None:
        self._lanes.connect(device.index)
