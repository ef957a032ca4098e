"""``List``: a list in Redis."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, MutableSequence
from typing import Any

from celery_lockable import values
from celery_lockable.objects.shared_object import (
    PAGE,
    Expiry,
    SerializedObject,
    in_batches,
    inclusive,
    position,
    several,
)
from celery_lockable.runtime import RedisSource
from celery_lockable.store.lease import new_token


def _stride(part: slice) -> int:
    step = 1 if part.step is None else position(part.step)
    if not step:
        raise ValueError("slice step cannot be zero")
    return step


class List(SerializedObject, MutableSequence[Any]):
    """A list. With ``maxlength``, each write drops items from the front until that many are left."""

    _kind = "list"

    def __init__(
        self,
        name: str,
        *,
        maxlength: int | None = None,
        serializer: str = "json",
        expire: Expiry = None,
        redis: RedisSource | None = None,
    ) -> None:
        super().__init__(name, serializer=serializer, expire=expire, redis=redis)
        self._maxlength = None if maxlength is None else values.count(maxlength, "maxlength")

    def __len__(self) -> int:
        return int(self._read("llen"))

    def __iter__(self) -> Iterator[Any]:
        return map(self._codec.load, self._ranked("lrange"))

    def __reversed__(self) -> Iterator[Any]:
        for stop in range(len(self), 0, -PAGE):
            yield from reversed(self[max(stop - PAGE, 0) : stop])

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, (list, List)) else NotImplemented

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return self._codec.load(self._found(self._read("lindex", position(index))))
        step = _stride(index)
        if step > 0:
            first, last = inclusive(index.start, index.stop)
        else:
            first = 0 if index.stop is None else position(index.stop) + 1 or values.MAX_WHOLE
            last = -1 if index.start is None else position(index.start)
        return [self._codec.load(item) for item in self._read("lrange", first, last)[::step]]

    def __setitem__(self, index: int | slice, value: Any) -> None:
        if isinstance(index, slice):
            items = self._dump_all(value)
            if (size := self._splice(index, "set", *items)) is not None:
                raise ValueError(f"attempt to assign sequence of size {len(items)} to extended slice of size {size}")
        else:
            self._found(self._run("objects/list_item", position(index), "set", self._codec.dump(value)))

    def __delitem__(self, index: int | slice) -> None:
        if isinstance(index, slice):
            self._splice(index, "remove")
        else:
            self._take(index)

    def append(self, value: object) -> None:
        self.extend([value])

    def extend(self, values: Iterable[object]) -> None:
        self._write(*in_batches("RPUSH", self._dump_all(values)))

    def insert(self, index: int, value: object) -> None:
        if position(index) == 0:
            self._write(("LPUSH", self._codec.dump(value)))
        else:
            self[index:index] = [value]

    def pop(self, index: int = -1) -> Any:
        return self._codec.load(self._take(index))

    def remove(self, value: object) -> None:
        # Equal values can differ in their bytes, so Python finds the item. Another process may remove it first.
        while True:
            item = next((item for item in self._ranked("lrange") if self._codec.load(item) == value), None)
            if item is None:
                raise ValueError(f"{values.shown(value)} is not in {self!r}")
            if self._write(("LREM", 1, item))[0]:
                return

    def index(self, value: object, start: int = 0, stop: int | None = None) -> int:
        if (start, stop) != (0, None):
            start, stop, _ = slice(start, stop).indices(len(self))
        for index, item in enumerate(self):
            if index == stop:
                break
            if index >= start and item == value:
                return index
        raise ValueError(f"{values.shown(value)} is not in {self!r}")

    def reverse(self) -> None:
        self._run("objects/list_reverse")

    def replace(self, values: Iterable[object]) -> None:
        """Replace all the items with ``values``."""
        self._write(("DEL",), *in_batches("RPUSH", self._dump_all(values)))

    def _dump_all(self, values: Iterable[object]) -> list[bytes]:
        return [self._codec.dump(value) for value in several(values)]

    def _splice(self, part: slice, action: str, *items: bytes) -> object:
        start, stop = ("" if end is None else str(position(end)) for end in (part.start, part.stop))
        return self._run("objects/list_splice", start, stop, _stride(part), action, *items)

    def _take(self, index: int) -> bytes:
        return self._found(self._run("objects/list_item", position(index), "remove", new_token()))

    def _found(self, item: bytes | None) -> bytes:
        if item is None:
            raise IndexError(f"index out of range of {self!r}")
        return item
