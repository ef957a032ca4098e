"""The scheduler's promises. They are checked against the plan, the bodies that run, and each call's stored state."""

import json
from collections import defaultdict
from itertools import count
from math import inf
from typing import NamedTuple

from celery_lockable.model.run_limits import RunLimit
from tests.simulation.plan import LEASE, LONGEST_DELAY, QUEUED_PERIOD

#: The longest that a call may wait while its limits and a worker have room for it, in seconds:
#: if it shares no limit with other waiters, and nothing has gone wrong
AT_ONCE = 0.35
#: if the limit may be kept for another waiter, which has a second in which to come. The same goes for a thread.
AMONG_RIVALS = 2.5
#: after a fault, as a lease may have to lapse
AFTER_A_FAULT = LEASE + AMONG_RIVALS
#: after the broker has lost the message of a call that no worker takes from Redis
AFTER_A_LOST_MESSAGE = QUEUED_PERIOD + AFTER_A_FAULT
#: How many younger calls may take a limit that a call waits for.
MOST_PASSES = 10


class Broken(Exception):
    """A promise is broken."""


class Holder(NamedTuple):
    process: object
    name: str
    limits: list
    is_valid: object
    since: float


def has_room(limit, others):
    others = [other for other in others if other.id == limit.id]
    return all(other.kind == "read" for other in others) if limit.kind == "read" else len(others) < limit.limit


