"""Work on CUDA tensors, which follows the rules of PyTorch's NCCL backend.

A blocking call is queued on the current stream. Any other runs on its lane's own stream, after what
the current one holds, and wait() makes the current stream wait for it, never the host.
"""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future

from .._errors import Result
from .._handle import Handle
from .joining import BackendError
from .staging import Transfer

# Between a backend's send and batch_isend_irecv: isend, and any wrappers.
_MOST_FRAMES = 8


class CudaWork(dist.Work):
    issuer: torch.cuda.Stream  # the one that was current when it was launched
    stream: torch.cuda.Stream  # the one that it runs on

    def __init__(self, lane: Lane, transfer: Transfer, outputs: Any) -> None:
        super().__init__()
        self._lane = lane
        self._outputs = outputs
        self._end: torch.cuda.Event | None = None
        self._future: Future[Any] | None = None
        self.stash = [transfer]

    def end(self) -> torch.cuda.Event:
        """Blocking calls seldom need one. Recorded late, it only makes for a longer wait."""
        if self._end is None:
            self._end = self.stream.record_event()
        return self._end

    def wait(self, timeout: timedelta | None = None) -> bool:
        """With a timeout it blocks the host too."""
        current = torch.cuda.current_stream(self._lane.device)
        if current != self.stream:
            current.wait_event(self.end())
        if current == self.issuer:
            self.stash.clear()  # its memory can now be reused only behind it
        deadline = time.monotonic() + timeout.total_seconds() if timeout else None
        while deadline is not None and not self.is_completed():
            if time.monotonic() > deadline:
                raise BackendError(f"wait timed out after {timeout}", Result.IN_PROGRESS)
            time.sleep(1e-4)
        if self._lane.handle.pointer:
            self._lane.handle.check_health()
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        return bool(self.end().query())

    def result(self) -> Any:
        return self._outputs

    def get_future(self) -> Future[Any]:
        """It is complete at once, and makes the streams of whoever uses it wait."""
        if self._future is None:
            self._future = Future(devices=[torch.device("cuda", self._lane.device)])
            with torch.cuda.stream(self.stream):
                self._future.set_result(self._outputs)
        return self._future


class Lane:
    """A communicator on a GPU, and a stream for its calls."""

    def __init__(self, handle: Handle, device: int) -> None:
        self.handle = handle
        self.device = device
        self.stream = torch.cuda.Stream(device)
        # The allocator must not reuse tensors until their work has ended or been waited for.
        # record_stream would see to that too, but would keep the memory for longer.
        self._in_flight: deque[tuple[torch.cuda.Event, list[Transfer]]] = deque()

    def launch(self, works: Sequence[CudaWork], blocking: bool) -> None:
        transfers = [transfer for work in works for transfer in work.stash]
        current = torch.cuda.current_stream(self.device)
        stream = current if blocking else self.stream
        if blocking:
            self.catch_up()  # rlx orders its own kernels, but not the copies that follow them
        else:
            stream.wait_stream(current)
        self.handle.queue([call for t in transfers for call in t.calls], stream.cuda_stream)
        for transfer in transfers:
            if transfer.copies:
                with torch.cuda.stream(stream):
                    transfer.copy_back()
        for work in works:
            work.issuer, work.stream = current, stream
        if not blocking:
            self._keep([(work.end(), work.stash) for work in works])

    def catch_up(self) -> None:
        """Make the current stream wait for work that nobody has waited for."""
        is_behind = any(stash for _, stash in self._in_flight)
        if is_behind and not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream(self.device).wait_stream(self.stream)

    def _keep(self, launched: list[tuple[torch.cuda.Event, list[Transfer]]]) -> None:
        # A capture forbids queries, and cannot end until its work has been waited for.
        if not torch.cuda.is_current_stream_capturing():
            while self._in_flight and self._in_flight[0][0].query():
                self._in_flight.popleft()[1].clear()
            self._in_flight += launched

    def close(self) -> None:
        try:
            self.handle.close()
        finally:
            if not self.handle.pointer:
                self._in_flight.clear()


def _batch_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    for _ in range(_MOST_FRAMES):
        if frame is None or frame.f_code.co_name == "batch_isend_irecv":
            return frame
        frame = frame.f_back
    return None


class Lanes:
    """A process group's communicators on its rank's GPU, each made when it is first needed."""

    def __init__(self, join: Callable[[str, int, int, int], Handle], rank: int, size: int) -> None:
        """`join` takes a name, a rank, a size and a device."""
        self._join = join
        self._rank, self._size = rank, size
        self.made: dict[str, Lane] = {}
        self._is_eager = False
        self._batch: list[CudaWork] = []
        self._batch_frame: FrameType | None = None
        self._batch_size = 0

    def _lane(self, name: str, rank: int, size: int, device: int) -> Lane:
        lane = self.made.get(name)
        if lane is None:
            lane = self.made[name] = Lane(self._join(name, rank, size, device), device)
        if lane.device != device:
            raise ValueError(f"a tensor is on cuda:{device}, but this rank uses cuda:{lane.device}")
        return lane

    def _whole(self, device: int) -> Lane:
        return self._lane("cuda", self._rank, self._size, device)

    def connect(self, device: int) -> None:
        """All ranks call this, before any other."""
        self._whole(device)
        self._is_eager = True

    def run(self, transfer: Transfer, outputs: Any, blocking: bool) -> CudaWork:
        lane = self._whole(transfer.device)
        work = CudaWork(lane, transfer, outputs)
        lane.launch([work], blocking)
        return work

    def exchange(
        self, add: Callable[[Transfer, torch.Tensor, int], None], tensor: torch.Tensor, peer: int
    ) -> CudaWork:
        """A send or a receive, which `add` describes.

        A lane's kernels run in turn, so two ranks that both send first would wait for each other
        unless a batch is one launch. PyTorch tells no Python backend of a batch, and hands it the
        operations singly. So their number is read from batch_isend_irecv's own argument.
        """
        transfer, frame = Transfer(tensor, self.catch_up), _batch_frame()
        if frame or self._is_eager or peer == self._rank:
            add(transfer, tensor, peer)
            lane = self._whole(transfer.device)
        else:
            # The other ranks may never come, so the two need a communicator of their own.
            low, high = sorted((self._rank, peer))
            add(transfer, tensor, int(peer == high))
            lane = self._lane(f"cuda/{low}-{high}", int(self._rank == high), 2, transfer.device)

        work = CudaWork(lane, transfer, [tensor])
        works = self._add_to_batch(work, frame) if frame else [work]
        if works:
            lane.launch(works, False)
        return work

    def _add_to_batch(self, work: CudaWork, frame: FrameType) -> list[CudaWork]:
        """Returns the batch once it is whole. One that an exception cut short is dropped."""
        if frame is not self._batch_frame:
            self._batch, self._batch_frame = [], frame
            self._batch_size = sum(op.tensor.is_cuda for op in frame.f_locals["p2p_op_list"])
        self._batch.append(work)
        if len(self._batch) < self._batch_size:
            return []
        whole, self._batch, self._batch_frame = self._batch, [], None
        return whole

    def catch_up(self) -> None:
        if lane := self.made.get("cuda"):
            lane.catch_up()

    def synchronize(self) -> None:
        """Wait for the collectives, and for what the current stream holds."""
        if lane := self.made.get("cuda"):
            torch.cuda.current_stream(lane.device).synchronize()
            lane.stream.synchronize()
            lane.handle.check_health()
