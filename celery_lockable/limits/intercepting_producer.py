"""Takes a call's finished message from Celery, just before kombu would publish it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from celery_lockable.compat.types import Producer
from celery_lockable.model.header import HEADER
from celery_lockable.model.stored_message import StoredMessage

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
