"""The package waits for the replica, so a failover excuses only what an outage of its length does.

Here the replica misses the writes from 10 to 10.3.
"""

import pytest

from tests.faults.faults import LONG
from tests.faults.story import Story


@pytest.fixture
def story():
    story = Story("rabbitmq")  # as under Sentinel, the broker does not fail over
    story.fault("failover", 10, 0.9)  # too short for a lease to run out
    return story


@pytest.mark.parametrize("kind", ["lane", "rate", "kept in lane", "pausing", "batch"])
@pytest.mark.parametrize(("answer", "violations"), [("accepted", ["lost"]), ("error", [])])
def test_a_call_may_raise_in_a_failover_but_none_that_was_accepted_may_be_lost(story, kind, answer, violations):
    story.call(kind, 10.1, answer)
    assert story.violations() == violations


def test_a_retry_may_not_be_lost(story):
    story.run(story.call("lane", 8), 10, 10.1, "retry")
    assert story.violations() == ["lost"]


@pytest.mark.parametrize(("start", "end"), [(9, 10.1), (10.1, 11)])
def test_no_start_or_end_may_be_forgotten(story, start, end):
    call = story.call("lane", 8, late=True)
    story.run(call, start, end)
    story.run(call, 14, 15, on="w2")
    assert story.violations() == ["repeat"]


@pytest.mark.parametrize(("seconds", "violations"), [(0.9, ["overlap", "error"]), (LONG, [])])
def test_bodies_may_only_overlap_if_the_failover_outlasts_a_lease(seconds, violations):
    story = Story("rabbitmq")
    story.fault("failover", 10, seconds)
    story.run(story.call("lane", 8), 10.1, 15)
    story.run(story.call("lane", 9), 14, 14.1, on="w2")
    story.add("lease_lost", 11, key="lane-0", process="w1")
    assert story.violations() == violations


def test_no_task_lock_may_be_forgotten(story):
    story.run(story.call("finished", 10.1), 10.15, 14)
    story.run(story.call("finished", 12), 15, 16)
    assert story.violations() == ["duplicate"]


def test_no_cancel_may_be_forgotten(story):
    call = story.call("lane", 8, cancel=True)
    story.add("cancel", 10.1, call=call)
    story.add("cancelled", 10.11, call=call, won=True)
    story.run(call, 12, 13)
    assert story.violations() == ["unwanted"]


def test_no_lane_may_be_lost(story):
    story.run(story.call("lane", 10.1), 12, 13)
    story.add("lane_lost", 12, key="lane-0")
    assert story.violations() == ["error"]


def test_no_key_may_be_left(story):
    story.run(call := story.call("lane", 9.8, countdown=0.3), 12, 12.1, received=9.82)
    story.record.by_id["id"] = story.record.calls[call]
    story.add("aftermath", 19, keys=["lockable:v1:{delayed:id}"])
    assert story.violations() == ["leftover"]
