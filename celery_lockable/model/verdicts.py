"""What a limit can say of a call, and how a delivery of that call can end."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto


class Ending(Enum):
    """How a delivery has ended. Each limit is told this when it is released."""

    DONE = auto()  #: the call has run, or never will
    AGAIN = auto()  #: the message goes back to the broker, which will deliver it again
    STORED = auto()  #: the call has moved to Redis, and will be sent from there as a new message
    DIED = auto()  #: this message is gone, and another delivery or crash recovery must see to the call


class Cause(Enum):
    """Why a delivery is dropped."""

    REFUSED = auto()  #: the call fails: it is a duplicate, say, or its lane is full
    COMPLETED = auto()  #: another delivery of the same call has run
    STALE = auto()  #: the message is an old copy
    STORED = auto()  #: the call now waits in Redis
    NOT_OURS = auto()  #: another worker must run it


@dataclass(frozen=True)
class Granted:
    """This limit lets the call go on."""


@dataclass(frozen=True)
class Room:
    """How a call can wait in Redis: for ``seconds``, or until what it ``awaits`` has ended. It keeps its slot."""

    seconds: float
    #: What operators are told: "lock", "join" or "repeat".
    why: str | None = None
    awaits: str | None = None
    #: Called once the call waits in Redis, so that the limit can have the call woken.
    on_stored: Callable[[], None] = lambda: None
    #: For a joined call: the holder that it and the other joined calls now follow.
    leader: str | None = None


@dataclass(frozen=True)
class Wait:
    """The call must wait: ask again in ``seconds``. ``reason`` completes the sentence "The call waits for ...".

    A wait that may be long has a ``room``. The call then leaves the worker, if it can.
    """

    seconds: float
    reason: str
    room: Room | None = None


@dataclass(frozen=True)
class Drop:
    """This delivery will not run. For a refused call, ``record`` writes its failure to the result backend."""

    why: Cause
    reason: str
    record: Callable[[], None] = lambda: None


Verdict = Granted | Wait | Drop
GRANTED = Granted()
#: The verdict for a message that is an old copy.
STALE = Drop(Cause.STALE, "its call has started or ended")
