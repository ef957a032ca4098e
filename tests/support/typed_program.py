"""A user's program, for mypy --strict. It is never run.

Each mistake has an ignore comment. Strict mode reports one that is not needed, so a mistake that goes unseen fails too.
"""

from __future__ import annotations

from datetime import timedelta
from typing import Any

from celery import Celery
from celery.result import AsyncResult

import celery_lockable
from celery_lockable import Conflict, LockableTask, RateLimit, ReadWriteLock, RLock, aio, lockable_task, operations
from celery_lockable.prometheus import LockableCollector

app = Celery()


class PerTenant(LockableTask):
    lock_until = "finished"
    lock_period = timedelta(minutes=5)
    lock_ignore = ("requested_by",)
    concurrency_limit = 2

    def lock_key(self, report: int) -> str:
        return f"report:{report}"

    def on_locked(self, conflict: Conflict) -> None: ...

    def run(self, report: int) -> int:
        return report

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs)

    def delay(self, *args: Any, **kwargs: Any) -> AsyncResult[Any]:
        return super().delay(*args, **kwargs)

    def apply_async(self, *args: Any, **options: Any) -> AsyncResult[Any]:
        return super().apply_async(*args, **options)


@lockable_task(app, lock_until="finished", lock_key="report:{report}", acks_late=True, autoretry_for=(OSError,))
def rebuild(report: int, *, force: bool = False) -> str:
    return str(report)


@lockable_task(bind=True, base=PerTenant, concurrency_key=lambda task, host: host)
def fetch(self: PerTenant, host: str) -> int:
    raise self.retry(countdown=self.request.retries, lock=5)


@lockable_task(app)
def plain(number: int) -> int:
    return number


@lockable_task(app, debounce_period=2, debounce_key="doc:{doc}", concurrency_key="a", concurrency_replace="waiting")
def reindex(doc: int) -> None: ...


@lockable_task(app, lock_until="started", on_locked="join")
def total(month: str) -> None: ...


@lockable_task(app, pydantic=True)
def validated(conflict: Conflict) -> None: ...


@lockable_task(app, bind=True, run_limits=[RateLimit("api:{account}", "10/s"), RLock("a"), ReadWriteLock("b").read])
def push(self: LockableTask, account: str) -> None:
    raise self.back_off(timedelta(seconds=5), name="api:{account}")


class Limited(LockableTask):
    run_limits = (RateLimit("api", 2.5, burst=5), RLock("a"))


class LimitedByMethod(LockableTask):
    def run_limits(self, account: str) -> list[RateLimit]:
        return [RateLimit(account, "1/s")]


@lockable_task(app, bind=True, run_limits=[RateLimit("tokens", "9/s", burst=80, cost="{estimate}")], head_start=120)
def complete(self: LockableTask, estimate: int) -> None:
    self.report_cost(12.5, name="tokens")


@lockable_task(app, lock_until="succeeded", lock_period=86400, lock_key="charge:{key}", keep_failed=timedelta(days=3))
def charge(key: str) -> None: ...


@lockable_task(app, concurrency_key="ledger", concurrency_on_failure="pause", concurrency_max_waiting=0)
def post(entry: int) -> None: ...


@lockable_task(app, batch_arg="doc_ids", batch_size=100, batch_wait=timedelta(seconds=2))
def index(doc_ids: list[int]) -> None: ...


class Steered(LockableTask):
    concurrency_key = "{tenant}"
    concurrency_on_failure = "pause"
    concurrency_max_waiting = 10
    keep_failed = timedelta(days=3)
    batch_arg = "doc_ids"
    batch_size = 50
    batch_wait = 0.5

    def head_start(self, tenant: str, doc_ids: list[int]) -> float:
        return 120


def steer() -> tuple[bool, int, int | None, float | None]:
    complete.apply_async((7,), head_start=timedelta(minutes=-2))
    complete.retry(head_start=5)
    charge.apply_async(("a",), lock_until="succeeded", lock=60)
    celery_lockable.send_task(app, "complete", (7,), head_start=120)
    with RateLimit("tokens", "9/s", burst=80, cost=40) as tokens:
        tokens.report_cost(12)
    operations.set_limit(app, "rate", "tokens", "2/s", burst=5)
    operations.set_limit(app, "lane", "ledger", 0)
    count = operations.demand(app)["celery"] + operations.replay(app, lane="hook:*") + operations.discard(app, "id")
    call = operations.failed(app, task="charge")[0]
    return operations.reset_limit(app, "rate", "tokens"), count, call.position, call.starts_in


def mistaken_steering() -> None:
    lockable_task(head_start=[120])  # type: ignore[call-overload]
    lockable_task(keep_failed=[3])  # type: ignore[call-overload]
    lockable_task(concurrency_on_failure="stop")  # type: ignore[call-overload]
    lockable_task(concurrency_max_waiting="many")  # type: ignore[call-overload]
    lockable_task(batch_arg=["doc_ids"])  # type: ignore[call-overload]
    lockable_task(batch_size=2.5)  # type: ignore[call-overload]
    lockable_task(batch_wait=[2])  # type: ignore[call-overload]
    complete.apply_async(head_start=[120])  # type: ignore[call-overload]
    complete.retry(head_start=[120])  # type: ignore[call-overload]
    celery_lockable.send_task(app, "complete", head_start=[120])  # type: ignore[call-overload]
    complete.report_cost(None)  # type: ignore[arg-type]
    index.delay(7)  # type: ignore[arg-type]
    RateLimit("tokens", 1, cost=[1])  # type: ignore[arg-type]
    RateLimit("tokens", 1).report_cost(None)  # type: ignore[arg-type]
    operations.set_limit(app, "rate", "tokens", None)  # type: ignore[arg-type]


