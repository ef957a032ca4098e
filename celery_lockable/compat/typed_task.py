"""Celery's ``Task`` and ``AsyncResult`` as a type checker should see them, with or without the celery-types stubs.

At run time ``TypedTask[P, R]`` stands for ``celery.Task`` itself, so it adds no base class to a user's task.
"""

from __future__ import annotations

from types import GenericAlias
from typing import TYPE_CHECKING, Any, Generic

from celery import Task
from celery.result import AsyncResult

__all__ = ["P", "R", "Result", "TypedTask"]

if TYPE_CHECKING:
    from celery.canvas import Signature
    from typing_extensions import ParamSpec, TypeVar

    # The defaults let a user write `class Mine(LockableTask)`, without parameters.
    P = ParamSpec("P", default=...)
    R = TypeVar("R", covariant=True, default=Any)

    class Result(AsyncResult[R], Generic[R]):  # type: ignore[misc]
        """An ``AsyncResult`` from a LockableTask."""

        id: str
        #: True if the call was not sent, and this is the result of the call that holds the lock.
        duplicate: bool

        def get(self, timeout: float | None = None, *args: object, **options: object) -> R: ...

    class TypedTask(Task[P, R], Generic[P, R]):  # type: ignore[misc]
        """A ``Task`` whose calls are checked against its function's parameters."""

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

        # Not `Signature[R]`: with the stubs, mypy takes `a | b` for a dict if their results differ.
        def s(self, *args: object, **kwargs: object) -> Signature[Any]: ...
        def si(self, *args: P.args, **kwargs: P.kwargs) -> Signature[Any]: ...

        # `| Any` lets a subclass declare that its own `delay` returns a plain AsyncResult.
        def delay(self, *args: P.args, **kwargs: P.kwargs) -> Result[R] | Any: ...

else:
    from typing import ParamSpec, TypeVar

    P, R, Result = ParamSpec("P"), TypeVar("R"), AsyncResult

    class TypedTask:
        """Makes ``TypedTask[P, R]`` mean ``celery.Task`` at run time."""

        def __class_getitem__(cls, parameters):
            return GenericAlias(Task, parameters)
