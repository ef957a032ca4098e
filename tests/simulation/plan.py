"""What a seed asks for. Worlds are small, and each has only a few of the features, so that those few collide."""

from dataclasses import dataclass, field

from celery_lockable.model.run_limits import RunLimit, in_order

LEASE, QUEUED_PERIOD = 3.0, 6.0
#: Of a burst, a retry's countdown, or the wait for a task lock.
LONGEST_DELAY = 0.5

FEATURES = [
    *("lanes", "lock", "semaphore", "read-write", "rate", "two queues", "uncertain route", "serial queue"),
    *("priorities", "bursts", "newest wins", "retries", "give-backs", "expiry", "cancel", "pause", "purge"),
    *("threads", "plain tasks", "send_task", "solo pool"),
]
FAULTS = ["network", "wake-ups", "broker", "kill", "freeze", "restart", "reconnect", "dead fleet", "lost writes"]


@dataclass
class Call:
    id: str
    at: float
    queue: str
    is_route_certain: bool = True
    lane: str | None = None
    lane_limit: int = 1
    limits: tuple[RunLimit, ...] = ()
    priority: int = 0
    burst: str | None = None
    shares_id: bool = False  #: with the other calls of its burst
    replaces: str | None = None
    expires_in: float | None = None
    acks_late: bool = False
    is_added_by_a_worker: bool = False
    seconds: float = 0
    #: What its starts do in turn, before one succeeds: "retry", "back off", "again", "die", "busy" or "await".
    mishaps: list[str] = field(default_factory=list)

    def __str__(self):
        fields = vars(self) | {"limits": [f"{it.kind}:{it.name}" for it in self.limits]}
        return " ".join(f"{name}={value}" for name, value in fields.items() if value != getattr(Call, name, []))


class Plan:
    def __init__(self, random):
        self._random = random
        self.features = set(random.sample(FEATURES, random.randint(2, 8)))
        self.features |= set(random.sample(FEATURES[:5], random.randint(1, 3)))
        self.faults = set(random.sample(FAULTS, random.choice([0, 0, 1, 1, 2, 3])))
        if "dead fleet" in self.faults:
            self.features.add("two queues")
        #: Calls are made, and faults happen, until then.
        self.seconds = random.choice([0.05, 0.5, 1.5, 3])
        self.queues = ["a", "b"] if "two queues" in self.features else ["a"]
        #: Each worker's queues and the size of its pool.
        self.workers = [([queue], random.randint(1, 3)) for queue in self.queues]
        if random.random() < 0.4:
            self.workers.append((self.queues[: random.randint(1, 2)], random.randint(1, 2)))
        if "serial queue" in self.features:
            self.workers.append((["serial"], 1))
        self.batch, self.fault_rate = random.choice([3, 40]), random.choice([0.5, 1, 3])
        self.lanes = {f"lane{n}": random.choice([1, 1, 2, 3]) for n in range(random.randint(1, 3))}
        #: A lock may have a lease of its own, which outlasts its call's.
        self.permit_lease = 4 * LEASE if random.random() < 0.3 else None
        self.limits = self._limits()
        kinds = [self._kind() for _ in range(random.randint(1, 4))]
        self.calls = [self._call(f"c{n}", random.choice(kinds)) for n in range(random.randint(3, 12))]
        if random.random() < 0.04:
            self._make_a_crowd()
        elif random.random() < 0.15:  # many groups, which stand in each other's way
            self.features |= {"lock", "semaphore", "rate"}
            self.limits = self._limits()
            self.calls = [self._call(f"c{n}", self._kind()) for n in range(random.randint(6, 10))]
        if self.faults and random.random() < 0.2:  # the faults must leave nothing behind that slows these down
            for call in self.calls[-3:]:
                call.at += 2.5 * LEASE

    def _make_a_crowd(self):
        """Two locks are never free together by chance, and one call needs both. Its fleet may be about to die."""
        random, locks = self._random, (RunLimit("lock", "L0"), RunLimit("lock", "L1"))
        self.features = self.features & {"threads", "cancel", "two queues"} | {"crowd"}
        self.seconds, self.limits = 1, [[lock] for lock in locks]
        self.workers = [([queue], 3) for queue in self.queues]
        self.calls = [Call("both", 0.25, self.queues[-1], limits=locks, seconds=0.1)]
        for n in range(24):
            at = 0.1 if n < 2 else 0.36
            self.calls.append(Call(f"c{n}", at, "a", limits=(locks[n % 2],), seconds=random.uniform(0.2, 0.3)))

    def _sometimes(self, feature, chance=0.5):
        return feature in self.features and self._random.random() < chance

    def _limits(self):
        """Each entry has the forms in which a call can ask for one limit."""
        random, count = self._random, self._random.randint(1, 2)
        choices = {
            "lock": [[RunLimit("lock", f"L{n}", lease=self.permit_lease)] for n in range(count)],
            "semaphore": [[RunLimit("semaphore", "S", random.randint(1, 3))]],
            "read-write": [[RunLimit("read", "RW"), RunLimit("read", "RW"), RunLimit("write", "RW")]],
            "rate": [
                [RunLimit("rate", f"R{n}", random.randint(1, 3), random.choice([2, 5, 20]))] for n in range(count)
            ],
        }
        return [forms for feature, each in choices.items() if feature in self.features for forms in each]

    def _kind(self):
        """What the calls of one task have in common."""
        random = self._random
        kind = {
            "queue": "serial" if self._sometimes("serial queue", 0.4) else random.choice(self.queues),
            "limits": in_order(random.choice(forms) for forms in self.limits if random.random() < 0.6),
            "acks_late": random.random() < 0.5,
        }
        kind["is_route_certain"] = kind["queue"] == "serial" or not self._sometimes("uncertain route")
        if kind["queue"] != "serial" and self._sometimes("newest wins"):
            kind["replaces"] = random.choice(["waiting", "running"])
        elif kind["queue"] != "serial" and self._sometimes("bursts"):
            kind |= {"burst": random.choice(list(self.lanes)), "shares_id": random.random() < 0.5}
        kind["has_lane"] = "replaces" in kind or not kind["limits"] or self._sometimes("lanes", 0.8)
        return kind

    def _call(self, name, kind):
        random, kind = self._random, dict(kind)
        if kind.pop("has_lane"):
            kind["lane"], kind["lane_limit"] = random.choice(list(self.lanes.items()))
        call = Call(name, round(random.uniform(0, self.seconds), 3), **kind)
        call.seconds = LEASE + 0.5 if random.random() < 0.01 else random.choice([0, 0.01, 0.1, 0.1, 0.3, 0.7])
        call.priority = random.choice([3, 9]) if self._sometimes("priorities") else 0
        call.is_added_by_a_worker = not call.burst and call.queue != "serial" and self._sometimes("send_task", 0.4)
        if self._sometimes("expiry", 0.4) and not call.shares_id:
            call.expires_in = random.choice([0.01, 0.2, 1])
        while self._sometimes("retries", 0.3):
            call.mishaps.append(random.choice(["retry", "retry", "back off", "again", "die"]))
        while self._sometimes("give-backs", 0.3):
            call.mishaps.insert(random.randint(0, len(call.mishaps)), random.choice(["busy", "await"]))
        return call
