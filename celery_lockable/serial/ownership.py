"""Wins serial queues for this worker, and gives them up. A thread of its own does that, as the loop may be busy."""

from __future__ import annotations

import glob
import logging
from collections.abc import Callable
from functools import partial
from time import monotonic, sleep

from kombu import Queue

from celery_lockable import runtime, signals, threads
from celery_lockable.background.loop import Loop
from celery_lockable.background.subscriber import Subscriber
from celery_lockable.compat import shutdown
from celery_lockable.compat.consumer import Consumer, divert, may_add_queue
from celery_lockable.compat.pool import Pool
from celery_lockable.compat.types import App, Message
from celery_lockable.errors import ConfigurationError, LockableError
from celery_lockable.limits.protocol import Limit
from celery_lockable.serial.amqp_transport import AmqpTransport
from celery_lockable.serial.memory_transport import MemoryTransport
from celery_lockable.serial.owned_queue import OwnedSerialQueue
from celery_lockable.serial.owners import Membership
from celery_lockable.serial.plan import STALL_SECONDS, PoolGauge, assign
from celery_lockable.serial.redis_transport import RedisTransport
from celery_lockable.serial.transport import SerialTransport
from celery_lockable.store import Store

logger = logging.getLogger(__name__)

_TICK = 0.1
#: How long a free queue is left to the worker that the plan names, which may be dead and still listed.
_PATIENCE = 0.5


