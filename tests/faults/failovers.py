"""What a failover's lost writes excuse. A call needs a write in the lost window: being alive across it is not enough.

Each public method returns the excuse's name, or None.
"""

from math import inf

from tests.faults.finding import grouped
from tests.faults.workload import POOL_SIZE

#: How far a write may be from the event in the history that it belongs to.
_NEAR = 0.25
_LOST, _LOST_FOR_ITS_LANE = "a failover lost the write", "a failover lost its lane's step before it"


class Failovers:
    def __init__(self, record, timeline):
        self._record, self._timeline = record, timeline
        self._lanes = grouped(filter(_has_a_lane, record.calls.values()), _lane_of)

    def lost(self, start, end, *, before=inf):
        """Redis lost a write that was made between these times. The loss explains nothing that came ``before`` it."""
        windows = self._record.lost_windows
        return _LOST if any(since <= end and start <= until and since < before for since, until in windows) else None

    def grant_lost(self, run):
        return self.lost(run.granted, run.start)

    def entry_lost(self, call):
        """Redis alone had the call, or its retry."""
        if not _has_a_lane(call):
            return None
        last = call.runs[-1] if call.runs else None
        start, end = (last.start, last.seen) if last else (call.began, call.answered)
        if call.joins_at_a_worker(last.attempt + 1 if last else 0):
            due = end + (call.plan.countdown or 0)
            end = max(due, min(self._timeline.first_plain_fetch(end), self._record.last_event)) + _NEAR
        return self.lost(start, end) or self._burst_was_sent(call)

    def _burst_was_sent(self, call):
        """Redis forgot that a burst had fallen due and gone to the broker, and so let this call into it."""
        for other in self._lanes[_lane_of(call)] if call.kind.debounced and not call.runs else ():
            due = other.began + other.plan.debounce
            if other.id == call.id and other.receipts and self.lost(due, due + _NEAR, before=call.began):
                return "a failover lost the end of its burst"
        return None

    def write_lost(self, *calls, before=inf):
        """One of these calls had a write in a lost window, or was sent on by a write of its lane that was lost."""
        windows = [window for window in self._record.lost_windows if window[0] < before]
        if any(self._wrote_in(call, window) for call in calls for window in windows):
            return _LOST
        return _LOST_FOR_ITS_LANE if any(self._was_next(call, each) for call in calls for each in windows) else None

    def lane_lost(self, name, moment):
        calls = (call for lane in self._lanes.values() for call in lane if call.may_use_lane(name))
        return any(self.write_lost(call, before=moment) for call in calls)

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
        if wait := call.plan.countdown or call.plan.debounce:
            yield call.began + wait, call.began + wait + _NEAR
        yield from ((each.at - _NEAR, each.at + _NEAR) for each in call.receipts)
        for run in call.runs:
            yield run.granted, run.start
            yield run.seen, run.seen + _NEAR

    def _was_next(self, call, window):
        """A step of its lane or of a limit that it waited for was lost, and it was among the next in its lane."""
        lane, (since, until) = self._lanes.get(_lane_of(call), ()), window
        received = min((each.at for each in call.receipts if each.at >= since), default=None)
        if not (_has_a_lane(call) and received and call.began <= until):
            return False
        ahead = sum(any(until < each.at < received for each in other.receipts) for other in lane if other is not call)
        if ahead >= (call.kind.limit or POOL_SIZE):
            return False
        return any(self._wrote_in(other, window) for other in lane) or self._was_woken(call, window)

    def _was_woken(self, call, window):
        """A run limit had refused it, and another run under that limit ended in the window."""
        (since, until), limits = window, call.plan.limit_names
        ended = (run for run in self._record.runs.values() if since - _NEAR <= run.seen <= until)
        is_asleep = call.receipts[0].at < until and not any(run.start < until for run in call.returns)
        return is_asleep and any(limits & {*run.holds, *run.call.plan.limit_names} for run in ended)


def _has_a_lane(call):
    return call.kind.lane or call.answer == "joined"


def _lane_of(call):
    """Calls without a key of their own share a lane if they have the same limits and the same queue."""
    return call.plan.key, None if call.kind.limit else (call.plan.limit_names, call.plan.second_fleet)
