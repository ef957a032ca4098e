"""``lock_until="succeeded"``: a "finished" lock whose success leaves a mark until the call's period is over.

The mark is what keeps a call from running twice, as every call looks for it when it starts. So admission may let a
second call in whenever it is in doubt.
"""

from __future__ import annotations

from contextlib import suppress
from datetime import timedelta
from functools import partial

from celery import states
from celery.app.task import Context

from celery_lockable import values
from celery_lockable.compat.types import App, Task
from celery_lockable.errors import ArgumentsDiffer, ConfigurationError, LockableError
from celery_lockable.limits.protocol import Holder
from celery_lockable.limits.running import SharedResult
from celery_lockable.model.header import LockPart
from celery_lockable.outcome import backend_for, stored_state, unpack_result
from celery_lockable.store.commands import BlockingCall, Command, Service, T
from celery_lockable.task_locks.claims import TaskLock

#: The most failed holders that one call passes. A lock has more than one only in a race.
_MOST_FAILED_HOLDERS = 3


def has_other_arguments(part: LockPart, holder: Holder) -> bool:
    return bool(part.digest and holder.digest and part.digest != holder.digest)


async def admit(app: App, lock: TaskLock, part: LockPart, command: Command[T]) -> T:
    """Send a command that admits a call or returns the holder. A holder whose failure is stored keeps no call out.

    Celery stores some failures, such as a time limit or a death, before the lock can be freed. Whoever has seen such
    a failure must be able to call again.
    """
    for _ in range(_MOST_FAILED_HOLDERS if part.keeps else 0):
        answer = await lock.past_lost_holders(command, part.period)
        if not (isinstance(answer, Holder) and answer.state != "succeeded" and await _has_failed(app, answer)):
            return answer
        await lock.mark_revoked(answer.task_id)
    return await lock.past_lost_holders(command, part.period)


async def _has_failed(app: App, holder: Holder) -> bool:
    with suppress(Exception):  # while the result backend is down, nobody can see a failure
        read = partial(stored_state, app, Context(id=holder.task_id, task=holder.task_name))
        return await BlockingCall(Service.BACKEND, read) in (states.FAILURE, states.REVOKED)
    return False


def forget_failure(app: App, request: Context) -> None:
    """Remove an earlier call's failure from under a reused task id, where it would pass for the new call's."""
    with suppress(Exception):  # the call can be sent without the result backend
        if stored_state(app, request) == states.FAILURE:
            backend_for(app, request).forget(request.id)


def result_of(app: App, part: LockPart, holder: Holder) -> BlockingCall[SharedResult | None]:
    """Return the work that finds what a call gets from the holder's success. None is a result that is not stored."""

    if has_other_arguments(part, holder):
        return shared_error(app, holder, ArgumentsDiffer(part.key, holder.task_id))

    def read() -> SharedResult | None:
        request = Context(id=holder.task_id, task=holder.task_name)
        backend = backend_for(app, request)
        if holder.value:
            with suppress(Exception):  # a deploy may have changed the serializer
                return SharedResult(unpack_result(backend, holder.value), is_error=False)
        if stored_state(app, request) == states.SUCCESS:
            return SharedResult(backend.get_task_meta(holder.task_id)["result"], is_error=False)
        return None

    return BlockingCall(Service.BACKEND, read)


async def share(app: App, part: LockPart, holder: Holder) -> SharedResult:
    """Return what a call gets from a success whose holder has nothing left to store."""
    return await result_of(app, part, holder) or await missing_result(app, part, holder)


def no_result_error(key: str, task_id: str) -> LockableError:
    """Return the error for a success whose result is nowhere. The call must not run again."""
    return LockableError(f"task {task_id!r} has succeeded under the lock {key!r}, but has no stored result")


def missing_result(app: App, part: LockPart, holder: Holder) -> BlockingCall[SharedResult]:
    work = shared_error(app, holder, no_result_error(part.key, holder.task_id))
    return BlockingCall(work.service, lambda: work.do()._replace(is_of_a_success=True))


def shared_error(app: App, holder: Holder, error: Exception) -> BlockingCall[SharedResult]:
    """Return the work that makes the result of a call which raises ``error`` in place of running."""
    request = Context(task=holder.task_name)
    return BlockingCall(
        Service.BACKEND, lambda: SharedResult(backend_for(app, request).prepare_exception(error), is_error=True)
    )


def check_period(task: Task, seconds: float) -> None:
    """Refuse a period that is longer than results last, as a late duplicate would then find none."""
    conf = task.app.conf  # not the backend: making one may block
    expires = conf.result_expires
    lasts = expires.total_seconds() if isinstance(expires, timedelta) else float(expires or 0)
    if conf.result_backend and not getattr(task, "ignore_result", False) and 0 < lasts < seconds:
        raise ConfigurationError(
            f"task {task.name}: with lock_until='succeeded' its period is {values.duration(seconds)}, but "
            f"result_expires is {values.duration(lasts)}; raise result_expires, or shorten the period"
        )
