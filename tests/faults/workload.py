"""The calls that a seed stands for, and the times that the whole run is scaled to. All times are in seconds."""

import random
from dataclasses import dataclass

LEASE = 2
PERIOD = 1.5  # of a period lock
QUEUED = 8  # how long a "started" or "finished" lock may wait in the broker
VISIBILITY = 6  # the Redis broker's visibility timeout
LONGEST_BODY = LEASE * 1.25
HANG = LEASE + 5 + 1.75 * LEASE  # a worker's watchdog lets go after a lease and 5 s
LOCK_WAIT = 0.2
POOL_SIZE = 4
PERMITS = 2  # of a semaphore
BURST = 2  # of a rate
BACKLOG_FLAG = "backlog"  # producers wait while this file exists


@dataclass(frozen=True)
class Kind:
    share: int  # of every 100 calls
    keys: int
    until: str | None = None  # its task lock's mode
    limit: int | None = None  # how many bodies of one key may run at once
    lane: bool = False  # Redis keeps its message. With a limit, that is under a concurrency key.
    debounced: bool = False
    replaces: str | None = None
    may_be_cancelled: bool = False
    is_new: bool = False  # the first release lacks it


KINDS = {
    "plain": Kind(8, 1),  # what Celery does by itself under the same faults
    "period": Kind(6, 4, until="period"),
    "started": Kind(5, 4, until="started", may_be_cancelled=True),
    "finished": Kind(10, 6, until="finished", limit=1, may_be_cancelled=True),
    "serial": Kind(12, 4, limit=1),
    "lane": Kind(11, 8, limit=1, lane=True, may_be_cancelled=True),
    "wide": Kind(4, 2, limit=3, lane=True, may_be_cancelled=True),
    "coalesced": Kind(5, 3, until="started", limit=1, lane=True, may_be_cancelled=True),
    "lock in task": Kind(4, 2),
    "lock in producer": Kind(5, 2),
    "lock in asyncio": Kind(4, 2, is_new=True),
    "rate": Kind(4, 2, lane=True, may_be_cancelled=True, is_new=True),
    "listed": Kind(3, 1, lane=True, may_be_cancelled=True, is_new=True),
    "stacked": Kind(3, 2, limit=2, lane=True, may_be_cancelled=True, is_new=True),
    "debounce": Kind(3, 2, lane=True, debounced=True, is_new=True),
    "debounce in lane": Kind(3, 2, limit=1, lane=True, debounced=True, is_new=True),
    "newest waiting": Kind(3, 2, limit=1, lane=True, replaces="waiting", is_new=True),
    "newest running": Kind(3, 2, limit=1, lane=True, replaces="running", is_new=True),
    "join": Kind(4, 1, until="finished", limit=1, is_new=True),
}
SERIAL_QUEUES = [f"serial-{number}" for number in range(KINDS["serial"].keys)]
#: The ways to hold a lock, and how the names of those locks start. Tasks and ordinary code use the same names.
MODES = {"lock": "lock", "semaphore": "permits", "read": "files", "write": "files"}


@dataclass(frozen=True)
class Plan:
    """One call, before it is made."""

    kind: str
    key: str
    late: bool = False  # acks_late
    seconds: float = 0
    ending: str = "return"  # or "raise", or "retry" once
    countdown: float | None = None
    mode: str = "lock"  # how ordinary code holds the lock named ``key``
    listed: tuple = ()  # the mode and name of each lock in its run_limits
    rate: float | None = None  # of a RateLimit named ``key`` in its run_limits
    debounce: float | None = None
    cancel: bool = False  # as soon as it is accepted

    @property
    def is_local(self):
        """Its producer runs it as ordinary code, and sends nothing."""
        return self.kind.endswith((" in producer", " in asyncio"))

    @property
    def task(self):
        kind = KINDS[self.kind]
        name = "limited" if self.listed or self.rate else "lockable" if kind.until or kind.lane else "plain"
        return ("joining" if self.kind == "join" else name) + ("_late" if self.late else "")

    @property
    def options(self):
        kind, options = KINDS[self.kind], {"countdown": self.countdown}
        if self.kind == "serial":
            options["queue"] = self.key
        if kind.until:
            period = PERIOD if kind.until == "period" else QUEUED
            options |= {"lock_key": self.key, "lock_until": kind.until, "lock": period}
        if kind.lane and kind.limit:
            options |= {"concurrency_key": self.key, "concurrency_limit": kind.limit}
        if kind.debounced:
            options |= {"debounce_key": self.key, "debounce_period": self.debounce}
        if kind.replaces:
            options["concurrency_replace"] = kind.replaces
        return options


def plan(seed, number, rate, *, only_old=False, only_plain=False):
    """Slow bodies come at the same pace at any ``rate``, so that a fault usually finds one running."""
    dice = random.Random(f"{seed}:{number}")
    names = ["plain"] if only_plain else [name for name, kind in KINDS.items() if not (only_old and kind.is_new)]
    (name,) = dice.choices(names, [KINDS[name].share for name in names])
    kind, late = KINDS[name], dice.random() < 0.5
    if name.startswith("lock"):
        mode = dice.choice(["lock", "semaphore"] if only_old else list(MODES))
        (seconds,) = dice.choices([0.002, LOCK_WAIT / 2], [rate, 15])
        return Plan(name, f"{MODES[mode]}-{dice.randrange(kind.keys)}", late, seconds, mode=mode)
    slower = 4 if kind.replaces or name == "join" else 1  # or a second call would seldom meet the first
    (seconds,) = dice.choices([0, 0.005, 0.25, LONGEST_BODY], [rate / 2, rate / 2, 7 * slower, 0.4 * slower])
    (ending,) = dice.choices(["return", "raise", "retry"], [92, 2, 6])
    countdown = 0.3 if dice.random() < 0.03 and not (kind.debounced or kind.replaces) else None
    modes = dice.sample(["lock", "semaphore", dice.choice(["read", "write"])], 2) if name == "listed" else []
    modes += ["semaphore"] * (name == "stacked")
    pace = rate * kind.share / 100 / kind.keys  # calls a second, for each key
    return Plan(
        name,
        f"{name}-{dice.randrange(kind.keys)}",
        late,
        seconds,
        ending,
        countdown,
        listed=tuple((mode, f"{MODES[mode]}-{dice.randrange(2)}") for mode in modes),
        rate=pace * 1.5 if name in ("rate", "stacked") else None,
        debounce=1 / pace if kind.debounced else None,
        cancel=kind.may_be_cancelled and not only_old and dice.random() < 0.06,
    )
