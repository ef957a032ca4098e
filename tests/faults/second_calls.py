"""The checks of which calls need not run, and which must not: debounced, replaced, joined, cancelled and the like."""

from bisect import bisect_left
from math import inf

from tests.faults.finding import Finding, grouped
from tests.faults.timeline import GRACE
from tests.faults.workload import LEASE


def _key_of(call):
    """Tasks share a concurrency key, but each has its own debounce keys."""
    return call.plan.key, call.plan.task if call.kind.debounced else None


class SecondCalls:
    def __init__(self, record, excuses):
        self._record, self._excuses = record, excuses
        calls = [call for call in record.calls.values() if call.kind.debounced or call.kind.replaces]
        calls.sort(key=lambda call: call.began)
        self._by_key = grouped(calls, _key_of)
        self._bursts = grouped(
            (call for call in calls if call.kind.debounced and call.id is not None), lambda call: call.id
        )

    def gave_way(self, call):
        """Whether a call that never ran to its end had a right not to."""
        if call.cancels:
            return call.id in self._record.revoked_ids and (call.was_cancelled or len(call.cancels) > 1)
        if call.plan.expires:
            return self._record.revoked_at.get(call.id, 0) >= call.began + call.plan.expires - 0.002
        if call.plan.kind == "purged":
            return any(at < self._record.revoked_at.get(call.id, 0) for at in self._record.purges)
        if call.answer == "joined" and not call.runs:
            return self._shares_a_result(call)
        # A call whose lease ran out before its worker could give it back is recorded as failed, though it was replaced.
        failed = self._record.failed_at.get(call.id)
        has_lapsed = call.kind.replaces and failed and self._excuses.taken_for_dead_at(call, failed)
        if has_lapsed or (call.id in self._record.revoked_ids and _key_of(call) in self._by_key):
            revoked = failed or self._record.revoked_at.get(call.id, inf)
            newer = (other for other in self._calls_like(call) if other is not call and other.settled > call.began)
            return any(other.began < revoked for other in newer)
        # Of a burst that no worker ever received, only one call counts as lost.
        others = (other for other in self._bursts.get(call.id, ()) if other is not call and other.settled > call.began)
        return not call.receipts and any(other.receipts or other.began > call.began for other in others)

    def why_not_revoked(self, call):
        """Celery sends a retry and then stores RETRY. If held up in between, it overwrites that retry's REVOKED."""
        if not (call.kind.replaces and call.runs and (last := call.runs[-1]).outcome == "retry"):
            return None
        stored = self._excuses.soon_after(last.process, last.seen)
        was_replaced = any(call.began < other.began < stored for other in self._calls_like(call))
        return self._excuses.lapsed(last, stored) if was_replaced and call.id in self._record.retrying_ids else None

    def _calls_like(self, call):
        return self._by_key[_key_of(call)]

    def _shares_a_result(self, call):
        """It has its holder's result, or that of a later run under the same lock. A body returns its call's number."""
        result = self._record.results.get(call.id)
        if result == "OutOfMemoryError":  # the full backend's own error, which Celery stores for any task if it can
            since = self._record.by_id.get(call.holder_id, call).began  # the error may be the holder's result
            return bool(self._excuses.struck({"full backend"}, None, since - LEASE, call.last_seen + LEASE))
        if result not in (None, "WorkerLostError") and result == self._record.results.get(call.holder_id):
            return True
        if result == "Reject":  # Celery stores that for an unsent retry, and the broker may yet deliver the call again
            runs = (run for run in self._record.runs.values() if run.call.plan.key == call.plan.key)
            failed = self._record.failed_at[call.id]
            return any(run.outcome == "retry unsent" and call.began - GRACE <= run.seen <= failed for run in runs)
        source = self._record.calls.get(result)
        runs = source.runs if source and source.plan.key == call.plan.key else []
        return any(run.outcome == "done" and run.seen >= call.began for run in runs)

    def unwanted(self):
        checks = (self._too_early, self._debounced, self._replaced, self._outdated, self._joined, self._cancelled)
        for check in (*checks, self._dropped):
            for what, excuse in check():
                yield Finding("unwanted", what, excuse)

    def _next_accepted(self, call):
        """The first call of its key to be accepted, of those that were made after it had been, with no countdown."""
        calls = self._calls_like(call)
        first = bisect_left(calls, call.settled, key=lambda each: each.began)
        accepted = (each for each in calls[first : first + 50] if each.answer == "accepted" and not each.plan.countdown)
        return min(accepted, key=lambda each: each.answered, default=None)

    def _too_early(self):
        """A call awaits its countdown, and a workflow's last step the return of the steps before it."""
        for call in self._record.calls.values():
            if call.runs and (call.answer == "not due" or call.runs[0].start < self._due(call)):
                yield f"{call.runs[0]} ran before it was due", None

    def _due(self, call):
        """gevent's timers go by the clock of its loop's last turn, so plain Celery can end a countdown early there."""
        is_timed_by_gevent = any(self._record.pools.get(each.process) == "gevent" for each in call.receipts)
        return call.began + (call.plan.countdown - 0.002 if call.plan.countdown and not is_timed_by_gevent else 0)

    def _debounced(self):
        """One call of a burst runs, once its period has passed with no other call."""
        for burst in self._bursts.values():
            ran = [call for call in burst if call.runs]
            for call in ran:
                due = min(call.began + call.plan.debounce, self._longest_wait_ends(burst)) - 0.002
                newer = self._next_accepted(call)
                if call.runs[0].start < due:
                    yield f"{call.runs[0]} began before its debounce period was over", None
                elif newer and newer.answered < due:
                    yield f"{call.runs[0]} ran, though {newer} came within its debounce period", None
                elif call is not ran[0]:
                    yield f"{call} and {ran[0]} were one burst, and both ran", None

    def _longest_wait_ends(self, burst):
        """The earliest that it can have. A recent call that got no answer may have begun the burst."""
        first = burst[0]
        if not first.plan.max_wait:
            return inf
        in_doubt = (each for each in self._calls_like(first) if each.settled == inf and each.began > first.began - 30)
        return min(each.began for each in (first, *in_doubt)) + first.plan.max_wait

    def _replaced(self):
        for calls in self._by_key.values():
            runs = sorted((run for call in calls if call.kind.replaces for run in call.runs), key=lambda run: run.start)
            for before, run in zip([None, *runs], runs, strict=False):
                if not (newer := self._next_accepted(run.call)):
                    continue
                what, excuse = f"{run} ran, though {newer} had replaced it at {newer.answered:.3f}", None
                if newer.answered < self._due(run.call):
                    is_unwanted = True  # it came to its lane after the newer call
                elif run.call.kind.replaces == "waiting":
                    # It was certainly still parked if another call had the slot.
                    is_unwanted = before and run is run.call.runs[0] and before.seen > newer.answered < run.granted
                    excuse = is_unwanted and self._excuses.lapsed(before, newer.answered)
                else:
                    is_slow_to_stop = self._excuses.calm(max(newer.answered, run.start), run.seen) > LEASE
                    is_unwanted = run.granted > newer.answered or is_slow_to_stop
                if is_unwanted:
                    yield what, excuse or self._excuses.rejoined(run.call, run.start)

    def _outdated(self):
        """A call with a countdown replaces the older ones at a time that we cannot see, but before it starts."""
        for calls in self._by_key.values():
            newest = None
            for run in sorted((call.runs[0] for call in calls if call.runs), key=lambda run: run.start):
                if newest and run.call.settled < newest.call.began:
                    excuse = self._excuses.lapsed(run, newest.start) or self._excuses.rejoined(run.call, newest.start)
                    yield f"{run} ran after the newer {newest}", excuse
                elif run.call.kind.replaces and run.call.plan.countdown:
                    newest = run

    def _joined(self):
        """A joined call runs its own body only if its holder left no result."""
        for call in self._record.calls.values():
            holder = self._record.by_id.get(call.holder_id) if call.runs else None
            has_result = holder and self._record.results.get(holder.id) == holder.number and len(holder.runs) == 1
            # If the holder had ended, it joined a copy of that message, which leaves no result of its own.
            if has_result and holder.runs[0].seen < call.began and len(holder.receipts) > 1:
                continue
            # The lock of a holder that waits for longer than a lease may lapse, and it then has no result yet.
            if has_result and holder.runs[0].start < max(holder.began + LEASE, call.began):
                excuse = self._excuses.lapsed(holder.runs[0], call.runs[0].start)
                yield f"{call.runs[0]} ran, though it had joined {holder.runs[0]}", excuse

    def _cancelled(self):
        """A cancel that wins found the call before its start, or between two attempts. It never starts after that."""
        for call in self._record.calls.values():
            for run in call.runs if call.was_cancelled else ():
                what = f"{run} ran, though its cancel won at {call.cancel_answered:.3f}"
                if run.granted > call.cancel_answered:
                    yield what, None
                elif run.outcome == "done" or run.seen > call.cancel_answered:
                    yield what, self._excuses.forgot_its_start(run, call.cancel_answered)

    def _dropped(self):
        """A call does not start once its lane has refused it, it has expired, or a purge has revoked it."""
        for call in self._record.calls.values():
            for run in call.runs:
                if call.answer == "full":
                    yield f"{run} ran, though its lane had refused it", None
                elif call.plan.expires and run.granted > call.answered + call.plan.expires + 0.002:
                    yield f"{run} was started after it had expired", None
                elif call.plan.kind == "purged" and run.granted > self._record.revoked_at.get(call.id, inf):
                    yield f"{run} ran, though it had been purged", None
