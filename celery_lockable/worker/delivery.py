"""One guarded message in a worker. It performs the effects that ``lifecycle`` asks for, and reports what happens."""

from __future__ import annotations

import logging
from _thread import RLock
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import monotonic

from celery_lockable.compat import shutdown
from celery_lockable.errors import RedisUnavailable
from celery_lockable.limits.failure import Quarantine
from celery_lockable.limits.running import Grant
from celery_lockable.model.verdicts import Cause, Drop, Ending, Granted, Room, Verdict, Wait
from celery_lockable.store.commands import BlockingCall, Service
from celery_lockable.store.failures import describe
from celery_lockable.worker import lifecycle
from celery_lockable.worker.held_message import HeldMessage
from celery_lockable.worker.lifecycle import Effect, Event, State
from celery_lockable.worker.limit_set import LimitSet
from celery_lockable.worker.submission import PoolSubmission
from celery_lockable.worker.work_in_order import WorkInOrder
from celery_lockable.worker.worker import Worker

logger = logging.getLogger(__name__)

_DROPS = {why: Event[why.name] for why in Cause}
_FOR_REDIS = Wait(0.01, "Redis to come back")
_FOR_A_SLOT = Wait(0, "a pool slot")
_AFTER_ERROR = Wait(0.5, "another try, after an error")
_NOT_OURS = Drop(Cause.NOT_OURS, "")


