"""Operating-system threads and locks, even where gevent has patched the standard ones.

Whatever keeps a lease alive must keep running while a greenlet hogs the processor.
"""

from __future__ import annotations

import _thread
import atexit
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from time import monotonic
from typing import Any

from celery_lockable import signals
from celery_lockable.compat.django_connections import closing_connections
from celery_lockable.store.per_process import PerProcess

logger = logging.getLogger(__name__)

_RESTART_SECONDS = 0.2
#: The longest that exiting waits for a thread to come to rest.
_EXIT_SECONDS = 2

#: For each of our threads, whether it rests in :meth:`Alarm.wait`.
_resting: PerProcess[dict[int, bool]] = PerProcess(dict)
#: gevent's main hub, once its thread has started one of ours.
_main_hub: Any = None


def _gevent_monkey() -> Any:
    monkey = sys.modules.get("gevent.monkey")
    return monkey if monkey and monkey.is_module_patched("threading") else None


def _original(name: str) -> Any:
    monkey = _gevent_monkey()
    return monkey.get_original("_thread", name) if monkey else getattr(_thread, name)


_get_ident: Callable[[], int] = _original("get_ident")


def start_thread(target: Callable[[], object]) -> None:
    """Start a thread that does not keep the process alive. Work waits on it, so it starts over if it fails."""
    global _main_hub

    def run() -> None:
        thread, resting = _get_ident(), _resting.get()
        resting[thread] = False
        signals.call_receivers.set(call_out)
        try:
            while True:
                try:
                    target()
                    return
                except Exception:
                    logger.exception("celery_lockable met an unexpected error and carries on")
                    sleep(_RESTART_SECONDS)
        finally:
            resting.pop(thread, None)

    if _gevent_monkey() and not _is_our_thread():
        _keep_our_threads_off_loggings_locks()
        if (hub := sys.modules["gevent"].get_hub()).main_hub:
            _main_hub = hub
    _original("start_new_thread")(run, ())


def thread_ids() -> set[int]:
    """The threads that :func:`start_thread` has started, and that still run."""
    return set(_resting.get())


def call_out(work: Callable[[], object]) -> None:
    """Call code that is not ours, such as a signal's receivers. Under gevent, our threads leave that to a greenlet.

    gevent's locks can lose a waiter for good when threads share them, and every log handler has one.
    """
    work = closing_connections()(work)
    if _must_not_call_out():
        _main_hub.loop.run_callback_threadsafe(sys.modules["gevent"].spawn, work)
    else:
        work()


def _must_not_call_out() -> bool:
    return getattr(_main_hub, "loop", None) is not None and _is_our_thread()


def _is_our_thread() -> bool:
    return _get_ident() in _resting.get()


@cache
def _keep_our_threads_off_loggings_locks() -> None:
    """Under gevent. It changes the class, as our threads also run libraries that log, and loggers can appear later."""
    is_enabled_for, handle = logging.Logger.isEnabledFor, logging.Logger.handle

    def is_enabled_without_cache(self: logging.Logger, level: int) -> bool:
        if not _is_our_thread():
            return is_enabled_for(self, level)  # it takes the module's lock to fill its cache
        return not self.disabled and level > self.manager.disable and level >= self.getEffectiveLevel()

    def handle_in_a_greenlet(self: logging.Logger, record: logging.LogRecord) -> None:
        if _must_not_call_out():
            return call_out(partial(handle, self, record))
        handle(self, record)

    logging.Logger.isEnabledFor = is_enabled_without_cache  # type: ignore[method-assign]
    logging.Logger.handle = handle_in_a_greenlet  # type: ignore[method-assign]


def sleep(seconds: float) -> None:
    """For our own threads, which must not idle in gevent's ``time.sleep``: see :func:`_await_rest`."""
    Alarm().wait(seconds)


@atexit.register
def _await_rest() -> None:
    """A thread that wakes inside gevent's hub while the interpreter exits crashes the process."""
    deadline = monotonic() + _EXIT_SECONDS
    while _gevent_monkey() and not all(_resting.get().values()) and monotonic() < deadline:
        sleep(0.01)


def new_lock() -> _thread.LockType:
    """A lock that blocks the whole thread. Never hold it across I/O: another greenlet could deadlock on it."""
    lock: _thread.LockType = _original("allocate_lock")()
    return lock


class HubLocal:
    """A place for sockets. A gevent socket belongs to its thread's hub, so there each thread has its own place.

    A thread's id will not do as the key: the next thread may get the same one.
    """

    def __init__(self) -> None:
        self._shared: dict[Any, Any] = {}
        self._local = _original("_local")()

    def here(self) -> dict[Any, Any]:
        return vars(self._local) if _gevent_monkey() else self._shared


class Alarm:
    """Lets one native thread sleep until anyone rings. A ring before the wait is not missed."""

    def __init__(self) -> None:
        self._quiet = new_lock()
        self._quiet.acquire()

    def ring(self) -> None:
        if self._quiet.locked():
            with suppress(RuntimeError):  # another thread has just rung
                self._quiet.release()

    def wait(self, timeout: float) -> bool:
        thread, resting = _get_ident(), _resting.get()
        if ours := thread in resting:
            resting[thread] = True
        try:
            return self._quiet.acquire(timeout=max(timeout, 0))
        finally:
            if ours:
                resting[thread] = False
