"""Describes a call that is being sent to its task lock and to the scheduler, and takes its message from Celery."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from celery_lockable.compat.types import App, Producer
from celery_lockable.model.header import HEADER, Header
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.store import Store


@dataclass
class Sending:
    """A call that is about to be sent."""

    app: App
    store: Store
    header: Header
    #: Celery's options for the call, over its task's ``expires`` and ``ignore_result``.
    options: Mapping[str, Any]
    #: The header of the attempt that this call retries, if that attempt had one.
    earlier: Header | None = None
    #: Whether the scheduler has stored the call, which then runs whatever becomes of any message.
    is_stored: bool = False

    @property
    def is_retry(self) -> bool:
        return bool(self.earlier or self.header.retries)

    def is_already_accepted(self) -> bool:
        """Whether the call goes on with accepted work, so that no limit may refuse it for lack of room.

        A retry does, and so do a workflow's later step and whatever a task sends through ``self.replace``.
        """
        is_replacement = bool(self.options.get("replaced_task_nesting"))
        return self.is_retry or is_replacement or continues_workflow(self.app, self.options)

    def tolerates_outage(self) -> bool:
        """Whether to send the call when Redis does not answer, and leave the checks to the worker."""
        return self.store.settings.on_redis_error == "publish" or self.is_already_accepted()


def continues_workflow(app: App, options: Mapping[str, Any]) -> bool:
    """Whether Celery is sending a workflow's next step. An error here would fail the task that has just ended."""
    running = ("parent_id" in options or "task_id" in options) and app.current_worker_task
    if not running:
        return False
    chord_body_id = ((running.request.chord or {}).get("options") or {}).get("task_id")
    is_chord_body = bool(chord_body_id) and chord_body_id == options.get("task_id")
    return is_chord_body or options.get("parent_id") == running.request.id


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
