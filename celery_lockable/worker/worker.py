"""What all of a worker's calls share: Celery's consumer and pool, the loop, and the ways to Redis and the broker."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from celery_lockable import runtime
from celery_lockable.background.conversations import Conversations
from celery_lockable.background.loop import Loop
from celery_lockable.compat.consumer import Consumer
from celery_lockable.compat.pool import Pool
from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError
from celery_lockable.model.routes import broker_of
from celery_lockable.serial import SerialQueues
from celery_lockable.store import Store
from celery_lockable.worker.prefetch import Prefetch
from celery_lockable.worker.publisher import Publisher
from celery_lockable.worker.slots import PoolSlots, SlowRedisMonitor


class Worker:
    """The objects that a worker has one of. Making them starts no thread. ``SlowRedisMonitor`` has the callbacks."""

    def __init__(self, celerys_consumer: Any, on_held_up: Callable[[], None], on_slow: Callable[[], None]) -> None:
        self.app: App = celerys_consumer.app
        self.settings = runtime.settings_for(self.app)
        self.consumer, self.pool = Consumer(celerys_consumer), Pool(celerys_consumer)
        self.loop = Loop(celerys_consumer.hub)
        self.conversations = Conversations(self.loop, lambda: self.store, on_wait=lambda: self.slow_redis.watch())
        self.prefetch = Prefetch(self.consumer, self.pool, self.loop, self.settings.lease)
        self.slots = PoolSlots(self.pool, self.loop, self.conversations)
        self.slow_redis: SlowRedisMonitor = SlowRedisMonitor(self.slots, on_held_up, on_slow)
        self.publisher = Publisher(self.app)
        self.serial: SerialQueues | None = None
        #: The scheduler's name for this worker's broker.
        self.broker = broker_of(self.app).name
        try:
            self._store: Store | None = runtime.store_for(self.app)
        except ConfigurationError:  # a worker without guarded tasks needs no Redis
            self._store = None
        self.has_redis = self._store is not None

    @property
    def store(self) -> Store:
        """The worker's Redis. It raises ConfigurationError if there is none."""
        self._store = self._store or runtime.store_for(self.app)
        return self._store

    @property
    def queue_names(self) -> list[str]:
        """The broker's names for the queues that this worker serves."""
        return [*self.consumer.queue_names, *(self.serial.names if self.serial else ())]
