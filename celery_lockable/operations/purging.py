"""Revokes calls that have not started: one call, a lane's calls, a run limit's, or those that match patterns."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from threading import Event
from time import monotonic, sleep

from celery_lockable import runtime, text, values
from celery_lockable.calls.cancel import cancel as cancel_call
from celery_lockable.compat.django_connections import closing_connections
from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError, LockableError
from celery_lockable.limits.call_notes import all_delayed
from celery_lockable.model.header import MalformedHeader
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.operations.call_info import WAITING_KINDS
from celery_lockable.operations.lane_info import read_lane, view_lane
from celery_lockable.operations.limit_info import groups_that_need, limit, title_of
from celery_lockable.operations.patterns import CallFilter, read_task_id
from celery_lockable.operations.scheduler_survey import ids_in, pages_of_hash, read_calls
from celery_lockable.scheduled_calls import chores
from celery_lockable.scheduler import Handed, Scheduler
from celery_lockable.store import Store
from celery_lockable.store.commands import BlockingCall, Command, Conversation
from celery_lockable.store.failures import describe
from celery_lockable.store.lease import new_token

logger = logging.getLogger(__name__)

#: A function that is given the number of calls that a long change has dealt with so far.
Progress = Callable[[int], object]

#: The most calls that one script ends. Redis serves nobody else meanwhile.
_AT_ONCE = 10


@closing_connections()
def cancel(app: App, task_id: str) -> bool:
    """Cancel a call, and return True if it will never run. If it has started or is unknown, change nothing."""
    task_id, won = read_task_id(task_id), Event()
    try:
        cancelled = cancel_call(app, runtime.store_for(app), task_id, new_token(), won.set)
    except Exception as error:
        if not won.is_set():
            raise
        raise LockableError(
            f"Task {task_id!r} is cancelled and will never run, but its result is not yet recorded; a worker does that "
            f"once the result backend answers. {type(error).__name__}: {describe(error)}"
        ) from error
    if cancelled:
        logger.info("Cancelled task %r", task_id)
    return cancelled


@closing_connections()
def purge(
    app: App,
    key: str | None = None,
    *,
    task: str | None = None,
    lane: str | None = None,
    on_progress: Progress | None = None,
    kind: str = "lane",
) -> int:
    """Revoke the calls that wait in the lane ``key`` now, and return how many. Those that only need a worker still run.

    With another ``kind``, revoke the calls that wait for the run limit of that name. In place of ``key``, ``task`` and
    ``lane`` are patterns, and every call that matches them is revoked unless it has started.
    If this is interrupted, call it again. ``on_progress`` is given the count so far, after each call.
    """
    store, kind, chosen = runtime.store_for(app), values.choice(kind, "kind", WAITING_KINDS), CallFilter(task, lane)
    if key is None:
        chosen.require("purge", "a key")
    if chosen and (key is not None or kind != "lane"):
        raise ConfigurationError("purge takes a key, which is literal, or the patterns task and lane, but not both")
    if key is None:
        what, revoked = str(chosen), _purge_matching(app, store, chosen)
    elif kind == "lane":
        name = view_lane(app, key).info.key
        what, revoked = f"the {title_of(kind, name)}", _purge(app, store, _ids_in_lane(store, name), name)
    else:
        name = values.key(key, "the name")
        what, revoked = f"the {title_of(kind, name)}", _purge(app, store, _ids_at_limit(store, kind, name))
    with closing(revoked):
        count = add_up(revoked, on_progress, f"The purge of {what}", "purge it")
    logger.info("Purged %d calls from %s", count, what)
    return count


def count_purgeable(
    app: App, key: str | None = None, *, task: str | None = None, lane: str | None = None, kind: str = "lane"
) -> int:
    """Count the calls that :func:`purge` would revoke. For patterns, this reads every waiting call."""
    store, chosen = runtime.store_for(app), CallFilter(task, lane)
    if key is None:
        stored = {call for page in _matching_ids(store, chosen) for call in page}
        return len(stored) + sum(1 for _ in _matching_delayed(store, chosen))
    if kind == "lane":
        return view_lane(app, key).info.purgeable + count_batches_not_yet_due(app, key)
    return limit(app, kind, key).waiting


def count_batches_not_yet_due(app: App, lane: str) -> int:
    """Count the batches that have yet to enter this lane. A purge of the lane revokes them too."""
    return len(_batches_not_yet_due(runtime.store_for(app), lane))


def add_up(counts: Iterable[int], on_progress: Progress | None, change: str, how_to_repeat: str) -> int:
    """Make a long change, which yields how many calls each of its steps has dealt with, and return their sum."""
    total = 0
    try:
        for count in counts:
            total += count
            if on_progress:
                on_progress(total)
    except Exception as error:
        raise LockableError(
            f"{change} stopped after {text.plural(total, 'call')}; {how_to_repeat} again to finish. "
            f"{type(error).__name__}: {describe(error)}"
        ) from error
    return total


def _ids_in_lane(store: Store, name: str) -> Iterator[list[str]]:
    """Yield the lane's calls. Those with a slot come last, as ending one would let a parked call start."""
    yield _batches_not_yet_due(store, name)
    yield [call.id for call in store.run(read_lane(store, name)).bursts]
    for kind in ("purged", "parked", "slots"):
        yield from ids_in(store, kind, name)


