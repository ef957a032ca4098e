"""Following one call, and cancelling it."""

from __future__ import annotations

import json
import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace
from threading import Event
from time import time

from celery_lockable import runtime, values
from celery_lockable.calls import cancel as cancelling
from celery_lockable.calls.route import queue_for
from celery_lockable.calls.whereabouts import Whereabouts, look_up
from celery_lockable.compat.django_connections import closing_connections
from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError
from celery_lockable.limits.call_notes import Delayed, LockEntry
from celery_lockable.model.header import MalformedHeader, NewerHeader
from celery_lockable.model.run_limits import RATE
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.operations import broker, reasons, survey
from celery_lockable.scheduler import scheduler_survey
from celery_lockable.scheduler.failed_calls import KeptCall
from celery_lockable.scheduler.scheduler_survey import CallView
from celery_lockable.serial.owners import Member
from celery_lockable.store import Store
from celery_lockable.store.failures import describe
from celery_lockable.store.keys import LeaseSet
from celery_lockable.store.lease import BEGUN, WITH_A_WORKER, new_token
from celery_lockable.store.lease_sets import Entry

logger = logging.getLogger(__name__)

#: Once a call has been in the broker this long, workers are asked who consumes its queue, and have this long to say.
_USUAL_WAIT, _WORKERS_TIMEOUT = 1.0, 1.0
_DELAYED = {
    "burst": reasons.debounced,
    "batch": reasons.batched,
    "retry": reasons.retrying,
    "back_off": reasons.lane_backs_off,
    "rate_limit": reasons.rate_limited,
}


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


def explain(app: App, task_id: str) -> CallInfo | None:
    """Say why a call is not running, or that it is. None if Redis knows nothing of it."""
    store, task_id = runtime.store_for(app), read_task_id(task_id)
    found = look_up(
        store, task_id, [store.keys.quarantine, LeaseSet(*store.keys.serial[:2]), store.keys.repeating], with_call=True
    )
    held, workers, repeating = ([lease.record for lease in leases] for leases in found.also or ([], [], []))
    for call in held:
        if call["id"] == task_id:
            return CallInfo(task_id, call["task"], *reasons.quarantined(call["host"], call["reason"]), None)
    if view := found.call:
        why, others = _in_scheduler(store, view, found)
        key, starts = view.lane or (found.lock and found.lock.key), max(found.starts, int(view.state == "running"))
        if view.state in ("blocked", "ready") and (view.starts_in or 0) >= 1:
            why = why._replace(
                reason=f"{why.reason} Its rates let it start in about {values.duration(view.starts_in or 0)}."
            )
        info = CallInfo(
            task_id, view.task, *why, key, view.since, view.position, others, starts, view.starts_in, view.error
        )
        return _with_its_history(info, view.attempt, view.running_for)
    if delayed := found.delayed:
        why, left = _before_its_eta(store, delayed), max(delayed.eta - time(), 0)
        return CallInfo(task_id, delayed.task, *why, delayed.lane, delayed.since, starts_in=left)
    if found.lock and (locked := _under_lock(app, store, task_id, found, found.lock)):
        return locked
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
    return describe_kept(found.kept) if found.kept else None


def describe_kept(call: KeptCall) -> CallInfo:
    return CallInfo(
        call.task_id, call.task, *reasons.kept(), call.lane or call.lock_key, call.at / 1e6, error=call.error
    )


@closing_connections()
def cancel(app: App, task_id: str) -> bool:
    """Cancel a call, and return True if it will never run. If it has started or is unknown, change nothing."""
    task_id, won = read_task_id(task_id), Event()
    try:
        cancelled = cancelling.cancel(app, runtime.store_for(app), task_id, new_token(), won.set)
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


def read_task_id(given: object) -> str:
    """Read a task id, which may be given as an AsyncResult."""
    return values.key(getattr(given, "id", given), "the task id").strip()


def _in_scheduler(store: Store, call: CallView, found: Whereabouts) -> tuple[reasons.Why, list[str]]:
    """Why the call is where it is, and the ids of the tasks that it waits for."""
    lease, state = store.settings.lease, reasons.state_of(call, store.settings.lease)
    if call.state == "running" and state == "stalled":
        return reasons.worker_is_silent(call.host, lease - call.due_in, call.due_in), []
    if call.state == "running":
        return reasons.being_stopped(call.host) if call.is_replaced else reasons.running(call.host, found.starts), []
    if call.state == "ending":
        return reasons.ending(call, state), []
    if call.state == "delayed":
        return _delayed(store, call, found)
    if state == "queued":
        return reasons.in_serial_queue(str(call.queue_name)) if call.route == "serial" else reasons.published(call), []
    if call.state == "parked":
        why, others = reasons.parked(call, call.position or 1, call.ahead), [other.task_id for other in call.ahead]
    else:
        others = _holding_tasks(store, call)
        why = reasons.in_group(call, call.position or 1, others)
    return (state != "paused" and _held_back(store, call, state)) or why, others


def _delayed(store: Store, call: CallView, found: Whereabouts) -> tuple[reasons.Why, list[str]]:
    if call.why == "join":
        return reasons.joined(leader := _leader_of(store, call)), [leader]
    if reason := _DELAYED.get(call.why or ""):
        return reason(call), []
    others = _other_runs(found, call.task_id)
    return reasons.asleep(found.lock and found.lock.key, others, 0 if call.why == "lock" else found.starts), others


