"""The checks that work moves on. Some look for a stall that ends by itself, when the fault that set it off ends."""

from bisect import bisect_left
from itertools import accumulate, pairwise
from math import sqrt
from statistics import median

from tests.faults.finding import Finding, grouped
from tests.faults.steering import stops
from tests.faults.timeline import BACKEND_DOWN, DEATHS, GRACE
from tests.faults.workload import BACK_OFF, LEASE, LONGEST_BODY, VISIBILITY

#: The longest that waiting work may stand still in calm: a recovery, a restart, then a turn behind a slow body.
STALL = 2 * LEASE + 2 * LEASE + 2 * LONGEST_BODY
#: The longest that a limit may stand idle while someone wants it: a dead holder, then a dead waiter.
LOCK_STALL = 2 * LEASE + GRACE
#: The longest that a worker with a free slot may leave a whole class of work alone. Most faults last longer.
STANDSTILL = LEASE * 1.25
#: How long Celery may take to be back after a short break of the broker.
_RECONNECTING = 3 * LEASE
_ENDS = DEATHS | {"warm restart"}


def lanes_and_queues(record, excuses):
    """A serial queue or a lane with work waiting moves on."""
    for runs in record.runs_by_key(lambda run: run.call.kind.limit or run.call.kind.lane).values():
        busy_until = 0
        for run in runs:
            idle = max(busy_until, run.call.answered, run.repair.began if run.repair else 0)
            may_be_passed = run.call.plan.priority is not None  # by any number of tasks with a better one
            is_late = run.keeps_its_place and not may_be_passed and idle + STALL < run.start
            if is_late and excuses.calm(idle, run.start, _waits_of(run, idle, record, excuses)) > STALL:
                what = f"nothing of its key ran from {idle:.3f} until {run}"
                excuse = excuses.kept_by_a_deadlock(run.call.plan.key, idle, run.start, STALL)
                yield Finding("stuck", what, excuse or _given_back_late(run, record, excuses))
            busy_until = max(busy_until, run.seen)


def _given_back_late(run, record, excuses):
    """A worker that was held up kept the call from its lane. The usual limit counts from when it gave the call back."""
    if excuse := excuses.rejoined(run.call, run.start):
        back = record.rejoined[run.call.id][0]
        return excuse if excuses.calm(back, run.start, _waits_of(run, back, record, excuses)) <= STALL else None
    return None


def _waits_of(run, since, record, excuses):
    """The times in which it had to wait. A serial queue's message waits behind those that its owner has fetched."""
    plan = run.call.plan
    names = {"fleet outage"} if plan.second_fleet else {"plain backlog"} if plan.kind == "serial" else set()
    waits = excuses.spans(names, None, since, run.start, anyone=True) + stops(plan.key, record)
    return waits + _without_a_broker({"restart broker"}, excuses)


def _without_a_broker(names, excuses):
    """Those faults, each with the time to reconnect. Celery pauses for 2 s more after each try that fails."""
    breaks = (fault for fault in excuses.faults if fault.name in names)
    return [(it.at, it.until + max(_RECONNECTING, 2 * sqrt(it.until - it.at) + 2)) for it in breaks]


def idle_limits(record, excuses):
    """Ordinary code can get a Lock that nobody holds, and a turn at a rate under which nothing starts."""
    by_rate, first_timeouts, blamed = record.runs_by_rate(), {}, set()
    guarded = record.holders() | {name: sorted(runs, key=lambda run: run.start) for name, runs in by_rate.items()}
    starts = {key: [run.start for run in runs] for key, runs in guarded.items()}
    held_until = {key: [0, *accumulate((run.seen for run in runs), max)] for key, runs in guarded.items()}
    for at, key in record.timeouts:
        holders = bisect_left(starts.get(key, []), at)
        since = max(first_timeouts.setdefault((key, holders), at), held_until.get(key, [0])[holders])
        if at - since > LOCK_STALL and (key, holders) not in blamed:
            back_offs = [(it.since, it.answered + BACK_OFF) for it in record.back_offs if it.call.plan.key == key]
            if excuses.calm(since, at, back_offs) > LOCK_STALL:
                blamed.add((key, holders))
                yield Finding("stuck", f"nobody had {key} from {since:.3f} to {at:.3f}, and nobody could get it")


def plain_tasks(record, excuses):
    """A worker with a free slot starts a plain task, whatever befalls a Redis that is not its broker."""
    for process, runs in _bodies_by_worker(record).items():
        for index, run in enumerate(runs):
            call = run.call
            if not call.probes_the_queue or call.plan.countdown or run.start - call.answered <= STANDSTILL:
                continue
            earlier = (runs[n] for n in reversed(range(index)))
            ahead = next((it for it in earlier if it.call.may_start_before(call)), None)
            if ahead and not _may_have_come_again(run, record, excuses):
                since = max(call.answered, ahead.start)
                waits = _without_a_broker(excuses.broker_breaks, excuses)
                waits += excuses.pool_waits_for_redis(process, since, run.start)
                if excuses.idle(process, since, run.start, excuses.plain_delays | _ENDS, waits) > STANDSTILL:
                    yield Finding("stuck", f"its worker had a free slot from {since:.3f} until {run}", plain=True)


