"""Lanes in Redis. ``lua/includes/lane.lua`` describes their slots."""

from __future__ import annotations

from contextlib import suppress
from enum import Enum
from typing import Any, NamedTuple

from celery_lockable.errors import LockableError
from celery_lockable.store import Store
from celery_lockable.store.keys import LANE_SHARDS
from celery_lockable.store.lease import MARK_SECONDS, Lease, millis, process_name
from celery_lockable.store.server import Argument

#: The most lapsed slots, and the most early copies, that one check takes from a shard.
_LAPSED_BATCH = 100
_COPIES_BATCH = 4


class Slot(NamedTuple):
    """A slot that a script handed to its caller, who has one lease to act on it."""

    token: str
    call: str
    state: str
    message: bytes


class Missing(Enum):
    """Why a ticket has no slot."""

    STALE = b"stale"  # it has been used
    FORGOTTEN = b"forgotten"  # Redis has lost the data of the time when it was issued


class Overdue(NamedTuple):
    """Each slot is its lane and its token."""

    slots: list[tuple[str, str]]  # those that have lapsed
    unreceived: list[tuple[str, str]]  # those whose message is slow to reach a worker
    more: bool


def issued_at(ticket: str) -> float:
    """In seconds, on Redis's clock."""
    micros = ticket.partition("-")[0]
    return int(micros) / 1e6 if micros.isdecimal() else 0


def _slots(reply: Any) -> list[Slot]:
    return [Slot(token.decode(), call.decode(), state.decode(), message) for token, call, state, message in reply]


class Lane:
    def __init__(self, store: Store, name: str) -> None:
        self.name = name
        self._store = store
        self._keys = store.keys.lane(name)
        self._common = (name, millis(store.settings.lease))

    def _run(self, script: str, *args: Argument) -> Any:
        return self._store.server.run(script, self._keys, *self._common, *args)

    def join(
        self,
        call: str,
        message: bytes,
        limit: int,
        most: int,
        *,
        mark: str | None = None,
        fresh: bool = False,
        even_if_full: bool = False,
    ) -> tuple[str, list[Slot]]:
        """Return the script's status and the slots to send. Of calls with one ``mark``, one joins."""
        keys = (*self._keys, self._store.keys.lane_joined(self.name, mark)) if mark else self._keys
        arguments = (*self._common, call, message, limit, most, millis(MARK_SECONDS), int(fresh), int(even_if_full))
        status, slots = self._store.server.run("lane/join", keys, *arguments)
        return status.decode(), _slots(slots)

    def acknowledged(self, mark: str) -> None:
        """The broker will not deliver the marked message again, so a lease is long enough to remember it."""
        key = self._store.keys.lane_joined(self.name, mark)
        self._store.server.execute(("PEXPIRE", key, millis(self._store.settings.lease)))

    def unmark(self, mark: str) -> None:
        """The marked message never went to the broker."""
        self._store.server.execute_unawaited(("DEL", self._store.keys.lane_joined(self.name, mark)))

    def sent(self, ticket: str, delay: float) -> None:
        period = millis(self._store.settings.queued_period)
        self._store.server.run_unawaited("lane/sent", self._keys, *self._common, ticket, millis(delay), period)

    def lease(self, token: str) -> Lease:
        return Lease("lane", self.name, (self._keys.due,), f"{token}:{self.name}", self._store.settings.lease)

    def receive(self, ticket: str, token: str) -> int | Missing:
        """Move the slot from its ticket to ``token``. Return how often its message has been redelivered."""
        reply = self._run("lane/receive", ticket, token, process_name())
        return reply if isinstance(reply, int) else Missing(reply)

    def begin(self, ticket: str, token: str, *, rerun: bool) -> int | Missing:
        """Return the run's fence."""
        reply = self._run("lane/begin", ticket, token, process_name(), int(rerun))
        return int(reply) if reply.isdigit() else Missing(reply)

    def finish(self, token: str) -> None:
        self._run("lane/finish", token)

    def retry(self, token: str, message: bytes, mark: str) -> bool:
        keys = (*self._keys, self._store.keys.lane_joined(self.name, mark))
        return bool(self._store.server.run("lane/retry", keys, *self._common, token, message, millis(MARK_SECONDS)))

    def end(self, token: str, *, again: bool = False) -> list[Slot]:
        return _slots(self._run("lane/end", token, int(again), ""))

    def end_redeemed(self, ticket: str, token: str, *, again: bool) -> list[Slot] | Missing:
        """As :meth:`end`, for a slot that was received with ``ticket``."""
        reply = self._run("lane/end", token, int(again), ticket)
        return _slots(reply) if isinstance(reply, list) else Missing(reply)

    def postpone(self, ticket: str) -> None:
        self._run("lane/postpone", ticket)

    def peek(self, token: str) -> bytes | None:
        message: bytes | None = self._run("lane/peek", token)
        return message

    def recover(self, token: str) -> list[Slot]:
        return _slots(self._run("lane/recover", token))


def find_overdue(store: Store) -> Overdue:
    """The slots to recover. Its cost does not grow with the number of lanes, and is one command with none."""
    shards = [store.keys.shard(number) for number in range(LANE_SHARDS)]
    with suppress(LockableError):  # a Cluster's node may be down, and the shards on the others must still be seen
        if not store.server.count_keys([shard.due for shard in shards]):
            return Overdue([], [], more=False)
    answers = store.server.run_each("lane/overdue", [(shard, (_LAPSED_BATCH, _COPIES_BATCH)) for shard in shards])
    replies = [answer for answer in answers if not isinstance(answer, LockableError)]
    more = any(len(lapsed) == _LAPSED_BATCH for lapsed, _ in replies)
    slots = [_lane_and_token(member) for lapsed, _ in replies for member in lapsed]
    return Overdue(slots, [_lane_and_token(member) for _, unreceived in replies for member in unreceived], more)


def _lane_and_token(member: bytes) -> tuple[str, str]:
    token, _, lane = member.decode().partition(":")
    return lane, token
