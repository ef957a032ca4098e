"""How a thread waits for Redis, and how an asyncio task does.

The logic of each lock and rate is written once, as coroutines that reach Redis through a *waiter*. Each call of a
public method makes its own. A thread's waiter blocks and never suspends, so :func:`finish` needs no event loop.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Coroutine
from contextlib import suppress

from celery_lockable.errors import LockableError
from celery_lockable.locks.asyncio_sender import AsyncioSender, sender_for
from celery_lockable.locks.asyncio_waiters import Sleeper
from celery_lockable.locks.semaphores import PermitRequest
from celery_lockable.store import Store
from celery_lockable.store.blocking import block
from celery_lockable.store.commands import Command, T
from celery_lockable.store.server import unwrap

logger = logging.getLogger("celery_lockable.locks")

#: The longest that a cancellation waits for Redis to confirm that nothing is held. The command goes on without it.
_CLEAN_UP_SECONDS = 0.25


class ThreadWaiter:
    """Waits for Redis by blocking a thread or a greenlet."""

    #: What errors call the owner of a permit, and their advice to someone who releases or extends another's.
    owner = "thread"
    advice_on_owners = "If async code takes it through a thread pool, use celery_lockable.aio instead."
    has_warned = False

    async def run(self, store: Store, command: Command[T]) -> T:
        return command.decode(store.server.send(command))

    async def clean_up(self, store: Store, command: Command[object]) -> None:
        """Send the command while another error is being raised. That error matters more, so ignore this one's."""
        with suppress(LockableError):
            store.server.send(command)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def wait(self, store: Store, request: PermitRequest, turn: int, seconds: float) -> bytes | None:
        """Return the wake list's message as soon as a permit is handed over. None means "ask again"."""
        if not self.has_warned and _runs_an_event_loop():
            ThreadWaiter.has_warned = True
            logger.warning(
                "Waiting for the %s %r blocks this thread's event loop. In async code, use celery_lockable.aio.",
                request.lease.kind,
                request.lease.key,
            )
        woken = block(store.server, seconds, "BLPOP", request.keys.wake)
        return bytes(woken[1]) if woken else None


class TaskWaiter:
    """Does the same for an asyncio task. Its commands reach Redis in order, even if the task is cancelled in one."""

    owner = "asyncio task"
    advice_on_owners = "Acquire and release it in one task, as `async with` does."
    _sender: AsyncioSender | None = None
    _sleeper: Sleeper | None = None

    async def run(self, store: Store, command: Command[T]) -> T:
        self._sender = self._sender or sender_for(store.server, command.keys[0])
        return command.decode(unwrap(await self._sender.ask(command, author=self)))

    async def clean_up(self, store: Store, command: Command[object]) -> None:
        if self._sender:  # or nothing has been sent
            self._sender.put(command, self, reply := asyncio.get_running_loop().create_future())
            await asyncio.wait([reply], timeout=_CLEAN_UP_SECONDS)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def wait(self, store: Store, request: PermitRequest, turn: int, seconds: float) -> bytes | None:
        self._sleeper = self._sleeper or Sleeper(store.server, request.keys)
        return await self._sleeper.sleep(turn, seconds)


Waiter = ThreadWaiter | TaskWaiter


def finish(steps: Coroutine[object, None, T]) -> T:
    """Run a coroutine that waits only through a ``ThreadWaiter``, and so never suspends."""
    try:
        while True:
            steps.send(None)
    except StopIteration as end:
        result: T = end.value
        return result


def _runs_an_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
