"""What a guarded task carries into the pool, and what it does there around its body."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from functools import partial
from time import monotonic, sleep
from typing import Any, NamedTuple

import celery.signals
from billiard.einfo import ExceptionInfo
from celery.backends.base import DisabledBackend
from celery.exceptions import Ignore, Reject, Retry

from celery_lockable import runtime, tracing
from celery_lockable.compat.requests import BODY_ENDING
from celery_lockable.compat.types import Task
from celery_lockable.errors import LockableError, LockLost, RedisUnavailable
from celery_lockable.locks import held_by_worker
from celery_lockable.locks.semaphores import Wanted
from celery_lockable.model.run_limits import RunLimit
from celery_lockable.outcome import pack_result
from celery_lockable.scheduler import Scheduler
from celery_lockable.store import Store
from celery_lockable.store.commands import Argument, Command, T
from celery_lockable.store.lease import Lease

logger = logging.getLogger(__name__)

_HOOKS = ("on_success", "on_failure", "after_return")
_SIGNALS = (celery.signals.task_success, celery.signals.task_failure, celery.signals.task_postrun)


class SharedResult(NamedTuple):
    """The result of the holder that a call has joined, or whose success it has found."""

    value: object  # an error is in the form in which the result backend stores it
    is_error: bool
    is_of_a_success: bool = False  # the error only says that a success has left no result


class Grant:
    """The right to run one body. It is pickled on its way to a prefork child, so it holds only plain data."""

    def __init__(self, task_id: str) -> None:
        self.task_id, self.fence, self.entered = task_id, 0, False
        #: The seconds from the call, or its ETA, to its start.
        self.waited = 0.0
        #: Each lease's kind, key, Redis keys and token.
        self.leases: list[tuple[str, str, tuple[str, ...], str]] = []
        #: Each listed lock or semaphore, with its lease, its fence and whether it is an RLock.
        self.permits: list[tuple[Wanted, Lease, int, bool]] = []
        #: The scheduler's token for this start, if the call is in a lane, where a newer call may replace it.
        self.start: str | None = None
        #: A newer call may have the body terminated, but not what Celery does after the body.
        self.is_replaceable = self.body_has_ended = False
        #: A prefork child sets this. It is called with the body's error, before anything is freed.
        self.on_error: Callable[[Exception], None] | None = None
        #: The holder's result, if that is to be returned or raised in place of running the body.
        self.shared: SharedResult | None = None
        #: "returned", or "goes on" after a retry or the like. None if the body has failed or not ended.
        self.body_ending: str | None = None
        #: The keys and arguments of the script that marks a success. Its last argument is left for the result.
        self.on_success: tuple[Sequence[str], Sequence[Argument]] | None = None
        #: The call's rates, and when they counted its start, in ms on Redis's clock.
        self.rates: list[RunLimit] = []
        self.started_at = 0
        #: The command that frees a "finished" lock after the body, before Celery stores the result.
        self.after_body: Command[None] | None = None

    def add(self, lease: Lease, fence: int, key: str = "") -> None:
        self.leases.append((lease.kind, key or lease.key, lease.keys, lease.token))
        self.fence = max(self.fence, fence)


_grant: ContextVar[Grant | None] = ContextVar("celery_lockable_grant", default=None)


class CurrentLease:
    """The hold that a running task has on its lock, its lane's slot, its serial queue and its listed locks."""

    def __init__(self, store: Store, grant: Grant) -> None:
        self._store, self._leases = store, [Lease(*parts, store.settings.lease) for parts in grant.leases]
        #: Larger than the fence of every earlier run under the same lock, lane or queue.
        self.fence, self._start = grant.fence, grant.start

    def check(self) -> None:
        """Raise LockLost unless Redis confirms, now, that the hold stands."""
        for lease in self._leases:
            try:
                held = self._store.holds(lease)
                if held and self._start and lease.kind == "lane":
                    held = not self._store.run(Scheduler(self._store).is_replaced(self._start))
            except RedisUnavailable as error:
                raise LockLost(f"the lease on {lease.kind} {lease.key!r} cannot be confirmed. {error}") from error
            if not held:
                raise LockLost(f"the lease on {lease.kind} {lease.key!r} is lost; another task may be running")


_override: Callable[[CurrentLease | None], CurrentLease | None] | None = None


def current_lease() -> CurrentLease | None:
    """The lease of the guarded task that is running here, else None."""
    grant = _grant.get()
    lease = CurrentLease(runtime.store_for(runtime.current_task_app()), grant) if grant and grant.leases else None
    return _override(lease) if _override else lease


def override_lease(change: Callable[[CurrentLease | None], CurrentLease | None] | None) -> None:
    """For tests: pass what :func:`current_lease` finds, in any thread, through ``change``. None ends that."""
    global _override
    _override = change


def holds(kind: str, key: str | None = None) -> bool:
    """Whether the task that is running here has a lease of this kind, on ``key`` if that is given."""
    grant = _grant.get()
    return grant is not None and any(lease[0] == kind and key in (None, lease[1]) for lease in grant.leases)


