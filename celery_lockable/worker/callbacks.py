"""The threads that run ``on_locked`` and errbacks in the worker's main process, so that no ending waits for them.

Each callback has its own threads, which start when they are needed. So a slow one delays only its own later calls.
"""

from __future__ import annotations

import logging
import queue
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context
from functools import partial

from celery_lockable.compat.django_connections import closing_connections
from celery_lockable.outcome import Callback, collecting_callbacks
from celery_lockable.store import native
from celery_lockable.worker import forks

logger = logging.getLogger(__name__)

#: For each callback. There are few, as each may hold a connection to the user's database.
_MOST_THREADS = 8
_IDLE_SECONDS = 10


@contextmanager
def background_job() -> Iterator[list[Callback]]:
    """Surround each job of a worker's thread that may reach the result backend.

    The job's callbacks are collected, and started at its end. A job may take them out, to :func:`start` them itself.
    """
    forks.make_way()
    with closing_connections(), collecting_callbacks() as callbacks:
        try:
            yield callbacks
        finally:
            if callbacks:
                start(callbacks, then=lambda: None)


def start(callbacks: Sequence[Callback], then: Callable[[], object]) -> None:
    """In another thread, call these in order, and ``then`` after them."""
    names = tuple(callback.name for callback in callbacks)
    with _mutex:
        threads = _by_names.get(names) or _by_names.setdefault(names, _Threads(names))
        threads.unfinished += 1
        needs_one_more = threads.count < min(threads.unfinished, _MOST_THREADS)
        threads.count += needs_one_more
    threads.jobs.put(partial(_call, tuple(callbacks), then))
    if needs_one_more:
        threads.add_one()


def are_backed_up() -> bool:
    """Whether any callback waits for a thread."""
    return any(threads.unfinished > threads.count for threads in _by_names.copy().values())


def _call(callbacks: Sequence[Callback], then: Callable[[], object]) -> None:
    for callback in callbacks:
        forks.make_way()
        try:
            with closing_connections():
                callback.call()
        except (Exception, SystemExit):
            logger.exception("The callback %s failed", callback.name)
    with closing_connections():
        then()


class _Threads:
    """Those of one callback. Under gevent they are greenlets."""

    def __init__(self, names: Hashable) -> None:
        self._names = names
        self.jobs: queue.Queue[Callable[[], None]] = queue.Queue()
        self.count = self.unfinished = 0

    def add_one(self) -> None:
        try:
            # Free-threaded Python would give the thread this context, in which callbacks are only collected.
            serve = partial(Context().run, self._serve)
            threading.Thread(target=serve, name="celery_lockable callbacks", daemon=True).start()
        except RuntimeError as error:
            logger.error("Could not start a thread, so a callback waits for the next one: %s", error)
            with _mutex:
                self.count -= 1

    def _serve(self) -> None:
        while True:
            try:
                job = self.jobs.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                if self._may_end():
                    return
            else:
                job()
                with _mutex:
                    self.unfinished -= 1

    def _may_end(self) -> bool:
        with _mutex:
            if is_spare := self.count > self.unfinished:
                self.count -= 1
                if not self.count:
                    del _by_names[self._names]
            return is_spare


_by_names: dict[Hashable, _Threads] = {}
#: Guards ``_by_names``, and the counts of each.
_mutex = native.new_lock()
