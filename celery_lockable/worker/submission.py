"""Gives one request to the pool, and learns for certain when its body has stopped."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from billiard.einfo import ExceptionInfo
from billiard.exceptions import Terminated, TimeLimitExceeded, WorkerLostError
from celery.exceptions import TaskRevokedError, WorkerShutdown, WorkerTerminate

from celery_lockable import threads
from celery_lockable.compat import shutdown
from celery_lockable.compat.pool import Job
from celery_lockable.compat.requests import GuardedRequest, error_of
from celery_lockable.limits.running import Grant, SharedResult, run_traced
from celery_lockable.worker.descendants import GRACE_SECONDS, Descendants, new_mark, run_in_child
from celery_lockable.worker.lifecycle import Event
from celery_lockable.worker.worker import Worker

logger = logging.getLogger(__name__)

#: A child may exit just after sending its result, which then needs a moment to be read.
_RESULT_GRACE = 0.5
#: How long a child may take to say that it has read a job.
_ACCEPT_GRACE = 2
#: The errors with which prefork reports that a child has died, or is about to, in the middle of a job.
_DEATHS = (Terminated, TimeLimitExceeded, WorkerLostError, SystemExit)

Callback = Callable[..., object]


class PoolSubmission:
    """One try to run a request. Celery uses it as the pool.

    ``start`` is called with a pool slot in hand. It returns the right to run the body, or else the event that ends this
    try. ``handle`` gets each event, on the loop.
    """

    def __init__(
        self,
        worker: Worker,
        request: GuardedRequest,
        time_limit: float | None,
        start: Callable[[], Grant | Event],
        handle: Callable[[Event], None],
    ) -> None:
        self._pool, self._loop, self._request, self._time_limit = worker.pool, worker.loop, request, time_limit
        self._start, self._handle = start, handle
        self._job: Job | None = None
        self._grant: Grant | None = None  # under prefork the child has a copy, so the body does not change this one
        #: A joined call's result, if the pool has failed and so may not have stored it.
        self.unstored_result: SharedResult | None = None
        self._seen_dead: float | None = None
        # The processes that a prefork body has started. None once they are stopped, or if the body may keep them.
        self._descendants: Descendants | None = None
        self._was_signalled = self._is_stopping_descendants = False
        self._submitted = self._over = self._is_terminating = self._was_terminated = False
        # Whether to report without waiting for the loop's next turn, which under solo may follow another task.
        self._on_loop = worker.pool.is_solo

    def submit(self) -> None:
        try:
            self._request.submit_to(self)
        except TaskRevokedError:
            self._decline(Event.REVOKED)
        except Exception:
            if shutdown.is_cold():  # it has closed the pool
                return self._handle(Event.HAND_BACK)
            if self._submitted:
                raise
            logger.exception("Could not start %s; trying again", self._request)
            self._decline(Event.MUST_WAIT)

    def apply_async(self, target: Callback, args: tuple[object, ...], **options: Any) -> object:
        """Give the task to the real pool, within any time limit of ours. Celery calls this as it would the pool's."""
        if limit := self._time_limit:
            default_hard, default_soft = self._pool.default_time_limits
            options["timeout"] = hard = min(options["timeout"] or default_hard or limit, limit)
            if soft := options["soft_timeout"] or default_soft:
                options["soft_timeout"] = min(soft, hard)  # prefork only sets the hard timer when the soft one fires
        self._submitted = True
        if self._pool.is_prefork:
            return self._in_child(target, args, options)
        self._in_process(target, args, options)
        return None

    def is_over(self) -> bool:
        """From any thread: whether the body and its processes have stopped, whatever the loop has heard of that.

        A job that no child has accepted may yet be written to one, even if the first that it went to has died.
        """
        job, descendants = self._job, self._descendants
        has_stopped = self._over or (job is not None and job.is_accepted and not job.is_in_a_live_child())
        return has_stopped and not (descendants and descendants.find())

    def has_finished(self) -> bool:
        """From any thread: whether the task is over for good, whatever the loop has heard of that."""
        is_undone = self._request.will_be_redelivered or self._request.was_cancelled or self._is_terminating
        has_outcome = self._over or isinstance(error_of(self._request.raw.message), TimeLimitExceeded)
        return has_outcome and self.is_over() and not (is_undone or self.unstored_result)

    def survive_flush(self) -> None:
        if self._job and not self._job.survive_flush():
            self._stopped(cut_short=True)
        else:
            self._watch_orphan(monotonic())

    def _watch_orphan(self, unread_at: float) -> None:
        """Give up a job that left a dead child's pipe, unless the next child soon accepts it. Such a job is lost."""
        if not (self._job and self._job.is_orphaned):
            return
        unread_at = monotonic() if self._job.is_still_in_the_pipe else unread_at
        if monotonic() < unread_at + _ACCEPT_GRACE:
            return self._loop.later(0.1, partial(self._watch_orphan, unread_at))
        self._job.abandon()
        self._stopped(cut_short=True)

    def terminate(self) -> None:
        """Stop the body, if the pool can. A chore records the call, so Celery must not record or requeue it."""
        has_ended = (self._job and self._job.has_outcome) or (self._grant and self._grant.body_has_ended)
        if not (self._is_terminating or self.is_over() or has_ended):
            self._is_terminating = True
            self._pool.terminate(self._request.raw.worker_pid)
            self._when_dead(self._pool.reap)

    def await_death(self) -> None:
        """Report the body's end once its child is dead. Prefork reports a time limit before it kills the child."""
        self._when_dead(self._stopped)

    def _when_dead(self, action: Callable[[], None]) -> None:
        if self._job and self._job.is_in_a_live_child():
            self._loop.later(0.01, partial(self._when_dead, action))
        else:
            action()

    def notice_death(self, *, final: bool) -> None:
        """Report the body's end if its child has died. A closed pool no longer reports that itself."""
        if self._job is None or self._job.is_in_a_live_child():
            self._seen_dead = None
            return
        self._seen_dead = self._seen_dead or monotonic()
        if final:  # the worker is about to exit, and would not wait for a thread
            self._stop_descendants()
        if final or monotonic() > self._seen_dead + _RESULT_GRACE:
            self._stopped(cut_short=not self._job.has_outcome)

    def _before_signal(self, asks_to_exit: bool) -> None:
        self._was_signalled = True
        if (job := self._job) and (descendants := self._descendants):
            descendants.note(job.pid, job.started_at)
            if asks_to_exit:
                # A cold shutdown blocks the loop until the child exits.
                threads.start(threads.Role.STOPPER, self._unblock_child)

    def _unblock_child(self) -> None:
        """Stop the body's processes after the grace. Until then, a body that waits in ``os.system`` cannot stop."""
        threads.sleep(GRACE_SECONDS)
        if descendants := self._descendants:
            descendants.stop()

    def _timed_out(self, callback: Callback, *args: object, **kwargs: object) -> None:
        """Handle a time limit, just before prefork signals the child. After a hard limit, prefork also kills it."""
        self._before_signal(asks_to_exit=False)
        callback(*args, **kwargs)

    def _stop_descendants(self) -> None:
        if descendants := self._descendants:
            descendants.stop()
            self._descendants = None

    def _stopped(self, *, cut_short: bool = False) -> None:
        """Stop the body's processes, then report its end. The body has stopped, and Celery is done with the message."""

        def stop_and_report() -> None:
            self._stop_descendants()
            self._loop.post(partial(self._stopped, cut_short=cut_short))

        if (descendants := self._descendants) and (self._is_stopping_descendants or descendants.find()):
            if not self._is_stopping_descendants:
                self._is_stopping_descendants = True
                threads.start(threads.Role.STOPPER, stop_and_report)
            return
        self._descendants = None
        self._job = None  # its callbacks point back here, and a cycle would keep the message's body in memory
        if self._was_terminated:
            self._request.raw.acknowledge()
        if self._request.will_be_redelivered or self._was_terminated:
            self._handle(Event.REQUEUED)
        else:
            self._handle(Event.CUT_SHORT if cut_short or self._request.was_cancelled else Event.FINISHED)

    def _decline(self, event: Event) -> None:
        self._over = True
        if self._pool.is_prefork:  # not at once, as that would run the next request inside this one
            self._loop.post(self._pool.give_slot_back)
        self._report(partial(self._handle, event))

    def _report(self, action: Callable[[], None]) -> None:
        if self._on_loop and self._pool.is_prefork:
            self._loop.run_with_followers(action)
        elif self._on_loop:
            self._loop.run(action)
        else:
            self._loop.post(action)

    def _then_stopped(self, callback: Callback, *args: object) -> None:
        self._over = True
        try:
            callback(*args)
        except MemoryError:  # Celery has stored the task's failure, but raises it again before it acknowledges
            self._request.raw.acknowledge()
            raise
        finally:
            self._report(self._stopped)

    def _accepted(self, callback: Callback, *args: object) -> None:
        """Let Celery note the start. Only then may a newer call stop it: gevent would cut the acknowledgement short."""
        try:
            callback(*args)
        finally:
            self._handle(Event.POOL_ACCEPTED)  # it has no effects, so any thread may report it

    def _in_child(self, target: Callback, args: tuple[object, ...], options: dict[str, Any]) -> object:
        grant = self._start()
        if isinstance(grant, Event):
            self._decline(grant)
            return None
        self._grant = grant
        options["accept_callback"] = partial(self._accepted, options["accept_callback"])
        options["callback"] = partial(self._child_returned, options["callback"])
        options["error_callback"] = partial(self._child_failed, options["error_callback"])
        options["timeout_callback"] = partial(self._timed_out, options["timeout_callback"])
        job, self._descendants = None, Descendants(mark := new_mark())
        try:
            job = self._job = self._pool.run_in_child(run_in_child, (grant, mark, target, *args), **options)
        finally:
            if job is None:
                self._report(self._stopped)
            else:
                job.before_signal(self._before_signal)
        return job and job.result

    def _child_returned(self, callback: Callback, outcome: tuple[object, ...]) -> None:
        has_failed = outcome[0]
        if not (has_failed and self._was_signalled):
            self._descendants = None
        self._on_loop = self._pool.reports_on_the_loop and not shutdown.has_begun()  # or it may be in a signal handler
        self._then_stopped(callback, outcome)

    def _child_failed(self, callback: Callback, info: ExceptionInfo) -> None:
        if not (info.type in _DEATHS or self._was_signalled):
            self._descendants = None
        if self._is_terminating:
            self._was_terminated = True
            return self._loop.post(self.await_death if info.type is TimeLimitExceeded else self._stopped)
        if info.type is not TimeLimitExceeded:
            return self._then_stopped(partial(self._note_failure, callback), info)
        try:
            callback(info)
        finally:
            self._loop.post(partial(self._handle, Event.TIME_LIMIT))

    def _in_process(self, target: Callback, args: tuple[object, ...], options: dict[str, Any]) -> None:
        """Run the request in a threads, gevent or solo pool.

        These pools queue what they are given, so the limits are reserved in the thread that runs the body.
        They never call the error callback, and so leave a message unsettled if Celery's tracer fails, as when the
        result cannot be stored. The call would then run again and again, so this treats errors as prefork does.
        """
        accepted: list[tuple[object, ...]] = []
        grant: Grant | Event = Event.MUST_WAIT  # should gevent's time limit strike before the limits have answered

        def run() -> object:
            nonlocal grant
            if isinstance(grant := self._start(), Event):
                return None
            return self._run_body(grant, accept, target, args)

        def accept() -> None:
            try:
                self._accepted(options["accept_callback"], *accepted[0])
            except Exception:
                logger.exception("Celery failed to note the start of task %r", self._request.id)

        def finish(callback: Callback, *values: object) -> None:
            if isinstance(grant, Event):
                return self._decline(grant)
            if self._was_terminated:
                return self._then_stopped(lambda: None)
            if not isinstance(values[0], ExceptionInfo):
                return self._then_stopped(callback, *values)
            self._then_stopped(partial(self._note_failure, options["error_callback"]), *values)

        callbacks = {name: partial(finish, options[name]) for name in ("callback", "timeout_callback")}
        self._pool.run_in_process(
            run, **options | callbacks | {"accept_callback": lambda *values: accepted.append(values)}
        )

    def _note_failure(self, callback: Callback, info: ExceptionInfo) -> None:
        """Let Celery record the failure. Log any result backend error, which under solo would reach the loop."""
        self.unstored_result = self._grant.shared if self._grant else None
        try:
            callback(info)
        except MemoryError:
            raise
        except Exception:
            logger.exception("Celery could not record the failure of task %r", self._request.id)

    def _run_body(
        self, grant: Grant, accept: Callable[[], None], target: Callable[..., Any], args: tuple[object, ...]
    ) -> object:
        self._grant = grant
        try:
            accept()  # it may wait for the broker, so a kill can strike here too
            outcome = run_traced(grant, target, *args)
        except Exception:
            if shutdown.has_interrupted(self._request.id, failure := ExceptionInfo()):
                self._requeue_interrupted()
            return failure
        except (WorkerShutdown, WorkerTerminate):  # no callback follows these
            self._report(self._stopped)
            raise
        except BaseException as error:
            if type(error).__name__ == "GreenletExit":
                self._was_terminated = self._is_terminating
                if not self._was_terminated:
                    self._requeue_interrupted()
            raise
        if shutdown.has_interrupted(self._request.id, outcome[1]):
            self._requeue_interrupted()
        return outcome

    def _requeue_interrupted(self) -> None:
        """Requeue an ``acks_late`` call. Celery would acknowledge a killed greenlet or an interrupted solo task."""
        if self._request.acks_late:
            self._request.requeue_unless_revoked()
