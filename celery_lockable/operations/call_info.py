"""Finds one call by its task id, and lists the calls that wait, are quarantined or keep coming back."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from time import time
from typing import Any

from celery import states
from celery.app.task import Context

from celery_lockable import runtime, values
from celery_lockable.compat.django_connections import closing_connections
from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError
from celery_lockable.limits.call_notes import find_delayed
from celery_lockable.limits.delivery_counts import count_starts
from celery_lockable.operations import broker, reasons
from celery_lockable.operations.lane_info import lane, read_lane
from celery_lockable.operations.limit_info import LIMIT_KINDS, groups_that_need, title_of
from celery_lockable.operations.lock_info import list_locks
from celery_lockable.operations.patterns import read_task_id
from celery_lockable.operations.queue_info import serial_queues
from celery_lockable.operations.reasons import Why
from celery_lockable.operations.scheduler_survey import CallView, find_call, first_waiting
from celery_lockable.outcome import stored_state
from celery_lockable.scheduler import failed_calls
from celery_lockable.serial.owners import Member
from celery_lockable.store import Store
from celery_lockable.store.commands import Command
from celery_lockable.store.lease import BEGUN
from celery_lockable.store.lease_sets import Entry, read_lease_sets
from celery_lockable.task_locks.claims import find_lock, lease_sets_of

#: What calls can wait in, or wait for.
WAITING_KINDS = ("lane", *LIMIT_KINDS)
#: How many of a run limit's calls can be listed. They come from many groups, and all earlier ones must be read.
MOST_LISTED = 1000
_PARKED_AT_ONCE = 200
#: How many messages of each serial queue a search looks at, and how many of them it reads at once.
_MOST_MESSAGES, _MESSAGES_AT_ONCE = 10_000, 500
#: The states of a claim whose call is over.
_ENDED = ("completed", "succeeded")
_AS_IN_LOGS = re.compile(r"^[\w.-]+\[(.+)\]$")


@dataclass(frozen=True)
class CallInfo:
    """Where one call is, and why, as ``explain`` and ``waiting`` report it."""

    task_id: str
    task_name: str | None
    state: str  #: one of the words in ``docs/commands.md``
    reason: str  #: a sentence for a person, with what to do next
    key: str | None  #: its lane's, or else its lock's
    since: float | None = None  #: the Unix time at which it began to wait
    position: int | None = None  #: 1 is next; None unless it waits in a lane, or for a run limit or a worker
    blocked_by: list[str] = field(default_factory=list)  #: task ids
    deliveries: int = 0  #: how often its body has started
    starts_in: float | None = None  #: seconds, where a rate or a time makes that known
    error: str | None = None  #: how it failed, if it is kept or has paused its lane
    attempt: int | None = None  #: 1, and one more for each retry. None if Redis does not know.
    running_for: float | None = None  #: the seconds since its body started, if that is known


@dataclass(frozen=True)
class QuarantinedCall:
    """A call that a worker holds unacknowledged, because it cannot guard it."""

    task_name: str
    task_id: str
    host: str  #: the worker's machine and process id
    reason: str


@dataclass(frozen=True)
class RepeatingCall:
    """A call that keeps killing its worker or being requeued."""

    task_name: str
    task_id: str
    deliveries: int


def explain(app: App, task_id: str) -> CallInfo | None:
    """Say why a call is not running, or that it is. None if Redis knows nothing of it."""
    store, task_id = runtime.store_for(app), read_task_id(task_id)
    # This takes two round trips: one for what is indexed by the id, and one for the leases.
    finds = (find_call, find_delayed, find_lock, count_starts, failed_calls.find)
    commands: list[Command[Any]] = [find(store, task_id) for find in finds]
    call, delayed, lock, starts, kept = store.run_all(commands)
    sets = [store.keys.quarantine, store.keys.serial, store.keys.repeating]
    own_sets = lease_sets_of(store, lock) if lock else []
    quarantine, roster, repeats, *lock_sets = read_lease_sets(store, [*sets, *own_sets])
    claims = [claim for each in lock_sets for claim in each]
    runs = [it.record["id"] for it in claims if it.record["state"] == "running" and it.record["id"] != task_id]
    behind = reasons.behind_other_runs(lock.key, runs) if runs and lock.mode == "finished" else None

    if held := next((it.record for it in quarantine if it.record["id"] == task_id), None):
        cause = f"The worker {held['host']} has it but cannot run it: {held['reason']}"
        return CallInfo(task_id, held["task"], "quarantined", f"{cause}; it goes back when that worker stops.", None)
    if call:
        return _describe_scheduled(store, call, lock and lock.key, starts, behind)
    if delayed:
        why, left = reasons.before_its_eta(store, delayed), max(delayed.eta - time(), 0)
        return _info(task_id, delayed.task, why, delayed.lane, since=delayed.since, starts_in=left)
    if own := [it for it in claims if it.record["id"] == task_id and it.record["state"] not in _ENDED]:
        claim = min(own, key=lambda it: (it.record["state"] not in BEGUN, -it.record["since"]))
        return _describe_claim(app, store, claim, lock.key, starts, behind)
    # Of a serial queue's tasks, Redis knows only the one that is running, and one that keeps coming back.
    for worker in (Member.from_record(it.record) for it in roster):
        for queue, task in worker.running.items():
            if (name := task.removesuffix(f"[{task_id}]")) != task:
                return _info(task_id, name, reasons.running(worker.host, starts), queue, deliveries=max(starts, 1))
    if repeat := next((it.record for it in repeats if it.record["id"] == task_id), None):
        return _info(task_id, repeat["task"], reasons.asleep(starts), None, deliveries=starts)
    return describe_kept(kept) if kept else None


@closing_connections()
def search(app: App, task_id: str) -> CallInfo | None:
    """Do as ``explain``, and also look in the slow places: the result backend, the serial queues, and all locks.

    The id may follow its task's name, as in logs: "shop.charge[ID]".
    """
    text = read_task_id(task_id)
    ids = [text, *_AS_IN_LOGS.findall(text)]  # an id may itself have brackets
    places = (explain, _find_result, _find_in_serial_queues, _find_among_holders)
    return next((info for look in places for each in ids if (info := look(app, each))), None)


def waiting(app: App, key: str, *, offset: int = 0, limit: int = 100, kind: str = "lane") -> list[CallInfo]:
    """List a lane's parked calls, in order. With another ``kind``, list among the first 1,000 at that run limit."""
    offset, limit = values.count(offset, "offset", least=0), values.count(limit, "limit")
    store, kind = runtime.store_for(app), values.choice(kind, "kind", WAITING_KINDS)
    if kind == "lane":
        return list(_parked_calls(store, lane(app, key).key, offset, offset + limit))
    groups = groups_that_need(store, kind, values.key(key, "the name"))
    (calls,) = first_waiting(store, [groups], offset, min(offset + limit, MOST_LISTED))
    return [
        _info(call.task_id, call.task, reasons.in_group(call, position), call.lane, since=call.since, position=position)
        for position, call in enumerate(calls, offset + 1)
    ]


