"""The calls that a seed stands for, and the times that the whole run is scaled to. All times are in seconds."""

import random
from dataclasses import dataclass, replace

LEASE = 2
PERIOD, LONG_PERIOD = LEASE * 0.75, LEASE * 2.5  # of a period lock
SUCCESS_PERIOD = LEASE * 1.5  # of a "succeeded" lock
QUEUED = 8  # how long a "started" or "finished" lock may wait in the broker
VISIBILITY = 6  # the Redis broker's visibility timeout
LONGEST_BODY = LEASE * 1.25
HANG = LEASE + 5 + 1.75 * LEASE  # a worker's watchdog lets go after a lease and 5 s
LOCK_WAIT = 0.2
POOL_SIZE = 4
PERMITS = 2  # of a semaphore
BURST, COSTLY_BURST = 2, 4  # of a rate, and of one whose starts have costs
BATCH_SIZE, BATCH_WAIT = 5, 2
BACK_OFF = 0.5
MOST_WAITING = 2  # in a bounded lane
EXPIRES = TIME_LIMIT = 0.5
SERIAL_TIMEOUT = "lockable_serial_lock_timeout"
SECOND_FLEET = "second"  # the queue that only the second fleet's worker reads
BACKLOG_FLAG = "backlog"  # producers wait while this file exists
CROWD_FLAG = "crowd"  # the producer that removes this file sends a crowd
#: The holds that the run releases to tell the operator that every call is made, and that the workers have stopped.
CALLS_MADE, WORKERS_STOPPED = "calls made", "workers stopped"


@dataclass(frozen=True)
class Kind:
    share: int  # its weight among the calls
    keys: int
    until: str | None = None  # its task lock's mode
    period: float = QUEUED  # of its task lock
    limit: int | None = None  # how many bodies of one key may run at once
    lane: bool = False  # the scheduler keeps it. With a limit, that is under a concurrency key.
    debounced: bool = False
    batched: bool = False
    replaces: str | None = None
    on_failure: str | None = None  # "keep" the call or "pause" its lane, until the operator acts
    steered: str | None = None  # the kind of its limit that the operator changes. That limit has the key's name.
    task: str | None = None  # if it needs a task with options of its own
    #: Why its message may reach a worker before Redis has seen it: Celery's own "send_task", or the setting "publish".
    unchecked: str | None = None
    may_be_cancelled: bool = False
    may_be_a_step: bool = False  # of a chain or a chord
    is_new: bool = False  # version 0.1 lacks it, or gets it wrong
    #: What is done to some of its calls: "replace", "terminate", "unlock" or "release". Only one set-up has such kinds.
    intervention: str | None = None

    @property
    def gathers(self):
        """Whether its calls wait for later ones, with which they share a task id."""
        return self.debounced or self.batched