def _batches_not_yet_due(store: Store, lane: str) -> list[str]:
    """Find the batches that will enter this lane. The lane does not know them, so this reads all open batches."""
    ids = {call.decode() for page in pages_of_hash(store, "batches") for call in page.values()}
    return [call.id for call in read_calls(store, ids) if call.lane == lane and call.why == "batch"]


def _ids_at_limit(store: Store, kind: str, name: str) -> Iterator[list[str]]:
    for group in groups_that_need(store, kind, name):
        yield from ids_in(store, "group", group.name)


def _matching_ids(store: Store, chosen: CallFilter) -> Iterator[list[str]]:
    """Yield the calls that match and have not started. Those with a slot come last, as in a lane."""
    for with_slots in (False, True):
        for page in pages_of_hash(store, "calls"):
            yield [call.decode() for call, record in page.items() if _is_purgeable(record, chosen, with_slots)]


def _is_purgeable(stored: bytes, chosen: CallFilter, with_slots: bool) -> bool:
    try:
        record = json.loads(stored)
    except ValueError:  # the scheduler sets such a record aside
        return False
    return (
        isinstance(record, dict)
        and chosen.matches(record["task"], record.get("lane"), record.get("burst"))
        and record["state"] != "running"
        and (record["state"] != "ending" or record.get("why") == "purged")
        and not record.get("has_no_message")
        and (with_slots or not record.get("has_slot"))
    )


def _matching_delayed(store: Store, chosen: CallFilter) -> Iterator[str]:
    """Yield the task ids of the matching calls that a worker keeps until their ETA."""
    for task_id, call in all_delayed(store):
        if chosen.matches(call.task, call.lane if call.has_lane else None):
            yield task_id


def _purge_matching(app: App, store: Store, chosen: CallFilter) -> Generator[int, None, None]:
    for task_id in _matching_delayed(store, chosen):
        if cancel_call(app, store, task_id, new_token()):
            yield 1
    yield from _purge(app, store, _matching_ids(store, chosen))


def _purge(app: App, store: Store, found: Iterable[list[str]], lane: str | None = None) -> Generator[int, None, None]:
    """End the calls, and yield 1 as each is recorded as revoked.

    Only one process records a call. If another has some, wait for those, as it may have died.
    """
    scheduler = Scheduler(store)
    before, left = store.run(scheduler.time_of_sending()), dict[str, None]()

    def purge_some(ids: list[str]) -> Iterator[int]:
        while ids:
            answer = store.run(scheduler.purge(ids[:_AT_ONCE], before, lane))
            yield from _record(app, store, answer.handed)
            again = list(answer.left) if answer.handed else []  # they may only have been too large for one reply
            left.update(dict.fromkeys(() if again else answer.left))
            ids = again + ids[_AT_ONCE:]

    for ids in found:
        yield from purge_some(ids)
    deadline = monotonic() + store.settings.lease + 1
    while left and monotonic() < deadline:
        sleep(0.05)
        ids = list(left)
        left.clear()
        yield from purge_some(ids)


def _record(app: App, store: Store, endings: list[Handed]) -> Iterator[int]:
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
                yield 1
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
