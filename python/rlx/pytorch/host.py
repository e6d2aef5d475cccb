"""Work on CPU tensors, and its futures."""

from __future__ import annotations

import contextlib
import queue
import threading
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.futures import Future

from .._errors import Result
from .._request import FINISHED, Request
from .joining import BackendError
from .messages import Receive

_first_come = threading.Lock()


class Completer:
    """Threads that wait for work and complete its futures, callbacks and all.

    Collectives end in order, so one thread serves them. A send or a receive gets its own.
    """

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[HostWork | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="rlx-futures", daemon=True)
        self._others: list[threading.Thread] = []
        self._added = self._completed = 0
        self._is_closed = False

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def is_idle(self) -> bool:
        """Otherwise a future that overtook those in the queue could reorder callbacks' calls."""
        return self._added == self._completed

    def add_collective(self, work: HostWork) -> None:
        # A callback may be about to wait for it, as PowerSGD's do.
        if self.is_current() or self._is_closed:
            work.complete()
            return
        with _first_come:
            if self._thread.ident is None:
                self._thread.start()
            self._added += 1
            self._queue.put(work)

    def add_message(self, work: HostWork) -> None:
        thread = threading.Thread(target=work.complete, name="rlx-future", daemon=True)
        with _first_come:
            thread.start()
            self._others = [other for other in self._others if other.is_alive()] + [thread]

    def _serve(self) -> None:
        while work := self._queue.get():
            work.complete()
            self._completed += 1
            del work  # and its tensors

    def finish_collectives(self) -> None:
        self._is_closed = True
        self._queue.put(None)
        _join(self._thread)

    def finish_messages(self) -> None:
        for thread in self._others:
            _join(thread)


def _join(thread: threading.Thread) -> None:
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join()


class HostWork(dist.Work):
    _future: Future[Any] | None = None
    _unset: Future[Any] | None = None  # what `_future` follows, until someone takes it to set it

    def __init__(
        self, request: Request, outputs: Any, completer: Completer, is_message: bool = False
    ) -> None:
        super().__init__()
        self._request = request
        self._outputs = outputs
        self._completer = completer
        self._is_message = is_message

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._request is not FINISHED:
            try:
                self._request.wait(timeout.total_seconds() if timeout else None)
            except TimeoutError as error:
                raise BackendError(f"wait timed out: {error}", Result.IN_PROGRESS) from None
        if self._future is not None:
            if self._completer.is_current():
                self.complete()
            self._future.wait()
        return True

    def is_completed(self) -> bool:
        return self._request.done()

    def is_success(self) -> bool:
        return self._request.done() and not self._request._error

    def exception(self) -> Exception | None:
        return self._request._error if self._request.done() else None

    def result(self) -> Any:
        return self._outputs

    def _source_rank(self) -> int:
        if not isinstance(self._request, Receive) or not self.is_success():
            raise ValueError("only a receive that has finished has a source rank")
        return self._request.source

    source_rank = _source_rank

    def get_future(self) -> Future[Any]:
        with _first_come:
            if self._future is not None:
                return self._future
            future: Future[Any] = Future()
            if (self._is_message or self._completer.is_idle()) and self.is_success():
                future.set_result(self._outputs)
                self._future = future
                return future
            # C++ takes set_exception's argument for a value, but sees a callback's exception.
            self._unset, self._future = future, future.then(lambda done: done.wait())
        if self._is_message:
            self._completer.add_message(self)
        else:
            self._completer.add_collective(self)
        return self._future

    def complete(self) -> None:
        """Wait for the work, and set its future unless another thread does."""
        with contextlib.suppress(Exception):
            self._request.wait()
        with _first_come:
            future, self._unset = self._unset, None
        if future is None:
            return
        if self._request._error:
            future.set_exception(self._request._error)
        else:
            future.set_result(self._outputs)
