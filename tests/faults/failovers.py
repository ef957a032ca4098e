"""What a failover's lost writes excuse. A call needs a write in the lost window: being alive across it is not enough.

Each public method returns the excuse's name, or None.
"""

from math import inf

from tests.faults.workload import BATCH_WAIT, LEASE

#: How far a write may be from the event in the history that it belongs to.
_NEAR = 0.25
_LOST = "a failover lost the write"


class Failovers:
    def __init__(self, record, timeline):
        self._record, self._timeline = record, timeline

    def lost(self, start, end, *, before=inf):
        """Redis lost a write that was made between these times. The loss explains nothing that came ``before`` it."""
        windows = self._record.lost_windows
        return _LOST if any(since <= end and start <= until and since < before for since, until in windows) else None

    def command_lost(self, command):
        """``command`` has the times at which it ``began`` and was ``answered``."""
        return self.lost(command.began, command.answered + _NEAR)

    def grant_lost(self, run):
        return self.lost(run.granted, run.start)

    def entry_lost(self, call):
        """Redis alone had the call, its retry, or the copy for its replay."""
        if call.kind.on_failure:
            return self.write_lost(call)
        if not _is_scheduled(call):
            return None
        last = call.runs[-1] if call.runs else None
        start, end = (last.start, last.seen) if last else (call.began, call.answered)
        if call.joins_at_a_worker(last.attempt + 1 if last else 0):
            due = end + (call.plan.countdown or 0)
            end = max(due, min(self._timeline.first_plain_fetch(end), self._record.last_event)) + _NEAR
        return self.lost(start, end)

    def write_lost(self, *calls, before=inf):
        """One of these calls had a write in a lost window."""
        windows = [window for window in self._record.lost_windows if window[0] < before]
        return _LOST if any(self._wrote_in(call, window) for call in calls for window in windows) else None

    def lane_lost(self, name, moment):
        calls = (call for call in self._record.calls.values() if _is_scheduled(call) and call.may_use_lane(name))
        return self.write_lost(*calls, before=moment)

    def _wrote_in(self, call, window):
        since, until = window
        return any(start <= until and since <= end for start, end in self._writes(call))

    def _writes(self, call):
        """The times in which each of its steps wrote to Redis. A lease that is only renewed is no step."""
        if not call.is_guarded:
            return
        if call.plan.kind != "serial" and call.answer != "not due":
            yield call.began, (call.answered if call.answered < inf else call.began) + _NEAR
        if call.cancels:
            yield call.cancels[0], min(call.cancel_answered, call.cancels[-1] + _NEAR)
        yield from ((each.began, min(each.answered, each.began + LEASE) + _NEAR) for each in call.repairs)
        if wait := call.plan.countdown or call.plan.debounce or call.kind.batched * BATCH_WAIT:
            yield call.began + wait, call.began + wait + _NEAR
        yield from ((each.at - _NEAR, each.at + _NEAR) for each in call.receipts)
        for run in call.runs:
            yield run.granted, run.start
            yield run.seen, run.seen + _NEAR


def _is_scheduled(call):
    return call.kind.lane or call.kind.on_failure or call.answer == "joined"
