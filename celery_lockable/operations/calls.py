"""Following one call, listing a lane's calls, and cancelling one."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from time import time

from celery_lockable import runtime, values
from celery_lockable.calls.route import queue_for
from celery_lockable.compat.django_connections import closing_connections
from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError
from celery_lockable.limits import cancel as cancelling
from celery_lockable.limits.joining import leader_of
from celery_lockable.limits.whereabouts import Whereabouts, look_up
from celery_lockable.model.header import MalformedHeader
from celery_lockable.model.parked import Parked
from celery_lockable.model.second_calls import DEBOUNCE_LANE, JOIN_LANE
from celery_lockable.model.timing import delay_of
from celery_lockable.operations import broker, reasons, routes
from celery_lockable.operations.limits import back_offs, holding_tasks, listed_in
from celery_lockable.store import Store, lane_calls
from celery_lockable.store.call_notes import LockEntry
from celery_lockable.store.keys import LeaseSet
from celery_lockable.store.lane_calls import Entry, Place, SlotRecord
from celery_lockable.store.lease import BEGUN, WITH_A_WORKER, new_token
from celery_lockable.store.owners import Member

logger = logging.getLogger(__name__)

_PAGE = 200
#: Once a call has been in the broker this long, workers are asked who consumes its queue, and have this long to say.
_USUAL_WAIT, _WORKERS_TIMEOUT = 1.0, 1.0


@dataclass(frozen=True)
class CallInfo:
    task_id: str
    task_name: str | None
    state: str  #: one of the words in ``docs/commands.md``
    reason: str  #: a sentence for a person, with what to do next
    key: str | None  #: its lane's, or else its lock's
    since: float | None = None  #: the Unix time at which it began to wait
    position: int | None = None  #: 1 is next; None unless it is parked
    blocked_by: list[str] = field(default_factory=list)  #: task ids
    deliveries: int = 0  #: how often its body has started


def explain(app: App, task_id: str) -> CallInfo | None:
    """Say why a call is not running, or that it is. None if Redis knows nothing of it."""
    store, task_id = runtime.store_for(app), _task_id(task_id)
    found = look_up(store, task_id, [store.keys.quarantine, LeaseSet(*store.keys.serial[:2]), store.keys.repeating])
    held, workers, repeating = ([lease.record for lease in leases] for leases in found.also or ([], [], []))
    entry, place = next(((entry, place) for entry, place in found.lanes if place), (None, None))
    if entry and place and (info := _as_second_call(store, task_id, entry, place)):
        return info
    if entry and place and not place.slot:
        parked = _parked(entry.lane, place.head, int(entry.parked_ms), place.position, place, task_id)
        return _with_run_limits(store, parked, place.head)
    for call in held:
        if call["id"] == task_id:
            return CallInfo(task_id, call["task"], *reasons.quarantined(call["host"], call["reason"]), None)
    if entry and place and place.slot:
        return _with_run_limits(store, _in_slot(app, store, task_id, found, entry, place.head, place.slot), place.head)
    if delayed := found.delayed:
        why = reasons.scheduled(delayed.eta - time(), delayed.host)
        return CallInfo(task_id, delayed.task, *why, delayed.lane, delayed.since)
    if found.lock and (info := _under_lock(app, store, task_id, found, found.lock)):
        return info
    # Of a serial queue's tasks, Redis knows only the one that is running, and one that keeps coming back.
    for worker in map(Member.from_record, workers):
        for queue, task in worker.running.items():
            if (name := task.removesuffix(f"[{task_id}]")) != task:
                why = reasons.running(worker.host, found.starts)
                return CallInfo(task_id, name, *why, queue, deliveries=max(found.starts, 1))
    for call in repeating:
        if call["id"] == task_id:
            return CallInfo(
                task_id, call["task"], *reasons.asleep(None, [], found.starts), None, deliveries=found.starts
            )
    return None


def waiting(app: App, key: str, *, offset: int = 0, limit: int = 100) -> list[CallInfo]:
    """A lane's parked calls, in order."""
    offset, limit = values.count(offset, "offset", least=0), values.count(limit, "limit")
    return list(islice(_parked_calls(runtime.store_for(app), values.key(key, "the lane"), offset, limit), limit))


@closing_connections()
def cancel(app: App, task_id: str) -> bool:
    """Return True if the call will now never run. False, with nothing changed, if it has started or is unknown."""
    task_id = _task_id(task_id)
    if cancelled := cancelling.cancel(app, runtime.store_for(app), task_id, new_token()):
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
    message, others = _message(head), _other_runs(found, task_id) if slot.state == "asleep" else []
    queue = routes.queue_of(app, message) if message else None
    delay = delay_of(app, message.headers) if message else 0
    if slot.state == "undelivered":
        why = reasons.undelivered(entry.lane, queue)
    elif slot.state == "asleep":
        why = reasons.asleep(found.lock and found.lock.key, others, found.starts)
    else:
        why = _by_state(app, store, slot, delay, queue, found.starts)
    starts = max(found.starts, why.state == "running")
    return CallInfo(task_id, _names(head)[0], *why, entry.lane, int(entry.parked_ms) / 1000, None, others, int(starts))


