"""The commands for one permit of a lock or semaphore. Nothing here does any I/O.

Every kind is a semaphore in Redis. A lock is a semaphore of one. A read-write lock is one whose limit depends on the
side that a holder takes.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from celery_lockable.store import Store
from celery_lockable.store.commands import Command, Reply
from celery_lockable.store.lease import Lease, millis, new_token, process_name

#: Both sides of a read-write lock have this word in their keys, where the other kinds have their own.
READ_WRITE = "read-write"


class Kind(str, Enum):
    """What a permit is a place in: a lock, a semaphore, or one side of a read-write lock."""

    LOCK = "lock"
    SEMAPHORE = "semaphore"
    READ = "read"
    WRITE = "write"

    def __init__(self, word: str) -> None:
        self.is_side = word in ("read", "write")
        #: Kinds with the same namespace share their names.
        self.namespace = READ_WRITE if self.is_side else word
        #: What logs and errors call it.
        self.noun = f"{word} lock" if self.is_side else word


@dataclass(frozen=True)
class Wanted:
    """What a permit is for. Only a semaphore has a choice of ``limit``."""

    kind: Kind
    name: str
    limit: int


class InLine(NamedTuple):
    """The answer to a waiter whose turn has not come."""

    #: Its rank in the line: Redis's clock at its arrival, in microseconds.
    turn: int
    #: The seconds until a holder or a waiter could lapse. A death wakes nobody, so ask again by then.
    next_lapse: float


def new_waiter_token() -> str:
    """Make a token for a request whose wake list is read with :meth:`PermitRequest.handed_over`."""
    return new_token() + "+"


class PermitRequest:
    """One token's request for a permit. Each command is safe to repeat, and to send in a pipeline.

    The line knows a waiter by its token and the name of its process, which operators see. After that name comes any
    ``call``, a task's name and id, as JSON.
    """

    def __init__(
        self, store: Store, wanted: Wanted, token: str, seconds: float, call: tuple[str, str] | None = None
    ) -> None:
        kind = wanted.kind
        self.keys = store.keys.semaphore(kind.namespace, wanted.name, token)
        #: Renew it while the permit is held. Set its ``renewed`` just before sending a command that may take one.
        self.lease = Lease(kind.noun, wanted.name, self.keys[:2], token, seconds)
        self._limit = kind.value if kind.is_side else wanted.limit
        holder = f"{process_name()} {json.dumps(call)}" if call else process_name()
        self._entry = f"{token} {self._limit} {holder}".encode()
        self._release_keys: tuple[str, ...] = self.keys

    def take_if_free(self) -> Command[int | None]:
        """Take a permit if one is free and nobody is ahead, and return its fence. This never joins the line."""
        args = (self._entry, millis(self.lease.seconds), 0)
        return Command("semaphore/acquire", self.keys, args, _fence, lease=self.lease.seconds)

    def take_or_wait(self, seconds: float, turn: int | None = None) -> Command[int | InLine]:
        """Take a permit, or one that was handed over, and return its fence. Or stand in line for ``seconds``.

        A waiter that asks again in time keeps its turn. With ``turn``, it also gets it back after it has lapsed.
        """
        args = (self._entry, millis(self.lease.seconds), millis(seconds))
        with_turn = args if turn is None else (*args, turn)
        return Command("semaphore/acquire", self.keys, with_turn, _fence_or_turn, lease=self.lease.seconds)

    def handed_over(self, message: bytes) -> int:
        """Return the fence in a message from the wake list: see ``wake_message`` in semaphores.lua."""
        fence, *behind = message.decode().split()
        wake_lists = self.keys.wake.removesuffix(self.lease.token)
        self._release_keys = (*self.keys, *(wake_lists + token for token in behind))
        return int(fence)

    def give_up(self) -> Command[bool]:
        """Release the permit or leave the line, and serve the next. Return whether a permit was still held."""
        return Command("semaphore/release", self._release_keys, (self._entry,), bool)

    def extend(self, seconds: float) -> Command[bool]:
        return Command("lease/renew", self.lease.keys, (self.lease.token, millis(seconds)), bool, lease=seconds)

    def is_held(self) -> Command[bool]:
        return Command("lease/holds", self.keys[:1], (self.lease.token,), bool)

    def is_full(self) -> Command[bool]:
        """Whether the present holders leave no room for this request."""
        return Command("semaphore/is_full", self.keys, (self._limit,), bool)


def _fence(reply: Reply) -> int | None:
    return int(reply) if reply else None


def _fence_or_turn(reply: Reply) -> int | InLine:
    return InLine(int(reply[0]), reply[1] / 1000) if isinstance(reply, list) else int(reply)
