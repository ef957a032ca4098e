"""``Set``: a set in Redis."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, MutableSet, Sequence
from collections.abc import Set as AbstractSet
from typing import TypeGuard

from redis.cluster import RedisCluster

from celery_lockable.objects.codec import Member
from celery_lockable.objects.shared_object import SerializedObject, in_batches, several
from celery_lockable.store.commands import Argument, Reply
from celery_lockable.store.failures import translating_errors


class Set(SerializedObject, MutableSet[Member]):
    """A set. The operands of its algebra are other ``Set`` objects or any iterables."""

    _kind = "set"

    def __len__(self) -> int:
        return int(self._read("scard"))

    def __iter__(self) -> Iterator[Member]:
        return (self._codec.load_member(member) for member, _ in self._scanned("sscan"))

    def __contains__(self, value: object) -> bool:
        return bool(self._read("sismember", self._codec.dump_member(value)))

    def add(self, value: object) -> None:
        self.update([value])

    def update(self, *others: Iterable[object]) -> None:
        self._write(*in_batches("SADD", [member for other in others for member in self._dump_all(other)]))

    def discard(self, value: object) -> None:
        self._write(("SREM", self._codec.dump_member(value)))

    def remove(self, value: object) -> None:
        if not self._write(("SREM", self._codec.dump_member(value)))[0]:
            raise KeyError(value)

    def pop(self) -> Member:
        (member,) = self._write(("SPOP",))
        if member is None:
            raise KeyError(f"pop from the empty {self!r}")
        return self._codec.load_member(member)

    def replace(self, values: Iterable[object]) -> None:
        """Replace all the members with ``values``."""
        self._write(("DEL",), *in_batches("SADD", self._dump_all(values)))

    def union(self, *others: Iterable[object]) -> set[Member]:
        return self._combined("SUNION", self, *others)

    def intersection(self, *others: Iterable[object]) -> set[Member]:
        return self._combined("SINTER", self, *others)

    def difference(self, *others: Iterable[object]) -> set[Member]:
        return self._combined("SDIFF", self, *others)

    def symmetric_difference(self, other: Iterable[object]) -> set[Member]:
        return self._combined("SXOR", self, other)

    def store_union(self, first: Iterable[object], *others: Iterable[object]) -> int:
        """Replace this set with the operands' union, and return its size. The other ``store_`` methods work alike."""
        return int(self._combine("SUNION", "store", (first, *others)))

    def store_intersection(self, first: Iterable[object], *others: Iterable[object]) -> int:
        return int(self._combine("SINTER", "store", (first, *others)))

    def store_difference(self, first: Iterable[object], *others: Iterable[object]) -> int:
        return int(self._combine("SDIFF", "store", (first, *others)))

    def store_symmetric_difference(self, first: Iterable[object], second: Iterable[object]) -> int:
        return int(self._combine("SXOR", "store", (first, second)))

    # The operators of collections.abc would take a round trip for each member, and would not be atomic.
    __or__ = __ror__ = union
    __and__ = __rand__ = intersection
    __xor__ = __rxor__ = symmetric_difference
    __sub__ = difference

    def __rsub__(self, other: AbstractSet[object]) -> set[Member]:
        return self._combined("SDIFF", other, self)

    def __ior__(self, other: AbstractSet[object]) -> Set:  # type: ignore[misc]
        self.update(other)
        return self

    def __isub__(self, other: AbstractSet[object]) -> Set:  # type: ignore[misc]
        self._write(*in_batches("SREM", self._dump_all(other)))
        return self

    def __iand__(self, other: AbstractSet[object]) -> Set:  # type: ignore[misc]
        self.store_intersection(self, other)
        return self

    def __ixor__(self, other: AbstractSet[object]) -> Set:  # type: ignore[misc]
        self.store_symmetric_difference(self, other)
        return self

    def __ge__(self, other: AbstractSet[object]) -> bool:
        return not self._combined("SDIFF", other, self) if isinstance(other, AbstractSet) else NotImplemented

    def __le__(self, other: AbstractSet[object]) -> bool:
        return not self.difference(other) if isinstance(other, Set) else super().__le__(other)

    def isdisjoint(self, other: Iterable[object]) -> bool:
        return not self.intersection(other)

    def _dump_all(self, values: Iterable[object]) -> list[bytes]:
        return list({self._codec.dump_member(value) for value in several(values)})

    def _combined(self, operation: str, *operands: Iterable[object]) -> set[object]:
        return set(map(self._codec.load_member, self._combine(operation, "read", operands)))

    def _combine(self, operation: str, action: str, operands: Sequence[Iterable[object]]) -> Reply:
        keys: list[str] = []
        arguments: list[Argument] = []
        for operand in operands:
            if self._is_beside(operand):
                keys.append(operand.key)
                arguments.append("key")
            else:
                members = self._dump_all(operand)
                arguments += (len(members), *members)
        return self._run("objects/set_combine", operation, action, *arguments, other_keys=keys)

    def _is_beside(self, other: object) -> TypeGuard[Set]:
        """Whether one script can compare the two sets' members."""
        server = self._store.server
        if not (isinstance(other, Set) and other._codec == self._codec and other._store.server is server):
            return False
        with translating_errors():
            client = server.client
        return not isinstance(client, RedisCluster) or bool(client.keyslot(self.key) == client.keyslot(other.key))
