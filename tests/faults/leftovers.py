"""Which small keys a fault may leave behind. Each method returns the excuse's name, or None."""

from collections import Counter
from itertools import chain

from tests.faults.timeline import DEATHS, GRACE


class Leftovers:
    def __init__(self, record, timeline, failovers):
        self._record, self._timeline, self._failovers = record, timeline, failovers
        self._with_a_mark, self._forgotten = set(), Counter(name for _, name in record.lost_lanes)

    def excuse(self, key):
        return self._mark(key) or self._count(key) or self._note(key) or self._awaited(key)

    def _count(self, key):
        """A redelivered call's starts are counted. Any worker with a copy may count one, and the last removes them."""
        call, timeline = self._record.by_id.get(key.partition(":starts:")[2]), self._timeline
        if not (call and call.plan.late and call.runs):
            return None
        first, last = call.receipts[0].at - GRACE, max(run.seen for run in call.runs) + GRACE
        cut = timeline.struck(DEATHS | timeline.breaks | timeline.suspensions, None, first, last, anyone=True)
        return "a fault left a redelivered call's count" if cut else None

    def _mark(self, key):
        """A retry or a delayed call marks its lane as it joins, and removes the mark once no copy can follow."""
        lane, timeline = key.partition(":joined:")[2].partition(":")[2], self._timeline
        if self._forgotten[lane] and self._failovers.lane_lost(lane, self._record.last_event):
            self._forgotten[lane] -= 1
            return "a call that a failover had lost kept its mark"
        for call in self._record.calls.values() if lane else ():
            if call.may_use_lane(lane) and call not in self._with_a_mark and (excuse := self._cut(call, timeline)):
                self._with_a_mark.add(call)
                return excuse
        return None

    def _cut(self, call, timeline):
        is_terminated = call.id in self._record.revoked_ids and any(run.interrupted for run in call.runs)
        for process, start, end in _markings(call):
            cuts, end = timeline.breaks | DEATHS | {"cut off"}, timeline.soon_after(process, end)
            if is_terminated or timeline.struck(cuts, process, start, end, anyone=not process):
                return "a retry or a delayed call was cut off before it removed its mark"
        # The worker that takes a burst over keeps the mark, in case the first was only slow.
        cuts = timeline.breaks | timeline.suspensions | DEATHS - {"kill child", "kill producer"}
        is_moved = call.kind.debounced and call.receipts
        if is_moved and timeline.struck(cuts, None, call.began, call.receipts[0].at + GRACE / 2, anyone=True):
            return "a worker was cut off as it moved a burst to its lane"
        return None

    def _note(self, key):
        """A worker notes a call that awaits its ETA, and removes the note when it is due. The first release cannot."""
        if not (call := self._record.by_id.get(key.partition("{delayed:")[2][:-1])):
            return None
        (noted_at, _, process), timeline = call.receipts[0], self._timeline
        others = (each.receipts for each in self._record.calls.values())
        old_lived_on = any(it.at > noted_at and it.process in self._record.old_processes for it in chain(*others))
        if old_lived_on and timeline.struck(DEATHS | timeline.broker_breaks, process, noted_at, noted_at + GRACE):
            return "a worker of the first release took over a delayed call"
        return self._failovers.write_lost(call)

    def _awaited(self, key):
        """While a delayed call may replace others, its lane remembers it and the newest call."""
        lane = key.partition(":expected:")[2] or key.partition(":newest:")[2]
        if not (ids := self._record.awaited.get(lane)):
            return None
        # A call that raised, or whose producer died, has no id that we know of.
        unsent = [call for call in self._record.calls.values() if call.plan.key == lane and call.id is None]
        calls = [self._record.by_id.get(each) for each in ids]
        is_explained = calls.count(None) <= sum(bool(call.plan.countdown) for call in unsent)
        if is_explained and all(self._never_came(call) for call in calls if call):
            return "a fault kept a delayed call from telling its lane that it had come"
        return None

    def _never_came(self, call):
        """It was lost on the way, which is a finding of its own, or a fault struck as a worker took it in."""
        due = call.began + (call.plan.countdown or 0)
        if call.receipts:
            start = end = max(call.receipts[0].at, due)
        elif call.id in self._record.revoked_at:  # a worker that drops a call reports no receipt
            start, end = due, self._record.revoked_at[call.id]
        else:
            return True
        cuts = self._timeline.breaks | DEATHS - {"kill producer", "kill child"} | {"cut off"}
        is_cut = self._timeline.struck(cuts, None, start - GRACE / 2, end + GRACE / 2, anyone=True)
        return is_cut or self._failovers.write_lost(call)


def _markings(call):
    """The process, if it is known, and the times of each step in which the call may have marked its lane."""
    if call.plan.ending in ("retry", "back off"):
        yield from ((run.process, run.start, run.seen) for run in call.runs if run.attempt == 0)
    for attempt in {each.attempt for each in call.receipts if call.joins_at_a_worker(each.attempt)}:
        sent = max((run.seen for run in call.runs if run.attempt < attempt), default=call.began)
        yield None, sent, min(each.at for each in call.receipts if each.attempt == attempt) + GRACE / 2
