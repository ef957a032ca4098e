"""Giving one delivery to the pool, and learning for certain when its body has stopped."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from billiard.einfo import ExceptionInfo
from billiard.exceptions import TimeLimitExceeded
from celery.concurrency.solo import TaskPool as SoloPool
from celery.exceptions import WorkerShutdown, WorkerTerminate
from celery.worker import state

from celery_lockable.compat import shutdown
from celery_lockable.limits.protocol import Refusal
from celery_lockable.limits.running import Grant, run_granted

if TYPE_CHECKING:
    from celery_lockable.worker.delivery import Delivery

logger = logging.getLogger(__name__)

#: A child may exit just after sending its result, which then needs a moment to be read.
_RESULT_GRACE = 0.5


class Job:
    """Stands in for the pool while Celery submits one request."""

    def __init__(self, delivery: Delivery, pool: Any) -> None:
        self._delivery, self._pool = delivery, pool
        self._loop, self._worker = delivery.gate.loop, delivery.gate.consumer.controller
        self._grant = Grant("")
        self._result: Any = None  # billiard's, under prefork
        self._seen_dead: float | None = None
        self.submitted = self._stopped = False
        # Whether to report without waiting for the loop's next turn, which under solo may follow another task.
        self._on_loop = isinstance(pool, SoloPool)

    def apply_async(self, target: Callable[..., Any], args: tuple[Any, ...], **options: Any) -> Any:
        self._grant.task_id = options["correlation_id"]
        if self._delivery.desk:
            self._limit_time(options)
        self.submitted = True
        if self._pool.uses_semaphore:
            return self._in_child(target, args, options)
        submit = partial(self._in_process, target, args, options)
        if self._pool.is_green:  # a full gevent pool blocks whoever submits to it
            self._pool.spawn_n(submit)
        else:
            submit()
        return None

    def decline(self, refusal: Refusal) -> None:
        """Give the pool slot back. Done at once, that would run the next request inside this one."""
        if self._pool.uses_semaphore and self._worker.semaphore:
            self._loop.post(self._worker.semaphore.release)
        self._report(partial(self._delivery.refused, refusal))

    def forget(self) -> None:
        self._result = None

    def survive_flush(self) -> None:
        """Closing the consumer makes prefork forget jobs, even some that a child has. They would never report."""
        result = self._result
        if result is not None and not result.ready() and result._job not in result._cache:
            if result._write_to is not None and result._write_to._is_alive():
                result._cache[result._job] = result
            else:
                self._delivery.stopped(cut_short=True)

    def has_stopped(self) -> bool:
        """A job that no child has accepted may yet be written to one, even if the first that it went to has died."""
        result = self._result
        return self._stopped or (result is not None and bool(result._worker_pid) and self._child_is_dead())

    def _child_is_dead(self) -> bool:
        """Also true of a job that has not been written to a child."""
        if (result := self._result) is None:
            return False
        pid = result._worker_pid or getattr(result._write_to, "pid", None)
        return not any(child.pid == pid and child._is_alive() for child in list(getattr(self._pool._pool, "_pool", ())))

    def notice_death(self, *, final: bool) -> None:
        if self._child_is_dead():
            self._seen_dead = self._seen_dead or monotonic()
            if final or monotonic() > self._seen_dead + _RESULT_GRACE:
                self._delivery.stopped(cut_short=not self._result.ready())
        else:
            self._seen_dead = None

    def _limit_time(self, options: dict[str, Any]) -> None:
        if limit := self._delivery.gate.settings.serial_lock_timeout:
            options["timeout"] = hard = min(options["timeout"] or self._worker.time_limit or limit, limit)
            if soft := options["soft_timeout"] or self._worker.soft_time_limit:
                options["soft_timeout"] = min(soft, hard)  # prefork only sets the hard timer when the soft one fires

    def _report(self, step: Callable[[], None]) -> None:
        if self._on_loop:
            self._loop.run(step)
        else:
            self._loop.post(step)

    def _then_stopped(self, callback: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._stopped = True
        try:
            callback(*args, **kwargs)
        finally:
            self._report(self._delivery.stopped)

    def _in_child(self, target: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if refusal := self._delivery.begin(self._grant):
            return self.decline(refusal)
        options["callback"] = partial(self._child_returned, options["callback"])
        options["error_callback"] = partial(self._child_failed, options["error_callback"])
        try:
            self._result = self._pool.apply_async(run_granted, args=(self._grant, target, *args), **options)
        finally:
            if self._result is None:  # the pool is closed
                self._report(self._delivery.stopped)
        return self._result

    def _child_returned(self, callback: Callable[..., Any], outcome: Any) -> None:
        self._on_loop = self._worker.hub is not None and not shutdown.has_begun()  # else a thread or a signal handler
        self._then_stopped(callback, outcome)

    def _child_failed(self, callback: Callable[..., Any], info: Any) -> None:
        """A time limit is reported before the child is killed."""
        if info.type is not TimeLimitExceeded:
            return self._then_stopped(callback, info)
        self._loop.later(0.01, self._await_death)
        callback(info)
        return None

    def _await_death(self) -> None:
        if self._delivery.ended or self._child_is_dead():
            self._delivery.stopped()
        else:
            self._loop.later(0.01, self._await_death)

    def _requeue_interrupted(self) -> None:
        """Celery cancels a greenlet as a success, and under solo raises into the body. It would acknowledge both."""
        request = self._delivery.request
        if request.task.acks_late and request.id not in state.revoked:
            request.reject(requeue=True)

    def _in_process(self, target: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> None:
        """These pools queue what they are given, so the guards are passed in the thread that runs the body.

        They never call the error callback, and so leave a message unsettled if Celery's tracer fails, as when the
        result cannot be stored. It would then run again and again, so this treats errors as prefork does.
        """
        accept, succeed, time_out = options["accept_callback"], options["callback"], options["timeout_callback"]
        accepted: list[tuple[Any, ...]] = []
        refusal: Refusal | None = Refusal.WAIT

        def run() -> Any:
            nonlocal refusal
            if refusal := self._delivery.begin(self._grant):
                return None
            try:
                accept(*accepted[0])
            except Exception:
                logger.exception("Celery failed to note the start of task %r", self._grant.task_id)
            try:
                outcome = run_granted(self._grant, target, *args)
            except Exception:
                return ExceptionInfo()
            except (WorkerShutdown, WorkerTerminate):  # no callback follows these
                self._report(self._delivery.stopped)
                raise
            except BaseException as error:
                if type(error).__name__ == "GreenletExit":
                    self._requeue_interrupted()
                raise
            if shutdown.broke_into(outcome[1]):
                self._requeue_interrupted()
            return outcome

        def finish(callback: Callable[..., Any], *values: Any) -> None:
            if refusal:
                return self.decline(refusal)
            self._then_stopped(options["error_callback"] if isinstance(values[0], ExceptionInfo) else callback, *values)

        callbacks = {"callback": partial(finish, succeed), "timeout_callback": partial(finish, time_out)}
        self._pool.apply_async(
            run, **options | callbacks | {"accept_callback": lambda *values: accepted.append(values)}
        )