def _leader_of(store: Store, call: CallView) -> str:
    """The task that a joined call follows now. At first that is the one which its message names."""
    if call.leader:
        return str(json.loads(call.leader)[0])
    with suppress(MalformedHeader, NewerHeader):
        if joined := StoredMessage.decode(scheduler_survey.message_of(store, call)).header().joined:
            return joined.id
    return "?"


def _holding_tasks(store: Store, call: CallView) -> list[str]:
    """The ids of up to five tasks that have the permits for which the call waits."""
    kind, _, name = (call.waits_for or "").partition(":")
    entries = survey.read_locks(store, [survey.Name(kind, name)])[0] if call.state == "blocked" and kind != RATE else []
    return [entry.record["id"] for entry in entries if "id" in entry.record][:5]


def _held_back(store: Store, call: CallView, state: str) -> reasons.Why | None:
    """Explain a call whose run limit is paused, is set to 0 or backs off. That matters more than its place in line."""
    limits = reasons.limits_of(call)
    views = store.run_all([scheduler_survey.read_limit(store, name) for name in limits]) if limits else []
    ends = []
    for limit, view in zip(limits.values(), views, strict=True):
        if view.paused:
            return reasons.at_paused_limit(limit)
        if view.is_stopped:
            return reasons.at_stopped_limit(str(limit))
        if view.back_off_until:
            ends.append((view.back_off_until, str(limit)))
    return reasons.backing_off(state, *max(ends)) if ends else None


def _before_its_eta(store: Store, call: Delayed) -> reasons.Why:
    """Explain a call that a worker keeps until its ETA. Only that worker has it, so see if it still checks in."""
    lease = store.settings.lease
    workers = scheduler_survey.live_workers(store, call.broker) if call.broker else {}
    is_heard = any(
        it.startswith(f"{call.host}:") and not reasons.is_silent(lease - ago, lease) for it, ago in workers.items()
    )
    if is_heard or not call.broker or time() < call.since + _USUAL_WAIT:
        return reasons.scheduled(call.eta - time(), call.host)
    return reasons.keeper_is_silent(call.host, call.eta - time())


def _under_lock(app: App, store: Store, task_id: str, found: Whereabouts, lock: LockEntry) -> CallInfo | None:
    """Describe a call from its claim on a task lock. None if it has no unfinished claim."""
    ended = ("completed", "succeeded")
    claims = [it for it in found.claims if it.record["id"] == task_id and it.record["state"] not in ended]
    starts = found.starts
    if not claims:
        return None
    claim = min(claims, key=lambda claim: (claim.record["state"] not in BEGUN, -claim.record["since"]))
    record = claim.record
    others = _other_runs(found, task_id) if record["state"] == "held" else []
    delay = record.get("eta", 0) - time()
    is_asleep = others and delay <= 0
    why = reasons.asleep(lock.key, others, 0) if is_asleep else _by_claim(app, store, claim, delay, starts)
    starts, since = max(starts, why.state == "running"), record.get("first", record["since"]) / 1000
    info = CallInfo(
        task_id, record["task"], *why, lock.key, since, None, others, int(starts), delay if delay > 0 else None
    )
    began_at = record.get("began_at") if record["state"] in BEGUN else None
    return _with_its_history(info, record.get("attempt", 1), began_at and (claim.read_at_ms - began_at) / 1000)


def _with_its_history(info: CallInfo, attempt: int, running_for: float | None) -> CallInfo:
    """Add which attempt this is and how long its body has run, to the fields and to the reason."""
    reason = info.reason
    if running_for and running_for >= 1:
        reason += f" It has run for {values.duration(running_for)}."
    if attempt > 1:
        reason = reason.replace("; nothing needs doing.", "; its worker's log says why it retries.")
        reason += f" This is attempt {attempt:,}, {values.duration(max(time() - (info.since or 0), 0))} after the call."
    return replace(info, reason=reason, attempt=attempt, running_for=running_for)


def _by_claim(app: App, store: Store, claim: Entry, delay: float, starts: int) -> reasons.Why:
    lease, record, ttl, queue = store.settings.lease, claim.record, claim.ttl, None
    state, host = record["state"], record["host"]
    if state in WITH_A_WORKER and reasons.is_silent(ttl, lease):
        return reasons.worker_is_silent(host, lease - ttl, ttl)
    if state in BEGUN:
        return reasons.running(host, starts)
    if delay > 0:
        return reasons.scheduled(delay, host if state == "held" else "")
    if state == "held":
        return reasons.held(host, starts)
    with suppress(Exception):  # the task may be unknown here, and a router may need the arguments of a real call
        queue = queue_for(app.tasks[record["task"]], (), {})
    if queue and store.settings.is_serial(queue):
        return reasons.in_serial_queue(queue)
    is_unserved = queue and time() > record["since"] / 1000 + _USUAL_WAIT and _is_unserved(app, queue)
    return reasons.queued(queue if is_unserved else None)


def _is_unserved(app: App, queue: str) -> bool:
    with suppress(LockableError):
        served = broker.served(app, [queue], _WORKERS_TIMEOUT)
        return served is not None and queue not in served.queues
    return False


def _other_runs(found: Whereabouts, task_id: str) -> list[str]:
    """The ids of the other calls that are running under this call's "finished" lock."""
    claims = [claim.record for claim in found.claims] if found.lock and found.lock.mode == "finished" else []
    return [claim["id"] for claim in claims if claim["state"] == "running" and claim["id"] != task_id]
