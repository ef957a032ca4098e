"""Following one call, listing a lane's calls, and cancelling one."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from time import time

from celery_lockable import runtime, values
from celery_lockable.calls.route import queue_for
from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError
from celery_lockable.limits import cancel as cancelling
from celery_lockable.limits.whereabouts import Whereabouts, look_up
from celery_lockable.model.header import MalformedHeader
from celery_lockable.model.parked import Parked
from celery_lockable.model.timing import delay_of
from celery_lockable.operations import broker, reasons, routes
from celery_lockable.operations.quarantine import quarantined
from celery_lockable.store import Store, lane_calls, survey
from celery_lockable.store.call_notes import LockEntry
from celery_lockable.store.lane_calls import Entry, Place, SlotRecord

logger = logging.getLogger(__name__)

_PAGE = 200
#: How long workers have to say which queues they consume.
_WORKERS_TIMEOUT = 1.0


@dataclass(frozen=True)
class CallInfo:
    task_id: str
    task_name: str | None
    state: str  #: one of the words in ``docs/following-a-call.md``
    reason: str  #: a sentence for a person, with what to do next
    key: str | None  #: its lane's, or else its lock's
    since: float | None = None  #: the Unix time at which it began to wait
    position: int | None = None  #: 1 is next; None unless it is parked
    blocked_by: list[str] = field(default_factory=list)  #: task ids
    deliveries: int = 0  #: how often its body has started


def explain(app: App, task_id: str) -> CallInfo | None:
    """Say why a call is not running, or that it is. None if Redis knows nothing of it."""
    store, task_id = runtime.store_for(app), _task_id(task_id)
    found = look_up(store, task_id)
    places = store.run_all([lane_calls.place_of(store, entry) for entry in found.lanes])
    entry, place = next((pair for pair in zip(found.lanes, places, strict=True) if pair[1]), (None, None))
    if entry and place and not place.slot:
        return _parked(entry.lane, place.head, int(entry.parked_ms), place.position, place, task_id)
    for call in quarantined(app):
        if call.task_id == task_id:
            return CallInfo(task_id, call.task_name, *reasons.quarantined(call.host, call.reason), None)
    if entry and place and place.slot:
        return _in_slot(app, store, task_id, found, entry, place.head, place.slot)
    if delayed := found.delayed:
        why = reasons.scheduled(delayed.eta - time(), delayed.host)
        return CallInfo(task_id, delayed.task, *why, delayed.lane, delayed.since)
    if found.lock and (info := _under_lock(app, store, task_id, found.lock, found.starts)):
        return info
    return _on_serial_queue(store, task_id, found.starts)


def waiting(app: App, key: str, *, offset: int = 0, limit: int = 100) -> list[CallInfo]:
    """A lane's parked calls, in order."""
    offset, limit = values.count(offset, "offset", least=0), values.count(limit, "limit")
    return list(islice(_parked_calls(runtime.store_for(app), values.key(key, "the lane"), offset, limit), limit))


def cancel(app: App, task_id: str) -> bool:
    """Return True if the call will now never run. False, with nothing changed, if it has started or is unknown."""
    task_id = _task_id(task_id)
    if cancelled := cancelling.cancel(app, runtime.store_for(app), task_id):
        logger.info("Cancelled task %r", task_id)
    return cancelled


def _task_id(given: object) -> str:
    """It also takes an AsyncResult."""
    return values.key(getattr(given, "id", given), "the task id").strip()


def _parked_calls(store: Store, lane: str, index: int, limit: int) -> Iterator[CallInfo]:
    while True:
        page = store.run(lane_calls.page_of(store, lane, index, min(limit, _PAGE)))
        for position, (parked_ms, head) in enumerate(page.calls, page.first_position):
            yield _parked(lane, head, int(parked_ms), position, page)
        if not (index := page.next_index):
            return


def _message(head: bytes) -> Parked | None:
    with suppress(MalformedHeader):
        return Parked.decode(head)
    return None


def _names(head: bytes) -> tuple[str, str]:
    return message.task_and_id() if (message := _message(head)) else ("", "")


def _parked(
    lane: str, head: bytes, parked_ms: int, position: int, around: Place | lane_calls.Page, task_id: str = ""
) -> CallInfo:
    (name, own_id), ahead = _names(head), [_names(each) for each in around.heads_in_slots]
    why = reasons.parked(lane, position, [f"{task}[{its_id}]" for task, its_id in ahead], is_paused=around.is_paused)
    return CallInfo(task_id or own_id, name, *why, lane, parked_ms / 1000, position, [its_id for _, its_id in ahead])


