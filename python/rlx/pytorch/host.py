"""Work on CPU tensors.

Data moves in C, on the caller's thread or on rlx's own. Two things can follow an operation's end:

- Its epilogue writes the outputs that rlx could not write in place. The group's completion thread
  runs it, unless a thread that waits for this or a later collective gets there first.
- Its listeners set futures. Only the completion thread runs those, in the order in which their
  operations ended, so that callbacks start their own collectives in the same order on every rank.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .. import _exit
from .._communicator import Communicator
from .._core import Operation, OperationQueue, learn_pytorch
from .._errors import Result
from .joining import BackendError
from .staging import BARRIER, ELEMENTS, OPERATORS, address_of, is_plain
from .work import FINISHED, Work, is_asked_from_python

ANY_RANK = -1

Step = Callable[[], object]

_BARRIER = [(BARRIER, 0, 0, 0, 0, 0, 0)]

# The values of c10d's WorkResult.
_SUCCESS, _TIMEOUT, _COMM_ERROR = range(3)

_SUCCEEDED: Future[int] = Future()
_SUCCEEDED.set_result(_SUCCESS)

# It guards what the threads of any group change in several steps, and is never held for long.
_lock = threading.RLock()

learn_pytorch(
    Tensor,
    Tensor.__dlpack_c_exchange_api__,
    {key: ELEMENTS[torch.int32].operators[name] for key, name in OPERATORS.items()},
    FINISHED,
    vars(torch.autograd.profiler),
)


class Host:
    """A process group's communicator for CPU tensors, and its completion thread."""

    def __init__(self, comm: Communicator) -> None:
        """All ranks make theirs together."""
        self.comm = comm
        self.queue = OperationQueue(comm)
        self.timeout = math.inf
        self.staged: deque[HostWork] = deque()  # collectives whose epilogue may not have run
        self.staged_receives: set[HostWork] = set()
        self.listened_to: set[HostWork] = set()  # collectives whose listeners have not run
        self.batch: list[Work] | None = None  # the work that has been started, while coalescing
        self.is_closed = False
        self._thread = threading.Thread(target=self.queue.serve, name="rlx-complete", daemon=True)

    def set_timeout(self, seconds: float, name: str) -> None:
        """The communicator already has it."""
        self.queue.set_timeout(seconds, name)
        self.timeout = seconds

    def is_completion_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def after(self, operation: Operation | None, step: Step) -> None:
        """Has the completion thread run `step` once the operation has ended."""
        with _lock:
            if self._thread.ident is None:
                self._thread.start()
        self.queue.watch(operation, step, True)

    def collective(
        self,
        operation: Operation | None,
        outputs: list[Tensor],
        options: Any,
        is_blocking: bool,
        epilogue: Step | None = None,
        listener: Step | None = None,
    ) -> dist.Work:
        """The work of a collective that has been started, and has ended if `operation` is None."""
        if is_blocking and operation is None and not (epilogue or listener or self.staged):
            return FINISHED
        work = HostWork(self, operation, outputs, options)
        if epilogue:
            work.set_epilogue(epilogue)
            self.staged.append(work)
        if listener:
            work.listen(listener)
        try:
            if is_blocking:
                work.wait()
                return FINISHED
        finally:  # A blocking call runs on after Ctrl-C or its timeout.
            if work.epilogue:
                work.follow()
        if self.batch is not None:
            self.batch.append(work)
        return work

    def barrier(self, options: Any, listener: Step | None) -> dist.Work:
        """As on Gloo, it ends after earlier collectives' callbacks, and after earlier messages."""
        is_blocking = not options.asyncOp
        operation = self.queue.start(_BARRIER, is_blocking, None)
        listener = listener or (_nothing if self.listened_to else None)
        if is_blocking and operation is None:
            self._finish_receives()
            return self.collective(None, [], options, True, None, listener)
        return self.collective(operation, [], options, is_blocking, self._finish_receives, listener)

    def _finish_receives(self) -> None:
        self.queue.finish_receives()
        for work in self.staged_receives.copy():
            if work.has_ended():
                work.run_epilogue()

    def write_outputs(self) -> None:
        """Runs the epilogues of the collectives that have ended, in their order."""
        while True:
            with _lock:
                while self.staged and not self.staged[0].epilogue:
                    self.staged.popleft()
                first = self.staged[0] if self.staged else None
            if first is None or not first.has_ended():
                return
            first.run_epilogue()

    def _exchange(self, is_send: bool, tensor: Tensor, peer: int, tag: int) -> HostWork:
        if tensor.layout is not torch.strided or not tensor.is_cpu:
            raise ValueError(f"a message cannot be a {tensor.layout} tensor on {tensor.device}")
        # A receive gets a copy too, since a shorter message leaves the rest as it is.
        used = tensor
        if not is_plain(tensor):
            used = tensor.detach().resolve_conj().resolve_neg().contiguous()
        dtype = str(used.dtype).removeprefix("torch.")
        operation = self.queue.exchange(
            is_send, peer, tag, address_of(used), used.nbytes, dtype, used
        )
        work = MessageWork(self, operation, [tensor])
        if used is not tensor and not is_send:
            work.set_epilogue(torch.inference_mode()(lambda: tensor.data.copy_(used)))
            self.staged_receives.add(work)
            work.follow()
        return work

    def send(self, tensor: Tensor, peer: int, tag: int) -> HostWork:
        """Negative tags are for the backend's own messages."""
        return self._exchange(True, tensor, peer, tag)

    def receive(self, tensor: Tensor, source: int, tag: int) -> HostWork:
        return self._exchange(False, tensor, source, tag)

    def close(self) -> None:
        """Waits for all work, and fails the receives that have no sender yet."""
        if self.is_closed:
            return
        # Epilogues and callbacks come first, since they may start more work.
        while not self.is_completion_thread() and (works := [*self.staged, *self.listened_to]):
            for work in works:
                with contextlib.suppress(Exception):
                    work.wait()
            self.write_outputs()
        self.queue.finish()
        _exit.join_last(self._thread)  # A callback that closes the group cannot join it.
        self.is_closed = True
        try:
            self.queue.close()
        finally:
            if self._thread.is_alive() and not self.is_completion_thread():
                self._thread.join()


