"""Listing, replaying and discarding the failed calls that ``keep_failed`` has kept."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice

from celery import states

from celery_lockable import runtime, text, values
from celery_lockable.compat.django_connections import closing_connections
from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.operations.calls import CallInfo, describe_kept, read_task_id
from celery_lockable.operations.finding import Finding
from celery_lockable.operations.patterns import CallFilter
from celery_lockable.operations.results import ResultsLock, forget_failure, has_succeeded_since
from celery_lockable.outcome import stored_state
from celery_lockable.scheduled_calls import chores
from celery_lockable.scheduler import Scheduler, failed_calls
from celery_lockable.scheduler.failed_calls import KeptCall
from celery_lockable.store import Store
from celery_lockable.store.failures import describe

logger = logging.getLogger(__name__)

Progress = Callable[[int], object]


def failed(
    app: App, *, task: str | None = None, lane: str | None = None, offset: int = 0, limit: int = 100
) -> list[CallInfo]:
    """List the failed calls that are kept, oldest call first. ``task`` and ``lane`` are patterns."""
    offset, limit = values.count(offset, "offset", least=0), values.count(limit, "limit")
    calls = chain.from_iterable(_pages(runtime.store_for(app), None, CallFilter(task, lane)))
    return [describe_kept(call) for call in islice(calls, offset, offset + limit)]


def count_failed(app: App, task_id: str | None = None, *, task: str | None = None, lane: str | None = None) -> int:
    """Count the kept calls. Without a filter, this costs the same however many there are."""
    store, chosen = runtime.store_for(app), CallFilter(task, lane)
    if task_id is None and not chosen:
        return failed_calls.count(store)
    return sum(map(len, _pages(store, task_id, chosen)))


@closing_connections()
def replay(
    app: App,
    task_id: str | None = None,
    *,
    task: str | None = None,
    lane: str | None = None,
    on_progress: Progress | None = None,
) -> int:
    """Send failed calls again, under their own ids and with fresh retries. Return how many.

    In a lane they go first, in their old order. A call that is replayed twice runs once. If this is interrupted, call
    it again. ``on_progress`` is given the count so far.
    """
    paused: set[str] = set()
    count = _change(app, "replay", partial(_replay_page, paused=paused), task_id, CallFilter(task, lane), on_progress)
    if paused:
        lanes = f"{text.plural(len(paused), 'paused lane')}, such as {min(paused)!r}"
        logger.warning("Replayed calls wait in %s. They will not run before `resume --lane`.", lanes)
    return count


def discard(
    app: App,
    task_id: str | None = None,
    *,
    task: str | None = None,
    lane: str | None = None,
    on_progress: Progress | None = None,
) -> int:
    """Forget failed calls, and return how many. Their results stay as they are."""
    return _change(app, "discard", _discard_page, task_id, CallFilter(task, lane), on_progress)


def findings(app: App) -> Iterator[Finding]:
    if count := count_failed(app):
        are = "is" if count == 1 else "are"
        cure = "`failed` lists them, and `replay` or `discard` deals with them"
        yield Finding("warning", "failed", f"{text.plural(count, 'failed call')} {are} kept; {cure}")


def _pages(store: Store, task_id: str | None, chosen: CallFilter) -> Iterator[list[KeptCall]]:
    if task_id is None:
        pages = failed_calls.pages_of_all(store)
    else:
        pages = iter([list(filter(None, [store.run(failed_calls.find(store, read_task_id(task_id)))]))])
    return ([call for call in page if chosen.matches(call.task, call.lane, call.burst)] for page in pages)


def _change(
    app: App,
    verb: str,
    change_page: Callable[[App, Store, list[KeptCall]], int],
    task_id: str | None,
    chosen: CallFilter,
    on_progress: Progress | None,
) -> int:
    """Replay or discard the chosen calls. One that fails again meanwhile is left alone."""
    if task_id is None:
        chosen.require(verb, "a task id")
    store, count = runtime.store_for(app), 0
    pages, began_at = _pages(store, task_id, chosen), store.run(Scheduler(store).time_of_sending())
    try:
        for page in pages:
            if calls := [call for call in page if call.at < began_at]:
                count += change_page(app, store, calls)
                if on_progress:
                    on_progress(count)
    except Exception as error:
        raise LockableError(
            f"The {verb} stopped after {text.plural(count, 'call')}; {verb} them again to finish. "
            f"{type(error).__name__}: {describe(error)}"
        ) from error
    logger.info("%sed %s", verb.capitalize(), text.plural(count, "failed call"))
    return count


def _discard_page(app: App, store: Store, calls: list[KeptCall]) -> int:
    return sum(store.run_all([failed_calls.discard(store, call) for call in calls]))


def _replay_page(app: App, store: Store, calls: list[KeptCall], paused: set[str]) -> int:
    """Replay the calls, and return how many. Add those of their lanes that are paused to ``paused``."""
    with ResultsLock(store) as lock:
        to_replay = []
        for call, message in zip(calls, failed_calls.messages_of(store, calls), strict=True):
            if message is None:
                continue
            request = StoredMessage.decode(message).request(app)
            state = stored_state(app, request)
            if state == states.SUCCESS and has_succeeded_since(app, request, call.since):
                logger.info("Discarded %s[%s], which has succeeded since", call.task, call.task_id)
                store.run(failed_calls.discard(store, call))
                continue
            if state in states.READY_STATES:
                forget_failure(app, request, lock)
            to_replay.append((call, failed_calls.replay(store, call, message)))
        answers = store.run_all([command for _, command in to_replay])
    for (call, _), answer in zip(to_replay, answers, strict=True):
        if answer.state == "paused":
            paused.add(str(call.lane))
        if answer.nudge and call.group.route != "published":
            _nudge(app, call)
    return sum(answer.status == "replayed" for answer in answers)


def _nudge(app: App, call: KeptCall) -> None:
    try:
        with app.producer_or_acquire() as producer:
            chores.nudge(app, producer, call.group.broker, call.group.queue.partition("/")[2])
    except Exception as error:
        logger.warning("Could not show the broker that calls wait for a worker: %s", describe(error))
