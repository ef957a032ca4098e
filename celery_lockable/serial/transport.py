"""What an owned serial queue needs from a broker. Each kind of broker subclasses these two classes."""

from __future__ import annotations

import logging
from collections.abc import Callable

from kombu import Queue
from kombu.serialization import prepare_accept_content

from celery_lockable.compat.messages import LocalMessage
from celery_lockable.compat.types import App
from celery_lockable.store.lease import Lease

logger = logging.getLogger(__name__)


class QueueReader:
    """Fetches one queue's messages, for as long as this worker owns the queue."""

    def __init__(self, app: App, name: str, notify: Callable[[], None]) -> None:
        self._app, self._name, self._notify = app, name, notify
        #: Give this to each message as you make it. kombu keeps the first decoding, and never checks that again.
        self._accept = prepare_accept_content(app.conf.accept_content)
        #: Why the queue cannot be read, if it cannot. ``check`` shows it.
        self.fault: str | None = None

    def take(self) -> LocalMessage | None:
        """Return the next due message, a requeued one first. After None, call ``notify`` when there may be one."""
        raise NotImplementedError

    def close(self) -> bool:
        """Leave every unacknowledged message to the next owner. False means not yet: call again."""
        return True

    def _set_fault(self, reason: str | None) -> None:
        """Note why the queue cannot be read, or with None that it can. Each change is logged."""
        if reason and reason != self.fault:
            logger.error("Cannot read the serial queue %r, and will keep trying. %s", self._name, reason)
        elif self.fault and not reason:
            logger.info("The serial queue %r can be read again", self._name)
        self.fault = reason


class SerialTransport:
    """Opens readers of serial queues on one kind of broker."""

    def check(self, queue: Queue) -> None:
        """Raise ConfigurationError if this broker cannot serve the queue in order."""

    def open(self, queue: Queue, lease: Lease, notify: Callable[[], None]) -> QueueReader:
        raise NotImplementedError

    def stop(self) -> None:
        """End any thread that the readers share."""
