"""Lists, replays and discards the failed calls that ``keep_failed`` has kept."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from celery import states

from celery_lockable import runtime, text, values
from celery_lockable.compat.django_connections import closing_connections
from celery_lockable.compat.types import App
from celery_lockable.errors import LockLost
from celery_lockable.locks import Lock
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.operations.call_info import CallInfo, describe_kept
from celery_lockable.operations.patterns import CallFilter, read_task_id
from celery_lockable.operations.purging import Progress, add_up
from celery_lockable.outcome import backend_for, later_steps_of, result_time, stored_state
from celery_lockable.scheduled_calls import chores
from celery_lockable.scheduler import Scheduler, failed_calls
from celery_lockable.scheduler.failed_calls import KeptCall
from celery_lockable.store import Store
from celery_lockable.store.failures import describe

logger = logging.getLogger(__name__)

#: How many of the oldest calls ``failed_groups`` counts.
MOST_GROUPED = 1000


class FailedGroup(NamedTuple):
    """The failed calls of one task in one lane."""

    task_name: str
    lane: str | None
    calls: int
    error: str  #: the newest call's


class ResultsLock(Lock):
    """The lock that an operator holds from finding a call failed until it may run again.

    Otherwise a second operator could remove the result of the run that the first one has started.
    """

    def __init__(self, store: Store) -> None:
        super().__init__("celery_lockable: replay")
        self._own_store = store

    def _store(self) -> Store:
        return self._own_store

    def check(self) -> None:
        permit = self._find(self._holdings())
        if not (permit and permit.lease.valid):
            raise LockLost("this process was held up for a lease, so another may have sent these calls again")


def prepare_to_run_again(app: App, message: bytes, failed_at: float, lock: ResultsLock) -> bool:
    """Remove a failed call's result, so that ``get`` waits for its next run, and return True.

    Return False if the call has succeeded after the Unix time ``failed_at``, as a slow one may.
    """
    request = StoredMessage.decode(message).request(app)
    state = stored_state(app, request)
    if state == states.SUCCESS and (result_time(app, request) or 0) > failed_at:
        return False
    if state in states.READY_STATES:
        for task_id in (request.id, *later_steps_of(request)):
            lock.check()
            backend_for(app, request).forget(task_id)
    return True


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


def failed_groups(app: App, *, task: str | None = None, lane: str | None = None) -> list[FailedGroup]:
    """Group the oldest of the calls that match the patterns. The largest group comes first."""
    pages = _pages(runtime.store_for(app), None, CallFilter(task, lane))
    calls = list(islice(chain.from_iterable(pages), MOST_GROUPED))
    errors = {(call.task, call.lane): call.error for call in calls}
    counts = Counter((call.task, call.lane) for call in calls)
    return [FailedGroup(*group, count, errors[group]) for group, count in counts.most_common()]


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
    store, paused = runtime.store_for(app), set[str]()
    chosen = CallFilter(task, lane)
    count = _change(store, "replay", task_id, chosen, lambda calls: _replay(app, store, calls, paused), on_progress)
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
    store = runtime.store_for(app)

    def forget(calls: list[KeptCall]) -> int:
        return sum(store.run_all([failed_calls.discard(store, call) for call in calls]))

    return _change(store, "discard", task_id, CallFilter(task, lane), forget, on_progress)


def _pages(store: Store, task_id: str | None, chosen: CallFilter) -> Iterator[list[KeptCall]]:
    if task_id is None:
        pages = failed_calls.pages_of_all(store)
    else:
        pages = iter([list(filter(None, [store.run(failed_calls.find(store, read_task_id(task_id)))]))])
    return ([call for call in page if chosen.matches(call.task, call.lane, call.burst)] for page in pages)


def _change(
    store: Store,
    verb: str,
    task_id: str | None,
    chosen: CallFilter,
    change_page: Callable[[list[KeptCall]], int],
    on_progress: Progress | None,
) -> int:
    """Replay or discard the chosen calls. One that fails again meanwhile is left alone."""
    if task_id is None:
        chosen.require(verb, "a task id")
    pages, began_at = _pages(store, task_id, chosen), store.run(Scheduler(store).time_of_sending())
    counts = (change_page(calls) for page in pages if (calls := [call for call in page if call.at < began_at]))
    count = add_up(counts, on_progress, f"The {verb}", f"{verb} them")
    logger.info("%sed %s", verb.capitalize(), text.plural(count, "failed call"))
    return count


def _replay(app: App, store: Store, calls: list[KeptCall], paused: set[str]) -> int:
    """Replay the calls, and return how many. Add those of their lanes that are paused to ``paused``."""
    with ResultsLock(store) as lock:
        to_replay = []
        for call, message in zip(calls, failed_calls.messages_of(store, calls), strict=True):
            if message is None:
                continue
            if prepare_to_run_again(app, message, call.since, lock):
                to_replay.append((call, failed_calls.replay(store, call, message)))
            else:
                logger.info("Discarded %s[%s], which has succeeded since", call.task, call.task_id)
                store.run(failed_calls.discard(store, call))
        answers = store.run_all([command for _, command in to_replay])
    for (call, _), answer in zip(to_replay, answers, strict=True):
        if answer.state == "paused":
            paused.add(str(call.lane))
        if answer.nudge and call.group.route != "published":
            try:
                with app.producer_or_acquire() as producer:
                    chores.nudge(app, producer, call.group.broker, call.group.queue.partition("/")[2])
            except Exception as error:
                logger.warning("Could not show the broker that calls wait for a worker: %s", describe(error))
    return sum(answer.status == "replayed" for answer in answers)
