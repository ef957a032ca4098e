"""What every kind of limit offers: ``Outgoing`` to the caller that sends a call, and ``Limit`` to the worker."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from celery_lockable.compat.types import App, Message, Producer
from celery_lockable.limits.running import Grant
from celery_lockable.model.header import Header
from celery_lockable.model.verdicts import Drop, Ending, Granted, Room, Verdict, Wait
from celery_lockable.scheduler.scheduler_commands import Handed
from celery_lockable.store import Store
from celery_lockable.task_locks.claims import Holder


@dataclass
class Sending:
    """A call that is about to be sent."""

    app: App
    store: Store
    header: Header
    #: Celery's options for the call.
    options: Mapping[str, object]
    #: The header of the attempt that this call retries, if that attempt had one.
    earlier: Header | None
    is_retry: bool
    #: Whether the call's own options name a lock. A retry otherwise keeps the lock of the attempt before it.
    names_lock: bool
    #: The id of the running task that this call replaces, or "".
    replaces: Callable[[], str]
    #: Retries and later steps of a workflow are already accepted, so no limit may refuse them for lack of room.
    is_already_accepted: Callable[[], bool]
    #: Whether Celery may make the message before the lock is taken, as no user's code could notice if it is dropped.
    may_be_made_first: Callable[[], bool]
    #: Whether the scheduler has stored the call, which then runs whatever becomes of any message.
    is_stored: bool = False

    def tolerates_outage(self) -> bool:
        """Whether to send the call when Redis does not answer, and leave the checks to the worker."""
        return self.store.settings.on_redis_error == "publish" or self.is_already_accepted()


class Duplicate(NamedTuple):
    """The answer for a call that met a held lock. The call is not sent, and its caller gets ``holder``'s result."""

    key: str
    holder: Holder


class FoundDuplicate(Exception):
    """Stops a duplicate. An intercepting producer raises it through Celery, which then sends no signal or event."""

    def __init__(self, duplicate: Duplicate) -> None:
        self.duplicate = duplicate


class Outgoing(Protocol):
    """One limit of one call, in the process that sends it."""

    @property
    def intercept(self) -> Callable[[Producer], Producer] | None:
        """None, or a function that wraps kombu's producer to take the finished message before the broker gets it."""

    async def on_send(self) -> Granted | Duplicate:
        """Accept the call, or find it a duplicate. This is called before anything is published."""

    async def on_sent(self) -> None: ...

    async def undo(self) -> bool:
        """Undo ``on_send`` for an unsent call. Return True if a duplicate's caller has been given its id meanwhile."""


@dataclass
class Received:
    """A guarded message that has reached a worker."""

    app: App
    store: Store
    header: Header
    message: Message
    #: The message's headers, or its body in Celery's first protocol.
    fields: Mapping[str, Any]
    #: A name for this delivery alone.
    delivery_id: str
    #: The name that all copies of this message share, if it came by plain ``send_task`` and so has no ticket.
    attempt: str | None
    #: Whether the broker says that it has delivered the message before. Not every broker says so.
    redelivered: bool
    #: Whether to treat the message as a new call, even if Redis remembers an earlier one under the same name.
    first_delivery: bool
    #: The producer for blocking calls to the broker.
    producer: Callable[[], Producer]
    #: The queue that the message came from, if that is known, and whether that queue is serial.
    queue: str | None = None
    is_serial: bool = False
    #: If the scheduler has started the call: the scheduler's reply, and the header that was stored with the call.
    start: Handed | None = None
    stored_header: Header | None = None
    #: How many seconds this worker's clock is ahead of Redis's. It is known only with ``start``.
    clock_ahead: float = 0


class Start(NamedTuple):
    """A body that is about to start."""

    task: str  #: its name and id, for operators
    acks_late: bool


class Limit(Protocol):
    """One limit of one delivery, in a worker.

    The coroutines await Redis commands and blocking calls (see ``store.commands``), and need not handle an outage. They
    must not block, except in a blocking call, and may go on in another thread after each ``await``.
    """

    #: A delivery's limits are asked in these orders, lowest first: as the message arrives, and as the body starts.
    arrival_order: int
    start_order: int
    #: The hard time limit that this limit puts on the body, in seconds.
    time_limit: float | None
    #: Messages with the same line, unless it is None, must be admitted in the order in which they arrive.
    line: Hashable

    async def on_receive(self) -> Verdict:
        """Decide whether an arrived message may stay. After ``Wait`` this is called again, but not before any ETA."""

    async def reserve(self, start: Start) -> Verdict:
        """Take what the body needs, so that nobody else can. A pool slot is free. Repeating this must be safe."""

    def commit(self, grant: Grant) -> None:
        """Add this limit's lease and fence to ``grant``. Every limit is reserved by now, and the body starts."""

    async def undo(self) -> None:
        """Give back what ``reserve`` took, or may have taken, as the body does not start now."""

    async def park(self, wait: Wait, room: Room) -> Drop | Wait | None:
        """Move the call to Redis, as some limit has a long wait for it. The limits are asked last first.

        Return ``Drop`` if this limit moved it, ``wait`` if it must stay in the worker, or None to leave it to others.
        """

    async def release(self, ending: Ending) -> None:
        """Let go, as the body has stopped or will not start. This is called once, even if ``on_receive`` never was."""

    def suspend_renewal(self) -> None:
        """Stop renewing, so that other workers can take over. Any thread may call this, and it must not block."""

    def resume_renewal(self) -> None: ...
