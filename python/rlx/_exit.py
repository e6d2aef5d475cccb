"""Ends what the program left open when the interpreter exits.

A process that just goes counts as lost, which would fail peers that are still finishing the last
call. So it leaves in good order, unless an exception is what ends it.
"""

import atexit
import os
import sys
import warnings
from typing import Protocol

from ._errors import Error


class Closable(Protocol):
    def close(self) -> None: ...


class Abortable(Closable, Protocol):
    def abort(self) -> None: ...


_open: dict[int, Abortable] = {}


def remember(item: Abortable) -> None:
    _open[id(item)] = item


def forget(item: Abortable) -> None:
    _open.pop(id(item), None)


def close_or_warn(item: Closable) -> None:
    try:
        item.close()
    except Error as error:
        warnings.warn(f"rlx: {error}", RuntimeWarning, stacklevel=2)


@atexit.register
def _close_all() -> None:
    items = list(reversed(_open.values()))
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        for item in items:
            item.abort()
    for item in items:
        close_or_warn(item)


# A forked child is no rank, and has none of the threads that would finish a call.
os.register_at_fork(after_in_child=_open.clear)
