"""Callers that send the same few charges again and again, and at once when they see one fail."""

from dataclasses import dataclass, field
from functools import partial

from celery_lockable.limits.sending import Sending
from celery_lockable.model.header import CallPart, Header, LanePart, LockPart
from celery_lockable.scheduled_calls.scheduled_sending import OutgoingCall
from celery_lockable.task_locks.task_lock_sending import FoundDuplicate, OutgoingLock
from tests.simulation import clients
from tests.simulation.blocking import blocking
from tests.simulation.plan import LEASE, QUEUED_PERIOD, TASKS
from tests.simulation.task_locks.lock_checks import LockChecks
from tests.simulation.task_locks.lock_worker import LockWorker
from tests.simulation.world import World

_FEATURES = ["lanes", "send_task", "keep failed", "ignored results", "large results", "retries", "killed children"]
_FAULTS = ["network", "wake-ups", "broker", "kill", "kill", "freeze"]


@dataclass
class Charge:
    id: str
    at: float
    key: str
    seconds: float
    has_lane: bool
    is_checked_by_a_worker: bool
    #: What its starts do in turn, before one succeeds: "fail", "retry", "again", "die" or "die after the body".
    mishaps: list[str] = field(default_factory=list)


class ChargePlan:
    queues, limits, permit_lease, batch = ("a",), (), None, 40

    def __init__(self, random):
        self._random = random
        self.features = {"task locks"} | set(random.sample(_FEATURES, random.randint(1, 4)))
        self.faults = set(random.sample(_FAULTS, random.choice([0, 1, 1, 2, 3])))
        self.seconds, self.fault_rate = random.choice([0.05, 1, 3 * LEASE]), random.choice([0.5, 1, 3])
        self.workers = [(["a"], random.randint(1, 2)) for _ in range(random.randint(1, 3))]
        self.period, self.acks_late = random.choice([0.5, 4, 30]), random.random() < 0.6
        self.is_kept, self.ignores_results = "keep failed" in self.features, "ignored results" in self.features
        #: The mark has no room for such a result. A replay that finds none would fail until the period is over.
        self.has_large_results = "large results" in self.features and not self.is_kept
        self.task = TASKS[self.acks_late, 3600 if self.is_kept else None, None, None]
        self._keys = ["order0", "order1"][: random.randint(1, 2)]
        self.calls = [self.charge(f"c{n}", random.choice(self._keys)) for n in range(random.randint(4, 10))]

    def charge(self, name, key):
        random = self._random
        has_lane, by_worker = (it in self.features and random.random() < 0.5 for it in ("lanes", "send_task"))
        charge = Charge(name, random.uniform(0, self.seconds), key, random.choice([0, 0.01, 0.3]), has_lane, by_worker)
        mishaps = ["fail", *["retry", "again"] * ("retries" in self.features)]
        mishaps += ["die", "die after the body"] * ("killed children" in self.features)
        while random.random() < 0.45:
            charge.mishaps.append(random.choice(mishaps))
        return charge


async def make_charge(process, charge):
    world = process.world
    lock = LockPart(charge.key, "finished", QUEUED_PERIOD, world.new_token(), keeps=world.plan.period)
    header = Header(world.plan.task, charge.id, lock=lock)
    if charge.has_lane:
        header.lane, header.call = LanePart("charges", 2), CallPart(lock.ticket)
    world.checks.begin_sending(charge)
    if charge.is_checked_by_a_worker:
        await blocking(process, _publish, world, header, world.broker)
    elif holder := await blocking(process, world.send, process, header):
        return world.checks.on_duplicate(charge, holder)
    return world.checks.accept(charge)


def _publish(world, header, producer):
    headers = clients.headers_for(header) | {"ignore_result": world.plan.ignores_results}
    producer.publish([[], {}, {}], exchange="", routing_key="a", serializer="json", headers=headers)


class ChargeWorld(World):
    make_plan, make_checks, make_worker = ChargePlan, LockChecks, LockWorker

    def send(self, process, header, earlier=None):
        """As ``Call._send_guarded`` does. It blocks, and returns the holder if the call is a duplicate."""
        sending = Sending(self.app, process.store, header, {}, earlier)
        lock = OutgoingLock(sending, header.lock)
        try:
            lock.take()
        except FoundDuplicate as found:
            return found.holder
        _publish(self, header, OutgoingCall(sending).intercept(self.broker) if header.call else self.broker)
        return lock.confirm()

    def seconds_to_redeliver(self):
        """A Redis broker waits for its visibility timeout, by when another call may have succeeded."""
        return self.random.choice([0.05, 2 * LEASE])

    def on_failure(self, charge):
        random = self.random
        if random.random() < 0.7 and len(self.calls) < 25:
            again = self.calls[name] = self.plan.charge(name := f"c{len(self.calls)}", charge.key)
            again.is_checked_by_a_worker = False
            self._at(self.clock.now, self._start_client, "caller", make_charge, again)
        if self.plan.is_kept and random.random() < 0.3:
            self._at(self.clock.now + random.choice([0.003, 0.3]), partial(self._start_two_operators, clients.replay))

    def _plan_clients(self):
        for charge in self.plan.calls:
            self._at(charge.at, self._start_client, "caller", make_charge, charge)
