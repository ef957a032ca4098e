"""What each fault excuses. An excuse needs a fault that struck that process, in that window of time.

Each method returns an ``Excuse``, or None.
"""

import re
from collections import Counter
from dataclasses import replace
from math import inf

from tests.faults.cluster import time_of
from tests.faults.excuse_kinds import Excuse
from tests.faults.faults import LONG
from tests.faults.timeline import BACKEND_DOWN, DEATHS, FREEZES, GRACE, Timeline
from tests.faults.workload import LEASE, POOL_SIZE, VISIBILITY

#: A line of ours in a stack. Our dispatcher is in that of every plain message too, which it only passes on.
_OURS = re.compile("celery_lockable/(?!worker/dispatcher|compat/consumer)")
#: Where a cold shutdown begins in a stack: in its signal handler, or in the steps that follow that.
_COLD_SHUTDOWN = re.compile(r'in on_cold_shutdown|celery/worker/worker\.py", line \d+, in terminate')


class Excuses(Timeline):
    def __init__(self, record):
        super().__init__(record)
        self._on_redis, self._spent = record.broker == "redis", Counter()

    def lease_lost(self, at, process):
        """Why a live process may have lost a lease. It can take a lease to notice, or to be able to say so."""
        since = at - LEASE - GRACE
        if any(at >= fault.at + LEASE / 2 for fault in self._hangs(process, since, at)):
            return Excuse.HELD_UP
        children = {stall.pid for stall in self._record.stalls if stall.process == process} | {None}
        long = (fault for child in children for fault in self.long_suspensions(process, 0, at, child))
        if any(at <= self.soon_after(process, fault.until) + LEASE for fault in long):
            return Excuse.HELD_UP
        return None

    def _hangs(self, process, start, end):
        """Celery's cold shutdown can block the loop for half a minute, and the watchdog then lets go too."""
        return self.struck({"hung loop", "cold restart"}, process, start, end)

    def _replies_unread(self, process, start, end):
        """The faults that can block a worker's loop. It then cannot read that Redis has started a call, or renew it.

        An outage of the result backend is one, as Celery stores some states from its loop.
        """
        return self._hangs(process, start, end) + self.struck({"backend outage"}, process, start, end)

    def taken_for_dead_at(self, call, moment):
        """Whether its lease may have run out by then. A blocked loop is enough if its body had not begun."""
        is_unread = not any(run.start < moment for run in call.runs)
        blocked = self._replies_unread(None, moment - LEASE - GRACE, moment - LEASE / 2)
        return bool(is_unread and blocked) or any(self.lease_lost(moment, worker) for worker in self._record.pools)

    def held_up_a_worker(self, start, end):
        """Whether a worker may have lost, in that time, the lease of a call that it had not begun."""
        suspended = any(self.long_suspensions(worker, start, end) for worker in self._record.pools)
        return suspended or any(self._replies_unread(worker, start, end) for worker in self._record.pools)

    def reported_losses(self, run):
        end = self.soon_after(run.process, run.seen) + LEASE
        return [
            at
            for at, keys, process in self._record.lost_leases
            if process == run.process and not run.holds.keys().isdisjoint(keys) and run.granted <= at <= end
        ]

    def rejoined(self, call, moment):
        """Its lane had moved on by ``moment``, as the worker that was about to start it was held up for a lease."""
        at, worker = self._record.rejoined.get(call.id, (0, None))
        for fault in self.long_suspensions(worker, call.began, at) + self._replies_unread(worker, call.began, at):
            if moment >= fault.at + LEASE / 2 and at <= self.soon_after(worker, fault.until) + LEASE:
                return Excuse.HELD_UP
        return None

    def passed_an_old_callers(self, late, by):
        """Workers look every second for the calls that a caller with version 0.1 has stored."""
        old = self._record.old_processes
        if late.process in old and by.process not in old and self.calm(late.answered, by.began) <= 1 + GRACE:
            return Excuse.PASSED_AN_OLD_CALL
        return None

    def counted_from(self, run):
        """The earliest that its rate can have counted it."""
        if run.attempt is None:
            return run.call.began
        return run.granted

    def forgot_its_start(self, run, moment):
        """Redis took the run for one that had yet to start."""
        return Excuse.DIED_BEFORE_THE_ACK if self.died(run) else self.lapsed(run, moment)

    def failed_at(self, call):
        return self._record.failed_at.get(call.id)

    def left_unreported(self, run):
        """Whether its worker died as it ended, or shut down before it could reach Redis again."""
        end = self.soon_after(run.process, run.seen)
        outage = self.struck(self.breaks | {"cut off"}, run.process, run.seen, end)
        return bool(self.died(run) or (outage and self.struck({"warm restart"}, run.process, run.seen, end)))

    def repeat(self, first, again):
        """Why one attempt may have run twice."""
        call = first.call
        if call.plan.kind == "one delivery":
            return None
        if call.plan.late and self.died(first):
            return Excuse.DIED_BEFORE_THE_ACK
        if sum(run.attempt == first.attempt - 1 and run.outcome != "done" for run in call.runs) > 1:
            return Excuse.REPEAT_SENT_MORE
        if excuse := self.step_repeated(call) or self._later_copy(first, again) or self._taken_for_dead(first, again):
            return excuse
        if call.plan.late and call.is_guarded and (lapse := self.lapsed(first, again.granted)):
            return lapse
        # A worker whose loop hangs cannot keep a failed call, so it lets that call's lease run out.
        must_be_kept = call.plan.late and call.kind.on_failure and first.outcome == "failed"
        if must_be_kept and self._hangs(first.process, first.seen, self.soon_after(first.process, first.seen)):
            return Excuse.HELD_UP
        if call.is_in_lane(first.attempt):
            return self._stored_twice(call, again) if call.kind.unchecked else None
        remembered = first.outcome and first.start < again.received < first.seen + LEASE - GRACE / 2
        if call.kind.until and remembered and not (self.died(first) or self._forgotten(first, again)):
            return None
        return self._ack_lost(first, again) or self._sent_twice(first) or self._result_refused(first, again)

    def _stored_twice(self, call, again):
        """Redis knows the copy of a message with no ETA for only a lease after a worker has acknowledged it."""
        if again.granted < call.began + LEASE:
            return None
        if self.struck(self.broker_breaks, None, call.began, again.granted):
            return Excuse.REPLY_LOST
        is_overdue = self._on_redis and again.granted >= call.began + VISIBILITY - GRACE
        if is_overdue and self.struck(self.delays, None, call.began, again.granted, anyone=True):
            return Excuse.PAST_THE_VISIBILITY_TIMEOUT
        return None

    def _later_copy(self, first, again):
        """Once a call has backed off or been put right, a copy of its first message looks like the second attempt."""
        copies = {"back off": [again], "fail": [again, first]}.get(first.call.plan.ending, [])
        earlier = [run for run in first.call.runs if run.attempt < first.attempt]
        return next(filter(None, (self.repeat(run, copy) for run in earlier for copy in copies)), None)

    def _taken_for_dead(self, first, again):
        """The operator runs again whatever was recorded as failed, as a call is if its worker falls silent."""
        if not again.repair:
            return None
        if self.died(first):
            return Excuse.DIED_BEFORE_THE_ACK
        # Outside the scheduler a run has no fence, so its lease may have begun at any time since its receipt.
        for run in (first, again) if not first.call.kind.lane else ():
            if self.long_suspensions(run.process, run.received, run.start):
                return Excuse.HELD_UP
        return self.lapsed(first, again.granted) or self.rejoined(first.call, again.start)

    def _forgotten(self, first, copy):
        """A lease that lapsed, the first run's or the waiting copy's, took the news of the first's end with it."""
        waiting = replace(copy, fence=None, start=copy.received, seen=copy.granted)
        overdue = copy.granted >= first.seen + LEASE
        return self.lapsed(first, copy.granted) or (overdue and self.lapsed(waiting, copy.granted))

    def _acked_by(self, run):
        """The solo pool sends no acknowledgement while it runs a body."""
        if self._record.pools.get(run.process) != "solo":
            return self.soon_after(run.process, run.busy_until if run.call.plan.late else run.start)
        end = self.soon_after(run.process, run.seen)
        bodies = (other for other in self._record.runs.values() if other.process == run.process)
        return end + sum(other.seen - other.start for other in bodies if run.seen <= other.start <= end)

    def _ack_lost(self, first, again):
        """Why the broker may have delivered it again."""
        acked, serial = self._acked_by(first), first.call.plan.kind == "serial"
        if self.struck(DEATHS - {"kill child"}, first.process, first.granted, acked):
            return Excuse.DIED_BEFORE_THE_ACK
        if self.struck({"kill child"}, first.process, first.granted, acked, first.pid):
            return Excuse.DIED_BEFORE_THE_ACK
        # As a warm shutdown begins, prefork forgets a task whose start it has not yet heard of, and never acks it.
        may_forget = self._record.pools.get(first.process) == "prefork" and not first.call.is_guarded
        if may_forget and self.struck({"warm restart"}, first.process, first.start, first.start + GRACE / 2):
            return Excuse.DIED_BEFORE_THE_ACK
        if serial and (lapse := self.lapsed(first, again.granted)):
            return lapse
        if serial and self._on_redis:  # it keeps an ack until it can send it, and its message invisible
            return None
        if self.struck(self.broker_breaks, first.process, self._fetched(first), acked):
            return Excuse.REPLY_LOST
        for held, other in ((first, again), (again, first)) if self._on_redis else ():
            if self._fetched(held) + VISIBILITY <= min(other.received, self._acked_by(held)) and self._had_to_hold(
                held
            ):
                return Excuse.PAST_THE_VISIBILITY_TIMEOUT
        received = min(first.received, again.received)
        for at, attempt, process in first.call.receipts if self._on_redis else ():  # by a worker that never ran it
            is_overdue = attempt == first.attempt and self.sent_to(process, first.call, at) + VISIBILITY <= received
            delayed = self.struck(self.delays_of(first.call), process, at, received)
            if is_overdue and (delayed or self._was_busy(process, first.call, at, received)):
                return Excuse.PAST_THE_VISIBILITY_TIMEOUT
        return None

    def _was_busy(self, process, call, start, end, names=()):
        """Whether a full pool, those faults, or the starts of plain and of older calls left the worker little time."""
        ahead = (it for it in self._bodies[process] if it.call.may_start_before(call))
        starts = [(it.start - GRACE / 10, it.start) for it in ahead if start <= it.start < end]
        return self.idle(process, start, end, names, starts) < VISIBILITY / 2

    def _had_to_hold(self, run):
        """A guarded call may wait for its limits. Only a fault or other work may keep a plain one waiting."""
        names = self.plain_delays | self.broker_breaks | {"warm restart", "cold restart"}
        return run.call.is_guarded or self._was_busy(run.process, run.call, run.received, run.start, names)

    def _fetched(self, run):
        """A worker that is suspended or busy with a message in hand only reports its receipt afterwards."""
        return max(self.sent_to(run.process, run.call, run.received), run.call.began - GRACE)

    def _result_refused(self, first, again):
        """Solo requeues it. Other pools leave it until its visibility timeout, or until their connection ends."""
        refused = self.struck({"full backend"}, None, first.seen, first.seen + GRACE)
        is_overdue = self._on_redis and again.received >= self._fetched(first) + VISIBILITY
        is_dropped = self.struck(self.losing | {"warm restart"}, first.process, first.seen, again.received)
        is_dropped = is_dropped or again.received >= self._record.closed_at
        is_back = is_overdue or is_dropped or self._record.pools.get(first.process) == "solo"
        if refused and is_back and first.call.plan.late and not first.call.is_guarded:
            return Excuse.RESULT_REFUSED
        return None

    def _sent_twice(self, run):
        if self.struck(self.broker_breaks, None, *self._publish_of(run.call, run.attempt)):
            return Excuse.REPLY_LOST
        return None

    def _publish_of(self, call, attempt):
        if not attempt:
            return call.began, min(call.answered, call.began + GRACE) if call.answer is None else call.answered
        sender = next(run for run in call.runs if run.attempt == attempt - 1)
        return sender.start, sender.seen

    def unanswered(self, call):
        """Why its producer died in it, or got an error."""
        if call.answer is None:
            died = self.struck({"kill producer"}, call.process, call.began, inf)
            return Excuse.CALLER_KILLED if died else None
        steps = call.next_step.after if call.next_step else [call]  # a chord's members are sent in one call
        uses_redis = any(each.is_guarded and not each.kind.unchecked for each in steps)
        uses_redis = uses_redis or call.plan.is_local or self._record.broker_holds_locks
        names = FREEZES | (self.breaks | {"full redis"} if uses_redis else self.broker_breaks)
        names |= (
            {"full redis"} if call.kind.unchecked == "publish" else set()
        )  # that setting is for a Redis that is down
        names |= BACKEND_DOWN if call.plan.kind in ("join", "succeeded") or call.plan.workflow == "chord" else set()
        broken = self.struck(names, call.process, call.began - GRACE, call.answered)
        return Excuse.OUTAGE if broken else None

    def command_failed(self, command, process, start, end):
        """A full Redis refuses the lock under which a replay, a resume or a purge changes results, and a lease."""
        changes_results = command in ("replay", "resume", "purge")
        names = FREEZES | self.breaks | ({"full redis"} | BACKEND_DOWN if changes_results else set())
        names |= {"full redis"} if command == "each" else set()
        return Excuse.OUTAGE if self.struck(names, process, start - GRACE, end) else None

    def crash(self, fault):
        """Its traceback must have no line of ours."""
        theirs = fault.cause and "celery_lockable/" not in fault.cause
        if theirs and self.struck(self.broker_breaks, None, fault.at - 3 * LONG, fault.at):
            return Excuse.CELERY_CRASHED
        is_plain = "OutOfMemoryError" in fault.cause and not _OURS.search(fault.cause)
        if is_plain and self.struck({"full backend"}, None, fault.at - 3 * LONG, fault.at):
            return Excuse.CELERY_CRASHED
        return None

    def hung(self, process, stacks, aborted):
        """A cold shutdown runs in a signal handler, which may have interrupted the holder of a lock or a connection."""
        if aborted and self._record.pools.get(process) == "solo":
            return Excuse.COLD_SHUTDOWN_FAILED
        deeper = [stack[found.end() :] for stack in stacks if (found := _COLD_SHUTDOWN.search(stack))]
        theirs = any(deeper) and not any(map(_OURS.search, deeper))
        return Excuse.COLD_SHUTDOWN_FAILED if theirs else None

    def kept_by_a_deadlock(self, key, start, end, allowed):
        """A worker that hangs keeps the key of each task in its pool, as it cannot tell that the task has stopped."""
        receipts = [each for call in self._record.calls.values() if call.plan.key == key for each in call.receipts]
        for process in (each[0] for each in self._record.hung if self.hung(*each)):
            for fault in self.struck({"cold restart"}, process, start, end):
                had_one = any(each.process == process and each.at > fault.at - 2 * LEASE for each in receipts)
                if had_one and self.calm(start, end, [(fault.at, fault.until)]) <= allowed:
                    return Excuse.COLD_SHUTDOWN_FAILED
        return None

    def logged(self, entry):
        """For the threads pool, Celery's signal handler raises at whatever line the worker is on.

        Celery also stores an expired or revoked call's state as it takes the call. If that fails, we try again.
        """
        if re.search("which is requeued|trying again", entry) and "in mark_as_revoked" in entry:
            at = time_of(entry)
            return Excuse.OUTAGE if self.struck(BACKEND_DOWN, None, at - LONG, at) else None
        return Excuse.COLD_SHUTDOWN_FAILED if "in on_cold_shutdown" in entry else None

    def acked_when_cut(self, run):
        kind = run.call.kind
        unguarded = not (kind.until or kind.limit or kind.on_failure or run.call.is_in_lane(run.attempt))
        cold = any(fault.name == "cold restart" for fault in self.died(run))
        if unguarded and cold and self._record.pools.get(run.process) in ("gevent", "solo"):
            return Excuse.ACKED_WHEN_CUT
        return None

    def period_cut_short(self, holder, moment):
        """A caller takes a lock for a lease, and lengthens it once the call is sent. Failing that, a worker does."""
        restored = min((self.soon_after(each.process, each.at) for each in holder.receipts), default=inf)
        names = self.breaks | FREEZES | {"kill producer", "full redis"}
        cut = self.struck(names, holder.process, holder.began, min(holder.answered, moment) + GRACE / 2)
        if holder.kind.until == "period" and cut and holder.began + LEASE <= moment <= restored:
            return Excuse.PERIOD_CUT_SHORT
        return None

    def sent_unchecked(self, call):
        """A worker that cannot reach Redis sends the next step through the broker, and it joins its lane later."""
        names = self.breaks | {"cut off", "full redis"}
        senders = (run.process for step in call.after for run in step.returns)
        return call.kind.lane and any(self.struck(names, each, call.began, call.answered) for each in senders)

    def step_repeated(self, call):
        sent = max((len(step.returns) for step in call.after), default=0)
        if sent > 1 and sum(not run.attempt and not run.interrupted for run in call.runs) <= sent:
            return Excuse.REPEAT_SENT_MORE
        return None

    def step_unsent(self, call):
        """Why no worker sent a workflow's last step, though the steps before it returned."""
        for step in call.after:
            run, is_chord = step.returns[-1], step.plan.workflow == "chord"
            # A chord stays failed once a member has been taken for dead, even if that member then returns.
            given_up = self._record.given_up.get(step.id)
            if is_chord and given_up and self.taken_for_dead_at(step, given_up):
                return Excuse.HELD_UP
            # Celery reports a member's success even if it could not send the chord's body, and tries that only once.
            for each in step.returns if is_chord else () if step.has_succeeded else [run]:
                names = self.broker_breaks | (BACKEND_DOWN if is_chord else set())
                if self.struck(names, each.process, each.seen, self.soon_after(each.process, each.seen)):
                    return Excuse.CELERY_COULD_NOT_SEND
            # If the backend refuses a member's result, Celery fails the chord, whatever a later run of it does.
            if is_chord and any(self.struck(BACKEND_DOWN, None, each.seen, each.seen + GRACE) for each in step.returns):
                return Excuse.CELERY_COULD_NOT_SEND
            # Celery lets only the member that completes a chord send its body, and not a second run of that member.
            if is_chord and any(self.died(each) for each in step.returns[:-1] if each.seen >= call.began - GRACE / 2):
                return Excuse.STEP_DIED_AT_ITS_END
            if not step.has_succeeded and (deaths := self.died(run)):
                is_acked = not step.plan.late or self.acked_when_cut(run) or self._acked_for_its_result(run, deaths[0])
                if is_acked or self.not_started(step, run.attempt, deaths[0].at):
                    return Excuse.STEP_DIED_AT_ITS_END
        return None

    def _acked_for_its_result(self, run, death):
        """Celery acks a task whose child died after storing its success. A chord is told only after that store."""
        call = run.call
        is_stored = self._record.results.get(call.id) == call.number
        return call.plan.workflow == "chord" and death.name == "kill child" and is_stored

    def unsent_retry(self, run):
        if self.struck(self.broker_breaks, run.process, run.start - GRACE, run.seen):
            return Excuse.CELERY_COULD_NOT_SEND
        return None

    def not_started(self, call, attempt, since):
        """Why a message that the broker had at ``since`` never started. Each fault can only take so many."""
        receipts = [each for each in call.receipts if each.attempt == attempt and each.at >= since]
        if call.id in self._record.failed_at and not call.plan.late and (excuse := self._died_with_it(call, since)):
            return excuse
        if receipts and not call.plan.late and not call.is_in_lane(attempt):
            at, _, process = receipts[-1]
            for fault in self.struck(DEATHS, process, at, self.soon_after(process, at + VISIBILITY)):
                if self._spend(("ack", fault), 1 if fault.pid else POOL_SIZE):
                    return Excuse.DIED_AFTER_THE_ACK
        has_run = any(run.attempt == attempt for run in call.runs)
        joins_later = call.joins_at_a_worker(attempt) or (not attempt and self.sent_unchecked(call))
        in_lane = call.is_in_lane(attempt) and (has_run or receipts or not joins_later)
        if self._on_redis and call.plan.kind != "serial" and not in_lane:
            due = receipts[-1].at if receipts else since
            redelivery = VISIBILITY + GRACE if receipts or (call.runs and call.runs[-1].attempt == attempt) else 0
            return self._fetched_and_dropped(due, max(due, min(call.answered, due + LONG)) + redelivery)
        return None

    def _died_with_it(self, call, since):
        """Redis had started the call for a worker that died. Its failure is recorded when its lease has run out.

        That may be before the death, if the worker was held up until it died, and so could not give the call back.
        """
        failed = self._record.failed_at[call.id]
        for fault in reversed(self.struck(DEATHS - {"kill producer"}, None, since, inf, anyone=True)):
            if fault.at <= failed:
                has_taken_it = self.calm(min(fault.until, failed), failed) <= 2 * LEASE
            else:
                has_taken_it = not fault.pid and fault.at <= self._held_up_until(fault.process, failed)
            if has_taken_it and self._spend(("ack", fault), 1 if fault.pid else POOL_SIZE):
                return Excuse.DIED_AFTER_THE_ACK
        return None

    def _held_up_until(self, process, moment):
        """When a worker whose leases may have run out by ``moment`` can next have acted. It is 0 for any other."""
        since = moment - LEASE
        faults = self._replies_unread(process, since, moment) + self.long_suspensions(process, since, moment)
        return max((self.soon_after(process, fault.until) for fault in faults), default=0)

    def _fetched_and_dropped(self, earliest, queued):
        """kombu has one fetch under way in each worker. Its reply can lie unread while the worker is busy or frozen."""
        overtaken = self.first_plain_fetch(queued)
        read = max([overtaken + LONG + GRACE, *(self.soon_after(each, overtaken) for each in self._record.pools)])
        for fault in self._record.faults.values():
            if fault.name in self.losing:
                met = fault.meets(earliest, read)
                if met and self._spend(("fetch", fault), 1 if fault.process else POOL_SIZE):
                    return Excuse.FETCH_WINDOW
        return None

    def note_left(self, key):
        """Why nobody removed a call's count of starts or, on a Cluster, the note that leads to its task lock."""
        if self._record.is_cluster and ":v1:call:" in key:
            return self._lock_note_left(key.partition(":v1:call:")[2])
        # Any worker with a copy of a redelivered call may count a start, and the last removes the count.
        call = self._record.by_id.get(key.partition(":starts:")[2])
        if not (call and call.plan.late and call.runs):
            return None
        return self._cut_between(call.receipts[0].at, max(run.seen for run in call.runs))

    def _lock_note_left(self, task_id):
        """The note is in another hash slot than the lock, so it is written and removed by commands of its own."""
        if call := self._record.by_id.get(task_id):
            return self._cut_between(call.began, call.last_seen)
        unanswered = sum(bool(it.kind.until) and it.answer in (None, "error") for it in self._record.calls.values())
        return Excuse.NOTE_LEFT if self._spend("notes of unanswered calls", unanswered) else None

    def _cut_between(self, start, end):
        cut = self.struck(DEATHS | self.breaks | self.suspensions, None, start - GRACE, end + GRACE, anyone=True)
        return Excuse.NOTE_LEFT if cut else None

    def _spend(self, allowance, most):
        self._spent[allowance] += 1
        return self._spent[allowance] <= most
