"""An asyncio task as the owner of permits: what it holds, and how it waits."""

from __future__ import annotations

import asyncio
import weakref
from functools import partial
from typing import ClassVar

from celery_lockable.locks.asyncio_sender import AsyncioSender, QueuedCommand, sender_for
from celery_lockable.locks.asyncio_waiters import Sleeper
from celery_lockable.locks.holdings import Holdings
from celery_lockable.locks.semaphores import PermitRequest
from celery_lockable.per_process import PerProcess
from celery_lockable.store import Store
from celery_lockable.store.commands import Command, T
from celery_lockable.store.server import unwrap

#: The longest that a cancellation waits for Redis to confirm that nothing is held. The command goes on without it.
_CLEAN_UP_SECONDS = 0.25

_holdings: PerProcess[weakref.WeakKeyDictionary[asyncio.Task[object], Holdings]] = PerProcess(weakref.WeakKeyDictionary)


def of_this_task() -> Holdings | None:
    """The permits that the current asyncio task holds, or None outside any task."""
    try:
        task = asyncio.current_task()
    except RuntimeError:
        return None
    if task is None:
        return None
    by_task = _holdings.get()
    if (holdings := by_task.get(task)) is None:
        holdings = by_task[task] = Holdings(partial(_can_go_on, weakref.ref(task)))
    return holdings


def _can_go_on(reference: weakref.ref[asyncio.Task[object]]) -> bool:
    task = reference()
    return task is not None and not task.done() and not task.get_loop().is_closed()


class TaskWaiter:
    """The ``Waiter`` for an asyncio task. Its commands reach Redis in order, even if the task is cancelled in one."""

    owner: ClassVar[str] = "asyncio task"
    advice_on_owners: ClassVar[str] = "Acquire and release it in one task, as `async with` does."
    _sender: AsyncioSender | None = None
    _last: QueuedCommand | None = None
    _sleeper: Sleeper | None = None

    def _send(self, store: Store, command: Command[object]) -> asyncio.Future[object]:
        reply = asyncio.get_running_loop().create_future()
        self._sender = self._sender or sender_for(store.server, command.keys[0])
        self._last = QueuedCommand(command, reply, after=self._last)
        self._sender.put(self._last)
        return reply

    async def run(self, store: Store, command: Command[T]) -> T:
        return command.decode(unwrap(await self._send(store, command)))

    async def clean_up(self, store: Store, command: Command[object]) -> None:
        await asyncio.wait([self._send(store, command)], timeout=_CLEAN_UP_SECONDS)

    async def wait(self, store: Store, request: PermitRequest, turn: int, seconds: float) -> bytes | None:
        self._sleeper = self._sleeper or Sleeper(store.server, request.keys)
        return await self._sleeper.sleep(turn, seconds)
