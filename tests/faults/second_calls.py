"""The checks of debounce, newest wins, joining and cancelling: which calls need not run, and which must not."""

from bisect import bisect_left

from tests.faults.finding import Finding, grouped
from tests.faults.workload import LEASE


class SecondCalls:
    def __init__(self, record, excuses):
        self._record, self._excuses = record, excuses
        calls = [call for call in record.calls.values() if call.kind.debounced or call.kind.replaces]
        self._by_key = grouped(sorted(calls, key=lambda call: call.began), lambda call: call.plan.key)
        self._bursts = grouped(
            (call for call in calls if call.kind.debounced and call.id is not None), lambda call: call.id
        )

    def gave_way(self, call):
        """Whether a call that never ran to its end had a right not to."""
        if call.cancels:
            return call.id in self._record.revoked_ids and (call.was_cancelled or len(call.cancels) > 1)
        if call.answer == "joined" and not call.runs:
            return self._shares_a_result(call)
        if call.id in self._record.revoked_ids and call.plan.key in self._by_key:
            return any(other is not call and other.settled > call.began for other in reversed(self._calls_like(call)))
        # Of a burst that no worker ever received, only one call counts as lost.
        others = (other for other in self._bursts.get(call.id, ()) if other is not call and other.settled > call.began)
        return not call.receipts and any(other.receipts or other.began > call.began for other in others)

    def _calls_like(self, call):
        return self._by_key[call.plan.key]

    def _shares_a_result(self, call):
        """It has its holder's result, or that of a later run under the same lock. A body returns its call's number."""
        result = self._record.results.get(call.id)
        if result == "OutOfMemoryError":  # the full backend's own error, which Celery stores for any task if it can
            return bool(self._excuses.struck({"full backend"}, None, call.began - LEASE, call.last_seen + LEASE))
        if result not in (None, "WorkerLostError") and result == self._record.results.get(call.holder_id):
            return True
        source = self._record.calls.get(result)
        runs = source.runs if source and source.plan.key == call.plan.key else []
        return any(run.outcome == "done" and run.seen >= call.began for run in runs)

    def unwanted(self):
        for check in (self._debounced, self._replaced, self._joined, self._cancelled):
            for what, excuse, *calls in check():
                yield Finding("unwanted", what, excuse or self._excuses.failovers.write_lost(*calls))

    def _next_accepted(self, call):
        """The first call of its key to be accepted, of those that were made after it had been."""
        calls = self._calls_like(call)
        first = bisect_left(calls, call.settled, key=lambda each: each.began)
        accepted = (each for each in calls[first : first + 50] if each.answer == "accepted")
        return min(accepted, key=lambda each: each.answered, default=None)

    def _debounced(self):
        """One call of a burst runs, once its period has passed with no other call."""
        for burst in self._bursts.values():
            ran = [call for call in burst if call.runs]
            for call in ran:
                due, newer = call.began + call.plan.debounce - 0.002, self._next_accepted(call)
                if call.runs[0].start < due:
                    yield f"{call.runs[0]} began before its debounce period was over", None, call
                elif newer and newer.answered < due:
                    yield f"{call.runs[0]} ran, though {newer} came within its debounce period", None, call, newer
                elif call is not ran[0]:
                    yield f"{call} and {ran[0]} were one burst, and both ran", None, call, ran[0]

    def _replaced(self):
        for calls in self._by_key.values():
            runs = sorted((run for call in calls if call.kind.replaces for run in call.runs), key=lambda run: run.start)
            for before, run in zip([None, *runs], runs, strict=False):
                if not (newer := self._next_accepted(run.call)):
                    continue
                what, excuse = f"{run} ran, though {newer} had replaced it at {newer.answered:.3f}", None
                if run.call.kind.replaces == "waiting":
                    # It was certainly still parked if another call had the slot.
                    is_unwanted = before and run is run.call.runs[0] and before.seen > newer.answered < run.granted
                    excuse = is_unwanted and self._excuses.lapsed(before, newer.answered)
                else:
                    is_slow_to_stop = self._excuses.calm(max(newer.answered, run.start), run.seen) > LEASE
                    is_unwanted = run.granted > newer.answered or is_slow_to_stop
                if is_unwanted:
                    yield what, excuse, run.call, newer

    def _joined(self):
        """A joined call runs its own body only if its holder left no result."""
        for call in self._record.calls.values():
            holder = self._record.by_id.get(call.holder_id) if call.runs else None
            has_result = holder and self._record.results.get(holder.id) == holder.number and len(holder.runs) == 1
            # The lock of a holder that waits for longer than a lease may lapse, and it then has no result yet.
            if has_result and holder.runs[0].start < max(holder.began + LEASE, call.began):
                excuse = self._excuses.result_was_late(holder.runs[0], call.runs[0].start)
                yield f"{call.runs[0]} ran, though it had joined {holder.runs[0]}", excuse, call, holder

    def _cancelled(self):
        """A cancel that wins found the call before its start, or between two attempts. It never starts after that."""
        for call in self._record.calls.values():
            for run in call.runs if call.was_cancelled else ():
                what = f"{run} ran, though its cancel won at {call.cancel_answered:.3f}"
                if run.granted > call.cancel_answered:
                    yield what, None, call
                elif run.outcome == "done" or run.seen > call.cancel_answered:
                    yield what, self._excuses.forgot_its_start(run, call.cancel_answered), call
