"""``lockable_task``: Celery's task decorator, with options and arguments that a type checker can check."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Concatenate, Literal, TypedDict, overload

from celery import Celery, shared_task

from celery_lockable import values
from celery_lockable.calls.options import LockUntil, ReplaceMode
from celery_lockable.compat.typed_task import P, R
from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError
from celery_lockable.task import Listed, LockableTask

if TYPE_CHECKING:
    from typing_extensions import Unpack


class TaskOptions(TypedDict, total=False):
    """The options of ``lockable_task``, except ``bind`` and ``pydantic``, which change the task's type."""

    base: type[LockableTask]
    lock_period: values.Duration | Callable[..., values.Duration | None] | None
    lock_until: LockUntil | None
    lock_key: str | Callable[..., object] | None
    lock_args: Sequence[str] | None
    lock_ignore: Sequence[str] | None
    on_locked: Literal["raise", "join"] | Callable[..., object] | None
    concurrency_key: str | Callable[..., object] | None
    concurrency_limit: int | Callable[..., int] | None
    concurrency_replace: ReplaceMode | None
    concurrency_on_failure: Literal["continue", "pause"] | None
    concurrency_max_waiting: int | None
    head_start: values.Duration | Callable[..., values.Duration | None] | None
    batch_arg: str | None
    batch_size: int | None
    batch_wait: values.Duration | None
    keep_failed: values.Duration | None
    debounce_period: values.Duration | Callable[..., values.Duration | None] | None
    debounce_key: str | Callable[..., object] | None
    debounce_max_wait: values.Duration | None
    max_deliveries: int | None
    run_limits: Sequence[Listed] | Callable[..., Sequence[Listed]] | None

    # Celery's own options.
    name: str
    shared: bool
    lazy: bool
    typing: bool
    Request: str | type
    queue: str
    exchange: str
    routing_key: str
    priority: int | None
    serializer: str
    compression: str
    expires: float | datetime | None
    rate_limit: str | float | None
    time_limit: float | None
    soft_time_limit: float | None
    acks_late: bool
    acks_on_failure: bool
    acks_on_timeout: bool
    acks_on_failure_or_timeout: bool
    reject_on_worker_lost: bool
    retry_on_worker_lost: bool
    max_retries: int | None
    default_retry_delay: float
    autoretry_for: Sequence[type[BaseException]]
    dont_autoretry_for: Sequence[type[BaseException]]
    retry_kwargs: Mapping[str, object]
    retry_backoff: float
    retry_backoff_max: float
    retry_jitter: bool
    throws: tuple[type[BaseException], ...]
    backend: object
    ignore_result: bool
    store_errors_even_if_ignored: bool
    store_eager_result: bool
    resultrepr_maxsize: int
    track_started: bool
    trail: bool
    send_events: bool
    pydantic_strict: bool
    pydantic_context: Mapping[str, object]
    pydantic_dump_kwargs: Mapping[str, object]


@overload
def lockable_task(
    app: App | None = None,
    *,
    bind: Literal[False] = False,
    pydantic: Literal[False] = False,
    **options: Unpack[TaskOptions],
) -> Callable[[Callable[P, R]], LockableTask[P, R]]: ...
@overload  # callers leave out the function's first parameter, which gets the task
def lockable_task(
    app: App | None = None, *, bind: Literal[True], pydantic: Literal[False] = False, **options: Unpack[TaskOptions]
) -> Callable[[Callable[Concatenate[Any, P], R]], LockableTask[P, R]]: ...
@overload  # callers send and get dicts where the function has models, so its signature says nothing about them
def lockable_task(
    app: App | None = None, *, bind: bool = False, pydantic: Literal[True], **options: Unpack[TaskOptions]
) -> Callable[[Callable[..., object]], LockableTask]: ...
def lockable_task(app: App | None = None, **options: object) -> Callable[..., object]:
    """Make a function a LockableTask, as ``app.task(base=LockableTask)`` does, or ``shared_task`` without an app."""
    if not (app is None or isinstance(app, Celery)):
        raise ConfigurationError(
            f"lockable_task takes a Celery app, not {values.shown(app)}; write @lockable_task(app) or @lockable_task()"
        )
    base = options.setdefault("base", LockableTask)
    if not (isinstance(base, type) and issubclass(base, LockableTask)):
        raise ConfigurationError(f"the base of a lockable_task must derive from LockableTask; {base!r} does not")
    decorate: Callable[..., object] = (shared_task if app is None else app.task)(**options)
    return decorate
