"""Revoking many waiting calls at once: those of one lane, those at one run limit, or those that match patterns."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from time import monotonic, sleep

from celery_lockable import runtime, text, values
from celery_lockable.calls.cancel import cancel
from celery_lockable.compat.django_connections import closing_connections
from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError, LockableError
from celery_lockable.limits.call_notes import all_delayed
from celery_lockable.model.header import MalformedHeader
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.operations.backlog import KINDS
from celery_lockable.operations.lanes import lane as find_lane
from celery_lockable.operations.limits import groups_that_need, title_of
from celery_lockable.operations.patterns import CallFilter
from celery_lockable.scheduled_calls import chores
from celery_lockable.scheduler import Handed, Scheduler, scheduler_survey
from celery_lockable.store import Store
from celery_lockable.store.commands import BlockingCall, Command, Conversation
from celery_lockable.store.failures import describe
from celery_lockable.store.lease import new_token

logger = logging.getLogger(__name__)

#: The most calls that one script ends. Redis serves nobody else meanwhile.
_AT_ONCE = 10


@closing_connections()
def purge(
    app: App,
    key: str | None = None,
    *,
    task: str | None = None,
    lane: str | None = None,
    on_progress: Callable[[int], object] | None = None,
    kind: str = "lane",
) -> int:
    """Revoke the calls that wait in the lane ``key`` now, and return how many. Those that only need a worker still run.

    With another ``kind``, revoke the calls that wait for the run limit of that name. In place of ``key``, ``task`` and
    ``lane`` are patterns, and every call that matches them is revoked unless it has started.
    If this is interrupted, call it again. ``on_progress`` is given the count so far, after each call.
    """
    store, kind, chosen, count = runtime.store_for(app), values.choice(kind, "kind", KINDS), CallFilter(task, lane), 0
    if key is None:
        chosen.require("purge", "a key")
    if chosen and (key is not None or kind != "lane"):
        raise ConfigurationError("purge takes a key, which is literal, or the patterns task and lane, but not both")
    if key is None:
        what, revoked = str(chosen), _purge_matching(app, store, chosen)
    elif kind == "lane":
        name = find_lane(app, key).key
        what, revoked = f"the {title_of(kind, name)}", _purge(app, store, _ids_in_lane(store, name), name)
    else:
        name = values.key(key, "the name")
        what, revoked = f"the {title_of(kind, name)}", _purge(app, store, _ids_at_limit(store, kind, name))
    try:
        for count, _ in enumerate(revoked, 1):
            if on_progress:
                on_progress(count)
    except Exception as error:
        raise LockableError(
            f"The purge of {what} stopped after {text.plural(count, 'call')}; purge it again to finish. "
            f"{type(error).__name__}: {describe(error)}"
        ) from error
    finally:
        revoked.close()
    logger.info("Purged %d calls from %s", count, what)
    return count


def count_matching(app: App, *, task: str | None = None, lane: str | None = None) -> int:
    """Count the calls that a purge by these patterns would revoke. It reads every waiting call."""
    store, chosen = runtime.store_for(app), CallFilter(task, lane)
    stored = {call for page in _matching_ids(store, chosen) for call in page}
    return len(stored) + sum(1 for _ in _matching_delayed(store, chosen))


def _ids_in_lane(store: Store, name: str) -> Iterator[list[str]]:
    """Yield the lane's calls. Those with a slot come last, as ending one would let a parked call start."""
    yield [call.id for call in store.run(scheduler_survey.read_lane(store, name)).bursts]
    for kind in ("purged", "parked", "slots"):
        yield from scheduler_survey.ids_in(store, kind, name)


def _ids_at_limit(store: Store, kind: str, name: str) -> Iterator[list[str]]:
    for group in groups_that_need(store, kind, name):
        yield from scheduler_survey.ids_in(store, "group", group.name)


def _matching_ids(store: Store, chosen: CallFilter) -> Iterator[list[str]]:
    """Yield the calls that match and have not started. Those with a slot come last, as in a lane."""
    for with_slots in (False, True):
        for page in scheduler_survey.all_records(store):
            yield [
                call
                for call, record in page.items()
                if chosen.matches(record["task"], record.get("lane"), record.get("burst"))
                if record["state"] != "running" and (record["state"] != "ending" or record.get("why") == "purged")
                if not record.get("has_no_message") and (with_slots or not record.get("has_slot"))
            ]


def _matching_delayed(store: Store, chosen: CallFilter) -> Iterator[str]:
    """Yield the task ids of the matching calls that a worker keeps until their ETA."""
    for task_id, call in all_delayed(store):
        if chosen.matches(call.task, call.lane if call.has_lane else None):
            yield task_id


def _purge_matching(app: App, store: Store, chosen: CallFilter) -> Generator[None, None, None]:
    for task_id in _matching_delayed(store, chosen):
        if cancel(app, store, task_id, new_token()):
            yield
    yield from _purge(app, store, _matching_ids(store, chosen))


def _purge(app: App, store: Store, pages: Iterable[list[str]], lane: str | None = None) -> Generator[None, None, None]:
    """End the calls, and yield as each is recorded as revoked.

    Only one process records a call. If another has some, wait for those, as it may have died.
    """
    scheduler = Scheduler(store)
    before, left = store.run(scheduler.time_of_sending()), dict[str, None]()

    def purge_some(ids: list[str]) -> Iterator[None]:
        while ids:
            answer = store.run(scheduler.purge(ids[:_AT_ONCE], before, lane))
            yield from _record(app, store, answer.handed)
            again = list(answer.left) if answer.handed else []  # they may only have been too large for one reply
            left.update(dict.fromkeys(() if again else answer.left))
            ids = again + ids[_AT_ONCE:]

    for ids in pages:
        yield from purge_some(ids)
    deadline = monotonic() + store.settings.lease + 1
    while left and monotonic() < deadline:
        sleep(0.05)
        ids = list(left)
        left.clear()
        yield from purge_some(ids)


def _record(app: App, store: Store, endings: list[Handed]) -> Iterator[None]:
    """Record the endings. If anything interrupts that, leave the rest to a worker or the next purge at once.

    Their commands to Redis are sent together. So after a kill some are recorded again, which changes nothing. That is
    not true of an errback, so a call that has one is reported as recorded at once.
    """
    recordings, recorded = [Conversation(chores.record(app, store, chore)) for chore in endings], 0
    try:
        _send_together(store, recordings)
        for chore, recording in zip(endings, recordings, strict=True):
            while isinstance(recording.awaited, BlockingCall):
                recording.answer(recording.awaited.do())
            recorded += 1
            if _may_call_errbacks(app, chore):
                _send_together(store, [recording])
            if chore.why == "purged":
                yield
        _send_together(store, recordings)
    finally:
        with suppress(LockableError):
            _send_together(store, recordings[:recorded])
            store.run_all([Scheduler(store).chore_done(chore, failed=True) for chore in endings[recorded:]])


def _send_together(store: Store, recordings: list[Conversation[None]]) -> None:
    """Answer the commands that these await, a round trip at a time, until each is over or needs the result backend."""
    while commands := {it: it.awaited for it in recordings if isinstance(it.awaited, Command)}:
        for recording, reply in zip(commands, store.server.send_all(list(commands.values())), strict=True):
            recording.answer(reply)


def _may_call_errbacks(app: App, chore: Handed) -> bool:
    with suppress(MalformedHeader):
        request = StoredMessage.decode(chore.message).request(app)
        return bool(request.errbacks or request.chord or request.chain)
    return False
