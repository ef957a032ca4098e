"""A call's run limits, as its header carries them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from celery_lockable import values
from celery_lockable.errors import ConfigurationError

MAX_RUN_LIMITS = 16
RATE = "rate"
#: Each kind, with what people call it.
KINDS = {"lock": "lock", "semaphore": "semaphore", "read": "read lock", "write": "write lock", RATE: "rate limit"}


@dataclass(frozen=True)
class RunLimit:
    """One lock, semaphore, side of a read-write lock, or rate that a call needs before it starts."""

    kind: str  # one of KINDS
    name: str
    limit: int = 1  # a semaphore's permits, or a rate's burst
    rate: float = 0  # starts a second
    lease: float | None = None
    reentrant: bool = False
    #: A rate's units for each start, or None if it gives none. A format string is text until it is filled in.
    #: Calls that differ only in this wait together, so it is not compared.
    cost: float | str | None = field(default=None, compare=False)

    @property
    def units(self) -> float:
        return 1 if self.cost is None else float(self.cost)

    @property
    def namespace(self) -> str:
        """The kind, with both sides of a read-write lock as one. Limits with one namespace and name are the same."""
        return "read-write" if self.is_side else self.kind

    @property
    def is_side(self) -> bool:
        """Whether this is the read side or the write side of a read-write lock."""
        return self.kind in ("read", "write")

    @property
    def id(self) -> str:
        return f"{self.namespace}:{self.name}"

    def __str__(self) -> str:
        return f"{KINDS[self.kind]} {self.name!r}"

    def encode(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if value or (name, value) == ("cost", 0)}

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
            values.cost(fields["cost"], "a limit's cost") if "cost" in fields else None,
        )


def in_order(limits: Iterable[RunLimit]) -> tuple[RunLimit, ...]:
    """Each limit once, in an order that does not depend on how they were listed."""
    by_id: dict[str, RunLimit] = {}
    for limit in limits:
        if (first := by_id.setdefault(limit.id, limit)) != limit or first.cost != limit.cost:
            raise ConfigurationError(f"run_limits has the {limit} twice, in different forms; give each its own name")
        if len(by_id) > MAX_RUN_LIMITS:
            raise ConfigurationError(f"run_limits has more than {MAX_RUN_LIMITS} limits, the most that a call can have")
    return tuple(sorted(by_id.values(), key=lambda limit: (limit.rate, limit.id)))
