"""rlx's results, as exceptions."""

from __future__ import annotations

import enum
from typing import Literal


class Result(enum.IntEnum):
    """rlxResult_t."""

    SUCCESS = 0
    UNHANDLED_CUDA_ERROR = 1
    SYSTEM_ERROR = 2
    INTERNAL_ERROR = 3
    INVALID_ARGUMENT = 4
    INVALID_USAGE = 5
    REMOTE_ERROR = 6
    IN_PROGRESS = 7
    TIMEOUT = 8
    MISMATCH = 32
    ABORTED = 33
    UNSUPPORTED = 34


class ErrorKind(enum.IntEnum):
    """rlxErrorKind_t."""

    NONE = 0
    UNSUPPORTED_TYPE = 1
    TYPE_MISMATCH = 2
    WRONG_DEVICE = 3
    INVALID_BUFFER = 4
    INVALID_OPERATION = 5
    BAD_DATA = 6
    EXECUTION = 7
    RANK = 8
    NETWORK = 9
    TOPOLOGY = 10
    WORK = 11
    FAILED_EARLIER = 12


# By rlxDataType_t.
_TYPES = (
    *("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"),
    *("bfloat16", "float8_e4m3fn", "float8_e5m2"),
)
_Quantity = Literal["type", "count", "bytes", "index"]
_QUANTITIES: tuple[_Quantity, ...] = ("type", "count", "bytes", "index")


class Error(RuntimeError):
    """A failure, in the library's words. `rank` is the one at fault, if there is one.

    INVALID_ARGUMENT and INVALID_USAGE leave the communicator usable. Any other result is final.
    If there is a `quantity`, the `actual` one did not fit the `expected` one. A type is its name.
    """

    quantity: _Quantity | None = None
    expected: int | str | None = None
    actual: int | str | None = None

    def __init__(
        self,
        message: str,
        result: int = Result.INTERNAL_ERROR,
        rank: int | None = None,
        kind: int = ErrorKind.NONE,
    ) -> None:
        super().__init__(message)
        self.result = Result(result)
        self.rank = rank
        self.kind = ErrorKind(kind)

    def _describe(self, quantity: int, expected: int, actual: int) -> None:
        """The extension module calls this with the fields of rlxErrorDetails_t."""
        self.quantity = _QUANTITIES[quantity - 1]
        if self.quantity == "type":
            self.expected, self.actual = _TYPES[expected], _TYPES[actual]
        else:
            self.expected, self.actual = expected, actual
