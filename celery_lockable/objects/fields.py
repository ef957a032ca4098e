"""Fields, which give each instance of a class, or the class itself, a shared object or a lock.

The class may set ``lockable_id`` (the attribute that holds its id), ``lockable_redis`` (as ``redis=``) and
``lockable_name`` (which replaces its module and name in keys).
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, Generic, TypeVar, overload

from celery_lockable import values
from celery_lockable.errors import ConfigurationError
from celery_lockable.locks.rules import BaseLock, BaseReadWriteLock
from celery_lockable.objects.scalars import Value
from celery_lockable.objects.shared_object import SharedObject

_T = TypeVar("_T", bound=SharedObject | BaseLock | BaseReadWriteLock[Any])


def _class_name(owner: type) -> str:
    owner = getattr(getattr(owner, "_meta", None), "concrete_model", None) or owner  # a Django proxy has no rows
    return f"{owner.__module__}.{owner.__qualname__}"


class _Declaration(Generic[_T]):
    """The base of both kinds of field: a descriptor that makes its shared object or lock at each access."""

    _attribute: str | None = None

    def __init__(self, kind: Callable[..., _T], /, **options: object) -> None:
        self._kind, self._options = kind, options
        if not (isinstance(kind, type) and issubclass(kind, (SharedObject, BaseLock, BaseReadWriteLock))):
            raise ConfigurationError(f"a field takes a type, such as Counter or Lock, and its options, not {kind!r}")
        self._kind("field", **options)  # so that a wrong option fails where it is written

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = name

    def __get__(self, instance: object, owner: type) -> Any:
        raise NotImplementedError

    def __set__(self, instance: object, value: Any) -> None:
        if isinstance(value, _Declaration):  # a dataclass takes an annotated field for its own default
            return
        target = self.__get__(instance, type(instance))
        # Not `is`: a classmethod is bound anew at each access.
        if type(value) is type(target) and (value.name, value._redis) == (target.name, target._redis):
            return  # after `+=` or `|=`; writing it again would undo other processes' changes
        if isinstance(target, Value):
            target.value = value.value if isinstance(value, Value) else value
        elif hasattr(target, "replace"):
            target.replace(value)
        else:
            raise AttributeError(
                f"{type(instance).__name__}.{self._attribute} is a {type(target).__name__} and cannot be assigned; "
                "change it through its methods, which are atomic"
            )

    def _make(self, owner: type, *identity: str) -> _T:
        if self._attribute is None:
            raise ConfigurationError("a field must be declared in the body of its class")
        name = ":".join((getattr(owner, "lockable_name", None) or _class_name(owner), *identity, self._attribute))
        made = self._kind(name, **{"redis": getattr(owner, "lockable_redis", None), **self._options})
        if not isinstance(made, SharedObject):  # so that `x.lock.release()` finds what `x.lock.acquire()` took
            made._identify_as((id(self._options), name))
        return made


class Field(_Declaration[_T]):
    """A shared object or lock for each instance, found by the instance's id: ``visits = Field(Counter, start=1)``."""

    _class: type

    @overload
    def __get__(self, instance: None, owner: type) -> Field[_T]: ...

    @overload
    def __get__(self, instance: object, owner: type) -> _T: ...

    def __get__(self, instance: object, owner: type) -> Field[_T] | _T:
        if instance is None:
            bound = copy.copy(self)
            bound._class = owner  # which may be a subclass of the one that declared it
            return bound
        attribute = getattr(owner, "lockable_id", "id")
        identity = getattr(instance, attribute, None)
        if identity is None or identity == "":
            raise ConfigurationError(
                f"this {owner.__name__} has no {attribute} yet, so it has no {self._attribute}: save it first, or "
                "name the attribute that holds its id in lockable_id"
            )
        return self._make(owner, values.key(identity, f"{owner.__name__}.{attribute}"))

    def for_id(self, id: object) -> _T:
        """``User.visits.for_id(42)`` is what the user with that id has as ``visits``."""
        return self._make(self._class, values.key(id, "id"))


class ClassField(_Declaration[_T]):
    """One shared object or lock for the class and all its instances: ``signups = ClassField(Counter)``."""

    def __get__(self, instance: object, owner: type) -> _T:
        return self._make(owner)
