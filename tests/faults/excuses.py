"""What each fault excuses. An excuse needs a fault that struck that process, in that window of time.

Each method returns the excuse's name, or None.
"""

import re
from bisect import bisect_left
from collections import Counter
from dataclasses import replace
from itertools import accumulate, chain
from math import inf

from tests.faults.faults import LONG
from tests.faults.setups import LAG
from tests.faults.workload import POOL_SIZE, VISIBILITY
from tests.support.site import LEASE

#: How long a live worker may take over one step, such as an acknowledgement.
GRACE = LEASE / 2

_DEATHS = {"kill worker", "cold restart", "crash", "kill child", "kill producer"}
_FREEZES = {"brief freeze", "long freeze", "freeze producer"}
_REDIS_DOWN = {"restart redis", "redis outage", "failover"}
_BACKEND_DOWN = {"backend outage", "full backend"}
_FIRST_RELEASE_HUNG = "a worker of the first release hung"
#: A line of ours in a stack. Our dispatcher is in that of every plain message too, which it only passes on.
_OURS = re.compile("celery_lockable/(?!worker/dispatcher|compat/consumer)")


class Excuses:
    def __init__(self, record):
        self._record, self._on_redis = record, record.broker == "redis"
        is_shared = record.broker_holds_locks
        down = _REDIS_DOWN | ({"restart broker"} if is_shared else set())
        self._broker_breaks = {"drop broker", "restart broker"} | (down | {"drop redis"} if is_shared else set())
        self._breaks = self._broker_breaks | down | {"drop redis", "silent redis"}
        #: These can lose a message that a worker has just fetched.
        self._losing = self._broker_breaks | {"kill worker", "cold restart", "crash"}
        #: These keep a process from renewing its leases.
        self._suspensions = _FREEZES | down | {"cut off", "silent redis"}
        #: These hold work up, and excuse nothing else.
        self._delays = self._suspensions | _BACKEND_DOWN | {"slow redis", "hung loop"}
        self._spent = Counter()
        plain = [call for call in record.calls.values() if call.plan.kind == "plain" and call.receipts]
        self._plain_sent = [call.began for call in plain]
        self._plain_fetched = [*accumulate((call.receipts[0].at for call in reversed(plain)), min, initial=inf)][::-1]

    def struck(self, names, process, start, end, pid=None, *, anyone=False):
        """The faults of these names that touched the process between ``start`` and ``end``."""
        return [
            fault
            for fault in self._record.faults.values()
            if fault.name in names and (anyone or fault.process in (None, process)) and fault.meets(start, end)
            if None in (pid, fault.pid) or pid == fault.pid
        ]

    def calm(self, start, end, also_without=()):
        """How much of that time the servers were well, and no process was frozen, hung or cut off."""
        faults, seconds = self.struck(self._delays | {"restart broker"}, None, start, end, anyone=True), 0
        for at, until in sorted([*((fault.at, fault.until) for fault in faults), *also_without]):
            seconds += max(min(at, end) - start, 0)
            start = max(start, until)
        return seconds + max(end - start, 0)

    def died(self, run):
        """Its process was killed while it ran, or just as it ended."""
        return self.struck(_DEATHS, run.process, run.granted, self._soon_after(run.process, run.seen), run.pid)

    def _soon_after(self, process, moment):
        """The time that a process spends frozen, or waiting for Redis, does not count towards its grace."""
        end = moment + GRACE
        for fault in self._record.faults.values():
            if fault.name in self._delays and fault.process in (None, process) and fault.meets(moment, end):
                end += fault.until - max(fault.at, moment)
        return end

    def lapsed(self, run, moment):
        """The run's lease may have run out by ``moment``. A run that began after that has no excuse."""
        long = self._long_suspensions(run.process, run.granted, self._soon_after(run.process, run.seen))
        for fault in long:
            if run.granted <= fault.at + LEASE and moment >= fault.at + LEASE / 2:
                return f"{'frozen' if fault.name in _FREEZES else 'cut off from Redis'} past its lease"
        # A machine that starves a process freezes it too, and only the process itself can tell.
        for at in self.reported_losses(run):
            if not long and not self._long_suspensions(run.process, at - LEASE, at) and moment >= at - LEASE:
                return "starved past its lease"
        return None

    def _long_suspensions(self, process, start, end):
        """A lease is renewed every third of its length, so these are the ones that it may not outlast."""
        faults = self.struck(self._suspensions, process, start, end)
        return [fault for fault in faults if fault.until - fault.at >= LEASE / 2]

    def reported_losses(self, run):
        end = self._soon_after(run.process, run.seen) + LEASE
        return [
            at
            for at, keys, process in self._record.lost_leases
            if process == run.process and not run.holds.keys().isdisjoint(keys) and run.granted <= at <= end
        ]

    def rejoined(self, call):
        """Its lane moved on while the worker that was about to start it had lost its lease."""
        worker = self._record.rejoined.get(call.id)
        lost = any(process == worker and call.plan.key in keys for _, keys, process in self._record.lost_leases)
        return "its worker lost its lease just before the start" if lost else None

    def counted_from(self, run):
        """The earliest that its rate can have counted it."""
        is_delayed = self.struck(self._delays, run.process, run.received, run.granted)
        return min(run.received if is_delayed else max(run.received, run.granted - GRACE), run.granted)

    def lost_writes(self, start, end):
        """A failover lost some of what Redis was told between these times."""
        failovers = self.struck({"failover"}, None, start, end)
        return "a failover lost the write" if any(start <= each.at + LAG + GRACE / 2 for each in failovers) else None

    def grant_rolled_back(self, run):
        return self.lost_writes(run.granted, run.start)

    def entry_rolled_back(self, call):
        """Redis alone had the call, or its retry."""
        if not (call.kind.lane or call.answer == "joined"):
            return None
        last = call.runs[-1] if call.runs else None
        start, end = (last.start, last.seen) if last else (call.began, call.answered)
        if call.joins_at_a_worker(last.attempt + 1 if last else 0):
            end = min(self._first_plain_fetch(end), self._record.last_event) + GRACE
        return self.lost_writes(start, end)

    def rolled_back(self, *calls):
        """One of them was under way while Redis took the writes that it lost."""
        return next(filter(None, (self.lost_writes(call.began, call.last_seen + GRACE) for call in calls)), None)

    def forgot_its_start(self, run, moment):
        """Redis took the run for one that had yet to start."""
        return "killed between the body's end and the ack" if self.died(run) else self.lapsed(run, moment)

    def result_was_late(self, run, moment):
        """A holder's lock is freed just before its result is stored."""
        if self.struck(_BACKEND_DOWN | _FREEZES, run.process, run.seen, min(run.seen + GRACE, moment)):
            return "the holder's result was stored late"
        return self.lapsed(run, moment)

    def repeat(self, first, again):
        """Why one attempt may have run twice."""
        call = first.call
        if first.interrupted and call.plan.late and self.died(first):
            return "an interrupted acks_late task ran again"
        if sum(run.attempt == first.attempt - 1 and run.outcome != "done" for run in call.runs) > 1:
            return "each run of a repeated attempt sent a retry"
        if call.plan.late and self.died(first):
            return "killed between the body's end and the ack"
        guarded = call.kind.until or call.kind.limit or call.kind.lane
        if call.plan.late and guarded and (lapse := self.lapsed(first, again.granted)):
            return lapse
        if call.is_in_lane(first.attempt):
            return self._forgotten_by_first_release(first, again)
        remembered = first.outcome and first.start < again.received < first.seen + LEASE - GRACE / 2
        if call.kind.until and remembered and not (self.died(first) or self._forgotten(first, again)):
            return None
        return self._ack_lost(first, again) or self._sent_twice(first)

    def _forgotten_by_first_release(self, first, again):
        """The first release forgets after a lease that a delayed call has joined its lane, so a later copy runs."""
        call, old = first.call, self._record.old_processes
        at, _, process = next(each for each in call.receipts if each.attempt == first.attempt)
        was_held_up = self.struck(self._delays, process, at, first.start) and at + VISIBILITY - GRACE <= first.start
        old_joined_it = any(each.process in old and each.at <= again.start for each in call.receipts)
        if self._on_redis and call.joins_at_a_worker(first.attempt) and was_held_up and old_joined_it:
            return "the first release ran a late copy of a delayed call"
        return None

    def _forgotten(self, first, copy):
        """A lease that lapsed, the first run's or the waiting copy's, took the news of the first's end with it."""
        waiting = replace(copy, fence=None, start=copy.received, seen=copy.granted)
        overdue = copy.granted >= first.seen + LEASE
        return self.lapsed(first, copy.granted) or (overdue and self.lapsed(waiting, copy.granted))

    def _acked_by(self, run):
        """The solo pool sends no acknowledgement while it runs a body."""
        if self._record.pools.get(run.process) != "solo":
            return self._soon_after(run.process, run.seen if run.call.plan.late else run.start)
        end = self._soon_after(run.process, run.seen)
        bodies = (other for other in self._record.runs.values() if other.process == run.process)
        return end + sum(other.seen - other.start for other in bodies if run.seen <= other.start <= end)

    def _ack_lost(self, first, again):
        """Why the broker may have delivered it again."""
        acked, serial = self._acked_by(first), first.call.plan.kind == "serial"
        if self.struck(_DEATHS - {"kill child"}, first.process, first.granted, acked):
            return "killed before the ack"
        if self.struck({"kill child"}, first.process, first.granted, acked, first.pid):
            return "killed before the ack"
        if serial and (lapse := self.lapsed(first, again.granted)):
            return lapse
        if serial and self._on_redis:  # it keeps an ack until it can send it, and its message invisible
            return None
        if self.struck(self._broker_breaks, first.process, first.received - GRACE, acked):
            return "the ack was lost with the broker's connection"
        for held, other in ((first, again), (again, first)) if self._on_redis else ():
            if self._fetched(held) + VISIBILITY <= min(other.received, self._acked_by(held)):
                return "held past the visibility timeout"
        received = min(first.received, again.received)
        for at, attempt, process in first.call.receipts if self._on_redis else ():  # by a worker that never ran it
            is_overdue = attempt == first.attempt and at + VISIBILITY - GRACE <= received
            if is_overdue and self.struck(self._delays, process, at, received):
                return "held past the visibility timeout"
        return None

    def _fetched(self, run):
        """A worker that is suspended with a message in hand only reports its receipt afterwards."""
        faults = self.struck(self._delays, run.process, run.received - GRACE, run.received)
        return min([run.received, *(fault.at for fault in faults)]) - GRACE

    def _sent_twice(self, run):
        if self.struck(self._broker_breaks, None, *self._publish_of(run.call, run.attempt)):
            return "Celery repeated a publish whose reply was lost"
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
            return "its producer was killed mid-send" if died else None
        names = self._breaks | _FREEZES | {"full redis"} | (_BACKEND_DOWN if call.plan.kind == "join" else set())
        broken = self.struck(names, call.process, call.began - GRACE, call.answered)
        return "its producer got an error in an outage" if broken else None

    def crash(self, fault):
        """Its traceback must have no line of ours."""
        theirs = fault.cause and "celery_lockable/" not in fault.cause
        if theirs and self.struck(self._broker_breaks, None, fault.at - 3 * LONG, fault.at):
            return "Celery or kombu crashed as the broker's connection broke"
        is_plain = "OutOfMemoryError" in fault.cause and not _OURS.search(fault.cause)
        if is_plain and self.struck({"full backend"}, None, fault.at - 3 * LONG, fault.at):
            return "Celery crashed as a plain task's result was refused"
        return None

    def hung(self, process, stacks, aborted):
        """It does blocking work in a signal handler, which may have interrupted the holder of a lock."""
        if process in self._record.old_processes:
            return _FIRST_RELEASE_HUNG
        if aborted and self._record.pools.get(process) == "solo":
            return "Celery's solo pool survived a cold shutdown"
        deeper = [stack.partition("in on_cold_shutdown")[2] for stack in stacks]
        theirs = any(deeper) and not any(map(_OURS.search, deeper))
        return "Celery's cold shutdown deadlocked" if theirs else None

    def kept_by_a_deadlock(self, key, start, end, allowed):
        """A worker that hangs keeps the key of each task in its pool, as it cannot tell that the task has stopped."""
        receipts = [each for call in self._record.calls.values() if call.plan.key == key for each in call.receipts]
        last = max((each for each in receipts if each.at < end - GRACE), default=None)
        for process in (each[0] for each in self._record.hung if self.hung(*each)):
            if process in self._record.old_processes and last and last.process == process:
                return _FIRST_RELEASE_HUNG
            for fault in self.struck({"cold restart"}, process, start, end):
                had_one = any(each.process == process and each.at > fault.at - 2 * LEASE for each in receipts)
                if had_one and self.calm(start, end, [(fault.at, fault.until)]) <= allowed:
                    return "its worker deadlocked in Celery's cold shutdown"
        return None

    def logged(self, process, entry):
        """For the threads pool, Celery's signal handler raises at whatever line the worker is on."""
        if process in self._record.old_processes:
            return "a process of the first release logged it"
        return "Celery's cold shutdown raised into a step of ours" if "in on_cold_shutdown" in entry else None

    def acked_when_cut(self, run):
        unguarded = not (run.call.kind.until or run.call.kind.limit or run.call.is_in_lane(run.attempt))
        cold = any(fault.name == "cold restart" for fault in self.died(run))
        if unguarded and cold and self._record.pools.get(run.process) in ("gevent", "solo"):
            return "Celery's cold shutdown acknowledged a task that it had cut"
        return None

    def behind_backlog(self, start, end, allowed):
        """A lane's next call, and a call that is woken for its turn at a lock, queue behind the plain tasks."""
        waits = zip(self._plain_sent, self._plain_fetched, strict=False)
        backlogs = [(sent + GRACE, fetched) for sent, fetched in waits if sent + GRACE < fetched and sent < end]
        return "it waited behind the broker's backlog" if self.calm(start, end, backlogs) <= allowed else None

    def _first_plain_fetch(self, since):
        """When a worker first took a plain call that was made after ``since``."""
        return self._plain_fetched[bisect_left(self._plain_sent, since)]

    def count_left(self, key):
        """A redelivered call's starts are counted. Any worker with a copy may count one, and the last removes them."""
        call = self._record.by_id.get(key.partition(":starts:")[2])
        if not (call and call.plan.late and call.runs):
            return None
        first, last = call.receipts[0].at - GRACE, max(run.seen for run in call.runs) + GRACE
        cuts = (
            fault for fault in self._record.faults.values() if fault.name in _DEATHS | self._breaks | self._suspensions
        )
        return "a fault left a redelivered call's count" if any(fault.meets(first, last) for fault in cuts) else None

    def mark_left(self, key):
        """A retry or a delayed call marks its lane as it joins, and removes the mark once no copy can follow."""
        lane = key.partition(":joined:")[2].partition(":")[2]
        if self._spend(("forgotten", lane), self._record.lost_lanes.count(lane)):
            return "a call that a failover had lost kept its mark"
        cuts = self._breaks | _DEATHS | {"cut off"}
        for call in self._record.calls.values() if lane else ():
            if call.plan.key in lane or (call.plan.listed and all(name in lane for _, name in call.plan.listed)):
                for process, start, end in self._markings(call):
                    cut = self.struck(cuts, process, start, self._soon_after(process, end), anyone=not process)
                    is_terminated = call.id in self._record.revoked_ids and any(run.interrupted for run in call.runs)
                    if (cut or is_terminated) and self._spend(("mark", call), 1):
                        return "a retry or a delayed call was cut off before it removed its mark"
                if call.kind.debounced and call.receipts and self._move_was_cut(call):
                    return "a worker was cut off as it moved a burst to its lane"
        return None

    def _move_was_cut(self, call):
        """The worker that takes over keeps the mark, in case the first was only slow."""
        cuts = self._breaks | self._suspensions | _DEATHS - {"kill child", "kill producer"}
        cut = self.struck(cuts, None, call.began, call.receipts[0].at + GRACE / 2, anyone=True)
        return cut and self._spend(("mark", call), 1)

    def _markings(self, call):
        """The process, if it is known, and the times of each step in which the call may have marked its lane."""
        if call.plan.ending == "retry":
            yield from ((run.process, run.start, run.seen) for run in call.runs if run.attempt == 0)
        for attempt in {each.attempt for each in call.receipts if call.joins_at_a_worker(each.attempt)}:
            sent = max((run.seen for run in call.runs if run.attempt < attempt), default=call.began)
            yield None, sent, min(each.at for each in call.receipts if each.attempt == attempt) + GRACE / 2

    def note_left(self, key):
        """A worker notes a call that awaits its ETA, and removes the note when it is due. The first release cannot."""
        if not (call := self._record.by_id.get(key.partition("{delayed:")[2][:-1])):
            return None
        noted_at, _, process = call.receipts[0]
        others = (each.receipts for each in self._record.calls.values())
        old_lived_on = any(it.at > noted_at and it.process in self._record.old_processes for it in chain(*others))
        if old_lived_on and self.struck(_DEATHS | self._broker_breaks, process, noted_at, noted_at + GRACE):
            return "a worker of the first release took over a delayed call"
        return self.rolled_back(call)

    def unsent_retry(self, run):
        if self.struck(self._broker_breaks, run.process, run.start - GRACE, run.seen):
            return "Celery could not send a retry"
        return None

    def not_started(self, call, attempt, since):
        """Why a message that the broker had at ``since`` never started. Each fault can only take so many."""
        receipts = [each for each in call.receipts if each.attempt == attempt and each.at >= since]
        if receipts and not call.plan.late and (not call.is_in_lane(attempt) or call.id in self._record.failed_ids):
            at, _, process = receipts[-1]
            for fault in self.struck(_DEATHS, process, at, self._soon_after(process, at + VISIBILITY)):
                if self._spend(("ack", fault), 1 if fault.pid else POOL_SIZE):
                    return "killed between the early ack and the body"
        has_run = any(run.attempt == attempt for run in call.runs)
        in_lane = call.is_in_lane(attempt) and (has_run or len(receipts) > 1 or not call.joins_at_a_worker(attempt))
        if self._on_redis and call.plan.kind != "serial" and not in_lane:
            due = receipts[-1].at if receipts else since
            redelivery = VISIBILITY + GRACE if receipts or (call.runs and call.runs[-1].attempt == attempt) else 0
            return self._fetched_and_dropped(due, max(due, min(call.answered, due + LONG)) + redelivery)
        return None

    def _fetched_and_dropped(self, earliest, queued):
        """kombu has one fetch under way in each worker. Its reply can lie unread while the worker is busy or frozen."""
        overtaken = self._first_plain_fetch(queued)
        read = max([overtaken + LONG + GRACE, *(self._soon_after(each, overtaken) for each in self._record.pools)])
        for fault in self._record.faults.values():
            if fault.name in self._losing:
                met = fault.meets(earliest, read)
                if met and self._spend(("fetch", fault), 1 if fault.process else POOL_SIZE):
                    return "lost in kombu's fetch window"
        return None

    def _spend(self, allowance, most):
        self._spent[allowance] += 1
        return self._spent[allowance] <= most
