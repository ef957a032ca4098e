"""Who owns each serial queue. One lease for each worker covers all the queues that it owns."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from time import monotonic
from typing import NamedTuple

from celery_lockable.store import Store
from celery_lockable.store.commands import Reply
from celery_lockable.store.lease import Lease, millis, new_token

#: How stale the running task that operators see may be.
_RUNNING_SECONDS = 0.5


@dataclass(frozen=True)
class Member:
    """One worker, as the others see it. A change is announced to them only if it makes two of these unequal."""

    host: str
    wants: tuple[str, ...] = ()
    owns: tuple[str, ...] = ()
    full: bool = field(default=False, compare=False)  # its pool has no room
    running: dict[str, str] = field(default_factory=dict, compare=False)  # queue -> task; for operators
    faults: dict[str, str] = field(default_factory=dict)  # queue -> why it cannot be read

    @classmethod
    def from_record(cls, record: Reply) -> Member:
        wants, owns = tuple(record["wants"]), tuple(record["owns"])  # Lua writes an empty list as an empty object
        return cls(record["host"], wants, owns, record["full"], record["running"], record.get("faults", {}))


class Roster(NamedTuple):
    """One reading of every worker that serves serial queues, and of which queues are paused."""

    members: dict[str, Member]  # by token
    paused: frozenset[str]


class Membership:
    """One worker's entry in the roster, and the lease that keeps it there. Only one thread may use it."""

    def __init__(self, store: Store, host: str) -> None:
        self._store, self._host = store, host
        self._asked, self._due = Member(host), 0.0
        #: Redis's clock in microseconds, and our own as that reading arrived. One value, as other threads read it.
        self._clocks = (0, 0.0)
        self._cooling_off: dict[str, float] = {}
        self._replacing, self._syncs = "", 0
        self.lease = self._new_lease()
        #: Whether Redis is known to have this lease.
        self.listed = False
        self.owns: tuple[str, ...] = ()
        self.roster = Roster({}, frozenset())

    @property
    def token(self) -> str:
        return self.lease.token

    @property
    def read_at(self) -> float:
        return self._clocks[1]

    def clock(self) -> int:
        """Estimate Redis's clock in microseconds. It errs low for drift, to stay below any later owner's fences."""
        redis_micros, read_at = self._clocks
        return redis_micros + int((monotonic() - read_at) * 990_000)

    def free(self, queues: Iterable[str]) -> set[str]:
        """Return the queues that nobody owns, and whose last owner cannot still be at work."""
        owned = {queue for member in self.roster.members.values() for queue in member.owns}
        self._cooling_off = {
            queue: end for queue, end in self._cooling_off.items() if queue not in owned and monotonic() < end
        }
        return set(queues) - owned - self._cooling_off.keys()

    def replace_lease_if_lost(self) -> bool:
        """Return whether the lease was lost. The next sync then joins with a new one."""
        if not self.listed or self.lease.valid:
            return False
        self._store.renewer.drop(self.lease)
        if self.owns:
            self._store.renewer.report_lost(self.lease)
        self._replacing, self.lease = self.token, self._new_lease()
        self.listed, self.owns = False, ()
        return True

    def sync(
        self,
        wants: Iterable[str],
        owns: Iterable[str],
        full: bool,
        running: dict[str, str],
        news: bool,
        faults: Mapping[str, str] | None = None,
    ) -> bool:
        """Write this entry and read the roster, if either may have changed. Return False if the lease is gone.

        The worker gets each queue in ``owns`` that nobody else has. ``news`` says that the roster may have changed.
        """
        member = Member(self._host, tuple(sorted(wants)), tuple(sorted(owns)), full, running, dict(faults or {}))
        now = monotonic()
        if not (self.listed or member.wants or member.owns):
            return True
        changed = member != self._asked or not self.listed
        outdated = running != self._asked.running and now > self.read_at + _RUNNING_SECONDS
        if not (changed or outdated or news or full != self._asked.full or now >= self._due):
            return True
        self._due = now  # until it succeeds
        channel = self._store.keys.serial_channel if changed else ""
        self._syncs += 1
        record = json.dumps(asdict(member) | {"number": self._syncs})
        arguments = (int(not self.listed), self._replacing, millis(self.lease.seconds), record)
        reply = self._store.server.run("serial/sync", self._store.keys.serial, self.token, *arguments, channel)
        if not reply:
            self.lease.renewed = float("-inf")
            return False
        self._asked, self.lease.renewed = member, now
        self._adopt(reply)
        return True

    def _adopt(self, reply: Reply) -> None:
        """Take in the roster that a sync has read, and renew the lease for as long as this worker owns a queue."""
        (micros, paused, listed), now = reply, monotonic()
        if self._replacing:
            # Redis may have forgotten the other workers too, and their tasks may still be running.
            others = (member for token, member in self.roster.members.items() if token != self._replacing)
            self._cooling_off |= {queue: now + self.lease.seconds for other in others for queue in other.owns}
        members = {token.decode(): Member.from_record(json.loads(record)) for token, _, record in listed}
        self.roster = Roster(members, frozenset(queue.decode() for queue in paused))
        self._clocks, self._replacing = (int(micros), now), ""
        self.listed = self.token in members
        self.owns = members[self.token].owns if self.listed else ()
        # A death is not announced, so read again when the first lease could have run out.
        self._due = min([self.lease.renewed + self.lease.seconds / 4, *(now + ms / 1000 for _, ms, _ in listed)])
        if self.owns:
            self.lease.key = ", ".join(self.owns)
            self._store.renewer.keep(self.lease)
        else:
            self._store.renewer.drop(self.lease)

    def _new_lease(self) -> Lease:
        return Lease("serial queue", "", self._store.keys.serial[:2], new_token(), self._store.settings.lease)
