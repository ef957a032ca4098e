"""Who owns each serial queue. One lease for each worker covers all the queues that it owns."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from time import monotonic

from celery_lockable.store import Store
from celery_lockable.store.lease import Lease, millis, new_token


@dataclass(frozen=True)
class Member:
    """One worker, as the others see it."""

    host: str
    wants: tuple[str, ...] = ()
    owns: tuple[str, ...] = ()
    full: bool = False  # its pool has no room
    running: dict[str, str] = field(default_factory=dict, compare=False)  # queue -> task; for operators

    @classmethod
    def decode(cls, text: bytes) -> Member:
        record = json.loads(text)  # Lua writes an empty list as an empty object
        return cls(record["host"], tuple(record["wants"]), tuple(record["owns"]), record["full"], record["running"])


@dataclass(frozen=True)
class Roster:
    members: dict[str, Member]  # by token
    deadlines: dict[str, float]  # by token, on the monotonic clock
    paused: frozenset[str]
    redis_micros: int
    read_at: float

    def fence(self) -> int:
        """Redis's clock, rounded down for drift, so below the first fence of any later owner."""
        return self.redis_micros + int((monotonic() - self.read_at) * 990_000)


def new_lease(store: Store, host: str) -> Lease:
    return Lease("serial worker", host, store.keys.serial[:2], new_token(), store.settings.lease)


def sync(store: Store, lease: Lease, member: Member, *, replacing: str | None, announce: bool) -> Roster | None:
    """Write ``member``, which gets those of its queues that nobody else owns. None means that the lease is gone.

    ``replacing`` is the token of this worker's last lease, or "", until the new lease has been written once.
    """
    asked = monotonic()
    joining = (int(replacing is not None), replacing or "")
    channel = store.keys.serial_channel if announce else ""
    arguments = (lease.token, *joining, millis(lease.seconds), json.dumps(asdict(member)), channel)
    reply = store.server.run("serial_sync", store.keys.serial, *arguments)
    if not reply:
        return None
    lease.renewed, now = asked, monotonic()
    micros, paused, listed = reply
    return Roster(
        members={token.decode(): Member.decode(record) for token, _, record in listed},
        deadlines={token.decode(): now + left / 1000 for token, left, _ in listed},
        paused=frozenset(queue.decode() for queue in paused),
        redis_micros=int(micros),
        read_at=now,
    )
