"""A call's run limits, as its header carries them, and the lane in which it waits if it has none of its own."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from celery_lockable import values
from celery_lockable.errors import ConfigurationError
from celery_lockable.model.second_calls import own_lane

MAX_RUN_LIMITS = 16
RATE = "rate"
#: Each kind, with what people call it.
KINDS = {"lock": "lock", "semaphore": "semaphore", "read": "read lock", "write": "write lock", RATE: "rate limit"}

#: The name of a limits lane starts with this. All calls for one queue that have the same run limits share one.
LIMITS_LANE = "(limits) "
#: A limits lane lets through the calls that a rate can start in this many seconds, up to so many.
_SECONDS_AHEAD, _MOST_AHEAD = 0.25, 256


@dataclass(frozen=True)
class RunLimit:
    kind: str  # one of KINDS
    name: str
    limit: int = 1  # a semaphore's permits, or a rate's burst
    rate: float = 0  # starts a second
    lease: float | None = None
    reentrant: bool = False

    @property
    def namespace(self) -> str:
        """Limits with one namespace and one name are the same limit."""
        return "read-write" if self.kind in ("read", "write") else self.kind

    @property
    def id(self) -> str:
        return f"{self.namespace}:{self.name}"

    def __str__(self) -> str:
        return f"{KINDS[self.kind]} {self.name!r}"

    def encode(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if value}

    @classmethod
    def decode(cls, fields: Mapping[str, object]) -> RunLimit:
        kind, lease = str(fields["kind"]), fields.get("lease")
        limit = values.count(fields.get("limit"), "a limit's limit")
        return cls(
            kind,
            values.key(fields.get("name"), "a limit's name"),
            limit,
            values.rate(fields.get("rate"), "a limit's rate", burst=limit) if kind == RATE else 0,
            None if lease is None else values.seconds(lease, "a limit's lease", least=values.MIN_LEASE),
            fields.get("reentrant") is True,
        )


@dataclass
class Turn:
    """What a call remembers from one try to start to the next."""

    since: int = 0  # its arrival, in microseconds on Redis's clock
    waits_for: str = ""  # the id of the limit that refused it last
    refusals: int = 0  # how often it has been sent from one limit's line to another's


def in_order(limits: Iterable[RunLimit]) -> tuple[RunLimit, ...]:
    """Every call takes its limits in this one order, so two calls never each hold what the other waits for.

    Rates come last, as close to the start as they can be. The slowest is first, so its turn is not lost for long.
    """
    by_id: dict[str, RunLimit] = {}
    for limit in limits:
        if by_id.setdefault(limit.id, limit) != limit:
            raise ConfigurationError(f"run_limits has the {limit} twice, in different forms; give each its own name")
        if len(by_id) > MAX_RUN_LIMITS:
            raise ConfigurationError(f"run_limits has more than {MAX_RUN_LIMITS} limits, the most that a call can have")
    return tuple(sorted(by_id.values(), key=lambda limit: (limit.rate, limit.id)))


def lane_name(limits: Sequence[RunLimit], app_name: str, queue: str) -> str:
    """Each queue has its own lane, so a queue that nobody consumes cannot hold up the others."""
    return own_lane(f"{LIMITS_LANE}{', '.join(map(str, limits))} for {app_name}/{queue}")


def lane_limit(limits: Sequence[RunLimit]) -> int:
    """How many calls could start soon."""
    if counts := [limit.limit for limit in limits if _counts_runs(limit)]:
        return min(*counts, values.MAX_COUNT)
    rate = min((limit.rate for limit in limits if limit.rate), default=math.inf)
    return int(min(rate * _SECONDS_AHEAD + 1, _MOST_AHEAD))


def limit_runs(limits: Sequence[RunLimit]) -> bool:
    """Whether any of them limits the bodies that run at once. Rates and read locks do not."""
    return any(map(_counts_runs, limits))


def _counts_runs(limit: RunLimit) -> bool:
    return limit.kind not in (RATE, "read")
