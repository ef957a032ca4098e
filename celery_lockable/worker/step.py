"""The bootstep that ties the gate, lane recovery and serial queues to a consumer's life."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from celery import bootsteps
from celery.concurrency.thread import TaskPool as ThreadPool
from kombu.utils import functional

from celery_lockable import events, runtime
from celery_lockable.compat import shutdown
from celery_lockable.errors import ConfigurationError
from celery_lockable.store import native
from celery_lockable.worker import watchdog
from celery_lockable.worker.checks import check_worker
from celery_lockable.worker.dispatcher import Gate
from celery_lockable.worker.loop import Loop
from celery_lockable.worker.recovery import LaneRecovery
from celery_lockable.worker.serial import SerialQueues


class LockableStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """Celery calls ``stop`` and ``start`` around each broker reconnect, and ``shutdown`` once the pool is gone."""

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer: Any, **kwargs: Any) -> None:
        super().__init__(consumer, **kwargs)
        runtime.forget(consumer.app)  # something may have read them before they were all set
        settings = runtime.settings_for(consumer.app)
        self.enabled = settings.enabled and check_worker(consumer.app, consumer.pool, settings)
        if not self.enabled:
            return
        events.follow_worker(consumer.app, consumer.hostname, partial(_sends_task_events, consumer))
        self._loop = Loop(consumer.hub)
        self._gate = Gate(consumer, self._loop)
        self._serial = SerialQueues(self._gate) if settings.serial_queues else None
        self._recovery, self._started = None, False
        consumer.ensure_connected = partial(self._connect, consumer, consumer.ensure_connected)
        if consumer.pool.is_green:
            # gevent's patching imports this module before it replaces sleep. Each pause between tries to reach the
            # broker would stop every greenlet, and so hold the locks of tasks that are about to end.
            functional.sleep = time.sleep
        if consumer.pool.is_green or isinstance(consumer.pool, ThreadPool):
            # After a reconnect Celery calls this in a task's thread or greenlet, which then reads the loop's socket
            # and may wait for ever, with a guarded task in hand.
            restore = consumer._restore_prefetch_count_after_connection_restart
            consumer._restore_prefetch_count_after_connection_restart = partial(consumer.call_soon, restore)
        with suppress(ConfigurationError):  # no Redis, so no lanes
            self._recovery = LaneRecovery(self._gate)

    def start(self, consumer: Any) -> None:
        if not self._started:
            self._started = True
            self._loop.start()
            native.start_thread(partial(watchdog.watch, self._gate))
            if self._recovery:
                native.start_thread(self._recovery.watch)
        if self._serial:
            self._serial.start(consumer.task_consumer)

    def register_with_event_loop(self, consumer: Any, hub: Any) -> None:
        self._loop.attach()

    def stop(self, consumer: Any) -> None:
        leaving = consumer.blueprint.state == bootsteps.CLOSE
        if leaving and consumer.task_consumer:  # or what is handed back could come straight here again
            with suppress(*consumer.connection_errors, *consumer.channel_errors):
                consumer.task_consumer.cancel()
        if self._serial:
            self._serial.stop()
        self._gate.close(reconnecting=not leaving)
        if leaving:
            # Celery would now wait for the whole pool with its loop stopped, and each lock would wait with it.
            self._loop.run_until(lambda: shutdown.is_cold() or not self._gate.has_running(), consumer.pool)

    def shutdown(self, consumer: Any) -> None:
        if self._serial:
            self._serial.stop()
        self._gate.close()
        self._loop.close()
        self._gate.has_running()
        self._gate.outage.finish(0 if shutdown.is_cold() else self._gate.settings.lease)
        if self._serial:
            self._serial.shutdown()

    def _connect(self, consumer: Any, ensure_connected: Callable[[Any], Any], connection: Any) -> Any:
        """Celery stops its loop while it seeks the broker, so a task that ended meanwhile would keep its holds."""
        if not (consumer.hub and self._gate.reconnecting and (self._gate.deliveries or self._gate.outage.down)):
            return ensure_connected(connection)
        with ThreadPoolExecutor(1) as thread:
            connected = thread.submit(ensure_connected, connection)
            connected.add_done_callback(lambda _: self._loop.wake())
            self._loop.run_until(connected.done, consumer.pool)
            return connected.result()


def _sends_task_events(consumer: Any) -> bool:
    dispatcher = consumer.event_dispatcher
    if dispatcher is None:  # not yet connected, as when the pool's children were forked
        return bool(consumer.controller.task_events)
    return bool(dispatcher.enabled and (not dispatcher.groups or "task" in dispatcher.groups))
