"""The commands of a task lock. ``claims.lua`` describes its claims and their states."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from json.encoder import encode_basestring as _quote
from typing import Any, NamedTuple

from celery_lockable.limits.call_notes import CANCELLED_SECONDS
from celery_lockable.model.header import Header, LockPart
from celery_lockable.scheduler import Scheduler
from celery_lockable.store import Store
from celery_lockable.store.commands import Argument, Command, Reply, T, ignore, optional_text
from celery_lockable.store.keys import LeaseSet
from celery_lockable.store.lease import DEDUP_SECONDS, Lease, millis, new_token, process_name
from celery_lockable.store.lease_sets import read_lease_sets
from celery_lockable.values import MAX_SECONDS

#: How long a lock lasts while the scheduler has its call. Whatever ends the call frees it. No period and
#: countdown come near this, so the time that is left tells such a lock from others.
WHILE_STORED = 4 * MAX_SECONDS

#: Pass this as ``shares_with`` so that no holder keeps the call out.
ANY_HOLDER = "*"


class Followed(Enum):
    """What :meth:`TaskLock.follow` found of the call that it asked about."""

    GONE = 0
    UNDER_WAY = 1
    IN_PERIOD = 2  # it holds the lock for a period, so it may have ended


class Holder(NamedTuple):
    """The call that holds a task lock, and the seconds that its hold has left."""

    task_id: str
    ttl: float
    task_name: str
    ticket: str
    mode: str
    state: str
    since: float  # when it was accepted, in seconds on Redis's clock
    digest: str  # of its arguments, under ``lock_until="succeeded"``
    value: str  # its result, if it has succeeded and that is small: see ``outcome.pack_result``
    result_ttl: float | None = None  # seconds until its result expires, if a worker has noted that
    stored_for: float = 0  # the seconds for which it has waited in the scheduler


class Claim(NamedTuple):
    """One attempt's hold on a lock. Each copy of its message carries the same ticket."""

    ticket: str
    task_id: str
    task_name: str
    mode: str  # "period", "started" or "finished"
    digest: str = ""
    attempt: int = 1


def claim_of(header: Header, part: LockPart) -> Claim:
    return Claim(part.ticket, header.id, header.task, part.mode, part.digest, header.retries + 1)


class Push(NamedTuple):
    """One publish to a broker that is also the lock's Redis: the key of the queue's list, and the entry to add."""

    key: str
    entry: str


class Begun(NamedTuple):
    """The answer to a body that may begin. With a ``success``, the call shares that holder's result instead."""

    fence: int
    success: Holder | None = None


class ClaimState(Enum):
    """The states of a claim that no worker has taken over."""

    SENDING = "sending"
    QUEUED = "queued"
    PERIOD = "period"


class Earlier(Enum):
    """What became of an earlier delivery of a message."""

    ACCEPTED = b"accepted"
    COMPLETED = b"completed"


class Begin(Enum):
    """Why a body may not begin."""

    LOST = b"lost"  # the lease has lapsed
    COMPLETED = b"completed"  # another delivery of the call has run
    CANCELLED = b"cancelled"
    BUSY = b"busy"  # another call's run must end first
    WAIT = b"wait"  # another delivery or attempt of this call must end first


def _admission(claim: Claim, state: ClaimState, seconds: float, request_id: str, shares_with: str) -> list[Argument]:
    ticket, task_id, task_name, mode, digest, attempt = claim
    start = f'{{"digest":{_quote(digest)},' if digest else "{"
    start += f'"attempt":{attempt},' if attempt > 1 else ""
    record = (
        f'{start}"ticket":{_quote(ticket)},"by":{_quote(request_id)},"id":{_quote(task_id)},"task":{_quote(task_name)},'
        f'"mode":"{mode}","state":"{state.value}","host":{_quote(process_name())},"locks":true}}'
    )
    return [ticket, request_id, shares_with, millis(seconds), record]


def ttl_for_users(store: Store, ttl: float) -> float:
    """Return the ``ttl`` to show. Users may wait that long, so a stored call shows that of a call in the broker."""
    return ttl if ttl < WHILE_STORED - MAX_SECONDS else store.settings.queued_period


def _read_holder(reply: bytes) -> Holder:
    """Decode a script's reply about the holder. It is JSON, which is quicker to read than a Redis list."""
    parts: list[Reply] = [it if isinstance(it, str) else it / 1000 for it in json.loads(reply)]
    return Holder(*parts)


