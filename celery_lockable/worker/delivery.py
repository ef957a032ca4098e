"""One guarded message in a worker. It performs the effects that ``lifecycle`` asks for, and reports what happens."""

from __future__ import annotations

import logging
from _thread import RLock
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from celery_lockable.compat import shutdown
from celery_lockable.compat.consumer import Consumer
from celery_lockable.compat.messages import LocalMessage
from celery_lockable.compat.pool import Pool
from celery_lockable.compat.requests import GuardedRequest
from celery_lockable.compat.types import Message
from celery_lockable.errors import LockableError, RedisUnavailable
from celery_lockable.limits.protocol import Start
from celery_lockable.limits.quarantine import Quarantine
from celery_lockable.limits.running import Grant
from celery_lockable.model.header import HEADER, Header
from celery_lockable.model.message import fields_of
from celery_lockable.model.verdicts import Drop, Ending, Granted, Verdict, Wait, Why
from celery_lockable.store import Store
from celery_lockable.store.commands import Conversation, ignore
from celery_lockable.store.failures import REDIS_ERRORS, describe
from celery_lockable.worker import lifecycle
from celery_lockable.worker.lifecycle import Effect, Event, State
from celery_lockable.worker.limit_set import LimitSet
from celery_lockable.worker.loop import Loop
from celery_lockable.worker.retries import BackendRetries, RedisRetries
from celery_lockable.worker.submission import PoolSubmission

logger = logging.getLogger(__name__)

_DROPS = {
    Why.REFUSED: Event.REFUSED,
    Why.COMPLETED: Event.COMPLETED,
    Why.STALE: Event.STALE,
    Why.PARKED: Event.PARKED,
    Why.NOT_OURS: Event.NOT_OURS,
}
_FOR_REDIS = Wait(0.01, "Redis to come back")
_AFTER_ERROR = Wait(0.5, "another try, after an error")


