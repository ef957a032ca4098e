"""One delivery's life, as a table: for each state and event, the next state and what must be done. It does no I/O.

``delivery`` performs the effects, and reports what came of them as further events. An event that a state does not
list changes nothing, as when a timer fires after the delivery has ended.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple


class _Name(Enum):
    """An enum with a fast hash."""

    __hash__ = object.__hash__  # Enum's own is written in Python, and each message is looked up dozens of times


class State(_Name):
    """Where a delivery is in its life. In the comments below, "it" is the delivery."""

    ADMITTING = auto()  #: its limits are being asked whether it may stay
    DEFERRED = auto()  #: Celery keeps it until its ETA, and it is then admitted again
    WAITING = auto()  #: for its ETA, Celery's rate limit or a pool slot
    STARTING = auto()  #: it has a pool slot, and its limits are being reserved
    BLOCKED = auto()  #: a limit has told it to wait a moment, so it has given its pool slot back
    STORING = auto()  #: a limit has told it to wait long, so it is being moved to Redis
    SUBMITTED = auto()  #: the pool has it, and the body may start at any moment
    RUNNING = auto()
    STOPPING = auto()  #: it is past its time limit, but its process may still be alive
    RECORDING = auto()  #: it is refused, and the result backend must hear of that before the broker does
    QUARANTINED = auto()  #: this worker cannot guard it, and holds it unacknowledged
    RETURNING = auto()  #: it cannot wait here any longer, so a copy is being published at the back of its queue
    LEAVING = auto()  #: it will be handed back as soon as the work that is under way has ended
    RELEASING = auto()  #: its limits are being let go, and their leases are no longer renewed
    ENDED = auto()


class Event(_Name):
    """Something that has happened to a delivery."""

    # From admission
    ARRIVED = auto()
    ACCEPTED = auto()
    NOT_DUE = auto()
    UNREADABLE = auto()
    # A limit has dropped it: see model.verdicts.Cause
    REFUSED = auto()
    COMPLETED = auto()
    STALE = auto()
    STORED = auto()
    NOT_OURS = auto()
    RECORDED = auto()
    RETURNED = auto()
    # From Celery
    DUE = auto()
    DISCARDED = auto()  #: Celery has settled it: it is revoked, expired, unknown or undecodable
    CELERY_FAILED_FOR_NOW = auto()  #: Celery raised as it took the message, and may not next time
    CELERY_FAILED_FOR_GOOD = auto()
    # Starting
    SLOT_FREE = auto()
    GRANTED = auto()
    MUST_WAIT = auto()
    MUST_WAIT_LONG = auto()
    REVOKED = auto()  #: it was found to be revoked just before its start
    PAUSE_OVER = auto()
    # From the pool
    POOL_ACCEPTED = auto()
    TIME_LIMIT = auto()
    FINISHED = auto()  #: the body has stopped, and its message is settled
    REQUEUED = auto()  #: the body has stopped, and the broker will deliver its message again
    CUT_SHORT = auto()  #: the worker stopped the body, and its message is gone
    # From the rest of the worker
    HAND_BACK = auto()  #: the worker is leaving, reconnecting, or giving up the serial queue
    HELD_UP = auto()  #: Redis or the result backend is slow, silent or down
    MUST_BE_PUT_BACK = auto()  #: too many messages wait in this worker, or this one has waited too long
    REPLACED = auto()  #: a newer call waits for its body to stop. This is repeated until it has.
    TICK = auto()  #: twice a second
    LOOP_HUNG = auto()
    LOOP_HUNG_AFTER_BODY = auto()  #: the loop hangs, and the pool is known to have finished with this delivery
    RELEASED = auto()


class Effect(_Name):
    """Something that a delivery must do as it handles an event."""

    ADMIT = auto()
    QUARANTINE = auto()
    RECORD = auto()
    GIVE_TO_CELERY = auto()
    GIVE_TO_POOL = auto()
    RAISE_PREFETCH = auto()
    CHECK_REVOKED = auto()
    CHECK_WORK = auto()  #: report HELD_UP if the work that is under way is taking long
    RESERVE = auto()
    UNDO = auto()
    PAUSE = auto()
    STORE = auto()
    STOP_RETRYING = auto()  #: let the work that is under way fail, rather than wait out an outage
    RETURN = auto()
    RUN_BODY = auto()
    KEEP_JOB = auto()  #: keep the job in the pool's list, which Celery empties as the consumer closes
    AWAIT_DEATH = auto()
    TERMINATE = auto()
    SUSPEND_RENEWAL = auto()
    RESUME_RENEWAL = auto()
    # Settling a message that never reached the pool
    ACK = auto()
    REQUEUE = auto()
    REJECT = auto()
    # Releasing every limit: see model.verdicts.Ending
    RELEASE_DONE = auto()
    RELEASE_AGAIN = auto()
    RELEASE_STORED = auto()
    RELEASE_DIED = auto()
    FORGET = auto()


class Transition(NamedTuple):
    """A delivery's next state, and the effects to perform, in order."""

    state: State
    effects: tuple[Effect, ...] = ()


