"""Prefork makes a new child only at a moment when none of our threads holds a lock that the child may need.

A child inherits each lock as it was, but not the thread that would free it. Say that our thread is setting up the
result backend's client, which kombu does under a lock. A child that is forked then can never store a result.
Imports, log streams, name lookups and the user's errbacks take locks too.
"""

from __future__ import annotations

import logging
import os
import sys
import threading
from collections import Counter
from time import monotonic
from traceback import walk_stack
from types import FrameType

from celery_lockable.store import native

logger = logging.getLogger(__name__)

#: Patience is counted in looks, so a machine that stalls does not use it up.
_SECONDS_PER_LOOK = 0.006
_MOST_LOOKS = 1500
#: A thread that is seen in one place this often must be waiting for a server. Forks then go ahead for a while.
_LOOKS_FOR_AN_OUTAGE, _OUTAGE_SECONDS = 150, 60
#: How long the forking thread may keep the interpreter to itself, so that no thread moves after the last look.
_SWITCH_SECONDS = 0.25

#: Modules that hold a lock for the whole process. `functools` and kombu do so in `cached_property`.
_LOCKING = frozenset(("importlib", "logging", "functools", "kombu.utils.objects"))
#: Packages that take no lock which a child uses, wherever a thread is in them.
_HARMLESS = frozenset(("celery_lockable", "threading", "queue", "concurrent", "contextlib"))
#: Packages that hold none while they wait for a server, and the functions in which they wait.
_CLIENTS = frozenset(("celery", "kombu", "redis", "amqp", "vine", "ssl"))
_WAITS = frozenset(
    ("_connect", "_read", "_read_from_socket", "_socket_can_read", "read", "read_from_socket", "retry_over_time")
)

#: Where a thread is: each frame's module and function, the innermost first.
Place = tuple[tuple[str, str], ...]


class ForkGuard:
    def __init__(self) -> None:
        self._pid, self._usual_switch_seconds = os.getpid(), sys.getswitchinterval()
        self._is_forking = False
        self._outage_until: dict[Place, float] = {}

    def start(self) -> None:
        os.register_at_fork(before=self.wait_for_threads, after_in_parent=self.let_go, after_in_child=self.let_go)

    def wait_for_threads(self) -> None:
        if os.getpid() != self._pid:  # a task forks, and the worker's threads are not there
            return
        self._is_forking = True
        sys.setswitchinterval(_SWITCH_SECONDS)
        seen: Counter[Place] = Counter()
        for _ in range(_MOST_LOOKS):
            native.sleep(_SECONDS_PER_LOOK)  # before the first look too: a thread may still be on the usual 5 ms timer
            if not (risky := [place for place in _places() if self._is_risky(place)]):
                return
            seen.update(risky)
            for place in risky:
                if seen[place] >= _LOOKS_FOR_AN_OUTAGE:
                    self._outage_until[place] = monotonic() + _OUTAGE_SECONDS
        where = " < ".join(dict.fromkeys(module for module, _ in risky[0]))
        logger.warning("A new pool process starts while a thread may hold a lock, so it may hang. See %s", where)

    def let_go(self) -> None:
        if self._is_forking:
            self._is_forking = False
            sys.setswitchinterval(self._usual_switch_seconds)

    def _is_risky(self, place: Place) -> bool:
        packages = [module.partition(".")[0] for module, _ in place]
        if not _LOCKING.isdisjoint([*packages, *(module for module, _ in place)]):
            return True
        is_at_rest = packages[0] in _HARMLESS or place[0][1] in _WAITS
        if is_at_rest and (_HARMLESS | _CLIENTS).issuperset(packages):
            return False
        return monotonic() > self._outage_until.get(place, 0)


def _places() -> list[Place]:
    """Where each of our other threads is."""
    named = {thread.ident for thread in threading.enumerate() if thread.name.startswith("celery_lockable")}
    ours = (named | native.thread_ids()) - {threading.get_ident()}
    return [_place_of(frame) for thread, frame in sys._current_frames().items() if thread in ours]


def _place_of(frame: FrameType) -> Place:
    return tuple((each.f_globals.get("__name__", ""), each.f_code.co_name) for each, _ in walk_stack(frame))