def _read_success(reply: bytes | None) -> Holder | None:
    return holder if reply and (holder := _read_holder(reply)).state == "succeeded" else None


def _read_receipt(reply: Reply) -> Begin | int:
    return reply if isinstance(reply, int) else Begin(reply)


def _read_begin(reply: Reply) -> Begun | Begin:
    if isinstance(reply, list):
        return Begun(int(reply[0]), _read_holder(reply[1]))
    return Begun(int(reply)) if reply.isdigit() else Begin(reply)


class TaskLock:
    """The commands for one task lock, as callers see it."""

    def __init__(self, store: Store, key: str) -> None:
        self._store, self._key, self._keys = store, key, store.keys.task_lock(key)

    def _holder(self, reply: bytes | None) -> Holder | None:
        if not reply:
            return None
        holder = _read_holder(reply)
        ttl = ttl_for_users(self._store, holder.ttl)
        return holder if ttl == holder.ttl else holder._replace(ttl=ttl, stored_for=WHILE_STORED - holder.ttl)

    async def past_lost_holders(self, command: Command[T], period: float) -> T:
        """Send a command that may return the holder. If the scheduler has lost that call, free its lock and try again.

        A failover of one node of a Cluster can lose a call. Its message may still be in the broker, so its lock
        first lasts for the ``period`` that it would have there.
        """
        while isinstance(holder := (answer := await command), Holder) and holder.stored_for > period:
            if await Scheduler(self._store).known_ids([holder.task_id]):
                break
            await self.withdraw(Claim(holder.ticket, holder.task_id, holder.task_name, holder.mode))
        return answer

    def index_of(self, claim: Claim) -> LockIndex:
        return LockIndex(self._store, self._key, claim)

    def _for_caller(
        self, script: str, claim: Claim, arguments: Sequence[Argument], decode: Callable[[Reply], T], push: Push | None
    ) -> Command[T]:
        """Make a command for one of the scripts that admit a call, note that it was sent, or withdraw it."""
        index = self._store.keys.call_lock(claim.task_id)
        keys: Sequence[str] = (*self._keys, index, self._store.keys.task_unconfirmed(self._keys, claim.ticket))
        if push:
            keys, arguments = (*keys, push.key), (*arguments, push.entry)
        return Command(script, keys, arguments, decode, outside_key=index)

    def admit(
        self,
        claim: Claim,
        state: ClaimState,
        seconds: float,
        request_id: str,
        shares_with: str = "",
        *,
        period: float = 0,
        push: Push | None = None,
    ) -> Command[Holder | None]:
        """Take the lock, or return its holder. With ``push``, also publish the call if it is accepted.

        A repeat with the same ``request_id`` is no conflict. Neither is a holder whose task id is ``shares_with``.
        For ``period`` seconds, :meth:`sent` can put the claim back if it has lapsed.
        """
        arguments = _admission(claim, state, seconds, request_id, shares_with)
        arguments += self.index_of(claim).entry, millis(period) if period else 0
        return self._for_caller("task_lock/admit", claim, arguments, self._holder, push)

    def reject(self) -> Command[Holder | None]:
        """Return the holder as :meth:`admit` does, but do not take a lock that is free."""
        return Command("task_lock/reject", self._keys, (), self._holder)

    def admit_message(
        self,
        claim: Claim,
        state: ClaimState,
        seconds: float,
        request_id: str,
        shares_with: str,
        delivery_id: str,
        redelivered: bool,
    ) -> Command[Holder | Earlier | None]:
        """As :meth:`admit`, at a worker. Redis remembers an accepted message until :meth:`settle_message`."""
        keys = (*self._keys, self._store.keys.task_accepted(self._keys, claim.ticket))
        arguments = _admission(claim, state, seconds, request_id, shares_with)
        arguments += delivery_id, int(redelivered), millis(DEDUP_SECONDS)
        return Command(
            "task_lock/admit_message",
            keys,
            arguments,
            lambda reply: Earlier(reply) if reply in (b"accepted", b"completed") else self._holder(reply),
        )

    def settle_message(self, ticket: str, delivery_id: str) -> Command[None]:
        key = self._store.keys.task_accepted(self._keys, ticket)
        return Command("task_lock/settle_message", [key], (delivery_id, millis(self._store.settings.lease)), ignore)

    def lease_while_sending(self, claim: Claim) -> Lease:
        index, seconds = self._store.keys.call_lock(claim.task_id), self._store.settings.lease
        return Lease("task lock", claim.task_id, self._keys, claim.ticket, seconds, index=index, is_sending=True)

    def sent(self, claim: Claim, state: ClaimState, seconds: float, push: Push | None = None) -> Command[None]:
        """Note that the call is in the broker, or ``push`` it there. Its claim lasts ``seconds`` in all."""
        arguments = (claim.ticket, state.value, millis(seconds), millis(self._store.settings.lease))
        return self._for_caller("task_lock/sent", claim, arguments, ignore, push)

    def mark_revoked(self, task_id: str) -> Command[None]:
        return Command("task_lock/mark_revoked", self._keys, (task_id,), ignore)

    def note_result_expiry(self, task_id: str, seconds: float) -> Command[None]:
        return Command("task_lock/result_expiry", self._keys, (task_id, millis(seconds)), ignore)

    async def withdraw(self, claim: Claim) -> bool:
        """Free the lock of a call that will reach no worker. Return whether a duplicate was given its id meanwhile."""
        index = self.index_of(claim)
        was_seen = await self._for_caller("task_lock/withdraw", claim, (claim.ticket, index.entry), bool, None)
        if index.is_apart:
            await index.forget()
        return was_seen

    async def free(self, claim: Claim) -> None:
        """Free the lock of a cancelled call. A worker may still hold the call, but it keeps no other call out."""
        keys = (*self._keys, self._store.keys.task_done(self._keys, claim.ticket))
        await Command("task_lock/cancel", keys, (claim.ticket, claim.task_id, "", 0, 0), ignore)
        await self.withdraw(claim)

    def follow(self, task_id: str, sleeper: str = "") -> Command[Followed]:
        """Ask whether that call is still under way. If so, its end wakes ``sleeper``."""
        keys = (*self._keys, self._store.keys.task_sleepers(self._keys))
        return Command("task_lock/follow", keys, (task_id, sleeper, millis(self._store.settings.lease)), Followed)

    def holder(self) -> Command[Holder | None]:
        return Command("task_lock/holder", self._keys, (), self._holder)

    def success(self) -> Command[Holder | None]:
        """Return the holder whose success keeps the lock, if there is one."""
        return Command("task_lock/holder", self._keys, (), _read_success)

    def unlock(self) -> Command[bool]:
        return Command("task_lock/unlock", self._keys, (), bool)