KINDS = {
    "plain": Kind(9, 1, may_be_a_step=True),
    "filler": Kind(0, 1),  # a plain task of a standing backlog
    "period": Kind(5, 4, until="period", period=PERIOD),
    "long period": Kind(4, 8, until="period", period=LONG_PERIOD, is_new=True),
    "started": Kind(5, 4, until="started", may_be_cancelled=True),
    "finished": Kind(8, 6, until="finished", limit=1, may_be_cancelled=True),
    "serial": Kind(10, 4, limit=1, may_be_a_step=True),
    "lane": Kind(10, 8, limit=1, lane=True, may_be_cancelled=True, may_be_a_step=True),
    "wide": Kind(4, 2, limit=3, lane=True, may_be_cancelled=True, may_be_a_step=True),
    "coalesced": Kind(5, 3, until="started", limit=1, lane=True, may_be_cancelled=True),
    "lock in task": Kind(4, 2),
    "lock in producer": Kind(5, 2),
    "lock in asyncio": Kind(4, 2, is_new=True),
    "rate": Kind(4, 2, lane=True, may_be_cancelled=True, is_new=True),
    "rate in producer": Kind(1, 2, is_new=True),  # under the rates of the kind above
    "shared": Kind(3, 1, lane=True, is_new=True),  # under a limit that both fleets use
    "shared in lane": Kind(1, 4, limit=1, lane=True, is_new=True),  # the same, and always for the second fleet
    "listed": Kind(3, 1, lane=True, may_be_cancelled=True, is_new=True),
    "stacked": Kind(3, 2, limit=2, lane=True, may_be_cancelled=True, is_new=True),
    "debounce": Kind(3, 2, lane=True, debounced=True, is_new=True),
    "debounce in lane": Kind(3, 2, limit=1, lane=True, debounced=True, is_new=True),
    "newest waiting": Kind(3, 2, limit=1, lane=True, replaces="waiting", is_new=True),
    "newest running": Kind(3, 2, limit=1, lane=True, replaces="running", is_new=True),
    "join": Kind(4, 1, until="finished", limit=1, task="joining", is_new=True),
    "steered lane": Kind(2, 1, limit=3, lane=True, steered="lane", is_new=True),
    "steered permits": Kind(2, 1, lane=True, steered="semaphore", is_new=True),
    "steered rate": Kind(2, 1, lane=True, steered="rate", is_new=True),
    "costly": Kind(2, 1, lane=True, is_new=True),
    "head start": Kind(3, 1, limit=1, lane=True, is_new=True),
    "succeeded": Kind(4, 2, until="succeeded", period=SUCCESS_PERIOD, limit=1, task="succeeding", is_new=True),
    "kept": Kind(2, 1, on_failure="keep", task="keeping", is_new=True),
    "kept in lane": Kind(2, 1, limit=1, lane=True, on_failure="keep", task="keeping", is_new=True),
    "pausing": Kind(2, 1, limit=1, lane=True, on_failure="pause", task="pausing", is_new=True),
    "breaker": Kind(2, 1, limit=2, lane=True, is_new=True),  # it backs off, and has no rate
    "bounded": Kind(2, 1, limit=1, lane=True, task="bounded", is_new=True),  # it refuses calls while some wait
    "expiring": Kind(2, 1, limit=1, lane=True, is_new=True),
    "purged": Kind(2, 1, limit=1, lane=True, is_new=True),  # the operator purges its lane
    "paused lane": Kind(2, 1, limit=1, lane=True, is_new=True),  # the operator pauses its lane
    "paused permits": Kind(1, 1, lane=True, steered="semaphore", is_new=True),
    "batch": Kind(3, 1, lane=True, batched=True, task="batching", is_new=True),
    "batch in lane": Kind(3, 1, limit=1, lane=True, batched=True, task="batching", is_new=True),
    "sent": Kind(1, 1, until="finished", limit=1, task="self_locking", unchecked="send_task", is_new=True),
    "sent to lane": Kind(1, 1, limit=1, lane=True, task="self_laning", unchecked="send_task", is_new=True),
    "published": Kind(1, 1, until="finished", limit=1, unchecked="publish", is_new=True),
    "published to lane": Kind(1, 1, limit=1, lane=True, unchecked="publish", is_new=True),
    "revoked": Kind(1, 1, limit=1, lane=True, is_new=True),  # its caller may call Celery's revoke
    "discarded": Kind(1, 1, limit=1, lane=True, on_failure="keep", task="discarding", is_new=True),
    "bypass": Kind(1, 1, task="bypassing", is_new=True),  # it passes a lock of "long period"
    "priority": Kind(2, 1, limit=1, lane=True, is_new=True),
    "timed": Kind(1, 1, until="finished", limit=1, is_new=True),  # it may outlast a time limit
    "timed in lane": Kind(1, 1, limit=1, lane=True, is_new=True),
    "one delivery": Kind(2, 1, limit=1, lane=True, task="delivered_once", is_new=True),  # max_deliveries=1
    "object in producer": Kind(2, 1, is_new=True),  # it writes its number to a shared object
    "replacing": Kind(5, 2, until="finished", limit=1, intervention="replace"),
    "replacing in lane": Kind(5, 2, limit=1, lane=True, intervention="replace"),
    "terminated": Kind(3, 2, until="finished", limit=1, intervention="terminate"),
    "terminated in lane": Kind(3, 2, limit=1, lane=True, intervention="terminate"),
    "unlocked": Kind(3, 1, until="finished", limit=1, task="unlocking", intervention="unlock"),
    "released": Kind(3, 1, until="finished", intervention="release"),  # its bodies may overlap
}
#: Every pace is reckoned from the kinds that all set-ups have.
_ALL_SHARES = sum(kind.share for kind in KINDS.values() if not kind.intervention)
OBJECTS = ("Counter", "List", "Set", "Hash", "SortedSet", "WorkQueue", "Value")
SERIAL_QUEUES = [f"serial-{number}" for number in range(KINDS["serial"].keys)]
#: The kind and name of each thing that the operator pauses and resumes.
PAUSED = [("lane", "paused lane-0"), ("semaphore", "paused permits-0"), ("queue", SERIAL_QUEUES[-1])]
#: The ways to hold a lock, and how the names of those locks start. Tasks and ordinary code use the same names.
MODES = {"lock": "lock", "rlock": "lock", "semaphore": "permits", "read": "files", "write": "files"}


