"""The promises, checked against a record. Each check yields its findings, excused or not."""

from bisect import bisect_left, insort
from itertools import accumulate, pairwise
from math import inf

from tests.faults import batches, call_options, failures, rates, shared_objects, stalls, steering, successes
from tests.faults.excuse_kinds import Excuse
from tests.faults.excuses import Excuses
from tests.faults.finding import Finding, grouped
from tests.faults.second_calls import SecondCalls
from tests.faults.timeline import GRACE
from tests.faults.workload import LEASE, LONGEST_BODY, QUEUED

#: Each says whether a call had a right not to run to its end.
_OTHER_ENDINGS = (successes.shared_a_success, failures.was_discarded, *call_options.ENDINGS)


def check(record):
    excuses = Excuses(record)
    checks = (overlaps, fences, order, ranks, losses, repeats, duplicates, unwanted, stale_locks, aftermath)
    checks += (*rates.CHECKS, *stalls.CHECKS, *steering.CHECKS, *successes.CHECKS, *batches.CHECKS)
    checks += (*call_options.CHECKS, *shared_objects.CHECKS, failures.discards)
    return [finding for each in checks for finding in each(record, excuses)]


def _about(call, kind, what, excuse):
    plain = not (call.is_guarded or call.plan.is_local)
    return Finding(kind, what, excuse if excuse and (excuse.is_celerys_own or not plain) else None, plain)


def overlaps(record, excuses):
    """No more bodies at once than the limit, and none beside a writer. A holder that loses its lease says so."""
    for name, runs in record.holders().items():
        running = []
        for run in runs:
            running = [other for other in running if other.seen > run.start] + [run]
            while len(running) > min(other.holds[name] for other in running):
                stale, excuse = _first_excused(running, lambda other: excuses.lapsed(other, run.start))  # noqa: B023
                running.remove(stale)
                yield Finding("overlap", f"{stale} and {run if stale is not run else running[0]}, in {name}", excuse)
                if excuse and not (excuses.reported_losses(stale) or excuses.died(stale)):
                    yield Finding("silent", f"{stale} was overlapped, and lease_lost was not sent")


def fences(record, excuses):
    """A run's fence is above that of every earlier run. Runs that may be granted side by side have no order."""
    for name, runs in record.holders().items():
        runs = [run for run in runs if run.fence]
        starts, highest = [run.start for run in runs], list(accumulate(runs, lambda *two: max(two, key=_fence)))
        for index, run in enumerate(runs):
            before_it_asked = bisect_left(starts, run.asked, hi=index)
            if before_it_asked and (other := highest[before_it_asked - 1]).fence >= run.fence:
                excuse = None
            elif index and run.holds[name] == 1 and (other := highest[index - 1]).fence >= run.fence:
                excuse = excuses.lapsed(run, other.start)
            else:
                continue
            yield Finding("fence", f"{run} had the fence {run.fence} in {name}, after {other.fence}", excuse)


def _fence(run):
    return run.fence


def _first_excused(runs, excuse_for):
    """The oldest grant is the likeliest to have lapsed."""
    runs = sorted(runs, key=lambda run: run.granted)
    return next(((run, excuse) for run in runs if (excuse := excuse_for(run))), (runs[0], None))


def order(record, excuses):
    """No call starts while ``limit`` calls that were accepted before it was made have yet to start a run."""
    keys = record.runs_by_key(lambda run: run.call.kind.limit and run.call.plan.kind != "head start").values()
    # A burst or a batch joins its lane only when a worker sees that it is due, so those of two tasks have no order.
    for runs in (each for key in keys for each in grouped(key, _gathering_task).values()):
        limit, later = runs[0].call.kind.limit, []
        for run in reversed([run for run in runs if run.keeps_its_place]):
            while len(later) >= limit and later[limit - 1].call.answered < run.call.began:
                late, excuse = _first_excused(later[:limit], lambda other: _overtaken(other, run, excuses))  # noqa: B023
                later.remove(late)
                yield Finding("out of order", f"{late} came after {run}", excuse)
            # A later run of the same call stands for it already.
            if run.call.answer == "accepted" and not any(other in later for other in run.call.runs if other is not run):
                insort(later, run, key=lambda other: other.call.answered)
                del later[1000:]


def _gathering_task(run):
    return run.call.kind.gathers and run.call.plan.task


