"""The commands of a lane. ``lua/includes/lane.lua`` describes its slots."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from typing import NamedTuple

from celery_lockable.errors import LockableError
from celery_lockable.store import Store
from celery_lockable.store.commands import Argument, Command, Reply, T, ignore
from celery_lockable.store.keys import LANE_SHARDS
from celery_lockable.store.lease import DEDUP_SECONDS, Lease, millis, process_name

#: The most lapsed slots, and the most early copies, that one check takes from a shard.
_LAPSED_BATCH = 100
_COPIES_BATCH = 4
_STOP_MARK = "stop-"


class SlotState(Enum):
    """The states in which a script hands a slot to its caller."""

    SENDING = b"sending"  # its message must be published
    RUNNING = b"running"  # its worker died during the body
    FINISHING = b"finishing"  # its worker died after the body, perhaps before the result was stored
    REPLACED = b"replaced"  # a newer call has taken its place, and it must be recorded as revoked
    STOPPED = b"stopped"  # the same, but its body had begun, so it may have left a result


class Slot(NamedTuple):
    """A slot that a script handed to its caller, who has one lease to act on it."""

    token: str
    call: str
    state: SlotState
    message: bytes


class Joining(NamedTuple):
    #: Of the messages that share this key, only one joins.
    dedup_key: str | None = None
    #: The message is a new call, even if an earlier one had the same dedup key.
    first_delivery: bool = False
    #: Join even if Redis is short of memory.
    even_if_full: bool = False
    #: It comes through the broker, so a call that was sent after it may have joined before it.
    may_be_late: bool = False
    #: It has had its turn, and lost it without running.
    at_front: bool = False


class Joined(Enum):
    NOW = b"joined"
    EARLIER = b"known"  # a copy of the message joined, and is still in the lane
    ALREADY_FINISHED = b"gone"  # a copy of the message joined, and has been through the lane
    FULL = b"full"
    LATE = b"late"  # it would replace others, but is older than they are
    MORE = b"more"  # it has replaced some calls, and must be sent again for the rest


class Missing(Enum):
    """Why a ticket has no slot."""

    STALE = b"stale"  # it has been used
    FORGOTTEN = b"forgotten"  # Redis has lost the data of the time when it was issued


class Overdue(NamedTuple):
    """Each slot is its lane and its token."""

    slots: list[tuple[str, str]]  # those that have lapsed
    unreceived: list[tuple[str, str]]  # those whose message is slow to reach a worker
    more: bool
    seconds_to_next: float = math.inf  # until the next slot lapses, unless it is renewed
    replaced: frozenset[str] = frozenset()  # the name of each slot whose running body must stop


def issued_at(ticket: str) -> float:
    """In seconds, on Redis's clock."""
    micros = ticket.partition("-")[0]
    return int(micros) / 1e6 if micros.isdecimal() else 0


def read_slots(reply: list[list[bytes]]) -> list[Slot]:
    return [Slot(token.decode(), call.decode(), SlotState(state), message) for token, call, state, message in reply]


