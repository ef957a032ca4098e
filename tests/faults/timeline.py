"""Which faults struck which process, and when. It knows only what was injected, and what heartbeats saw."""

from bisect import bisect_left
from dataclasses import replace
from itertools import accumulate
from math import inf

from tests.faults.excuse_kinds import Excuse
from tests.faults.finding import grouped
from tests.faults.workload import LEASE, POOL_SIZE

#: How long a live worker may take over one step, such as an acknowledgement.
GRACE = LEASE / 2

DEATHS = {"kill worker", "cold restart", "crash", "kill child", "kill producer"}
FREEZES = {"brief freeze", "long freeze", "freeze producer", "starved"}
BACKEND_DOWN = {"backend outage", "full backend"}
_REDIS_DOWN = {"restart redis", "redis outage", "failover"}


def outside(spans, start, end):
    """How many seconds between ``start`` and ``end`` lie in none of the spans."""
    seconds = 0
    for at, until in sorted(spans):
        seconds += max(min(at, end) - start, 0)
        start = max(start, until)
    return seconds + max(end - start, 0)


def _at_least(count, spans):
    """The times in which so many of the spans overlap."""
    changes = sorted([*((start, 1) for start, _ in spans), *((end, -1) for _, end in spans)])
    totals = accumulate(change for _, change in changes)
    return [(changes[n][0], changes[n + 1][0]) for n, total in enumerate(totals) if total >= count]


def _keeps_its_slot(call):
    """Whether it has to tell Redis something from its pool slot, after its body."""
    has_result = call.plan.kind == "join" or call.plan.ending == "raise"
    return (call.kind.until == "finished" and has_result) or call.kind.until == "succeeded" or call.next_step


