"""The checks of rates, costs and back-offs, in tasks and in ordinary code."""

from bisect import bisect_left
from dataclasses import astuple
from itertools import accumulate
from math import inf

from tests.faults.excuse_kinds import Excuse
from tests.faults.finding import Finding
from tests.faults.timeline import FREEZES, GRACE
from tests.faults.workload import BACK_OFF

#: How many starts in a row a rate is checked over.
_WINDOW = 100
#: A rate may count a start 10 ms early, and Redis counts in milliseconds.
_EARLY = 0.012


def rates(record, excuses):
    """In any ``t`` seconds, the costs that a rate counts and their corrections are at most ``burst + rate * t``."""
    for name, runs in record.runs_by_rate().items():
        yield from over_the_rate(runs, runs[0].call.plan.rate, excuses, record.corrections[name].values())


def over_the_rate(runs, rate, excuses, corrections=()):
    """``runs`` are in the order of their grants. One that costs more than the burst may use all that it costs."""
    earliest, blamed = [excuses.counted_from(run) for run in runs], 0
    corrections = [*filter(None, (_least_effect(each, excuses) for each in corrections))]
    for first, since in enumerate(earliest):
        if first < blamed:
            continue
        inside = [n for n in range(first, min(first + _WINDOW, len(runs))) if earliest[n] >= since]
        nearby = [each for each in corrections if since <= each[2]][: 2 * _WINDOW]
        for count, costs in enumerate(accumulate(runs[n].call.plan.units for n in inside), start=1):
            last = runs[inside[count - 1]]
            used, burst = costs + _corrected(nearby, since, last.granted), last.call.plan.burst
            if used > max(burst, last.call.plan.units) + rate * (last.granted - since + _EARLY):
                what, blamed = f"{used:g} units at {rate:g} a second, from {since:.3f} to {last}", inside[count - 1] + 1
                yield Finding("over the rate", what)
                break


def _least_effect(correction, excuses):
    """Return its units, and the times between which Redis took them. One in doubt counts only if it is downwards.

    A report that cannot reach Redis is only logged, and may still arrive when the outage is over.
    """
    units, process, began, answered = astuple(correction)
    troubles = excuses.struck(excuses.breaks | excuses.delays, process, began - GRACE, answered)
    if answered < inf and not troubles:
        return units, began, answered
    return (units, began, excuses.soon_after(process, began if answered == inf else answered)) if units < 0 else None


def _corrected(corrections, start, end):
    """The least that they can have added between these times."""
    up = (units for units, began, answered in corrections if units > 0 and start < began and answered < end)
    return sum(up) + sum(units for units, began, _ in corrections if units < 0 and began <= end + _EARLY)


def late_starts(record, excuses):
    """A call's body begins soon after its rate has counted it, or it would bunch with later ones."""
    for runs in record.runs_by_rate().values():
        for run in runs:
            if run.attempt is not None and run.start > excuses.soon_after(run.process, run.granted):
                yield Finding("over the rate", f"{run} was counted long before, at {run.granted:.3f}")


def back_offs(record, excuses):
    """Nothing starts under a rate, or in a lane, while it backs off."""
    lanes = record.runs_by_key(lambda run: run.call.plan.kind == "breaker")
    by_rate = record.runs_by_rate() | {key: sorted(runs, key=lambda run: run.granted) for key, runs in lanes.items()}
    for call, process, since, answered in record.back_offs:
        runs = by_rate[call.plan.rate_name]  # without a rate, that is its key
        first, last = (
            bisect_left(runs, at, key=lambda run: run.granted) for at in (answered, since + BACK_OFF - _EARLY)
        )
        if early := [run for run in runs[first:last] if excuses.counted_from(run) > answered + _EARLY]:
            # Ordinary code gets an error if it cannot tell Redis. A task logs that, and backs off alone.
            names = excuses.breaks | FREEZES - {"starved", "brief freeze"} | {"cut off", "full redis"}
            is_alone = not call.plan.is_local and excuses.struck(names, process, since, answered)
            excuse = Excuse.OUTAGE if is_alone else None
            yield Finding("over the rate", f"{early[0]}, though {call} had backed off at {answered:.3f}", excuse)


CHECKS = (rates, late_starts, back_offs)