#: A worker that is shutting down waits for deliveries in these states.
AT_WORK = frozenset({State.STARTING, State.LEAVING, State.SUBMITTED, State.RUNNING, State.STOPPING})


def _to(state: State, *effects: Effect) -> Transition:
    return Transition(state, effects)


def _release(*effects: Effect) -> Transition:
    return Transition(State.RELEASING, effects)


def _dropped(*first: Effect) -> dict[Event, Transition]:
    return {
        Event.REFUSED: _to(State.RECORDING, *first, Effect.RECORD),
        Event.COMPLETED: _release(*first, Effect.ACK, Effect.RELEASE_DONE),
        Event.STALE: _release(*first, Effect.ACK, Effect.RELEASE_DIED),
        Event.STORED: _release(*first, Effect.ACK, Effect.RELEASE_STORED),
        Event.NOT_OURS: _release(*first, Effect.RELEASE_AGAIN),
    }


def _before_the_pool(state: State) -> dict[Event, Transition]:
    """The transitions while no body can run. A hand-back releases at once, and a hung worker stops renewing."""
    return {
        Event.HAND_BACK: _release(Effect.RELEASE_AGAIN),
        Event.LOOP_HUNG: _to(state, Effect.SUSPEND_RENEWAL),
        Event.LOOP_HUNG_AFTER_BODY: _to(state, Effect.SUSPEND_RENEWAL),
        Event.TICK: _to(state, Effect.RESUME_RENEWAL),
    }


def _with_celery(state: State) -> dict[Event, Transition]:
    """The transitions while Celery has the request. Ticks look for a revoke, which Celery might notice hours later."""
    return _before_the_pool(state) | {
        Event.TICK: _to(state, Effect.RESUME_RENEWAL, Effect.CHECK_REVOKED),
        Event.DISCARDED: _release(Effect.RELEASE_DONE),
        Event.CELERY_FAILED_FOR_NOW: _release(Effect.REQUEUE, Effect.RELEASE_AGAIN),
        Event.CELERY_FAILED_FOR_GOOD: _release(Effect.REJECT, Effect.RELEASE_DONE),
    }


def _awaiting_an_answer(state: State) -> dict[Event, Transition]:
    """The transitions while Redis or the backend is asked. A hand-back waits, as they may take the call over."""
    return _before_the_pool(state) | {
        Event.TICK: _to(state, Effect.RESUME_RENEWAL, Effect.CHECK_WORK),
        Event.HAND_BACK: _to(State.LEAVING, Effect.STOP_RETRYING),
        Event.HELD_UP: _to(state, Effect.RAISE_PREFETCH),
        Event.MUST_BE_PUT_BACK: _PUT_BACK,
    }


def _body_may_run(state: State) -> dict[Event, Transition]:
    """The transitions while the body may be running. Only its certain end lets the leases go."""
    return {
        Event.FINISHED: _release(Effect.RELEASE_DONE),
        Event.REQUEUED: _release(Effect.RELEASE_AGAIN),
        Event.CUT_SHORT: _release(Effect.RELEASE_DIED),
        Event.TIME_LIMIT: _to(State.STOPPING, Effect.AWAIT_DEATH),
        Event.HAND_BACK: _to(state, Effect.KEEP_JOB),
        Event.LOOP_HUNG_AFTER_BODY: _to(state, Effect.SUSPEND_RENEWAL),
    }


_RECORDED = _release(Effect.ACK, Effect.RELEASE_DONE)
_RETURNED = _release(Effect.ACK, Effect.RELEASE_AGAIN)
_PUT_BACK = _to(State.RETURNING, Effect.STOP_RETRYING, Effect.RETURN)
_BLOCK = _to(State.BLOCKED, Effect.UNDO, Effect.RAISE_PREFETCH, Effect.PAUSE)

#: The answers after which a delivery would stay in the worker. One that is leaving is handed back instead.
_WOULD_STAY = (Event.ACCEPTED, Event.NOT_DUE, Event.UNREADABLE, Event.REFUSED, Event.MUST_WAIT, Event.MUST_WAIT_LONG)

