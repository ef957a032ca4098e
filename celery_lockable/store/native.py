"""Operating-system threads and locks, even where gevent has patched the standard ones.

Whatever keeps a lease alive must keep running while a greenlet hogs the processor.
"""

from __future__ import annotations

import _thread
import atexit
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

#: The longest that exiting waits for a thread to come to rest.
_EXIT_SECONDS = 2

#: For each of our threads, whether it rests in :meth:`Alarm.wait`.
_resting: dict[int, bool] = {}
os.register_at_fork(after_in_child=_resting.clear)


def _gevent_monkey() -> Any:
    monkey = sys.modules.get("gevent.monkey")
    return monkey if monkey and monkey.is_module_patched("threading") else None


def _original(name: str) -> Any:
    monkey = _gevent_monkey()
    return monkey.get_original("_thread", name) if monkey else getattr(_thread, name)


def start_thread(target: Callable[[], object]) -> None:
    """Start a thread that does not keep the process alive."""

    def run() -> None:
        thread = _original("get_ident")()
        _resting[thread] = False
        try:
            target()
        finally:
            _resting.pop(thread, None)

    _original("start_new_thread")(run, ())


def sleep(seconds: float) -> None:
    """For our own threads, which must not idle in gevent's ``time.sleep``: see :func:`_await_rest`."""
    Alarm().wait(seconds)


@atexit.register
def _await_rest() -> None:
    """A thread that wakes inside gevent's hub while the interpreter exits crashes the process."""
    deadline = monotonic() + _EXIT_SECONDS
    while _gevent_monkey() and not all(_resting.values()) and monotonic() < deadline:
        sleep(0.01)


def new_lock() -> _thread.LockType:
    """A lock that blocks the whole thread. Never hold it across I/O: another greenlet could deadlock on it."""
    lock: _thread.LockType = _original("allocate_lock")()
    return lock


def socket_scope() -> tuple[int, int]:
    """Who may share a socket: one process and, as a gevent socket belongs to its hub, there one thread."""
    return os.getpid(), _original("get_ident")() if _gevent_monkey() else 0


class Alarm:
    """Lets one native thread sleep until anyone rings. A ring before the wait is not missed."""

    def __init__(self) -> None:
        self._quiet = new_lock()
        self._quiet.acquire()

    def ring(self) -> None:
        with suppress(RuntimeError):
            self._quiet.release()

    def wait(self, timeout: float) -> bool:
        if ours := (thread := _original("get_ident")()) in _resting:
            _resting[thread] = True
        try:
            return self._quiet.acquire(timeout=max(timeout, 0))
        finally:
            if ours:
                _resting[thread] = False
