"""Reads where a DLPack tensor's memory is."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple, Protocol

from ._library import Type


class Array(Protocol):
    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __dlpack_device__(self) -> tuple[Any, int]: ...


class _Tensor(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    ]


class _Versioned(ctypes.Structure):
    _fields_ = [
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    ]


_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13
_READ_ONLY, _COPIED = 1, 2
_INT, _UINT, _FLOAT, _BFLOAT, _COMPLEX, _BOOL, _E4M3FN, _E5M2 = 0, 1, 2, 4, 5, 6, 10, 12
_KINDS = {_INT: "int", _UINT: "uint", _FLOAT: "float", _BFLOAT: "bfloat", _COMPLEX: "complex"}

_TYPES = {
    (_INT, 8): Type.INT8,
    (_INT, 32): Type.INT32,
    (_INT, 64): Type.INT64,
    (_UINT, 8): Type.UINT8,
    (_UINT, 32): Type.UINT32,
    (_UINT, 64): Type.UINT64,
    (_FLOAT, 16): Type.FLOAT16,
    (_FLOAT, 32): Type.FLOAT32,
    (_FLOAT, 64): Type.FLOAT64,
    (_BFLOAT, 16): Type.BFLOAT16,
    (_E4M3FN, 8): Type.FLOAT8_E4M3,
    (_E5M2, 8): Type.FLOAT8_E5M2,
}

# Prototypes of our own: those in ctypes.pythonapi are shared with every other package.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Buffer(NamedTuple):
    """Its capsule is never consumed, so it keeps the memory alive and then releases it."""

    address: int
    size: int  # in `type`
    type: Type
    elements: int
    code: int
    bits: int
    capsule: object

    @property
    def end(self) -> int:
        return self.address + self.elements * self.bits // 8

    @property
    def is_bool(self) -> bool:
        return self.code == _BOOL

    @property
    def is_complex(self) -> bool:
        return self.code == _COMPLEX and (_FLOAT, self.bits // 2) in _TYPES

    @property
    def is_native(self) -> bool:
        return (self.code, self.bits) in _TYPES

    @property
    def dtype(self) -> str:
        if self.is_bool:
            return "bool"
        if self.is_native:
            return self.type.name.lower()
        return f"{_KINDS.get(self.code, f'type {self.code}, ')}{self.bits}"


def is_on_gpu(array: Array, name: str) -> bool:
    if not hasattr(array, "__dlpack_device__"):
        raise TypeError(f"{name} is a {type(array).__name__}, but takes an array with __dlpack__")
    kind = array.__dlpack_device__()[0]
    if kind not in (_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED):
        raise ValueError(f"{name} is on DLPack device type {int(kind)}, neither a CPU nor CUDA")
    return kind in (_CUDA, _CUDA_MANAGED)


def _count_contiguous(tensor: _Tensor, name: str) -> int:
    shape = tensor.shape[: tensor.ndim]
    if 0 in shape:
        return 0
    count = 1
    for axis in reversed(range(len(shape))):
        if tensor.strides and shape[axis] != 1 and tensor.strides[axis] != count:
            raise ValueError(f"{name} is not contiguous in C order")
        count *= shape[axis]
    return count


def _export(array: Array, stream: int | None) -> object:
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 1))
    except TypeError:
        return array.__dlpack__(stream=stream)  # a producer from before DLPack 1.0


def borrow(array: Array, name: str, written: bool, stream: int | None) -> Buffer:
    """`stream`, for an array on a GPU, is the one that its producer makes wait for it."""
    # PyTorch would export such a view's memory, and drop its sign.
    if getattr(array, "is_neg", bool)():
        raise ValueError(f"{name} is a negated view; pass its resolve_neg()")
    try:
        capsule = _export(array, stream)
    except BufferError as error:
        raise ValueError(f"{name} cannot be shared through DLPack: {error}") from error
    label = _capsule_name(capsule)
    address = _capsule_pointer(capsule, label)
    if label == b"dltensor":
        tensor = _Tensor.from_address(address)
    else:
        versioned = _Versioned.from_address(address)
        if label != b"dltensor_versioned" or versioned.major != 1:
            raise ValueError(f"{name} is no tensor of DLPack version 0 or 1")
        if written and versioned.flags & (_READ_ONLY | _COPIED):
            raise ValueError(f"{name} is read-only")
        tensor = versioned.tensor

    code, bits, elements = tensor.code, tensor.bits, _count_contiguous(tensor, name)
    if tensor.lanes != 1 or bits % 8:
        raise TypeError(f"{name} has elements of {tensor.lanes} x {bits} bits")
    if (code, bits) in _TYPES:
        unit, size = _TYPES[code, bits], elements
    elif code == _COMPLEX and (_FLOAT, bits // 2) in _TYPES:
        unit, size = _TYPES[_FLOAT, bits // 2], 2 * elements
    else:
        unit, size = Type.UINT8, elements * bits // 8
    start = (tensor.data or 0) + tensor.byte_offset
    return Buffer(start, size, unit, elements, code, bits, capsule)
