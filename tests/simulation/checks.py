"""The scheduler's promises. They are checked against the plan, the bodies that run, and each call's stored state."""

import json
from collections import Counter, defaultdict
from copy import deepcopy
from itertools import count
from math import inf
from typing import NamedTuple

from celery import states

from celery_lockable.model.run_limits import RunLimit
from tests.simulation.batch_checks import BatchChecks
from tests.simulation.broken import Broken
from tests.simulation.demand_checks import DemandChecks, due_time
from tests.simulation.failure_checks import FailureChecks
from tests.simulation.plan import LEASE, LONGEST_DELAY, QUEUED_PERIOD
from tests.simulation.rate_checks import RateChecks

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
#: The scripts whose arguments the checks read.
_READ = {f"scheduler/{it}" for it in ("add", "fail", "discard", "set_limit", "report_cost", "back_off", "change_lane")}


class Holder(NamedTuple):
    process: object
    name: str
    limits: list
    is_valid: object
    since: float


def has_room(limit, others, permits):
    others = [other for other in others if other.id == limit.id]
    return all(other.kind == "read" for other in others) if limit.kind == "read" else len(others) < permits


class Checks:
    def __init__(self, world):
        self._world, self._clock = world, world.clock
        self.batches, self._failures, self._demand = BatchChecks(world), FailureChecks(world), DemandChecks(world)
        self._rates = {it.id: RateChecks(it, world.clock) for it, *_ in world.plan.limits if it.rate}
        #: As Redis has them: the calls by their ids, the paused lanes and limits, and the values that operators set.
        self.records, self.paused, self.overrides = {}, set(), {}
        #: By limit: the highest value that an operator has set. By lane: the end of its back-off.
        self._highest, self._backs_off_until = defaultdict(int), {}
        #: By call: its place in its lane, when it came there, when it first started, and when it got its turn.
        self._places, self._entered_at, self._first_started_at, self._turns = {}, {}, {}, {}
        self._numbers, self._holders, self._waiting_threads = count(), [], {}
        #: By token: when Redis started it.
        self._started_at, self._reported_costs = {}, set()
        #: By call: the replay or resume that it is an attempt of.
        self._runs, self._runs_of_retries, self._purges = {}, {}, []
        #: The runs whose failure Redis has been told of.
        self._settled = set()
        #: The runs that died just after an operator's cancel, or the success of an earlier run that had seemed dead.
        self._ended_by_another_result = set()
        #: The runs that were parked at the front of the lane that their failure paused, and not parked again since.
        self._at_the_front = set()
        #: The names that a late copy has taken over. Their places are no longer those of the calls that had them.
        self._added_again = set()
        #: By task id, run and number of retries: what became of each attempt.
        self._accepted, self.outcomes, self._ended = set(), defaultdict(list), set()
        self._could_start_since, self._may_repeat = {}, set()
        #: By task id: the order in which calls came.
        self._arrivals = {}
        self._added_at, self._absorbed = {}, set()
        #: By call: the end of a retry's countdown.
        self._due_at = {}
        self._passes, self._in_line_since = defaultdict(int), {}
        self.calm_since, self.has_lost_a_message, self.faults, self.last_change_at = -inf, False, 0, 0
        #: The task ids that Redis has forgotten something about, or is going to, and when it last lost writes.
        self._forgotten, self._is_losing_writes, self._lost_writes_at = set(), False, -inf

    def _call(self, record):
        return self._world.calls.get(record["name"]) or self._world.calls[record["task_id"]]

    @property
    def may_have_lost_writes(self):
        return self._is_losing_writes or self._lost_writes_at > -inf

    def _in_force(self, name, codes_value):
        return self.overrides[name]["value"] if name in self.overrides else codes_value

    def _slots_of(self, call):
        return self._in_force(f"lane:{call.lane}", call.lane_limit)

    def _is_backing_off(self, lane):
        return self._clock.now < self._backs_off_until.get(lane, 0) - 0.001

    # After each script

    def after_script(self, process, command, reply, events):
        script, before = command.script, dict(self.records)
        arguments = json.loads(command.args[0]) if script in _READ else {}
        self._on_command(process, command, arguments, reply)
        changes = self._read_events(events)
        changes.sort(key=lambda change: int((change[1] or change[0]).get("place", 0)))  # for bursts that end together
        for old, new in changes:
            if new and not old and script in ("scheduler/fail", "scheduler/replay"):
                self._on_next_run(new)
            elif new and not old:
                self._on_arrival(new, arguments)
        for old, new in changes:
            self._on_change(old, new)
        for old, new in changes:
            if new and new["state"] == "running" and new["token"] != old.get("token"):
                self._on_start(new, before)
        if script == "scheduler/add":
            self._after_add(arguments, json.loads(reply[0]), before)
        if changes:
            self.last_change_at = self._clock.now
            self._demand.check_counts(self.records)

    def _on_command(self, process, command, arguments, reply):
        script, now = command.script, self._clock.now
        self._failures.on_command(command, arguments, reply)
        if script == "scheduler/fail":
            self._settled.add(self._run_of(arguments["start"]["id"]))
        if script == "scheduler/back_off":
            self._rates[f"rate:{arguments['name']}"].backs_off_until = now + arguments["ms"] / 1000
        elif script == "scheduler/change_lane" and ("back_off_ms" in arguments or arguments.get("paused") is False):
            self._backs_off_until[arguments["lane"]] = now + arguments.get("back_off_ms", 0) / 1000
        elif script == "scheduler/set_limit":
            self._set_limit(arguments["name"], arguments.get("override"))
        elif script == "scheduler/report_cost" and arguments["request"] not in self._reported_costs:
            self._reported_costs.add(arguments["request"])
            self._rates[arguments["need"]["name"]].correct(arguments["units"], arguments["started_at"])
        elif script == "rate/take" and isinstance(reply, list):
            self._in_line_since[process] = reply[1]
        elif script == "rate/take":
            self._in_line_since.pop(process, None)
            limit = next(it for it, *_ in self._world.plan.limits if f"{{{it.id}}}" in command.keys[0])
            units = float(command.args[0].split()[1])
            self._count_rate_start(limit, units, inf)
            self._rates[limit.id].use_start(now, units)

    def _set_limit(self, name, override):
        self.overrides.pop(name, None)
        if override:
            self.overrides[name], self._highest[name] = override, max(self._highest[name], override["value"])
        if name in self._rates:
            self._rates[name].set_value(override)

    def _read_events(self, events):
        """Return each call's record before and after the script, if it has changed."""
        changes = []
        for kind, name, text in events:
            if kind == "set-aside":
                raise Broken(f"{name} is set aside: {text}")
            if kind in ("lanes", "limits"):
                (self.paused.add if text and json.loads(text).get("paused") else self.paused.discard)(name)
            elif kind in ("groups", "due"):
                self._demand.on_event(kind, name, text)
            elif kind == "permit":
                permits = self._in_force(name, next(it.limit for it, *_ in self._world.plan.limits if it.id == name))
                if text > permits:
                    raise Broken(f"a new permit exceeds {name}, whose value is {permits}")
            elif kind == "calls":
                changes.append((self.records.pop(name, {}), text and json.loads(text) | {"name": name}))
                if text:
                    self.records[name] = changes[-1][1]
        return changes

    def _after_add(self, arguments, answer, before):
        call = self._world.calls.get(arguments["id"])  # a retry and a next run have other names
        if call and "batch" in arguments:
            self.batches.on_add(call, answer, before)
        if not call or call.most_waiting is None or arguments["accepted"]:
            return
        was, now = ([it for it in each.values() if it.get("lane") == call.lane] for each in (before, self.records))
        parked, parked_now = (sum(it["state"] == "parked" for it in each) for each in (was, now))
        has_a_slot = sum("has_slot" in it for it in was) < self._slots_of(call) and call.lane not in self.paused
        if answer["status"] == "full" and (parked < call.most_waiting or (has_a_slot and not parked)):
            raise Broken(f"{call.id} is refused, though its lane has room")
        if parked_now > max(parked, call.most_waiting) and not (call.batch or call.burst):
            raise Broken(f"{call.id} makes {parked_now} calls wait, and its lane may have {call.most_waiting}")

    def _on_next_run(self, record):
        """A failed call comes back to its old place. One that paused its lane may also pass calls with head starts."""
        name = self._runs[record["name"]] = record["name"]
        self._failures.on_next_run(record)
        if "error" in record:
            self._at_the_front.add(name)
            for other in self.records.values():  # a resumed call keeps its slot, as one that has started does
                if other.get("lane") == record["lane"] and other.keys() >= {"has_slot", "after_attempt"}:
                    self._first_started_at[other["name"]] = self._first_started_at.get(other["name"]) or self._clock.now
        failed = self._failures.failure_of[name].rpartition(".")[0]
        self._places[name] = None if failed in self._added_again else self._places.get(failed)
        self._entered_at[name] = self._clock.now

    def _on_arrival(self, record, arguments):
        """A sender that got no reply adds its call again. Redis knows a call that has come and gone for only a lease,
        and not one that its burst has absorbed. Such a call then counts as a new one.
        """
        name, task_id, now = record["name"], record["task_id"], self._clock.now
        returns = arguments["call"].get("returns")
        is_repeat = name in self._added_at and not returns
        if is_repeat and (now > self._added_at[name] + LEASE or name in self._absorbed):
            self._forgotten.add(task_id)
            self._added_again.add(name)
            self._places.pop(name, None)
        if returns:  # it has come back to its place, and others may have passed it meanwhile
            self._places[name] = None
            self._may_repeat.add(task_id)
            self._failures.on_return(name, arguments["copy_key"])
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
        self._failures.on_change(old, new)
        for parked in self._purges if state != "parked" else ():
            parked.discard(name)
        if state == "parked" and "error" not in new:
            self._at_the_front.discard(name)
        is_settled_death = not new and old.get("why") == "died"
        if is_settled_death and self._world.backend.state_of(old["task_id"]) in (states.SUCCESS, states.REVOKED):
            self._ended_by_another_result.add(self._run_of(name))
        if not new and old.get("why") == "stopped" and self._world.backend.state_of(old["task_id"]) == states.FAILURE:
            self._ended_by_another_result.add(self._run_of(name))
        if not new:
            return self._absorbed.add(name) if old.get("why") == "burst" else None
        self._note_order(old, new)
        if name in self._runs and "error" not in new:
            self._accepted.add((new["task_id"], self._runs[name], 0))
        if state == "ending" and new["why"] == "died":
            self._may_repeat.add(new["task_id"])
        elif state == "ending":
            self._ended.add(name)
            is_remembered = self._lost_writes_at < 0 and not self._forgotten
            if new["why"] in ("replaced", "stopped") and is_remembered and self._is_newest(new):
                raise Broken(f"{name} is replaced, though no call is newer")
        if old.get("state") == "parked" and state not in ("parked", "ending") and new["lane"] in self.paused:
            raise Broken(f"{name} has got a slot in a paused lane")

    def _note_order(self, old, new):
        """Work out the call's place and turn from the clock and the plan, so that Redis's own numbers are checked."""
        name, call, now = new["name"], self._call(new), self._clock.now
        if name not in self._places and "after" in new:
            for known in (self._places, self._entered_at, self._first_started_at):
                known[name] = known.get(new["after"])
        elif name not in self._places and new.get("why") not in ("burst", "batch"):
            # A call that replaces others goes behind them, whatever the head starts.
            has_no_place = call.replaces and "head starts" in self._world.plan.features
            self._places[name] = None if has_no_place else (now - call.head_start, next(self._numbers))
            self._entered_at[name] = now
        if new.get("why") == "retry" and new.get("has_slot"):  # it keeps that, even if Redis lost the attempt before it
            self._first_started_at[name] = self._first_started_at.get(name) or now
        if new.get("rank") != old.get("rank"):
            self._turns[name] = None if new.get("keeps_rank") else now - call.head_start

    def _is_newest(self, record):
        call, calls = self._call(record), self._world.calls
        if record["name"] in self._runs:
            return False
        newer = [calls[it] for it, number in self._arrivals.items() if number > self._arrivals[record["task_id"]]]
        replacing = [it for it in newer if it.replaces and it.lane == call.lane]
        return not (replacing or (call.burst and any(it.burst == call.burst for it in newer)))

    def _on_start(self, record, before):
        name, call, now = record["name"], self._call(record), self._clock.now
        self._started_at[record["token"]], self._world.calls[record["task_id"]] = now, call
        self._first_started_at[name] = self._first_started_at.get(name) or now
        self._failures.on_start(record)
        self.batches.on_start(record["task_id"], self.records)
        if name in self._ended and record["task_id"] not in self._forgotten:
            raise Broken(f"{name} has started after its ending")
        if now < self._due_at.get(name, 0) - 0.002 and self._lost_writes_at < 0:
            raise Broken(f"{name} has started before the end of its countdown")
        if call.lane:
            self._check_lane(record, call)
        if call.limits and call.is_route_certain and call.queue != "serial":
            self._check_turn(record, before)
        for limit in call.limits:
            if limit.rate:
                self._count_rate_start(limit, record.get("costs", {}).get(limit.id, 1), int(record["rank"]))
            self._note_use(limit)
            if limit.id in self.paused:
                raise Broken(f"{name} has started while the {limit} is paused")
        self._count_passes(record, call)

    def _check_lane(self, record, call):
        """A call keeps its slot once it has started, so it need not wait for an earlier place that came after that."""
        name, in_lane = record["name"], [it for it in self.records.values() if it.get("lane") == call.lane]
        if sum(it["state"] == "running" for it in in_lane) > self._slots_of(call):
            raise Broken(f"{name} exceeds lane:{call.lane}, whose value is {self._slots_of(call)}")
        if self._is_backing_off(call.lane):
            raise Broken(f"{name} has started while its lane backs off")
        # With more slots than a script reads at once, it takes back only those that were given last.
        if self._places.get(name) is None or self._highest.get(f"lane:{call.lane}", 0) > self._world.plan.batch:
            return
        earlier = [
            other
            for other in in_lane
            if (other["state"] != "ending" or other["why"] == "died")
            and self._places.get(other["name"]) is not None
            and self._places[other["name"]] < self._places[name]
            and self._entered_at[other["name"]] < self._first_started_at[name]
        ]
        if self._run_of(name) in self._at_the_front:
            earlier = [it for it in earlier if it["name"] in self._at_the_front]
        ids = sorted({it["task_id"] for it in earlier})
        if len(ids) >= max(call.lane_limit, self._highest.get(f"lane:{call.lane}", 0)):
            raise Broken(f"{name} has started out of order, before {ids}")
        is_first_start = self._first_started_at[name] == self._clock.now
        if is_first_start and any(it["state"] == "parked" for it in earlier) and call.lane not in self.paused:
            raise Broken(f"{name} has started out of order, in the slot of one of {ids}")

    def _check_turn(self, record, before):
        if (turn := self._turns.get(record["name"])) is None or self.may_have_lost_writes:
            return
        for name, other in self.records.items():
            has_waited = other["state"] == before.get(name, {}).get("state") == "waiting"
            if has_waited and other["group"] == record["group"] and (self._turns[name] or inf) < turn - 0.001:
                raise Broken(f"{record['name']} has started out of turn at its limits, before {name}")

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

    def _count_rate_start(self, limit, units, rank):
        """Count a pass for the first thread at the rate, and for the first call if that needs nothing else."""
        self._rates[limit.id].count_start(units)
        self._note_use(limit)
        if not units or self.faults or self.paused or self._highest:
            return
        threads = [it for it, its in self._waiting_threads.items() if its.id == limit.id and it in self._in_line_since]
        passed = [it.name for it in sorted(threads, key=self._in_line_since.get)[:1]]
        waiting = [it for it in self.records.values() if it["state"] == "waiting" and limit in self._call(it).limits]
        if first := min(waiting, key=lambda it: int(it["rank"]), default=None):
            call = self._call(first)
            if int(first["rank"]) < rank and len(call.limits) == 1 and self._has_a_free_worker(call):
                passed.append(first["name"])
        for name in passed:
            self._passes[name] += 1
            if self._passes[name] > MOST_PASSES:
                raise Broken(f"{name} starves at the {limit}: {self._passes[name]} others have started")

    def _note_use(self, limit):
        """The limit is not idle, so its waiters have not stalled."""
        for name, (_, limits) in list(self._could_start_since.items()):
            if any(limit.id == other.id for other in limits):
                del self._could_start_since[name]

    def begin_losing_writes(self):
        """Return what to call once they are lost."""
        mirrors = (self.records, self.paused, self.overrides, self._at_the_front, self._demand.groups, self._demand.due)
        self._is_losing_writes, saved = True, deepcopy(mirrors)

        def on_loss(*, is_total):
            self._forgotten |= {it["task_id"] for it in self.records.values() if is_total or it["state"] == "running"}
            for mirror, earlier in zip(mirrors, saved, strict=True):
                mirror.clear()
                mirror.update(() if is_total else earlier)
            for name, rate in self._rates.items():
                rate.lose_writes(self.overrides.get(name))
            self._backs_off_until.clear()
            in_lanes = {name for name, it in self.records.items() if it.get("why") not in ("burst", "batch")}
            self._places = {name: place for name, place in self._places.items() if name in in_lanes}
            self._is_losing_writes, self._lost_writes_at = False, self._clock.now
            if is_total:
                self._forgotten |= {task_id for task_id, *_ in self.outcomes}

        return on_loss

    # As bodies and threads come and go

    def _attempt(self, task_id, name, retries):
        return task_id, self._run_of(name), retries

    def _run_of(self, name):
        return self._runs.get(name) or self._runs_of_retries.get(name, "")

    def _attempt_of(self, header):
        return self._attempt(header.id, header.call and header.call.id, header.retries)

    def accept(self, header):
        self._accepted.add(self._attempt_of(header))

    def expect_retry(self, header, retry, delay):
        self._runs_of_retries[retry.call.id] = self._attempt_of(header)[1]
        self._due_at[retry.call.id] = self._clock.now + delay

    def watch_parked(self, lane):
        """Return the calls that are parked in the lane. Each leaves the set when it stops being parked."""
        self._purges.append(
            {it for it, its in self.records.items() if its["state"] == "parked" and its["lane"] == lane}
        )
        return self._purges[-1]

    def after_purge(self, parked):
        if parked and not self.may_have_lost_writes:
            raise Broken(f"a purge has left {sorted(parked)}")

    def forget_result(self, task_id, state):
        """Only a run that goes on after its lease, or an operator that does, can come between a look and this."""
        if state == states.SUCCESS and not self._world.plan.faults & {"freeze", "network", "lost writes"}:
            raise Broken(f"an operator has removed the success of {task_id}")

    def hold(self, process, name, limits, is_valid, since):
        """A holder whose lease has lapsed, or was lost by Redis, is warned that it may overlap with the next."""
        new = Holder(process, name, limits, is_valid, since)
        holders = [it for it in self._holders if self._is_protected(it)]
        for limit in limits if self._is_protected(new) else ():
            if not has_room(
                limit, [held for it in holders for held in it.limits], max(limit.limit, self._highest.get(limit.id, 0))
            ):
                raise Broken(f"{name} exceeds {limit.id}, beside {[it.name for it in holders]}")
        self._holders.append(new)
        for limit in limits:
            self._note_use(limit)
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
                self._rates[limit.id].use_start(self._started_at[token], limit.units)
        limits = [limit for limit in header.limits if not limit.rate]
        limits += [RunLimit("lane", header.lane.key, header.lane.limit)] if header.lane else []
        return self.hold(worker, header.id, limits, is_valid, since)

    def end_body(self, holder, header, token, outcome):
        self.release(holder)
        self._record(self._attempt_of(header), outcome)
        if (record := self.records.get(token.rpartition(".")[0], {})).get("token") == token:
            self._failures.on_outcome(record, has_failed=outcome == "failed" and record["state"] == "running")

    def record_failure(self, request, error):
        name = request.call_name
        attempt = self._attempt(request.id, name, request.retries)
        has_run = any(it in ("succeeded", "retried") for it in self.outcomes[attempt])
        self._record(attempt, str(error))
        if (record := self.records.get(name, {})).get("why") == "died" and record["state"] == "ending":
            self._failures.on_outcome(record, has_failed=not (has_run or record.get("is_settled")))

    def _record(self, attempt, outcome):
        self._world.note(f"{attempt}: {outcome}")
        self.outcomes[attempt].append(outcome)

    def thread_waits(self, process, limit):
        self._waiting_threads.pop(process, None)
        self._waiting_threads |= {process: limit} if limit else {}
        self._could_start_since.pop(process.name, None)
        self._passes.pop(process.name, None)

    # Before the clock moves on

    def before_a_wait(self, until):
        """Nothing happens until then, so whatever could start now is kept waiting."""
        now, since, self._could_start_since = self._clock.now, self._could_start_since, {}
        held = [limit for it in self._holders if it.process.is_alive for limit in it.limits]
        waiters = {it.name: (None, [limit]) for it, limit in self._waiting_threads.items() if it.is_alive}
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
                parked[call.lane] = (name, self._slots_of(call))
            elif state == "ending" and self._has_a_free_worker(call):
                may_wait = now <= 0.2 or (self.faults and record["why"] == "died")  # for its worker's late report
                self._note_idle(name, since, (), until, AMONG_RIVALS if may_wait else AT_ONCE, "an ending to record")
            elif self._is_backing_off(call.lane):
                continue
            elif state == "delayed" and has_a_worker and not (record.keys() & {"after", "awaits"} or self.paused):
                self._note_idle(name, since, (), until, LONGEST_DELAY + AT_ONCE, "only a short delay to wait for")
        for lane, (name, limit) in parked.items():
            if in_slots[lane] < limit:
                self._note_idle(name, since, (), until, AT_ONCE, "a free slot of its lane")
        blocked = {name for name, (_, limits) in waiters.items() if not all(self._is_free(it, held) for it in limits)}
        blocked |= {name for name, (call, its) in waiters.items() if call and {it.id for it in its} & self.paused}
        for name, (call, _) in waiters.items():
            if call and call.lane and (in_slots[call.lane] > self._slots_of(call) or self._is_backing_off(call.lane)):
                blocked.add(name)
        if "demand" in self._world.plan.features:
            self._check_demand(waiters, blocked)
        for name, (call, limits) in waiters.items():
            if name in blocked or (call and not self._has_a_free_worker(call)):
                continue
            ids = {limit.id for limit in limits}
            rivals = {it for it, (_, its) in waiters.items() if it != name and any(each.id in ids for each in its)}
            if call and rivals & blocked:  # a rival that waits for another limit may have claimed this one
                continue
            if call and self._is_behind_other_messages(call, self.records[name]):
                continue
            if not call and any(limits[0].rate or waiters[it][0] is None for it in rivals & blocked):
                continue  # a reader waits behind a writer, and a small cost behind a large one
            is_alone = not (rivals or (limits and "threads" in self._world.plan.features))
            is_timed = has_a_worker or not any(limit.rate for limit in limits)
            bound = AT_ONCE if is_alone and is_timed and now > 0.2 else AMONG_RIVALS
            self._note_idle(name, since, limits, until, bound, "free limits and a free worker")

    def _check_demand(self, waiters, blocked):
        """Redis may keep a limit for a thread, for another call, or after a fault for a dead holder."""
        in_doubt = {it.id for name, (call, its) in waiters.items() for it in its if name in blocked or not call}
        is_calm = self._clock.now > self.calm_since + AFTER_A_FAULT
        is_serial_busy = any(
            it["state"] == "running" and self._call(it).queue == "serial" for it in self.records.values()
        )
        could_start, not_held = [], []
        for name, record in self.records.items():
            call, is_due = self._call(record), (due_time(record) or inf) * 1000 <= self._clock.micros
            is_stopped = any(it.id in self.paused or self._in_force(it.id, 1) == 0 for it in call.limits)
            needs_a_worker = name in waiters or is_due or record["state"] == "ending"
            if (needs_a_worker or (self.faults and record["state"] != "parked")) and not is_stopped:
                not_held.append(record)
            if call.queue == "serial" and is_serial_busy:
                continue
            if name in waiters and name not in blocked:
                if not call.limits or (is_calm and in_doubt.isdisjoint(it.id for it in call.limits)):
                    could_start.append(record)
            elif is_due and not (call.limits or self.paused or self.overrides or self._is_backing_off(call.lane)):
                could_start += [record] if record.get("has_slot") or not call.lane else []
        self._demand.check_demand(could_start, not_held)

    def _note_idle(self, name, earlier, limits, until, bound, what):
        since = earlier.get(name, (self._clock.now,))[0]
        self._could_start_since[name] = (since, limits)
        recovered_at = self.calm_since + (AFTER_A_LOST_MESSAGE if self.has_lost_a_message else AFTER_A_FAULT)
        if until > (since + bound if since > recovered_at else max(since + AMONG_RIVALS, recovered_at)):
            raise Broken(f"{name} has stalled: it has had {what} from {since:.3f} to {until:.3f}")

    def _is_free(self, limit, held):
        if not limit.rate:
            return has_room(limit, held, self._in_force(limit.id, limit.limit))
        return self._rates[limit.id].has_room_for(limit.units)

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
            outcomes = self.outcomes[attempt]
            self._check_endings(attempt, [it for it in outcomes if it not in ("requeued", "crashed", "stopped")])
        self._failures.at_the_end({task_id for task_id, *_ in self._accepted} - self._forgotten)
        if left := [key for key in lasting_keys if not key.endswith("{scheduler}:state")]:
            raise Broken(f"keys are left: {left}")

    def _check_endings(self, attempt, endings):
        """Each fault may have an ending recorded again, which does no harm.

        A call whose worker seemed dead may end in that worker too.
        """
        runs = [it for it in endings if it in ("succeeded", "retried", "failed")]
        call = self._world.calls[attempt[0]]
        may_repeat = attempt[0] in self._may_repeat or (call.queue == "serial" and self.calm_since > -inf)
        for ending, times in Counter(it for it in endings if it not in runs).items():
            if times > 1 + self.faults:
                raise Broken(f"the ending {ending!r} of {attempt[0]} is recorded {times} times")
        if len(runs) > 1 and not call.acks_late and call.queue != "serial":
            raise Broken(f"{attempt[0]} is not acks_late, and has {endings}")
        is_lost = len(endings) == len(self.outcomes[attempt]) and all("worker died" in it for it in endings)
        if is_lost and endings and not (call.is_kept or call.pauses) and all(it.is_alive for it in self._world.workers):
            raise Broken(f"{attempt[0]} has not run, though no worker has died. It has {endings}")
        # A resume that comes as the lane pauses leaves the old failure stored. That then stands for a death or a stop.
        if not endings and attempt[1] in (self._settled | self._ended_by_another_result) - {""}:
            return
        before, after = (self.outcomes.get((*attempt[:2], attempt[2] + step), ()) for step in (-1, 1))
        if not endings and after:  # it was killed just after it sent a retry
            return
        # If the attempt before it was taken for dead, that stored failure stands for its own death too.
        is_stored_as_dead = not call.acks_late and any("worker died" in it for it in before)
        if not endings and is_stored_as_dead and "crashed" in self.outcomes[attempt]:
            return
        if not endings or (not may_repeat and len(runs) + len(set(endings) - set(runs)) > 1):
            raise Broken(f"the attempt {attempt} must have one ending, and has {endings}")
