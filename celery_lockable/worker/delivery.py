"""One guarded message in a worker, from its arrival until its guards are let go."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from celery.exceptions import TaskRevokedError
from celery.worker import state
from celery.worker.request import Request

from celery_lockable.compat import shutdown
from celery_lockable.errors import RedisUnavailable
from celery_lockable.limits.protocol import Ending, Guard, Refusal
from celery_lockable.limits.running import Grant
from celery_lockable.model.header import HEADER, Header
from celery_lockable.store import native
from celery_lockable.store.server import REDIS_ERRORS, describe
from celery_lockable.worker.pool import Job

if TYPE_CHECKING:
    from celery_lockable.worker.dispatcher import Gate
    from celery_lockable.worker.serial.runner import Desk

logger = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5

#: How far waiting deliveries may raise the worker's prefetch.
_MOST_ASIDE = 1000


class Delivery:
    """All but :meth:`begin` and :meth:`let_lapse` runs on the loop."""

    def __init__(self, gate: Gate, message: Any, desk: Desk | None) -> None:
        self.gate, self.message, self.desk = gate, message, desk
        self.guards: list[Guard] = []
        self.header: Header | None = None
        self.request: Any = None
        self.job: Job | None = None
        #: Done in place of running it.
        self.when_due: Callable[[], None] | None = None
        #: Done if Redis has forgotten its lane.
        self.rejoin: Callable[[], None] | None = None
        #: Done once the broker has let go of it.
        self.when_settled: Callable[[], None] | None = None
        self.ended = False
        self._recalled = self._requeued = self._lapsing = self._held = False
        self._pause = _FIRST_PAUSE
        self._raised_prefetch: Any = None
        # Whoever holds this decides whether the body starts: a pool's thread, or the loop as it takes the call back.
        self._deciding = native.new_lock()
        message.lockable_delivery = self
        gate.deliveries.add(self)

    @staticmethod
    def of(request: Any) -> Delivery | None:
        return getattr(request.message, "lockable_delivery", None)

    def enter(self) -> None:
        """Give the message to Celery, which keeps its ETA and rate limit, then calls :meth:`due`."""
        assert self.gate.to_celery is not None
        consumer = self.gate.consumer
        try:
            self.gate.to_celery(self.message)
        except Exception as error:
            passing = self.request is not None or isinstance(error, REDIS_ERRORS) or shutdown.is_cold()
            if not shutdown.is_cold():  # by then Celery may have dropped its pool
                logger.exception("Celery could not take a message, which is %s", "requeued" if passing else "rejected")
            if not self.ended and self._deciding.acquire(blocking=False):
                self.message.reject_log_error(logger, consumer.connection_errors, requeue=passing)
                self._end(Ending.AGAIN if passing else Ending.DONE)
        else:
            if self.request is None:  # revoked, expired, unknown or undecodable
                self._end(Ending.DONE)

    def bind(self, request: Any) -> None:
        self.request, on_reject = request, request.on_reject
        if self.desk:  # Celery would put these off until its loop next turns, which under solo is after the task
            request._on_ack, on_reject = self.message.ack_log_error, self.message.reject_log_error

        def reject(log: Any, errors: Any, requeue: bool = False) -> None:
            self._requeued = requeue
            on_reject(log, errors, requeue)

        request.on_reject, request.execute_using_pool = reject, self._execute
        if self.header:
            request.request_dict[HEADER] = self.header.encode()

    def due(self, request: Any) -> None:
        if self.ended:
            return _forget(request)
        if self.request is None:
            self.bind(request)
        if self.when_due:
            self.gate.outage.run(self.when_due)
        else:
            self.gate.to_pool(request)

    def begin(self, grant: Grant) -> Refusal | None:
        """Pass every guard, just before the body starts. Unless refused, :meth:`stopped` must follow."""
        if not self._deciding.acquire(blocking=False):
            return Refusal.WAIT
        refusal: Refusal | None = Refusal.WAIT  # should gevent's time limit strike in here
        try:
            refusal = self._pass_guards(grant)
        except RedisUnavailable as error:
            refusal = Refusal.OUTAGE
            self.gate.loop.post(partial(self.gate.outage.trip, error))
        except Exception:
            logger.exception("Could not start task %r; trying again", grant.task_id)
        finally:
            if refusal:
                self._deciding.release()
        if not refusal and grant.leases:
            self._held = True
            self.gate.store.renewer.watch(self, self._describe(grant), self.gate.settings.long_hold_warning)
        return refusal

    def refused(self, refusal: Refusal) -> None:
        self.job = None
        if self.ended:
            return
        if refusal in (Refusal.COMPLETED, Refusal.STALE):
            logger.info("Discarded a copy of task %r: %s", self.message.properties.get("correlation_id"), refusal.value)
            self.discard(Ending.DONE if refusal is Refusal.COMPLETED else Ending.DIED)
        elif refusal is Refusal.REVOKED:
            self._end(Ending.DONE)
        elif refusal is Refusal.RECALLED or self._recalled:
            self.recall()
        elif refusal is Refusal.FORGOTTEN and self.rejoin:
            self.gate.outage.run(self.rejoin)
        else:
            self.step_aside()
            self.gate.loop.later(self._pause, partial(self.gate.outage.run, self._try_again))
            self._pause = min(self._pause * 2, _LONGEST_PAUSE)

    def stopped(self, *, cut_short: bool = False) -> None:
        """The body has stopped, and Celery has done what it will with the message."""
        if self.ended:
            return
        if self._requeued or not self.request.acknowledged:
            self._end(Ending.AGAIN)
        else:
            self._end(Ending.DIED if cut_short or self.request._already_cancelled else Ending.DONE)

    def recall(self) -> None:
        """Leave the call to another delivery, unless its body has started."""
        self._recalled = True
        if self._deciding.acquire(blocking=False):
            self._end(Ending.AGAIN)
        elif self.job:
            self.job.survive_flush()

    def let_lapse(self) -> None:
        """From any thread, when the loop hangs: unless the body may be running, act as if the worker had died."""
        unbegun = self._deciding.acquire(blocking=False)
        if unbegun or ((job := self.job) and job.has_stopped()):
            self._lapsing = True
            for guard in self.guards:
                self.gate.store.renewer.drop(guard.lease)
            if desk := self.desk:
                desk.running = None
        if unbegun:
            self._deciding.release()

    def discard(self, ending: Ending = Ending.DONE) -> None:
        """Acknowledge the message without running it."""
        try:
            self.message.ack()
        except Exception as error:
            logger.warning("Could not acknowledge a discarded message: %s", describe(error))
        self._end(ending)

    def review(self) -> None:
        """Drop it if it is revoked, which Celery would only notice when it came to run it, perhaps hours later."""
        if self._recalled:  # the watchdog may have been deciding at the time
            self.recall()
        elif self.request is not None and self._deciding.acquire(blocking=False):
            try:
                if self.request.acknowledged or self._is_revoked():
                    self._end(Ending.DONE)
                else:
                    self._keep_again()
            finally:
                self._deciding.release()

    def step_aside(self) -> None:
        """While it waits, let the worker fetch another message in its place."""
        if self.ended:
            return
        qos = self.gate.consumer.qos
        if not (self.desk or self._raised_prefetch) and qos.value < self.gate.consumer.max_prefetch_count + _MOST_ASIDE:
            self._raised_prefetch = qos
            qos.increment_eventually()
        if self.request is not None and self.gate.app.conf.get("worker_disable_prefetch"):
            state.reserved_requests.discard(self.request)

    def _keep_again(self) -> None:
        if self._lapsing:
            self._lapsing = False
            for guard in self.guards:
                self.gate.store.renewer.keep(guard.lease)

    def _try_again(self) -> None:
        if not self.ended:
            state.task_reserved(self.request)
            self.gate.to_pool(self.request)

    def _execute(self, pool: Any, **_: Any) -> None:
        """Stands in for the request's own method. Under prefork it is called with a pool slot in hand."""
        job = Job(self, pool)
        if self.ended:
            return job.decline(Refusal.RECALLED)
        self.job = job
        try:
            Request.execute_using_pool(self.request, job)
        except TaskRevokedError:
            job.decline(Refusal.REVOKED)
        except Exception:
            if shutdown.is_cold():  # it has closed the pool
                return self.recall()
            if job.submitted:
                raise
            logger.exception("Could not start %s; trying again", self.request.humaninfo())
            job.decline(Refusal.WAIT)

    def _pass_guards(self, grant: Grant) -> Refusal | None:
        if self.ended or self._recalled or shutdown.is_cold():
            return Refusal.RECALLED
        if self._is_revoked():
            return Refusal.REVOKED
        if self.guards and self.gate.outage.down:
            return Refusal.OUTAGE
        self._keep_again()
        rerun = bool(self.request.task.acks_late)
        for guard in self.guards:
            if refusal := guard.begin(grant, rerun=rerun):
                return refusal
        return self.desk.begin(grant, self.request.humaninfo()) if self.desk else None

    def _is_revoked(self) -> bool:
        request = self.request
        try:
            return bool(request.revoked())
        except Exception:  # Celery found it revoked or expired, and the result backend failed to record that
            self.gate.loop.post(partial(self.gate.backend.run, request.revoked, lambda: None))
            request.acknowledge()
            return True

    def _describe(self, grant: Grant) -> str:
        held = " and ".join(f"{lease.kind} {lease.key!r}" for lease in grant.leases)
        return f"The {held} of {self.request.humaninfo()}"

    def _end(self, ending: Ending) -> None:
        if self.ended:
            return
        self.ended = True
        self.gate.deliveries.discard(self)
        if self.request is not None:
            _forget(self.request)
        if self._raised_prefetch:
            self._raised_prefetch.decrement_eventually()
        if self.job:
            self.job.forget()
        if self._held:
            self.gate.store.renewer.unwatch(self)
        for guard in self.guards:
            if self._held and not guard.lease.valid:  # the keeper may not have had its turn since a freeze
                self.gate.store.renewer.report_lost(guard.lease)
            self.gate.loop.run(partial(self.gate.outage.run, partial(guard.end, ending)))
        if self.when_settled and ending is not Ending.AGAIN:
            self.gate.loop.run(partial(self.gate.outage.run, self.when_settled))
        if self.desk:
            self.desk.end(ending)
        # Each of these points back here, and a cycle would keep the message's body until the collector next ran.
        self.message = self.request = self.job = self.when_due = self.rejoin = self.when_settled = self.desk = None


def _forget(request: Any) -> None:
    """As ``task_ready``, but a twin of the same id may be running here."""
    state.reserved_requests.discard(request)
    if state.requests.get(request.id) is request:
        state.task_ready(request)
