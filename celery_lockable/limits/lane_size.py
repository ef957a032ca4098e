"""The limit on the size of a lane's message. Redis serves nobody else while a script copies one."""

from __future__ import annotations

from typing import Any

from celery_lockable.errors import ConfigurationError, LaneFull
from celery_lockable.model.header import HEADER, Header
from celery_lockable.model.parked import Parked
from celery_lockable.settings import Settings


class MessageTooLarge(ConfigurationError, LaneFull):
    """Users catch this as ConfigurationError. A worker treats it as it does a full lane, and fails the call."""


def check_size(settings: Settings, header: Header, message: Parked) -> None:
    """Only the body counts. Headers grow a little on the way, and a call that fitted must fit as a retry too."""
    assert header.lane is not None
    if len(message.body) > (most := settings.lane_max_message_bytes):
        raise MessageTooLarge(
            f"this call of {header.task} is {len(message.body):,} bytes, too large for the lane {header.lane.key!r}: "
            f"lockable_lane_max_message_bytes is {most:,}. Pass a reference to the data, or raise that setting."
        )


class SizeCheckingProducer:
    """Stands in for kombu's producer for a call that will join its lane later, so that its caller gets the error."""

    def __init__(self, settings: Settings, header: Header, producer: Any) -> None:
        self._settings, self._header, self._producer = settings, header, producer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def publish(self, body: Any, **options: Any) -> Any:
        if HEADER in (options.get("headers") or ()):  # the task-sent event has none
            check_size(self._settings, self._header, Parked.from_publish(body, options))
        return self._producer.publish(body, **options)