def ranks(record, excuses):
    """A call with a head start, or a replayed one, goes before each later-ranked call that is still parked."""
    for runs in record.runs_by_key(lambda run: run.call.plan.kind in ("head start", "kept in lane")).values():
        for index, late in enumerate(runs):
            came_at = _came_to_its_lane(late)
            for place in reversed(range(bisect_left(runs, came_at, hi=index, key=lambda run: run.start), index)):
                run, before = runs[place], runs[place - 1] if place else None
                is_new = run is run.call.runs[0] and not run.call.repairs
                # It was certainly without a slot if it had not been made, or another call had the lane's only one.
                is_made_later = came_at < run.call.began
                if is_new and (is_made_later or (before and came_at < before.seen)) and _outranks(late.call, run.call):
                    excuse = _overtaken(late, run, excuses)
                    if not (excuse or is_made_later):
                        excuse = excuses.lapsed(before, run.start)
                    yield Finding("out of order", f"{late} ranked before {run}, and came after it", excuse)
                    break


def _came_to_its_lane(run):
    """When a call's first run, or its replay, certainly waited in its lane. That is never, for any other run."""
    earlier = run.call.runs[: run.call.runs.index(run)]
    if not run.repair:
        return inf if earlier else run.call.settled
    tries = [it for it in run.call.repairs if it.began <= run.start and (it.has_worked or it.answered == inf)]
    return tries[-1].answered if tries and all(other.start < tries[-1].began for other in earlier) else inf


def _outranks(call, other):
    return call.settled - (call.plan.head_start or 0) + 0.002 < other.began - (other.plan.head_start or 0)


def _overtaken(late, by, excuses):
    earlier = [run for run in late.call.runs if run.start < late.start]
    for run in (late, *earlier):
        if run.granted < by.start and (lapse := excuses.lapsed(run, by.start)):
            return lapse
    if excuse := excuses.rejoined(late.call, by.start) or (earlier and excuses.step_repeated(late.call)):
        return excuse
    if excuse := excuses.passed_an_old_callers(late.call, by.call):
        return excuse
    if excuses.sent_unchecked(late.call):
        return Excuse.STEP_JOINED_LATE
    # An interrupted task runs again first, but the copy of a finished one comes when the broker sends it.
    done = [run for run in earlier if run.attempt == late.attempt and not run.interrupted]
    return excuses.repeat(done[-1], late) if done and late.call.plan.kind == "serial" else None


def losses(record, excuses):
    """Every accepted call runs to its end, and a call fails at the producer only in an outage."""
    second_calls, in_batches = SecondCalls(record, excuses), batches.calls_left_to_their_batch(record)
    for call in record.calls.values():
        if call.after and not call.runs:
            yield from _last_step_lost(call, record, excuses)
            continue
        if call.answer in (None, "error") and not call.after:
            yield _about(call, "error", f"{call} at {call.began:.3f}: {call.error}", excuses.unanswered(call))
        is_owed = call.runs or (call.answer in ("accepted", "joined") and call not in in_batches)
        if is_owed and not any(run.outcome in ("done", "gave in") for run in call.runs):  # noqa: SIM102
            if not (second_calls.gave_way(call) or any(each(call, record, excuses) for each in _OTHER_ENDINGS)):
                what = str(call.runs[-1]) if call.runs else f"{call}, made at {call.began:.3f}, never ran"
                excuse = second_calls.why_not_revoked(call) or call_options.why_taken_for_dead(call, record, excuses)
                yield _about(call, "lost", what, excuse or _why_unfinished(call, excuses))


def _last_step_lost(call, record, excuses):
    """It is owed if its workflow was accepted, and the steps before it returned."""
    if call.answer == "not due" or any(step.answer != "accepted" for step in call.after):
        return
    excuse = excuses.step_unsent(call)
    if call.answer == "accepted":
        excuse = excuse or excuses.not_started(call, 0, call.began)
    what = f"{call}, due at {call.began:.3f} in a {call.plan.workflow}, never ran"
    # If a guarded step was taken for dead, the loss is ours to answer for, even if the last step is plain.
    yield Finding("lost", what, excuse) if excuse is Excuse.HELD_UP else _about(call, "lost", what, excuse)


def unwanted(record, excuses):
    """A call that was cancelled, replaced, debounced or joined to another does not run."""
    return SecondCalls(record, excuses).unwanted()


def _why_unfinished(call, excuses):
    if call.kind.on_failure:
        return failures.why_never_put_right(call, excuses)
    if not call.runs:
        return excuses.not_started(call, 0, call.began)
    last = max(call.runs, key=lambda run: (run.attempt, run.start))
    if last.outcome == "retry":
        return excuses.not_started(call, last.attempt + 1, last.start)
    if last.outcome == "retry unsent" and (excuse := excuses.unsent_retry(last)):
        return excuse
    if not (deaths := excuses.died(last)):
        return None
    if call.plan.late:
        return excuses.acked_when_cut(last) or excuses.not_started(call, last.attempt, deaths[0].at)
    return Excuse.DIED_AFTER_THE_ACK


def repeats(record, excuses):
    """Each attempt runs once."""
    for call in record.calls.values():
        for runs in grouped(call.runs, lambda run: run.attempt).values():
            for first, again in pairwise(sorted(runs, key=lambda run: run.granted)):
                excuse = excuses.repeat(first, again)
                yield _about(call, "repeat", f"{first}, again at {again.start:.3f}", excuse)


