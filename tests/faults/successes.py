"""The checks of ``lock_until="succeeded"``: one success in a period, and a failure shuts nobody out."""

from tests.faults.excuse_kinds import Excuse
from tests.faults.finding import Finding
from tests.faults.timeline import BACKEND_DOWN, GRACE
from tests.faults.workload import SUCCESS_PERIOD, VISIBILITY


def _is_a_success(run):
    return run.call.kind.until == "succeeded" and run in run.call.returns


def once_in_a_period(record, excuses):
    """After a success, no body starts under its key until the period from that call is over."""
    for runs in record.runs_by_key(lambda run: run.call.kind.until == "succeeded").values():
        successes = []
        for run in sorted(runs, key=lambda run: run.granted):
            first = successes[-1] if successes else None
            if first and run.granted < first.call.began + SUCCESS_PERIOD - 0.002:  # Redis counts in milliseconds
                what = f"{run} ran in the period of the success {first}"
                yield Finding("duplicate", what, _why_unmarked(first, successes, run, excuses))
            successes += [run] * _is_a_success(run)


def _why_unmarked(first, successes, again, excuses):
    """A key has one mark. So an older success that is marked late can stand in the place of the one that followed."""
    for run in (each for each in reversed(successes) if each.start + SUCCESS_PERIOD >= first.granted):
        if excuse := excuses.lapsed(run, again.start):
            return excuse
    return Excuse.DIED_BEFORE_THE_ACK if excuses.died(first) else None


def open_after_a_failure(record, excuses):
    """A call that is made after the holder's failure can be seen is accepted."""
    for call in record.calls.values():
        holder = record.by_id.get(call.id) if call.answer == "rejected" else None
        # A second delivery of the holder takes the lock again.
        if holder and holder.failure_stored < call.began and len(holder.receipts) == 1:
            what = f"{call} was rejected at {call.answered:.3f}, after the failure of {holder} could be seen"
            if not excuses.struck(BACKEND_DOWN, None, call.began - GRACE, call.answered):  # nobody can see it then
                yield Finding("stuck", what)


def shared_a_success(call, record, excuses):
    """Whether a call that never ran to its end found a success as it started. A body returns its call's number."""
    if call.kind.until != "succeeded" or not call.receipts:
        return False
    if source := record.calls.get(record.results.get(call.id)):
        sources = source.returns if source.plan.key == call.plan.key else []
    elif _may_have_been_refused(call, excuses):
        sources = [run for run in record.runs.values() if _is_a_success(run) and run.call.plan.key == call.plan.key]
    else:
        return False
    return any(call.began <= run.start + SUCCESS_PERIOD for run in sources)


def awaits_a_lost_message(call):
    """Whether no worker got its last message. Its lock then lasts ``lockable_queued_period``, which is an hour.

    Other locks are given a short period for that wait. The loss of the message is a finding of its own.
    """
    attempt = max((run.attempt + 1 for run in call.runs if run.outcome == "retry"), default=0)
    is_sent = call.kind.until == "succeeded" and call.answer == "accepted"
    return is_sent and all(each.attempt != attempt for each in call.receipts)


def keys_that_await_lost_messages(record):
    """Return a part of each such key's name."""
    calls = filter(awaits_a_lost_message, record.calls.values())
    return {part for call in calls for part in (f":call:{call.id}", f"{{task:{call.plan.key}}}")}


def _may_have_been_refused(call, excuses):
    """Whether a full result backend may have refused its result, or that of the success."""
    received, _, process = call.receipts[-1]
    end = excuses.soon_after(process, received + VISIBILITY)
    return excuses.struck({"full backend"}, None, call.began - SUCCESS_PERIOD, end)


CHECKS = (once_in_a_period, open_after_a_failure)
