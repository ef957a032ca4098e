"""What ``explain`` says. Each is one sentence: why the call is where it is, and then what to do."""

from __future__ import annotations

from collections.abc import Sequence
from time import gmtime, strftime, time
from typing import NamedTuple

from celery_lockable.values import duration

_LET_OTHERS_GO_ON = "cancel it, or set max_deliveries, to let others go on"


class Why(NamedTuple):
    state: str
    reason: str


def parked(lane: str, position: int, in_slots: Sequence[str], *, is_paused: bool) -> Why:
    place = f"It is {_ordinal(position)} in line in the lane {lane!r}"
    if is_paused:
        return Why("paused", f"{place}, which is paused; `resume --lane` starts it again.")
    behind = f", behind {', '.join(in_slots)}" if in_slots else ""
    return Why("parked", f"{place}{behind}; if the lane does not move, explain the call at its front.")


def queued(queue: str | None, *, is_unserved: bool, is_guess: bool) -> Why:
    if is_unserved:
        where = f"its task's usual queue, {queue!r}" if is_guess else f"its queue, {queue!r}"
        return Why("queued", f"It is in the broker, and no worker consumes {where}; start one with that in its -Q.")
    where = f"the broker's queue {queue!r}" if queue and not is_guess else "a queue of the broker"
    return Why("queued", f"It is in {where}, waiting for a worker; if it stays, see that one consumes that queue.")


def in_serial_queue(queue: str) -> Why:
    return Why("queued", f"It is in the backlog of the serial queue {queue!r}; `status` shows how that is moving.")


def undelivered(lane: str, queue: str | None) -> Why:
    return Why("undelivered", f"{vanishing(lane, queue)}, or cancel the call.")


def vanishing(lane: str, queue: str | None) -> str:
    where = f"the queue {queue!r}" if queue else "its queue"
    return (
        f"The lane {lane!r} has stopped sending its first call, as four copies left {where} and no worker reported "
        "one, which happens when a worker without celery_lockable runs them; give every such worker the package and "
        "`resume --lane`"
    )


def scheduled(seconds: float, host: str) -> Why:
    keeper = f"The worker {host} keeps it" if host else "It waits"
    return Why("scheduled", f"{keeper} until its ETA, in {duration(max(seconds, 0))}; nothing needs doing.")


def held(host: str, starts: int) -> Why:
    if starts >= 3:
        return asleep(None, [], starts)
    why = "waits for room in its pool or for its task's rate_limit"
    return Why("held", f"The worker {host} has it, and it {why}; `celery inspect active` shows what fills the pool.")


def asleep(lock: str | None, other_runs: Sequence[str], starts: int) -> Why:
    if other_runs:
        runs = ", ".join(other_runs)
        return Why("blocked", f"It waits for task {runs} to end, which runs under its lock {lock!r}; explain that one.")
    if starts:
        return Why("blocked", f"It pauses before its next start, as {_repeats(starts)}; {_LET_OTHERS_GO_ON}.")
    return Why("blocked", "It waits for another run under its lock to end; `list` shows the locks that are held.")


def debounced(key: str, seconds: float) -> Why:
    if seconds < -1:
        return Why(
            "debounced", f"Its burst under {key!r} ended {duration(-seconds)} ago; start a worker, which sends it."
        )
    when = f"in {duration(max(seconds, 0))}, unless another call comes first"
    return Why("debounced", f"It is the newest call of a burst under {key!r}, and runs {when}; nothing needs doing.")


def paused_burst(lane: str) -> Why:
    return Why("paused", f"Its burst waits in the lane {lane!r}, which is paused; `resume --lane` lets it run.")


def joined(holder: str) -> Why:
    return Why("joined", f"It is a duplicate, and waits to share the result of task {holder}; explain that one.")


def replaced(host: str, *, is_running: bool) -> Why:
    if is_running:
        cure = "which waits until it has stopped; a body in the threads or solo pool must call current_lease().check()"
        return Why("running", f"It is running on {host}, but has been replaced by a newer call, {cure}.")
    return Why("replaced", "A newer call has replaced it, and it is being recorded as revoked; nothing needs doing.")


def at_limit(limit: str, holders: Sequence[str]) -> Why:
    behind = f", which task {', '.join(holders)} holds" if holders else ""
    return Why("blocked", f"It waits its turn at the {limit}{behind}; `status` shows how many others wait.")


def backing_off(state: str, limit: str, until: float) -> Why:
    end = f"{strftime('%Y-%m-%d %H:%M:%S', gmtime(until))} UTC, in {duration(max(until - time(), 0))}"
    return Why(state, f"It waits for the {limit}, which backs off until {end}; `resume --rate` ends that sooner.")


def running(host: str, starts: int) -> Why:
    if starts > 3:
        return Why("running", f"It is running on {host}, but {_repeats(starts - 1)}; {_LET_OTHERS_GO_ON}.")
    return Why("running", f"It is running on {host}; if it hangs, `celery control terminate SIGKILL ID` stops it.")


def worker_is_silent(host: str, seconds: float, left: float) -> Why:
    return Why(
        "stalled",
        f"The worker {host} has it, but has not reached Redis for {duration(seconds)}, so it is cut off, frozen or "
        f"dead; check that worker, whose hold ends in {duration(max(left, 0))}.",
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
