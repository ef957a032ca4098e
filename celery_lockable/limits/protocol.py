"""What every kind of limit offers to the worker."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple

from celery_lockable.compat.types import App, Message, Producer
from celery_lockable.limits.running import Grant
from celery_lockable.model.header import Header
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.model.verdicts import GRANTED, Drop, Ending, Room, Verdict, Wait
from celery_lockable.scheduler import Addition, Handed
from celery_lockable.scheduler.additions import describe_received
from celery_lockable.store import Store
from celery_lockable.store.lease import Lease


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

    def as_addition(self, header: Header) -> tuple[Addition, StoredMessage]:
        """Describe the message for the scheduler, with ``header`` in the place of its own."""
        return describe_received(self.app, self.store.settings, header, self.message, self.queue)


class Start(NamedTuple):
    """A body that is about to start."""

    task: str  #: its name and id, for operators
    acks_late: bool


class Limit:
    """One limit of one delivery, in a worker. As it stands, it lets every call pass and holds nothing.

    The coroutines await Redis commands and blocking calls (see ``store.commands``), and need not handle an outage. They
    must not block, except in a blocking call, and may go on in another thread after each ``await``.
    """

    #: A delivery's limits are asked in these orders, lowest first: as the message arrives, and as the body starts.
    arrival_order = start_order = 0
    #: The hard time limit that this limit puts on the body, in seconds.
    time_limit: float | None = None
    #: Messages with the same key, unless it is None, must be admitted in the order in which they arrive.
    order_key: Hashable = None

    async def on_receive(self) -> Verdict:
        """Decide whether an arrived message may stay. After ``Wait`` this is called again, but not before any ETA."""
        return GRANTED

    async def reserve(self, start: Start) -> Verdict:
        """Take what the body needs, so that nobody else can. A pool slot is free. Repeating this must be safe."""
        return GRANTED

    def commit(self, grant: Grant) -> None:
        """Add this limit's lease and fence to ``grant``. Every limit is reserved by now, and the body starts."""

    async def undo(self) -> None:
        """Give back what ``reserve`` took, or may have taken, as the body does not start now."""

    async def store_call(self, wait: Wait, room: Room) -> Drop | Wait | None:
        """Move the call to Redis, as some limit has a long wait for it. The limits are asked last first.

        Return ``Drop`` if this limit moved it, ``wait`` if it must stay in the worker, or None to leave it to others.
        """
        return None

    async def release(self, ending: Ending) -> None:
        """Let go, as the body has stopped or will not start. This is called once, even if ``on_receive`` never was."""

    def suspend_renewal(self) -> None:
        """Stop renewing, so that other workers can take over. Any thread may call this, and it must not block."""

    def resume_renewal(self) -> None:
        """Renew again, after ``suspend_renewal``."""


class LeasedLimit(Limit):
    """A limit that holds a lease of its own. It renews that lease, and gives it and its fence to the body's grant."""

    def __init__(self, store: Store, lease: Lease) -> None:
        self._store, self._lease = store, lease
        #: The fence that ``reserve`` got.
        self._fence = 0
        self._renewed = self._committed = False

    def commit(self, grant: Grant) -> None:
        self._committed = True
        grant.add(self._lease, self._fence)

    def suspend_renewal(self) -> None:
        self._store.renewer.drop(self._lease)

    def resume_renewal(self) -> None:
        if self._renewed:
            self._store.renewer.keep(self._lease)

    def _restart_lease(self) -> None:
        """Count the lease from now. Call this just before asking Redis, so that our copy never outlasts Redis's.

        It is not renewed until Redis has it, as a renewal that came first would find it lost.
        """
        self._renewed = False
        self.suspend_renewal()
        self._lease.renewed, self._lease.lost = monotonic(), False

    def _note_renewal(self, asked_at: float) -> None:
        """Note that a command made at ``asked_at`` has given the lease its full length again, and keep renewing it."""
        self._lease.renewed, self._lease.lost = max(self._lease.renewed, asked_at), False
        self._start_renewal()

    def _start_renewal(self) -> None:
        self._renewed = True
        self._store.renewer.keep(self._lease)

    def _stop_renewal(self) -> None:
        self._renewed = False
        self._store.renewer.drop(self._lease)
        if self._committed and not self._lease.valid:  # after a freeze, the renewer may not have noticed yet
            self._store.renewer.report_lost(self._lease)