def quarantined(app: App) -> list[QuarantinedCall]:
    """List the calls that live workers hold unacknowledged, usually because a later release sent them."""
    store = runtime.store_for(app)
    records = [entry.record for entry in read_lease_sets(store, [store.keys.quarantine])[0]]
    calls = [QuarantinedCall(*(str(record[name]) for name in ("task", "id", "host", "reason"))) for record in records]
    return sorted(calls, key=lambda call: (call.host, call.task_name, call.task_id))


def repeating(app: App) -> list[RepeatingCall]:
    """List the calls that have just come back, after killing their worker or being requeued three times or more."""
    store = runtime.store_for(app)
    records = [entry.record for entry in read_lease_sets(store, [store.keys.repeating])[0]]
    calls = [RepeatingCall(record["task"], record["id"], record["starts"]) for record in records]
    return sorted(calls, key=lambda call: -call.deliveries)


def describe_kept(call: failed_calls.KeptCall) -> CallInfo:
    reason = "It has failed, and is kept; `replay` sends it again, and `discard` forgets it."
    key = call.lane or call.lock_key
    return CallInfo(call.task_id, call.task, "failed", reason, key, call.at / 1e6, error=call.error)


def _info(task_id: str, task: str, why: Why, key: str | None, **more: Any) -> CallInfo:
    return CallInfo(task_id, task, why.state, why.reason, key, blocked_by=list(why.blocked_by), **more)


