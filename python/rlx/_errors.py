"""rlx's results, as exceptions."""

from __future__ import annotations

import ctypes
import enum

from ._library import ErrorDetails, library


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


class Error(RuntimeError):
    """A failure, in the library's words. `rank` is the one at fault, if there is one.

    INVALID_ARGUMENT and INVALID_USAGE leave the communicator usable. Any other result is final.
    """

    def __init__(
        self, message: str, result: Result = Result.INTERNAL_ERROR, rank: int | None = None
    ) -> None:
        super().__init__(message)
        self.result = result
        self.rank = rank

    @classmethod
    def last(cls, result: int, comm: ctypes.c_void_p | None = None) -> Error:
        """Why `comm` failed, or else this thread's last call."""
        details = ErrorDetails(size=ctypes.sizeof(ErrorDetails))
        message = library().rlxGetLastError(comm).decode(errors="replace")
        library().rlxGetLastErrorDetails(comm, details)
        return cls(message, Result(result), details.rank if details.rank >= 0 else None)
