"""The checks of calls that are sent unchecked, revoked, given a time limit or one delivery, or sent past their lock."""

from tests.faults.finding import Finding
from tests.faults.timeline import BACKEND_DOWN, DEATHS, GRACE
from tests.faults.workload import LEASE, LONGEST_BODY, QUEUED, SERIAL_TIMEOUT, TIME_LIMIT

TIME_LIMIT_ERRORS = ("TimeLimitExceeded", "SoftTimeLimitExceeded")
#: The pools in which Celery enforces each option.
_ENFORCED_BY = {"time_limit": ("prefork", "gevent"), "soft_time_limit": ("prefork",), SERIAL_TIMEOUT: ("prefork",)}


def was_skipped(call, record, excuses):
    """A worker may skip an unchecked call that has never started, if another call may have had its lock."""
    if not call.kind.unchecked or call.runs or record.results.get(call.id) != "TaskLocked":
        return False
    others = (it for it in reversed(record.calls.values()) if it.plan.key == call.plan.key and it.answer != "rejected")
    for other in (it for it in others if it.began < record.failed_at[call.id]):
        was_let_in = other.runs or record.results.get(other.id) != "TaskLocked"
        kept_for = LEASE + GRACE + (0 if other.returns else QUEUED)
        if was_let_in and excuses.calm(other.last_seen, call.began) <= kept_for:
            return True
    return False


def replacement_was_skipped(call, record, excuses):
    """A replacement is a duplicate if another call got the lock, after it had lapsed or could not be passed on."""
    if call.plan.ending != "replace" or not call.runs or record.results.get(call.id) != "TaskLocked":
        return False
    run, failed = call.runs[-1], record.failed_at[call.id]
    was_unchecked = excuses.struck(excuses.breaks | {"cut off", "full redis"}, run.process, run.start, run.seen)
    return bool(was_unchecked or excuses.lapsed(run, failed))


def was_revoked(call, record, excuses):
    """That is stored, unless the result backend refused it as Celery terminated the body."""
    if call.plan.revoke and call.revoke_began <= record.revoked_at.get(call.id, 0):
        return True
    return any(excuses.struck(BACKEND_DOWN, None, call.revoke_began, run.seen + GRACE) for run in _terminated(call))


def _terminated(call):
    """The runs that a revoke may have stopped. A killed body was last seen at its last tick."""
    runs = call.runs if call.kind.intervention == "terminate" else []
    return [run for run in runs if run.interrupted and call.revoke_began < run.seen + GRACE / 2]


def was_freed(record, holder, moment):
    """Whether a caller may have taken the holder's lock from it by then, with ``unlock``, ``release`` or ``revoke``."""
    if holder.kind.intervention not in ("unlock", "release"):
        return holder.revoke_began < moment
    others = (it for it in record.calls.values() if it.plan.key == holder.plan.key and it is not holder)
    return any(it.plan.frees_the_lock and it.began < moment and it.settled > holder.began for it in others)


def was_released(record, key, process, moment):
    """Whether ``release`` may have taken that lock from a call which the worker had. ``unlock`` ends no lease."""
    holders = (it for it in record.calls.values() if it.plan.key == key and it.kind.intervention == "release")
    recent = (it for it in holders if it.began < moment < it.last_seen + LEASE)
    return any(was_freed(record, it, moment) for it in recent if process in {each.process for each in it.receipts})


def ran_out_of_time(call, record, excuses):
    """Its failure is stored, unless the result backend refused it."""
    if not call.plan.time_limit:
        return False
    if record.results.get(call.id) in TIME_LIMIT_ERRORS:
        return record.failed_at[call.id] >= call.began + TIME_LIMIT
    return any(excuses.struck(BACKEND_DOWN, None, run.start, run.start + LONGEST_BODY) for run in call.runs)


def used_up_its_delivery(call, record, excuses):
    """It fails with TooManyDeliveries, if a worker may have died or lost its lease while it had the call."""
    if call.plan.kind != "one delivery" or record.results.get(call.id) != "TooManyDeliveries":
        return False
    failed = record.failed_at[call.id]
    if call.runs:
        return bool(excuses.died(call.runs[-1]))
    deaths = excuses.struck(DEATHS - {"kill producer"}, None, call.began, failed, anyone=True)
    return bool(deaths) or excuses.held_up_a_worker(call.began, failed)


def why_taken_for_dead(call, record, excuses):
    """If its worker could not report that a time limit or a revoke had stopped it, it is recorded as lost."""
    given_up = record.given_up.get(call.id)
    cut = [run for run in call.runs if run.outcome == "cut"] if call.plan.time_limit else _terminated(call)
    return next(filter(None, (excuses.lapsed(run, given_up) for run in cut if given_up)), None)


def revokes(record, excuses):
    """A call that has not started when ``revoke`` returns never does.

    With Redis away, the cancel waits for a worker, as that of a locked call does without the result backend.
    A worker in trouble may have started the call, and give it back.
    """
    troubles = DEATHS | excuses.breaks | excuses.suspensions | {"full redis", "slow redis", "hung loop", "warm restart"}
    for call in record.calls.values():
        if call.runs and call.runs[0].granted > call.revoke_answered + 0.05:  # a fence may be a little ahead
            end = excuses.soon_after(None, call.revoke_answered)
            names = troubles | BACKEND_DOWN if call.kind.until else troubles
            if not excuses.struck(names, None, call.began - GRACE, end, anyone=True):
                yield Finding("unwanted", f"{call.runs[0]} ran, though it was revoked at {call.revoke_answered:.3f}")


def time_limits(record, excuses):
    """A pool that can enforce a time limit stops the body, unless a fault keeps the worker from its timers."""
    names = {fault.name for fault in excuses.faults} - {"plain backlog", "full redis"}
    for run in record.runs.values():
        is_enforced = record.pools.get(run.process) in _ENFORCED_BY.get(run.call.plan.time_limit, ())
        is_overdue = is_enforced and run.seen > run.start + TIME_LIMIT + GRACE
        if is_overdue and not excuses.struck(names, run.process, run.granted - GRACE, run.seen):
            yield Finding("stuck", f"{run} outlasted its {run.call.plan.time_limit}")


def bypasses(record, excuses):
    """No lock rejects a call with ``lock_bypass``."""
    for call in record.calls.values():
        if call.plan.kind == "bypass" and call.answer == "rejected":
            yield Finding("lost", f"{call} was rejected at {call.answered:.3f}, though it had lock_bypass")


CHECKS = (revokes, time_limits, bypasses)
ENDINGS = (was_skipped, replacement_was_skipped, was_revoked, ran_out_of_time, used_up_its_delivery)
