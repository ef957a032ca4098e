"""``RateLimit``: so many starts a second, across all processes."""

from __future__ import annotations

import asyncio
import functools
import inspect
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, ParamSpec, cast

from celery import Task
from celery.local import Proxy

from celery_lockable import runtime, values
from celery_lockable.errors import ConfigurationError, LockableError, LockTimeout, RedisUnavailable
from celery_lockable.locks import asyncio_sender
from celery_lockable.locks.rates import NotYet, RateLine, need_of_rate
from celery_lockable.locks.retry_after import RetryAfter, seconds_to_back_off
from celery_lockable.locks.rules import Timeout, seconds_to_wait
from celery_lockable.scheduler import Scheduler
from celery_lockable.store import Store
from celery_lockable.store.commands import Command, T
from celery_lockable.store.lease import new_token
from celery_lockable.store.server import unwrap

logger = logging.getLogger("celery_lockable.locks")

_P = ParamSpec("_P")
_MOST_UNREPORTED = 10_000
#: An operator may raise the rate, or those ahead may leave the line. So a waiter asks again within this many seconds.
_LONGEST_PAUSE = 0.8


class _Start(NamedTuple):
    """One start that a ``RateLimit`` has let through."""

    caller: int  #: from :func:`_caller`
    at: int  #: when Redis counted it, in ms


class RateLimit:
    """Lets at most ``burst + rate * t`` units through in any ``t`` seconds, first come first served.

    :param rate: as in ``"10/s"``, ``"100/m"``, ``"5/h"`` or ``"1000/d"``, or a number a second.
    :param burst: how many units may go at once after a quiet time.
    :param cost: the units that each start uses, by default 1. In ``run_limits`` it may be a format string.
    :param timeout: the longest wait; by default none, and 0 tries once.
    :param redis: any form that ``lockable_redis`` takes.
    """

    def __init__(
        self,
        name: str,
        rate: float | str,
        *,
        burst: int = 1,
        cost: float | str | None = None,
        timeout: values.Duration | None = None,
        redis: runtime.RedisSource | None = None,
    ) -> None:
        self._name, self._burst = values.key(name, "the name of a rate limit"), values.count(burst, "burst")
        self._rate = values.rate(rate, "rate", burst=self._burst)
        self._timeout, self._redis = values.wait_limit(timeout, "timeout"), redis
        is_template = isinstance(cost, str) and "{" in cost
        self._cost = cost if cost is None or is_template else values.cost(cost, f"the cost of {self._name!r}")
        #: This object's latest starts, until their costs are reported.
        self._unreported: deque[_Start] = deque(maxlen=_MOST_UNREPORTED)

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

    @property
    def cost(self) -> float | str:
        return 1 if self._cost is None else self._cost

    def __repr__(self) -> str:
        return f"<RateLimit {self._name!r} {self._rate:g}/s>"

    def acquire(self, blocking: bool = True, timeout: Timeout = ...) -> bool:
        """Wait for a turn, and return whether it came. ``timeout`` replaces the object's; None or -1 is none."""
        wait = seconds_to_wait(self._timeout, blocking, timeout)
        waiter = self._wait(wait)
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

    def report_cost(self, actual: float) -> None:
        """Correct the cost of a start, up or down. Each start is corrected once.

        That is this object's latest start in this thread or asyncio task, or else its latest anywhere.
        """
        units = values.cost(actual, "the reported cost") - self._units
        if not (start := self._take_unreported()):
            advice = "Report each start once, on the object that made it. For run_limits, call the task's report_cost"
            return logger.warning(
                "Ignored a cost for the rate limit %r, which has no start to correct. %s", self._name, advice
            )
        correct_cost(self._line().store, need_of_rate(self._name, self._rate, self._burst), units, start.at)

    def __enter__(self) -> RateLimit:
        if not self.acquire():
            raise self._timed_out()
        return self

    def __exit__(self, *_: object) -> None:
        """Do nothing: a rate counts starts, so there is nothing to release."""

    async def __aenter__(self) -> RateLimit:
        waiter = self._wait(self._timeout)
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

    @property
    def _units(self) -> float:
        if isinstance(cost := self.cost, str):
            raise ConfigurationError(
                f"the cost of the rate limit {self._name!r} is {cost!r}, which only run_limits fills in; give a number"
            )
        return cost

    def _wait(self, timeout: float) -> _Wait:
        return _Wait(self._line(), self._units, timeout, lambda at: self._unreported.append(_Start(_caller(), at)))

    def _take_unreported(self) -> _Start | None:
        caller = _caller()
        while starts := self._unreported.copy():
            start = next((it for it in reversed(starts) if it.caller == caller), starts[-1])
            with suppress(ValueError):  # another thread has just taken it
                self._unreported.remove(start)
                return start
        return None

    def _line(self) -> RateLine:
        store = runtime.store_for(runtime.current_task_app(), self._redis)
        return RateLine(store, self._name, self._rate, self._burst)

    def _timed_out(self) -> LockTimeout:
        return LockTimeout(f"the rate limit {self._name!r} had no room within {self._timeout:g} s")


def _caller() -> int:
    """Return a number for the current asyncio task, or else for the thread or greenlet."""
    with suppress(RuntimeError):
        if task := asyncio.current_task():
            return id(task)
    return threading.get_ident()


def correct_cost(store: Store, need: Mapping[str, object], units: float, started_at: int) -> None:
    """Add ``units`` to a start's cost. An outage is only logged, as an error would fail work that has been done."""
    try:
        if units:
            store.run(Scheduler(store).report_cost(need, units, started_at))
    except RedisUnavailable as error:
        logger.warning(
            "The estimate stands for a start under %r, as its cost cannot be reported. %s", need["name"], error
        )


class _Wait:
    """One caller's wait for a turn. It does no I/O: send ``question()``, ``note`` the answer, and sleep ``pause``.

    The last try leaves the line. A waiter that dies slows the others until a second after it should have asked.
    """

    def __init__(self, line: RateLine, cost: float, timeout: float, on_start: Callable[[int], None]) -> None:
        self.store, self.pause, self.has_turn, self.is_over = line.store, 0.0, False, False
        self._line, self._name, self._since, self._deadline = (
            line,
            f"{new_token()} {cost}",
            0,
            time.monotonic() + timeout,
        )
        self._on_start = on_start

    def question(self) -> Command[NotYet | int]:
        self.pause = max(min(self._deadline - time.monotonic(), _LONGEST_PAUSE), 0)
        return self._line.take(self._name, self._since, self.pause)

    def leave(self) -> Command[object]:
        return self._line.leave(self._name)

    def note(self, answer: NotYet | int) -> None:
        self.has_turn = isinstance(answer, int)
        self.is_over = self.has_turn or not self.pause
        if isinstance(answer, int):
            self._on_start(answer)
        else:
            self._since, self.pause = answer.since, min(answer.seconds, self.pause)