class TaskLease:
    """One delivery's lease on a claim."""

    def __init__(self, store: Store, key: str, claim: Claim) -> None:
        self._keys = store.keys.task_attempt(claim.ticket) if claim.mode == "period" else store.keys.task_lock(key)
        self._sleepers, self._done_key = store.keys.task_sleepers(self._keys), partial(store.keys.task_done, self._keys)
        self.claim, self.index = claim, LockIndex(store, key, claim)
        self.lease = Lease("task lock", key, self._keys, new_token(), store.settings.lease, index=self.index.key)
        self._tries = 0

    def _with_done_keys(self) -> tuple[str, ...]:
        """Return the lock's keys, and those that mark this attempt and this delivery as ended."""
        return (*self._keys, self._done_key(self.claim.ticket), self._done_key(self.lease.token))

    def receive(self, *, locks: bool, first_delivery: bool, eta: float | None) -> Command[Begin | int]:
        """Take the claim over, and return when the call was accepted, in ms. Or say that it has run or is cancelled."""
        lease, claim, index = self.lease, self.claim, self.index
        arguments: list[Argument] = [claim.ticket, lease.token, claim.task_id, claim.task_name, claim.mode]
        arguments += process_name(), millis(lease.seconds), int(locks), int(first_delivery), index.entry, eta or ""
        arguments += claim.digest, claim.attempt
        keys = (*self._with_done_keys(), index.key)
        return Command("task_lock/receive", keys, arguments, _read_receipt, outside_key=index.key)

    def cancel(self, request_id: str) -> Command[bool]:
        """Keep the call from ever starting, unless it has."""
        ticket, task_id, _, mode, *_ = self.claim
        arguments = (ticket, task_id, request_id, millis(CANCELLED_SECONDS), int(mode != "period"))
        return Command("task_lock/cancel", (*self._keys, self._done_key(ticket)), arguments, bool)

    def begin(self, *, shares_success: bool = False) -> Command[Begun | Begin]:
        """Ask to start the body. Return the run's fence, or why the body may not begin."""
        self._tries += 1
        arguments = (self.lease.token, millis(self.lease.seconds), int(shares_success), self._tries)
        return Command("task_lock/begin", self._keys, arguments, _read_begin)

    def succeed(self, accepted_at: int, seconds: float) -> Command[None]:
        """Keep the lock until ``seconds`` after ``accepted_at``, in ms. The last argument is left for the result."""
        ticket, task_id, task, mode, digest, _ = self.claim
        mark = {"ticket": f"success:{ticket}", "id": task_id, "task": task, "mode": mode, "digest": digest}
        record = mark | {"state": "succeeded", "since": accepted_at, "host": process_name(), "locks": True}
        arguments = (self.lease.token, json.dumps(record), accepted_at + millis(seconds), "")
        return Command("task_lock/succeed", self._keys, arguments, ignore)

    def undo(self, *, lock_again: bool) -> Command[None]:
        return Command("task_lock/undo", self._keys, (self.lease.token, int(lock_again), self._tries), ignore)

    def finish(self) -> Command[None]:
        return Command("task_lock/finish", self._keys, (self.lease.token,), ignore)

    def end(self, ending: str, seconds: float, seconds_if_cancelled: float, sleeper: str) -> Command[str | None]:
        """Let go of the call, and return any sleeper to wake. ``sleeper`` is what it awaits in the scheduler."""
        times = (millis(seconds), millis(seconds_if_cancelled))
        arguments = (self.claim.ticket, self.lease.token, ending, *times, sleeper, millis(self.lease.seconds))
        keys = (*self._with_done_keys(), self._sleepers, self.index.key)
        return Command("task_lock/end", keys, (*arguments, self.index.entry), optional_text, outside_key=self.index.key)

    def next_sleeper(self) -> Command[str | None]:
        return Command("task_lock/next_sleeper", [self._sleepers], (), optional_text)


