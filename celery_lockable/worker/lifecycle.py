"""One delivery's life, as a table: for each state and event, the next state and what must be done. It does no I/O.

``delivery`` performs the effects, and reports what came of them as further events. An event that a state does not
list changes nothing, as when a timer fires after the delivery has ended.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple


class State(Enum):
    ADMITTING = auto()  #: its limits are being asked whether it may stay
    DEFERRED = auto()  #: Celery keeps it until its ETA, and it is then admitted again
    WAITING = auto()  #: for its ETA, Celery's rate limit or a pool slot
    STARTING = auto()  #: it has a pool slot, and its limits are being reserved
    LEAVING = auto()  #: as STARTING, but it will be handed back as soon as the limits have answered
    BLOCKED = auto()  #: a limit has told it to wait, so it has given its pool slot back
    SUBMITTED = auto()  #: the pool has it, and the body may start at any moment
    RUNNING = auto()
    STOPPING = auto()  #: it is past its time limit, but its process may still be alive
    RECORDING = auto()  #: it is refused, and the result backend must hear of that before the broker does
    QUARANTINED = auto()  #: this worker cannot guard it, and holds it unacknowledged
    RELEASING = auto()  #: its limits are being let go, and their leases are no longer renewed
    ENDED = auto()


class Event(Enum):
    # From admission
    ARRIVED = auto()
    ACCEPTED = auto()
    NOT_DUE = auto()
    UNREADABLE = auto()
    OUTAGE = auto()  #: Redis or the result backend must come back first
    # A limit has dropped it: see model.verdicts.Why
    REFUSED = auto()
    COMPLETED = auto()
    STALE = auto()
    PARKED = auto()
    NOT_OURS = auto()
    RECORDED = auto()
    # From Celery
    DUE = auto()
    DISCARDED = auto()  #: Celery has settled it: it is revoked, expired, unknown or undecodable
    CELERY_FAILED_FOR_NOW = auto()  #: Celery raised as it took the message, and may not next time
    CELERY_FAILED_FOR_GOOD = auto()
    # Starting
    SLOT_FREE = auto()
    GRANTED = auto()
    MUST_WAIT = auto()
    REVOKED = auto()  #: found at the last moment
    PAUSE_OVER = auto()
    # From the pool
    POOL_ACCEPTED = auto()
    TIME_LIMIT = auto()
    FINISHED = auto()  #: the body has stopped, and its message is settled
    REQUEUED = auto()  #: the body has stopped, and the broker will deliver its message again
    CUT_SHORT = auto()  #: the worker stopped the body, and its message is gone
    # From the rest of the worker
    HAND_BACK = auto()  #: the worker is leaving, reconnecting, or giving up the serial queue
    TICK = auto()  #: twice a second
    LOOP_HUNG = auto()
    LOOP_HUNG_AFTER_BODY = auto()  #: and the pool is known to have finished with this delivery
    RELEASED = auto()


class Effect(Enum):
    ADMIT = auto()
    QUARANTINE = auto()
    RECORD = auto()
    GIVE_TO_CELERY = auto()
    GIVE_TO_POOL = auto()
    RAISE_PREFETCH = auto()
    CHECK_REVOKED = auto()
    RESERVE = auto()
    UNDO = auto()
    PAUSE = auto()
    RUN_BODY = auto()
    SURVIVE_FLUSH = auto()
    AWAIT_DEATH = auto()
    SUSPEND_RENEWAL = auto()
    RESUME_RENEWAL = auto()
    # Settling a message that never reached the pool
    ACK = auto()
    REQUEUE = auto()
    REJECT = auto()
    # Releasing every limit: see model.verdicts.Ending
    RELEASE_DONE = auto()
    RELEASE_AGAIN = auto()
    RELEASE_PARKED = auto()
    RELEASE_DIED = auto()
    FORGET = auto()


class Step(NamedTuple):
    state: State
    effects: tuple[Effect, ...] = ()


#: In these states the pool may be running the body, or about to.
IN_THE_POOL = frozenset({State.STARTING, State.LEAVING, State.SUBMITTED, State.RUNNING, State.STOPPING})


def _to(state: State, *effects: Effect) -> Step:
    return Step(state, effects)


def _release(*effects: Effect) -> Step:
    return Step(State.RELEASING, effects)


def _dropped(*first: Effect) -> dict[Event, Step]:
    return {
        Event.REFUSED: _to(State.RECORDING, *first, Effect.RECORD),
        Event.COMPLETED: _release(*first, Effect.ACK, Effect.RELEASE_DONE),
        Event.STALE: _release(*first, Effect.ACK, Effect.RELEASE_DIED),
        Event.PARKED: _release(*first, Effect.ACK, Effect.RELEASE_PARKED),
        Event.NOT_OURS: _release(*first, Effect.RELEASE_AGAIN),
    }


def _before_the_pool(state: State) -> dict[Event, Step]:
    """No body can be running, so the delivery can be let go at once, and a hung worker need not keep its leases."""
    return {
        Event.HAND_BACK: _release(Effect.RELEASE_AGAIN),
        Event.LOOP_HUNG: _to(state, Effect.SUSPEND_RENEWAL),
        Event.LOOP_HUNG_AFTER_BODY: _to(state, Effect.SUSPEND_RENEWAL),
        Event.TICK: _to(state, Effect.RESUME_RENEWAL),
    }


def _with_celery(state: State) -> dict[Event, Step]:
    """Celery would notice a revocation only when it came to run the request, perhaps hours later."""
    return _before_the_pool(state) | {
        Event.TICK: _to(state, Effect.RESUME_RENEWAL, Effect.CHECK_REVOKED),
        Event.DISCARDED: _release(Effect.RELEASE_DONE),
        Event.CELERY_FAILED_FOR_NOW: _release(Effect.REQUEUE, Effect.RELEASE_AGAIN),
        Event.CELERY_FAILED_FOR_GOOD: _release(Effect.REJECT, Effect.RELEASE_DONE),
    }


def _reserving(state: State) -> dict[Event, Step]:
    return _dropped(Effect.UNDO) | {
        Event.REVOKED: _release(Effect.RELEASE_DONE),
        Event.LOOP_HUNG_AFTER_BODY: _to(state, Effect.SUSPEND_RENEWAL),
    }


def _body_may_run(state: State) -> dict[Event, Step]:
    """Only the certain end of the body lets its leases go."""
    return {
        Event.FINISHED: _release(Effect.RELEASE_DONE),
        Event.REQUEUED: _release(Effect.RELEASE_AGAIN),
        Event.CUT_SHORT: _release(Effect.RELEASE_DIED),
        Event.TIME_LIMIT: _to(State.STOPPING, Effect.AWAIT_DEATH),
        Event.HAND_BACK: _to(state, Effect.SURVIVE_FLUSH),
        Event.LOOP_HUNG_AFTER_BODY: _to(state, Effect.SUSPEND_RENEWAL),
    }


_TABLE: dict[State, dict[Event, Step]] = {
    State.ADMITTING: {
        **_before_the_pool(State.ADMITTING),
        **_dropped(),
        Event.ARRIVED: _to(State.ADMITTING, Effect.ADMIT),
        Event.ACCEPTED: _to(State.WAITING, Effect.GIVE_TO_CELERY),
        Event.NOT_DUE: _to(State.DEFERRED, Effect.GIVE_TO_CELERY),
        Event.OUTAGE: _to(State.ADMITTING, Effect.RAISE_PREFETCH),
        Event.UNREADABLE: _to(State.QUARANTINED, Effect.RAISE_PREFETCH, Effect.QUARANTINE),
    },
    State.DEFERRED: {
        **_with_celery(State.DEFERRED),
        Event.DUE: _to(State.ADMITTING, Effect.ADMIT),
    },
    State.WAITING: {
        **_with_celery(State.WAITING),
        Event.DUE: _to(State.WAITING, Effect.GIVE_TO_POOL),
        Event.SLOT_FREE: _to(State.STARTING, Effect.RESUME_RENEWAL, Effect.RESERVE),
        # Celery or the pool failed before the limits were asked.
        Event.MUST_WAIT: _to(State.BLOCKED, Effect.RAISE_PREFETCH, Effect.PAUSE),
        Event.REVOKED: _release(Effect.RELEASE_DONE),
    },
    State.STARTING: {
        **_reserving(State.STARTING),
        Event.GRANTED: _to(State.SUBMITTED, Effect.RUN_BODY),
        Event.MUST_WAIT: _to(State.BLOCKED, Effect.UNDO, Effect.RAISE_PREFETCH, Effect.PAUSE),
        Event.HAND_BACK: _to(State.LEAVING),
    },
    State.LEAVING: {
        **_reserving(State.LEAVING),
        Event.REFUSED: _release(Effect.UNDO, Effect.RELEASE_AGAIN),  # the next delivery is refused again
        Event.MUST_WAIT: _release(Effect.UNDO, Effect.RELEASE_AGAIN),  # also follows a GRANTED, which starts nothing
    },
    State.BLOCKED: {
        **_with_celery(State.BLOCKED),
        Event.PAUSE_OVER: _to(State.WAITING, Effect.GIVE_TO_POOL),
    },
    State.SUBMITTED: {
        **_body_may_run(State.SUBMITTED),
        Event.POOL_ACCEPTED: _to(State.RUNNING),
    },
    State.RUNNING: _body_may_run(State.RUNNING),
    State.STOPPING: {
        **_body_may_run(State.STOPPING),
        Event.TIME_LIMIT: _to(State.STOPPING),
    },
    State.RECORDING: {
        **_before_the_pool(State.RECORDING),
        Event.OUTAGE: _to(State.RECORDING, Effect.RAISE_PREFETCH),
        Event.RECORDED: _release(Effect.ACK, Effect.RELEASE_DONE),
    },
    State.QUARANTINED: _before_the_pool(State.QUARANTINED),
    State.RELEASING: {Event.RELEASED: _to(State.ENDED, Effect.FORGET)},
    State.ENDED: {},
}


def step(state: State, event: Event) -> Step:
    return _TABLE[state].get(event) or Step(state)
