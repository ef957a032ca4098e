"""The commands that every run limit has for the calls that wait for it. See ``lua/includes/call_line.lua``."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

from celery_lockable.store import Store
from celery_lockable.store.commands import Argument, Command, Reply, T, ignore
from celery_lockable.store.lease import millis
from celery_lockable.store.semaphores import Wanted

#: The namespace of rates. Locks and semaphores have theirs in ``semaphores.Kind``.
RATE = "rate"


class Outcome(NamedTuple):
    """Whoever gets one must wake these calls, and have a worker look at the limit again."""

    fence: int  #: 0 unless a permit was taken
    to_wake: list[bytes]  #: each call's note
    next_look: float | None  #: in seconds; None if no call waits


def read_outcome(reply: Reply) -> Outcome:
    return Outcome(int(reply[0]), reply[1], reply[2] / 1000 if reply[2] >= 0 else None)


class Waiter(NamedTuple):
    """A call, as a line knows it."""

    name: str
    since: int  #: its arrival, in microseconds
    task: str
    task_id: str


class Description(NamedTuple):
    calls: int
    oldest_wait: float
    first_calls: list[tuple[str, str]]
    threads: int
    back_off_until: float | None


def _read_description(reply: Reply) -> Description:
    calls, waited, notes, threads, until = reply
    first_calls = [(note["task"], note["id"]) for note in map(json.loads, notes)]
    return Description(calls, waited / 1e6, first_calls, threads, until / 1e6 or None)


class CallLine:
    """A limit that is known only by its name. That is enough to look at it, and to take a call out of its line."""

    def __init__(self, store: Store, namespace: str, name: str) -> None:
        self.store, self.namespace, self.name = store, namespace, name
        #: What the index and the workers' channel call it.
        self.id = store.keys.limit(namespace, name)
        self._line = store.keys.call_line(self.id)
        times = (millis(store.settings.lease), millis(store.settings.queued_period))
        self._keys: Sequence[str]
        self._arguments: Sequence[Argument]
        if namespace == RATE:
            self._folder, self._keys, self._arguments = "rate", (*store.keys.rate(name), *self._line), times
        else:
            self._folder, self._keys = "permit", (*store.keys.semaphore(namespace, name, "calls"), *self._line)
            self._arguments = (*times, store.keys.limits_channel)

    @staticmethod
    def with_id(store: Store, limit_id: str) -> CallLine:
        namespace, _, name = limit_id.removeprefix(store.keys.root)[1:-1].partition(":")
        return CallLine(store, namespace, name)

    def command(self, script: str, decode: Callable[[Reply], T], *args: Argument) -> Command[T]:
        return Command(f"{self._folder}/{script}", self._keys, (*self._arguments, *args), decode)

    def look(self) -> Command[Outcome]:
        return self.command("look", read_outcome)

    def describe(self) -> Command[Description]:
        return self.command("describe", _read_description)

    def leave(self, name: str, token: str = "", keep: float = 0) -> Command[Outcome]:
        """Give up the call's place, and the permit under ``token``. With ``keep``, reserve that permit for the call."""
        return self.command("leave", read_outcome, name, token, millis(keep) if keep else 0)

    def sleep(self, waiter: Waiter, slot: str) -> Command[Outcome]:
        return self.command("sleep", read_outcome, waiter.name, waiter.since, self.note(waiter, slot=slot))

    def note(self, waiter: Waiter, **more: object) -> str:
        return json.dumps({"task": waiter.task, "id": waiter.task_id, **more})

    def woken(self, note: bytes) -> Command[None]:
        return Command("limits/woken", [self._line.waking], (note,), ignore, needs_reply=False)

    def look_within(self, seconds: float, *, tell_all: bool = False) -> Command[None]:
        """Put the limit in the index. With ``tell_all``, every worker also looks at it now."""
        arguments = (self.id, millis(seconds), self.store.keys.limits_channel, int(tell_all))
        return Command("limits/note", [self.store.keys.limits_due], arguments, ignore)

    def settle(self, claim: bytes, next_look: float | None) -> Command[None]:
        arguments = (self.id, claim, -1 if next_look is None else millis(next_look), self.store.keys.limits_channel)
        return Command("limits/settle", [self.store.keys.limits_due], arguments, ignore)


class PermitLine(CallLine):
    def __init__(self, store: Store, wanted: Wanted) -> None:
        super().__init__(store, wanted.kind.namespace, wanted.name)
        self._limit = wanted.kind.value if wanted.kind.is_side else str(wanted.limit)

    def note(self, waiter: Waiter, **more: object) -> str:
        return super().note(waiter, limit=self._limit, **more)

    def take(self, waiter: Waiter, token: str, host: str, seconds: float) -> Command[Outcome]:
        """Take a permit, or else stand in line."""
        entry = f"{token} {self._limit} {host}"
        return self.command("take", read_outcome, waiter.name, waiter.since, self.note(waiter), entry, millis(seconds))


def indexed_limits(store: Store, most: int) -> list[CallLine]:
    """Up to ``most`` of the limits that calls sleep for, and as many of the rates with the longest back-offs."""
    due, backing_off = store.server.execute(
        ("ZRANGE", store.keys.limits_due, 0, most - 1), ("ZREVRANGE", store.keys.back_offs, 0, most - 1)
    )
    lines = [CallLine.with_id(store, limit_id.decode()) for limit_id in due]
    return lines + [CallLine(store, RATE, name.decode()) for name in backing_off]


async def make_all_due(store: Store) -> None:
    """Have the workers look at every limit in the index now."""
    keys, cursor = store.keys, 0
    while cursor := await Command("limits/make_due", [keys.limits_due], (cursor, keys.limits_channel), int):
        pass


class Claimed(NamedTuple):
    lines: list[CallLine]
    claim: bytes
    seconds_to_next: float | None


def claim_due(store: Store, most: int, seconds: float) -> Command[Claimed]:
    """Take the limits that are due for a look. Each is due again in ``seconds``, unless it is settled."""

    def read(reply: Reply) -> Claimed:
        lines = [CallLine.with_id(store, limit_id.decode()) for limit_id in reply[0]]
        return Claimed(lines, reply[1], reply[2] / 1000 if reply[2] >= 0 else None)

    return Command("limits/claim", [store.keys.limits_due], (most, millis(seconds)), read)
