"""The calls that start together, and the arrays that they borrow."""

from __future__ import annotations

from ._dlpack import Array, Buffer, borrow, is_on_gpu
from ._handle import Call, check_int
from ._request import Request

_LEGACY_STREAM = 1  # in DLPack and in CUDA

# Whether a buffer is written, and whether it is a send's or a receive's.
_Use = tuple[bool, bool]


def _check_fit(send: Buffer, recv: Buffer, send_blocks: int = 1, recv_blocks: int = 1) -> None:
    if (send.code, send.bits) != (recv.code, recv.bits):
        raise TypeError(f"send is {send.dtype}, but recv is {recv.dtype}")
    if send.elements % send_blocks:
        raise ValueError(f"send has {send.elements} elements, not a multiple of {send_blocks}")
    needed = send.elements // send_blocks * recv_blocks
    if recv.elements != needed:
        raise ValueError(f"recv has {recv.elements} elements, but needs {needed}")


class Grouped(Request):
    """What a call in a group returns. It stands for the group, once that has started."""

    started: Request | None = None

    def done(self) -> bool:
        return self.started is not None and self.started.done()

    def wait(self, timeout: float | None = None) -> None:
        if self.started is None:
            raise ValueError("the call's group is still open, or has ended with an exception")
        self.started.wait(timeout)


class Batch:
    """Calls that start together, on the host or on one stream."""

    def __init__(self, stream: int | None) -> None:
        if stream is not None:
            stream = check_int("stream", stream, 0, 2**64 - 1) or _LEGACY_STREAM
        self.stream = stream
        self.calls: list[Call] = []
        self.buffers: list[Buffer] = []
        self.grouped = Grouped()
        self._uses: list[_Use] = []  # one for each buffer

    def borrow(
        self, array: Array | None, name: str, written: bool, is_message: bool = False
    ) -> Buffer:
        if array is None:
            raise TypeError(f"{name} is needed on this rank")
        on_gpu = is_on_gpu(array, name)
        if on_gpu and self.stream is None:
            raise ValueError(f"{name} is on a GPU, so the call needs a stream; 0 is the default")
        self.buffers.append(borrow(array, name, written, self.stream if on_gpu else None))
        self._uses.append((written, is_message))
        return self.buffers[-1]

    def pair(
        self, send: Array | None, recv: Array | None, send_blocks: int = 1, recv_blocks: int = 1
    ) -> tuple[Buffer, Buffer]:
        source, target = self.borrow(send, "send", False), self.borrow(recv, "recv", True)
        _check_fit(source, target, send_blocks, recv_blocks)
        return source, target

    def in_place_or_pair(self, send: Array, recv: Array | None) -> tuple[Buffer, Buffer]:
        if recv is not None:
            return self.pair(send, recv)
        both = self.borrow(send, "send", True)
        return both, both

    def check_messages_apart(self) -> None:
        """Sends and receives run beside all other calls, so neither side may write what the other
        uses. Collectives run in order, and may."""
        furthest: dict[_Use, int] = {}
        spans = sorted((b.address, b.end, use) for b, use in zip(self.buffers, self._uses))
        for start, end, (written, is_message) in spans:
            if start == end:
                continue
            for (other_written, other_is_message), other_end in furthest.items():
                if (
                    start < other_end
                    and (written or other_written)
                    and (is_message or other_is_message)
                ):
                    raise ValueError(
                        "in a group, the array of a send or a receive overlaps another call's, and "
                        "one of the two is written; receive into an array of its own"
                    )
            furthest[written, is_message] = max(end, furthest.get((written, is_message), 0))
