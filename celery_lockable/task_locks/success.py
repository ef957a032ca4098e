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
from celery_lockable.limits.running import SharedResult
from celery_lockable.model.header import LockPart
from celery_lockable.outcome import backend_for, stored_state, unpack_result
from celery_lockable.store.commands import BlockingCall, Command, Service, T
from celery_lockable.task_locks.claims import Holder, TaskLock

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


def result_of(app: App, part: LockPart, holder: Holder, *, may_yet_be_stored: bool = False) -> SharedResult | None:
    """Return what a call gets from the holder's success, or None if it must wait for that. This blocks."""
    request = Context(id=holder.task_id, task=holder.task_name)
    backend = backend_for(app, request)
    if has_other_arguments(part, holder):
        return SharedResult(backend.prepare_exception(ArgumentsDiffer(part.key, holder.task_id)), is_error=True)
    if holder.value:
        with suppress(Exception):  # a deploy may have changed the serializer
            return SharedResult(unpack_result(backend, holder.value), is_error=False)
    if stored_state(app, request) == states.SUCCESS:
        return SharedResult(backend.get_task_meta(holder.task_id)["result"], is_error=False)
    if may_yet_be_stored:
        return None
    error = backend.prepare_exception(no_result_error(part.key, holder.task_id))
    return SharedResult(error, is_error=True, is_of_a_success=True)


def no_result_error(key: str, task_id: str) -> LockableError:
    """Return the error for a success whose result is nowhere. The call must not run again."""
    return LockableError(f"task {task_id!r} has succeeded under the lock {key!r}, but has no stored result")


def result_lifetime(app: App, setting: str = "result_expires") -> float:
    """The seconds for which results are kept, or 0 for ever. It asks no backend, as making one may block."""
    given = app.conf.get(setting)
    return given.total_seconds() if isinstance(given, timedelta) else float(given or 0)


def check_period(task: Task, seconds: float) -> None:
    """Refuse a period that is longer than results last, as a late duplicate would then find none."""
    lasts = result_lifetime(task.app)
    if task.app.conf.result_backend and not getattr(task, "ignore_result", False) and 0 < lasts < seconds:
        raise ConfigurationError(
            f"task {task.name}: with lock_until='succeeded' its period is {values.duration(seconds)}, but "
            f"result_expires is {values.duration(lasts)}; raise result_expires, or shorten the period"
        )
