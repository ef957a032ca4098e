"""The calls that a seed stands for, and the times that the whole run is scaled to. All times are in seconds."""

import random
from dataclasses import dataclass

from tests.support.site import LEASE

PERIOD = 1.5  # of a period lock
QUEUED = 8  # how long a "started" or "finished" lock may wait in the broker
VISIBILITY = 6  # the Redis broker's visibility timeout
LONGEST_BODY = LEASE * 1.25
LOCK_WAIT = 0.2
POOL_SIZE = 4


@dataclass(frozen=True)
class Kind:
    share: int
    keys: int
    until: str | None = None  # its task lock's mode
    limit: int | None = None  # how many bodies of one key may run at once
    lane: bool = False


KINDS = {
    "plain": Kind(10, 1),  # what Celery does by itself under the same faults
    "period": Kind(10, 4, until="period"),
    "started": Kind(8, 4, until="started"),
    "finished": Kind(16, 6, until="finished", limit=1),
    "serial": Kind(16, 4, limit=1),
    "lane": Kind(16, 12, limit=1, lane=True),
    "wide": Kind(6, 2, limit=3, lane=True),
    "coalesced": Kind(8, 3, until="started", limit=1, lane=True),
    "lock in task": Kind(4, 2),
    "lock in producer": Kind(6, 2),
}
SERIAL_QUEUES = [f"serial-{number}" for number in range(KINDS["serial"].keys)]


@dataclass(frozen=True)
class Plan:
    """One call, before it is made."""

    kind: str
    key: str
    late: bool = False  # acks_late
    seconds: float = 0
    ending: str = "return"  # or "raise", or "retry" once
    countdown: float | None = None

    @property
    def task(self):
        kind = KINDS[self.kind]
        return ("lockable" if kind.until or kind.lane else "plain") + ("_late" if self.late else "")

    @property
    def options(self):
        kind, options = KINDS[self.kind], {"countdown": self.countdown}
        if self.kind == "serial":
            options["queue"] = self.key
        if kind.until:
            period = PERIOD if kind.until == "period" else QUEUED
            options |= {"lock_key": self.key, "lock_until": kind.until, "lock": period}
        if kind.lane:
            options |= {"concurrency_key": self.key, "concurrency_limit": kind.limit}
        return options


def plan(seed, number, rate):
    """Slow bodies come at the same pace at any ``rate``, so that a fault usually finds one running."""
    dice = random.Random(f"{seed}:{number}")
    (name,) = dice.choices(list(KINDS), [kind.share for kind in KINDS.values()])
    key = f"{name.split()[0]}-{dice.randrange(KINDS[name].keys)}"
    if name.startswith("lock"):
        (seconds,) = dice.choices([0.002, LOCK_WAIT / 2], [rate, 15])
        return Plan(name, key, dice.random() < 0.5, seconds)
    (seconds,) = dice.choices([0, 0.005, 0.25, LONGEST_BODY], [rate / 2, rate / 2, 7, 0.4])
    (ending,) = dice.choices(["return", "raise", "retry"], [92, 2, 6])
    return Plan(name, key, dice.random() < 0.5, seconds, ending, 0.3 if dice.random() < 0.03 else None)