def _in_slot(
    app: App, store: Store, task_id: str, found: Whereabouts, entry: Entry, head: bytes, slot: SlotRecord
) -> CallInfo:
    message, others = _message(head), _other_runs(store, found.lock, task_id) if slot.state == "asleep" else []
    queue = routes.queue_of(app, message) if message else None
    delay = delay_of(app, message.headers) if message else 0
    if slot.state == "undelivered":
        why = reasons.undelivered(entry.lane, queue)
    elif slot.state == "asleep":
        why = reasons.asleep(found.lock and found.lock.key, others, found.starts)
    else:
        why = _by_state(app, store, slot.state, slot.host, slot.ttl, delay, queue, found.starts)
    starts = max(found.starts, why.state == "running")
    return CallInfo(task_id, _names(head)[0], *why, entry.lane, int(entry.parked_ms) / 1000, None, others, int(starts))


def _under_lock(app: App, store: Store, task_id: str, lock: LockEntry, starts: int) -> CallInfo | None:
    claims = [claim for claim in survey.read_claims(store, lock, task_id) if claim.record["state"] != "completed"]
    if not claims:
        return None
    claim = min(
        claims, key=lambda claim: (claim.record["state"] not in ("running", "finishing"), -claim.record["since"])
    )
    record, queue = claim.record, None
    others = _other_runs(store, lock, task_id) if record["state"] == "held" else []
    with suppress(Exception):  # the task may be unknown here, and a router may need the arguments of a real call
        queue = queue_for(app.tasks[record["task"]], (), {})
    delay = record.get("eta", 0) - time()
    if others and delay <= 0:
        why = reasons.asleep(lock.key, others, 0)
    else:
        why = _by_state(app, store, record["state"], record["host"], claim.ttl, delay, queue, starts, is_guess=True)
    starts = max(starts, why.state == "running")
    return CallInfo(task_id, record["task"], *why, lock.key, record["since"] / 1000, None, others, int(starts))


def _by_state(
    app: App,
    store: Store,
    state: str,
    host: str,
    ttl: float,
    delay: float,
    queue: str | None,
    starts: int,
    *,
    is_guess: bool = False,
) -> reasons.Why:
    """``is_guess`` says that ``queue`` is only where the task is usually sent."""
    lease = store.settings.lease
    if state in ("held", "running", "finishing") and ttl < lease / 2:  # a live worker renews with two thirds left
        return reasons.worker_is_silent(host, lease - ttl, ttl)
    if state in ("running", "finishing"):
        return reasons.running(host, starts)
    if delay > 0:
        return reasons.scheduled(delay, host if state == "held" else "")
    if state == "held":
        return reasons.held(host, starts)
    if queue and store.settings.is_serial(queue):
        return reasons.in_serial_queue(queue)
    return reasons.queued(queue, is_unserved=bool(queue and _is_unserved(app, queue)), is_guess=is_guess)


def _is_unserved(app: App, queue: str) -> bool:
    with suppress(LockableError):
        served = broker.served(app, [queue], _WORKERS_TIMEOUT)
        return served is not None and queue not in served.queues
    return False


def _other_runs(store: Store, lock: LockEntry | None, task_id: str) -> list[str]:
    claims = survey.read_locks(store, [survey.Name("task", lock.key)])[0] if lock and lock.mode == "finished" else []
    return [it.record["id"] for it in claims if it.record["state"] == "running" and it.record["id"] != task_id]


def _on_serial_queue(store: Store, task_id: str, starts: int) -> CallInfo | None:
    """Redis knows only the task that a serial queue's owner is running, and one that keeps coming back."""
    for worker in survey.read_workers(store):
        for queue, task in worker.running.items():
            if task.endswith(f"[{task_id}]"):
                name = task.removesuffix(f"[{task_id}]")
                return CallInfo(task_id, name, *reasons.running(worker.host, starts), queue, deliveries=max(starts, 1))
    for call in survey.read_repeating(store):
        if call.task_id == task_id:
            return CallInfo(task_id, call.task_name, *reasons.asleep(None, [], starts), None, deliveries=starts)
    return None
