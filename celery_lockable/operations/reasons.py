"""The sentences of ``explain``. Each says why the call is where it is, and then what to do."""

from __future__ import annotations

from collections.abc import Sequence
from time import gmtime, strftime, time
from typing import NamedTuple

from celery_lockable.model.run_limits import RunLimit
from celery_lockable.scheduler.scheduler_survey import CallView
from celery_lockable.text import plural
from celery_lockable.values import duration

#: A delayed call's state, by why it is delayed. With any other reason it is "blocked".
_DELAYED = {"burst": "debounced", "batch": "batched", "join": "joined", "retry": "scheduled", "rate_limit": "held"}
#: An ending call's state, by why it ends. With any other reason it is "ending".
_ENDING = {"replaced": "replaced", "stopped": "replaced", "died": "stalled"}
_LET_OTHERS_GO_ON = "cancel it, or set max_deliveries, to let others go on"


class Why(NamedTuple):
    """A call's state as operators see it, and the sentence that explains it."""

    state: str
    reason: str


def state_of(call: CallView, lease: float) -> str:
    """The word that operators see for a call in the scheduler."""
    if call.state == "running":
        return "stalled" if is_silent(call.due_in, lease) else "running"
    if call.state == "ending":
        return _ENDING.get(call.why or "", "ending")
    if call.is_paused and (call.state == "parked" or call.why == "burst"):
        return "paused"
    if call.state == "delayed":
        return _DELAYED.get(call.why or "", "blocked")
    is_left_to_the_broker = call.state == "ready" and call.has_message and call.route != "taken"
    return "queued" if call.state == "published" or is_left_to_the_broker else call.state


def is_silent(seconds_left: float, lease: float) -> bool:
    """Whether a lease's worker is overdue. A live one renews it with two thirds left."""
    return seconds_left < lease / 2


def limits_of(call: CallView) -> dict[str, RunLimit]:
    """The kind and the name of each of the call's run limits, keyed by the scheduler's name for that limit."""
    found = {}
    for need in call.needs:
        kind, _, name = need["name"].partition(":")
        found[need["name"]] = RunLimit(need["permits"] if kind == "read-write" else kind, name)
    return found


def parked(call: CallView, position: int, in_slots: Sequence[CallView]) -> Why:
    place = f"It is {_ordinal(position)} in line in the lane {call.lane!r}"
    if call.error and call.is_paused:
        cure = "`resume --lane` runs it again, and `cancel` before that skips it"
        return Why("paused", f"It has failed, and so has paused the lane {call.lane!r}; {cure}.")
    if call.is_stopped and not call.is_paused:
        return Why("parked", f"{place}, whose limit is set to 0; `set-limit` or `reset-limit` lets it move.")
    if call.is_paused:
        return Why("paused", f"{place}, which is paused; `resume --lane` starts it again.")
    behind = ", behind " + ", ".join(f"{it.task}[{it.task_id}]" for it in in_slots) if in_slots else ""
    return Why("parked", f"{place}{behind}; if the lane does not move, explain the call at its front.")


def in_group(call: CallView, position: int, holders: Sequence[str]) -> Why:
    """Explain a call that waits for a run limit or for a worker."""
    place = f"It is {_ordinal(position)} in line"
    if call.state == "blocked" and (limit := limits_of(call).get(call.waits_for or "")):
        behind = f", which task {', '.join(holders)} holds" if holders else ""
        cure = "`status` shows how many others wait" if call.has_workers else _no_worker(call)
        return Why("blocked", f"{place} at the {limit}{behind}; {cure}.")
    cure = "`celery inspect active` shows what fills the pools" if call.has_workers else _no_worker(call)
    return Why("ready", f"{place} for room in a worker's pool; {cure}.")


def _no_worker(call: CallView) -> str:
    queue = f"its queue, {call.queue_name!r}" if call.queue_name else "its queue"
    return f"no worker consumes {queue}, or none has reached Redis lately, so start one with that in its -Q"


def _once_due(call: CallView) -> str:
    return "nothing needs doing" if call.has_workers else _no_worker(call)


def published(call: CallView) -> Why:
    where = f"the broker's queue {call.queue_name!r}" if call.queue_name else "a queue of the broker"
    cure = "`celery inspect active` shows what fills the pools" if call.has_workers else _no_worker(call)
    return Why("queued", f"It was sent to {where}, and waits its turn for room in a worker's pool; {cure}.")


def queued(unserved: str | None) -> Why:
    """Explain a queued call with only a task lock. ``unserved`` is its usual queue, if no worker consumes that."""
    if unserved:
        where = f"its task's usual queue, {unserved!r}"
        return Why("queued", f"It is in the broker, and no worker consumes {where}; start one with that in its -Q.")
    cure = "if it stays, see that one consumes that queue"
    return Why("queued", f"It is in a queue of the broker, waiting for a worker; {cure}.")


def in_serial_queue(queue: str) -> Why:
    return Why("queued", f"It is in the backlog of the serial queue {queue!r}; `status` shows how that is moving.")


def scheduled(seconds: float, host: str) -> Why:
    keeper = f"The worker {host} keeps it" if host else "It waits"
    return Why("scheduled", f"{keeper} until its ETA, in {duration(max(seconds, 0))}; nothing needs doing.")


def retrying(call: CallView) -> Why:
    return Why("scheduled", f"It waits until its ETA, in {duration(max(call.due_in, 0))}; {_once_due(call)}.")


