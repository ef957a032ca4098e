"""The ``lockable_*`` settings, read from Celery's configuration and checked."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, Any

from celery_lockable import values
from celery_lockable.errors import ConfigurationError
from celery_lockable.text import probably_meant

if TYPE_CHECKING:
    from celery.app.utils import Settings as CeleryConf


@dataclass(frozen=True)
class Settings:
    """One field for each setting, without its ``lockable_`` prefix. Durations are in seconds."""

    redis: object = field(default=None, repr=False)
    key_prefix: str = "lockable"
    lease: float = 30.0
    queued_period: float = 3600.0
    lane_max_length: int = 1_000_000
    lane_max_message_bytes: int = 16 * 1024 * 1024
    long_hold_warning: float = 3600.0
    serial_queues: tuple[str, ...] = ()
    serial_lock_timeout: float | None = None
    max_deliveries: int | None = None
    keep_failed: float | None = None
    on_redis_error: str = "raise"
    wait_for_replica: bool = True
    enabled: bool = True

    def is_serial(self, queue: str) -> bool:
        return any(queue == pattern or fnmatchcase(queue, pattern) for pattern in self.serial_queues)


def _prefix(value: object, name: str) -> str:
    prefix = values.key(value, name).strip().removesuffix(":")
    if not prefix or "{}" in prefix:
        raise ConfigurationError(f"{name} must not be empty or contain '{{}}', not {value!r}")
    return prefix


_positive = partial(values.seconds, least=0.001)

_READERS: dict[str, Callable[[object, str], object]] = {
    "redis": lambda value, name: value,  # checked where it becomes a client
    "key_prefix": _prefix,
    "lease": partial(values.seconds, least=values.MIN_LEASE),
    "queued_period": _positive,
    "lane_max_length": values.count,
    "lane_max_message_bytes": values.count,
    "long_hold_warning": _positive,
    "serial_queues": values.names,
    "serial_lock_timeout": _positive,
    "max_deliveries": values.count,
    "keep_failed": values.seconds,
    "on_redis_error": partial(values.choice, choices=("raise", "publish")),
    "wait_for_replica": values.flag,
    "enabled": values.flag,
}
_FULL_NAMES = [f"lockable_{name}" for name in _READERS]


def read_settings(conf: CeleryConf) -> Settings:
    """Read a Celery ``app.conf``. ``None`` or a blank string, as an unset variable gives, is the default."""
    found: dict[str, Any] = {}
    for written, name, value in _entries(conf):
        if name not in _READERS:
            close = probably_meant(name, _READERS)
            hint = f"did you mean lockable_{close}?" if close else "see the settings reference"
            raise ConfigurationError(f"{written} is not a setting of celery_lockable; {hint}")
        if name not in found:
            unset = value is None or (isinstance(value, str) and not value.strip())
            found[name] = None if unset else _READERS[name](value, written)
    return Settings(**{name: value for name, value in found.items() if value is not None})


def _entries(conf: CeleryConf) -> Iterator[tuple[str, str, object]]:
    """Yield each of our settings as (name as written, name without prefixes, value). Of two, the first wins."""
    conf.get("broker_url")  # Celery loads its configuration on the first read
    namespace = re.compile(rf"^(?:{re.escape(conf.prefix or 'celery_')}|celery_)", re.IGNORECASE)
    for source in conf.maps:
        for written in list(source):
            name = namespace.sub("", str(written).strip()).lower()
            if name.startswith("lockable_"):
                yield written, name.removeprefix("lockable_"), source[written]
            elif name.startswith("lo") and (close := probably_meant(name, _FULL_NAMES, 0.88)):
                raise ConfigurationError(f"{written} is not a setting of celery_lockable; did you mean {close}?")