@dataclass(frozen=True)
class Plan:
    """One call, before it is made."""

    kind: str
    key: str
    late: bool = False  # acks_late
    seconds: float = 0
    ending: str = "return"  # or "raise"; or, once, "retry", "replace" or "back off"; or "fail" until the operator acts
    pause: float = 0  # the countdown of its retry
    countdown: float | None = None
    mode: str = "lock"  # how ordinary code holds the lock named ``key``
    listed: tuple = ()  # the mode and name of each lock in its run_limits
    rate: float | None = None  # of a RateLimit, in its run_limits or in ordinary code
    cost: float | None = None  # at that rate
    actual: float | None = None  # the cost that its body reports
    head_start: float | None = None
    items: int = 1  # that it adds to a batch
    debounce: float | None = None
    max_wait: float | None = None  # of its burst
    expires: float | None = None
    priority: int | None = None
    time_limit: str | None = None  # the option that stops its body: "time_limit", "soft_time_limit" or SERIAL_TIMEOUT
    revoke: bool = False  # as soon as it is accepted
    frees_the_lock: bool = False  # its caller first takes the lock from whichever call has it
    sent_by: str | None = None  # the package's "send_task", or "beat", and otherwise apply_async
    on_locked: str | None = None  # how its caller hears that it is a duplicate: by "raise", or through a "function"
    renew: bool = True  # of a lock in ordinary code
    cancel: bool = False  # as soon as it is accepted
    second_fleet: bool = False
    workflow: str | None = None  # "chain" or "chord", for each of its steps

    @property
    def rate_name(self):
        return "shared-rate" if self.kind.startswith("shared") else self.key

    @property
    def burst(self):
        return BURST if self.cost is None else COSTLY_BURST

    @property
    def units(self):
        return 1 if self.cost is None else self.cost

    @property
    def limit_names(self):
        return frozenset([name for _, name in self.listed] + [self.rate_name] * bool(self.rate))

    @property
    def is_local(self):
        """Its producer runs it as ordinary code, and sends nothing."""
        return self.kind.endswith((" in producer", " in asyncio"))

    @property
    def task(self):
        kind = KINDS[self.kind]
        name = "limited" if self.listed or self.rate else "lockable" if kind.until or kind.lane else "plain"
        return (kind.task or name) + ("_late" if self.late else "")

    @property
    def options(self):
        kind, options = KINDS[self.kind], {"countdown": self.countdown}
        if kind.unchecked == "send_task":  # its task's class has the options
            return options
        if self.kind == "serial":
            options["queue"] = self.key
        if self.second_fleet:
            options["queue"] = SECOND_FLEET
        if self.workflow == "chord":
            options["ignore_result"] = False
        if kind.until:
            options |= {"lock_key": self.key, "lock_until": kind.until, "lock": kind.period}
        if kind.lane and kind.limit:
            options |= {"concurrency_key": self.key, "concurrency_limit": kind.limit}
        if kind.debounced:
            options |= {"debounce_key": self.key, "debounce_period": self.debounce}
        if self.max_wait:
            options["debounce_max_wait"] = self.max_wait
        if self.expires:
            options["expires"] = self.expires
        if self.on_locked == "raise":
            options["on_locked"] = "raise"
        if kind.replaces:
            options["concurrency_replace"] = kind.replaces
        if self.head_start:
            options["head_start"] = self.head_start
        if self.priority is not None:
            options["priority"] = self.priority
        if self.time_limit not in (None, SERIAL_TIMEOUT):
            options[self.time_limit] = TIME_LIMIT
        if self.kind == "bypass":
            options["lock_bypass"] = True
        return options

    def arguments(self, number):
        """Those of its task. A batch's calls must agree in all but their items, so each item carries its plan."""
        if KINDS[self.kind].batched:
            return self.key, [(number, index, vars(self)) for index in range(self.items)]
        return number, vars(self)


def call_in(arguments):
    """Return the number and the plan of a task's call. A batch does what its first call has planned."""
    number, fields = arguments
    if isinstance(fields, list):
        number, _, fields = fields[0]
    return number, Plan(**fields)


