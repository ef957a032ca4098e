"""Pauses and resumes a serial queue, a lane or a run limit, and ends a back-off."""

from __future__ import annotations

import glob
import logging
from contextlib import ExitStack

from celery_lockable import runtime, values
from celery_lockable.compat.django_connections import closing_connections
from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError
from celery_lockable.operations.kept_calls import ResultsLock, prepare_to_run_again
from celery_lockable.operations.lane_info import MOST_SLOTS, read_lane, view_lane
from celery_lockable.operations.limit_info import LIMIT_KINDS, title_of
from celery_lockable.operations.queue_info import known_queues, read_paused, read_roster, write_paused
from celery_lockable.operations.scheduler_survey import message_of
from celery_lockable.scheduled_calls.chores import record_all
from celery_lockable.scheduler import Answer, Scheduler, failed_calls
from celery_lockable.store import Store
from celery_lockable.store.failures import describe

logger = logging.getLogger(__name__)


def pause(app: App, queue: str | None = None, *, lane: str | None = None, kind: str | None = None) -> bool:
    """Start no more tasks of a serial queue or a lane until it is resumed. Return False if it was paused already.

    With a ``kind``, ``queue`` is the name of a run limit, which no call may take. Threads still may.
    """
    return _set_paused(app, queue, lane, kind, paused=True)


def resume(app: App, queue: str | None = None, *, lane: str | None = None, kind: str | None = None) -> bool:
    """Undo :func:`pause`. Return False if the queue, lane or run limit was not paused."""
    return _set_paused(app, queue, lane, kind, paused=False)


def end_back_off(app: App, name: str) -> bool:
    """Let a rate go on at once. Return whether it was backing off."""
    store, name = runtime.store_for(app), values.key(name, "the name")
    if ended := store.run(Scheduler(store).end_back_off(name)):
        logger.info("Ended the back-off of the rate limit %r", name)
    return ended


def finish_lane_change(app: App, store: Store, name: str, first: Answer) -> bool:
    """Do the work that a script has left unfinished in a lane. Return whether that script changed anything."""
    answer = first
    store.run(record_all(app, store, answer.handed))
    while answer.unfinished:
        answer = store.run(Scheduler(store).change_lane(name))
        store.run(record_all(app, store, answer.handed))
    return first.status == "changed"


def _set_paused(app: App, queue: str | None, lane: str | None, kind: str | None, *, paused: bool) -> bool:
    store = runtime.store_for(app)
    if lane is not None:
        if queue is not None or kind is not None:
            raise ConfigurationError("name a serial queue, a run limit or a lane, but only one")
        kind, name = "lane", values.key(lane, "the lane")
        changed = _set_lane_paused(app, store, name, paused)
    elif kind is not None:
        name, kind = values.key(queue, "the name"), values.choice(kind, "kind", LIMIT_KINDS)
        changed = store.run(Scheduler(store).pause_limit(f"{kind}:{name}", paused=paused))
    else:
        kind, name = "serial queue", values.key(queue, "the queue").strip()
        changed = _set_queue_paused(app, store, name, paused)
    logger.info("%s the %s", "Paused" if paused else "Resumed", title_of(kind, name))
    return changed


def _set_queue_paused(app: App, store: Store, name: str, paused: bool) -> bool:
    known = known_queues(app, read_roster(store)) | read_paused(store)
    if name not in known and (glob.has_magic(name) or not store.settings.is_serial(name)):
        raise ConfigurationError(
            f"{name!r} is not the name of a serial queue; lockable_serial_queues is "
            f"{list(store.settings.serial_queues)}. For a concurrency key, use --lane"
        )
    return write_paused(store, name, paused)


@closing_connections()
def _set_lane_paused(app: App, store: Store, name: str, paused: bool) -> bool:
    with ExitStack() as held:
        if view_lane(app, name).info.failure and not paused:
            _forget_failures(app, store, name, held.enter_context(ResultsLock(store)))
        answer = store.run(Scheduler(store).change_lane(name, paused=paused))
    return finish_lane_change(app, store, name, answer)


def _forget_failures(app: App, store: Store, name: str, lock: ResultsLock) -> None:
    """Remove the results of the failed calls at the front of a paused lane. The lane resumes even if that fails.

    A call that has succeeded after all leaves the lane instead, or it would run twice.
    """
    view = store.run(read_lane(store, name, parked=MOST_SLOTS))
    try:
        for call in (it for it in view.parked if it.error and view.info.paused):
            if not prepare_to_run_again(app, message_of(store, call), call.since, lock):
                logger.info("%s[%s] has succeeded since it paused its lane, so it is over", call.task, call.task_id)
                if kept := store.run(failed_calls.find(store, call.task_id)):
                    store.run(failed_calls.discard(store, kept))
                store.run(Scheduler(store).withdraw(call.id))
    except Exception as error:
        logger.warning("A call of the lane %r shows its old failure until it has run again: %s", name, describe(error))
