"""The bootsteps. They check the app, build our side of a worker, and start and stop that with Celery's consumer."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from time import monotonic, sleep
from typing import Any

from celery import bootsteps

from celery_lockable import runtime, threads
from celery_lockable.background.conversations import Repeater
from celery_lockable.calls import listed_limits
from celery_lockable.calls.cancel import cancel_known
from celery_lockable.calls.class_checks import check_for_workers, task_faults, task_warnings
from celery_lockable.compat import hooks, requests, shutdown
from celery_lockable.compat.pool import Pool
from celery_lockable.compat.private_parts import probe, probe_started
from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError
from celery_lockable.fork_gate import FOREIGN_CODE, guard_forks
from celery_lockable.model.header import GENERATION
from celery_lockable.model.task_class import guards_itself, is_lockable
from celery_lockable.scheduled_calls.migration import Migration, has_old_calls
from celery_lockable.scheduler import Scheduler
from celery_lockable.serial import SerialQueues
from celery_lockable.settings import Settings
from celery_lockable.store.commands import Service, ignore
from celery_lockable.store.lease import new_token
from celery_lockable.worker.dispatcher import Dispatcher
from celery_lockable.worker.lifecycle import Event
from celery_lockable.worker.spawn import equip, prepare_for_spawning
from celery_lockable.worker.watchdog import Watchdog
from celery_lockable.worker.worker import Worker

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
#: How long a cold shutdown waits for Redis.
_COLD_SECONDS = 1


class LockableStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """The consumer bootstep that adds this package to a worker.

    Celery calls ``stop`` and ``start`` around each broker reconnect, and ``shutdown`` once the pool is gone.
    """

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, parent: Any, **kwargs: object) -> None:
        super().__init__(parent, **kwargs)
        app = parent.app
        self._has_started = self._is_guarding = self._is_stopping = False
        runtime.forget(app)  # something may have read the settings before they were all set
        settings = runtime.settings_for(app)
        self.enabled = settings.enabled
        if self.enabled:
            probe(parent)
            self.enabled = _check_worker(app, Pool(parent), settings)
        if not self.enabled:
            prepare_for_spawning(app, parent.hostname, lambda: False)  # the app's pickle must still omit a client
            return

        self._worker = worker = Worker(
            parent,
            on_held_up=lambda: self._dispatcher.on_held_up(),
            on_slow=lambda: self._taker.advance_soon(),
        )
        self._migration_looks = Repeater(lambda: migration.look(), worker.loop, worker.conversations)
        migration: Migration = Migration(
            app,
            lambda: worker.store,
            is_stopping=lambda: self._is_stopping,
            look_soon=self._migration_looks.run_soon,
            on_change=lambda: self._taker.check_in_soon(),
        )
        self._dispatcher: Dispatcher = Dispatcher(worker, migration, on_guarded_message=self._begin_guarding)
        self._taker, self._watchdog = self._dispatcher.taker, Watchdog(worker, self._dispatcher)
        consumer = worker.consumer
        if worker.has_redis:
            hooks.on_revoke(self._cancel)
        if settings.serial_queues:
            worker.serial = SerialQueues(
                app, consumer, worker.pool, worker.loop, self._dispatcher.receive_under, lambda: self._watchdog.is_hung
            )
            worker.serial.select(parent.controller)
        equip(app, consumer.hostname, consumer.sends_task_events)
        prepare_for_spawning(app, consumer.hostname, consumer.sends_task_events)
        consumer.prevent_reconnect_hangs()
        if parent.hub:
            consumer.around_connecting(self._connect)

    def start(self, parent: Any) -> None:
        worker = self._worker
        if not self._has_started:
            probe_started(parent)
            self._has_started = True
            # These two cannot wait for the first guarded message: by then a result may be half read, or a slot lost.
            worker.pool.resume_partial_reads()
            requests.forget_internal_errors()
            if worker.pool.is_prefork:
                guard_forks()
            if worker.serial or any(map(is_lockable, worker.app.tasks.values())):
                self._begin_guarding()
            elif worker.has_redis:
                threads.start(threads.Role.LOOKOUT, self._look_out)
        worker.consumer.on_connected(is_expecting=lambda: bool(worker.conversations.unfinished))
        if worker.serial:
            worker.serial.start(parent.task_consumer)

    def info(self, parent: object) -> dict[str, object]:
        """Add our generation to ``inspect stats``, by which ``check`` tells this release's workers from older ones."""
        return {"lockable": {"generation": GENERATION}} if self.enabled else {}

    def register_with_event_loop(self, parent: object, hub: object) -> None:
        self._worker.loop.attach()

    def stop(self, parent: object) -> None:
        worker = self._worker
        if is_leaving := worker.consumer.is_leaving:
            worker.consumer.stop_fetching()  # or what is handed back could come straight here again
        self._dispatcher.close(reconnecting=not is_leaving)
        self._leave(is_final=False)
        if is_leaving:
            # Celery would now wait for the whole pool with its loop stopped, and each lock would wait with it.
            worker.loop.run_until(lambda: shutdown.is_cold() or not self._dispatcher.has_running(), worker.pool)

    def shutdown(self, parent: object) -> None:
        self._is_stopping = True
        self._dispatcher.close(reconnecting=False)
        self._dispatcher.has_running(final=True)
        self._finish_conversations()
        self._leave(is_final=True)
        self._finish_conversations()
        self._worker.loop.close()
        if self._worker.serial:
            self._worker.serial.shutdown()

    def _look_out(self) -> None:
        """In a worker that has no guarded task: ask Redis three times a lease whether it has work all the same.

        Usually a guarded message arrives first. But none comes if a queue's calls were left by a worker that has died.
        """
        worker, store = self._worker, self._worker.store
        while not (self._is_guarding or self._is_stopping):
            queues = worker.queue_names
            with suppress(Exception):  # an outage, most likely, which is no concern of this worker's tasks
                if store.run(Scheduler(store).needs_a_worker(worker.broker, queues)) or has_old_calls(store):
                    return worker.loop.post(self._begin_guarding)
            threads.sleep(worker.settings.lease / 3 if queues else 1)  # a worker that is starting has none yet

    def _begin_guarding(self) -> None:
        """Patch the pool and start the timers and the taker, once. Until then, the lookout is our only thread."""
        if self._is_guarding:
            return
        self._is_guarding = True
        self._worker.pool.patch()
        shutdown.note_interruptions()
        self._tick()
        self._watchdog.watch()
        if self._worker.has_redis:
            self._worker.conversations.time_a_round_trip()
            self._taker.start()
            self._migration_looks.run_soon()

    def _tick(self) -> None:
        self._worker.loop.later(_TICK_SECONDS, self._tick)
        self._watchdog.note_life()
        self._dispatcher.tell_all(Event.TICK)
        self._worker.prefetch.tick()
        self._taker.tick()
        self._worker.slow_redis.watch()  # a pool's thread does not say when it starts to wait for Redis

    def _cancel(self, task_ids: list[str]) -> None:
        """Cancel revoked calls in Redis too."""
        worker = self._worker
        cancel = partial(cancel_known, worker.app, worker.store, task_ids, new_token())
        worker.conversations.call_until_it_works(Service.ALL, cancel)

    def _leave(self, *, is_final: bool) -> None:
        conversations = self._worker.conversations
        with self._worker.loop.mutex:
            if self._taker.is_started and not conversations.is_redis_down:
                conversations.run(self._taker.leave(is_final=is_final), ignore, retry_in_outage=False)

    def _finish_conversations(self) -> None:
        """Wait a limited time for unfinished work and reports. Redis would take an unreported call for interrupted."""
        loop, conversations = self._worker.loop, self._worker.conversations
        deadline = monotonic() + (_COLD_SECONDS if shutdown.is_cold() else self._worker.settings.lease)
        loop.drain()
        conversations.stop_retrying_cancels()
        while monotonic() < deadline and (
            conversations.unfinished or conversations.callbacks.are_at_work or self._taker.has_reports
        ):
            sleep(0.005)
            loop.drain()

    def _connect(self, connect: Callable[[], object]) -> object:
        """Connect to the broker. On a reconnect with deliveries in hand, use a thread and keep the loop going.

        Celery stops its loop while it seeks the broker, so a task that ended meanwhile would keep its leases.
        """
        worker = self._worker
        if not (worker.consumer.is_reconnecting and self._dispatcher.deliveries):
            return connect()
        with ThreadPoolExecutor(1, "celery_lockable connecting") as thread:
            connected = thread.submit(FOREIGN_CODE.inside()(connect))
            connected.add_done_callback(lambda _: worker.loop.wake())
            worker.loop.run_until(connected.done, worker.pool)
            return connected.result()


