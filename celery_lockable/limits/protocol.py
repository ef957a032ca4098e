"""What every kind of limit offers: ``Outgoing`` to the caller that sends a call, and ``Limit`` to the worker."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple, Protocol

from celery_lockable.compat.types import App, Message, Producer
from celery_lockable.limits.running import Grant
from celery_lockable.model.header import HEADER, Header
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.model.verdicts import GRANTED, Drop, Ending, Granted, Room, Verdict, Wait
from celery_lockable.scheduler import Addition, Handed
from celery_lockable.scheduler.additions import describe_received
from celery_lockable.store import Store
from celery_lockable.store.lease import Lease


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


class Holder(NamedTuple):
    """The call that holds a task lock, and the seconds that its hold has left."""

    task_id: str
    ttl: float
    # Only a rejected call is told the rest.
    task_name: str = ""
    ticket: str = ""
    mode: str = ""
    state: str = ""
    since: float = 0  # when it was accepted, in seconds on Redis's clock
    digest: str = ""  # of its arguments, under ``lock_until="succeeded"``
    value: str = ""  # its result, if it has succeeded and that is small: see ``outcome.pack_result``
    result_ttl: float | None = None  # seconds until its result expires, if a worker has noted that
    stored_for: float = 0  # the seconds for which it has waited in the scheduler


class Duplicate(NamedTuple):
    """The answer for a call that met a held lock. The call is not sent, and its caller gets ``holder``'s result."""

    key: str
    holder: Holder


class FoundDuplicate(Exception):
    """Stops a duplicate. An intercepting producer raises it through Celery, which then sends no signal or event."""

    def __init__(self, duplicate: Duplicate) -> None:
        self.duplicate = duplicate


#: The keyword arguments of kombu's ``Producer.publish``.
PublishOptions = Mapping[str, Any]


class InterceptingProducer:
    """A producer that offers the call's message to ``take`` first, and publishes it if that returns False."""

    def __init__(self, real: Producer, take: Callable[[Producer, StoredMessage, PublishOptions], bool]) -> None:
        self._real, self._take = real, take

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def publish(self, body: object, **options: Any) -> object:
        is_call = HEADER in (options.get("headers") or ())  # Celery also sends its task-sent event through here
        if is_call and self._take(self._real, StoredMessage.from_publish(body, options), options):
            return None
        return self._real.publish(body, **options)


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

    async def park(self, wait: Wait, room: Room) -> Drop | Wait | None:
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
        """Count the lease from now. Call this just before asking Redis, so that our copy never outlasts Redis's."""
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
