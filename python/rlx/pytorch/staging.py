"""Turns tensors into what rlx takes: addresses of contiguous memory, types and operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._handle import Call
from .._library import Op, Type
from .._operators import FOR_BOOL, FOR_COMPLEX, FOR_NATIVE

HOST = -1

_NATIVE = {
    "int8": Type.INT8,
    "uint8": Type.UINT8,
    "int32": Type.INT32,
    "uint32": Type.UINT32,
    "int64": Type.INT64,
    "uint64": Type.UINT64,
    "float16": Type.FLOAT16,
    "float32": Type.FLOAT32,
    "float64": Type.FLOAT64,
    "bfloat16": Type.BFLOAT16,
    "float8_e4m3fn": Type.FLOAT8_E4M3,
    "float8_e5m2": Type.FLOAT8_E5M2,
}

# rlx's type, how many of those make an element, and the operators that apply.
_TYPES: dict[torch.dtype, tuple[Type, int, dict[Op, Op]]] = {
    torch.bool: (Type.UINT8, 1, FOR_BOOL),
    torch.complex32: (Type.FLOAT16, 2, FOR_COMPLEX),
    torch.complex64: (Type.FLOAT32, 2, FOR_COMPLEX),
    torch.complex128: (Type.FLOAT64, 2, FOR_COMPLEX),
    **{getattr(torch, n): (t, 1, FOR_NATIVE) for n, t in _NATIVE.items()},
}

_OPERATORS = {
    ReduceOp.SUM: Op.SUM,
    ReduceOp.PRODUCT: Op.PROD,
    ReduceOp.MAX: Op.MAX,
    ReduceOp.MIN: Op.MIN,
    ReduceOp.AVG: Op.AVG,
    ReduceOp.BAND: Op.AND,
    ReduceOp.BOR: Op.OR,
    ReduceOp.BXOR: Op.XOR,
}

_REDUCTIONS = {
    (dtype, name): (kind, scale, applicable[op], None)
    for dtype, (kind, scale, applicable) in _TYPES.items()
    for name, op in _OPERATORS.items()
    if op in applicable
}

_SUPPORTED = "rlx takes dense tensors on the CPU or on CUDA, and one device in a call"


def unit(tensor: Tensor) -> tuple[Type, int]:
    """How to move a tensor: rlx's type, and how many of those make an element."""
    known = _TYPES.get(tensor.dtype)
    return known[:2] if known else (Type.UINT8, tensor.element_size())


def reduction(tensor: Tensor, op: Any) -> tuple[Type, int, Op, Any]:
    """`unit`, the operator, and the factor of a pre-multiplied sum or else None."""
    if known := _REDUCTIONS.get((tensor.dtype, op.op)):
        return known
    if op.op == ReduceOp.PREMUL_SUM and tensor.is_floating_point() and tensor.dtype in _TYPES:
        return (*unit(tensor), Op.SUM, op.__getstate__()[1])
    raise TypeError(f"rlx cannot reduce {tensor.dtype} with ReduceOp.{op.op.name}")


def check_like(name: str, tensor: Tensor, dtype: torch.dtype, count: int | None = None) -> None:
    if tensor.dtype != dtype:
        raise TypeError(f"{name} is {tensor.dtype}, but must be {dtype}")
    if count is not None and tensor.numel() != count:
        raise ValueError(f"{name} has {tensor.numel()} elements, but needs {count}")


class Transfer:
    """One operation: rlx's calls, the tensors that they use, and the copies that follow them."""

    __slots__ = ("calls", "catch_up", "copies", "device", "held")

    def __init__(self, first: Tensor | None, catch_up: Callable[[], None]) -> None:
        """`catch_up` orders the current stream behind the group's earlier work."""
        self.catch_up = catch_up
        self.device = first.get_device() if first is not None and first.is_cuda else HOST
        self.calls: list[Call] = []
        self.held: list[Tensor] = []
        self.copies: list[tuple[Tensor, Tensor]] = []

    def _accept(self, tensor: Tensor) -> Tensor:
        if self.device == HOST:
            is_here = tensor.is_cpu
        else:
            is_here = tensor.is_cuda and tensor.get_device() == self.device
        if not is_here or tensor.layout is not torch.strided:
            raise ValueError(f"a tensor is {tensor.layout} on {tensor.device}, but {_SUPPORTED}")
        if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait"):
            tensor = tensor.trigger_wait()  # the result of a functional collective
        return tensor

    def _hold(self, tensor: Tensor) -> int:
        self.held.append(tensor)
        address = tensor.data_ptr()
        if not address and tensor.numel():
            raise ValueError(
                f"a {type(tensor).__name__} has no memory: its storage was freed, or it wraps "
                "another tensor, which a DTensor gives with to_local()"
            )
        return address

    @staticmethod
    def _is_plain(tensor: Tensor) -> bool:
        return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()

    def read(self, tensor: Tensor, factor: Any = None) -> int:
        tensor = self._accept(tensor)
        if factor is None and self._is_plain(tensor):
            return self._hold(tensor)
        self._before_copy()
        if factor is not None:
            tensor = (tensor.detach() * factor).to(tensor.dtype)
        return self._hold(tensor.detach().resolve_conj().resolve_neg().contiguous())

    def _before_copy(self) -> None:
        if self.device != HOST:
            self.catch_up()

    def write(self, tensor: Tensor) -> int:
        tensor = self._accept(tensor)
        if self._is_plain(tensor):
            return self._hold(tensor)
        self.copies.append((tensor, tensor.new_empty(tensor.shape)))
        return self._hold(self.copies[-1][1])

    def update(self, tensor: Tensor, factor: Any = None) -> int:
        """For a tensor that is read and then written."""
        tensor = self._accept(tensor)
        if factor is None and self._is_plain(tensor):
            return self._hold(tensor)
        address = self.read(tensor, factor)
        self.copies.append((tensor, self.held[-1]))
        return address

    def read_joined(self, tensors: Sequence[Tensor], factor: Any = None) -> int:
        """The tensors' elements, end to end."""
        self._before_copy()
        return self.read(torch.cat([self._accept(t).detach().reshape(-1) for t in tensors]), factor)

    def write_joined(self, tensors: Sequence[Tensor]) -> int:
        tensors = [self._accept(tensor) for tensor in tensors]
        counts = [tensor.numel() for tensor in tensors]
        joined = tensors[0].new_empty(sum(counts))
        self.copies += [(t, part.view(t.shape)) for t, part in zip(tensors, joined.split(counts))]
        return self._hold(joined)

    def copy_back(self) -> None:
        # It may run on any thread. Only this mode lets both parameters and inference tensors be
        # written, and `data` hides the write from autograd, as rlx's own are.
        with torch.inference_mode():
            for tensor, staged in self.copies:
                tensor.data.copy_(staged)
