"""torch.distributed's collectives as rlx's calls. Each adds to a Transfer, and starts nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._library import library, sizes
from .staging import Transfer, check_like, reduction, unit

_rlx = library()


def _counts(name: str, tensors: Sequence[Tensor], like: Tensor, size: int) -> list[int]:
    """For a list with a tensor for each rank, in rlx's elements."""
    if len(tensors) != size:
        raise ValueError(f"{name} has {len(tensors)} tensors, but the group has {size} ranks")
    for tensor in tensors:
        check_like(f"a tensor of {name}", tensor, like.dtype)
    scale = unit(like)[1]
    return [scale * tensor.numel() for tensor in tensors]


def _check_even(name: str, tensors: Sequence[Tensor], like: Tensor, size: int) -> None:
    _counts(name, tensors, like, size)
    for tensor in tensors:
        check_like(f"a tensor of {name}", tensor, like.dtype, like.numel())


def _split_counts(name: str, tensor: Tensor, splits: Sequence[int], size: int) -> list[int]:
    """For a tensor whose rows are shared out, evenly if there are no `splits`."""
    rows = tensor.shape[0] if tensor.dim() else 1
    if not splits:
        if rows % size:
            raise ValueError(f"{name} has {rows} rows, which {size} ranks cannot share evenly")
        splits = [rows // size] * size
    if len(splits) != size or min(splits) < 0 or sum(splits) != rows:
        raise ValueError(f"{list(splits)} does not split {name}'s {rows} rows among {size} ranks")
    row = math.prod(tensor.shape[1:]) * unit(tensor)[1]
    return [row * split for split in splits]


def all_reduce(transfer: Transfer, tensor: Tensor, op: Any) -> None:
    kind, scale, operator, factor = reduction(tensor, op)
    at = transfer.update(tensor, factor)
    transfer.calls.append((_rlx.rlxAllReduce, (at, at, scale * tensor.numel(), kind, operator)))


def reduce(transfer: Transfer, tensor: Tensor, op: Any, root: int, rank: int) -> None:
    kind, scale, operator, factor = reduction(tensor, op)
    at = transfer.update(tensor, factor) if rank == root else transfer.read(tensor, factor)
    transfer.calls.append((_rlx.rlxReduce, (at, at, scale * tensor.numel(), kind, operator, root)))


def broadcast(transfer: Transfer, tensor: Tensor, root: int, rank: int) -> None:
    kind, scale = unit(tensor)
    at = transfer.read(tensor) if rank == root else transfer.write(tensor)
    transfer.calls.append((_rlx.rlxBcast, (at, scale * tensor.numel(), kind, root)))


def all_gather_single(transfer: Transfer, output: Tensor, input: Tensor, size: int) -> None:
    check_like("the output", output, input.dtype, size * input.numel())
    kind, scale = unit(input)
    send, recv = transfer.read(input), transfer.write(output)
    transfer.calls.append((_rlx.rlxAllGather, (send, recv, scale * input.numel(), kind)))


def all_gather(
    transfer: Transfer, outputs: Sequence[Tensor], input: Tensor, rank: int, size: int
) -> None:
    counts = _counts("the output list", outputs, input, size)
    check_like("this rank's output", outputs[rank], input.dtype, input.numel())
    kind = unit(input)[0]
    send, recv = transfer.read(input), transfer.write_joined(outputs)
    if len(set(counts)) == 1:
        transfer.calls.append((_rlx.rlxAllGather, (send, recv, counts[rank], kind)))
    else:
        arguments = send, counts[rank], recv, sizes(counts), None, kind
        transfer.calls.append((_rlx.rlxAllGatherv, arguments))


def reduce_scatter_single(
    transfer: Transfer, output: Tensor, input: Tensor, op: Any, size: int
) -> None:
    check_like("the input", input, output.dtype, size * output.numel())
    kind, scale, operator, factor = reduction(input, op)
    send, recv = transfer.read(input, factor), transfer.write(output)
    arguments = send, recv, scale * output.numel(), kind, operator
    transfer.calls.append((_rlx.rlxReduceScatter, arguments))


def reduce_scatter(
    transfer: Transfer, output: Tensor, inputs: Sequence[Tensor], op: Any, rank: int, size: int
) -> None:
    counts = _counts("the input list", inputs, output, size)
    check_like("the output", output, output.dtype, inputs[rank].numel())
    kind, _, operator, factor = reduction(output, op)
    send, recv = transfer.read_joined(inputs, factor), transfer.write(output)
    if len(set(counts)) == 1:
        transfer.calls.append((_rlx.rlxReduceScatter, (send, recv, counts[rank], kind, operator)))
    else:
        arguments = send, sizes(counts), None, recv, counts[rank], kind, operator
        transfer.calls.append((_rlx.rlxReduceScatterv, arguments))


def gather(
    transfer: Transfer, outputs: Sequence[Tensor] | None, input: Tensor, root: int, size: int
) -> None:
    """Only the root has `outputs`."""
    kind, scale = unit(input)
    recv = None
    if outputs is not None:
        _check_even("the gather list", outputs, input, size)
        recv = transfer.write_joined(outputs)
    arguments = transfer.read(input), recv, scale * input.numel(), kind, root
    transfer.calls.append((_rlx.rlxGather, arguments))


def scatter(
    transfer: Transfer, output: Tensor, inputs: Sequence[Tensor] | None, root: int, size: int
) -> None:
    """Only the root has `inputs`."""
    kind, scale = unit(output)
    send = None
    if inputs is not None:
        _check_even("the scatter list", inputs, output, size)
        send = transfer.read_joined(inputs)
    arguments = send, transfer.write(output), scale * output.numel(), kind, root
    transfer.calls.append((_rlx.rlxScatter, arguments))


# Both forms always give counts: a rank whose own are even cannot know that the others' are.
def _exchange(
    transfer: Transfer, send: int, sent: list[int], recv: int, received: list[int], like: Tensor
) -> None:
    arguments = send, sizes(sent), None, recv, sizes(received), None, unit(like)[0]
    transfer.calls.append((_rlx.rlxAlltoAllv, arguments))


def all_to_all_single(
    transfer: Transfer,
    output: Tensor,
    input: Tensor,
    output_splits: Sequence[int],
    input_splits: Sequence[int],
    size: int,
) -> None:
    check_like("the output", output, input.dtype)
    sent = _split_counts("the input", input, input_splits, size)
    received = _split_counts("the output", output, output_splits, size)
    _exchange(transfer, transfer.read(input), sent, transfer.write(output), received, input)


def all_to_all(
    transfer: Transfer, outputs: Sequence[Tensor], inputs: Sequence[Tensor], size: int
) -> None:
    sent = _counts("the input list", inputs, inputs[0], size)
    received = _counts("the output list", outputs, inputs[0], size)
    send, recv = transfer.read_joined(inputs), transfer.write_joined(outputs)
    _exchange(transfer, send, sent, recv, received, inputs[0])


def barrier(transfer: Transfer) -> None:
    transfer.calls.append((_rlx.rlxBarrier, ()))


def send(transfer: Transfer, tensor: Tensor, peer: int) -> None:
    kind, scale = unit(tensor)
    arguments = transfer.read(tensor), scale * tensor.numel(), kind, peer
    transfer.calls.append((_rlx.rlxSend, arguments))


def recv(transfer: Transfer, tensor: Tensor, peer: int) -> None:
    kind, scale = unit(tensor)
    arguments = transfer.write(tensor), scale * tensor.numel(), kind, peer
    transfer.calls.append((_rlx.rlxRecv, arguments))
