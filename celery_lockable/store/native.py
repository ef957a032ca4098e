"""Operating-system threads and locks, even where gevent has patched the standard ones.

Whatever keeps a lease alive must keep running while a greenlet hogs the processor.
"""

from __future__ import annotations

import _thread
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def _gevent_monkey() -> Any:
    monkey = sys.modules.get("gevent.monkey")
    return monkey if monkey and monkey.is_module_patched("threading") else None


def _original(name: str) -> Any:
    monkey = _gevent_monkey()
    return monkey.get_original("_thread", name) if monkey else getattr(_thread, name)


def start_thread(target: Callable[[], object]) -> None:
    """Start a thread that never keeps the process from exiting."""
    _original("start_new_thread")(target, ())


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
        return self._quiet.acquire(timeout=max(timeout, 0))
