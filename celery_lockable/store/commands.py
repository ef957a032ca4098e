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
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar, cast

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Argument = str | bytes | int | float
#: What Redis answered: bytes, a number, None or a list of these. Only the command knows which.
Reply: TypeAlias = Any


@dataclass(slots=True)
class Command(Generic[T_co]):
    """One run of the script ``lua/<script>.lua``. It must be safe to run twice, as a lost reply makes us resend it."""

    script: str
    keys: Sequence[str]
    args: Sequence[Argument]
    decode: Callable[[Reply], T_co]
    #: False for a command whose failure is harmless. Nobody waits for it, and ``decode`` is given None.
    needs_reply: bool = True

    def __await__(self) -> Generator[Command[T_co], object, T_co]:
        return self.decode((yield self))


def ignore(reply: object) -> None:
    """The ``decode`` of a command whose reply says nothing."""


class Conversation(Generic[T]):
    """A command or a coroutine, part of the way through. ``command`` is what it waits for, or None once it is over."""

    def __init__(self, work: Awaitable[T]) -> None:
        self._steps = work.__await__()
        self.command: Command[object] | None = None
        self.answer(None)

    def answer(self, reply: object) -> None:
        """Give it the reply to ``command``, or the exception that took the reply's place."""
        self.command = None
        try:
            self.command = self._steps.throw(reply) if isinstance(reply, Exception) else self._steps.send(reply)
        except StopIteration as end:
            self.result = cast(T, end.value)

    def finish(self, send: Callable[[Command[object]], object]) -> T:
        """Answer each command with what ``send`` returns or raises."""
        while self.command is not None:
            try:
                reply = send(self.command)
            except Exception as error:
                reply = error
            self.answer(reply)
        return self.result

    def abandon(self) -> None:
        self.command = None
        self._steps.close()
