"""The locks for threads and greenlets."""

from __future__ import annotations

import asyncio
import functools
import logging
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar, ParamSpec, TypeVar

from celery_lockable import values
from celery_lockable.errors import LockableError
from celery_lockable.locks.generators import generator_id, note_entry, who_entered
from celery_lockable.locks.holdings import Holdings, of_this_thread
from celery_lockable.locks.rules import BaseLock, BaseReadWriteLock, FixedLimit, Timeout
from celery_lockable.locks.semaphores import Kind, PermitRequest
from celery_lockable.store import Store
from celery_lockable.store.blocking import block
from celery_lockable.store.commands import Command, T

logger = logging.getLogger("celery_lockable.locks")

_P = ParamSpec("_P")
_S = TypeVar("_S", bound="Semaphore")


class _ThreadWaiter:
    """The ``Waiter`` for a thread or a greenlet. It waits by blocking."""

    owner: ClassVar[str] = "thread"
    advice_on_owners: ClassVar[str] = "If async code takes it through a thread pool, use celery_lockable.aio instead."
    has_warned = False

    async def run(self, store: Store, command: Command[T]) -> T:
        return command.decode(store.server.send(command))

    async def clean_up(self, store: Store, command: Command[object]) -> None:
        with suppress(LockableError):
            store.server.send(command)

    async def wait(self, store: Store, request: PermitRequest, turn: int, seconds: float) -> bytes | None:
        if not self.has_warned and _runs_an_event_loop():
            _ThreadWaiter.has_warned = True
            logger.warning(
                "Waiting for the %s %r blocks this thread's event loop. In async code, use celery_lockable.aio.",
                request.lease.kind,
                request.lease.key,
            )
        woken = block(store.server, seconds, "BLPOP", request.keys.wake)
        return bytes(woken[1]) if woken else None


def _runs_an_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _finish(steps: Coroutine[object, None, T]) -> T:
    """Run a coroutine that waits only through a ``_ThreadWaiter``, and so never suspends."""
    try:
        while True:
            steps.send(None)
    except StopIteration as end:
        result: T = end.value
        return result


class Semaphore(BaseLock):
    """Lets at most ``limit`` holders in at once, first come first served.

    :param lease: how long a dead holder keeps its permit; by default ``lockable_lease``.
    :param timeout: the longest wait; by default none, and 0 tries once.
    :param renew: whether to keep the permit for as long as its holder lives, or for one lease.
    :param redis: any form that ``lockable_redis`` takes.

    A permit belongs to the object and thread (or greenlet) that acquired it, so threads can share one object.
    """

    _waiter = _ThreadWaiter

    def acquire(self, blocking: bool = True, timeout: Timeout = ...) -> bool:
        """Wait for a permit, and return whether it came. ``timeout`` replaces the object's; None or -1 is none."""
        return _finish(self._acquire(of_this_thread(), blocking, timeout))

    def release(self) -> None:
        """Free the permit. Raise :class:`LockNotOwned` if this thread has none, or :class:`LockLost` if it overran."""
        _finish(self._release(of_this_thread()))

    def extend(self, seconds: values.Duration | None = None) -> None:
        """Hold on for ``seconds`` from now, by default one lease. It raises as :meth:`release` does."""
        _finish(self._extend(of_this_thread(), seconds))

    def locked(self) -> bool:
        """Ask Redis whether the holders, whoever they are, leave no room for another."""
        return _finish(self._locked())

    def owned(self) -> bool:
        """Ask Redis whether this object and thread still hold a permit."""
        return _finish(self._owned(of_this_thread()))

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
                _finish(self._release(entered))
        except LockableError:
            if error_type is None:  # the block's own error matters more, and a loss is logged
                raise

    if not TYPE_CHECKING:  # so that a type checker still refuses `async with`

        def __aenter__(self, *_: object) -> None:
            raise TypeError(f"{self._title} is synchronous, and would block the event loop; use celery_lockable.aio")

        __aexit__ = __aenter__

    def __call__(self, function: Callable[_P, T]) -> Callable[_P, T]:
        self._refuse_task(function)
        advice = "use a with block inside it, or celery_lockable.aio for an async function"
        values.check_runs_when_called(function, f"what {self._title} decorates", advice)

        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> T:
            with self:
                return function(*args, **kwargs)

        return guarded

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
