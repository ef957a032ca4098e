"""``Hash`` and ``SortedSet``, which differ from each other in their values and their order."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import ItemsView, Iterable, Iterator, Mapping, MutableMapping, ValuesView
from decimal import Decimal
from typing import Any

from celery_lockable import values
from celery_lockable.errors import ConfigurationError
from celery_lockable.objects.codec import JSON, Member
from celery_lockable.objects.shared_object import SerializedObject, in_batches, inclusive, several
from celery_lockable.store.commands import Argument, Words

_MISSING = object()


class _Items(ItemsView[object, object]):
    """A mapping's ``items()``, read in pages and not key by key."""

    _mapping: _SharedMapping

    def __iter__(self) -> Iterator[tuple[object, object]]:
        return self._mapping._pairs()


class _Values(ValuesView[object]):
    """A mapping's ``values()``, read in pages and not key by key."""

    _mapping: _SharedMapping

    def __iter__(self) -> Iterator[object]:
        return (value for _, value in self._mapping._pairs())

    def __contains__(self, value: object) -> bool:
        return value in iter(self)


class _SharedMapping(SerializedObject, MutableMapping[Member, Any]):
    """The base of ``Hash`` and ``SortedSet``. Each names its Redis commands, and encodes its keys and values."""

    _GET: str
    _SET: str
    _SET_IF_NEW: tuple[str, ...]
    _REMOVE: str

    @abstractmethod
    def _dump_key(self, key: object) -> bytes: ...

    @abstractmethod
    def _dump_pair(self, key: object, value: object) -> tuple[Argument, Argument]: ...

    @abstractmethod
    def _load_value(self, data: bytes) -> object: ...

    @abstractmethod
    def _pairs(self) -> Iterator[tuple[object, object]]: ...

    def __iter__(self) -> Iterator[Member]:
        return (key for key, _ in self._pairs())

    def __getitem__(self, key: object) -> Any:
        data = self._read(self._GET.lower(), self._dump_key(key))
        if data is None:
            raise KeyError(key)
        return self._load_value(data)

    def __setitem__(self, key: object, value: object) -> None:
        self._write((self._SET, *self._dump_pair(key, value)))

    def __delitem__(self, key: object) -> None:
        if not self._write((self._REMOVE, self._dump_key(key)))[0]:
            raise KeyError(key)

    def items(self) -> ItemsView[Member, Any]:
        return _Items(self)

    def values(self) -> ValuesView[Any]:
        return _Values(self)

    def pop(self, key: object, default: object = _MISSING) -> Any:
        field = self._dump_key(key)
        data, _ = self._write((self._GET, field), (self._REMOVE, field))
        if data is None and default is _MISSING:
            raise KeyError(key)
        return default if data is None else self._load_value(data)

    def setdefault(self, key: object, default: object = None) -> Any:
        _, data = self._write((*self._SET_IF_NEW, *self._dump_pair(key, default)), (self._GET, self._dump_key(key)))
        return self._load_value(data)

    def update(self, other: Any = (), /, **more: object) -> None:
        self._write(*self._setting(other), *self._setting(more))

    def replace(self, other: Mapping[Member, object] | Iterable[tuple[object, object]]) -> None:
        """Replace all the items with those of ``other``."""
        self._write(("DEL",), *self._setting(other))

    def _setting(self, other: Any) -> list[Words]:
        pairs = other.items() if isinstance(other, Mapping) else dict(several(other)).items()
        return in_batches(self._SET, [part for key, value in pairs for part in self._dump_pair(key, value)])