class Delivery:
    """One guarded call in one worker, from its arrival until its limits are released.

    The loop handles every event, with three exceptions. A pool's thread may call :meth:`_start` and report
    POOL_ACCEPTED, and the watchdog calls :meth:`loop_hung`.
    """

    def __init__(
        self, worker: Worker, message: HeldMessage, limits: LimitSet, on_end: Callable[[Delivery], object]
    ) -> None:
        self.state = State.ADMITTING
        self._worker, self._message, self._limits, self._on_end = worker, message, limits, on_end
        self._loop, self._slots, self._conversations = worker.loop, worker.slots, worker.conversations
        self._work = WorkInOrder(worker.conversations)
        # Held for one change of state, never across I/O. It is re-entrant, as a signal handler may report an event.
        self._mutex = RLock()
        self._submission: PoolSubmission | None = None
        # What a limit last said, if it was not a yes.
        self._wait, self._drop = _AFTER_ERROR, _NOT_OURS
        self._quarantine_reason = ""
        self._started_at: float | None = None
        self._lost_a_start = self._has_warned = False

    def handle(self, event: Event) -> None:
        for effect in self._change_state(event):
            _EFFECTS[effect](self)

    def refuse(self, drop: Drop) -> None:
        self.handle(self._event_for(drop))

    def quarantine(self, reason: str) -> None:
        self._quarantine_reason = reason
        self.handle(Event.NOT_OURS if shutdown.is_cold() else Event.UNREADABLE)

    def bind(self, request: object) -> None:
        """Attach the request that Celery has made of the message."""
        self._message.bind(request, self._on_pool_slot)

    @property
    def keeps_order(self) -> bool:
        return self._limits.order_key is not None

    def put_back(self, *, is_overdue: bool) -> None:
        """Republish the message at the back of its queue, if it is overdue or stuck.

        Until overdue, a message stays if it only waits its turn at a working Redis, or has yet to join its lane.
        """
        is_stuck = self.state is not State.ADMITTING or self._conversations.is_redis_down
        if is_overdue or (is_stuck and not self.keeps_order):
            self.handle(Event.MUST_BE_PUT_BACK)

    def stop_if_among(self, replaced: frozenset[str]) -> None:
        if self._message.start_token in replaced:
            self.handle(Event.REPLACED)
            if self.state in (State.STARTING, State.SUBMITTED):  # only a body that the pool has accepted can be stopped
                self._loop.later(0.02, partial(self.stop_if_among, replaced))

    def loop_hung(self) -> None:
        """Stop renewing the leases that no body needs. The watchdog calls this while the loop hangs."""
        with self._mutex:  # so that no new try can start between `is_over` and the change of state
            if self.state is State.STARTING and shutdown.is_cold():  # the body will never start, so needs no leases
                self._change_state(Event.HAND_BACK)
            submission = self._submission
            if submission and submission.has_finished():
                self._limits.report_finished()
            is_over = submission is not None and submission.is_over()
            self._change_state(Event.LOOP_HUNG_AFTER_BODY if is_over else Event.LOOP_HUNG)

    def notice_death(self, *, final: bool) -> None:
        if self._submission:
            self._submission.notice_death(final=final)

    def _change_state(self, event: Event) -> list[Effect]:
        """Change state, and return the effects that are left to do.

        Renewal changes under the mutex. Otherwise the watchdog could suspend it just after another thread had started.
        """
        left: list[Effect] = []
        with self._mutex:
            self.state, effects = lifecycle.transition(self.state, event)
            for effect in effects:
                if effect is Effect.SUSPEND_RENEWAL:
                    self._limits.suspend_renewal()
                elif effect is Effect.RESUME_RENEWAL:
                    self._limits.resume_renewal()
                else:
                    left.append(effect)
        return left

    def _event_for(self, verdict: Verdict, waiting: Event = Event.MUST_WAIT) -> Event:
        if isinstance(verdict, Granted):
            self._wait = _FOR_A_SLOT
            return Event.ACCEPTED
        if isinstance(verdict, Wait):
            self._wait = verdict
            return waiting
        self._drop = verdict
        # A cold shutdown's signal handler can raise into any line, so no error is then blamed on a call.
        return Event.NOT_OURS if verdict.why is Cause.REFUSED and shutdown.is_cold() else _DROPS[verdict.why]

    def _as_verdict(self, answer: Verdict | Exception) -> Verdict:
        if not isinstance(answer, Exception):
            return answer
        if not isinstance(answer, RedisUnavailable):
            logger.error("Could not start %s; trying again", self._message, exc_info=answer)
        elif self._conversations.is_redis_down:
            return _FOR_REDIS
        elif not self._has_warned:
            self._has_warned = True
            logger.warning("%s waits, as its command failed. %s", self._message, describe(answer))
        return _AFTER_ERROR

    # Starting

    def _on_pool_slot(self) -> None:
        """Begin a try to start the call, at the moment when Celery would give its request to the pool.

        Prefork has given it a slot, so the limits are reserved now. Other pools queue it, and its thread reserves them.
        """
        if self.state is not State.WAITING:  # it was released while it queued
            return self._loop.post(self._worker.pool.give_slot_back)
        if not self._worker.pool.has_slots:
            return self._submit()
        self._slots.hold(self, will_lend=not self._lost_a_start)
        if event := self._begin_start():
            return self.handle(event)
        on_answer = partial(self._on_reserved, monotonic())
        self._work.take(self._limits.reserve(self._message.start), on_answer, retry_in_outage=False)

    def _reserve_in_this_thread(self) -> Event | None:
        """Wait for the limits in a pool's thread. Return the event that ends this try, unless they are granted."""
        if event := self._begin_start():
            return event
        answer: Verdict | Exception
        asked_at = monotonic()
        try:
            answer = self._conversations.run_now(self._limits.reserve(self._message.start))
        except Exception as error:
            answer = error
        return self._obstacle_in(answer) or (None if self._is_fresh(asked_at) else self._event_for(_FOR_A_SLOT))

    def _begin_start(self) -> Event | None:
        """Return the event that ends this try before any limit is asked, if there is one."""
        if Effect.RESERVE not in self._change_state(Event.SLOT_FREE):
            return Event.MUST_WAIT  # it was released while the pool kept it in a queue
        if shutdown.is_cold():
            return Event.NOT_OURS
        return Event.REVOKED if self._message.is_revoked() else None

    def _obstacle_in(self, answer: Verdict | Exception) -> Event | None:
        verdict = self._as_verdict(answer)
        if isinstance(verdict, Granted):
            return None
        if isinstance(verdict, Wait) and not verdict.room and self._message.is_started:
            verdict = replace(verdict, room=Room(verdict.seconds))  # a started call must not wait with its limits
        is_long = isinstance(verdict, Wait) and verdict.room is not None
        return self._event_for(verdict, Event.MUST_WAIT_LONG if is_long else Event.MUST_WAIT)

    def _is_fresh(self, asked_at: float) -> bool:
        """Whether limits granted to a request made at ``asked_at`` are still ours. They lapse after one lease."""
        return monotonic() < asked_at + self._worker.settings.lease

    def _on_reserved(self, asked_at: float, answer: Verdict | Exception) -> None:
        if event := self._obstacle_in(answer):
            return self.handle(event)
        if self.state is State.STARTING and self._is_fresh(asked_at) and self._slots.use(self):
            return self._submit()
        self._lost_a_start = True
        self.handle(self._event_for(_FOR_A_SLOT))

    def _submit(self) -> None:
        request = self._message.request
        self._submission = PoolSubmission(self._worker, request, self._limits.time_limit, self._start, self.handle)
        self._submission.submit()

    def _start(self) -> Grant | Event:
        """Start the call, which has a pool slot. Return the right to run the body, or else the event to report."""
        if not self._worker.pool.has_slots and (event := self._reserve_in_this_thread()):
            return event
        if Effect.RUN_BODY not in self._change_state(Event.GRANTED):
            return Event.MUST_WAIT  # the delivery is LEAVING
        if self._worker.pool.has_slots:
            self._slots.leave(self)
        else:
            self._loop.post(partial(self._slots.leave, self))
        grant, self._started_at = self._limits.commit(self._message.task_id), monotonic()
        if grant.leases:
            held, store = " and ".join([f"{kind} {key!r}" for kind, key, _, _ in grant.leases]), self._worker.store
            store.renewer.watch(self, f"The {held} of {self._message}", store.settings.long_hold_warning)
        self._message.show_header()
        grant.waited = self._message.announce_start()
        return grant

    # The effects

    def _admit(self) -> None:
        limits = self._limits
        self._work.take(limits.receive(), self._on_admitted, retry_in_outage=True, order_key=limits.order_key)
        if self._worker.slow_redis.is_held_up or self._conversations.is_redis_down:
            self.handle(Event.HELD_UP)

    def _on_admitted(self, answer: Verdict | Exception) -> None:
        if not isinstance(answer, Exception):
            return self.handle(self._event_for(answer, Event.NOT_DUE))
        logger.debug("A limit failed", exc_info=answer)
        self.quarantine(f"{type(answer).__name__}: {describe(answer)}")

    def _quarantine(self) -> None:
        task, task_id, reason = self._message.task_name, self._message.task_id, self._quarantine_reason
        logger.error("Cannot guard %s[%s], so it waits for a worker that can: %s", task, task_id, reason)

        async def show_to_operators() -> None:
            self._limits.add(listing := Quarantine(self._worker.store, task, task_id, reason))
            await listing.on_receive()

        self._work.take(show_to_operators(), lambda _: None, retry_in_outage=True)  # there may be no usable Redis

    def _record(self) -> None:
        def on_answer(error: Exception | None) -> None:
            self.handle(Event.MUST_WAIT if error else Event.RECORDED)

        self._slots.leave(self)
        self._work.take(
            BlockingCall(Service.BACKEND, self._drop.record, until_it_works=True), on_answer, retry_in_outage=True
        )
        self._loop.later(0 if self._conversations.is_backend_in_trouble else 0.2, self._if_still_recording)

    def _if_still_recording(self) -> None:
        if self.state is State.RECORDING:
            self.handle(Event.HELD_UP)

    def _check_work(self) -> None:
        """Report HELD_UP if the work under way is slow. Redis may refuse this call's command and answer all others."""
        if self._work.is_slow:
            self.handle(Event.HELD_UP)

    def _give_to_celery(self) -> None:
        """Let Celery hold the request for its ETA and rate limit. The dispatcher then reports DUE."""
        if self._message.is_bound:  # Celery has had it before
            self._loop.later(self._wait.seconds, partial(self.handle, Event.DUE))
        elif event := self._message.give_to_celery():
            self.handle(event)
        if self not in self._slots:
            self._worker.prefetch.lower_for(self)

    def _give_to_pool(self) -> None:
        self._slots.ask(self, self._message.give_to_pool, is_started=self._message.is_started)

    def _raise_prefetch(self) -> None:
        """While this message waits, let the worker fetch another in its place."""
        if not self._message.takes_prefetch or (self.state is State.WAITING and self not in self._slots):
            return
        self._message.stop_counting()
        if not self._worker.prefetch.raise_for(self) and not self._message.was_just_returned:
            self._loop.post(partial(self.put_back, is_overdue=False))

    def _check_revoked(self) -> None:
        if self._message.is_bound and (self._message.request.raw.acknowledged or self._message.is_revoked()):
            self.handle(Event.DISCARDED)

    def _undo(self) -> None:
        self._slots.leave(self)
        self._message.leave_pool()
        self._work.clean_up(self._limits.undo())

    def _pause(self) -> None:
        """Report PAUSE_OVER after the undo and the limit's wait. In an outage, the undo lasts until Redis is back."""
        self._submission = None
        logger.debug("%s waits for %s", self._message, self._wait.reason)
        end_pause = partial(self._loop.later, self._wait.seconds, partial(self.handle, Event.PAUSE_OVER))
        self._work.when_all_over(end_pause)

    def _store_call(self) -> None:
        def on_answer(answer: Verdict | Exception) -> None:
            self.handle(self._event_for(self._as_verdict(answer)))

        assert self._wait.room
        self._submission = None
        self._work.take(self._limits.store_call(self._wait, self._wait.room), on_answer, retry_in_outage=True)

    def _return(self) -> None:
        def publish() -> None:
            if self.state is State.RETURNING:
                self._work.take(self._message.publish_again(), on_answer, retry_in_outage=False)
            else:
                self.handle(Event.NOT_OURS)  # if it is LEAVING, the work may have ended with no event

        def on_answer(error: Exception | None) -> None:
            receive_again = self._message.after_failed_return(error) if error else None
            stays = self.state is State.RETURNING
            self.handle(Event.NOT_OURS if error else Event.RETURNED)
            if receive_again and stays:
                receive_again()

        self._work.after_current(publish)

    def _ack(self) -> None:
        if self._drop.why in (Cause.COMPLETED, Cause.STALE):
            logger.info("Discarded a copy of task %r: %s", self._message.task_id, self._drop.reason)
        self._message.ack()

    def _release(self, ending: Ending) -> None:
        limits, self._limits = self._limits, LimitSet()
        if ending is not Ending.DONE or not self._submission:  # after a body, each limit's release ends its renewal
            limits.suspend_renewal()
        elif result := self._submission.unstored_result:
            # The call keeps its slot until the result is stored, so that its lane knows if this worker dies first.
            self._work.clean_up([self._message.store_if_missing(result)])
        self._slots.leave(self)
        self._worker.prefetch.lower_for(self)
        if self._started_at is not None:
            self._worker.slow_redis.note_run(seconds := monotonic() - self._started_at)
            self._message.announce_end(seconds)
            self._worker.store.renewer.unwatch(self)
        # Each of these points back here, and would keep the message's body in memory.
        self._message.forget()
        self._submission, self._wait, self._drop = None, _AFTER_ERROR, _NOT_OURS
        self._work.finish(partial(limits.release, ending), partial(self.handle, Event.RELEASED))


