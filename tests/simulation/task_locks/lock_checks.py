"""The promises of ``lock_until="succeeded"``."""

import json
from dataclasses import dataclass
from functools import partial
from math import inf

from celery import states

from celery_lockable import runtime
from celery_lockable.errors import TaskLocked
from celery_lockable.task_locks.claims import TaskLock
from tests.simulation.broken import Broken
from tests.simulation.plan import LEASE


@dataclass
class Run:
    worker: object
    charge: object
    has_lease: object
    has_ended: bool = False
    has_succeeded: bool = False
    is_marked: bool = False

    @property
    def is_protected(self):
        """Only a lost lease, or a death before the mark, lets another body run beside this one or after it."""
        return self.is_marked or (self.worker.is_alive and self.has_lease())


def _read_lock(key, app):
    store = runtime.store_for(app)
    return store.run_all([TaskLock(store, key).success(), TaskLock(store, key).holder()])


class LockChecks:
    paused = overrides = ()

    def __init__(self, world):
        self._world, self._clock = world, world.clock
        self.records, self.faults, self.calm_since, self.last_change_at = {}, 0, -inf, 0
        self.has_lost_a_message = False
        self._runs, self._accepted = [], set()
        #: By task id: when its caller began, its last state, and when its failure could first be seen.
        self._sent_at, self._states, self._failed_at = {}, {}, {}

    def after_script(self, process, command, reply, events):
        for kind, name, text in events:
            if kind == "set-aside":
                raise Broken(f"{name} is set aside: {text}")
            if kind == "calls":
                self.records.pop(name, None)
                self.records |= {name: json.loads(text)} if text else {}
                self._world.note(f"    {name}: {self.records.get(name, {}).get('state', 'removed')}")
                self.last_change_at = self._clock.now

    def before_a_wait(self, until):
        """A call that stalls shows as a run that does not end."""

    def begin_sending(self, charge):
        self._sent_at[charge.id] = self._clock.now

    def accept(self, charge):
        self._accepted.add(charge.id)

    def on_duplicate(self, charge, holder):
        """With no stored result to go by, a call that has failed once may hold the lock again in another delivery."""
        plan = self._world.plan
        self._world.note(f"{charge.id} is a duplicate of {holder.task_id}, which is {holder.state}")
        if holder.state == "succeeded" and not self._successes(charge, holder.task_id):
            raise Broken(f"{charge.id} is refused for a success of {holder.task_id}, which has had none")
        may_be_back = plan.ignores_results and (self.faults or plan.is_kept)
        has_failed = self._failed_at.get(holder.task_id, inf) <= self._sent_at[charge.id]
        if has_failed and holder.state != "succeeded" and not may_be_back:
            raise Broken(f"the resend {charge.id} is refused, though the failure of {holder.task_id} was seen")

    def _successes(self, charge, task_id=None):
        found = [it for it in self._runs if it.has_succeeded and it.charge.key == charge.key]
        return [it for it in found if task_id in (None, it.charge.id)]

    def begin_body(self, worker, charge, has_lease):
        self._world.note(f"{worker.name} begins {charge.id}")
        run = Run(worker, charge, has_lease)
        for other in self._runs if run.is_protected else ():
            if other.charge.key != charge.key or not other.is_protected:
                continue
            if not other.has_ended:
                raise Broken(f"{charge.id} runs beside {other.charge.id}")
            if other.has_succeeded and self._clock.now < self._sent_at[other.charge.id] + self._world.plan.period:
                raise Broken(f"{charge.id} runs, though {other.charge.id} has succeeded in this period")
        self._runs.append(run)
        return run

    def end_body(self, run, *, has_succeeded):
        run.has_ended, run.has_succeeded = True, has_succeeded

    def on_return(self, charge, run, result):
        """The pool has done its part. Without a ``run``, the call has shared another's result."""
        if run:
            run.is_marked = run.is_protected
        elif not self._successes(charge, result.strip()):
            raise Broken(f"{charge.id} shares {result.strip()!r}, which is no success under its key")

    def on_result(self, charge, state):
        self._world.note(f"{charge.id}: {state}")
        if state != states.RETRY and self._states.get(charge.id) != states.SUCCESS:
            self._states[charge.id] = state
        self._failed_at.pop(charge.id, None)
        if state == states.FAILURE and self._world.backend.state_of(charge.id) != states.SUCCESS:
            self._failed_at[charge.id] = self._clock.now
            self._world.on_failure(charge)

    def record_failure(self, request, error):
        if isinstance(error, TaskLocked):
            self._states[request.id] = "skipped"
        else:
            self.on_result(self._world.calls[request.id], states.FAILURE)

    def forget_result(self, task_id, state):
        self._failed_at.pop(task_id, None)

    def at_the_end(self, lasting_keys):
        for task_id in sorted(self._accepted):
            self._check_ending(task_id)
        if left := [key for key in lasting_keys if not key.endswith("{scheduler}:state")]:
            raise Broken(f"keys are left: {left}")
        for key in sorted({charge.key for charge in self._world.calls.values()}):
            success, holder = self._world.look(partial(_read_lock, key))
            if holder and holder.ttl > (self._world.plan.period if success else LEASE):
                raise Broken(f"the lock {key} is left to {holder}")

    def _check_ending(self, task_id):
        """By now an operator has replayed every kept call until it has stopped failing."""
        plan, state = self._world.plan, self._states.get(task_id)
        has_met_a_death = any(not it.is_alive for it in self._world.workers)
        if state is None and (plan.acks_late or plan.is_kept or not has_met_a_death):
            raise Broken(f"{task_id} has no ending")
        may_be_unkept = (plan.acks_late and has_met_a_death) or self._successes(self._world.calls[task_id], task_id)
        if state == states.FAILURE and plan.is_kept and not may_be_unkept:
            raise Broken(f"{task_id} has failed, and is lost")
