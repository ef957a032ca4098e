"""``Counter`` and ``Value``, which each keep one thing in Redis."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from kombu import compression as compressors

from celery_lockable.errors import ConfigurationError, LockableError
from celery_lockable.objects.shared_object import Expiry, SerializedObject, SharedObject
from celery_lockable.runtime import RedisSource
from celery_lockable.values import whole


class Amount(int):
    """A counter's new value, which can take back the change that led to it."""

    _undo: Callable[[], object] | None = None

    def undo(self) -> None:
        """Take the change back. Only the first call counts."""
        undo, self._undo = self._undo, None
        if undo:
            undo()

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


class Counter(SharedObject):
    """A whole number, which is ``start`` until it is changed."""

    _kind = "counter"

    def __init__(self, name: str, *, start: int = 0, expire: Expiry = None, redis: RedisSource | None = None) -> None:
        super().__init__(name, expire=expire, redis=redis)
        self._start = whole(start, "start")

    @property
    def value(self) -> int:
        return int(self._read("get") or self._start)

    def __int__(self) -> int:
        return self.value

    def increment(self, by: int = 1) -> int:
        """Add ``by``, and return the new value."""
        return int(self._run("objects/counter_add", whole(by, "by"), self._start, ""))

    def decrement(self, by: int = 1) -> int:
        """Subtract ``by``, and return the new value."""
        return self.increment(-whole(by, "by"))

    def increment_unless_over(self, limit: int, by: int = 1) -> int | None:
        """Add ``by`` and return the new value. If that would be over ``limit``, change nothing and return None."""
        by = whole(by, "by")
        value = self._run("objects/counter_add", by, self._start, whole(limit, "limit") - by)
        return None if value is None else int(value)

    def reset(self, value: int | None = None) -> None:
        """Go back to ``start``, or to ``value``."""
        self._write(("DEL",) if value is None else ("SET", whole(value, "value")))

    @contextmanager
    def incrementing(self, by: int = 1) -> Iterator[Amount]:
        """Increment and give the block the new value. An exception, or the value's ``undo()``, takes it back."""
        by = whole(by, "by")
        step = Amount(self.increment(by))
        # A counter that is gone stays gone. One that was begun again looks like the old one, so the undo changes it.
        step._undo = lambda: self._run("objects/counter_add", -by, "", "", keep_expiry=True)
        try:
            yield step
        except BaseException:
            step.undo()
            raise

    def decrementing(self, by: int = 1) -> AbstractContextManager[Amount]:
        return self.incrementing(-whole(by, "by"))


def _compressor(compression: str | bool | None) -> str | None:
    if not compression:
        return None
    name = "zlib" if compression is True else str(compression).strip().lower()
    try:
        compressors.get_encoder(name)
    except KeyError:
        raise ConfigurationError(
            f"compression must be True or one that kombu has, such as 'zlib', 'bzip2' or 'lzma', not {compression!r}"
        ) from None
    return name


class Value(SerializedObject):
    """One value of any type that the serializer takes. It is ``default`` while nothing is stored."""

    _kind = "value"

    def __init__(
        self,
        name: str,
        *,
        default: object = None,
        compression: str | bool | None = None,
        serializer: str = "json",
        expire: Expiry = None,
        redis: RedisSource | None = None,
    ) -> None:
        super().__init__(name, serializer=serializer, expire=expire, redis=redis)
        self._default, self._compression = default, _compressor(compression)

    @property
    def value(self) -> Any:
        data = self._read("get")
        if data is None:
            return copy.deepcopy(self._default) if isinstance(self._default, (list, dict, set)) else self._default
        if self._compression:
            try:
                data = compressors.decompress(data, self._compression)
            except Exception as error:  # each library has its own
                raise LockableError(f"{self!r} was not written with compression={self._compression!r}") from error
        return self._codec.load(data)

    @value.setter
    def value(self, value: Any) -> None:
        data = self._codec.dump(value)
        self._write(("SET", compressors.compress(data, self._compression)[0] if self._compression else data))
