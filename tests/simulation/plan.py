"""What a seed asks for. Worlds are small, and each has only a few of the features, so that those few collide."""

from dataclasses import dataclass, field, replace
from itertools import product

from celery_lockable.model.run_limits import RunLimit, in_order
from celery_lockable.scheduler.batches import Batch

LEASE, QUEUED_PERIOD = 3.0, 6.0
#: Of a burst, a retry's countdown, or the wait for a task lock.
LONGEST_DELAY = 0.5

FEATURES = [
    *("lanes", "lock", "semaphore", "read-write", "rate", "two queues", "uncertain route", "serial queue"),
    *("priorities", "bursts", "newest wins", "retries", "give-backs", "expiry", "cancel", "pause", "purge"),
    *("threads", "plain tasks", "send_task", "solo pool"),
]
#: Each of these is of use only beside the feature that it names.
ADDITIONS = {
    "set limit": "lanes",
    "costs": "rate",
    "head starts": "lanes",
    "demand": "lanes",
    "keep failed": "lanes",
    "pause on failure": "lanes",
    "lane back-off": "lanes",
    "max waiting": "lanes",
    "batches": "rate",
    "killed operators": "purge",
}
FAULTS = ["network", "wake-ups", "broker", "kill", "freeze", "restart", "reconnect", "dead fleet", "lost writes"]

#: A task for each combination of acks_late, keep_failed, concurrency_on_failure and concurrency_max_waiting.
TASKS = {
    options: "task" + "".join(f".{it}" for it in options)
    for options in product((False, True), (None, 3600), (None, "pause"), (None, 0, 2))
}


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
    head_start: float = 0
    is_kept: bool = False
    pauses: bool = False  #: its lane, if it fails
    most_waiting: int | None = None
    batch: Batch | None = None
    #: What each body reports as its cost, as a multiple of the estimate.
    reports: float | None = None
    #: What its starts do in turn, before one succeeds: "retry", "back off", "again", "die", "fail", "busy" or "await".
    mishaps: list[str] = field(default_factory=list)

    @property
    def task(self):
        return TASKS[
            self.acks_late, 3600 if self.is_kept else None, "pause" if self.pauses else None, self.most_waiting
        ]

    @property
    def items(self):
        return [f"{self.id}/{n}" for n in range(self.batch.items if self.batch else 0)]

    def __str__(self):
        fields = vars(self) | {"limits": [f"{it.kind}:{it.name}*{it.units}" for it in self.limits]}
        return " ".join(f"{name}={value}" for name, value in fields.items() if value != getattr(Call, name, []))