#: What performs each effect. The methods for starting do RESERVE and RUN_BODY, and ``_change_state`` does renewal.
_EFFECTS: dict[Effect, Callable[[Delivery], object]] = {
    Effect.ADMIT: Delivery._admit,
    Effect.QUARANTINE: Delivery._quarantine,
    Effect.RECORD: Delivery._record,
    Effect.GIVE_TO_CELERY: Delivery._give_to_celery,
    Effect.GIVE_TO_POOL: Delivery._give_to_pool,
    Effect.RAISE_PREFETCH: Delivery._raise_prefetch,
    Effect.CHECK_REVOKED: Delivery._check_revoked,
    Effect.CHECK_WORK: Delivery._check_work,
    Effect.UNDO: Delivery._undo,
    Effect.PAUSE: Delivery._pause,
    Effect.STORE: Delivery._store_call,
    Effect.STOP_RETRYING: lambda self: self._work.stop_retrying(),
    Effect.RETURN: Delivery._return,
    Effect.KEEP_JOB: lambda self: self._submission.survive_flush() if self._submission else None,
    Effect.AWAIT_DEATH: lambda self: self._submission.await_death() if self._submission else None,
    Effect.TERMINATE: lambda self: self._submission.terminate() if self._submission else None,
    Effect.ACK: Delivery._ack,
    Effect.REQUEUE: lambda self: self._message.reject(requeue=True),
    Effect.REJECT: lambda self: self._message.reject(requeue=False),
    Effect.RELEASE_DONE: partial(Delivery._release, ending=Ending.DONE),
    Effect.RELEASE_AGAIN: partial(Delivery._release, ending=Ending.AGAIN),
    Effect.RELEASE_STORED: partial(Delivery._release, ending=Ending.STORED),
    Effect.RELEASE_DIED: partial(Delivery._release, ending=Ending.DIED),
    Effect.FORGET: lambda self: self._on_end(self),
}
