"""What this package uses of Celery's and kombu's objects, which have no type annotations of their own.

A user's real ``Celery`` must fit ``App`` also when the celery-types stubs describe it. So members are read-only
properties where they can be, and a method with many optional arguments is a property that holds a callable.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from datetime import tzinfo
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from celery.app.amqp import AMQP
    from celery.app.control import Control
    from celery.app.events import Events
    from celery.app.task import Context
    from celery.app.utils import Settings
    from celery.backends.base import Backend
    from celery.canvas import Signature
    from celery.loaders.base import BaseLoader
    from celery.result import AsyncResult as Result
    from kombu import Connection


class Message(Protocol):
    """A ``kombu.Message``."""

    headers: dict[str, Any]
    properties: dict[str, Any]
    delivery_info: dict[str, Any]
    body: bytes | str
    content_type: str
    content_encoding: str
    channel: object

    @property
    def payload(self) -> Any: ...
    @property
    def acknowledged(self) -> bool: ...
    def ack(self) -> None: ...
    def reject(self, requeue: bool = False) -> None: ...


class Producer(Protocol):
    """A ``kombu.Producer``, or a stand-in for one."""

    @property
    def connection(self) -> Any: ...
    def publish(self, body: Any, **options: Any) -> object: ...
    def maybe_declare(self, entity: object, retry: bool = False, **retry_policy: object) -> object: ...


class Task(Protocol):
    """A ``celery.Task``, which need not be a LockableTask."""

    name: str
    acks_late: bool

    @property
    def time_limit(self) -> float | None: ...
    @property
    def app(self) -> App: ...
    @property
    def backend(self) -> Backend: ...
    @property
    def request(self) -> Context: ...
    @property
    def run(self) -> Callable[..., object]: ...
    @property
    def Strategy(self) -> object: ...
    def AsyncResult(self, task_id: str, /) -> Result: ...
    @property
    def signature_from_request(self) -> Callable[..., Signature]: ...


class App(Protocol):
    """A ``celery.Celery``."""

    @property
    def main(self) -> str | None: ...
    @property
    def conf(self) -> Settings: ...
    @property
    def timezone(self) -> tzinfo: ...
    @property
    def loader(self) -> BaseLoader: ...
    @property
    def tasks(self) -> Mapping[str, Task]: ...
    @property
    def current_worker_task(self) -> Task | None: ...
    @property
    def amqp(self) -> AMQP: ...
    @property
    def control(self) -> Control: ...
    @property
    def events(self) -> Events: ...
    @property
    def backend(self) -> Backend: ...
    @property
    def backend_cls(self) -> object: ...
    @property
    def thread_oid(self) -> str: ...
    @property
    def AsyncResult(self) -> Callable[[str], Result]: ...
    @property
    def send_task(self) -> Callable[..., Result]: ...
    @property
    def producer_or_acquire(self) -> Callable[..., AbstractContextManager[Producer]]: ...
    @property
    def connection_for_read(self) -> Callable[..., Connection]: ...
    @property
    def connection_for_write(self) -> Callable[..., Connection]: ...