class Hash(_SharedMapping):
    """A mapping, in no order. Its keys are JSON, whatever serializes its values."""

    _kind = "hash"
    _GET, _SET, _SET_IF_NEW, _REMOVE = "HGET", "HSET", ("HSETNX",), "HDEL"

    def __len__(self) -> int:
        return int(self._read("hlen"))

    def __contains__(self, key: object) -> bool:
        return bool(self._read("hexists", self._dump_key(key)))

    def get_many(self, keys: Iterable[object]) -> dict[Member, Any]:
        """Read several keys in one command, and return those that are present, with their values."""
        keys = list(several(keys))
        found = self._read("hmget", [self._dump_key(key) for key in keys]) if keys else []
        return {key: self._load_value(data) for key, data in zip(keys, found, strict=True) if data is not None}

    def increment(self, key: object, by: float | Decimal | str = 1) -> Any:
        """Add to a value, which starts at 0, as Python would. Return the sum."""
        step, field = values.step(by, "by"), self._dump_key(key)
        for_redis = str(int(step)) if isinstance(step, int) and self._codec == JSON else ""
        added, data = self._run("objects/hash_add", field, for_redis)
        while not added:
            value = self._load_value(data) if data else 0
            try:
                total = value + (Decimal(by) if isinstance(by, str) and isinstance(value, Decimal) else step)
            except TypeError:
                raise ConfigurationError(
                    f"cannot add {by!r} to the {type(value).__name__} at {values.shown(key)}"
                ) from None
            added, data = self._run("objects/hash_add", field, "", data, self._codec.dump(total))
        return self._load_value(data)

    def popitem(self) -> tuple[Member, Any]:
        absent = object()
        while (key := next(iter(self), absent)) is not absent:
            if (value := self.pop(key, absent)) is not absent:  # else another process was first
                return key, value
        raise KeyError(f"popitem from the empty {self!r}")

    def _dump_key(self, key: object) -> bytes:
        return JSON.dump_member(key)

    def _dump_pair(self, key: object, value: object) -> tuple[Argument, Argument]:
        return self._dump_key(key), self._codec.dump(value)

    def _load_value(self, data: bytes) -> Any:
        return self._codec.load(data)

    def _pairs(self) -> Iterator[tuple[object, object]]:
        return ((JSON.load_member(key), self._load_value(data)) for key, data in self._scanned("hscan"))


class SortedSet(_SharedMapping):
    """A mapping from member to score, a float, from the lowest score up."""

    _kind = "sorted-set"
    _GET, _SET, _SET_IF_NEW, _REMOVE = "ZSCORE", "ZADD", ("ZADD", "NX"), "ZREM"

    def __len__(self) -> int:
        return int(self._read("zcard"))

    def __reversed__(self) -> Iterator[Member]:
        return map(self._codec.load_member, self._ranked("zrevrange"))

    def increment(self, member: object, by: float = 1) -> float:
        """Add to a score, which starts at 0. Return the new score."""
        return float(self._write(("ZINCRBY", values.real(by, "by"), self._dump_key(member)))[0])

    def rank(self, member: object, *, reverse: bool = False) -> int:
        """The member's position, from 0. A missing member is a ``KeyError``."""
        rank = self._read("zrevrank" if values.flag(reverse, "reverse") else "zrank", self._dump_key(member))
        if rank is None:
            raise KeyError(member)
        return int(rank)

    def range_by_rank(
        self, start: int | None = None, stop: int | None = None, *, reverse: bool = False
    ) -> list[tuple[Member, float]]:
        """Members with their scores, as the slice ``[start:stop]`` of the order."""
        start, stop = (None if rank is None else values.whole(rank, "a rank") for rank in (start, stop))
        method = "zrevrange" if values.flag(reverse, "reverse") else "zrange"
        return list(self._load_pairs(self._read(method, *inclusive(start, stop), withscores=True)))

    def range_by_score(
        self, low: float = -math.inf, high: float = math.inf, *, reverse: bool = False, limit: int | None = None
    ) -> list[tuple[Member, float]]:
        """Members with scores from ``low`` to ``high``, both included; the first ``limit`` of them."""
        method, ends = "zrangebyscore", [values.real(low, "low"), values.real(high, "high")]
        if values.flag(reverse, "reverse"):
            method, ends = "zrevrangebyscore", ends[::-1]
        most = -1 if limit is None else values.count(limit, "limit")
        return list(self._load_pairs(self._read(method, *ends, start=0, num=most, withscores=True)))

    def popitem(self) -> tuple[Member, float]:
        """Remove and return the last member, which has the highest score."""
        (popped,) = self._write(("ZPOPMAX",))
        if not popped:
            raise KeyError(f"popitem from the empty {self!r}")
        return next(self._load_pairs([popped]))

    def _dump_key(self, key: object) -> bytes:
        return self._codec.dump_member(key)

    def _dump_pair(self, key: object, value: object) -> tuple[Argument, Argument]:
        return values.real(value, "a score"), self._dump_key(key)

    def _load_value(self, data: bytes | float) -> float:
        return float(data)

    def _pairs(self) -> Iterator[tuple[object, object]]:
        return self._load_pairs(self._ranked("zrange", withscores=True))

    def _load_pairs(self, pairs: Iterable[tuple[bytes, float]]) -> Iterator[tuple[object, float]]:
        return ((self._codec.load_member(member), float(score)) for member, score in pairs)