class Delivery:
    """The loop handles every event, with three exceptions.

    A pool's thread may call :meth:`start` and report POOL_ACCEPTED, and the watchdog calls :meth:`loop_hung`.
    """

    def __init__(
        self,
        message: Message,
        header: Header | None,
        limits: LimitSet,
        on_end: Callable[[Delivery], None],
        *,
        loop: Loop,
        consumer: Consumer,
        pool: Pool,
        store: Callable[[], Store],
        redis: RedisRetries,
        backend: BackendRetries,
    ) -> None:
        self.state = State.ADMITTING
        self._header, self._limits, self._on_end = header, limits, on_end
        self._loop, self._consumer, self._pool = loop, consumer, pool
        self._store, self._redis, self._backend = store, redis, backend
        # Held for one change of state, never across I/O. It is re-entrant, as a signal handler may report an event.
        self._mutex = RLock()
        # These are let go when the delivery is released. Each points back here, and would keep the body in memory.
        self._message: Message | None = message
        self._request: GuardedRequest | None = None
        self._submission: PoolSubmission | None = None
        self._admission: Conversation[Event] | Conversation[None] | None = None
        # What a limit last said, if it was not a yes.
        self._wait, self._drop = _AFTER_ERROR, Drop(Why.NOT_OURS, "")
        self._lower_prefetch: Callable[[], None] | None = None
        self._unreleased, self._is_watched = 0, False

    def handle(self, event: Event) -> None:
        for effect in self._step(event):
            _EFFECTS[effect](self)

    def refuse(self, drop: Drop) -> None:
        self.handle(self._event_for(drop))

    def quarantine(self, reason: str) -> None:
        self._wait = Wait(0, reason)
        self.handle(Event.UNREADABLE)

    def bind(self, request: object) -> None:
        """Celery has made a request of the message."""
        if self._message and not self._request:
            self._request = GuardedRequest(request, self._on_pool_slot)
            if self._header:
                self._request.set_header(HEADER, self._header.encode())

    def start(self) -> Grant | Event:
        """Reserve every limit, with a pool slot in hand. Return the right to run the body, or the event to report."""
        if Effect.RESERVE not in self._step(Event.SLOT_FREE) or not (request := self._request):
            return Event.MUST_WAIT  # it was released while the pool kept it in a queue
        if shutdown.is_cold():
            return Event.NOT_OURS
        if self._is_revoked(request):
            return Event.REVOKED
        try:
            verdict = self._redis.run_now(self._limits.reserve(Start(str(request), request.acks_late)))
        except RedisUnavailable:
            verdict = _FOR_REDIS
        except Exception:
            logger.exception("Could not start %s; trying again", request)
            verdict = _AFTER_ERROR
        if not isinstance(verdict, Granted):
            return self._event_for(verdict, waiting=Event.MUST_WAIT)
        if Effect.RUN_BODY not in self._step(Event.GRANTED):
            return Event.MUST_WAIT
        grant = self._limits.commit(request.id)
        if grant.leases:
            self._is_watched, store = True, self._store()
            held = " and ".join(f"{lease.kind} {lease.key!r}" for lease in grant.leases)
            store.renewer.watch(self, f"The {held} of {request}", store.settings.long_hold_warning)
        return grant

    def loop_hung(self) -> None:
        with self._mutex:  # so that no new try can start between the look and the event
            is_over = self._submission is not None and self._submission.is_over()
            self._step(Event.LOOP_HUNG_AFTER_BODY if is_over else Event.LOOP_HUNG)

    def notice_death(self, *, final: bool) -> None:
        if self._submission:
            self._submission.notice_death(final=final)

    def _step(self, event: Event) -> list[Effect]:
        """Change state, and return the effects that are left to do.

        Renewal changes under the mutex. Otherwise the watchdog could suspend it just after another thread had started.
        """
        left: list[Effect] = []
        with self._mutex:
            self.state, effects = lifecycle.step(self.state, event)
            for effect in effects:
                if effect is Effect.SUSPEND_RENEWAL:
                    self._limits.suspend_renewal()
                elif effect is Effect.RESUME_RENEWAL:
                    self._limits.resume_renewal()
                else:
                    left.append(effect)
        return left

    def _event_for(self, verdict: Verdict, waiting: Event = Event.NOT_DUE) -> Event:
        if isinstance(verdict, Granted):
            self._wait = Wait(0, "a pool slot")
            return Event.ACCEPTED
        if isinstance(verdict, Wait):
            self._wait = verdict
            return waiting
        self._drop = verdict
        # A cold shutdown's signal handler can raise into any line, so no error is then blamed on a call.
        return Event.NOT_OURS if verdict.why is Why.REFUSED and shutdown.is_cold() else _DROPS[verdict.why]

    def _on_pool_slot(self) -> None:
        """Celery would now give the request to the pool."""
        if not self._request:
            return self._loop.post(self._pool.give_slot_back)
        self._submission = PoolSubmission(self, self._request, self._pool, self._loop, self._limits.time_limit)
        self._submission.submit()

    def _is_revoked(self, request: GuardedRequest) -> bool:
        try:
            return request.check_revoked()
        except Exception:  # Celery found it revoked or expired, and the result backend failed to record that
            self._loop.post(partial(self._backend.run, request.check_revoked))
            request.acknowledge()
            return True

    # The effects

    def _admit(self) -> None:
        async def ask() -> Event:
            try:
                return self._event_for(await self._limits.receive())
            except Exception as error:
                logger.debug("A limit failed", exc_info=True)
                self._wait = Wait(0, f"{type(error).__name__}: {describe(error)}")
                return Event.UNREADABLE

        admission = self._redis.run(ask(), self.handle)
        if admission.command is not None:
            self._admission = admission
            self.handle(Event.OUTAGE)

    def _quarantine(self) -> None:
        assert self._message
        fields, reason = fields_of(self._message), self._wait.reason
        task, task_id = str(fields.get("task")), str(fields.get("id"))
        logger.error(
            "Cannot guard %s[%s], so it waits here, unacknowledged, until this worker stops: %s", task, task_id, reason
        )

        async def show_to_operators() -> None:
            with suppress(LockableError):  # the reason may be that there is no usable Redis
                self._limits.add(listing := Quarantine(self._store(), task, task_id, reason))
                await listing.on_receive()

        self._admission = self._redis.run(show_to_operators(), ignore)

    def _record(self) -> None:
        def record() -> None:
            if self.state is State.RECORDING:
                self._drop.record()

        if not self._backend.run(record, partial(self.handle, Event.RECORDED)):
            self.handle(Event.OUTAGE)

    def _give_to_celery(self) -> None:
        """Celery keeps the request's ETA and rate limit, and the dispatcher then reports DUE."""
        assert self._message
        if self._request:  # Celery has had it before
            return self._loop.later(self._wait.seconds, partial(self.handle, Event.DUE))
        try:
            self._consumer.to_celery(self._message)
        except Exception as error:
            for_now = self._request is not None or isinstance(error, REDIS_ERRORS) or shutdown.is_cold()
            if not shutdown.is_cold():  # by then Celery may have dropped its pool
                logger.exception("Celery could not take a message, which is %s", "requeued" if for_now else "rejected")
            self.handle(Event.CELERY_FAILED_FOR_NOW if for_now else Event.CELERY_FAILED_FOR_GOOD)
        else:
            if self._request is None:
                self.handle(Event.DISCARDED)

    def _give_to_pool(self) -> None:
        assert self._request
        self._request.count_as_reserved(True)
        self._consumer.to_pool(self._request.raw)

    def _raise_prefetch(self) -> None:
        """While this message waits, let the worker fetch another in its place."""
        if not (self._lower_prefetch or isinstance(self._message, LocalMessage)):
            self._lower_prefetch = self._consumer.raise_prefetch()
        if self._request and self._consumer.fetches_only_when_idle:
            self._request.count_as_reserved(False)

    def _check_revoked(self) -> None:
        if (request := self._request) and (request.is_settled or self._is_revoked(request)):
            self.handle(Event.DISCARDED)

    def _undo(self) -> None:
        for work in self._limits.undo():
            self._redis.run(work, ignore)

    def _pause(self) -> None:
        self._submission = None
        logger.debug("%s waits for %s", self._request, self._wait.reason)
        self._loop.later(self._wait.seconds, partial(self._redis.when_up, partial(self.handle, Event.PAUSE_OVER)))

    def _survive_flush(self) -> None:
        assert self._submission
        self._submission.survive_flush()

    def _await_death(self) -> None:
        assert self._submission
        self._submission.await_death()

    def _ack(self) -> None:
        assert self._message
        if self._drop.why in (Why.COMPLETED, Why.STALE):
            logger.info("Discarded a copy of task %r: %s", fields_of(self._message).get("id"), self._drop.reason)
        self._settle(self._message.ack)

    def _reject(self, *, requeue: bool) -> None:
        assert self._message
        self._settle(partial(self._message.reject, requeue=requeue))

    def _settle(self, settle: Callable[[], None]) -> None:
        try:
            settle()
        except Exception as error:
            logger.warning(
                "Could not settle a message with the broker, which will deliver it again: %s", describe(error)
            )

    def _release(self, ending: Ending) -> None:
        if self._admission:
            self._admission.abandon()
        if self._request:
            self._request.forget()
        if self._lower_prefetch:
            self._lower_prefetch()
        if self._is_watched:
            self._store().renewer.unwatch(self)
        releases = self._limits.release(ending)
        self._message = self._request = self._submission = self._admission = None
        self._limits, self._drop = LimitSet(), Drop(Why.NOT_OURS, "")
        self._unreleased = len(releases) + 1
        for work in releases:
            self._redis.run(work, self._count_release)
        self._count_release(None)

    def _count_release(self, _: None) -> None:
        self._unreleased -= 1
        if not self._unreleased:
            self.handle(Event.RELEASED)

    def _forget(self) -> None:
        self._on_end(self)


