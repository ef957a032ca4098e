"""Which small keys a fault may leave behind. Each method returns the excuse's name, or None."""

from tests.faults.timeline import DEATHS, GRACE


class Leftovers:
    def __init__(self, record, timeline, failovers):
        self._record, self._timeline, self._failovers = record, timeline, failovers

    def excuse(self, key):
        return self._count(key) or self._note(key)

    def _count(self, key):
        """A redelivered call's starts are counted. Any worker with a copy may count one, and the last removes them."""
        call, timeline = self._record.by_id.get(key.partition(":starts:")[2]), self._timeline
        if not (call and call.plan.late and call.runs):
            return None
        first, last = call.receipts[0].at - GRACE, max(run.seen for run in call.runs) + GRACE
        cut = timeline.struck(DEATHS | timeline.breaks | timeline.suspensions, None, first, last, anyone=True)
        return "a fault left a redelivered call's count" if cut else None

    def _note(self, key):
        """A worker notes a call that awaits its ETA, and removes the note when it is due."""
        call = self._record.by_id.get(key.partition("{delayed:")[2][:-1])
        return call and self._failovers.write_lost(call)