@RateLimit("api", "10/s")
async def polite(account: str) -> bool:
    async with RateLimit(account, 1, timeout=5) as limit:
        return limit.acquire(blocking=False)


def correct() -> tuple[bool, bool, str, str, int, bool]:
    result = rebuild.delay(7, force=True)
    again = rebuild.apply_async((7,), lock=10, countdown=1)
    validated.delay({"key": "k"})
    (rebuild.si(7) | fetch.s()).delay()
    celery_lockable.send_task(app, "rebuild", (7,), lock=10, lock_key="report:7", countdown=1, tenant="acme")
    operations.lanes(app)
    LockableCollector(app)
    named: LockableTask[[str], int] = fetch
    return result.duplicate, again.duplicate, result.get(timeout=5), rebuild(7), named.delay("a").get(), plain.unlock(7)


def correct_calls(task: LockableTask, options: dict[str, Any]) -> None:
    task.apply_async(lock=timedelta(1), lock_until="finished", lock_key=7, lock_bypass=False, on_locked="join")
    task.apply_async(lock=None, on_locked=lambda conflict: print(conflict.task_id), **options)
    task.apply_async(concurrency_key="a", concurrency_limit=2, concurrency_replace="waiting")
    task.apply_async(debounce_period=2, debounce_key="a", debounce_max_wait="30")
    task.apply_async((7,), {}, "id", countdown=1.5, queue="a", headers={"a": 1}, retry=False, tenant="acme")
    task.retry((7,), exc=OSError(), countdown=1, concurrency_key="slow")
    task.back_off(options.get("Retry-After"))
    RateLimit("api", 1).back_off(b"3")


class WithOwnOptions(LockableTask):
    def apply_async(
        self,
        args: Any = None,
        kwargs: Any = None,
        task_id: Any = None,
        producer: Any = None,
        link: Any = None,
        link_error: Any = None,
        shadow: Any = None,
        **options: Any,
    ) -> AsyncResult[Any]:
        return super().apply_async(args, kwargs, lock=10, **options)

    def retry(self, *args: Any, **options: Any) -> Any:
        return super().retry(*args, **options)


@aio.Semaphore("exports", 3)
async def export(report: int) -> int | None:
    async with aio.ReadWriteLock("a").read as reading:
        await reading.extend()
    with RLock("a"), ReadWriteLock("a").write as writing:
        return writing.fence


async def mistaken_with_asyncio() -> None:
    await export("seven")  # type: ignore[arg-type]
    await polite(7)  # type: ignore[arg-type]
    aio.Lock("a").release()  # type: ignore[unused-coroutine]
    aio.Lock("a")(correct)  # type: ignore[arg-type]
    with aio.Lock("a"):  # type: ignore[attr-defined]
        pass


def mistaken() -> None:
    lockable_task(app, lock_untill="finished")  # type: ignore[call-overload]
    lockable_task(app, lock_until="done")  # type: ignore[call-overload]
    lockable_task(concurrency_limit="many")  # type: ignore[call-overload]
    lockable_task(concurrency_replace="all")  # type: ignore[call-overload]
    lockable_task(run_limits=["10/s"])  # type: ignore[list-item]
    lockable_task(run_limits=[ReadWriteLock("a")])  # type: ignore[list-item]
    rebuild.apply_async(lock_until="finishd")  # type: ignore[call-overload]
    rebuild.apply_async(lock=[10])  # type: ignore[call-overload]
    rebuild.apply_async(lock_key=lambda: "a")  # type: ignore[call-overload]
    rebuild.apply_async(lock_bypass="yes")  # type: ignore[call-overload]
    rebuild.apply_async(on_locked="skip")  # type: ignore[call-overload]
    rebuild.apply_async(on_locked=lambda conflict: conflict.holder)  # type: ignore[attr-defined]
    rebuild.apply_async(concurrency_key=["a"])  # type: ignore[call-overload]
    rebuild.apply_async(concurrency_limit="many")  # type: ignore[call-overload]
    rebuild.apply_async(concurrency_replace="all")  # type: ignore[call-overload]
    rebuild.apply_async(debounce_period=[2])  # type: ignore[call-overload]
    rebuild.apply_async(debounce_key=["a"])  # type: ignore[call-overload]
    rebuild.apply_async(debounce_max_wait=[30])  # type: ignore[call-overload]
    rebuild.retry(lock_until="finishd")  # type: ignore[call-overload]
    celery_lockable.send_task(app, "rebuild", lock_until="finishd")  # type: ignore[call-overload]
    rebuild.delay("seven")  # type: ignore[arg-type]
    rebuild.is_locked(7, forced=True)  # type: ignore[call-arg]
    plain.delay()  # type: ignore[call-arg]
    fetch.delay(7)  # type: ignore[arg-type]
    len(rebuild.delay(7).duplicate)  # type: ignore[arg-type]
    len(rebuild.apply_async((7,)).duplicate)  # type: ignore[arg-type]
    len(plain.delay(7).get())  # type: ignore[arg-type]

    class Wrong(LockableTask):
        concurrency_key = 7  # type: ignore[assignment]