def _describe_scheduled(store: Store, call: CallView, lock: str | None, starts: int, behind: Why | None) -> CallInfo:
    why = reasons.in_scheduler(store, call, starts, behind)
    if call.state in ("blocked", "ready") and call.starts_in and call.starts_in >= 1:
        why = why._replace(reason=f"{why.reason} Its rates let it start in about {values.duration(call.starts_in)}.")
    info = _info(
        call.task_id,
        call.task,
        why,
        call.lane or lock,
        since=call.since,
        position=call.position,
        deliveries=max(starts, int(call.state == "running")),
        starts_in=call.starts_in,
        error=call.error,
    )
    return _with_history(info, call.attempt, call.running_for)


def _describe_claim(app: App, store: Store, claim: Entry, lock: str, starts: int, behind: Why | None) -> CallInfo:
    record, why = claim.record, reasons.under_task_lock(app, store, claim, starts, behind)
    if behind and record["state"] == "held":
        why = why._replace(blocked_by=behind.blocked_by)
    since, delay = record.get("first", record["since"]) / 1000, record.get("eta", 0) - time()
    info = _info(record["id"], record["task"], why, lock, since=since, starts_in=delay if delay > 0 else None)
    info = replace(info, deliveries=max(starts, int(why.state == "running")))
    began_at = record.get("began_at") if record["state"] in BEGUN else None
    return _with_history(info, record.get("attempt", 1), began_at and (claim.read_at_ms - began_at) / 1000)


def _with_history(info: CallInfo, attempt: int, running_for: float | None) -> CallInfo:
    """Add which attempt this is and how long its body has run, to the fields and to the reason."""
    reason = info.reason
    if running_for and running_for >= 1:
        reason += f" It has run for {values.duration(running_for)}."
    if attempt > 1:
        reason = reason.replace("; nothing needs doing.", "; its worker's log says why it retries.")
        reason += f" This is attempt {attempt:,}, {values.duration(max(time() - (info.since or 0), 0))} after the call."
    return replace(info, reason=reason, attempt=attempt, running_for=running_for)


def _parked_calls(store: Store, name: str, start: int, stop: int) -> Iterator[CallInfo]:
    for offset in range(start, stop, _PARKED_AT_ONCE):
        view = store.run(read_lane(store, name, slots=5, offset=offset, parked=min(stop - offset, _PARKED_AT_ONCE)))
        for position, call in enumerate(view.parked, offset + 1):
            why = reasons.parked(call, position, view.slots)
            yield _info(call.task_id, call.task, why, name, since=call.since, position=position, error=call.error)
        if offset + _PARKED_AT_ONCE >= view.info.waiting:
            return


def _find_result(app: App, task_id: str) -> CallInfo | None:
    with suppress(Exception):  # each result backend has errors of its own
        if (state := stored_state(app, Context(id=task_id, task=None))) in states.READY_STATES:
            return CallInfo(task_id, None, "ended", f"It has ended, and the result backend has it as {state}.", None)
    return None


def _find_in_serial_queues(app: App, task_id: str) -> CallInfo | None:
    """Find the call in a serial queue's backlog. Only a Redis broker shows a message without delivering it."""
    with suppress(LockableError):
        for queue in serial_queues(app):
            for offset in range(0, min(queue.backlog or 0, _MOST_MESSAGES), _MESSAGES_AT_ONCE):
                for call in broker.queued_calls(app, queue.name, offset, _MESSAGES_AT_ONCE) or ():
                    if call.task_id == task_id:
                        why = reasons.in_serial_queue(queue.name)
                        return _info(task_id, call.task_name, why, queue.name, position=call.position)
    return None


def _find_among_holders(app: App, task_id: str) -> CallInfo | None:
    """Find a plain task that has taken a lock or a semaphore in its body."""
    for lock in list_locks(app):
        if lock.task_id == task_id and lock.kind != "task":
            reason = f"It is running on {lock.host}, and holds the {title_of(lock.kind, lock.key)}."
            return CallInfo(task_id, lock.task_name, "running", reason, None, deliveries=1)
    return None
