"""What every shared object has: a name, a Redis, an expiry, and one way to read and one to write."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import SupportsIndex, TypeVar

from celery_lockable import runtime, values
from celery_lockable.errors import ConfigurationError
from celery_lockable.objects.codec import Codec
from celery_lockable.store import Store
from celery_lockable.store.cluster import Cluster, for_cluster
from celery_lockable.store.commands import Argument, Reply, Words
from celery_lockable.store.failures import translating_errors
from celery_lockable.store.lease import millis
from celery_lockable.store.scripts import script

#: A duration from each write, a moment, or a function that gives either at each write.
Expiry = values.Duration | datetime | Callable[[], values.Duration | datetime] | None

#: How many items are read in one round trip, and written in one command. It is even, to keep pairs together.
PAGE = 1000

_T = TypeVar("_T")


def _expiry_command(expire: Expiry) -> tuple[str, int]:
    if expire is None:
        return "", 0
    if not isinstance(expire, datetime):
        return "PEXPIRE", millis(values.seconds(expire, "expire", least=0.001))
    if expire.utcoffset() is None:
        raise ConfigurationError(f"expire={expire} has no time zone, so it names no one moment")
    return "PEXPIREAT", millis(expire.timestamp())


def in_batches(command: str, arguments: Sequence[Argument]) -> list[Words]:
    return [(command, *arguments[start : start + PAGE]) for start in range(0, len(arguments), PAGE)]


def several(items: Iterable[_T]) -> Iterable[_T]:
    """Refuse one string where many items are meant, rather than store its letters."""
    if isinstance(items, (str, bytes)) or not isinstance(items, Iterable):
        raise ConfigurationError(f"expected several items, such as a list, not {values.shown(items)}")
    return items


def position(index: SupportsIndex) -> int:
    """An index, clamped to the range in which Lua's numbers are exact."""
    return max(-values.MAX_WHOLE, min(operator.index(index), values.MAX_WHOLE))


def inclusive(start: SupportsIndex | None, stop: SupportsIndex | None) -> tuple[int, int]:
    """The first and last position that Redis takes for Python's ``[start:stop]``."""
    if stop is not None and position(stop) == 0:
        return 1, 0
    return 0 if start is None else position(start), -1 if stop is None else position(stop) - 1


class SharedObject:
    """A handle to an object in Redis. It holds no data, is cheap to make, and is safe across threads and forks."""

    _kind: str
    _maxlength: int | None = None

    def __init__(self, name: str, *, expire: Expiry = None, redis: runtime.RedisSource | None = None) -> None:
        self.name = values.key(name, f"the name of a {type(self).__name__}")
        if not callable(expire):
            _expiry_command(expire)
        self._expire, self._redis = expire, redis

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    @property
    def key(self) -> str:
        """The object's key in Redis."""
        return self._store.keys.shared_object(self._kind, self.name)

    def exists(self) -> bool:
        """Whether anything is stored. An empty collection is not."""
        return bool(self._read("exists"))

    def ttl(self) -> float | None:
        """The seconds until it expires; None if it never does, or is not stored."""
        left = self._read("pttl")
        return left / 1000 if left >= 0 else None

    def clear(self) -> None:
        """Delete what is stored."""
        self._write(("DEL",))

    @property
    def _store(self) -> Store:
        return runtime.store_for(runtime.current_task_app(), self._redis)

    def _read(self, method: str, *args: object, **options: object) -> Reply:
        """Call a method of redis-py's client on the key."""
        with translating_errors():
            return getattr(self._store.server.client, method)(self.key, *args, **options)

    def _write(self, *commands: Words) -> list[Reply]:
        """Run commands, each given without the key, together with the trim and the expiry."""
        arguments = [part for command in commands for part in (len(command) - 1, *command)]
        replies: list[object] = self._run("objects/object_write", *arguments)
        return replies

    def _run(self, name: str, *args: Argument, other_keys: Sequence[str] = (), keep_expiry: bool = False) -> Reply:
        """Run a script that changes the object, with its expiry and maximum length.

        It may not be safe to run twice, so a lost reply is an error: the script has then run once or not at all.
        """
        expire = None if keep_expiry else self._expire() if callable(self._expire) else self._expire
        arguments = (*_expiry_command(expire), self._maxlength or "", *args)
        keys = (self.key, *other_keys)
        with translating_errors():
            client = self._store.server.client
            if type(client) is not Cluster:
                return client.execute_command("EVAL", script(name).text, len(keys), *keys, *arguments)
            # A Cluster client may repeat a command, unless it is told the node. It still follows redirections.
            (text, _), declared = for_cluster(name, keys)
            node = client.get_node_from_key(keys[0])
            return client.follow("EVAL", text, len(declared), *declared, *arguments, target_nodes=node)


class SerializedObject(SharedObject):
    """A shared object whose values go through a serializer."""

    def __init__(
        self, name: str, *, serializer: str = "json", expire: Expiry = None, redis: runtime.RedisSource | None = None
    ) -> None:
        super().__init__(name, expire=expire, redis=redis)
        self._codec = Codec.named(serializer)

    def _ranked(self, method: str, **options: object) -> Iterator[Reply]:
        """Each entry of a list or sorted set, in pages."""
        start = 0
        while True:
            page = self._read(method, start, start + PAGE - 1, **options)
            yield from page
            if len(page) < PAGE:
                return
            start += PAGE

    def _scanned(self, method: str) -> Iterator[tuple[bytes, Reply]]:
        """Each member of a set or hash, with its value if it has one, in pages."""
        cursor, seen = 0, set()
        while True:
            cursor, page = self._read(method, cursor, count=PAGE)
            for member, value in (page if isinstance(page, dict) else dict.fromkeys(page)).items():
                if member not in seen:  # a scan repeats members when Redis resizes its table
                    seen.add(member)
                    yield member, value
            if not cursor:
                return