_TABLE: dict[State, dict[Event, Transition]] = {
    State.ADMITTING: {
        **_awaiting_an_answer(State.ADMITTING),
        **_dropped(),
        Event.ARRIVED: _to(State.ADMITTING, Effect.ADMIT),
        Event.ACCEPTED: _to(State.WAITING, Effect.GIVE_TO_CELERY),
        Event.NOT_DUE: _to(State.DEFERRED, Effect.GIVE_TO_CELERY),
        Event.UNREADABLE: _to(State.QUARANTINED, Effect.RAISE_PREFETCH, Effect.QUARANTINE),
    },
    State.DEFERRED: {
        **_with_celery(State.DEFERRED),
        Event.DUE: _to(State.ADMITTING, Effect.ADMIT),
    },
    State.WAITING: {
        **_with_celery(State.WAITING),
        Event.DUE: _to(State.WAITING, Effect.GIVE_TO_POOL),
        Event.HELD_UP: _to(State.WAITING, Effect.RAISE_PREFETCH),
        Event.SLOT_FREE: _to(State.STARTING, Effect.RESUME_RENEWAL, Effect.RESERVE),
        Event.MUST_WAIT: _BLOCK,  # Celery or the pool failed before the limits were asked
        Event.REVOKED: _release(Effect.RELEASE_DONE),
    },
    State.STARTING: {
        **_dropped(Effect.UNDO),
        Event.GRANTED: _to(State.SUBMITTED, Effect.RUN_BODY),
        Event.MUST_WAIT: _BLOCK,
        Event.MUST_WAIT_LONG: _to(State.STORING, Effect.UNDO, Effect.STORE),
        Event.REVOKED: _release(Effect.RELEASE_DONE),
        Event.HELD_UP: _to(State.STARTING, Effect.RAISE_PREFETCH),
        Event.HAND_BACK: _to(State.LEAVING),
        Event.LOOP_HUNG_AFTER_BODY: _to(State.STARTING, Effect.SUSPEND_RENEWAL),
    },
    State.BLOCKED: {
        **_with_celery(State.BLOCKED),
        Event.PAUSE_OVER: _to(State.WAITING, Effect.GIVE_TO_POOL),
        Event.MUST_BE_PUT_BACK: _PUT_BACK,
    },
    State.STORING: {
        **_awaiting_an_answer(State.STORING),
        # No renewal resumes, as the call is giving its start back to the scheduler.
        Event.TICK: _to(State.STORING, Effect.CHECK_WORK),
        Event.STORED: _dropped()[Event.STORED],
        Event.STALE: _dropped()[Event.STALE],
        Event.MUST_WAIT: _BLOCK,
    },
    State.SUBMITTED: {
        **_body_may_run(State.SUBMITTED),
        Event.POOL_ACCEPTED: _to(State.RUNNING),
    },
    State.RUNNING: {
        **_body_may_run(State.RUNNING),
        Event.REPLACED: _to(State.RUNNING, Effect.TERMINATE),
    },
    State.STOPPING: {
        **_body_may_run(State.STOPPING),
        Event.TIME_LIMIT: _to(State.STOPPING),
    },
    State.RECORDING: {
        **_awaiting_an_answer(State.RECORDING),
        Event.RECORDED: _RECORDED,
    },
    State.QUARANTINED: {
        **_before_the_pool(State.QUARANTINED),
        Event.MUST_BE_PUT_BACK: _PUT_BACK,
    },
    State.RETURNING: {
        **_before_the_pool(State.RETURNING),
        **_dropped(),  # the work that was told to stop retrying may have ended well after all
        Event.REFUSED: _to(State.RETURNING),
        Event.RECORDED: _RECORDED,
        Event.RETURNED: _RETURNED,
        Event.HAND_BACK: _to(State.LEAVING),
    },
    State.LEAVING: {
        **_dropped(Effect.UNDO),
        **dict.fromkeys(_WOULD_STAY, _release(Effect.UNDO, Effect.RELEASE_AGAIN)),
        Event.RECORDED: _RECORDED,
        Event.RETURNED: _RETURNED,
        Event.REVOKED: _release(Effect.RELEASE_DONE),
        Event.LOOP_HUNG: _to(State.LEAVING, Effect.SUSPEND_RENEWAL),
        Event.LOOP_HUNG_AFTER_BODY: _to(State.LEAVING, Effect.SUSPEND_RENEWAL),
    },
    State.RELEASING: {Event.RELEASED: _to(State.ENDED, Effect.FORGET)},
    State.ENDED: {},
}


def transition(state: State, event: Event) -> Transition:
    return _TABLE[state].get(event) or Transition(state)