class LockEntry(NamedTuple):
    """What a :class:`LockIndex` holds: the call's ticket, and its task lock's mode and key."""

    ticket: str
    mode: str
    key: str


class LockIndex:
    """The note that leads from a task id to its task lock. The lock's own scripts keep it, unless it ``is_apart``."""

    def __init__(self, store: Store, key: str, claim: Claim) -> None:
        self._store, self.key = store, store.keys.call_lock(claim.task_id)
        self.entry = f'[{_quote(claim.ticket)},"{claim.mode}",{_quote(key)}]'

    @property
    def is_apart(self) -> bool:
        """Whether the note needs its own commands, as on a Cluster. Known only after a command has been sent."""
        return self._store.server.is_cluster

    def note(self, seconds: float) -> Command[None]:
        return Command("call/note", [self.key], (self.entry, millis(seconds)), ignore)

    def forget(self) -> Command[None]:
        return Command("call/forget", [self.key], (self.entry,), ignore)


def find_lock(store: Store, task_id: str) -> Command[LockEntry | None]:
    key = store.keys.call_lock(task_id)
    return Command("call/read", [key], (), lambda text: LockEntry(*json.loads(text)) if text else None)


def lease_sets_of(store: Store, lock: LockEntry) -> list[LeaseSet]:
    """Return the lease sets with the lock's claims. A period does not follow its call, so a worker's claim is apart."""
    own = [store.keys.task_attempt(lock.ticket)] if lock.mode == "period" else []
    return [*own, store.keys.task_lock(lock.key)]


def claims_of(store: Store, lock: LockEntry, task_id: str) -> list[dict[str, Any]]:
    """Read the claims that this task id has on the lock."""
    lease_sets = read_lease_sets(store, lease_sets_of(store, lock))
    return [claim.record for claims in lease_sets for claim in claims if claim.record["id"] == task_id]


def note_replaced(store: Store, task_id: str) -> Command[None]:
    return Command("call/note", [store.keys.call_replaced(task_id)], (1, millis(store.settings.queued_period)), ignore)


def is_replaced(store: Store, task_id: str) -> Command[bool]:
    return Command("call/read", [store.keys.call_replaced(task_id)], (), bool)