class Plan:
    def __init__(self, random):
        self._random = random
        self.features = set(random.sample(FEATURES, random.randint(2, 8)))
        self.features |= set(random.sample(FEATURES[:5], random.randint(1, 3)))
        for feature in random.sample(list(ADDITIONS), random.choice([0, 1, 2, 2, 3, 4])):
            self.features |= {feature, ADDITIONS[feature]}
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
        #: When each thread comes, the limits that it takes, and for how long it holds them.
        self.threads = [self._thread() for _ in range(random.randint(1, 4) if "threads" in self.features else 0)]
        if random.random() < 0.06:
            random.choice([self._make_a_crowd, self._make_a_crowd_at_a_rate])()
        elif random.random() < 0.15:  # many groups, which stand in each other's way
            self.features |= {"lock", "semaphore", "rate"}
            self.limits = self._limits()
            self.threads = [self._thread() for _ in self.threads]
            self.calls = [self._call(f"c{n}", self._kind()) for n in range(random.randint(6, 10))]
        elif random.random() < 0.2:
            self._make_a_long_lane()
        if self.faults and random.random() < 0.2:  # the faults must leave nothing behind that slows these down
            for call in self.calls[-3:]:
                call.at += 2.5 * LEASE

    def _make_a_long_lane(self):
        """The lane has more slots than its worker has, so calls that have a slot wait there while others come."""
        random = self._random
        self.features |= {
            "long lane",
            "lanes",
            *random.sample(["head starts", "set limit", "keep failed", "lane back-off"], 2),
        }
        self.seconds, self.lanes = 0.5, {"lane0": random.randint(1, 3)}
        self.workers = [(queues, 1) for queues, _ in self.workers]
        kind = self._kind()
        self.calls = [self._call(f"c{n}", kind) for n in range(12)]

    def _make_a_crowd(self):
        """Two locks are never free together by chance, and one call needs both. Its fleet may be about to die."""
        random, locks = self._random, (RunLimit("lock", "L0"), RunLimit("lock", "L1"))
        self.features = self.features & {"threads", "cancel", "two queues"} | {"crowd"}
        self.seconds, self.limits = 1, [[lock] for lock in locks]
        self.workers = [([queue], 3) for queue in self.queues]
        self.threads = [self._thread() for _ in self.threads]
        self.calls = [Call("both", 0.25, self.queues[-1], limits=locks, seconds=0.1)]
        for n in range(24):
            at = 0.1 if n < 2 else 0.36
            self.calls.append(Call(f"c{n}", at, "a", limits=(locks[n % 2],), seconds=random.uniform(0.2, 0.3)))

    def _make_a_crowd_at_a_rate(self):
        """Small starts never leave the whole burst free, and a large one needs it. Either may be calls or threads."""
        random, rate = self._random, RunLimit("rate", "R0", 3, 20)
        self.features = self.features & {"two queues", "demand"} | {"crowd at a rate", "threads"}
        self.seconds, self.limits, self.calls, self.threads = 1, [[rate]], [], []
        self.workers = [([queue], 3) for queue in self.queues]
        small_is_thread, large_is_thread = random.choice([(False, False), (False, True), (True, False), (True, True)])
        starts = [(small_is_thread, 0.1 if n < 5 else 0.26, "a", rate) for n in range(24)]
        starts.append((large_is_thread, 0.15, self.queues[-1], replace(rate, cost=random.choice([3, 5]))))
        for n, (is_thread, at, queue, limit) in enumerate(starts):
            if is_thread:
                self.threads.append((at, [limit], 0))
            else:
                self.calls.append(Call(f"c{n}", at, queue, limits=(limit,)))

    def _thread(self):
        random = self._random
        limits = self._with_costs(random.choice(forms) for forms in self.limits if random.random() < 0.6)
        return random.uniform(0, self.seconds + 0.5), limits, random.choice([0, 0.1, 0.5])

    def _with_costs(self, limits):
        """The largest cost is above any burst."""
        costs = [0, 0.5, 1, 2, 4] if "costs" in self.features else [None]
        return tuple(replace(it, cost=self._random.choice(costs)) if it.rate else it for it in limits)

    def any_lane(self):
        return self._random.choice([call.lane for call in self.calls if call.lane] or list(self.lanes))

    def new_values(self):
        """Return a limit, the values that an operator gives it in turn with their seconds, and any burst."""
        random = self._random
        names = [it.id for call in self.calls for it in call.limits if it.kind in ("rate", "semaphore")]
        name = random.choice(names if names and random.random() < 0.6 else [f"lane:{self.any_lane()}"])
        values, bursts = ([0, 3, 10, 40], [None, None, 1, 4]) if name.startswith("rate") else ([0, 0, 1, 2, 4], [None])
        steps = [(random.choice(values), random.choice([0.05, 0.5, 1.5])) for _ in range(random.randint(1, 2))]
        return name, steps, random.choice(bursts)

    def reported_cost(self):
        return self._random.choice([0, 0.25, 2]) if self._sometimes("costs") else None

    def _sometimes(self, feature, chance=0.5):
        return feature in self.features and self._random.random() < chance

    def _limits(self):
        """Each entry has the forms in which a call can ask for one limit."""
        random, count = self._random, self._random.randint(1, 2)
        rates = [5, 20] if "costs" in self.features else [2, 5, 20]
        choices = {
            "lock": [[RunLimit("lock", f"L{n}", lease=self.permit_lease)] for n in range(count)],
            "semaphore": [[RunLimit("semaphore", "S", random.randint(1, 3))]],
            "read-write": [[RunLimit("read", "RW"), RunLimit("read", "RW"), RunLimit("write", "RW")]],
            "rate": [[RunLimit("rate", f"R{n}", random.randint(1, 3), random.choice(rates))] for n in range(count)],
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
        elif self._sometimes("batches", 0.8):
            kind["batch"] = Batch(f"batch{random.getrandbits(20)}", 0, random.choice([2, 4, 8]), 0.2)
        kind["has_lane"] = "replaces" in kind or not kind["limits"] or self._sometimes("lanes", 0.8)
        is_scheduled = kind["has_lane"] or kind["queue"] != "serial"
        kind["is_kept"] = is_scheduled and self._sometimes("keep failed", 0.8)
        kind["pauses"] = kind["has_lane"] and self._sometimes("pause on failure", 0.8)
        if kind["has_lane"] and "replaces" not in kind and self._sometimes("max waiting", 0.8):
            kind["most_waiting"] = random.choice([0, 2])
        return kind

    def _call(self, name, kind):
        random, kind = self._random, dict(kind)
        if kind.pop("has_lane"):
            kind["lane"], kind["lane_limit"] = random.choice(list(self.lanes.items()))
        call = Call(name, round(random.uniform(0, self.seconds), 3), **kind)
        call.seconds = LEASE + 0.5 if random.random() < 0.01 else random.choice([0, 0.01, 0.1, 0.1, 0.3, 0.7])
        call.limits, call.reports = self._with_costs(call.limits), self.reported_cost()
        call.head_start = random.choice([-0.3, 0.1, 0.3, 60]) if self._sometimes("head starts") else 0
        if call.batch:  # the lane is among the arguments that a batch's calls have in common
            call.batch = replace(call.batch, key=f"{call.batch.key}{call.lane}", items=random.choice([1, 1, 1, 2, 3]))
        else:
            call.priority = random.choice([3, 9]) if self._sometimes("priorities") else 0
            is_alone = not call.burst and call.queue != "serial"
            call.is_added_by_a_worker = is_alone and self._sometimes("send_task", 0.4)
        if self._sometimes("expiry", 0.4) and not call.shares_id:
            call.expires_in = random.choice([0.01, 0.2, 1])
        while self._sometimes("retries", 0.3):
            call.mishaps.append(random.choice(["retry", "retry", "back off", "again", "die"]))
        while call.lane and self._sometimes("lane back-off", 0.3):
            call.mishaps.append("back off")
        while (call.is_kept or call.pauses) and random.random() < 0.35:
            call.mishaps.append(random.choice(["fail", "fail", "die"]))
        while self._sometimes("give-backs", 0.3):
            call.mishaps.insert(random.randint(0, len(call.mishaps)), random.choice(["busy", "await"]))
        return call
