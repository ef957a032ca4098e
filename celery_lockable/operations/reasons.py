"""Works out why a call is where it is, for ``explain``. Each sentence gives the cause, and then what to do."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from time import gmtime, strftime, time
from typing import NamedTuple

from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError
from celery_lockable.limits.call_notes import Delayed
from celery_lockable.model.header import MalformedHeader, NewerHeader
from celery_lockable.model.routes import queue_for
from celery_lockable.model.run_limits import RATE, RunLimit
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.operations import broker
from celery_lockable.operations.limit_info import read_limit
from celery_lockable.operations.lock_info import read_holders
from celery_lockable.operations.scheduler_survey import CallView, live_workers, message_of
from celery_lockable.store import Store
from celery_lockable.store.lease import BEGUN, WITH_A_WORKER
from celery_lockable.store.lease_sets import Entry
from celery_lockable.text import plural
from celery_lockable.values import duration

#: Once a call has been in the broker this long, workers are asked who consumes its queue, and have this long to say.
_USUAL_WAIT, _WORKERS_TIMEOUT = 1.0, 1.0
_SEE_THE_POOLS = "`celery inspect active` shows what fills the pools"


class Why(NamedTuple):
    """A call's state as operators see it, the sentence that explains it, and the ids of the tasks that it waits for."""

    state: str
    reason: str
    blocked_by: Sequence[str] = ()


def in_scheduler(store: Store, call: CallView, starts: int, behind: Why | None) -> Why:
    """Explain a call that the scheduler has. ``behind`` explains the other runs under its task lock, if it has any."""
    state = call.shown_state
    if call.is_stalled:
        return _worker_is_silent(store, call.host, call.due_in)
    if call.state == "running" and call.is_replaced:
        cure = "which waits until it has stopped; a body in the threads or solo pool must call current_lease().check()"
        return Why(state, f"It is running on {call.host}, but has been replaced by a newer call, {cure}.")
    if call.state == "running":
        return running(call.host, starts)
    if call.state == "ending":
        return _ending(call)
    if call.state == "delayed":
        return _delayed(store, call) or behind or asleep(0 if call.why == "lock" else starts)
    if state == "queued" and call.route == "serial":
        return in_serial_queue(str(call.queue))
    if state == "queued":
        where = f"the broker's queue {call.queue!r}" if call.queue else "a queue of the broker"
        cure = _cure(call, _SEE_THE_POOLS)
        return Why(state, f"It was sent to {where}, and waits its turn for room in a worker's pool; {cure}.")
    if call.state == "parked":
        why = parked(call, call.position or 1, call.ahead)
    else:
        why = in_group(call, call.position or 1, _holding_tasks(store, call))
    held_back = None if state == "paused" else _held_back(store, call)
    return held_back._replace(blocked_by=why.blocked_by) if held_back else why


def parked(call: CallView, position: int, in_slots: Sequence[CallView]) -> Why:
    place, ahead = f"It is {_ordinal(position)} in line in the lane {call.lane!r}", [it.task_id for it in in_slots]
    if call.is_paused and call.error:
        cure = "`resume --lane` runs it again, and `cancel` before that skips it"
        return Why("paused", f"It has failed, and so has paused the lane {call.lane!r}; {cure}.", ahead)
    if call.is_paused:
        return Why("paused", f"{place}, which is paused; `resume --lane` starts it again.", ahead)
    if call.is_stopped:
        return Why("parked", f"{place}, whose limit is set to 0; `set-limit` or `reset-limit` lets it move.", ahead)
    behind = ", behind " + ", ".join(f"{it.task}[{it.task_id}]" for it in in_slots) if in_slots else ""
    return Why("parked", f"{place}{behind}; if the lane does not move, explain the call at its front.", ahead)


def in_group(call: CallView, position: int, holders: Sequence[str] = ()) -> Why:
    """Explain a call that waits for a run limit or for a worker."""
    place = f"It is {_ordinal(position)} in line"
    if call.state == "blocked" and (limit := _limits_of(call).get(call.waits_for or "")):
        behind = f", which task {', '.join(holders)} holds" if holders else ""
        cure = _cure(call, "`status` shows how many others wait")
        return Why("blocked", f"{place} at the {limit}{behind}; {cure}.", holders)
    return Why("ready", f"{place} for room in a worker's pool; {_cure(call, _SEE_THE_POOLS)}.", holders)