def rate_limited(call: CallView) -> Why:
    return Why("held", f"It waits for its task's rate_limit, for {duration(max(call.due_in, 0))}; {_once_due(call)}.")


def keeper_is_silent(host: str, seconds: float) -> Why:
    """Explain a call whose worker was keeping it until its ETA, and has stopped checking in."""
    return Why(
        "stalled",
        f"The worker {host} was keeping it until its ETA, in {duration(max(seconds, 0))}, but has not reached Redis "
        "lately; if that worker is dead, the broker delivers the call again, which takes a Redis broker up to its "
        "visibility_timeout.",
    )


def held(host: str, starts: int) -> Why:
    if starts >= 3:
        return asleep(None, [], starts)
    why = "waits for room in its pool or for its task's rate_limit"
    return Why("held", f"The worker {host} has it, and it {why}; `celery inspect active` shows what fills the pool.")


def asleep(lock: str | None, other_runs: Sequence[str], starts: int) -> Why:
    """Explain a call that waits for another run under its lock, or pauses as it has started many times."""
    if other_runs:
        runs = ", ".join(other_runs)
        return Why("blocked", f"It waits for task {runs} to end, which runs under its lock {lock!r}; explain that one.")
    if starts:
        return Why("blocked", f"It pauses before its next start, as {_repeats(starts)}; {_LET_OTHERS_GO_ON}.")
    return Why("blocked", "It waits for another run under its lock to end; `list` shows the locks that are held.")


def debounced(call: CallView) -> Why:
    if call.is_paused:
        return Why(
            "paused", f"Its burst is under the lane {call.lane!r}, which is paused; `resume --lane` lets it run."
        )
    if call.due_in < -1:
        ended = f"Its burst under {call.lane!r} ended {duration(-call.due_in)} ago"
        return Why("debounced", f"{ended}; start a worker, which runs it.")
    when = f"in {duration(max(call.due_in, 0))}, unless another call comes first"
    return Why(
        "debounced", f"It is the newest call of a burst under {call.lane!r}, and runs {when}; {_once_due(call)}."
    )


def batched(call: CallView) -> Why:
    batch = f"It is a batch of {plural(call.items or 0, 'item')} so far"
    if call.due_in < -1:
        return Why("batched", f"{batch}, and was due {duration(-call.due_in)} ago; start a worker, which runs it.")
    return Why(
        "batched", f"{batch}, and is due in {duration(max(call.due_in, 0))} or once it is full; {_once_due(call)}."
    )


def lane_backs_off(call: CallView) -> Why:
    left = duration(max(call.due_in, 0))
    return Why("blocked", f"Its lane {call.lane!r} backs off for another {left}; `resume --lane` ends that sooner.")


def kept() -> Why:
    return Why("failed", "It has failed, and is kept; `replay` sends it again, and `discard` forgets it.")


def at_stopped_limit(limit: str) -> Why:
    return Why("blocked", f"It needs the {limit}, which is set to 0; `set-limit` or `reset-limit` lets it run.")


def joined(holder: str) -> Why:
    return Why("joined", f"It is a duplicate, and waits to share the result of task {holder}; explain that one.")


def being_stopped(host: str) -> Why:
    cure = "which waits until it has stopped; a body in the threads or solo pool must call current_lease().check()"
    return Why("running", f"It is running on {host}, but has been replaced by a newer call, {cure}.")


def ending(call: CallView, state: str) -> Why:
    if call.why == "died":
        outcome = "a worker will run it again if it is acks_late, or else record it as failed"
        return Why(state, f"It has lost its worker {call.host}, and {outcome}; {_once_due(call)}.")
    if call.why == "batched":
        return Why("batched", "Its items are in a batch with another id, and it will get that batch's result.")
    cause = "A newer call has replaced it" if state == "replaced" else f"It will not run ({call.why})"
    return Why(state, f"{cause}, and it is being recorded as revoked; {_once_due(call)}.")


def at_paused_limit(limit: RunLimit) -> Why:
    return Why("paused", f"It needs the {limit}, which is paused; `resume NAME --kind {limit.namespace}` lets it run.")


def backing_off(state: str, until: float, limit: str) -> Why:
    end = f"{strftime('%Y-%m-%d %H:%M:%S', gmtime(until))} UTC, in {duration(max(until - time(), 0))}"
    return Why(state, f"It waits for the {limit}, which backs off until {end}; `resume --rate` ends that sooner.")


def running(host: str, starts: int) -> Why:
    if starts > 3:
        return Why("running", f"It is running on {host}, but {_repeats(starts - 1)}; {_LET_OTHERS_GO_ON}.")
    cure = "restart that worker or, on a prefork pool, run `celery control terminate SIGKILL ID`"
    return Why("running", f"It is running on {host}; if it hangs, {cure}.")


def worker_is_silent(host: str, seconds: float, left: float) -> Why:
    hold = f"ends in {duration(left)}" if left > 0 else "has ended, so any live worker will take the call from it"
    return Why(
        "stalled",
        f"The worker {host} has it, but has not reached Redis for {duration(seconds)}, so it is cut off, frozen or "
        f"dead; check that worker, whose hold {hold}.",
    )


def quarantined(host: str, reason: str) -> Why:
    return Why(
        "quarantined", f"The worker {host} has it but cannot run it: {reason}; it goes back when that worker stops."
    )


def _repeats(starts: int) -> str:
    return f"it has been requeued or lost its worker {starts} times"


def _ordinal(number: int) -> str:
    ending = "th" if 10 <= number % 100 <= 20 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number:,}{ending}"
