"""``Counter``: a whole number in Redis."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from celery_lockable.objects.shared_object import Expiry, SharedObject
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
