"""The state machine of one delivery: every pair of state and event, and seeded sequences of events."""

import random
import re
from pathlib import Path

import pytest

from celery_lockable.worker.lifecycle import AT_WORK, Effect, Event, State, transition

#: The whole machine, written out: "states: events -> next state and effects". "same" stays put. Other pairs do nothing.
EXPECTED = """
ADMITTING: ARRIVED -> same ADMIT
ADMITTING: ACCEPTED -> WAITING GIVE_TO_CELERY
ADMITTING: NOT_DUE -> DEFERRED GIVE_TO_CELERY
ADMITTING: UNREADABLE -> QUARANTINED RAISE_PREFETCH QUARANTINE
ADMITTING: REFUSED -> RECORDING RECORD
ADMITTING RETURNING: COMPLETED -> RELEASING ACK RELEASE_DONE
ADMITTING RETURNING STORING: STALE -> RELEASING ACK RELEASE_DIED
ADMITTING RETURNING STORING: STORED -> RELEASING ACK RELEASE_STORED
ADMITTING RETURNING: NOT_OURS -> RELEASING RELEASE_AGAIN
ADMITTING RECORDING STORING WAITING STARTING: HELD_UP -> same RAISE_PREFETCH
ADMITTING RECORDING STORING BLOCKED QUARANTINED: MUST_BE_PUT_BACK -> RETURNING STOP_RETRYING RETURN
RECORDING RETURNING LEAVING: RECORDED -> RELEASING ACK RELEASE_DONE
RETURNING LEAVING: RETURNED -> RELEASING ACK RELEASE_AGAIN
DEFERRED: DUE -> ADMITTING ADMIT
WAITING: DUE -> same GIVE_TO_POOL
WAITING: SLOT_FREE -> STARTING RESUME_RENEWAL RESERVE
WAITING STARTING STORING: MUST_WAIT -> BLOCKED UNDO RAISE_PREFETCH PAUSE
BLOCKED: PAUSE_OVER -> WAITING GIVE_TO_POOL
DEFERRED WAITING BLOCKED: DISCARDED -> RELEASING RELEASE_DONE
DEFERRED WAITING BLOCKED: CELERY_FAILED_FOR_NOW -> RELEASING REQUEUE RELEASE_AGAIN
DEFERRED WAITING BLOCKED: CELERY_FAILED_FOR_GOOD -> RELEASING REJECT RELEASE_DONE
DEFERRED WAITING BLOCKED: TICK -> same RESUME_RENEWAL CHECK_REVOKED
QUARANTINED RETURNING: TICK -> same RESUME_RENEWAL
ADMITTING RECORDING: TICK -> same RESUME_RENEWAL CHECK_WORK
STORING: TICK -> same CHECK_WORK
QUARANTINED DEFERRED WAITING BLOCKED: HAND_BACK -> RELEASING RELEASE_AGAIN
ADMITTING RECORDING STORING: HAND_BACK -> LEAVING STOP_RETRYING
STARTING RETURNING: HAND_BACK -> LEAVING
ADMITTING RECORDING QUARANTINED DEFERRED WAITING BLOCKED: LOOP_HUNG LOOP_HUNG_AFTER_BODY -> same SUSPEND_RENEWAL
STORING RETURNING LEAVING: LOOP_HUNG LOOP_HUNG_AFTER_BODY -> same SUSPEND_RENEWAL
STARTING: GRANTED -> SUBMITTED RUN_BODY
STARTING: MUST_WAIT_LONG -> STORING UNDO STORE
STARTING: REFUSED -> RECORDING UNDO RECORD
LEAVING: ACCEPTED NOT_DUE UNREADABLE REFUSED MUST_WAIT MUST_WAIT_LONG -> RELEASING UNDO RELEASE_AGAIN
STARTING LEAVING: COMPLETED -> RELEASING UNDO ACK RELEASE_DONE
STARTING LEAVING: STALE -> RELEASING UNDO ACK RELEASE_DIED
STARTING LEAVING: STORED -> RELEASING UNDO ACK RELEASE_STORED
STARTING LEAVING: NOT_OURS -> RELEASING UNDO RELEASE_AGAIN
WAITING STARTING LEAVING: REVOKED -> RELEASING RELEASE_DONE
SUBMITTED: POOL_ACCEPTED -> RUNNING
RUNNING: REPLACED -> same TERMINATE
SUBMITTED RUNNING: TIME_LIMIT -> STOPPING AWAIT_DEATH
SUBMITTED RUNNING STOPPING: FINISHED -> RELEASING RELEASE_DONE
SUBMITTED RUNNING STOPPING: REQUEUED -> RELEASING RELEASE_AGAIN
SUBMITTED RUNNING STOPPING: CUT_SHORT -> RELEASING RELEASE_DIED
SUBMITTED RUNNING STOPPING: HAND_BACK -> same KEEP_JOB
STARTING SUBMITTED RUNNING STOPPING: LOOP_HUNG_AFTER_BODY -> same SUSPEND_RENEWAL
RELEASING: RELEASED -> ENDED FORGET
"""

