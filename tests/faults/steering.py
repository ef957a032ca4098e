"""The checks of full lanes, and of the operator's limits, pauses and commands, and the demand that it reads."""

from bisect import bisect_left
from itertools import pairwise
from math import inf

from tests.faults.finding import Finding
from tests.faults.rates import over_the_rate
from tests.faults.workload import MOST_WAITING

#: A fence may be a little ahead of Redis's clock.
_MARGIN = 0.05


def _known_values(name, record):
    """Yield each change that certainly gave the limit its value, with the times between which it did.

    A change that raised may reach Redis at any time, even just after the next one.
    """
    changes = record.changes.get(name, [])
    for before, change, after in zip([None, *changes], changes, [*changes[1:], None], strict=False):
        if all(each.answered < inf for each in filter(None, (before, change))):
            yield change, change.answered + _MARGIN, after.began if after else inf


def stops(name, record):
    """The times in which the operator may have had the limit at 0."""
    if not (changes := record.changes.get(name)):
        return []
    moving = [(start, end) for change, start, end in _known_values(name, record) if change.value != 0]
    return [(a[1], b[0]) for a, b in pairwise([(0, changes[0].began), *moving, (inf, inf)])]


def changed_limits(record, excuses):
    """A start obeys the value that the operator has set. What was running already goes on."""
    for name, runs in record.runs_by_key(lambda run: run.call.kind.steered).items():
        runs = sorted(runs, key=lambda run: run.granted)
        grants = [run.granted for run in runs]
        for change, start, end in _known_values(name, record):
            under_it = runs[bisect_left(grants, start) : bisect_left(grants, end)] if change.value is not None else []
            if change.kind == "rate" and change.value:
                yield from over_the_rate(under_it, change.value, excuses)
                continue
            for run in under_it:
                beside = [other for other in runs if other.start < run.granted < other.seen] if change.value else []
                if (excess := len(beside) + 1 - change.value) > 0:
                    gone = [*filter(None, (excuses.lapsed(other, run.granted) for other in beside))]
                    what = f"{run} started beside {len(beside)} others, with the limit set to {change.value}"
                    kind = "over the rate" if change.kind == "rate" else "overlap"
                    yield Finding(kind, what, gone[0] if len(gone) >= excess else None)


def paused_lanes(record, excuses):
    """While a lane is paused, only the call that had its slot may start."""
    for name, runs in record.runs_by_key(lambda run: run.call.plan.kind == "paused lane").items():
        for change, start, end in _known_values(name, record):
            started = {run.call: run for run in runs if change.value == 0 and start <= run.granted < end}
            for run in list(started.values())[1:]:
                yield Finding("unwanted", f"{run} got a slot in a lane that was paused at {change.answered:.3f}")


def full_lanes(record, excuses):
    """A bounded lane refuses a call only if enough others may be waiting."""
    calls = [call for call in record.calls.values() if call.plan.kind == "bounded"]
    others = [(it.began, it.runs[-1].start if it.runs else inf) for it in calls if it.answer != "full"]
    for call in (call for call in calls if call.answer == "full"):
        if sum(began <= call.answered and call.began <= start for began, start in others) < MOST_WAITING:
            yield Finding("error", f"{call} was refused at {call.answered:.3f}, though its lane had room")


def commands(record, excuses):
    """A command raises only in an outage, and there is no demand once the work is over."""
    for command, process, start, end, error in record.failed_commands:
        what = f"the operator's {command} at {start:.3f}: {error}"
        yield Finding("error", what, excuses.command_failed(command, process, start, end))
    for queue, demand in record.demand_left.items():
        if demand:
            yield Finding("leftover", f"a demand of {demand} for the queue {queue}")


CHECKS = (changed_limits, paused_lanes, full_lanes, commands)
