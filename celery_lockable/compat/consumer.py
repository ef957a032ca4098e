"""Our hooks in Celery's consumer: where messages arrive from the broker, and where requests leave for the pool."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from celery import bootsteps
from celery.concurrency.thread import TaskPool as ThreadPool
from celery.utils.text import str_to_list
from kombu import Queue
from kombu.utils import functional

from celery_lockable.compat import shutdown
from celery_lockable.compat.requests import count_reserved
from celery_lockable.compat.types import App, Message

#: How long a loop without a hub may block on the broker while one of our threads is about to wake it.
_SHORT_WAIT = 0.01
#: A message may still be on its way to a consumer that was cancelled, so this many old tags are remembered.
_OLD_TAGS = 5000


def _unless_terminating(set_prefetch: Callable[..., object], **options: object) -> None:
    """Set the prefetch, except in a cold shutdown, whose signal handler can garble the connection so no reply comes."""
    if not shutdown.is_cold():
        set_prefetch(**options)


class Consumer:
    """Wraps Celery's consumer, which Celery closes and opens again around each broker reconnect."""

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        self._handler: Callable[[Message], object] | None = None
        #: Celery's own way of giving a request that is due to the pool.
        self.to_pool: Callable[[object], None] = consumer.on_task_request
        self.hostname: str = consumer.hostname
        #: "amqp", "redis", "sqs" and so on.
        self.broker_type: str = consumer.conninfo.transport.driver_type
        #: Whether Celery decides to fetch by counting its reserved requests, and not by its prefetch.
        self.fetches_only_when_idle = bool(consumer.app.conf.get("worker_disable_prefetch"))
        self.is_reconnecting = False
        #: Whether the broker fixes a consumer's prefetch as it subscribes, as RabbitMQ 4 and quorum queues do.
        self.has_fixed_window = False
        self.runs_taken_calls: Callable[[], bool] = lambda: False
        self._old_tags: dict[str, str] = {}
        self._unknown_to_celery: set[object] = set()

    def on_connected(self, is_expecting: Callable[[], bool]) -> None:
        """Install the hooks that each new broker connection needs.

        ``is_expecting`` says whether an answer is on its way, after which more messages may be fetched.
        """
        consumer, connection = self._consumer, self._consumer.connection
        self._old_tags.clear()
        if self.broker_type == "amqp":
            self.has_fixed_window = not getattr(consumer, "qos_global", not connection.qos_semantics_matches_spec)
        if consumer.hub is None and self.broker_type in ("amqp", "redis"):
            drain = connection.drain_events
            connection.drain_events = lambda timeout=None: drain(timeout=_SHORT_WAIT if is_expecting() else timeout)
            consumer.qos.callback = partial(_unless_terminating, consumer.qos.callback)
        if self.fetches_only_when_idle and self.broker_type == "redis":
            qos = consumer.task_consumer.channel.qos
            qos.can_consume = partial(self._can_consume, qos.can_consume)

    def _can_consume(self, celery_agrees: Callable[[], bool]) -> bool:
        size = self._consumer.controller.max_concurrency or self._consumer.pool.num_processes
        # Calls from Redis could fill every slot for ever, so one message is fetched to take turns with them.
        return count_reserved() + len(self._unknown_to_celery) < size + self.runs_taken_calls() and celery_agrees()

    def count_as_reserved(self) -> Callable[[], None]:
        """Count a message that has no request yet as reserved. Return an undo function, which is safe to call twice."""
        self._unknown_to_celery.add(mark := object())
        return partial(self._unknown_to_celery.discard, mark)

    def intercept(self, on_message: Callable[[Message], None], on_due: Callable[[object], None]) -> None:
        """Send each message to ``on_message``, and each request that is due and within its rate limit to ``on_due``."""
        create_handler = self._consumer.create_task_handler

        def open_consumer(*args: object, **kwargs: object) -> Callable[[Message], None]:
            self._handler, self.is_reconnecting = create_handler(*args, **kwargs), False
            return on_message

        self._consumer.create_task_handler, self._consumer.on_task_request = open_consumer, on_due

    def to_celery(self, message: Message) -> None:
        """Give Celery the message, to make a request and keep it until it is due. A closed consumer ignores it."""
        if self._handler:
            self._handler(message)

    @property
    def is_open(self) -> bool:
        return self._handler is not None

    @property
    def is_leaving(self) -> bool:
        """In a bootstep's ``stop``: whether the worker is shutting down, and not just reconnecting."""
        return bool(self._consumer.blueprint.state == bootsteps.CLOSE)

    def close(self, *, reconnecting: bool) -> None:
        self._handler, self.is_reconnecting = None, reconnecting

    def stop_fetching(self) -> None:
        if self._consumer.task_consumer:
            with suppress(*self._consumer.connection_errors, *self._consumer.channel_errors):
                self._consumer.task_consumer.cancel()

    def raise_prefetch(self) -> Callable[[], None]:
        """Let the worker fetch one more message. Return what undoes that."""
        qos = self._consumer.qos
        qos.increment_eventually()
        lower: Callable[[], None] = qos.decrement_eventually
        return lower

    @property
    def window(self) -> int:
        """The current prefetch count."""
        return int(self._consumer.qos.value)

    def count_rate_limited(self) -> int:
        """How many requests wait for their task's ``rate_limit``."""
        return sum(len(bucket.contents) for bucket in self._consumer.task_buckets.values() if bucket)

    def renew_window(self) -> None:
        """Subscribe anew. The messages in hand stay with this worker, but no longer count against its prefetch.

        The new subscription comes first, or an auto-delete queue would go. Nothing here waits for the broker. If the
        connection is broken, Celery finds that out at its next read, and subscribes again on a new one.
        """
        tasks = self._consumer.task_consumer
        with suppress(*self._consumer.connection_errors, *self._consumer.channel_errors):
            for queue in tasks.queues:
                if old := tasks._active_tags.get(queue.name):
                    queue.consume(tasks._add_tag(queue), tasks._receive_callback, no_ack=queue.no_ack, nowait=True)
                    tasks.channel.basic_cancel(old, nowait=True)
                    self._old_tags[old] = queue.name
        while len(self._old_tags) > _OLD_TAGS:
            del self._old_tags[oldest := next(iter(self._old_tags))]
            tasks.channel.callbacks.pop(oldest, None)

    def wait_for_rate_limit(self, task: str) -> tuple[float, float]:
        """The seconds until the task's ``rate_limit`` lets another request through, and the gap between two."""
        bucket = self._consumer.task_buckets.get(task)
        if not bucket or self._consumer.disable_rate_limits:
            return 0, 0
        return bucket.expected_time(1) + len(bucket.contents) / bucket.fill_rate, 1 / bucket.fill_rate

    @property
    def queue_names(self) -> list[str]:
        return list(getattr(self._consumer.task_consumer, "_active_tags", ()))

    def consumes(self, queue: str) -> bool:
        return queue in getattr(self._consumer.task_consumer, "_active_tags", ())

    def queue_of(self, message: Message) -> str | None:
        """The queue that a message came from, if the broker says."""
        if not (tag := message.delivery_info.get("consumer_tag", "")):
            return None
        queues = {tag: name for name, tag in self._consumer.task_consumer._active_tags.items()}
        return queues.get(tag) or self._old_tags.get(tag)

    def sends_task_events(self) -> bool:
        dispatcher = self._consumer.event_dispatcher
        if dispatcher is None:  # not yet connected, as when the pool's children were forked
            return bool(self._consumer.controller.task_events)
        return bool(dispatcher.enabled and (not dispatcher.groups or "task" in dispatcher.groups))

    def around_connecting(self, wrapper: Callable[[Callable[[], object]], object]) -> None:
        """Have ``wrapper`` make each call that blocks until the broker is reached."""
        connect = self._consumer.ensure_connected
        self._consumer.ensure_connected = lambda connection: wrapper(partial(connect, connection))

    def prevent_reconnect_hangs(self) -> None:
        """Fix two hangs around a broker reconnect, each of which would leave a guarded task holding its leases."""
        consumer = self._consumer
        if consumer.pool.is_green:
            # gevent's patching imports this module before it replaces sleep. Each pause between tries to reach the
            # broker would stop every greenlet, including those of tasks that are about to end.
            functional.sleep = time.sleep
        if consumer.pool.is_green or isinstance(consumer.pool, ThreadPool):
            # Celery calls this in a task's thread or greenlet, which then reads the loop's socket and may hang.
            restore = consumer._restore_prefetch_count_after_connection_restart
            consumer._restore_prefetch_count_after_connection_restart = partial(consumer.call_soon, restore)