def duplicates(record, excuses):
    """No call is accepted while another certainly holds its task lock."""
    # A "succeeded" lock may let a call in when in doubt, as every call looks for a success when it starts.
    locked = (call for call in record.calls.values() if call.kind.until not in (None, "succeeded"))
    sent = (call for call in locked if (call.answer == "accepted" or call.runs) and not call.kind.unchecked)
    for holders in grouped(sent, lambda call: call.plan.key).values():
        calls = [call for call in holders if call.answer == "accepted"]
        beginnings = [call.began for call in calls]
        for holder in holders:
            for start, end, run in _holds(holder):
                for call in calls[bisect_left(beginnings, start) : bisect_left(beginnings, end)]:
                    if call.answered < end and not call_options.was_freed(record, holder, call.answered):
                        what = f"{call} was accepted at {call.answered:.3f} under the lock of {run or holder}"
                        lapse = excuses.lapsed(run, call.answered) if run else None
                        yield Finding("duplicate", what, lapse or excuses.period_cut_short(holder, call.began))
                        break


def _holds(call):
    """Start, end and run. Whatever dies, a lock stands for a lease from its call, until a worker frees it."""
    if call.kind.until == "period":
        since = call.answered if call.answer == "accepted" else call.runs[0].start
        return [(since, call.began + call.kind.period - 0.002, None)]  # Redis counts in milliseconds
    if call.answer != "accepted":
        return []
    queued = (
        call.answered,
        min([call.began + LEASE - 0.002, *call.cancels, *(each.at for each in call.receipts)]),
        None,
    )
    # A later run of the same attempt is a copy, which holds no lock once the first has let go of it.
    firsts = [runs[0] for runs in grouped(call.runs, lambda run: run.attempt).values()]
    return [queued, *((run.start, run.seen, run) for run in firsts if call.kind.until == "finished")]


def stale_locks(record, excuses):
    """A task lock rejects nobody once its call has ended or died and a lease has passed, or its period is over."""
    blamed = set()
    for call in record.calls.values():
        holder = record.by_id.get(call.id) if call.answer == "rejected" else None
        if holder is None or holder in blamed or successes.awaits_a_lost_message(holder):
            continue
        if holder.kind.until == "period":
            since, allowed = holder.answered, holder.kind.period
        elif any(each.at > call.began for each in holder.receipts) or any(r.seen > call.began for r in holder.runs):
            continue
        elif holder.runs and holder.runs[-1].outcome != "retry":
            since = max(holder.runs[-1].seen, *(each.at for each in holder.receipts))
            allowed = LEASE + (QUEUED if holder.plan.late and holder.runs[-1].interrupted else 0)
        else:
            since = max([holder.answered, *(each.at for each in holder.receipts), *(r.seen for r in holder.runs)])
            allowed = QUEUED + LONGEST_BODY
        if holder.kind.until == "succeeded" and holder.returns:
            allowed = max(allowed, holder.kind.period)
        if call.began - since > allowed and excuses.calm(since, call.began) > allowed + GRACE:
            blamed.add(holder)
            what = f"{holder}, last heard of at {since:.3f}, held its lock at {call.began:.3f}"
            yield Finding("stuck", what)


def aftermath(record, excuses):
    """Once the work is over and the workers have stopped, no key of ours is left."""
    awaiting = successes.keys_that_await_lost_messages(record)
    for key in (key for key in record.keys_left if not any(part in key for part in awaiting)):
        holds = key.endswith((":leases", "{scheduler}:calls")) or ":waiting:" in key
        yield Finding("stuck" if holds else "leftover", f"the key {key}", excuses.note_left(key))
    for at, name in record.lost_lanes:
        yield Finding("error", f"lane_lost was sent for {name} at {at:.3f}, though Redis lost nothing of it")
    for at, keys, process in record.lost_leases:
        if not (excuses.lease_lost(at, process) or call_options.was_released(record, keys[0], process, at)):
            yield Finding("error", f"{process} lost its lease on {keys[0]} at {at:.3f}, though nothing held it up")
    for call in record.failed_reentries:
        yield Finding("error", f"{call} held an RLock, and did not get the same hold when it took it again")
    for process, stacks, aborted in record.hung:
        yield Finding("stuck", f"{process} did not shut down", excuses.hung(process, stacks, aborted))
    for process, entry in record.logged:
        yield Finding("error", f"{process} logged {entry.splitlines()[0]}", excuses.logged(entry))
    for fault in record.faults.values():
        if fault.name == "crash":
            yield Finding("error", f"{fault.process} exited unasked: {fault.cause[:150]!r}", excuses.crash(fault))
