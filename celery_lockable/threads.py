"""Lists every thread that this package runs in a worker or a caller, starts them, and lets them sleep and be woken.

Each starts when it is first needed. Most are the operating system's own even where gevent has patched the standard
ones, because whatever keeps a lease alive must keep running while a greenlet hogs the processor.
"""

from __future__ import annotations

import _thread
import atexit
import logging
import os
import select
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from contextvars import Context
from enum import Enum, auto
from functools import cache, partial
from socket import socket
from typing import Any

from celery_lockable import signals
from celery_lockable.compat.django_connections import closing_connections
from celery_lockable.fork_gate import FOREIGN_CODE, OWN_CODE
from celery_lockable.per_process import PerProcess

logger = logging.getLogger(__name__)


class Role(Enum):
    """What a thread is for. On a Cluster, the roles that talk to Redis have one thread for each node or slot."""

    # In any process
    RENEWER = auto()  #: renews every lease that the process holds: store/renewer.py
    ASYNCIO_COMMANDS = auto()  #: sends the commands of asyncio code to Redis: locks/asyncio_sender.py
    ASYNCIO_WAITERS = auto()  #: wakes the asyncio tasks that wait for a lock: locks/asyncio_waiters.py
    # In a worker that has no guarded task, until it meets one
    LOOKOUT = auto()  #: asks Redis whether there is work after all: worker/bootstep.py
    # In any other worker
    CLOCK = auto()  #: runs timers, and watches for a hung loop: background/loop.py
    COMMANDS = auto()  #: sends the worker's commands to Redis: background/command_sender.py
    SUBSCRIBER = auto()  #: hears that a call is ready, or that a serial queue's owners change: background/subscriber.py
    STOPPER = auto()  #: stops one body's processes. A signal handler may start it: worker/submission.py
    RUNNER = auto()  #: does work that blocks, such as storing a result: background/blocking_calls.py
    LOOP = auto()  #: takes the place of Celery's event loop, if the worker has none: background/loop.py
    # While Celery reconnects to the broker, worker/bootstep.py also has a standard executor with one thread.
    # In a worker with serial queues
    SERIAL_OWNER = auto()  #: wins those queues, and gives them up: serial/ownership.py
    SERIAL_READER = auto()  #: watches or reads them in the broker: the transports in serial/


#: Under gevent these are greenlets, as Celery's connections and the user's code then belong to the main thread.
_GREENLETS = frozenset({Role.SUBSCRIBER, Role.RUNNER, Role.LOOP})

UNEXPECTED = "celery_lockable met an unexpected error and carries on"

_RESTART_SECONDS = 0.2
#: The longest that exiting waits for a thread to come to rest.
_EXIT_SECONDS = 2

#: For each of our threads that is no greenlet, whether it rests in :meth:`Alarm.wait`.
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


def start(role: Role, target: Callable[[], object]) -> None:
    """Start a thread that does not keep the process alive. Work waits on it, so it starts over if it fails."""
    global _main_hub

    def run() -> None:
        with OWN_CODE.inside() if role is not Role.RUNNER else nullcontext():  # a runner has a gate of its own
            while True:
                try:
                    target()
                    return
                except Exception:
                    logger.exception(UNEXPECTED)
                    pause = time.sleep if role in _GREENLETS else sleep  # our own `sleep` would stop every greenlet
                    pause(_RESTART_SECONDS)

    def run_outside_gevent() -> None:
        thread, resting = _get_ident(), _resting.get()
        resting[thread] = False
        signals.call_receivers.set(call_out)
        try:
            run()
        finally:
            resting.pop(thread, None)

    if _gevent_monkey() and not _is_our_thread():
        _keep_our_threads_off_loggings_locks()
        if (hub := sys.modules["gevent"].get_hub()).main_hub:
            _main_hub = hub
    if role in _GREENLETS:
        # Free-threaded Python would give the thread our context, in which callbacks may be only collected.
        serve, name = partial(Context().run, run), f"celery_lockable {role.name.lower()}"
        _in_the_main_thread_under_gevent(lambda: threading.Thread(target=serve, name=name, daemon=True).start())
    else:
        _original("start_new_thread")(run_outside_gevent, ())