class RateLimitCheck(bootsteps.Step):  # type: ignore[misc]
    """Refuses a task that has one of our limits in Celery's ``rate_limit`` option.

    It is a bootstep of the worker, as the consumer reads each ``rate_limit`` before it makes its own bootsteps.
    """

    def __init__(self, parent: Any, **kwargs: object) -> None:
        for task in filter(listed_limits.is_in_rate_limit, parent.app.tasks.values()):
            raise ConfigurationError(f"task {task.name}: {listed_limits.NOT_IN_RATE_LIMIT}")


def _check_worker(app: App, pool: Pool, settings: Settings) -> bool:
    """Return whether this worker can guard tasks. Raise if it cannot, and must."""
    needed = _check_tasks(app) or bool(settings.serial_queues)
    if pool.name == "eventlet" or os.name != "posix":
        if needed:
            raise ConfigurationError(
                "celery_lockable needs a POSIX system and the prefork, threads, gevent or solo pool"
            )
        return False
    if needed:
        runtime.store_for(app)
    if settings.serial_queues and settings.serial_lock_timeout and not pool.is_prefork:
        when = " unless the task yields" if pool.is_green else ""
        logger.warning("The %s pool cannot enforce lockable_serial_lock_timeout%s; prefork can", pool.name, when)
    return True


def _check_tasks(app: App) -> bool:
    """Check each task's options, and log its faults. Return whether any task's class asks to be guarded."""
    for fault in task_faults(app):
        logger.error("%s", fault)
    for warning in task_warnings(app):
        logger.warning("%s", warning)
    tasks = list(filter(is_lockable, app.tasks.values()))
    for task in tasks:
        check_for_workers(task)
    return any(map(guards_itself, tasks))
