"""The two ways to make a guarded call: the base class ``LockableTask``, and ``send_task``."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial, wraps
from types import GenericAlias
from typing import TYPE_CHECKING, Any, overload

from celery import Task
from celery.exceptions import Reject
from celery.result import AsyncResult

from celery_lockable import runtime, values
from celery_lockable.calls.class_checks import check_task, warn_if_unguarded
from celery_lockable.calls.in_body import back_off, report_cost, requeue_after_back_off, run_under_limits
from celery_lockable.calls.options import CallOptions, LockUntil, OnLocked, ReplaceMode
from celery_lockable.calls.send import Call
from celery_lockable.calls.unread_options import ORDERED_BY_TIME, warn_of_typos
from celery_lockable.compat.typed_task import P, R, Result, TypedTask
from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError, RedisUnavailable
from celery_lockable.limits.running import current_grant, holds, run_body_or_hook
from celery_lockable.locks.retry_after import RetryAfter
from celery_lockable.locks.rules import BaseLock
from celery_lockable.model.task_class import is_lockable
from celery_lockable.rate_limit import RateLimit
from celery_lockable.task_locks.claims import Holder, TaskLock, note_replaced

Listed = BaseLock | RateLimit


class LockableTask(TypedTask[P, R]):
    """A task that can take a lock when it is called, and can wait its turn in a lane.

    With no lock or concurrency option it is a plain task. A method given for a key, a period or a limit takes the
    task, then the task's own arguments. For a type checker, ``P`` is the task's parameters and ``R`` its result.
    """

    #: Seconds, a timedelta or a method. Every call locks, and this wins over the call's ``lock``.
    lock_period: values.Duration | Callable[..., object] | None = None
    #: "period" (the default), "started", "finished" or "succeeded".
    lock_until: str | None = None
    #: A format string or a method. It replaces the whole key.
    lock_key: str | Callable[..., object] | None = None
    #: The parameters that count towards the key, or those that do not.
    lock_args: Sequence[str] | None = None
    lock_ignore: Sequence[str] | None = None
    #: A method that takes a Conflict, "raise" or "join".
    on_locked: str | Callable[..., object] | None = None
    #: A format string or a method. Calls with one key run in order, ``concurrency_limit`` (default 1) at a time.
    concurrency_key: str | Callable[..., object] | None = None
    concurrency_limit: int | str | Callable[..., object] | None = None
    #: "waiting" or "running": a new call cancels the calls that wait under its concurrency key, or all of them.
    concurrency_replace: str | None = None
    #: "continue" (the default) or "pause": whether a call that fails for good pauses its lane.
    concurrency_on_failure: str | None = None
    #: A new call raises LaneFull if this many calls wait in its lane.
    concurrency_max_waiting: int | str | None = None
    #: Seconds, a timedelta or a method. A call ranks as if it had come that much earlier.
    head_start: values.Duration | Callable[..., object] | None = None
    #: The parameter that takes a list. Calls whose other arguments are equal run as one, with their lists joined.
    batch_arg: str | None = None
    #: A batch is due once it has this many items (default 100), or this long after its first call (default 1 s).
    batch_size: int | str | None = None
    batch_wait: values.Duration | None = None
    #: How long a call that has failed for good is kept, so that it can be replayed.
    keep_failed: values.Duration | None = None
    #: Seconds, a timedelta or a method. A call runs only when no other with its ``debounce_key`` has come for so long.
    debounce_period: values.Duration | Callable[..., object] | None = None
    debounce_key: str | Callable[..., object] | None = None
    #: The longest that the first call of a burst is put off.
    debounce_max_wait: values.Duration | None = None
    #: The locks and rate limits to take before each attempt: a list, whose names are format strings, or a method.
    run_limits: Sequence[Listed] | Callable[..., object] | None = None
    #: Fail an ``acks_late`` call once it has killed its worker or been requeued this many times. Without it, a call
    #: fails after 20 deaths, and may be requeued for ever.
    max_deliveries: int | str | None = None

    _lockable = True

    if not TYPE_CHECKING:
        __class_getitem__ = classmethod(GenericAlias)  # older releases of Celery do not allow `Task[P, R]`

    def __init_subclass__(cls, **kwargs: object) -> None:
        # A lock must be freed after the body and before Celery stores the result, and Celery has no hook there. So
        # each subclass's `__call__` is wrapped: overriding it here would not do, as another base may never call ours.
        super().__init_subclass__(**kwargs)
        _wrap(cls, "__call__", is_body=True)
        if cls.before_start is not Task.before_start:
            _wrap(cls, "before_start", is_body=False)

    @classmethod
    def bind(cls, app: Any) -> Any:
        if cls.debounce_period or cls.concurrency_replace is not None:
            ORDERED_BY_TIME[cls.name] = app
        return super().bind(app)

    # Type checkers see only this signature. A TypedDict for `**options` would refuse Celery's options and the user's.
    @overload  # type: ignore[misc]
    def apply_async(
        self,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        task_id: str | None = None,
        producer: Any = None,
        link: Any = None,
        link_error: Any = None,
        shadow: str | None = None,
        *,
        lock: values.Duration | None = ...,
        lock_until: LockUntil | None = ...,
        lock_key: values.Key | None = ...,
        lock_bypass: bool | None = ...,
        on_locked: OnLocked | None = ...,
        concurrency_key: values.Key | None = ...,
        concurrency_limit: int | None = ...,
        concurrency_replace: ReplaceMode | None = ...,
        debounce_period: values.Duration | None = ...,
        debounce_key: values.Key | None = ...,
        debounce_max_wait: values.Duration | None = ...,
        head_start: values.Duration | None = ...,
        **options: Any,
    ) -> Result[R] | Any: ...
    def apply_async(
        self,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        task_id: str | None = None,
        producer: Any = None,
        link: Any = None,
        link_error: Any = None,
        shadow: str | None = None,
        **options: Any,
    ) -> Result[R] | Any:
        """Send the call unless its lock is held. The result's ``duplicate`` says which happened.

        Beside Celery's options it takes ``lock``, ``lock_until``, ``lock_key``, ``lock_bypass``, ``on_locked``,
        ``concurrency_key``, ``concurrency_limit``, ``concurrency_replace``, ``head_start`` and the three
        ``debounce_`` options.
        """
        warn_of_typos(self.name, options)  # an eager call is not published, so the signal would miss it
        warn_if_unguarded(self, options)
        named = {"task_id": task_id, "producer": producer, "link": link, "link_error": link_error, "shadow": shadow}
        options.update((name, value) for name, value in named.items() if value is not None)
        base, is_eager = super().apply_async, self.app.conf.task_always_eager
        publish, is_plain = partial(base, args, kwargs), getattr(base, "__func__", None) is Task.apply_async
        call = Call(self.app, self.name, self, args, kwargs, options, publish, is_eager=is_eager, is_plain=is_plain)
        return call.send()

    @overload  # type: ignore[misc]
    def retry(
        self,
        *args: Any,
        lock: values.Duration | None = ...,
        lock_until: LockUntil | None = ...,
        lock_key: values.Key | None = ...,
        lock_bypass: bool | None = ...,
        on_locked: OnLocked | None = ...,
        concurrency_key: values.Key | None = ...,
        concurrency_limit: int | None = ...,
        concurrency_replace: ReplaceMode | None = ...,
        debounce_period: values.Duration | None = ...,
        debounce_key: values.Key | None = ...,
        debounce_max_wait: values.Duration | None = ...,
        head_start: values.Duration | None = ...,
        **kwargs: Any,
    ) -> Any: ...
    def retry(self, *args: Any, **kwargs: Any) -> Any:
        """Celery's ``retry``, which here also takes the call options. A wrong one raises ConfigurationError."""
        try:
            return super().retry(*args, **kwargs)
        except Reject as rejection:
            if isinstance(rejection.reason, ConfigurationError):  # a rejection would drop the call and record nothing
                raise rejection.reason from rejection.reason.__cause__
            raise

    def on_replace(self, sig: Any) -> Any:
        """Celery's hook for ``self.replace``. It also tells this call's duplicates that its result is still to come."""
        if (grant := current_grant(self)) and grant.on_success:
            raise ConfigurationError(
                f"{self.name} cannot replace itself under lock_until='succeeded', as nothing would mark the "
                "replacement's success; put that option on the task that does the work"
            )
        if holds("task lock") and not self.request.ignore_result:
            store = runtime.store_for(self.app)
            with suppress(RedisUnavailable):
                store.run(note_replaced(store, self.request.id))
        return super().on_replace(sig)

    def back_off(self, seconds: RetryAfter, name: str | None = None) -> Exception:
        """Write ``raise self.back_off(seconds)``. It stops all starts under the task's rate limits, or the one named.

        A task with a concurrency key and no rate limit stops its lane instead.
        ``seconds`` is a duration, or a Retry-After header as the server sent it. This call then runs again before those
        that wait, and spends no retry.
        """
        raise back_off(self, seconds, name)

    def report_cost(self, actual: float, name: str | None = None) -> None:
        """Correct what this attempt has cost at its rate limit, up or down. If several have a cost, give ``name``."""
        report_cost(self, actual, name)

    def delay_on_commit(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Call ``delay`` when Django's transaction commits. A rolled-back call takes no lock."""
        self._from_django("delay_on_commit")(*args, **kwargs)

    def apply_async_on_commit(self, /, *args: Any, **kwargs: Any) -> None:
        """Call ``apply_async`` when Django's transaction commits."""
        self._from_django("apply_async_on_commit")(*args, **kwargs)

    def is_locked(self, /, *args: P.args, **kwargs: P.kwargs) -> bool:
        """Whether the lock of a call with these arguments is held."""
        return self._holder(args, kwargs) is not None

    def lock_ttl(self, /, *args: P.args, **kwargs: P.kwargs) -> float | None:
        """Seconds until the lock for these arguments lapses unless it is renewed, or None if it is free."""
        holder = self._holder(args, kwargs)
        return holder.ttl if holder else None

    def unlock(self, /, *args: P.args, **kwargs: P.kwargs) -> bool:
        """Free the lock for these arguments, and return whether it was held. A running task is not overlapped."""
        lock = self._task_lock(args, kwargs)
        return runtime.store_for(self.app).run(lock.unlock()) if lock else False

    def _holder(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Holder | None:
        lock = self._task_lock(args, kwargs)
        return runtime.store_for(self.app).run(lock.holder()) if lock else None

    def _task_lock(self, args: Sequence[object], kwargs: Mapping[str, object]) -> TaskLock | None:
        check_task(self)
        if not runtime.settings_for(self.app).enabled:
            return None
        return TaskLock(runtime.store_for(self.app), CallOptions(self.name, self, args, kwargs, {}).lock_key())

    def _from_django(self, name: str) -> Callable[..., object]:
        """Find a method of Celery's DjangoTask. That is the app's base class, which ``base=LockableTask`` replaces."""
        from celery.contrib.django.task import DjangoTask

        return getattr(super(), name, None) or partial(getattr(DjangoTask, name), self)


# Type checkers see only this signature. A TypedDict for `**options` would refuse Celery's options and the user's.
@overload  # type: ignore[misc]
def send_task(
    app: App,
    name: str,
    args: Sequence[object] | None = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    lock: values.Duration | None = ...,
    lock_until: LockUntil | None = ...,
    lock_key: values.Key | None = ...,
    lock_bypass: bool | None = ...,
    on_locked: OnLocked | None = ...,
    concurrency_key: values.Key | None = ...,
    concurrency_limit: int | None = ...,
    concurrency_replace: ReplaceMode | None = ...,
    debounce_period: values.Duration | None = ...,
    debounce_key: values.Key | None = ...,
    debounce_max_wait: values.Duration | None = ...,
    head_start: values.Duration | None = ...,
    **options: Any,
) -> AsyncResult: ...
def send_task(
    app: App,
    name: str,
    args: Sequence[object] | None = None,
    kwargs: Mapping[str, object] | None = None,
    **options: Any,
) -> AsyncResult:
    """``app.send_task`` with the call options of a LockableTask, for a producer without the task's code.

    Without that code, a lock needs ``lock_key``.
    """
    if is_lockable(task := app.tasks.get(name)):
        warn_if_unguarded(task, options)
    publish = partial(app.send_task, name, args, kwargs)
    return Call(app, name, task, args, kwargs, options, publish).send()


def _wrap(cls: type[LockableTask], name: str, *, is_body: bool) -> None:
    """Make the method ``name`` run through ``run_body_or_hook``, unless it already does."""
    found = getattr(cls, name)
    if getattr(found, "_lockable_wrapper", None) is found:
        return
    own = vars(cls).get(name)

    @wraps(found)
    def wrapper(self: LockableTask, /, *args: object, **kwargs: object) -> object:
        inner = own.__get__(self) if own else getattr(super(cls, self), name)
        step = partial(inner, *args, **kwargs)
        if is_body and (self.run_limits is not None or self.concurrency_key is not None) and self.request.is_eager:
            step = partial(run_under_limits, self, step)
        elif self.run_limits is not None:
            step = partial(requeue_after_back_off, step)
        return run_body_or_hook(self, step, is_body=is_body)

    wrapper._lockable_wrapper = wrapper  # type: ignore[attr-defined]
    setattr(cls, name, wrapper)