RELEASES = {Effect.RELEASE_DONE, Effect.RELEASE_AGAIN, Effect.RELEASE_STORED, Effect.RELEASE_DIED}
SETTLES = {Effect.ACK, Effect.REQUEUE, Effect.REJECT}
BODY_STOPPED = {Event.FINISHED, Event.REQUEUED, Event.CUT_SHORT}


def expected_steps():
    steps = {(state, event): (state, ()) for state in State for event in Event}
    for line in EXPECTED.strip().splitlines():
        states, events, (after, *effects) = (part.split() for part in re.split(": | -> ", line))
        for state in states:
            for event in events:
                goal = State[state if after == "same" else after]
                steps[State[state], Event[event]] = (goal, tuple(Effect[effect] for effect in effects))
    return steps


@pytest.mark.parametrize("state", State)
def test_each_event_does_what_is_written(state):
    expected = expected_steps()
    assert {event: transition(state, event) for event in Event} == {event: expected[state, event] for event in Event}


def test_every_state_can_be_reached_and_can_reach_the_end():
    def reachable(start):
        found, unseen = {start}, [start]
        while unseen:
            state = unseen.pop()
            unseen += (new := {transition(state, event).state for event in Event} - found)
            found |= new
        return found

    assert reachable(State.ADMITTING) == set(State)
    assert all(State.ENDED in reachable(state) for state in State)


class Story:
    """What the effects of one delivery's events would have done to its leases, its message and its body."""

    def __init__(self):
        self.state, self.renewing, self.reserved, self.handed_back = State.ADMITTING, True, False, False
        self.body_may_run, self.bodies, self.settled, self.released = False, 0, 0, []
        self.pool_is_over = False

    def tell(self, event):
        if event is Event.GRANTED and self.pool_is_over:  # a try that is over reports nothing more but its refusal
            return
        before, (self.state, effects) = self.state, transition(self.state, event)
        self.handed_back |= event is Event.HAND_BACK
        self.pool_is_over |= event is Event.LOOP_HUNG_AFTER_BODY and before in AT_WORK
        self.body_may_run &= event not in BODY_STOPPED | {Event.LOOP_HUNG_AFTER_BODY}
        for effect in effects:
            self.do(effect)
        assert self.renewing or not self.body_may_run, "a body without its leases"
        assert not (self.reserved and self.state in (State.BLOCKED, State.STORING)), (
            "a waiting call that keeps others out"
        )

    def do(self, effect):
        assert not self.released or effect is Effect.FORGET, "an effect after the release"
        if effect in (Effect.SUSPEND_RENEWAL, Effect.RESUME_RENEWAL):
            self.renewing = effect is Effect.RESUME_RENEWAL
        elif effect in (Effect.RESERVE, Effect.UNDO):
            self.reserved, self.pool_is_over = effect is Effect.RESERVE, False
        elif effect is Effect.RUN_BODY:
            assert self.reserved and not self.handed_back and not self.settled
            self.body_may_run, self.bodies = True, self.bodies + 1
        elif effect in SETTLES:
            assert not self.bodies, "Celery settles the message of a body that has run"
            self.settled += 1
        elif effect in RELEASES:
            self.renewing = False
            self.released.append(effect)


@pytest.mark.parametrize("first_seed", [0, 1000])
def test_no_sequence_of_events_breaks_a_promise(first_seed):
    bodies = 0
    onward = [Event.ACCEPTED, Event.SLOT_FREE, Event.GRANTED, Event.POOL_ACCEPTED, Event.PAUSE_OVER, Event.MUST_WAIT]
    for seed in range(first_seed, first_seed + 1000):
        chance, story = random.Random(seed), Story()
        while story.state is not State.ENDED:
            story.tell(chance.choice(onward if chance.random() < 0.7 else list(Event)))
        assert story.bodies <= 1 and story.settled <= 1 and len(story.released) == 1, seed
        if story.released[0] in (Effect.RELEASE_STORED, Effect.RELEASE_DIED) and not story.bodies:
            assert story.settled == 1, seed  # or the broker would keep a message that nobody holds
        bodies += story.bodies
    assert 100 < bodies < 900


def test_the_manual_names_every_state():
    manual = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    assert [state.name for state in State if f"| {state.name} |" not in manual] == []
