"""The checks of batches. To the other checks a batch is its first call, which alone has runs."""

from itertools import pairwise

from tests.faults.excuse_kinds import Excuse
from tests.faults.finding import Finding, grouped
from tests.faults.workload import BATCH_SIZE


def _runs_by_batch(record):
    runs = sorted((run for run in record.runs.values() if run.items), key=lambda run: run.start)
    return grouped(runs, lambda run: run.batch_id)


def _accepted_by_batch(record):
    calls = (call for call in record.calls.values() if call.kind.batched and call.answer == "accepted")
    return grouped(calls, lambda call: call.id)


def _calls_in(run, record):
    return [record.calls[number] for number in dict.fromkeys(number for number, _ in run.items)]


def calls_left_to_their_batch(record):
    """The calls that are not lost for having no run. Of a batch that never ran, one call counts as lost."""
    ran, left = _runs_by_batch(record), set()
    for batch_id, calls in _accepted_by_batch(record).items():
        left |= set(calls if batch_id in ran else sorted(calls, key=lambda call: not call.receipts)[1:])
    return left


def items(record, excuses):
    """Each accepted call is in the batch whose id it got, and in no other. A batch that runs again is whole."""
    batches, batch_of = _runs_by_batch(record), {}
    for batch_id, runs in batches.items():
        for first, again in pairwise(runs):
            if first.items != again.items:
                yield Finding("lost", f"{again} had other items than {first}")
        for call in {call: None for run in runs for call in _calls_in(run, record)}:
            if batch_of.setdefault(call, batch_id) != batch_id:
                yield Finding("repeat", f"{call} was in two batches", _added_twice(call, excuses))
    for batch_id, calls in _accepted_by_batch(record).items():
        numbers = {number for run in batches.get(batch_id, ()) for number, _ in run.items}
        for call in (call for call in calls if numbers and call.number not in numbers):
            yield Finding("lost", f"{call} was not in its batch, {batches[batch_id][0]}")


def _added_twice(call, excuses):
    """Redis remembers a call for a lease, in case its caller gets no reply and adds it again."""
    was_held_up = excuses.long_suspensions(call.process, call.began, call.answered)
    is_retried = was_held_up and excuses.struck(excuses.breaks, None, call.began, call.answered)
    return Excuse.HELD_UP if is_retried else None


def contents(record, excuses):
    """A batch has its calls' whole lists, once each and in order, and is over its size only for one long list."""
    for runs in _runs_by_batch(record).values():
        run, calls = runs[0], _calls_in(runs[0], record)
        if len(run.items) > BATCH_SIZE and len(calls) > 1:
            yield Finding("unwanted", f"{run} had {len(run.items)} items")
        if len({(call.plan.key, call.plan.task) for call in calls}) > 1:
            yield Finding("unwanted", f"{run} had calls with other arguments")
        expected = tuple((call.number, index) for call in calls for index in range(call.plan.items))
        if twice := [call for call in calls if run.items.count((call.number, 0)) > 1]:
            yield Finding("repeat", f"{twice[0]} was twice in {run}", _added_twice(twice[0], excuses))
        elif run.items != expected:
            kind = "out of order" if set(run.items) == set(expected) else "lost"
            yield Finding(kind, f"{run} had the items {run.items}")
        elif any(later.settled < call.began for place, call in enumerate(calls) for later in calls[place:]):
            yield Finding("out of order", f"{run} had the calls {[call.number for call in calls]}")


def one_at_a_time(record, excuses):
    """Only one batch of a key fills at a time, so no two each have a call that was made after one of the other's."""
    firsts = (runs[0] for runs in _runs_by_batch(record).values())
    for runs in grouped(firsts, lambda run: (run.call.plan.key, run.call.plan.task)).values():
        for pair in pairwise(sorted(runs, key=lambda run: run.call.began)):
            one, other = (_calls_in(run, record) for run in pair)
            if _has_an_earlier(one, other) and _has_an_earlier(other, one) and set(one).isdisjoint(other):
                yield Finding("out of order", f"the calls of {pair[0]} and of {pair[1]} were made by turns")


def _has_an_earlier(calls, others):
    return min(call.settled for call in calls) < max(other.began for other in others)


CHECKS = (items, contents, one_at_a_time)
