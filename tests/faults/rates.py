"""The checks of rates and back-offs, in tasks and in ordinary code."""

from bisect import bisect_left

from tests.faults.finding import Finding
from tests.faults.timeline import FREEZES
from tests.faults.workload import BACK_OFF, BURST

#: How many starts in a row a rate is checked over.
_WINDOW = 100
#: A rate may count a start 10 ms early, and Redis counts in milliseconds.
_EARLY = 0.012


def rates(record, excuses):
    """In any ``t`` seconds a rate counts at most ``BURST + rate * t`` starts."""
    for runs in record.runs_by_rate().values():
        earliest, rate, blamed = [excuses.counted_from(run) for run in runs], runs[0].call.plan.rate, 0
        for first, since in enumerate(earliest):
            inside = [n for n in range(first, min(first + _WINDOW, len(runs))) if earliest[n] >= since]
            for count, n in enumerate(inside if first >= blamed else (), start=1):
                if (excess := count - BURST - rate * (runs[n].granted - since + _EARLY)) > 0:
                    what, blamed = f"{count} starts at {rate:g} a second, from {since:.3f} to {runs[n]}", n + 1
                    lost = [*filter(None, (excuses.failovers.lost(earliest[k], runs[k].start) for k in inside[:count]))]
                    yield Finding("over the rate", what, lost[0] if len(lost) >= excess else None)
                    break


def late_starts(record, excuses):
    """A call's body begins soon after its rate has counted it, or it would bunch with later ones."""
    for runs in record.runs_by_rate().values():
        for run in runs:
            if run.attempt is not None and run.start > excuses.soon_after(run.process, run.granted):
                yield Finding("over the rate", f"{run} was counted long before, at {run.granted:.3f}")


def back_offs(record, excuses):
    """Nothing starts under a rate while it backs off."""
    by_rate = record.runs_by_rate()
    for call, process, since, answered in record.back_offs:
        runs = by_rate[call.plan.rate_name]
        first, last = (
            bisect_left(runs, at, key=lambda run: run.granted) for at in (answered, since + BACK_OFF - _EARLY)
        )
        if early := [run for run in runs[first:last] if excuses.counted_from(run) > answered + _EARLY]:
            # Ordinary code gets an error if it cannot tell Redis. A task logs that, and backs off alone.
            names = excuses.breaks | FREEZES - {"starved", "brief freeze"} | {"cut off", "full redis"}
            is_alone = not call.plan.is_local and excuses.struck(names, process, since, answered)
            excuse = "Redis could not be told of the back-off" if is_alone else excuses.failovers.lost(since, answered)
            yield Finding("over the rate", f"{early[0]}, though {call} had backed off at {answered:.3f}", excuse)


CHECKS = (rates, late_starts, back_offs)
