"""Closes what the program left open when its process ends.

Calls that nobody waited for may still be running, and peers need them. So the process finishes
them, unless an exception is what ends it. That runs from atexit or, in a child of multiprocessing,
which may skip atexit, on a thread that outlasts the program's own.
"""

import atexit
import contextlib
import os
import sys
import threading
import traceback
import warnings
import weakref
from typing import Protocol

from . import _core
from ._errors import Error


class Closable(Protocol):
    def close(self) -> None: ...


class Abortable(Closable, Protocol):
    def abort(self) -> None: ...


_open: dict[int, Abortable] = {}
_unjoined: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def remember(item: Abortable) -> None:
    _open[id(item)] = item


def forget(item: Abortable) -> None:
    _open.pop(id(item), None)


def join_last(thread: threading.Thread) -> None:
    """For a daemon that ends once all is closed. Inside C++, it would abort an exiting Python."""
    _unjoined.add(thread)


def close_or_warn(item: Closable) -> None:
    try:
        item.close()
    except Error as error:
        warnings.warn(f"rlx: {error}", RuntimeWarning, stacklevel=2)


def _close_all(has_failed: bool) -> None:
    items = list(reversed(_open.values()))
    if has_failed:
        for item in items:
            item.abort()
    for item in items:
        close_or_warn(item)
    for thread in threading.enumerate():
        if thread in _unjoined:
            thread.join()


@atexit.register
def _end_interpreter() -> None:
    try:
        _close_all(hasattr(sys, "last_value") and not hasattr(sys, "ps1"))
    finally:
        _core.stop_probing()


def _close_after_other_threads(has_failed: bool) -> None:
    ignored = threading.main_thread(), threading.current_thread()
    while others := [t for t in threading.enumerate() if not t.daemon and t not in ignored]:
        with contextlib.suppress(RuntimeError):  # It has not started yet.
            others[0].join()
    _close_all(has_failed)


def _end_multiprocessing_child() -> None:
    """Only the frame that runs the child knows how its target ended."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if _open and frame.f_globals.get("__name__") == "multiprocessing.process":
            has_failed = bool(frame.f_locals.get("exitcode"))
            threading.Thread(target=_close_after_other_threads, args=(has_failed,)).start()
            return


def _forget_all() -> None:
    """A forked child is no rank, and has none of the threads that would finish a call."""
    _open.clear()
    _core.stop_probing()


# A child of multiprocessing runs these hooks and joins its threads, whatever its start method.
with contextlib.suppress(RuntimeError):  # The hooks have run already.
    threading._register_atexit(_end_multiprocessing_child)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_forget_all)
