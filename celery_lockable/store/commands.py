"""Redis commands as values. Making one does no I/O; ``Store.run`` sends it.

    holder = store.run(lock.holder())

Logic that takes several commands is a coroutine that awaits each one. No event loop is involved: whoever runs the
coroutine is handed each command, and chooses when and how to send it.

    async def free(lock):
        if await lock.holder():
            await lock.unlock()

    store.run(free(lock))
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Generator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from math import inf
from typing import Any, Generic, TypeAlias, TypeVar, cast

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Argument = str | bytes | int | float
#: A command's name and arguments, as Redis takes them.
Words = Sequence[Argument]
#: What Redis answered: bytes, a number, None or a list of these. Only the command knows which.
Reply: TypeAlias = Any


@dataclass(slots=True)
class Command(Generic[T_co]):
    """One run of a script (see scripts.py). It must be safe to run twice, as a lost reply makes us resend it."""

    script: str
    keys: Sequence[str]
    args: Sequence[Argument]
    decode: Callable[[Reply], T_co]
    #: One of ``keys`` that is in another hash slot. On a Cluster, the script is given its first key instead.
    outside_key: str = ""
    #: The seconds of a lease that could run out while we wait for the reply. That limits the wait for a replica.
    lease: float = inf

    def __await__(self) -> Generator[Command[T_co], object, T_co]:
        return self.decode((yield self))


def with_more_keys(command: Command[T], reply: object) -> Command[T] | None:
    """If the script's reply asks for keys that it was not given, return the command again with those keys added."""
    if isinstance(reply, list) and reply[:1] == [b"declare these keys"]:
        return replace(command, keys=(*command.keys, *(key.decode() for key in reply[1:])))
    return None


def ignore(reply: object) -> None:
    """The ``decode`` of a command whose reply says nothing."""


def optional_text(reply: bytes | None) -> str | None:
    return reply.decode() if reply else None


class Service(Enum):
    """What a :class:`BlockingCall` waits for."""

    BROKER = "broker"
    BACKEND = "result backend"
    MIGRATION = "migration"
    ALL = "cancelling of revoked calls"  # which may need Redis and both of the others


@dataclass(slots=True)
class BlockingCall(Generic[T_co]):
    """A blocking call to another service, which a coroutine awaits as it does a command.

    If ``do`` returns an exception, the ``await`` raises it. To get one as a value, return it inside a list.
    """

    service: Service
    do: Callable[[], T_co]
    #: Whether a worker should try it again after an error, for as long as that takes.
    until_it_works: bool = False

    def __await__(self) -> Generator[BlockingCall[T_co], object, T_co]:
        return cast(T_co, (yield self))


class Conversation(Generic[T_co]):
    """A command or a coroutine, part of the way through. ``awaited`` is what it waits for, or None once it is over."""

    #: For a worker: whether its commands are retried during an outage, and whether any of its commands has been sent.
    retries_in_outage = has_reached_redis = False

    def __init__(self, work: Awaitable[T_co]) -> None:
        self._steps = work.__await__()
        self.awaited: Command[object] | BlockingCall[object] | None = None
        self.answer(None)

    def answer(self, reply: object) -> None:
        """Resume the work with the reply to ``awaited``, or with the exception that took the reply's place."""
        self.awaited = None
        try:
            self.awaited = self._steps.throw(reply) if isinstance(reply, Exception) else self._steps.send(reply)
        except StopIteration as end:
            self.result = cast(T_co, end.value)

    def finish(self, send: Callable[[Command[object] | BlockingCall[object]], object]) -> T_co:
        """Run the work to its end, answering each command with what ``send`` returns or raises."""
        while self.awaited is not None:
            try:
                reply = send(self.awaited)
            except Exception as error:
                reply = error
            self.answer(reply)
        return self.result