def note_options(instance: Any, options: dict[str, object], **_: object) -> None:
    """On ``celeryd_init``: keep ``-Q`` and ``-X``, which Celery does not."""
    instance._lockable_queue_options = (options.get("queues"), options.get("exclude_queues"))


def may_add_queue(app: App, worker: object, name: str) -> bool:
    """Whether the worker may also consume this queue: not if it was given an exact list, or told to leave it out."""
    included, excluded = getattr(worker, "_lockable_queue_options", (None, None))
    if included or (app.amqp.queues._consume_from is not None and not excluded):
        return False
    return name not in (str_to_list(excluded) or ())


def divert(consumer: Any, on_consume: Callable[[Queue], bool], on_cancel: Callable[[str], None]) -> None:
    """Make kombu's ``consumer`` read a queue only if ``on_consume`` returns False. It still lists and declares all."""
    consume, cancel = consumer._basic_consume, consumer.cancel_by_queue

    def basic_consume(queue: Queue, *args: object, **kwargs: object) -> object:
        return None if on_consume(queue) else consume(queue, *args, **kwargs)

    def cancel_by_queue(queue: Queue | str) -> None:
        cancel(queue)
        on_cancel(getattr(queue, "name", queue))

    consumer._basic_consume, consumer.cancel_by_queue = basic_consume, cancel_by_queue