def before_its_eta(store: Store, call: Delayed) -> Why:
    """Explain a call that a worker keeps until its ETA. Only that worker has it, so see if it still checks in."""
    workers = live_workers(store, call.broker) if call.broker else {}
    is_heard = any(it.startswith(f"{call.host}:") and not _is_silent(store, left) for it, left in workers.items())
    if is_heard or not call.broker or time() < call.since + _USUAL_WAIT:
        return _scheduled(call.eta - time(), call.host)
    return Why(
        "stalled",
        f"The worker {call.host} was keeping it until its ETA, in {duration(max(call.eta - time(), 0))}, but has not "
        "reached Redis lately; if that worker is dead, the broker delivers the call again, which takes a Redis broker "
        "up to its visibility_timeout.",
    )


def under_task_lock(app: App, store: Store, claim: Entry, starts: int, behind: Why | None) -> Why:
    """Explain a call that the scheduler does not have, from its claim on a task lock."""
    state, host, delay = claim.record["state"], claim.record["host"], claim.record.get("eta", 0) - time()
    if state == "held" and behind and delay <= 0:
        return behind
    if state in WITH_A_WORKER and _is_silent(store, claim.ttl):
        return _worker_is_silent(store, host, claim.ttl)
    if state in BEGUN:
        return running(host, starts)
    if delay > 0:
        return _scheduled(delay, host if state == "held" else "")
    if state == "held" and starts >= 3:
        return asleep(starts)
    if state == "held":
        why = "waits for room in its pool or for its task's rate_limit"
        return Why(state, f"The worker {host} has it, and it {why}; `celery inspect active` shows what fills the pool.")
    queue = None
    with suppress(Exception):  # the task may be unknown here, and a router may need the arguments of a real call
        queue = queue_for(app.tasks[claim.record["task"]], (), {})
    if queue and store.settings.is_serial(queue):
        return in_serial_queue(queue)
    if queue and time() > claim.record["since"] / 1000 + _USUAL_WAIT and _is_unserved(app, queue):
        where = f"its task's usual queue, {queue!r}"
        return Why("queued", f"It is in the broker, and no worker consumes {where}; start one with that in its -Q.")
    cure = "if it stays, see that one consumes that queue"
    return Why("queued", f"It is in a queue of the broker, waiting for a worker; {cure}.")


def behind_other_runs(lock: str, runs: Sequence[str]) -> Why:
    reason = f"It waits for task {', '.join(runs)} to end, which runs under its lock {lock!r}; explain that one."
    return Why("blocked", reason, runs)


def asleep(starts: int) -> Why:
    """Explain a call that pauses as it has started many times, or that waits for a run that has just ended."""
    if starts:
        return Why("blocked", f"It pauses before its next start, as {_repeats(starts)}.")
    return Why("blocked", "It waits for another run under its lock to end; `list` shows the locks that are held.")


def running(host: str, starts: int) -> Why:
    if starts > 3:
        return Why("running", f"It is running on {host}, but {_repeats(starts - 1)}.")
    cure = "restart that worker or, on a prefork pool, run `celery control terminate SIGKILL ID`"
    return Why("running", f"It is running on {host}; if it hangs, {cure}.")


def in_serial_queue(queue: str) -> Why:
    return Why("queued", f"It is in the backlog of the serial queue {queue!r}; `status` shows how that is moving.")


def _delayed(store: Store, call: CallView) -> Why | None:
    """Explain a delayed call, unless it waits for its task lock or pauses between repeats."""
    state, lane, left = call.shown_state, call.lane, duration(max(call.due_in, 0))
    overdue = call.due_in < -1 and f"{duration(-call.due_in)} ago; start a worker, which runs it"
    if call.why == "join":
        leader = _leader_of(store, call)
        reason = f"It is a duplicate, and waits to share the result of task {leader}; explain that one."
        return Why(state, reason, [leader])
    if call.why == "burst":
        if call.is_paused:
            return Why(state, f"Its burst is under the lane {lane!r}, which is paused; `resume --lane` lets it run.")
        if overdue:
            return Why(state, f"Its burst under {lane!r} ended {overdue}.")
        when = f"in {left}, unless another call comes first"
        return Why(state, f"It is the newest call of a burst under {lane!r}, and runs {when}; {_cure(call)}.")
    if call.why == "batch":
        when = f"was due {overdue}" if overdue else f"is due in {left} or once it is full; {_cure(call)}"
        return Why(state, f"It is a batch of {plural(call.items or 0, 'item')} so far, and {when}.")
    reasons = {
        "retry": f"It waits until its ETA, in {left}; {_cure(call)}.",
        "rate_limit": f"It waits for its task's rate_limit, for {left}; {_cure(call)}.",
        "back_off": f"Its lane {lane!r} backs off for another {left}; `resume --lane` ends that sooner.",
    }
    return Why(state, reasons[call.why]) if call.why in reasons else None