class Checks:
    def __init__(self, world):
        self._world, self._clock = world, world.clock
        #: As Redis has them: the calls by their ids, and the paused lanes and limits.
        self.records, self.paused = {}, set()
        self._places, self._numbers = {}, count()
        self._holders, self._waiting_threads = [], {}
        #: By token: when Redis started it. By rate: the starts that were used, a debt of all, and its back-off.
        self._started_at, self._used_starts = {}, defaultdict(list)
        self._paid_until, self._backs_off_until = defaultdict(float), defaultdict(float)
        #: By task id and number of retries: what became of each attempt.
        self._accepted, self.outcomes, self._ended = set(), defaultdict(list), set()
        self._could_start_since, self._may_repeat = {}, set()
        #: By task id: the order in which calls came.
        self._arrivals = {}
        self._added_at, self._absorbed = {}, set()
        #: By call: the end of a retry's countdown.
        self.due_at = {}
        self._passes = defaultdict(int)
        self.calm_since, self.has_lost_a_message = -inf, False
        #: The task ids that Redis has forgotten something about, or is going to, and when it last lost writes.
        self._forgotten, self._is_losing_writes, self._lost_writes_at = set(), False, -inf

    def _call(self, record):
        return self._world.calls.get(record["name"]) or self._world.calls[record["task_id"]]

    # After each script

    def after_script(self, command, reply, events):
        changes = []
        for kind, name, text in events:
            if kind == "set-aside":
                raise Broken(f"{name} is set aside: {text}")
            if kind in ("lanes", "limits"):
                (self.paused.add if text and json.loads(text).get("paused") else self.paused.discard)(name)
            elif kind == "calls":
                changes.append((self.records.pop(name, {}), text and json.loads(text) | {"name": name}))
                if text:
                    self.records[name] = changes[-1][1]
        changes.sort(key=lambda change: int((change[1] or change[0]).get("place", 0)))  # for bursts that end together
        for old, new in changes:
            if new and not old:
                self._on_arrival(new)
        for old, new in changes:
            self._on_change(old, new)
        for old, new in changes:
            if new and new["state"] == "running" and new["token"] != old.get("token"):
                self._on_start(new)
        if command.script == "scheduler/back_off":
            arguments = json.loads(command.args[0])
            self._backs_off_until[f"rate:{arguments['name']}"] = self._clock.now + arguments["ms"] / 1000
        elif command.script == "rate/take" and isinstance(reply, int):
            limit = next(it for it, *_ in self._world.plan.limits if f"{{{it.id}}}" in command.keys[0])
            self._count_start(limit)
            self._use_start(limit, self._clock.now)

    def _on_arrival(self, record):
        """A sender that got no reply adds its call again. Redis knows a call that has come and gone for only a lease,
        and not one that its burst has absorbed. Such a call then counts as a new one.
        """
        name, task_id, now = record["name"], record["task_id"], self._clock.now
        is_repeat = name in self._added_at and "place" not in record
        if is_repeat and (now > self._added_at[name] + LEASE or name in self._absorbed):
            self._forgotten.add(task_id)
            self._places.pop(name, None)
        self._added_at[name] = now
        self._arrivals.setdefault(task_id, next(self._numbers))

    def _on_change(self, old, new):
        record = new or old
        name, state = record["name"], new and new["state"]
        if self._is_losing_writes:
            self._forgotten.add(record["task_id"])
        if state != old.get("state"):
            self._world.note(f"    {name}: {state or 'removed'} {(new and new.get('why')) or ''}")
            self._could_start_since.pop(name, None)
        if not new:
            return self._absorbed.add(name) if old.get("why") == "burst" else None
        if name not in self._places and new.get("why") != "burst":
            self._places[name] = self._places[new["after"]] if "after" in new else next(self._numbers)
        if not old and "place" in new:  # it has come back to its place, and others may have passed it meanwhile
            self._places[name] = None
            self._may_repeat.add(new["task_id"])
        if state == "ending" and new["why"] == "died":
            self._may_repeat.add(new["task_id"])
        elif state == "ending":
            self._ended.add(name)
            is_remembered = self._lost_writes_at < 0 and not self._forgotten
            if new["why"] in ("replaced", "stopped") and is_remembered and self._is_newest(new):
                raise Broken(f"{name} is replaced, though no call is newer")
        if old.get("state") == "parked" and state not in ("parked", "ending") and new["lane"] in self.paused:
            raise Broken(f"{name} has got a slot in a paused lane")

    def _is_newest(self, record):
        call, calls = self._call(record), self._world.calls
        newer = [calls[it] for it, number in self._arrivals.items() if number > self._arrivals[record["task_id"]]]
        replacing = [it for it in newer if it.replaces and it.lane == call.lane]
        return not (replacing or (call.burst and any(it.burst == call.burst for it in newer)))

    def _on_start(self, record):
        name, call = record["name"], self._call(record)
        self._started_at[record["token"]] = self._clock.now
        if name in self._ended and record["task_id"] not in self._forgotten:
            raise Broken(f"{name} has started after its ending")
        if self._clock.now < self.due_at.get(name, 0) - 0.002 and self._lost_writes_at < 0:
            raise Broken(f"{name} has started before the end of its countdown")
        if call.lane and self._places.get(name) is not None:
            earlier = {
                other["task_id"]
                for other in self.records.values()
                if other.get("lane") == call.lane
                and (other["state"] != "ending" or other["why"] == "died")
                and self._places.get(other["name"]) is not None
                and self._places[other["name"]] < self._places[name]
            }
            if len(earlier) >= call.lane_limit:
                raise Broken(f"{name} has started out of order, before {sorted(earlier)}")
        for limit in call.limits:
            self._count_start(limit)
            if limit.id in self.paused:
                raise Broken(f"{name} has started while the {limit} is paused")
        self._count_passes(record, call)

    def _count_passes(self, record, call):
        """A call that is passed only because its own workers are busy or away does not starve for a limit."""
        permits = {limit.id for limit in call.limits if not limit.rate}
        for name, other in self.records.items() if permits and self.calm_since == -inf and not self.paused else ():
            if other["state"] == "waiting" and int(other["rank"]) < int(record["rank"]):
                its = self._call(other)
                if {it.id for it in its.limits if it.kind != "read"} >= permits and self._has_a_free_worker(its):
                    self._passes[name] += not any(limit.rate for limit in its.limits)
                if self._passes[name] > MOST_PASSES:
                    raise Broken(f"{name} starves: {self._passes[name]} younger calls have taken its limits")

    def _count_start(self, limit):
        now = self._clock.now
        for name, (_, limits) in list(self._could_start_since.items()):
            if any(limit.id == other.id for other in limits):  # the limit is not idle
                del self._could_start_since[name]
        if limit.rate:
            self._paid_until[limit.id] = max(self._paid_until[limit.id], now) + 1 / limit.rate
            if self._lost_writes_at < 0 and now < self._backs_off_until[limit.id] - 0.001:
                raise Broken(f"something has started while the {limit} backs off")

    def _use_start(self, limit, at):
        """A start that is given back does not count. A waiter's lateness of up to 10 ms is made up for."""
        starts = self._used_starts[limit.id]
        starts[:] = sorted(it for it in (*starts, at) if it > self._lost_writes_at)
        paid_until = -inf
        for start in starts:
            if start + 0.011 < paid_until - (limit.limit - 1) / limit.rate:
                raise Broken(f"the {limit} is exceeded, with starts at {[round(it, 3) for it in starts]}")
            paid_until = max(paid_until, start) + 1 / limit.rate

    def begin_losing_writes(self):
        """Return what to call once they are lost."""
        self._is_losing_writes, saved = True, (dict(self.records), set(self.paused))

        def on_loss(*, is_total):
            self._forgotten |= {it["task_id"] for it in self.records.values() if is_total or it["state"] == "running"}
            self.records, self.paused = ({}, set()) if is_total else saved
            in_lanes = {name for name, it in self.records.items() if it.get("why") != "burst"}
            self._places = {name: place for name, place in self._places.items() if name in in_lanes}
            self._is_losing_writes, self._lost_writes_at = False, self._clock.now
            if is_total:
                self._forgotten |= {task_id for task_id, _ in self.outcomes}

        return on_loss

    # As bodies and threads come and go

    def accept(self, header):
        self._accepted.add((header.id, header.retries))

    def hold(self, process, name, limits, is_valid, since):
        """A holder whose lease has lapsed, or was lost by Redis, is warned that it may overlap with the next."""
        new = Holder(process, name, limits, is_valid, since)
        holders = [it for it in self._holders if self._is_protected(it)]
        for limit in limits if self._is_protected(new) else ():
            if not has_room(limit, [held for it in holders for held in it.limits]):
                raise Broken(f"{name} exceeds {limit.id}, beside {[it.name for it in holders]}")
        self._holders.append(new)
        for limit in limits:
            self._count_start(limit)
        return new

    def _is_protected(self, holder):
        return holder.process.is_alive and holder.is_valid() and holder.since > self._lost_writes_at

    def release(self, holder):
        self._holders.remove(holder)

    def begin_body(self, worker, header, token, is_valid, since):
        self._world.note(f"{worker.name} begins {header.id}")
        since = min(since, self._started_at.get(token, since))
        for limit in header.limits:
            if limit.rate:
                self._use_start(limit, self._started_at[token])
        limits = [limit for limit in header.limits if not limit.rate]
        limits += [RunLimit("lane", header.lane.key, header.lane.limit)] if header.lane else []
        return self.hold(worker, header.id, limits, is_valid, since)

    def end_body(self, holder, header, outcome):
        self.release(holder)
        self.record(header.id, header.retries, outcome)

    def record(self, task_id, retries, outcome):
        self._world.note(f"{task_id}, attempt {retries}: {outcome}")
        self.outcomes[task_id, retries].append((outcome, self._clock.now))

    def record_failure(self, request, error):
        self.record(request.id, request.retries, str(error))

    def thread_waits(self, process, limit):
        self._waiting_threads[process] = limit
        self._could_start_since.pop(process.name, None)

    # Before the clock moves on

    def before_a_wait(self, until):
        """Nothing happens until then, so whatever could start now is kept waiting."""
        now, since, self._could_start_since = self._clock.now, self._could_start_since, {}
        held = [limit for it in self._holders if it.process.is_alive for limit in it.limits]
        waiters = {it.name: (None, [limit]) for it, limit in self._waiting_threads.items() if limit and it.is_alive}
        in_slots, parked = defaultdict(int), {}
        # If the worker that keeps time is blocked by a task, another takes over only when it checks in.
        workers = [it for it in self._world.workers if it.is_alive and it.is_open]
        has_a_worker = workers and not any(it.is_blocked for it in workers)
        for name, record in self.records.items():
            call, state = self._call(record), record["state"]
            in_slots[call.lane] += record.get("has_slot", 0)
            if state in ("waiting", "published"):
                waiters[name] = (call, call.limits)
            elif state == "running":
                held += call.limits if record["task_id"] not in [it.name for it in self._holders] else []
            elif state == "parked" and call.lane not in self.paused:
                parked[call.lane] = (name, call.lane_limit)
            elif state == "ending" and self._has_a_free_worker(call):
                self._note_idle(name, since, (), until, AT_ONCE if now > 0.2 else AMONG_RIVALS, "an ending to record")
            elif state == "delayed" and has_a_worker and not (record.keys() & {"after", "awaits"} or self.paused):
                self._note_idle(name, since, (), until, LONGEST_DELAY + AT_ONCE, "only a short delay to wait for")
        for lane, (name, limit) in parked.items():
            if in_slots[lane] < limit:
                self._note_idle(name, since, (), until, AT_ONCE, "a free slot of its lane")
        blocked = {name for name, (_, limits) in waiters.items() if not all(self._is_free(it, held) for it in limits)}
        blocked |= {name for name, (call, its) in waiters.items() if call and {it.id for it in its} & self.paused}
        for name, (call, limits) in waiters.items():
            ids = {limit.id for limit in limits}
            rivals = {it for it, (_, its) in waiters.items() if it != name and any(each.id in ids for each in its)}
            # A rival that waits for another limit may have claimed this one.
            if name in blocked or (call and (rivals & blocked or not self._has_a_free_worker(call))):
                continue
            if call and self._is_behind_other_messages(call, self.records[name]):
                continue
            if not call and not limits[0].rate and any(waiters[it][0] is None for it in rivals & blocked):
                continue  # a reader waits behind a writer
            is_alone = not (rivals or (limits and "threads" in self._world.plan.features))
            bound = AT_ONCE if is_alone and now > 0.2 else AMONG_RIVALS
            self._note_idle(name, since, limits, until, bound, "free limits and a free worker")

    def _note_idle(self, name, earlier, limits, until, bound, what):
        since = earlier.get(name, (self._clock.now,))[0]
        self._could_start_since[name] = (since, limits)
        recovered_at = self.calm_since + (AFTER_A_LOST_MESSAGE if self.has_lost_a_message else AFTER_A_FAULT)
        if until > (since + bound if since > recovered_at else max(since + AMONG_RIVALS, recovered_at)):
            raise Broken(f"{name} has stalled: it has had {what} from {since:.3f} to {until:.3f}")

    def _is_free(self, limit, held):
        if not limit.rate:
            return has_room(limit, held)
        next_start = self._paid_until[limit.id] - (limit.limit - 1) / limit.rate
        return self._clock.now >= max(next_start, self._backs_off_until[limit.id])

    def _has_a_free_worker(self, call):
        """A serial queue's owner is busy with any message that it has."""
        world = self._world
        return any(
            it.is_alive and it.is_open and call.queue in it.queues and it.busy < it.size
            for it in world.workers
            if not (it.is_serial and world.broker.held[it])
        )

    def _is_behind_other_messages(self, call, record):
        """A call that is left to its message waits as any task does: in a busy worker's prefetch, say."""
        world = self._world
        is_prefetched = any(it.busy == it.size and world.broker.held[it] for it in world.workers if it.is_alive)
        is_left = record["state"] == "published" or not call.is_route_certain
        return is_left and (is_prefetched or world.broker.queues[call.queue])

    # At the end

    def at_the_end(self, lasting_keys):
        for attempt in sorted(self._accepted):
            if attempt[0] in self._forgotten:
                continue
            outcomes = [outcome for outcome, _ in self.outcomes[attempt]]
            self._check_endings(attempt, [it for it in outcomes if it not in ("requeued", "crashed", "stopped")])
        if left := [key for key in lasting_keys if not key.endswith("{scheduler}:state")]:
            raise Broken(f"keys are left: {left}")

    def _check_endings(self, attempt, endings):
        """Recording an ending again does no harm. A call whose worker seemed dead may end in that worker too."""
        runs = [it for it in endings if it in ("succeeded", "retried")]
        call = self._world.calls[attempt[0]]
        may_repeat = attempt[0] in self._may_repeat or (call.queue == "serial" and self.calm_since > -inf)
        if len(runs) > 1 and not call.acks_late and call.queue != "serial":
            raise Broken(f"{attempt[0]} is not acks_late, and has {endings}")
        is_lost = len(endings) == len(self.outcomes[attempt]) and all("worker died" in it for it in endings)
        if is_lost and endings and all(it.is_alive for it in self._world.workers):
            raise Broken(f"{attempt[0]} has not run, though no worker has died. It has {endings}")
        if not endings and self.outcomes.get((attempt[0], attempt[1] + 1)):  # it was killed just after it sent a retry
            return
        if not endings or (not may_repeat and len(runs) + len(set(endings) - set(runs)) > 1):
            raise Broken(f"attempt {attempt[1]} of {attempt[0]} must have one ending, and has {endings}")
