"""``RateLimit``: so many starts a second, across all processes."""

from __future__ import annotations

import asyncio
import inspect
import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AsyncContextDecorator, ContextDecorator, suppress
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from celery import Task
from celery.local import Proxy

from celery_lockable import runtime, values
from celery_lockable.errors import ConfigurationError, LockableError, LockTimeout, RedisUnavailable
from celery_lockable.locks.rates import RateLine, need_of_rate
from celery_lockable.locks.retry_after import RetryAfter, seconds_to_back_off
from celery_lockable.locks.rules import Timeout, seconds_to_wait
from celery_lockable.locks.waiting import TaskWaiter, ThreadWaiter, Waiter, finish
from celery_lockable.scheduler import Scheduler
from celery_lockable.store import Store
from celery_lockable.store.lease import new_token

logger = logging.getLogger("celery_lockable.locks")

_F = TypeVar("_F", bound=Callable[..., Any])
_MOST_UNREPORTED = 10_000
#: An operator may raise the rate, or those ahead may leave the line. So a waiter asks again within this many seconds.
_LONGEST_PAUSE = 0.8


class _Start(NamedTuple):
    """One start that a ``RateLimit`` has let through."""

    caller: int  #: from :func:`_caller`
    at: int  #: when Redis counted it, in ms


class RateLimit(ContextDecorator, AsyncContextDecorator):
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
        return finish(self._acquire(ThreadWaiter(), seconds_to_wait(self._timeout, blocking, timeout)))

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
        if not await self._acquire(TaskWaiter(), self._timeout):
            raise self._timed_out()
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    def __call__(self, function: _F) -> _F:
        if issubclass(type(function), (Proxy, Task)):  # isinstance would evaluate a lazy task, and finalize its app
            raise ConfigurationError(f"the rate limit {self._name!r} would not guard this task; list it in run_limits")
        if inspect.iscoroutinefunction(function):
            return AsyncContextDecorator.__call__(self, function)
        values.check_runs_when_called(function, f"what the rate limit {self._name!r} decorates", "use a with block")
        return ContextDecorator.__call__(self, function)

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

    async def _acquire(self, waiter: Waiter, timeout: float) -> bool:
        """Ask for a turn until it comes, or ``timeout`` is over. The last try leaves the line.

        A waiter that dies slows the others until a second after it should have asked again.
        """
        line, name = self._line(), f"{new_token()} {self._units}"
        since, deadline = 0, monotonic() + timeout
        try:
            while True:
                patience = max(min(deadline - monotonic(), _LONGEST_PAUSE), 0)
                answer = await waiter.run(line.store, line.take(name, since, patience))
                if isinstance(answer, int):
                    self._unreported.append(_Start(_caller(), answer))
                    return True
                if not patience:
                    return False
                since = answer.since
                await waiter.sleep(min(answer.seconds, patience))
        except (LockableError, GeneratorExit):  # it cannot leave the line, and its place there soon lapses
            raise
        except BaseException:  # such as a time limit or a cancellation
            await waiter.clean_up(line.store, line.leave(name))
            raise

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
