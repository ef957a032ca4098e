"""A task lock in Redis. ``lua/includes/task_lock.lua`` describes its claims and their states."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from celery_lockable.store import Store
from celery_lockable.store.lease import MARK_SECONDS, Lease, millis, new_token, process_name


class Holder(NamedTuple):
    task_id: str
    ttl: float
    # Only a rejected call is told the rest.
    task_name: str = ""
    ticket: str = ""
    result_ttl: float | None = None  # seconds until its result expires, if a worker has noted that


class Claim(NamedTuple):
    """One attempt's hold on a lock. Each copy of its message carries the same ticket."""

    ticket: str
    task_id: str
    task_name: str
    mode: str  # "period", "started" or "finished"


class Earlier(Enum):
    """What became of an earlier delivery of a message."""

    ACCEPTED = b"accepted"
    COMPLETED = b"completed"


def _holder(reply: Any) -> Holder | None:
    if not reply:
        return None
    parts: list[Any] = [part.decode() if isinstance(part, bytes) else part / 1000 for part in reply]
    return Holder(*parts)


class TaskLock:
    """The lock as callers see it."""

    def __init__(self, store: Store, key: str) -> None:
        self._store, self._server = store, store.server
        self._keys = store.keys.task_lock(key)

    def admit(self, claim: Claim, state: str, seconds: float, *, by: str, heir_of: str = "") -> Holder | None:
        """Take the lock, or return who has it. ``heir_of`` is a holder's id that is no obstacle, or ``"*"``."""
        arguments = (claim.ticket, by, *claim[1:], state, process_name(), millis(seconds), heir_of)
        return _holder(self._server.run("task_lock/admit", self._keys, *arguments))

    def admit_message(
        self, claim: Claim, state: str, seconds: float, *, by: str, heir_of: str, delivery: str, redelivered: bool
    ) -> Holder | Earlier | None:
        """As :meth:`admit`, at a worker. Unless it returns a holder, :meth:`settle_message` must follow."""
        keys = (*self._keys, self._store.keys.task_accepted(self._keys, claim.ticket))
        arguments = (claim.ticket, by, *claim[1:], state, process_name(), millis(seconds), heir_of)
        remember = (delivery, int(redelivered), millis(MARK_SECONDS))
        reply = self._server.run("task_lock/admit_message", keys, *arguments, *remember)
        return Earlier(reply) if isinstance(reply, bytes) else _holder(reply)

    def settle_message(self, ticket: str, delivery: str) -> None:
        key = self._store.keys.task_accepted(self._keys, ticket)
        self._server.run("task_lock/settle_message", [key], delivery, millis(self._store.settings.lease))

    def sent(self, ticket: str, state: str, seconds: float) -> None:
        self._server.run_unawaited("task_lock/sent", self._keys, ticket, state, millis(seconds))

    def note_result_expiry(self, task_id: str, seconds: float) -> None:
        self._server.run_unawaited("task_lock/result_expiry", self._keys, task_id, millis(seconds))

    def withdraw(self, ticket: str) -> bool:
        """Return whether a duplicate was given this call's id while it was being sent."""
        return bool(self._server.run("task_lock/withdraw", self._keys, ticket))

    def holder(self) -> Holder | None:
        return _holder(self._server.run("task_lock/holder", self._keys))

    def unlock(self, *, force: bool = False) -> bool:
        return bool(self._server.run("task_lock/unlock", self._keys, int(force)))


@dataclass
class TaskLease:
    """One delivery's lease on a claim. It pickles without its store, so a pool's child can finish it."""

    claim: Claim
    lease: Lease
    done_key: str

    @classmethod
    def create(cls, store: Store, key: str, claim: Claim) -> TaskLease:
        keys = store.keys.task_attempt(claim.ticket) if claim.mode == "period" else store.keys.task_lock(key)
        lease = Lease("task lock", key, keys, new_token(), store.settings.lease)
        return cls(claim, lease, store.keys.task_done(keys, claim.ticket))

    def receive(self, store: Store, *, locks: bool, fresh: bool) -> bool:
        """Return False if another delivery has completed this attempt."""
        lease, claim = self.lease, self.claim
        arguments = (claim.ticket, lease.token, *claim[1:], process_name(), millis(lease.seconds))
        return bool(
            store.server.run("task_lock/receive", (*lease.keys, self.done_key), *arguments, int(locks), int(fresh))
        )

    def begin(self, store: Store) -> int | str:
        """A fence, or why not: "lost", "completed" or "wait"."""
        reply: bytes = store.server.run(
            "task_lock/begin", self.lease.keys, self.lease.token, millis(self.lease.seconds)
        )
        return int(reply) if reply.isdigit() else reply.decode()

    def finish(self, store: Store) -> None:
        store.server.run("task_lock/finish", self.lease.keys, self.lease.token)

    def end(self, store: Store, ending: str, seconds: float) -> None:
        keys = (*self.lease.keys, self.done_key)
        store.server.run("task_lock/end", keys, self.claim.ticket, self.lease.token, ending, millis(seconds))
