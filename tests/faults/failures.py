"""Why a call that should be kept, or should pause its lane, may never have run to its end, and the check of discards.

The operator puts each such call right, also one that has died. So a death is no excuse, as it is for other calls.
"""

from math import inf

from tests.faults.excuse_kinds import Excuse
from tests.faults.finding import Finding
from tests.faults.workload import LEASE


def was_discarded(call, record, excuses):
    return call.id in record.discarded_ids


def discards(record, excuses):
    """A replay finds nothing after a discard, unless a run that had been taken for dead has failed since."""
    for call in (call for call in record.calls.values() if call.plan.kind == "discarded"):
        for replay in (each for each in call.repairs if each.has_worked):
            lapse = next(filter(None, (excuses.lapsed(run, replay.answered) for run in call.runs)), None)
            what = f"{call} was replayed at {replay.began:.3f}, though it had been discarded"
            yield Finding("unwanted", what, lapse or excuses.rejoined(call, replay.answered))


def why_never_put_right(call, excuses):
    """Return an ``Excuse``, or None. Nothing may lose the call that has paused a lane."""
    if call.kind.on_failure == "pause":
        return None
    last = max(call.runs, key=lambda run: run.start, default=None)
    return _had_no_room(call, last, excuses) or (None if call.kind.lane else _lost_by_the_broker(call, last, excuses))


def _had_no_room(call, last, excuses):
    """Redis keeps a call as it fails, or when the lease of its dead worker has run out."""
    since = last.granted if last else call.began
    until = max(call.last_seen, excuses.failed_at(call) or 0)
    has_failed = last or excuses.failed_at(call)
    for fault in excuses.struck({"full redis"}, None, since, inf) if has_failed else ():
        if excuses.calm(until, fault.at) <= 2 * LEASE:
            return Excuse.NO_ROOM_TO_KEEP
    return None


def _lost_by_the_broker(call, last, excuses):
    """Outside the scheduler, only the broker has a call that has not started, or that is ``acks_late``."""
    if not last:
        return excuses.not_started(call, 0, call.began)
    if not call.plan.late or last.repair:
        return None
    if last.outcome == "failed" and excuses.left_unreported(last):
        return Excuse.GONE_BEFORE_KEEPING
    deaths = excuses.died(last)
    return excuses.not_started(call, last.attempt, deaths[0].at) if deaths else None
