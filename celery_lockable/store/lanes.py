"""Lanes in Redis. ``lua/lane_shared.lua`` describes their slots."""

from __future__ import annotations

from typing import Any, NamedTuple

from celery_lockable.store import Store
from celery_lockable.store.keys import LANE_SHARDS
from celery_lockable.store.lease import Lease, millis, process_name
from celery_lockable.store.server import Argument

#: How long a lane remembers that it took a message, unless it is told that no copy can follow.
_MARK_SECONDS = 7 * 86400

#: The most lapsed slots, and the most early copies, that one check takes from a shard.
_LAPSED_BATCH = 100
_COPIES_BATCH = 4


class Slot(NamedTuple):
    """A slot that a script handed to its caller, who has one lease to act on it."""

    token: str
    call: str
    state: str
    message: bytes


class Overdue(NamedTuple):
    slots: list[tuple[str, str]]  # lane and token
    more: bool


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
        self, call: str, message: bytes, limit: int, most: int, *, mark: str | None = None, fresh: bool = False
    ) -> tuple[str, list[Slot]]:
        """Return the script's status and the slots to send. Of calls with one ``mark``, one joins."""
        keys = (*self._keys, self._store.keys.lane_joined(self.name, mark)) if mark else self._keys
        arguments = (*self._common, call, message, limit, most, millis(_MARK_SECONDS), int(fresh))
        status, slots = self._store.server.run("lane_join", keys, *arguments)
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
        self._store.server.run_unawaited("lane_sent", self._keys, *self._common, ticket, millis(delay), period)

    def lease(self, token: str) -> Lease:
        return Lease("lane", self.name, (self._keys.due,), f"{token}:{self.name}", self._store.settings.lease)

    def receive(self, ticket: str, token: str) -> bool:
        return bool(self._run("lane_receive", ticket, token, process_name()))

    def begin(self, token: str, *, rerun: bool) -> int | None:
        fence = self._run("lane_begin", token, int(rerun))
        return int(fence) if fence else None

    def finish(self, token: str) -> None:
        self._run("lane_finish", token)

    def retry(self, token: str, message: bytes, mark: str) -> bool:
        keys = (*self._keys, self._store.keys.lane_joined(self.name, mark))
        return bool(self._store.server.run("lane_retry", keys, *self._common, token, message, millis(_MARK_SECONDS)))

    def end(self, token: str, *, again: bool = False) -> list[Slot]:
        return _slots(self._run("lane_end", token, int(again)))

    def peek(self, token: str) -> bytes | None:
        message: bytes | None = self._run("lane_peek", token)
        return message

    def recover(self, token: str) -> list[Slot]:
        return _slots(self._run("lane_recover", token))


def find_overdue(store: Store) -> Overdue:
    """The slots to recover. Its cost does not grow with the number of lanes, and is one command with none."""
    shards = [store.keys.shard(number) for number in range(LANE_SHARDS)]
    if not store.server.count_keys([shard.due for shard in shards]):
        return Overdue([], more=False)
    replies = store.server.run_many("lane_overdue", [(shard, (_LAPSED_BATCH, _COPIES_BATCH)) for shard in shards])
    members = (member.decode().partition(":") for lapsed, copies in replies for member in lapsed + copies)
    more = any(len(lapsed) == _LAPSED_BATCH for lapsed, _ in replies)
    return Overdue([(lane, token) for token, _, lane in members], more)