def guarded_tasks(record, excuses):
    """A worker that goes on with plain tasks does not leave all guarded ones alone, unless it cannot reach Redis."""
    for process, runs in _bodies_by_worker(record).items():
        plain = []  # the runs since its last guarded one
        for run in runs:
            if not run.call.is_guarded:
                plain += [run] * (run.call.plan.kind != "filler" and not (run.attempt or run.call.after))
                continue
            passed, plain = [each.start for each in plain if each.call.began > run.call.answered], []
            if len(passed) < 3 or (end := passed[-1]) - (start := passed[0]) <= STANDSTILL:
                continue
            outages = excuses.spans(excuses.suspensions | {"slow redis"}, process, start, end, LEASE)
            outages += _without_a_broker({"restart broker"}, excuses)  # it starts nothing without its broker
            # A full Redis refuses new calls, so there may be no guarded work but a call that is on its way back.
            names = {"hung loop"} | ({"full redis"} if _may_have_come_again(run, record, excuses) else set())
            if excuses.idle(process, start, end, names, outages) > STANDSTILL:
                yield Finding("stuck", f"its worker started only plain tasks from {start:.3f} until {run}")


def _bodies_by_worker(record):
    runs = (run for run in record.runs.values() if run.attempt is not None)
    return grouped(sorted(runs, key=lambda run: run.start), lambda run: run.process)


def _may_have_come_again(run, record, excuses):
    """Its message may have spent the time with another worker, or in Redis, and not in this worker's reach."""
    call = run.call
    is_free = not (call.kind.limit or call.kind.lane or call.plan.countdown)
    is_overdue = record.broker == "redis" and run.received >= call.began + VISIBILITY - GRACE
    lost = excuses.struck(excuses.losing | _ENDS - {"kill producer"}, None, call.began, run.received, anyone=True)
    return not is_free or len(call.receipts) > 1 or is_overdue or lost


def fleets(record, excuses):
    """The first fleet goes on under a limit that it shares with the second, also while the second is down."""
    calls = (call for call in record.calls.values() if call.plan.kind.startswith("shared") and call.runs)
    for sharing in grouped(calls, lambda call: call.plan.rate is None).values():
        first_fleet = [call for call in sharing if not (call.plan.second_fleet or call.plan.countdown)]
        busy_until = 0
        for run in sorted((run for call in sharing for run in call.runs), key=lambda run: run.start):
            if busy_until + LOCK_STALL < run.start:
                waiting_since = (call.answered for call in first_fleet if call.runs[0].start >= run.start)
                since = max(busy_until, min(waiting_since, default=run.start))
                yield from _fleet_stood_still(run, since, record, excuses)
            busy_until = max(busy_until, run.seen)


def _fleet_stood_still(run, since, record, excuses):
    faults = excuses.struck(_ENDS | excuses.breaks | BACKEND_DOWN, None, since - 2 * LEASE, run.start, anyone=True)
    recoveries = [(it.at, it.until + 2 * LEASE) for it in faults if it.process not in record.second_fleet]
    if excuses.calm(since, run.start, recoveries) > LOCK_STALL:
        yield Finding("stuck", f"nothing ran under a shared limit from {since:.3f} until {run}")


def lanes_beside_a_backlog(record, excuses):
    """While plain tasks are queued, a lane's next call still follows the one before within a step."""
    lanes = record.runs_by_key(lambda run: run.call.plan.kind == "lane").values()
    turns = [
        (a.seen, b.start) for runs in lanes for a, b in pairwise(runs) if b.keeps_its_place and b.call.answered < a.seen
    ]
    for backlog in excuses.struck({"plain backlog"}, None, 0, record.last_event):
        inside = (turn for turn in turns if backlog.at <= turn[0] <= backlog.until)
        waits = [0 if _others_had_their_turn(record, *turn) else excuses.calm(*turn) for turn in inside]
        if len(waits) >= 5 and median(waits) > GRACE:
            what = f"lanes took {median(waits):.1f} s for each call in the backlog that began at {backlog.at:.3f}"
            yield Finding("stuck", what)


def _others_had_their_turn(record, start, end):
    """On a slow machine, a lane waits long for the other lanes. They then have over a third of all starts."""
    runs = [run for run in record.runs.values() if run.attempt is not None and start < run.start < end]
    return 3 * sum(run.call.kind.lane and not run.call.plan.second_fleet for run in runs) > len(runs)


CHECKS = (lanes_and_queues, idle_limits, plain_tasks, guarded_tasks, fleets, lanes_beside_a_backlog)
