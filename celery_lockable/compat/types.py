"""What this package uses of Celery's and kombu's objects, which have no type annotations of their own."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol


class Message(Protocol):
    """A ``kombu.Message``."""

    headers: dict[str, Any]
    properties: dict[str, Any]
    delivery_info: dict[str, Any]
    body: bytes | str
    content_type: str
    content_encoding: str

    @property
    def payload(self) -> Any: ...
    @property
    def acknowledged(self) -> bool: ...
    def ack(self) -> None: ...
    def reject(self, requeue: bool = False) -> None: ...


class Producer(Protocol):
    """A ``kombu.Producer``, or a stand-in for one."""

    def publish(self, body: Any, **options: Any) -> object: ...
    def maybe_declare(self, entity: object, retry: bool = False, **retry_policy: object) -> object: ...


class Task(Protocol):
    """A ``celery.Task``, which need not be a LockableTask."""

    name: str
    acks_late: bool

    def __getattr__(self, name: str) -> Any: ...


class App(Protocol):
    """A ``celery.Celery``."""

    @property
    def conf(self) -> Any: ...
    @property
    def tasks(self) -> Mapping[str, Task]: ...
    @property
    def amqp(self) -> Any: ...
    def producer_or_acquire(self, producer: Producer | None = None) -> AbstractContextManager[Producer]: ...
    def __getattr__(self, name: str) -> Any: ...