FILLER = Plan("filler", "filler-0", seconds=0.25)
_SHARED_PERMITS = (("semaphore", "shared-permits"),)
#: Calls for the second fleet, each in a lane of its own. A second after they are sent, most still wait for a permit.
CROWD = [
    Plan("shared in lane", f"crowd-{number:02}", late=True, seconds=0.15, listed=_SHARED_PERMITS, second_fleet=True)
    for number in range(30)
]


def plans(seed, number, rate, *, only_old=False, only_plain=False, with_interventions=False):
    """The plan of one call, or those of a workflow: a chain's two steps, or a chord's two members and its body."""
    dice = random.Random(f"{seed}:{number}")
    names = ["plain"] if only_plain else [name for name, kind in KINDS.items() if not (only_old and kind.is_new)]
    name = _draw(dice, [name for name in names if with_interventions or not KINDS[name].intervention])
    if with_interventions:
        return [_with_its_intervention(dice, _plan(dice, name, rate, only_old), rate)]
    if only_old or not KINDS[name].may_be_a_step or dice.random() > 0.1:
        return [_plan(dice, name, rate, only_old)]
    workflow, step_kinds = dice.choice(["chain", "chord"]), [name for name in names if KINDS[name].may_be_a_step]
    steps = [name, *(_draw(dice, step_kinds) for _ in range(1 if workflow == "chain" else 2))]
    as_a_step = {"workflow": workflow, "countdown": None, "cancel": False, "sent_by": None}
    return [replace(_plan(dice, each, rate, only_old), **as_a_step) for each in steps]


def _with_its_intervention(dice, plan, rate):
    """A call that is terminated, and one that has the lock as that is freed, must last long enough to be running."""
    if plan.kind == "serial":
        return replace(plan, time_limit=SERIAL_TIMEOUT)
    match KINDS[plan.kind].intervention:
        case "replace" if dice.random() < 0.5:
            return replace(plan, ending="replace", pause=0, sent_by=None)
        case "terminate" if dice.random() < 0.1 / _pace(plan.kind, rate):
            return replace(plan, revoke=True, seconds=LONGEST_BODY, ending="return", countdown=None)
        case "unlock" | "release":
            return replace(plan, frees_the_lock=dice.random() < 0.5, seconds=max(plan.seconds, 0.2))
    return plan


def _draw(dice, names):
    return dice.choices(names, [KINDS[name].share for name in names])[0]


def _pace(name, rate):
    """Calls a second, for each key."""
    return rate * KINDS[name].share / _ALL_SHARES / KINDS[name].keys


#: The kinds whose calls may be refused, expire or be purged, and others whose calls must meet.
_MAY_NOT_RUN = ("bounded", "expiring", "purged")
_MEETING = ("join", "head start", "kept in lane", "batch in lane", "revoked", "priority", *_MAY_NOT_RUN)
_NEVER_DELAYED = ("head start", "priority", "revoked", *_MAY_NOT_RUN)