class SerialQueues:
    """One worker's serial queues. Celery's consumer still declares and reports them, but never reads one."""

    def __init__(
        self,
        app: App,
        consumer: Consumer,
        pool: Pool,
        loop: Loop,
        receive_under: Callable[[Message, Limit], Callable[[], None]],
        is_hung: Callable[[], bool],
    ) -> None:
        self._app, self._consumer, self._pool, self._loop = app, consumer, pool, loop
        self._receive_under, self._is_hung = receive_under, is_hung
        self._store = store = runtime.store_for(app)
        self._settings, self._transport = store.settings, _transport_for(app, store, loop)
        self._membership, self._gauge = Membership(store, consumer.hostname), PoolGauge()
        #: kombu's queues by name. Replaced, never changed, as two threads read it.
        self._wanted: dict[str, Queue] = {}
        self._owned: dict[str, OwnedSerialQueue] = {}
        self._free_since: dict[str, float] = {}
        #: The queues that were taken in a slow worker's place, and until when the plan cannot move each of them.
        self._kept_until: dict[str, float] = {}
        self._waker = threads.Waker()
        self._has_news = self._is_running = self._is_shutting_down = False

    def select(self, worker: object) -> None:
        """Add the queues that the setting names to those consumed, unless ``-Q`` or ``-X`` rules them out."""
        known = self._app.amqp.queues
        named = [name for name in self._settings.serial_queues if not glob.has_magic(name)]
        for name in [name for name in named if may_add_queue(self._app, worker, name)]:
            if name not in known and not known.create_missing:
                raise ConfigurationError(f"lockable_serial_queues names {name!r}, which is not in task_queues")
            known.select_add(known[name])
        for queue in known.consume_from.values():
            if self._settings.is_serial(queue.name):
                self._transport.check(queue)

    def start(self, task_consumer: object) -> None:
        """Take the serial queues over from a new consumer of Celery's. It makes one after each reconnect."""
        divert(task_consumer, self._on_consume, self._on_cancel)
        if not self._is_running:
            self._is_running = True
            threads.start(threads.Role.SERIAL_OWNER, self._run)
            Subscriber(self._store, self._loop, self._store.keys.serial_channel, self._on_news).start()

    @property
    def names(self) -> list[str]:
        return list(self._wanted)

    def stop(self) -> None:
        self._want({})

    def shutdown(self) -> None:
        """Give up every queue, waiting two seconds at most. A queue that is still owned is freed as the lease ends."""
        self._is_shutting_down, deadline = True, monotonic() + 2
        self._want({})
        while self._is_running and monotonic() < deadline:
            sleep(0.01)

    def _on_consume(self, queue: Queue) -> bool:
        """Return True for a serial queue, so that Celery's consumer skips it, and ask to own that queue."""
        if not self._settings.is_serial(queue.name):
            return False
        try:
            self._transport.check(queue)
            self._want(self._wanted | {queue.name: queue})
        except ConfigurationError as error:
            logger.error("Not consuming: %s", error)
        return True

    def _on_cancel(self, gone: str) -> None:
        self._want({name: queue for name, queue in self._wanted.items() if name != gone})

    def _want(self, queues: dict[str, Queue]) -> None:
        self._wanted = queues
        self._waker.wake()

    def _on_news(self, _: str) -> None:
        self._has_news = True
        self._waker.wake()

    # The rest runs in the thread.

    def _run(self) -> None:
        failing = False
        while not (self._is_shutting_down and not self._owned and (failing or not self._membership.listed)):
            try:
                self._waker.wait(_TICK)
                self._keep_to_the_plan()
                failing = False
            except Exception as error:
                if not failing:
                    unexpected = not isinstance(error, LockableError)
                    logger.warning("Serial queues cannot change hands for now. %s", error, exc_info=unexpected)
                failing = True
        self._transport.stop()
        self._is_running = False

    def _keep_to_the_plan(self) -> None:
        """Read the roster, give up the queues that should move, and claim those that should come here."""
        membership, now = self._membership, monotonic()
        # Under the solo pool, the loop hears of a shutdown only after its task.
        wanted = {} if shutdown.has_begun() or self._is_hung() else self._wanted
        stalled = self._look_at_the_pool(now)
        if membership.replace_lease_if_lost():
            self._give_up(set(self._owned))
        self._give_up({name for name, owned in self._owned.items() if name not in wanted or not owned.is_open})
        if news := self._has_news:
            self._has_news = False
        if (stalled or self._free_since) and now > membership.read_at + STALL_SECONDS:
            news = True  # these queues need a worker with room, and nobody announces that
        if not self._sync(wanted, set(), news):
            return
        plan = assign(membership.roster.members, membership.roster.paused, stalled)
        moving = {name for name in self._owned if plan.get(name) != membership.token}
        self._give_up({name for name in moving if name not in plan or now > self._kept_until.get(name, 0)})
        if self._sync(wanted, claims := self._claims(plan, wanted, now), news=False):
            for name in claims.intersection(membership.owns):
                self._open(wanted[name])

    def _look_at_the_pool(self, now: float) -> set[str]:
        """Note whether the pool is full, and return the queues whose message has waited too long for it."""
        # Between short tasks, few may be running although many wait for a slot.
        is_full = self._pool.is_full() or (self._pool.has_slots and self._pool.count_queuing() > 0)
        self._gauge.note(is_full, now)
        waiting = self._owned.items() if is_full else ()
        return {name for name, owned in waiting if now > (owned.waiting_since or now) + STALL_SECONDS}

    def _sync(self, wanted: dict[str, Queue], claims: set[str], news: bool) -> bool:
        running = {name: task for name, owned in self._owned.items() if (task := owned.running)}
        faults = {name: fault for name, owned in self._owned.items() if (fault := owned.reader.fault)}
        return self._membership.sync(wanted, claims | set(self._owned), self._gauge.is_full, running, news, faults)

    def _claims(self, plan: dict[str, str], wanted: dict[str, Queue], now: float) -> set[str]:
        """The free queues to ask for: those planned for this worker, and those that another was slow to take."""
        free = self._membership.free(plan.keys() & wanted.keys() - self._owned.keys())
        self._free_since = {name: self._free_since.get(name, now) for name in free}
        mine = {name for name in free if plan[name] == self._membership.token}
        overdue = {name for name in free - mine if now > self._free_since[name] + _PATIENCE}
        self._kept_until |= dict.fromkeys(overdue, now + self._settings.lease)
        return mine | overdue

    def _open(self, queue: Queue) -> None:
        self._owned[queue.name] = OwnedSerialQueue(
            queue.name,
            self._membership,
            self._loop,
            time_limit=self._settings.serial_lock_timeout,
            open_reader=partial(self._transport.open, queue, self._membership.lease),
            can_deliver=lambda: self._consumer.is_open,
            deliver=self._receive_under,
            on_quiet=self._waker.wake,
        )
        self._announce(queue.name, owned=True)

    def _give_up(self, names: set[str]) -> None:
        for name in names:
            if self._owned[name].close():
                del self._owned[name]
                self._kept_until.pop(name, None)
                self._announce(name, owned=False)

    def _announce(self, name: str, *, owned: bool) -> None:
        logger.info("%s the serial queue %r", "Took" if owned else "Gave up", name)
        signals.owner_changed.send(sender=name, hostname=self._consumer.hostname, owned=owned)


def _transport_for(app: App, store: Store, loop: Loop) -> SerialTransport:
    broker = app.connection_for_read()
    modules = {cls.__module__ for cls in type(broker.transport).__mro__}
    if "kombu.transport.pyamqp" in modules:
        return AmqpTransport(app, store.settings.lease)
    if "kombu.transport.redis" in modules and "kombu.transport.rediscluster" not in modules:
        if len(broker.alt) > 1 and broker.transport_cls != "sentinel":
            raise ConfigurationError("lockable_serial_queues needs one Redis broker, or Sentinel, not a failover list")
        return RedisTransport(app, store)
    if "kombu.transport.memory" in modules:
        return MemoryTransport(app, loop)
    raise ConfigurationError(
        f"lockable_serial_queues needs Redis or RabbitMQ as the broker, not {broker.transport_cls!r}; "
        "a concurrency_key keeps order on any broker"
    )