class Lane:
    def __init__(self, store: Store, name: str) -> None:
        self.name = name
        self.store, self._keys = store, store.keys.lane(name)
        self._lease_ms = millis(store.settings.lease)

    def command(
        self, script: str, decode: Callable[[Reply], T], *args: Argument, dedup_key: str | None = None
    ) -> Command[T]:
        keys = (*self._keys, self.store.keys.lane_joined(self.name, dedup_key)) if dedup_key else self._keys
        return Command(script, keys, (self.name, self._lease_ms, *args), decode)

    def join(
        self, call: str, task_id: str, message: bytes, limit: int, most: int, how: Joining
    ) -> Command[tuple[Joined, list[Slot]]]:
        """Add a call, unless ``most`` are waiting. Return what happened, and the slots to send."""
        arguments = (
            call,
            message,
            limit,
            most,
            millis(DEDUP_SECONDS),
            int(how.first_delivery),
            int(how.even_if_full),
            task_id,
            int(how.at_front),
        )
        return self.command(
            "lane/join", lambda it: (Joined(it[0]), read_slots(it[1])), *arguments, dedup_key=how.dedup_key
        )

    def shorten_dedup_key(self, dedup_key: str, *, has_copies: bool = False) -> Command[None]:
        """The broker will not deliver the message again. Remember it for a lease, or longer if it ``has_copies``."""
        key, settings = self.store.keys.lane_joined(self.name, dedup_key), self.store.settings
        seconds = max(settings.lease, settings.queued_period) if has_copies else settings.lease
        return Command("lane/expire_dedup_key", [key], (millis(seconds),), ignore)

    def remove_dedup_key(self, dedup_key: str) -> Command[None]:
        """The message never went to the broker, so no copy can come."""
        key = self.store.keys.lane_joined(self.name, dedup_key)
        return Command("lane/expire_dedup_key", [key], (0,), ignore, needs_reply=False)

    def sent(self, ticket: str, delay: float) -> Command[None]:
        arguments = (self.name, self._lease_ms, ticket, millis(delay), millis(self.store.settings.queued_period))
        return Command("lane/sent", self._keys, arguments, ignore, needs_reply=False)

    def push(self, ticket: str, delay: float, queue_key: str, entry: str) -> Command[None]:
        """Publish to a broker in this same Redis, and note that the message is sent."""
        sent = self.sent(ticket, delay)
        return Command(sent.script, (*sent.keys, queue_key), (*sent.args, entry), ignore)

    def lease(self, token: str) -> Lease:
        return Lease("lane", self.name, (self._keys.due,), f"{token}:{self.name}", self.store.settings.lease)

    def receive(self, ticket: str, token: str) -> Command[int | Missing]:
        """Move the slot from its ticket to ``token``. Return how often its message has been redelivered."""
        arguments = (ticket, token, process_name())
        return self.command("lane/receive", lambda it: it if isinstance(it, int) else Missing(it), *arguments)

    def begin(self, ticket: str, token: str, *, rerun: bool) -> Command[int | Missing]:
        """Return the run's fence. ``rerun`` says whether the call should run again if its worker dies."""
        arguments = (ticket, token, process_name(), int(rerun))
        return self.command("lane/begin", lambda it: int(it) if it.isdigit() else Missing(it), *arguments)

    def undo(self, token: str) -> Command[bool]:
        """Return True if it is too late: the slot has lapsed, and its call counts as having died with its worker."""
        return self.command("lane/undo", bool, token)

    def finish(self, token: str) -> Command[None]:
        return self.command("lane/finish", ignore, token)

    def retry(self, token: str, message: bytes, dedup_key: str) -> Command[bool]:
        """Keep a retry in the running attempt's slot. Return False if that slot is gone."""
        return self.command("lane/retry", bool, token, message, millis(DEDUP_SECONDS), dedup_key=dedup_key)

    def end(self, token: str, task_id: str, *, again: bool = False) -> Command[list[Slot]]:
        """Free a slot, for the same call ``again`` or for the next. Return the slots to send."""
        return self.command("lane/end", read_slots, token, int(again), "", task_id)

    def end_received(self, ticket: str, token: str, task_id: str, *, again: bool) -> Command[list[Slot] | Missing]:
        """As :meth:`end`, for a slot that was received with ``ticket``."""
        arguments = (token, int(again), ticket, task_id)
        return self.command("lane/end", lambda it: read_slots(it) if isinstance(it, list) else Missing(it), *arguments)

    def sleep(self, ticket: str, token: str, seconds: float, message: bytes = b"") -> Command[str | None]:
        """Keep the call's slot, with no message, for ``seconds``. Return its name, unless it is gone."""
        arguments = (ticket, token, millis(seconds), message)
        return self.command("lane/sleep", lambda it: f"{it.decode()}:{self.name}" if it else None, *arguments)

    def wake(self, ticket: str) -> Command[list[Slot]]:
        return self.command("lane/wake", read_slots, ticket)

    def doze(self, ticket: str, seconds: float) -> Command[None]:
        return self.command("lane/doze", ignore, ticket, millis(seconds))

    def step_aside(self, token: str) -> Command[list[Slot]]:
        return self.command("lane/step_aside", read_slots, token)

    def postpone(self, ticket: str) -> Command[None]:
        return self.command("lane/postpone", ignore, ticket)

    def peek(self, token: str) -> Command[bytes | None]:
        return self.command("lane/peek", lambda message: message, token)

    def recover(self, token: str, *, seems_lost: bool = False) -> Command[list[Slot] | None]:
        """Return None if the lane now gives up sending the call, as too many copies have vanished."""
        return self.command(
            "lane/recover", lambda it: None if it == b"given up" else read_slots(it), token, int(seems_lost)
        )

    def set_paused(self, paused: bool) -> Command[tuple[bool, list[Slot]]]:
        """Return whether that changed anything, and the slots to send."""
        return self.command("lane/pause", lambda it: (bool(it[0]), read_slots(it[1])), int(paused))


def find_overdue(store: Store, *, anywhere: bool = False) -> Overdue:
    """The oldest slots to recover, or some from ``anywhere``. Its cost does not grow with the number of lanes."""
    keys = store.keys
    shards = [
        (*keys.shard(n), keys.lane_ids(n), keys.lane_tickets(n), keys.purged(keys.shard(n))) for n in range(LANE_SHARDS)
    ]
    with suppress(LockableError):  # a Cluster's node may be down, and the shards on the others must still be seen
        if not store.server.count_keys([key for due, _, ids, *_ in shards for key in (due, ids)]):
            return Overdue([], [], more=False)
    arguments = (_LAPSED_BATCH, _COPIES_BATCH, random.random() if anywhere else 0)
    answers = store.server.send_all([Command("lane/overdue", shard, arguments, ignore) for shard in shards])
    replies = [answer for answer in answers if not isinstance(answer, LockableError)]
    return Overdue(
        [lane_and_token(member.decode()) for reply in replies for member in reply[0]],
        [lane_and_token(member.decode()) for reply in replies for member in reply[1]],
        more=any(len(reply[0]) == _LAPSED_BATCH for reply in replies),
        seconds_to_next=min((ms / 1000 for reply in replies for ms in reply[3:]), default=math.inf),
        replaced=frozenset(mark.decode().removeprefix(_STOP_MARK) for reply in replies for mark in reply[2]),
    )


def lane_and_token(slot_name: str) -> tuple[str, str]:
    token, _, lane = slot_name.partition(":")
    return lane, token