def _as_second_call(store: Store, task_id: str, entry: Entry, place: Place) -> CallInfo | None:
    """For a call that waits in a burst or for a holder's result, or that has been replaced."""
    slot, key, others = place.slot, entry.lane, []
    if slot and (slot.is_replaced or slot.state in ("replaced", "stopped")):
        why = reasons.replaced(slot.host, is_running=slot.is_replaced)
    elif key.startswith(DEBOUNCE_LANE) and slot and slot.state == "asleep":
        key = key.removeprefix(DEBOUNCE_LANE)
        why = reasons.paused_burst(entry.lane) if place.is_paused else reasons.debounced(key, slot.ttl)
    elif key.startswith(JOIN_LANE) and not (slot and slot.state in BEGUN) and (message := _message(place.head)):
        others = [leader_of(store, key, message)]
        why = reasons.joined(others[0])
    else:
        return None
    return CallInfo(task_id, _names(place.head)[0], *why, key, int(entry.parked_ms) / 1000, None, others)


def _with_run_limits(store: Store, info: CallInfo, head: bytes) -> CallInfo:
    listed, refuser = listed_in(_message(head))
    if not listed or info.state not in ("parked", "blocked"):
        return info
    if ends := back_offs(store, listed):
        limit, until = max(ends.items(), key=lambda item: item[1])
        return replace(info, reason=reasons.backing_off(info.state, str(limit), until).reason)
    if refuser and info.state == "blocked" and not info.blocked_by:
        holders = holding_tasks(store, refuser)
        return replace(info, reason=reasons.at_limit(str(refuser), holders).reason, blocked_by=holders)
    return info


def _under_lock(app: App, store: Store, task_id: str, found: Whereabouts, lock: LockEntry) -> CallInfo | None:
    claims = [it for it in found.claims if it.record["id"] == task_id and it.record["state"] != "completed"]
    starts = found.starts
    if not claims:
        return None
    claim = min(claims, key=lambda claim: (claim.record["state"] not in BEGUN, -claim.record["since"]))
    record, queue = claim.record, None
    others = _other_runs(found, task_id) if record["state"] == "held" else []
    with suppress(Exception):  # the task may be unknown here, and a router may need the arguments of a real call
        queue = queue_for(app.tasks[record["task"]], (), {})
    delay = record.get("eta", 0) - time()
    if others and delay <= 0:
        why = reasons.asleep(lock.key, others, 0)
    else:
        hold = SlotRecord(record["state"], record["since"] / 1000, record["host"], claim.ttl)
        why = _by_state(app, store, hold, delay, queue, starts, is_guess=True)
    starts = max(starts, why.state == "running")
    return CallInfo(task_id, record["task"], *why, lock.key, record["since"] / 1000, None, others, int(starts))


def _by_state(
    app: App,
    store: Store,
    hold: SlotRecord,
    delay: float,
    queue: str | None,
    starts: int,
    *,
    is_guess: bool = False,
) -> reasons.Why:
    """``is_guess`` says that ``queue`` is only where the task is usually sent."""
    lease, (state, since, host, ttl, _) = store.settings.lease, hold
    if state in WITH_A_WORKER and ttl < lease / 2:  # a live worker renews with two thirds left
        return reasons.worker_is_silent(host, lease - ttl, ttl)
    if state in BEGUN:
        return reasons.running(host, starts)
    if delay > 0:
        return reasons.scheduled(delay, host if state == "held" else "")
    if state == "held":
        return reasons.held(host, starts)
    if queue and store.settings.is_serial(queue):
        return reasons.in_serial_queue(queue)
    is_unserved = bool(queue and time() > since + _USUAL_WAIT and _is_unserved(app, queue))
    return reasons.queued(queue, is_unserved=is_unserved, is_guess=is_guess)


def _is_unserved(app: App, queue: str) -> bool:
    with suppress(LockableError):
        served = broker.served(app, [queue], _WORKERS_TIMEOUT)
        return served is not None and queue not in served.queues
    return False


def _other_runs(found: Whereabouts, task_id: str) -> list[str]:
    claims = [claim.record for claim in found.claims] if found.lock and found.lock.mode == "finished" else []
    return [claim["id"] for claim in claims if claim["state"] == "running" and claim["id"] != task_id]
