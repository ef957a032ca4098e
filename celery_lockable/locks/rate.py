"""``RateLimit``: so many starts a second, across all processes."""

from __future__ import annotations

import asyncio
import functools
import inspect
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ParamSpec, cast

from celery import Task
from celery.local import Proxy

from celery_lockable import runtime, values
from celery_lockable.errors import ConfigurationError, LockableError, LockTimeout
from celery_lockable.locks.retry_after import RetryAfter, seconds_to_back_off
from celery_lockable.locks.rules import Timeout, seconds_to_wait
from celery_lockable.store import asyncio_sender
from celery_lockable.store.commands import Command, T
from celery_lockable.store.lease import new_token
from celery_lockable.store.rates import NotYet, RateLine
from celery_lockable.store.scheduler import Scheduler
from celery_lockable.store.server import unwrap

_P = ParamSpec("_P")


class RateLimit:
    """Lets at most ``burst + rate * t`` callers through in any ``t`` seconds, first come first served.

    :param rate: as in ``"10/s"``, ``"100/m"``, ``"5/h"`` or ``"1000/d"``, or a number a second.
    :param burst: how many may go at once after a quiet time.
    :param timeout: the longest wait; by default none, and 0 tries once.
    :param redis: any form that ``lockable_redis`` takes.
    """

    def __init__(
        self,
        name: str,
        rate: float | str,
        *,
        burst: int = 1,
        timeout: values.Duration | None = None,
        redis: runtime.RedisSource | None = None,
    ) -> None:
        self._name, self._burst = values.key(name, "the name of a rate limit"), values.count(burst, "burst")
        self._rate = values.rate(rate, "rate", burst=self._burst)
        self._timeout, self._redis = values.wait_limit(timeout, "timeout"), redis

    @property
    def name(self) -> str:
        return self._name

    @property
    def rate(self) -> float:
        """The rate, in starts a second."""
        return self._rate

    @property
    def burst(self) -> int:
        return self._burst

    def __repr__(self) -> str:
        return f"<RateLimit {self._name!r} {self._rate:g}/s>"

    def acquire(self, blocking: bool = True, timeout: Timeout = ...) -> bool:
        """Wait for a turn, and return whether it came. ``timeout`` replaces the object's; None or -1 is none."""
        wait = seconds_to_wait(self._timeout, blocking, timeout)
        waiter = _Wait(self._line(), wait)
        while True:
            waiter.note(waiter.store.run(waiter.question()))
            if waiter.is_over:
                return waiter.has_turn
            try:
                time.sleep(waiter.pause)
            except BaseException:  # a time limit, say
                with suppress(LockableError):  # its place in line would soon lapse anyway
                    waiter.store.run(waiter.leave())
                raise

    def back_off(self, seconds: RetryAfter) -> None:
        """Let nobody through for this long, in any process. It never shortens an earlier back-off.

        ``seconds`` is a duration, or a Retry-After header as the server sent it.
        """
        store = self._line().store
        store.run(Scheduler(store).back_off(self._name, seconds_to_back_off(seconds, f"the rate limit {self._name!r}")))

    def __enter__(self) -> RateLimit:
        if not self.acquire():
            raise self._timed_out()
        return self

    def __exit__(self, *_: object) -> None:
        """Do nothing: a rate counts starts, so there is nothing to release."""

    async def __aenter__(self) -> RateLimit:
        waiter = _Wait(self._line(), self._timeout)
        leave, asked = waiter.leave(), None
        commands = asyncio_sender.sender_for(waiter.store.server, leave.keys[0])
        try:
            while not waiter.is_over:
                await asyncio.sleep(waiter.pause)
                question, reply = waiter.question(), asyncio.get_running_loop().create_future()
                commands.put(asked := asyncio_sender.QueuedCommand(question, reply))
                waiter.note(question.decode(unwrap(await reply)))
        except asyncio.CancelledError:
            commands.put(asyncio_sender.QueuedCommand(leave, after=asked))
            raise
        if not waiter.has_turn:
            raise self._timed_out()
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    def __call__(self, function: Callable[_P, T]) -> Callable[_P, T]:
        if issubclass(type(function), (Proxy, Task)):  # isinstance would evaluate a lazy task, and finalize its app
            raise ConfigurationError(f"the rate limit {self._name!r} would not guard this task; list it in run_limits")
        if inspect.iscoroutinefunction(function):

            @functools.wraps(function)
            async def awaited(*args: Any, **kwargs: Any) -> object:
                async with self:
                    return await function(*args, **kwargs)

            return cast(Callable[_P, T], awaited)
        values.check_runs_when_called(function, f"what the rate limit {self._name!r} decorates", "use a with block")

        @functools.wraps(function)
        def limited(*args: Any, **kwargs: Any) -> T:
            with self:
                return function(*args, **kwargs)

        return limited

    @property
    def _options_given(self) -> tuple[str, ...]:
        given = {"timeout": self._timeout != math.inf, "redis": self._redis is not None}
        return tuple(option for option in given if given[option])

    def _line(self) -> RateLine:
        store = runtime.store_for(runtime.current_task_app(), self._redis)
        return RateLine(store, self._name, self._rate, self._burst)

    def _timed_out(self) -> LockTimeout:
        return LockTimeout(f"the rate limit {self._name!r} had no room within {self._timeout:g} s")


class _Wait:
    """One caller's wait for a turn. It does no I/O: send ``question()``, ``note`` the answer, and sleep ``pause``.

    The last try leaves the line. A waiter that dies slows the others until a second after it should have asked.
    """

    def __init__(self, line: RateLine, timeout: float) -> None:
        self.store, self.pause, self.has_turn, self.is_over = line.store, 0.0, False, False
        self._line, self._name, self._since, self._deadline = line, new_token(), 0, time.monotonic() + timeout

    def question(self) -> Command[NotYet | None]:
        # Those ahead may leave the line, so even a long wait is worked out afresh now and then.
        self.pause = max(min(self._deadline - time.monotonic(), self.store.settings.lease / 3), 0)
        return self._line.take(self._name, self._since, self.pause)

    def leave(self) -> Command[object]:
        return self._line.leave(self._name)

    def note(self, answer: NotYet | None) -> None:
        self.has_turn = answer is None
        self.is_over = self.has_turn or not self.pause
        if answer:
            self._since, self.pause = answer.since, min(answer.seconds, self.pause)
