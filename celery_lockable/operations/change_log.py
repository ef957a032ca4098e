"""Makes each of the dashboard's changes once and in the background, and keeps its progress and outcome in Redis."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic, sleep
from typing import NamedTuple

from celery_lockable import runtime, text
from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError
from celery_lockable.operations.purging import Progress
from celery_lockable.store import Store
from celery_lockable.store.failures import describe
from celery_lockable.store.lease import millis, new_token

#: Seconds for which a record is kept. That is far longer than a form is valid, so no form can be used twice.
_KEPT_FOR = 86400
_MOST_KEPT, _MOST_RECENT = 1000, 50
#: Seconds between two reports of a change that is under way.
_REPORT_EVERY = 0.5
#: Seconds for which an outcome is offered to a Redis that is down.
_KEEP_TRYING = 120
#: A change counts as interrupted once it has not reported for a lease, or for this many seconds if that is longer.
_LEAST_SILENCE = 5


class Outcome(NamedTuple):
    """How a change ended."""

    sentence: str
    state: str = "done"  #: or "unchanged", or "failed"


#: Makes a change.
Work = Callable[[Progress], Outcome]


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


def start_change(
    app: App, change_id: str, title: str, subject: str, work: Work, on_end: Callable[[str], object]
) -> threading.Thread | None:
    """Run ``work`` in a thread. Return another, which reports on it and ends once Redis has been given the outcome.

    If any process has begun a change with this id, do nothing and return None.
    """
    store, outcome = runtime.store_for(app), Future[Outcome]()
    # The token tells this process from another that was given the same form.
    record: dict[str, object] = {"id": change_id, "token": new_token(), "title": title, "subject": subject}
    record.update(state="running", outcome="", count=0)

    def run() -> None:
        try:
            outcome.set_result(work(lambda count: record.update(count=count)))
        except BaseException as error:
            outcome.set_result(outcome_of_error(error))

    def report() -> None:
        while not wait([outcome], _REPORT_EVERY).done:
            with suppress(LockableError):
                _write(store, record)
        record.update(outcome=outcome.result().sentence, state=outcome.result().state)
        on_end(outcome.result().sentence)
        deadline = monotonic() + _KEEP_TRYING
        while monotonic() < deadline:
            with suppress(LockableError):
                _write(store, record)
                return
            sleep(_REPORT_EVERY)

    if not _write(store, record):
        return None
    threading.Thread(target=run, name="lockable-web-change", daemon=True).start()
    reporter = threading.Thread(target=report, name="lockable-web-report", daemon=True)
    reporter.start()
    return reporter


def outcome_of_error(error: BaseException) -> Outcome:
    cause = str(error) if isinstance(error, LockableError) else f"{type(error).__name__}: {describe(error)}"
    return Outcome(f"That failed, or is unfinished. {text.line(cause):.600}", "failed")


def find_change(app: App, change_id: str) -> ChangeInfo | None:
    return next(iter(_read(app, change_id)), None) if change_id else None


def recent_changes(app: App) -> list[ChangeInfo]:
    """List the changes that have reported last, newest first."""
    return sorted(_read(app, ""), key=lambda change: change.age)


def latest(app: App) -> list[bytes | None]:
    """Return two values that are cheap to read. One is new whenever a change has begun, and one when it has ended."""
    store = runtime.store_for(app)
    return store.server.execute(("GET", store.keys.changes.last_begun), ("GET", store.keys.changes.last_ended))


def _write(store: Store, record: dict[str, object]) -> bool:
    """Store the record. Return False if another process has begun this change."""
    arguments = (str(record["id"]), json.dumps(record), millis(_KEPT_FOR), _MOST_KEPT)
    return bool(store.server.run("changes/write", store.keys.changes, *arguments))


def _read(app: App, change_id: str) -> list[ChangeInfo]:
    store, found = runtime.store_for(app), []
    now, *records = store.server.run("changes/read", store.keys.changes, change_id, _MOST_RECENT)
    for record in map(json.loads, records):
        age, last_heard = (max(now - record.pop(name), 0) / 1000 for name in ("began_at", "written_at"))
        if record["state"] == "running" and last_heard > max(store.settings.lease, _LEAST_SILENCE):
            record["state"] = "interrupted"
        del record["token"]
        found.append(ChangeInfo(**record, age=age, last_heard=last_heard))
    return found
