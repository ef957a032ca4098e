"""Who owns each serial queue. One lease for each worker covers all the queues that it owns."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from time import monotonic

from celery_lockable.store import Store
from celery_lockable.store.commands import Reply
from celery_lockable.store.lease import Lease, millis, new_token

#: How stale the running task that operators see may be.
_RUNNING_SECONDS = 0.5


@dataclass(frozen=True)
class Member:
    """One worker, as the others see it."""

    host: str
    wants: tuple[str, ...] = ()
    owns: tuple[str, ...] = ()
    full: bool = False  # its pool has no room
    running: dict[str, str] = field(default_factory=dict, compare=False)  # queue -> task; for operators
    faults: dict[str, str] = field(default_factory=dict)  # queue -> why it cannot be read; older workers omit it

    @classmethod
    def from_record(cls, record: Reply) -> Member:
        wants, owns = tuple(record["wants"]), tuple(record["owns"])  # Lua writes an empty list as an empty object
        return cls(record["host"], wants, owns, record["full"], record["running"], record.get("faults", {}))


@dataclass(frozen=True)
class Roster:
    """One reading of every worker that serves serial queues, and of which queues are paused."""

    members: dict[str, Member]  # by token
    deadlines: dict[str, float]  # by token, on the monotonic clock
    paused: frozenset[str]
    redis_micros: int
    read_at: float

    @classmethod
    def decode(cls, reply: Reply) -> Roster:
        (micros, paused, listed), now = reply, monotonic()
        return cls(
            members={token.decode(): Member.from_record(json.loads(record)) for token, _, record in listed},
            deadlines={token.decode(): now + left / 1000 for token, left, _ in listed},
            paused=frozenset(queue.decode() for queue in paused),
            redis_micros=int(micros),
            read_at=now,
        )


class Membership:
    """One worker's entry in the roster, and the lease that keeps it there. Only one thread may use it."""

    def __init__(self, store: Store, host: str) -> None:
        self._store, self._host = store, host
        self._written = self._asked = Member(host)
        self._due = self._synced = 0.0
        self._cooling_off: dict[str, float] = {}
        self._replacing = ""
        self.lease = self._new_lease()
        #: Whether Redis is known to have this lease.
        self.listed = False
        self.roster: Roster | None = None

    @property
    def token(self) -> str:
        return self.lease.token

    @property
    def owns(self) -> tuple[str, ...]:
        return self._written.owns

    def clock(self) -> int:
        """Estimate Redis's clock in microseconds. It errs low for drift, to stay below any later owner's fences."""
        roster = self.roster
        assert roster is not None
        return roster.redis_micros + int((monotonic() - roster.read_at) * 990_000)

    def free(self, queues: Iterable[str]) -> set[str]:
        """Return the queues that nobody owns, and whose last owner cannot still be at work."""
        assert self.roster is not None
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
        self.listed, self._written = False, Member(self._host)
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
        outdated = running != self._asked.running and now > self._synced + _RUNNING_SECONDS
        if not (changed or outdated or news or now >= self._due):
            return True
        self._due = now  # until it succeeds
        channel = self._store.keys.serial_channel if changed else ""
        arguments = (int(not self.listed), self._replacing, millis(self.lease.seconds), json.dumps(asdict(member)))
        reply = self._store.server.run("serial/sync", self._store.keys.serial, self.token, *arguments, channel)
        if not reply:
            self.lease.renewed = float("-inf")
            return False
        self._adopt(Roster.decode(reply), member, now)
        return True

    def _adopt(self, roster: Roster, asked: Member, now: float) -> None:
        if self._replacing and self.roster:
            # Redis may have forgotten the other workers too, and their tasks may still be running.
            others = (member for token, member in self.roster.members.items() if token != self._replacing)
            self._cooling_off |= {
                queue: roster.read_at + self.lease.seconds for other in others for queue in other.owns
            }
        self.roster, self._asked, self._synced, self._replacing = roster, asked, now, ""
        self.listed = self.token in roster.members
        self._written = roster.members.get(self.token, Member(self._host))
        self._due = min([now + self.lease.seconds / 4, *roster.deadlines.values()])
        self.lease.renewed = now
        if self.owns:
            self.lease.key = ", ".join(self.owns)
            self._store.renewer.keep(self.lease)
        else:
            self._store.renewer.drop(self.lease)

    def _new_lease(self) -> Lease:
        return Lease("serial queue", "", self._store.keys.serial[:2], new_token(), self._store.settings.lease)
