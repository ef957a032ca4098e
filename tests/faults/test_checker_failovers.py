"""A failover excuses a call with a write in its lost window, which here lasts from 10 to 10.3, and no other."""

import pytest

from tests.faults.story import Story


@pytest.fixture
def story():
    story = Story("rabbitmq")  # as under Sentinel, the broker does not fail over
    story.fault("failover", 10, 0.9)  # too short for a lease to run out
    return story


@pytest.mark.parametrize(
    ("kind", "at", "violations"),
    [("lane", 10.1, []), ("lane", 9, ["lost"]), ("lane", 10.5, ["lost"]), ("serial", 10.1, ["lost"])],
)
def test_only_a_call_that_redis_took_in_the_window_may_be_lost(story, kind, at, violations):
    story.call(kind, at)
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("kind", "start", "end", "violations"),
    [
        ("lane", 9, 10.1, []),
        ("lane", 10.1, 11, []),
        ("lane", 9, 11, ["repeat"]),  # it was only alive across the window
        ("lane", 11, 12, ["repeat"]),  # it only waited
        ("plain", 9, 10.1, ["repeat"]),
    ],
)
def test_only_a_call_whose_start_or_end_was_forgotten_may_run_again(story, kind, start, end, violations):
    call = story.call(kind, 8)
    story.run(call, start, end)
    story.run(call, 14, 15, on="w2")
    assert story.violations() == violations


def test_a_lost_write_excuses_nothing_that_came_before_it(story):
    call = story.call("lane", 1)
    story.run(call, 2, 3)
    story.run(call, 9, 10.1)
    assert story.violations() == ["repeat"]


def test_a_forgotten_end_does_not_let_the_next_call_of_its_lane_run_twice(story):
    story.run(story.call("lane", 7), 9, 10.1)
    story.run(call := story.call("lane", 8), 12, 12.1)
    story.run(call, 13, 13.1)
    assert story.violations() == ["repeat"]


@pytest.mark.parametrize(("at", "violations"), [(10.1, []), (9, ["duplicate"])])
def test_only_a_lock_that_was_taken_in_the_window_may_be_forgotten(story, at, violations):
    story.run(story.call("finished", at), at + 0.05, 14)
    story.run(story.call("finished", 12), 15, 16)
    assert story.violations() == violations


@pytest.mark.parametrize(("at", "violations"), [(10.1, []), (9, ["unwanted"])])
def test_only_a_cancel_in_the_window_may_be_forgotten(story, at, violations):
    call = story.call("lane", 8, cancel=True)
    story.add("cancel", at, call=call)
    story.add("cancelled", at + 0.01, call=call, won=True)
    story.run(call, 12, 13)
    assert story.violations() == violations


def test_a_call_that_comes_into_a_burst_whose_end_was_forgotten_must_run(story):
    first = story.call("debounce", 9.1, debounce=1)
    story.call("debounce", 11, holder=first, debounce=1)
    story.run(first, 11.1, 11.2)
    assert story.violations() == ["lost"]


@pytest.mark.parametrize(("key", "at", "violations"), [("lane-0", 10.1, 0), ("lane-0", 9, 1), ("lane-1", 10.1, 1)])
def test_only_a_lane_with_a_write_in_the_window_may_be_lost(story, key, at, violations):
    story.run(story.call("lane", at, key=key), 12, 13)
    story.add("lane_lost", 12, key="lane-0")
    assert story.violations() == ["error"] * violations


@pytest.mark.parametrize(("at", "violations"), [(9.8, []), (5, ["leftover"])])
def test_only_a_delayed_call_that_fell_due_in_the_window_may_leave_its_note(story, at, violations):
    story.run(call := story.call("lane", at, countdown=0.3), 12, 12.1, received=at + 0.02)
    story.record.by_id["id"] = story.record.calls[call]
    story.add("aftermath", 19, keys=["lockable:v1:{delayed:id}"])
    assert story.violations() == violations
