"""Which queues a worker consumes, and keeping kombu's consumer away from some of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from celery.utils.text import str_to_list
from kombu import Queue

from celery_lockable.compat.types import App

NEEDS = [
    ("kombu", "Consumer._basic_consume"),
    ("kombu", "Consumer.cancel_by_queue"),
    ("celery.app.amqp", "Queues._consume_from"),
]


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