class OnFirstNeed:
    """One thread, which the first call of :meth:`ensure` starts. It takes no lock, as a signal handler may call it."""

    def __init__(self, role: Role, target: Callable[[], object]) -> None:
        self._unstarted = [partial(start, role, target)]

    def ensure(self) -> None:
        try:
            start_it = self._unstarted.pop()
        except IndexError:
            return
        try:
            start_it()
        except RuntimeError:  # the system has no thread to spare, so the next call tries again
            self._unstarted.append(start_it)
            raise


def call_out(work: Callable[[], object]) -> None:
    """Call code that is not ours, such as a signal's receivers. Under gevent, our threads leave that to a greenlet.

    gevent's locks can lose a waiter for good when threads share them, and every log handler has one.
    """

    def call() -> None:
        with OWN_CODE.outside(), FOREIGN_CODE.inside(), closing_connections():
            work()

    _in_the_main_thread_under_gevent(call)


def _in_the_main_thread_under_gevent(work: Callable[[], object]) -> None:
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
    """Under gevent, patch ``logging.Logger`` itself, as our threads run libraries that log, and new loggers appear."""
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
    """Sleep in one of our threads, which must not idle in gevent's ``time.sleep``: see :func:`_await_rest`."""
    with FOREIGN_CODE.outside():
        Alarm().wait(seconds)


@atexit.register
def _await_rest() -> None:
    """At exit, wait for our threads to rest. One that wakes inside gevent's hub then would crash the process."""
    deadline = time.monotonic() + _EXIT_SECONDS
    while _gevent_monkey() and not all(_resting.get().values()) and time.monotonic() < deadline:
        sleep(0.01)


def new_lock() -> _thread.LockType:
    """A lock that blocks the whole thread. Never hold it across I/O: another greenlet could deadlock on it."""
    lock: _thread.LockType = _original("allocate_lock")()
    return lock


class HubLocal:
    """Holds a dict for sockets. A gevent socket belongs to its thread's hub, so under gevent each thread has its own.

    A thread's id will not do as the key: the next thread may get the same one.
    """

    def __init__(self) -> None:
        self._shared: dict[Any, Any] = {}
        self._local = _original("_local")()

    def here(self) -> dict[Any, Any]:
        return vars(self._local) if _gevent_monkey() else self._shared


class Alarm:
    """Lets one operating-system thread sleep until anyone rings. A ring before the wait is not missed."""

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
        was_inside = OWN_CODE.leave()
        try:
            return self._quiet.acquire(timeout=max(timeout, 0))
        finally:
            if was_inside:
                OWN_CODE.enter()
            if ours:
                resting[thread] = False


class Waker:
    """A pipe that any thread or signal handler may use to wake one that waits on sockets."""

    def __init__(self) -> None:
        read, write = os.pipe()
        os.set_blocking(read, False)
        os.set_blocking(write, False)
        self._read, self._write = open(read, "rb", 0), open(write, "wb", 0)  # noqa: SIM115

    def __del__(self) -> None:
        self._read.close()
        self._write.close()

    def fileno(self) -> int:
        return self._read.fileno()

    def wake(self) -> None:
        self._write.write(b"x")

    def clear(self) -> None:
        self._read.read(4096)

    def wait(self, timeout: float, socket: socket | None = None) -> bool:
        """Wait for a wake-up, for ``socket`` or for the timeout. Return whether ``socket`` is readable."""
        poll = select.poll()
        poll.register(self.fileno(), select.POLLIN)
        if socket is not None:
            poll.register(socket.fileno(), select.POLLIN)
        with OWN_CODE.outside():
            ready = {fd for fd, _ in poll.poll(max(timeout, 0) * 1000)}
        if self.fileno() in ready:
            self.clear()
        return bool(ready - {self.fileno()})