class Timeline:
    def __init__(self, record):
        self._record, is_shared = record, record.broker_holds_locks
        self.faults = sorted([*record.faults.values(), *record.stalls], key=lambda fault: fault.at)
        down = _REDIS_DOWN | ({"restart broker"} if is_shared else set())
        self.broker_breaks = {"drop broker", "restart broker"} | (down | {"drop redis"} if is_shared else set())
        self.breaks = self.broker_breaks | down | {"drop redis", "silent redis"}
        #: These can lose a message that a worker has just fetched.
        self.losing = self.broker_breaks | {"kill worker", "cold restart", "crash"}
        #: These keep a process from renewing its leases.
        self.suspensions = FREEZES | down | {"cut off", "silent redis"}
        #: These hold work up, and excuse nothing else.
        self.delays = self.suspensions | BACKEND_DOWN | {"slow redis", "hung loop"}
        #: These hold plain tasks up. The trouble of a Redis that is not the broker is not among them.
        self.plain_delays = self.delays - {"cut off"} if is_shared else FREEZES | BACKEND_DOWN | {"hung loop"}
        plain = [call for call in record.calls.values() if call.probes_the_queue and call.receipts]
        plain.sort(key=lambda call: call.began)
        self._plain_sent = [call.began for call in plain]
        self._plain_fetched = [*accumulate((call.receipts[0].at for call in reversed(plain)), min, initial=inf)][::-1]
        self._bodies = grouped((run for run in record.runs.values() if run.attempt is not None), lambda r: r.process)

    def struck(self, names, process, start, end, pid=None, *, anyone=False):
        """The faults of these names that touched the process between ``start`` and ``end``."""
        return [
            fault
            for fault in self.faults
            if fault.name in names and (anyone or fault.process in (None, process)) and fault.meets(start, end)
            if None in (pid, fault.pid) or pid == fault.pid
        ]

    def calm(self, start, end, also_without=()):
        """How much of that time the servers were well, and no process was frozen, hung, cut off or being upgraded."""
        faults = self.spans(self.delays | {"restart broker", "upgrade"}, None, start, end, anyone=True)
        return outside([*faults, *also_without], start, end)

    def spans(self, names, process, start, end, recovery=0, *, anyone=False):
        """From when until when each of those faults lasted, with ``recovery`` more seconds for it to wear off."""
        faults = self.struck(names, process, start - recovery, end, anyone=anyone)
        return [(fault.at, fault.until + recovery) for fault in faults]

    def idle(self, process, start, end, names, also_without=()):
        """How much of that time the worker had a free pool slot, and none of those faults was upon it."""
        faults = self.spans(names, process, start, end)
        return outside([*faults, *also_without, *self._full_pool(process, start, end)], start, end)

    def _full_pool(self, process, start, end):
        size = 1 if self._record.pools.get(process) == "solo" else POOL_SIZE
        return _at_least(size, [(run.start, run.seen) for run in self._bodies[process] if run.meets(start, end)])

    def pool_waits_for_redis(self, process, start, end):
        """The times in which tasks that wait for Redis may fill the pool, as docs/performance.md allows.

        Some tasks keep their slot after the body. Outside prefork, guarded tasks wait to start in all slots but one,
        and under solo in that one too.
        """
        size, full = {"solo": 0, "threads": 1, "gevent": 1}.get(self._record.pools.get(process), POOL_SIZE), []
        for at, until in self.spans(self.suspensions - FREEZES | {"slow redis"}, process, start, end, GRACE / 2):
            runs = (run for run in self._bodies[process] if run.meets(at, until))
            slots = [(max(run.start, at), until if _keeps_its_slot(run.call) else min(run.seen, until)) for run in runs]
            full += _at_least(size, slots) if size else [(at, until)]
        return full

    def died(self, run):
        """Its process was killed while it ran, or just as it ended.

        A body writes no ticks while it sends a retry or a report, and after a break that may have to reconnect first.
        """
        plan, until = run.call.plan, run.busy_until
        was_sending = run.outcome is None and (plan.ending in ("retry", "replace", "back off") or plan.actual)
        if was_sending and self.struck(self.breaks, None, 0, until + GRACE):
            until += 2 * LEASE
        return self.struck(DEATHS, run.process, run.granted, self.soon_after(run.process, until), run.pid)

    def soon_after(self, process, moment):
        """The time that a process spends frozen, or waiting for Redis, does not count towards its grace."""
        end = moment + GRACE
        for fault in self.faults:
            if fault.name in self.delays and fault.process in (None, process) and fault.meets(moment, end):
                end, moment = end + fault.until - max(fault.at, moment), fault.until
        return end

    def delays_of(self, call):
        return self.delays if call.is_guarded else self.plain_delays

    def sent_to(self, process, call, moment):
        """The earliest that the broker may have sent the message which a worker read at ``moment``.

        That is a grace earlier, plus the time that the worker spent held up or, for solo, in a body.
        """
        spans = self.spans(self.delays_of(call), process, 0, moment)
        if self._record.pools.get(process) == "solo":
            spans += [(run.start, run.seen) for run in self._bodies[process] if run.start < moment]
        start = moment - GRACE
        for at, until in sorted(spans, key=lambda span: -span[1]):
            if until >= start and at < moment:
                start, moment = start - (min(until, moment) - at), at
        return start

    def lapsed(self, run, moment):
        """The run's lease may have run out by ``moment``. A run that began after that has no excuse."""
        holder = run.pid if run.attempt is None else None  # a worker's main process renews the leases of its tasks
        end = self.soon_after(run.process, run.busy_until)
        for fault in self.long_suspensions(run.process, run.granted, end, holder):
            if run.granted <= fault.at + LEASE and moment >= fault.at + LEASE / 2:
                return Excuse.HELD_UP
        return None

    def long_suspensions(self, process, start, end, child=None):
        """A lease is renewed every third of its length, so these are the ones that it may not outlast.

        Those that overlap count as one. A stall of a pool child counts only if that is the ``child`` asked about.
        """
        joined, alone = [], []
        for fault in self.struck(self.suspensions, process, start - LEASE, end + LEASE):
            if fault.pid in (None, child):
                alone.append(fault)
                if joined and fault.at <= joined[-1].until:
                    joined[-1].until = max(joined[-1].until, fault.until)
                else:
                    joined.append(replace(fault))
        return [fault for fault in (*alone, *joined) if fault.until - fault.at >= LEASE / 2 and fault.meets(start, end)]

    def first_plain_fetch(self, since):
        """When a worker first took a plain call that was made after ``since``."""
        return self._plain_fetched[bisect_left(self._plain_sent, since)]