def _nothing() -> None:
    pass


class HostWork(Work):
    """The work of a collective."""

    epilogue: Step | None = None  # until it has run
    _epilogue_error: Exception | None = None
    _is_followed = False
    _listeners: tuple[Step, ...] = ()
    _notified: threading.Event | None = None  # set once the latest listeners have run
    _future: Future[Any] | None = None
    _record: Any = None  # the flight recorder's future, until it is set

    def __init__(
        self, host: Host, operation: Operation | None, outputs: list[Tensor], options: Any = None
    ) -> None:
        dist.Work.__init__(self)
        self._host = host
        self._operation = operation
        self.outputs = outputs
        self._options = options

    def set_epilogue(self, epilogue: Step) -> None:
        self._writing = threading.RLock()
        self.epilogue = epilogue

    def has_ended(self) -> bool:
        return self._operation is None or self._operation.wait(0)

    def run_epilogue(self) -> None:
        """The operation has ended."""
        with self._writing:
            try:
                if self.epilogue and not self.exception():
                    self.epilogue()
            except Exception as error:
                self._epilogue_error = error
            self.epilogue = None
        self._host.staged_receives.discard(self)

    def follow(self) -> None:
        """Has the completion thread do whatever is left when the operation ends."""
        self._is_followed = True
        self._host.after(self._operation, self._complete)

    def listen(self, listener: Step) -> None:
        with _lock:
            if not self._listeners:
                self._notified = threading.Event()
            self._listeners += (listener,)
            self._mark_listened_to()
        if self._host.is_closed:
            self._complete()
        else:
            self.follow()

    def _mark_listened_to(self) -> None:
        self._host.listened_to.add(self)

    def _write_outputs(self) -> None:
        """Those of this collective, which has ended, and of all before it."""
        if self._host.staged:
            self._host.write_outputs()
        if self.epilogue:  # Another thread may have listed a later collective before this one.
            self.run_epilogue()

    def _complete(self) -> None:
        self._write_outputs()
        self._tell_recorder()
        with _lock:
            listeners, notified, self._listeners = self._listeners, self._notified, ()
        if not listeners or not notified:
            return
        try:
            for listener in listeners:
                listener()
        finally:
            with _lock:
                if not self._listeners:
                    self._host.listened_to.discard(self)
            notified.set()

    def _wait_for_end(self, operation: Operation, timeout: timedelta | None) -> None:
        limit = timeout or (self._options and self._options.timeout)
        seconds = limit.total_seconds() if limit else 0
        if seconds <= 0:
            operation.wait(math.inf)
            return
        comm, usual = self._host.comm, self._host.timeout
        is_longer = seconds > usual and not operation.wait(0)
        try:
            if is_longer:
                comm.set_timeout(seconds)
            if not operation.wait(seconds):
                message = f"the wait timed out after {seconds:g} s, and the call is still running"
                raise BackendError(message, Result.IN_PROGRESS)
        finally:
            if is_longer and not comm.closed:
                comm.set_timeout(self._host.timeout)

    def wait(self, timeout: timedelta | None = None) -> bool:
        operation = self._operation
        if operation is not None and not operation.has_succeeded:
            self._wait_for_end(operation, timeout)
        is_simple = not (self._is_followed or self.epilogue or self._host.staged)
        if is_simple and (operation is None or (operation.wait(0) and operation.has_succeeded)):
            return True
        if self._notified and self._host.is_completion_thread():
            self._complete()
        else:
            self._write_outputs()
            if self._notified:
                self._notified.wait()
        if error := self.exception():
            raise error
        return True

    def synchronize(self) -> None:
        pass

    def is_completed(self) -> bool:
        return self.has_ended() and not self.epilogue

    def exception(self) -> Exception | None:
        return (self._operation and self._operation.error) or self._epilogue_error

    def _can_set_future_now(self) -> bool:
        """A future that overtook earlier ones could reorder their callbacks' collectives."""
        return not self._host.listened_to and not self._host.staged

    def _when_done(self, listener: Step) -> None:
        if self.is_completed() and self._can_set_future_now():
            listener()
            return
        self.listen(listener)
        if self._host.is_completion_thread():
            self._complete_for_callback()

    def _complete_for_callback(self) -> None:
        """A callback may be about to wait for the future, as PowerSGD's do."""
        with contextlib.suppress(Exception):
            self.wait()

    def make_future(self) -> Future[Any]:
        source: Future[Any] = Future()
        with _lock:
            if self._future is not None:
                return self._future
            # Before 2.16, C++ takes set_exception's argument for a value. It does see the exception
            # of a callback.
            self._future = source if self.is_success() else source.then(Future.wait)

        def set_future() -> None:
            if error := self.exception():
                source.set_exception(error)
            else:
                source.set_result(self.outputs)

        self._when_done(set_future)
        return self._future

    def get_future_result(self) -> Any:
        """The flight recorder asks this of every work. It can wait until someone notices the end,
        which spares the completion thread a wake-up for each call."""
        if (self._operation is None or self._operation.has_succeeded) and not self._is_followed:
            return _SUCCEEDED
        if is_asked_from_python("get_future_result") or self._record is not None:
            future: Future[int] = Future()
            self._when_done(lambda: future.set_result(self._result_code()))
            return future
        record = self._record = torch._C.Future([])  # Its subclass takes twice as long.
        if not self._is_followed:
            self._host.queue.watch(self._operation, self._tell_recorder, False)
        elif self.is_completed():
            self._tell_recorder()
        return record

    def _result_code(self) -> int:
        if not (error := self.exception()):
            return _SUCCESS
        return _TIMEOUT if getattr(error, "result", None) == Result.TIMEOUT else _COMM_ERROR

    def _tell_recorder(self) -> None:
        with _lock:
            record, self._record = self._record, None
        if record is not None and (error := self.exception()):
            record._set_exception(error)
        elif record is not None:
            record.set_result(_SUCCESS)


class MessageWork(HostWork):
    """The work of a send or a receive. These end in any order, and no barrier waits for them."""

    def _mark_listened_to(self) -> None:
        pass

    def _write_outputs(self) -> None:
        if self.epilogue:
            self.run_epilogue()

    def _can_set_future_now(self) -> bool:
        return True

    def _complete_for_callback(self) -> None:
        """The peer may be long in coming, so the wait gets a thread of its own."""

        def complete() -> None:
            if self._operation is not None:
                self._operation.wait(math.inf)
            self._complete()

        thread = threading.Thread(target=complete, name="rlx-message", daemon=True)
        thread.start()
        _exit.join_last(thread)

    def make_future(self) -> Future[Any]:
        if self._operation is not None:
            self._operation.expect()
        return super().make_future()

    def source_rank(self) -> int:
        source = self._operation.source if self._operation else None
        return super().source_rank() if source is None or self.exception() else source
