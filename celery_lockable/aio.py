"""The locks for asyncio code. Each excludes the synchronous lock of the same name, and takes the same options.

    async with aio.Lock("repo:7"):
        ...

A permit belongs to the task that called ``acquire()``. That is why the methods are plain functions that return a
coroutine: ``asyncio.wait_for`` and ``asyncio.shield`` may run the coroutine in another task, which ends at once.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncContextDecorator, suppress
from types import TracebackType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

from celery_lockable import values
from celery_lockable.errors import ConfigurationError, LockableError
from celery_lockable.locks.holdings import Holdings, generator_id, note_entry, of_this_task, of_this_thread, who_entered
from celery_lockable.locks.rules import BaseLock, BaseReadWriteLock, FixedLimit, Timeout
from celery_lockable.locks.semaphores import Kind
from celery_lockable.locks.waiting import TaskWaiter

__all__ = ["Lock", "RLock", "ReadWriteLock", "Semaphore"]

_P = ParamSpec("_P")
_R = TypeVar("_R")
_S = TypeVar("_S", bound="Semaphore")


class Semaphore(BaseLock, AsyncContextDecorator):
    """Lets at most ``limit`` holders in at once, first come first served. Tasks can share one object."""

    _waiter = TaskWaiter

    def acquire(self, blocking: bool = True, timeout: Timeout = ...) -> Coroutine[Any, Any, bool]:
        """Wait for a permit, and return whether it came. ``timeout`` replaces the object's; None or -1 is none."""
        return self._acquire_for(of_this_task(), blocking, timeout)

    def release(self) -> Coroutine[Any, Any, None]:
        """Free the permit. Raise :class:`LockNotOwned` if this task has none, or :class:`LockLost` if it overran."""
        return self._release(self._holdings())

    def extend(self, seconds: values.Duration | None = None) -> Coroutine[Any, Any, None]:
        """Hold on for ``seconds`` from now, by default one lease. It raises as :meth:`release` does."""
        return self._extend(self._holdings(), seconds)

    def locked(self) -> Coroutine[Any, Any, bool]:
        """Ask Redis whether the holders, whoever they are, leave no room for another."""
        return self._locked()

    def owned(self) -> Coroutine[Any, Any, bool]:
        """Ask Redis whether this object and task still hold a permit."""
        return self._owned(self._holdings())

    def __aenter__(self: _S) -> Coroutine[Any, Any, _S]:
        return self._enter(of_this_task(), generator_id(sys._getframe(1)))

    def __aexit__(
        self, error_type: type[BaseException] | None, _: object, trace: TracebackType | None
    ) -> Coroutine[Any, Any, None]:
        entered = who_entered(generator_id(sys._getframe(1)))
        return self._exit(self._holdings() if entered is None else entered, error_type, trace)

    async def _enter(self: _S, caller: Holdings | None, generator: int | None) -> _S:
        if not await self._acquire_for(caller, True, ...):
            raise self._timed_out()
        if generator and caller is not None:
            note_entry(generator, caller)
        return self

    async def _exit(
        self, holdings: Holdings, error_type: type[BaseException] | None, trace: TracebackType | None
    ) -> None:
        if error_type is None:
            await self._release(holdings)
        elif not _is_being_destroyed(error_type, trace):
            with suppress(LockableError):  # the block's own error matters more, and a loss is logged
                await self._release(holdings)

    if not TYPE_CHECKING:  # so that a type checker still refuses a plain `with`

        def __enter__(self, *_: object) -> None:
            raise TypeError(f"{self._title} is for asyncio; use `async with`, or the synchronous lock of that name")

        __exit__ = __enter__

    def __call__(self, function: Callable[_P, Awaitable[_R]]) -> Callable[_P, Coroutine[Any, Any, _R]]:  # type: ignore[override]
        self._refuse_task(function)
        if not any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
            raise ConfigurationError(
                f"what {self._title} decorates must be an async function, not {values.shown(function)}; use an "
                "async with block inside a generator, and the synchronous lock on a plain function"
            )
        return cast(Callable[_P, Coroutine[Any, Any, _R]], super().__call__(function))

    def _holdings(self) -> Holdings:
        holdings = of_this_task()
        return Holdings() if holdings is None else holdings

    async def _acquire_for(self, caller: Holdings | None, blocking: bool, timeout: Timeout) -> bool:
        if workers := self._from_worker(of_this_thread()):  # the Celery task whose body runs this loop
            raise workers.already_held("thread", self._wanted)
        return await self._acquire(self._holdings() if caller is None else caller, blocking, timeout)


def _is_being_destroyed(error_type: type[BaseException], trace: TracebackType | None) -> bool:
    """Whether the garbage collector is closing an abandoned coroutine.

    That happens in whatever task is running, and that task's permit must not be released.
    """
    return error_type is GeneratorExit and bool(trace and trace.tb_frame.f_code.co_flags & inspect.CO_COROUTINE)


class Lock(FixedLimit, Semaphore):
    """Lets one holder in at a time."""


class RLock(Lock):
    """A :class:`Lock` that its task may take again, through any ``aio.RLock`` of that name."""

    _reentrant = True


class ReadLock(Lock):
    """The ``read`` side of a :class:`ReadWriteLock`."""

    _kind = Kind.READ


class WriteLock(Lock):
    """The ``write`` side of a :class:`ReadWriteLock`."""

    _kind = Kind.WRITE


class ReadWriteLock(BaseReadWriteLock[Lock]):
    """Lets in many readers or one writer, in order of arrival. ``read`` and ``write`` each work as a :class:`Lock`."""

    _sides = (ReadLock, WriteLock)
