"""Makes a change, such as a purge, once and in the background, and reports on it to every process that asks."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from time import monotonic, sleep
from typing import NamedTuple

from celery_lockable import runtime, text
from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError
from celery_lockable.operations import change_log
from celery_lockable.operations.change_log import ChangeRecord
from celery_lockable.store import Store
from celery_lockable.store.failures import describe
from celery_lockable.store.lease import new_token

#: Seconds between two reports of a change that is under way.
_REPORT_EVERY = 0.5
#: Seconds for which an outcome is offered to a Redis that is down.
_KEEP_TRYING = 120
#: A change counts as interrupted once it has not reported for a lease, or for this many seconds if that is longer.
_LEAST_SILENCE = 5
_MOST_RECENT = 50


class Outcome(NamedTuple):
    """How a change ended."""

    sentence: str
    state: str = "done"  #: or "unchanged", or "failed"


#: Makes a change. It is given a function, which it may call with the number of calls that it has dealt with so far.
Work = Callable[[Callable[[int], object]], Outcome]


@dataclass(frozen=True)
class ChangeInfo:
    """One change that is under way, or has ended in the last day."""

    id: str
    title: str  #: such as "purge the lane 'a'"
    subject: str  #: what it changes, such as "lane:a"
    state: str  #: "running", "interrupted" if its process has gone silent, or the state of its ``Outcome``
    outcome: str  #: a sentence, once it has ended
    count: int  #: the calls that it has dealt with
    age: float  #: seconds since it began
    last_heard: float  #: seconds since it ended, or last reported


class Latest(NamedTuple):
    """Two texts. One is new whenever a change has begun, and the other whenever a change has ended."""

    begun: str | None
    ended: str | None


def start_change(
    app: App, change_id: str, title: str, subject: str, work: Work, on_end: Callable[[Outcome], object]
) -> Future[None] | None:
    """Run ``work`` in a thread, and return a future that is done once Redis has been given the outcome.

    If any process has begun a change with this id, do nothing and return None.
    """
    store, record = runtime.store_for(app), ChangeRecord(change_id, new_token(), title, subject)
    if not store.run(change_log.write(store, record)):
        return None
    return _Change(store, record).start(work, on_end)


def find_change(app: App, change_id: str) -> ChangeInfo | None:
    return next(iter(_read(app, change_id)), None) if change_id else None


def recent_changes(app: App) -> list[ChangeInfo]:
    """List the changes that have reported last, newest first."""
    return sorted(_read(app, ""), key=lambda change: change.age)


def latest(app: App) -> Latest:
    """Tell cheaply whether any change has begun or ended since this was last asked."""
    return Latest(*change_log.last_tokens(runtime.store_for(app)))


def outcome_of_error(error: BaseException) -> Outcome:
    cause = str(error) if isinstance(error, LockableError) else f"{type(error).__name__}: {describe(error)}"
    return Outcome(f"That failed, or is unfinished. {text.line(cause):.600}", "failed")


class _Change:
    """A change that this process makes. One thread works and another reports, as the work may block for long."""

    def __init__(self, store: Store, record: ChangeRecord) -> None:
        self._store, self._record = store, record
        self._outcome: Future[Outcome] = Future()
        self._reported: Future[None] = Future()

    def start(self, work: Work, on_end: Callable[[Outcome], object]) -> Future[None]:
        threading.Thread(target=self._work, args=(work,), name="lockable-web-change", daemon=True).start()
        threading.Thread(target=self._report, args=(on_end,), name="lockable-web-report", daemon=True).start()
        return self._reported

    def _work(self, work: Work) -> None:
        try:
            self._outcome.set_result(work(self._note_count))
        except BaseException as error:
            self._outcome.set_result(outcome_of_error(error))

    def _note_count(self, count: int) -> None:
        self._record = replace(self._record, count=count)

    def _report(self, on_end: Callable[[Outcome], object]) -> None:
        while not wait([self._outcome], _REPORT_EVERY).done:
            self._write()
        outcome, deadline = self._outcome.result(), monotonic() + _KEEP_TRYING
        self._record = replace(self._record, state=outcome.state, outcome=outcome.sentence)
        on_end(outcome)
        while not self._write() and monotonic() < deadline:
            sleep(_REPORT_EVERY)
        self._reported.set_result(None)

    def _write(self) -> bool:
        """Report to Redis, and return whether it answered."""
        with suppress(LockableError):
            self._store.run(change_log.write(self._store, self._record))
            return True
        return False


def _read(app: App, change_id: str) -> list[ChangeInfo]:
    store, found = runtime.store_for(app), []
    for it, age, last_heard in store.run(change_log.read(store, change_id, _MOST_RECENT)):
        is_silent = it.state == "running" and last_heard > max(store.settings.lease, _LEAST_SILENCE)
        state = "interrupted" if is_silent else it.state
        found.append(ChangeInfo(it.id, it.title, it.subject, state, it.outcome, it.count, age, last_heard))
    return found