def current_grant(task: Task) -> Grant | None:
    """The grant of the task's own call, if that is what is running here."""
    grant = _grant.get()
    return grant if grant and grant.task_id == task.request.id else None


def run_traced(grant: Grant, tracer: Callable[..., Any], *args: object) -> Any:
    """Run Celery's tracer for a worker. Note on any error how the body ended, as the error may have come after it.

    So a body that has returned is not kept to be run again, just because the result backend was down.
    """
    try:
        has_failed, info, _ = outcome = run_granted(grant, tracer, *args)
    except Exception as error:
        vars(error)[BODY_ENDING] = grant.body_ending
        raise
    if has_failed and isinstance(info, ExceptionInfo):
        vars(info)[BODY_ENDING] = grant.body_ending
    return outcome


def run_granted(grant: Grant, target: Callable[..., T], *args: object, **kwargs: object) -> T:
    """Call ``target`` with ``grant`` as the current grant, which ``run_body_or_hook`` and ``current_lease`` read."""
    token = _grant.set(grant)
    try:
        return target(*args, **kwargs)
    finally:
        _grant.reset(token)


def run_body_or_hook(task: Task, run: Callable[[], T], *, is_body: bool) -> T:
    """Run the body, or a hook before it, and free the lock before Celery stores what came of it."""
    grant = current_grant(task)
    if grant is None or grant.entered:
        return run()
    grant.entered = True
    tracing.describe_run(task, grant.waited)
    if is_body and grant.shared:
        run = partial(_end_as_holder, task, grant.shared)
    try:
        result = _with_permits(task, grant, run) if grant.permits else run()
    except Exception as error:
        if grant.on_error:
            grant.on_error(error)
        grant.body_has_ended, grant.body_ending = True, "goes on" if isinstance(error, (Retry, Ignore)) else None
        if grant.shared and grant.shared.is_of_a_success:  # so it is not kept, and no replay can run it again
            grant.body_ending = "returned"
        if isinstance(error, LockLost) and _gives_in(task, grant):
            raise Ignore from error
        if isinstance(error, Retry) and task.request.is_eager:
            grant.entered = False  # an eager retry runs under the same grant, and keeps the lock
        elif not (isinstance(error, Reject) and error.requeue):
            _free_lock(task, grant)
        raise
    if is_body:
        grant.body_has_ended, grant.body_ending = True, "returned"
        if grant.on_success:
            _mark_success(task, *grant.on_success, result)
        else:
            _free_lock(task, grant)
    else:
        grant.entered = False
    return result


def _end_as_holder(task: Task, shared: SharedResult) -> Any:
    if shared.is_error:
        raise task.backend.exception_to_python(shared.value)
    return shared.value


def _gives_in(task: Task, grant: Grant) -> bool:
    """If a newer call has replaced the running call, have Redis record it as revoked, and return True."""
    with suppress(LockableError):
        if grant.start:
            store = runtime.store_for(task.app)
            return store.run(Scheduler(store).is_replaced(grant.start, stops=True))
    return False


def _with_permits(task: Task, grant: Grant, run: Callable[[], T]) -> T:
    with ExitStack() as stack:
        for permit in grant.permits:
            stack.enter_context(held_by_worker(runtime.store_for(task.app), *permit))
        return run()


def _mark_success(task: Task, keys: Sequence[str], args: Sequence[Argument], result: object) -> None:
    """Mark the success on its lock. Wait out an outage for one lease, and then leave the mark to the worker."""
    store, value = runtime.store_for(task.app), pack_result(task.backend, result)
    deadline = monotonic() + store.settings.lease
    while True:
        try:
            store.server.run("task_lock/succeed", keys, *args, value)
            return
        except LockableError as error:
            if monotonic() >= deadline:
                return logger.warning(
                    "Task %s succeeded; its worker will mark that when it can. %s", task.request.id, error
                )
        sleep(0.1)


def _free_lock(task: Task, grant: Grant) -> None:
    """Send the grant's ``after_body`` if a new call may follow at once. Otherwise the worker frees the lock."""
    try:
        if grant.after_body and _may_be_called_again_at_once(task):
            runtime.store_for(task.app).run(grant.after_body)
    except LockableError as error:
        logger.warning("Task %s ended; its worker will free its lock when it can. %s", grant.task_id, error)


def _may_be_called_again_at_once(task: Task) -> bool:
    """Whether a result, a later workflow step or a hook follows the body. Each may lead to a new call."""
    request = task.request
    stores = not request.ignore_result or getattr(task, "store_errors_even_if_ignored", False)
    return bool(
        (stores and not isinstance(task.backend, DisabledBackend))
        or any((request.callbacks, request.errbacks, request.chain, request.chord, request.group))
        or any(getattr(type(task), hook) is not getattr(celery.Task, hook) for hook in _HOOKS)
        or any(each.receivers for each in _SIGNALS)
    )
