"""Prefork makes a new child only at a moment when none of our threads holds a lock that the child may need.

A child inherits each lock as it was, but not the thread that would free it. Say that our thread is setting up the
result backend's client, which kombu does under a lock. A child that is forked then can never store a result.
Imports, log streams, name lookups and the user's errbacks take locks too.

So the fork looks at each thread's stack, again and again, until all are in safe places.
"""

from __future__ import annotations

import gc
import logging
import math
import os
import sys
import threading
from collections import Counter
from time import monotonic
from traceback import walk_stack
from types import FrameType

from celery_lockable.compat.django_connections import close_pools
from celery_lockable.store import native

logger = logging.getLogger(__name__)

#: Python lets a waiting thread interrupt the running one after 5 ms: its switch interval. Each pause outlasts that.
_SECONDS_PER_LOOK = 0.006
#: The switch interval just before a fork. It is long, so that no other thread runs between the last look and the fork.
_SWITCH_SECONDS = 0.25
_LONGEST_WAIT = 10
#: The fork stops waiting for a function call that it has seen this many times, as that call probably awaits a server.
#: We count looks, not seconds, so that the fork does not give up early on a machine that stalls.
_LOOKS_IN_A_CLIENT, _LOOKS_IN_UNKNOWN_CODE = 10, 150

#: Modules that hold a lock for the whole process. `functools` and kombu do so in `cached_property`.
_LOCKING = frozenset(("importlib", "logging", "functools", "kombu.utils.objects"))
#: Packages that take no lock which a child uses.
_HARMLESS = frozenset(("celery_lockable", "threading", "queue", "concurrent", "contextlib"))
#: Packages that hold no such lock while they wait for a server, and the usual functions in which they wait.
_CLIENTS = frozenset(("celery", "kombu", "redis", "amqp", "vine", "socket", "ssl"))
_WAITS = frozenset(("_read", "_read_from_socket", "_socket_can_read", "read", "read_from_socket"))

_fork_is_waiting = False


def make_way() -> None:
    """Pause while a fork waits. Threads call this between jobs, or one with many jobs would never be safe."""
    while _fork_is_waiting:
        native.sleep(_SECONDS_PER_LOOK)


class ForkGuard:
    def __init__(self) -> None:
        self._pid, self._usual_switch_seconds = os.getpid(), sys.getswitchinterval()
        #: How often each call that is still under way has been seen. So a call that hangs delays only one fork.
        self._looks: Counter[FrameType] = Counter()
        #: The calls that the last look found in the way.
        self._risky: list[FrameType] = []

    def start(self) -> None:
        os.register_at_fork(before=self.wait_for_threads, after_in_parent=self.let_go, after_in_child=self.let_go)

    def wait_for_threads(self) -> None:
        global _fork_is_waiting
        if os.getpid() != self._pid:  # a task forks, and the worker's threads are not there
            return
        _fork_is_waiting, deadline = True, monotonic() + _LONGEST_WAIT
        risky = self._look()
        while monotonic() < deadline:
            # Lengthen the interval only once all threads seem safe. Otherwise a busy thread would delay every look.
            sys.setswitchinterval(self._usual_switch_seconds if risky else _SWITCH_SECONDS)
            native.sleep(_SECONDS_PER_LOOK)
            was_risky, risky = risky, self._look()
            if not (was_risky or risky):
                if not close_pools():
                    return
                risky = self._look()  # other threads have run meanwhile
        if risky:
            where = " < ".join(dict.fromkeys(_module_of(frame) for frame, _ in walk_stack(risky[0])))
            logger.warning("A new pool process starts while a thread may hold a lock, so it may hang. See %s", where)

    def let_go(self) -> None:
        global _fork_is_waiting
        if _fork_is_waiting:
            _fork_is_waiting = False
            sys.setswitchinterval(self._usual_switch_seconds)

    def _look(self) -> list[FrameType]:
        """The calls that are in the way."""
        patience = dict(map(_patience_with, _stacks()))
        # Callbacks in several threads may queue for one lock. So when a long call ends, the others get their time anew.
        if any(call not in patience and self._looks[call] > _LOOKS_IN_A_CLIENT for call in self._risky):
            for call in self._risky:
                self._looks[call] = 0
        self._looks = Counter({call: self._looks[call] + 1 for call, looks in patience.items() if looks})
        self._risky = [call for call, seen in self._looks.items() if seen <= patience[call]]
        return self._risky


def _patience_with(stack: list[FrameType]) -> tuple[FrameType, float]:
    """The call that a thread is busy with, and for how many looks a fork waits for that call."""
    innermost = stack[0]
    if any(_module_of(frame) in _LOCKING or _package_of(frame) in _LOCKING for frame in stack):
        return innermost, math.inf
    if unknown := [frame for frame in stack if _package_of(frame) not in _HARMLESS | _CLIENTS]:
        return unknown[-1], _LOOKS_IN_UNKNOWN_CODE
    is_at_rest = _package_of(innermost) in _HARMLESS or innermost.f_code.co_name in _WAITS
    return innermost, 0 if is_at_rest else _LOOKS_IN_A_CLIENT


def _stacks() -> list[list[FrameType]]:
    """The frames of each of our other threads, the innermost first."""
    named = {thread.ident for thread in threading.enumerate() if thread.name.startswith("celery_lockable")}
    ours = (named | native.thread_ids()) - {threading.get_ident()}
    was_collecting = gc.isenabled()
    gc.disable()  # Python 3.11 can deadlock if it collects garbage inside `_current_frames` (CPython issue 106883)
    try:
        return [_from_our_code_on(frame) for thread, frame in sys._current_frames().items() if thread in ours]
    finally:
        if was_collecting:
            gc.enable()


def _from_our_code_on(innermost: FrameType) -> list[FrameType]:
    """Leave out what started the thread, as tools such as Sentry wrap that."""
    stack = [frame for frame, _ in walk_stack(innermost)]
    ours = [index for index, frame in enumerate(stack) if _package_of(frame) == "celery_lockable"]
    return stack[: ours[-1] + 1] if ours else stack


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _package_of(frame: FrameType) -> str:
    return _module_of(frame).partition(".")[0]
