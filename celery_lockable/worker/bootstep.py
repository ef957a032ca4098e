"""The bootstep. It builds the worker's parts, connects them, and starts and stops them with the consumer."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from time import monotonic, sleep
from typing import Any

from celery import bootsteps

from celery_lockable import runtime, threads
from celery_lockable.background.conversations import Conversations
from celery_lockable.background.loop import Loop
from celery_lockable.background.repeater import Repeater
from celery_lockable.calls.cancel import cancel_known
from celery_lockable.compat import hooks, requests, shutdown
from celery_lockable.compat.consumer import Consumer
from celery_lockable.compat.pool import Pool
from celery_lockable.compat.private_parts import probe, probe_started
from celery_lockable.compat.types import App, Message
from celery_lockable.errors import ConfigurationError
from celery_lockable.fork_gate import FOREIGN_CODE, guard_forks
from celery_lockable.model.header import GENERATION
from celery_lockable.model.routes import broker_of
from celery_lockable.model.task_class import class_option, is_lockable
from celery_lockable.scheduled_calls.migration import Migration
from celery_lockable.serial import SerialQueues
from celery_lockable.store import Store
from celery_lockable.store.commands import ignore
from celery_lockable.store.lease import new_token
from celery_lockable.task_locks import joining, task_lock
from celery_lockable.worker.delivery import Delivery
from celery_lockable.worker.dispatcher import Dispatcher, Kind
from celery_lockable.worker.held_message import HeldMessage
from celery_lockable.worker.lifecycle import Event
from celery_lockable.worker.lookout import look_out
from celery_lockable.worker.prefetch import Prefetch
from celery_lockable.worker.publisher import Publisher
from celery_lockable.worker.scheduler_chores import SchedulerChores
from celery_lockable.worker.served_queues import ServedQueues
from celery_lockable.worker.slots import PoolSlots
from celery_lockable.worker.slow_redis import SlowRedisMonitor
from celery_lockable.worker.spawn import equip, prepare_for_spawning
from celery_lockable.worker.starter import Starter
from celery_lockable.worker.startup_checks import check_worker
from celery_lockable.worker.taker import Taker
from celery_lockable.worker.watchdog import Watchdog

_TICK_SECONDS = 0.5

#: The class options with which a task's calls go through the scheduler.
_SCHEDULED = ("concurrency_key", "run_limits", "debounce_period", "batch_arg")
#: How long a cold shutdown waits for Redis.
_COLD_SECONDS = 1


class LockableStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """The consumer bootstep that adds this package to a worker.

    Celery calls ``stop`` and ``start`` around each broker reconnect, and ``shutdown`` once the pool is gone.
    """

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, parent: Any, **kwargs: object) -> None:
        super().__init__(parent, **kwargs)
        app, self._parent = parent.app, parent
        self._has_started = self._is_guarding = self._is_stopping = False
        runtime.forget(app)  # something may have read the settings before they were all set
        self._settings = settings = runtime.settings_for(app)
        self.enabled = settings.enabled
        if self.enabled:
            probe(parent)
            self._pool = pool = Pool(parent)
            self.enabled = check_worker(app, pool, settings)
        if not self.enabled:
            prepare_for_spawning(app, parent.hostname, lambda: False)  # the app's pickle must still omit a client
            return

        self._store = store = cache(partial(runtime.store_for, app))  # a worker without guarded tasks may have no Redis
        self._consumer, self._loop = consumer, loop = Consumer(parent), Loop(parent.hub)
        self._conversations = conversations = Conversations(loop, store)
        self._prefetch = prefetch = Prefetch(consumer, pool, loop, settings.lease)
        slots, publisher = PoolSlots(pool, loop, conversations), Publisher(app)
        self._slow_redis = slow_redis = SlowRedisMonitor(
            pool, loop, conversations, slots, lambda: self._dispatcher.tell_all(Event.HELD_UP), self._advance
        )
        self._migration_looks = Repeater(lambda: self._migration.look(), loop, conversations)
        self._migration = Migration(
            app,
            store,
            is_stopping=lambda: self._is_stopping,
            look_soon=self._migration_looks.run_soon,
            on_change=self._check_in,
        )
        kinds: list[Kind] = [
            joining.for_message,
            partial(task_lock.for_message, is_reconnecting=lambda: consumer.is_reconnecting),
            self._migration.for_message,
        ]
        parts = partial(Delivery, loop=loop, pool=pool, store=store, conversations=conversations)
        self._dispatcher = dispatcher = Dispatcher(
            app,
            consumer,
            loop,
            kinds,
            hold=partial(
                HeldMessage,
                app=app,
                consumer=consumer,
                publisher=publisher,
                record_later=conversations.record_later,
                turns=self,
            ),
            make_delivery=partial(parts, slots=slots, prefetch=prefetch, slow_redis=slow_redis),
            producer=lambda: publisher.producer,
            on_guarded_message=self._begin_guarding,
            on_plain_request=slots.lend_if_needed,
            scheduler=lambda: self._taker,
        )
        self._watchdog = watchdog = Watchdog(dispatcher, pool, loop, settings.lease, self._send_old_reports)
        self._taker: Taker | None = None
        with suppress(ConfigurationError):  # no Redis, so no scheduler
            self._taker = self._make_taker(app, store(), publisher)
            hooks.on_revoke(
                lambda ids: conversations.cancel_later(partial(cancel_known, app, store(), ids, new_token()))
            )
        self._serial: SerialQueues | None = None
        if settings.serial_queues:
            self._serial = SerialQueues(app, consumer, pool, loop, dispatcher.receive_under, lambda: watchdog.is_hung)
            self._serial.select(parent.controller)

        equip(app, consumer.hostname, consumer.sends_task_events)
        prepare_for_spawning(app, consumer.hostname, consumer.sends_task_events)
        consumer.prevent_reconnect_hangs()
        consumer.around_connecting(self._connect)

    def start(self, parent: object) -> None:
        if not self._has_started:
            probe_started(parent)
            self._has_started = True
            # These two cannot wait for the first guarded message: by then a result may be half read, or a slot lost.
            self._pool.resume_partial_reads()
            requests.forget_internal_errors()
            if self._pool.is_prefork:
                guard_forks()
            if self._serial or any(map(is_lockable, self._parent.app.tasks.values())):
                self._begin_guarding()
            elif self._taker:
                threads.start(threads.Role.LOOKOUT, self._look_out)
        self._consumer.on_connected(is_expecting=lambda: bool(self._conversations.unfinished))
        if self._serial:
            self._serial.start(self._parent.task_consumer)

    def _look_out(self) -> None:
        def is_over() -> bool:
            return self._is_guarding or self._is_stopping

        look_out(self._store(), self._queues, is_over, partial(self._loop.post, self._begin_guarding))

    def _begin_guarding(self) -> None:
        """Patch the pool and start the timers and the taker, once. Until then, the lookout is our only thread."""
        if self._is_guarding:
            return
        self._is_guarding = True
        self._pool.announce_signals()
        self._pool.reap_in_turn()
        self._pool.reap_before_flushing()
        self._pool.read_before_resending()
        shutdown.note_interruptions()
        self._tick()
        self._watchdog.watch()
        if self._taker:
            self._conversations.time_a_round_trip()
            self._taker.start()
            self._migration_looks.run_soon()

    def info(self, parent: object) -> dict[str, object]:
        """Add our generation to ``inspect stats``, by which ``check`` tells this release's workers from older ones."""
        return {"lockable": {"generation": GENERATION}} if self.enabled else {}

    def register_with_event_loop(self, parent: object, hub: object) -> None:
        self._loop.attach()

    def stop(self, parent: object) -> None:
        leaving = self._consumer.is_leaving
        if leaving:
            self._consumer.stop_fetching()  # or what is handed back could come straight here again
        if self._serial:
            self._serial.stop()
        self._close(reconnecting=not leaving)
        self._leave(is_final=False)
        if leaving:
            # Celery would now wait for the whole pool with its loop stopped, and each lock would wait with it.
            self._loop.run_until(lambda: shutdown.is_cold() or not self._dispatcher.has_running(), self._pool)

    def shutdown(self, parent: object) -> None:
        self._is_stopping = True
        if self._serial:
            self._serial.stop()
        self._close(reconnecting=False)
        self._dispatcher.has_running(final=True)
        self._finish_conversations()
        self._leave(is_final=True)
        self._finish_conversations()
        self._loop.close()
        if self._serial:
            self._serial.shutdown()

    def _make_taker(self, app: App, store: Store, publisher: Publisher) -> Taker:
        consumer, conversations, dispatcher = self._consumer, self._conversations, self._dispatcher
        self._queues = ServedQueues(consumer, broker_of(app).name, lambda: self._serial.names if self._serial else ())
        starter = Starter(
            app,
            store,
            consumer,
            conversations,
            self._prefetch,
            publisher,
            deliver=dispatcher.receive_started,
            add_again=dispatcher.receive_forgotten,
        )
        taker: Taker = Taker(
            app,
            store,
            consumer,
            self._pool,
            self._loop,
            conversations,
            queues=self._queues,
            starter=starter,
            chores=SchedulerChores(
                app, store, conversations, lambda: publisher.producer, lambda: taker.check_in_soon()
            ),
            expects_calls=any(class_option(task, it) is not None for task in app.tasks.values() for it in _SCHEDULED),
            may_start=self._migration.may_start,
            on_wait=self._slow_redis.watch,
            stop_replaced=dispatcher.stop_replaced,
        )
        consumer.runs_taken_calls = lambda: taker.count_taken > 0
        return taker

    def queue_request(self, request: object, message: Message) -> bool:
        return self._taker is not None and self._taker.queue_request(request, message)

    def on_request_end(self, request: object) -> None:
        if self._taker:
            self._taker.on_request_end(request)

    def _send_old_reports(self) -> None:
        if self._taker:
            self._taker.send_old_reports()

    def _advance(self) -> None:
        if self._taker:
            self._taker.advance_soon()

    def _check_in(self) -> None:
        if self._taker:
            self._taker.check_in_soon()

    def _close(self, *, reconnecting: bool) -> None:
        with self._loop.mutex:
            if self._taker:
                self._taker.close()
            self._dispatcher.close(reconnecting=reconnecting)

    def _leave(self, *, is_final: bool) -> None:
        with self._loop.mutex:
            if self._taker and self._is_guarding and not self._conversations.is_redis_down:
                self._conversations.run(self._taker.leave(is_final=is_final), ignore, retry_in_outage=False)

    def _tick(self) -> None:
        self._loop.later(_TICK_SECONDS, self._tick)
        self._dispatcher.tick()
        self._prefetch.tick()
        if self._taker:
            self._taker.tick()
        self._slow_redis.watch()  # a pool's thread does not say when it starts to wait for Redis

    def _finish_conversations(self) -> None:
        """Wait a limited time for unfinished work and reports. Redis would take an unreported call for interrupted."""
        deadline = monotonic() + (_COLD_SECONDS if shutdown.is_cold() else self._settings.lease)
        self._loop.drain()
        self._conversations.stop_retrying_cancels()
        while (self._conversations.unfinished or (self._taker and self._taker.has_reports)) and monotonic() < deadline:
            sleep(0.005)
            self._loop.drain()

    def _connect(self, connect: Callable[[], object]) -> object:
        """Connect to the broker. On a reconnect with deliveries in hand, use a thread and keep the loop going.

        Celery stops its loop while it seeks the broker, so a task that ended meanwhile would keep its leases.
        """
        busy = self._dispatcher.deliveries
        if not (self._parent.hub and self._consumer.is_reconnecting and busy):
            return connect()
        with ThreadPoolExecutor(1, "celery_lockable connecting") as thread:
            connected = thread.submit(FOREIGN_CODE.inside()(connect))
            connected.add_done_callback(lambda _: self._loop.wake())
            self._loop.run_until(connected.done, self._pool)
            return connected.result()
