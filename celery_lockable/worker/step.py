"""The bootstep. It builds the worker's parts, gives each its collaborators, and ties them to the consumer's life."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from celery import bootsteps

from celery_lockable import events, runtime
from celery_lockable.compat import shutdown
from celery_lockable.compat.consumer import Consumer
from celery_lockable.compat.pool import Pool
from celery_lockable.compat.probe import probe, probe_started
from celery_lockable.errors import ConfigurationError
from celery_lockable.limits import lane, task_lock
from celery_lockable.store import native
from celery_lockable.worker.backlog import Backlogs
from celery_lockable.worker.checks import check_worker
from celery_lockable.worker.delivery import Delivery
from celery_lockable.worker.dispatcher import Dispatcher, Kind
from celery_lockable.worker.handoff import LocalHandoff
from celery_lockable.worker.loop import Loop
from celery_lockable.worker.recovery import LaneRecovery
from celery_lockable.worker.retries import BackendRetries, RedisRetries
from celery_lockable.worker.serial import SerialQueues
from celery_lockable.worker.watchdog import Watchdog


class LockableStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """Celery calls ``stop`` and ``start`` around each broker reconnect, and ``shutdown`` once the pool is gone."""

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, parent: Any, **kwargs: object) -> None:
        super().__init__(parent, **kwargs)
        app, self._parent, self._started = parent.app, parent, False
        runtime.forget(app)  # something may have read the settings before they were all set
        self._settings = settings = runtime.settings_for(app)
        self.enabled = settings.enabled
        if self.enabled:
            probe(parent)
            self._pool = pool = Pool(parent)
            self.enabled = check_worker(app, pool, settings)
        if not self.enabled:
            return

        store = partial(runtime.store_for, app)  # a worker without guarded tasks may have no Redis at all
        self._consumer, self._loop = consumer, loop = Consumer(parent), Loop(parent.hub)
        self._redis = redis = RedisRetries(loop, store)
        make_delivery = partial(
            Delivery, loop=loop, consumer=consumer, pool=pool, store=store, redis=redis, backend=BackendRetries(loop)
        )
        backlogs = Backlogs(app, settings.lease)
        handoff = LocalHandoff(app, consumer, pool, loop, lambda message: self._dispatcher.receive(message))
        kinds: list[Kind] = [
            partial(task_lock.for_message, is_reconnecting=lambda: consumer.is_reconnecting),
            partial(lane.for_message, hand_off=handoff.offer, on_ticket=backlogs.note_arrival),
        ]
        self._dispatcher = dispatcher = Dispatcher(app, consumer, loop, kinds, make_delivery)
        watchdog = Watchdog(dispatcher, pool, loop, settings.lease)
        self._threads = [watchdog.watch]
        with suppress(ConfigurationError):  # no Redis, so no lanes
            recovery = LaneRecovery(app, store(), loop, backlogs, lambda: consumer.is_open and not redis.is_down)
            self._threads.append(recovery.watch)
        self._serial = None
        if settings.serial_queues:
            self._serial = SerialQueues(app, consumer, pool, loop, dispatcher.receive_under, lambda: watchdog.is_hung)
            self._serial.select(parent.controller)

        events.follow_worker(app, consumer.hostname, consumer.sends_task_events)
        consumer.mend_reconnects()
        consumer.around_connecting(self._connect)

    def start(self, parent: object) -> None:
        if not self._started:
            probe_started(parent)
            self._started = True
            self._loop.start()
            for target in self._threads:
                native.start_thread(target)
        if self._serial:
            self._serial.start(self._parent.task_consumer)

    def register_with_event_loop(self, parent: object, hub: object) -> None:
        self._loop.attach()

    def stop(self, parent: object) -> None:
        leaving = self._consumer.is_leaving
        if leaving:
            self._consumer.stop_fetching()  # or what is handed back could come straight here again
        if self._serial:
            self._serial.stop()
        self._dispatcher.close(reconnecting=not leaving)
        if leaving:
            # Celery would now wait for the whole pool with its loop stopped, and each lock would wait with it.
            self._loop.run_until(lambda: shutdown.is_cold() or not self._dispatcher.has_running(), self._pool)

    def shutdown(self, parent: object) -> None:
        if self._serial:
            self._serial.stop()
        self._dispatcher.close()
        self._loop.close()
        self._dispatcher.has_running()
        self._redis.finish(0 if shutdown.is_cold() else self._settings.lease)
        if self._serial:
            self._serial.shutdown()

    def _connect(self, connect: Callable[[], object]) -> object:
        """Celery stops its loop while it seeks the broker, so a task that ended meanwhile would keep its leases."""
        busy = self._dispatcher.deliveries or self._redis.is_down
        if not (self._parent.hub and self._consumer.is_reconnecting and busy):
            return connect()
        with ThreadPoolExecutor(1) as thread:
            connected = thread.submit(connect)
            connected.add_done_callback(lambda _: self._loop.wake())
            self._loop.run_until(connected.done, self._pool)
            return connected.result()