#: RESERVE and RUN_BODY are done in :meth:`Delivery.start`, and the two changes of renewal in :meth:`Delivery._step`.
_EFFECTS: dict[Effect, Callable[[Delivery], None]] = {
    Effect.ADMIT: Delivery._admit,
    Effect.QUARANTINE: Delivery._quarantine,
    Effect.RECORD: Delivery._record,
    Effect.GIVE_TO_CELERY: Delivery._give_to_celery,
    Effect.GIVE_TO_POOL: Delivery._give_to_pool,
    Effect.RAISE_PREFETCH: Delivery._raise_prefetch,
    Effect.CHECK_REVOKED: Delivery._check_revoked,
    Effect.UNDO: Delivery._undo,
    Effect.PAUSE: Delivery._pause,
    Effect.SURVIVE_FLUSH: Delivery._survive_flush,
    Effect.AWAIT_DEATH: Delivery._await_death,
    Effect.ACK: Delivery._ack,
    Effect.REQUEUE: partial(Delivery._reject, requeue=True),
    Effect.REJECT: partial(Delivery._reject, requeue=False),
    Effect.RELEASE_DONE: partial(Delivery._release, ending=Ending.DONE),
    Effect.RELEASE_AGAIN: partial(Delivery._release, ending=Ending.AGAIN),
    Effect.RELEASE_PARKED: partial(Delivery._release, ending=Ending.PARKED),
    Effect.RELEASE_DIED: partial(Delivery._release, ending=Ending.DIED),
    Effect.FORGET: Delivery._forget,
}
