"""The gate: every message that a worker receives passes here, and a guarded one becomes a delivery."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from time import monotonic
from typing import TYPE_CHECKING, Any

from celery import signals
from kombu.serialization import prepare_accept_content

from celery_lockable import runtime
from celery_lockable.calls.options import guards_itself, is_lockable
from celery_lockable.model.header import CALL_OPTIONS, HEADER
from celery_lockable.model.message import fields_of
from celery_lockable.store import Store
from celery_lockable.worker.admission import Admission
from celery_lockable.worker.backend import BackendQueue
from celery_lockable.worker.backlog import Backlogs
from celery_lockable.worker.delivery import Delivery
from celery_lockable.worker.loop import Loop
from celery_lockable.worker.outage import OutageQueue

if TYPE_CHECKING:
    from celery_lockable.worker.serial.runner import Desk

_SWEEP_SECONDS = 0.5


class Gate:
    def __init__(self, consumer: Any, loop: Loop) -> None:
        self.consumer, self.app, self.loop = consumer, consumer.app, loop
        self.settings = runtime.settings_for(self.app)
        self.accept = prepare_accept_content(self.app.conf.accept_content)
        self.outage = OutageQueue(self.app, loop)
        self.backend, self.backlogs = BackendQueue(loop), Backlogs(self.app, self.settings.lease)
        self.deliveries: set[Delivery] = set()
        #: Celery's own handler of messages, while the consumer is running.
        self.to_celery: Callable[[Any], object] | None = None
        self.reconnecting = self.hung = False
        self.swept_at = monotonic()
        self.to_pool: Callable[[Any], object] = consumer.on_task_request
        self._create_handler = consumer.create_task_handler
        consumer.create_task_handler, consumer.on_task_request = self._open, self._on_request
        signals.task_received.connect(_bind_request, sender=consumer)
        loop.later(_SWEEP_SECONDS, self._sweep)

    @property
    def store(self) -> Store:
        return runtime.store_for(self.app)

    def receive(self, message: Any, desk: Desk | None = None) -> None:
        """``desk`` comes with a message from a serial queue."""
        fields = fields_of(message)
        guarded = self._is_guarded(message, fields)
        if not (guarded or desk):
            if self.to_celery:
                self.to_celery(message)
            return
        with self.loop.mutex:
            delivery = Delivery(self, message, desk)
            if self.to_celery is None:
                delivery.recall()
            elif not guarded:
                delivery.enter()
            elif not self.outage.run(Admission(self, delivery, fields).run):
                delivery.step_aside()

    def close(self, *, reconnecting: bool = False) -> None:
        """Celery has dropped the requests that it had not started, so hand them back."""
        with self.loop.mutex:
            self.to_celery, self.reconnecting = None, reconnecting
            for delivery in list(self.deliveries):
                self.loop.run(delivery.recall)

    def has_running(self) -> bool:
        """For a closed pool, which no longer reports the death of a child."""
        with self.loop.mutex:
            for delivery in list(self.deliveries):
                if delivery.job:
                    delivery.job.notice_death(final=self.loop.closed)
            return bool(self.deliveries)

    def _open(self, *args: Any, **kwargs: Any) -> Callable[[Any], None]:
        self.to_celery, self.reconnecting = self._create_handler(*args, **kwargs), False
        return self.receive

    def _is_guarded(self, message: Any, fields: Mapping[str, Any]) -> bool:
        name = fields.get("task")
        if not isinstance(name, str) or "id" not in fields:
            return False
        if HEADER in message.headers or not CALL_OPTIONS.isdisjoint(message.properties):
            return True
        task = self.app.tasks.get(name)
        return is_lockable(task) and guards_itself(task)

    def _on_request(self, request: Any) -> None:
        """Celery calls this once a request is due and within its rate limit."""
        if delivery := Delivery.of(request):
            with self.loop.mutex:
                delivery.due(request)
        else:
            self.to_pool(request)

    def _sweep(self) -> None:
        self.loop.later(_SWEEP_SECONDS, self._sweep)
        self.swept_at = monotonic()
        for delivery in list(self.deliveries):
            delivery.review()


def _bind_request(request: Any, **_: Any) -> None:
    if delivery := Delivery.of(request):
        delivery.bind(request)