def _plan(dice, name, rate, only_old):
    """Slow bodies and back-offs come at the same pace at any ``rate``, so that a fault usually meets one."""
    kind, late, number = KINDS[name], dice.random() < 0.5, dice.randrange(KINDS[name].keys)
    if name.startswith("lock"):
        mode = dice.choice(["lock", "semaphore"] if only_old else list(MODES))
        (seconds,) = dice.choices([0.002, LOCK_WAIT / 2], [rate, 15])
        return Plan(name, f"{MODES[mode]}-{number}", late, seconds, mode=mode, renew=only_old or dice.random() > 0.1)
    if name == "rate in producer":
        (ending,) = dice.choices(["return", "back off"], [_pace(name, rate), 0.05])
        return Plan(name, f"rate-{number}", ending=ending, rate=_rate("rate", rate))
    if name == "object in producer":
        return Plan(name, dice.choice(OBJECTS))
    if name == "one delivery":  # its lane is busy for a third of the time, so that a death often meets a body
        return Plan(name, f"{name}-0", True, min(1 / 3 / _pace(name, rate), LEASE / 4))
    if name.startswith("timed") and dice.random() < 0.15 / _pace(name, rate):
        return Plan(name, f"{name}-0", late, LONGEST_BODY, time_limit=dice.choice(["time_limit", "soft_time_limit"]))
    must_meet = kind.replaces or kind.steered or kind.unchecked or name in _MEETING
    slower = 4 if must_meet else 1  # or a second call would seldom meet the first
    (seconds,) = dice.choices([0, 0.005, 0.25, LONGEST_BODY], [rate / 2, rate / 2, 7 * slower, 0.4 * slower])
    ending = _ending(dice, name, rate)
    may_be_delayed = not (kind.gathers or kind.on_failure or kind.unchecked or name in _NEVER_DELAYED)
    is_delayed = may_be_delayed and dice.random() < (0.25 if kind.replaces else 0.03)
    plan = Plan(
        name,
        f"{name}-{number}",
        late,
        seconds,
        ending,
        pause=dice.choice([0, 0.1]) if ending == "retry" else 0,
        countdown=0.3 if is_delayed else None,
        debounce=2 / _pace(name, rate) if kind.debounced else None,  # two tasks use each key
        max_wait=3 / _pace(name, rate) if kind.debounced and number else None,
        expires=EXPIRES if name == "expiring" else None,
        head_start=dice.choice([None, None, 0.5, 60, -60]) if name == "head start" else None,
        items=dice.choice([1, 1, 1, 1, 2, 2, 3, BATCH_SIZE + 1]) if kind.batched else 1,
        cancel=kind.may_be_cancelled and not only_old and dice.random() < 0.06,
        revoke=name == "revoked" and dice.random() < 0.5,
        priority=dice.choice([0, 3, 9]) if name == "priority" else None,
    )
    plan = replace(plan, **_run_limits(dice, name, rate))
    if only_old or kind.unchecked or not plan.task.startswith("lockable"):
        return plan
    (sent_by,) = dice.choices([None, "send_task", "beat"], [85, 10, 5])
    (on_locked,) = dice.choices([None, "raise", "function"], [6, 2, 2]) if kind.until and sent_by != "beat" else [None]
    return replace(plan, sent_by=sent_by, on_locked=on_locked)


def _ending(dice, name, rate):
    pace = _pace(name, rate)
    if KINDS[name].on_failure:
        return dice.choices(["return", "fail"], [100, 35 / pace])[0]
    if name in ("revoked", *_MAY_NOT_RUN) or KINDS[name].unchecked:
        return "return"
    back_offs = 15 / pace if name in ("rate", "stacked", "breaker") else 0
    raises = 92 if name == "succeeded" else 2  # a success shuts out the next calls, so many must fail
    return dice.choices(["return", "raise", "retry", "back off"], [92, raises, 6, back_offs])[0]


def _run_limits(dice, name, rate):
    """Fields of its plan. Calls that the fleets share are short, so that only a fault can keep them waiting."""
    if name.startswith("shared"):
        limit = dice.choice([{"rate": _rate("shared", rate)}, {"listed": _SHARED_PERMITS}])
        return limit | {"second_fleet": name == "shared in lane" or dice.random() < 0.25, "seconds": 0.02}
    if KINDS[name].steered == "semaphore":
        return {"listed": (("semaphore", f"{name}-0"),)}
    if name == "steered rate":
        return {"rate": _steered_rate(rate)}
    if name == "costly":  # a start uses about 2 units
        cost, actual = dice.choice([0.5, 1, 2, 3, COSTLY_BURST + 1]), dice.choice([None, 0.5, 1, 4])
        return {"rate": 2.5 * _rate(name, rate), "cost": cost, "actual": actual}
    modes = ["semaphore"] * (name == "stacked")
    if name == "listed":
        modes = dice.sample([dice.choice(["lock", "rlock"]), "semaphore", dice.choice(["read", "write"])], 2)
    listed = tuple((mode, f"{MODES[mode]}-{dice.randrange(2)}") for mode in modes)
    return {"listed": listed, "rate": _rate(name, rate) if name in ("rate", "stacked") else None}


def _rate(name, rate):
    """It leaves little room beside the back-offs and ordinary code, so calls often wait for it."""
    return 2 * _pace(name, rate)


def _steered_rate(rate):
    """It makes up for the times in which the operator has lowered it."""
    return 3 * _rate("steered rate", rate)


def steered_limits(rate):
    """By its kind and name, the values that the operator may give each limit.

    All are below the code's, so that the checks of the code's value hold throughout. A pause counts as 0.
    """
    values = {"lane": [0, 1, 2], "semaphore": [0, 1], "rate": [0, _steered_rate(rate) / 4]}
    limits = {(kind.steered, f"{name}-0"): values[kind.steered] for name, kind in KINDS.items() if kind.steered}
    return limits | {each: [0] for each in PAUSED}
