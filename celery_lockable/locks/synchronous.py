"""The locks for threads and greenlets."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ContextDecorator
from typing import TYPE_CHECKING, Any, TypeVar

from celery_lockable import values
from celery_lockable.errors import LockableError
from celery_lockable.locks.holdings import Holdings, generator_id, note_entry, of_this_thread, who_entered
from celery_lockable.locks.rules import BaseLock, BaseReadWriteLock, FixedLimit, Timeout
from celery_lockable.locks.semaphores import Kind
from celery_lockable.locks.waiting import ThreadWaiter, finish

_F = TypeVar("_F", bound=Callable[..., Any])
_S = TypeVar("_S", bound="Semaphore")


class Semaphore(BaseLock, ContextDecorator):
    """Lets at most ``limit`` holders in at once, first come first served.

    :param lease: how long a dead holder keeps its permit; by default ``lockable_lease``.
    :param timeout: the longest wait; by default none, and 0 tries once.
    :param renew: whether to keep the permit for as long as its holder lives, or for one lease.
    :param redis: any form that ``lockable_redis`` takes.

    A permit belongs to the object and thread (or greenlet) that acquired it, so threads can share one object.
    """

    _waiter = ThreadWaiter

    def acquire(self, blocking: bool = True, timeout: Timeout = ...) -> bool:
        """Wait for a permit, and return whether it came. ``timeout`` replaces the object's; None or -1 is none."""
        return finish(self._acquire(of_this_thread(), blocking, timeout))

    def release(self) -> None:
        """Free the permit. Raise :class:`LockNotOwned` if this thread has none, or :class:`LockLost` if it overran."""
        finish(self._release(of_this_thread()))

    def extend(self, seconds: values.Duration | None = None) -> None:
        """Hold on for ``seconds`` from now, by default one lease. It raises as :meth:`release` does."""
        finish(self._extend(of_this_thread(), seconds))

    def locked(self) -> bool:
        """Ask Redis whether the holders, whoever they are, leave no room for another."""
        return finish(self._locked())

    def owned(self) -> bool:
        """Ask Redis whether this object and thread still hold a permit."""
        return finish(self._owned(of_this_thread()))

    def __enter__(self: _S) -> _S:
        if not self.acquire():
            raise self._timed_out()
        if generator := generator_id(sys._getframe(1)):
            note_entry(generator, of_this_thread())
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        entered = who_entered(generator_id(sys._getframe(1)))
        try:
            if entered is None or entered is of_this_thread():
                self.release()
            else:
                finish(self._release(entered))
        except LockableError:
            if error_type is None:  # the block's own error matters more, and a loss is logged
                raise

    if not TYPE_CHECKING:  # so that a type checker still refuses `async with`

        def __aenter__(self, *_: object) -> None:
            raise TypeError(f"{self._title} is synchronous, and would block the event loop; use celery_lockable.aio")

        __aexit__ = __aenter__

    def __call__(self, function: _F) -> _F:
        self._refuse_task(function)
        advice = "use a with block inside it, or celery_lockable.aio for an async function"
        values.check_runs_when_called(function, f"what {self._title} decorates", advice)
        return super().__call__(function)

    def _holdings(self) -> Holdings:
        return of_this_thread()


class Lock(FixedLimit, Semaphore):
    """Lets one holder in at a time. It takes the options of :class:`Semaphore`, and has its own names."""


class RLock(Lock):
    """A :class:`Lock` that its thread may take again, through any ``RLock`` of that name."""

    _reentrant = True


class ReadLock(Lock):
    """The readers' side of a :class:`ReadWriteLock`."""

    _kind = Kind.READ


class WriteLock(Lock):
    """The writer's side of a :class:`ReadWriteLock`."""

    _kind = Kind.WRITE


class ReadWriteLock(BaseReadWriteLock[Lock]):
    """Lets in many readers or one writer, in order of arrival. ``read`` and ``write`` each work as a :class:`Lock`."""

    _sides = (ReadLock, WriteLock)