def _ending(call: CallView) -> Why:
    state = call.shown_state
    if call.why == "died":
        outcome = "a worker will run it again if it is acks_late, or else record it as failed"
        return Why(state, f"It has lost its worker {call.host}, and {outcome}; {_cure(call)}.")
    if call.why == "batched":
        return Why("batched", "Its items are in a batch with another id, and it will get that batch's result.")
    cause = "A newer call has replaced it" if state == "replaced" else f"It will not run ({call.why})"
    return Why(state, f"{cause}, and it is being recorded as revoked; {_cure(call)}.")


def _held_back(store: Store, call: CallView) -> Why | None:
    """Explain a call whose run limit is paused, is set to 0 or backs off. That matters more than its place in line."""
    limits, back_offs = _limits_of(call), []
    infos = store.run_all([read_limit(store, name) for name in limits]) if limits else []
    for limit, info in zip(limits.values(), infos, strict=True):
        if info.paused:
            cure = f"`resume NAME --kind {info.kind}` lets it run"
            return Why("paused", f"It needs the {limit}, which is paused; {cure}.")
        if info.is_stopped:
            cure = "`set-limit` or `reset-limit` lets it run"
            return Why("blocked", f"It needs the {limit}, which is set to 0; {cure}.")
        if info.back_off_until:
            back_offs.append((info.back_off_until, str(limit)))
    if not back_offs:
        return None
    until, title = max(back_offs)
    end = f"{strftime('%Y-%m-%d %H:%M:%S', gmtime(until))} UTC, in {duration(max(until - time(), 0))}"
    cure = "`resume --rate` ends that sooner"
    return Why(call.shown_state, f"It waits for the {title}, which backs off until {end}; {cure}.")


def _scheduled(seconds: float, host: str) -> Why:
    keeper = f"The worker {host} keeps it" if host else "It waits"
    return Why("scheduled", f"{keeper} until its ETA, in {duration(max(seconds, 0))}; nothing needs doing.")


def _worker_is_silent(store: Store, host: str, left: float) -> Why:
    hold = f"ends in {duration(left)}" if left > 0 else "has ended, so any live worker will take the call from it"
    return Why(
        "stalled",
        f"The worker {host} has it, but has not reached Redis for {duration(store.settings.lease - left)}, so it is "
        f"cut off, frozen or dead; check that worker, whose hold {hold}.",
    )


def _cure(call: CallView, if_it_has_workers: str = "nothing needs doing") -> str:
    if call.has_workers:
        return if_it_has_workers
    queue = f"its queue, {call.queue!r}" if call.queue else "its queue"
    return f"no worker consumes {queue}, or none has reached Redis lately, so start one with that in its -Q"


def _repeats(starts: int) -> str:
    cure = "cancel it, or set max_deliveries, to let others go on"
    return f"it has been requeued or lost its worker {starts} times; {cure}"


def _is_silent(store: Store, seconds_left: float) -> bool:
    """Whether a lease's worker is overdue. A live one renews it with two thirds left."""
    return seconds_left < store.settings.lease / 2


def _is_unserved(app: App, queue: str) -> bool:
    with suppress(LockableError):
        served = broker.served(app, [queue], _WORKERS_TIMEOUT)
        return served is not None and queue not in served.queues
    return False


def _limits_of(call: CallView) -> dict[str, RunLimit]:
    """Return the kind and the name of each of the call's run limits, by the scheduler's name for that limit."""
    found = {}
    for need in call.needs:
        kind, _, name = need["name"].partition(":")
        found[need["name"]] = RunLimit(need["permits"] if kind == "read-write" else kind, name)
    return found


def _holding_tasks(store: Store, call: CallView) -> list[str]:
    """Return the ids of up to five tasks that have the permits for which the call waits."""
    kind, _, name = (call.waits_for or "").partition(":")
    holders = read_holders(store, [(kind, name)]) if call.state == "blocked" and kind != RATE else ()
    return [holder.task_id for holder in holders if holder.task_id][:5]


def _leader_of(store: Store, call: CallView) -> str:
    """Return the task that a joined call follows now. At first that is the one which its message names."""
    if call.leader:
        return str(json.loads(call.leader)[0])
    with suppress(MalformedHeader, NewerHeader):
        if joined := StoredMessage.decode(message_of(store, call)).header().joined:
            return joined.id
    return "?"


def _ordinal(number: int) -> str:
    ending = "th" if 10 <= number % 100 <= 20 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number:,}{ending}"
