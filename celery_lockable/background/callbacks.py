"""Runs ``on_locked`` and errbacks in the worker's main process, in threads apart from those that record endings.

Each callback has its own runner. So a slow one delays only its own later calls.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from celery_lockable.background.runners import Runner
from celery_lockable.compat.django_connections import closing_connections
from celery_lockable.outcome import Callback, collecting_callbacks

logger = logging.getLogger(__name__)

#: The most threads for one callback. There are few, as each thread may hold a connection to the user's database.
_MOST_THREADS = 8

_runners: dict[Hashable, Runner] = {}


@contextmanager
def background_job() -> Iterator[list[Callback]]:
    """Collect the callbacks that a block of work triggers, and start them when the block ends.

    Use it around all work in a worker's thread that may reach the result backend. The work may take the callbacks out
    of the list, to :func:`start` them itself.
    """
    with closing_connections(), collecting_callbacks() as callbacks:
        try:
            yield callbacks
        finally:
            if callbacks:
                start(callbacks, then=lambda: None)


def start(callbacks: Sequence[Callback], then: Callable[[], object]) -> None:
    """Call the callbacks in order in another thread, and ``then`` after them."""
    names = tuple(callback.name for callback in callbacks)
    runner = _runners.get(names) or _runners.setdefault(names, Runner(_MOST_THREADS))
    runner.submit(partial(_call, tuple(callbacks), then))


def are_backed_up() -> bool:
    """Whether any callback waits for a thread."""
    return any(runner.is_backed_up for runner in _runners.copy().values())


def _call(callbacks: Sequence[Callback], then: Callable[[], object]) -> None:
    for callback in callbacks:
        try:
            with closing_connections():
                callback.call()
        except (Exception, SystemExit):
            logger.exception("The callback %s failed", callback.name)
    with closing_connections():
        then()
