"""The checker knows what is promised to calls that are sent unchecked, revoked, discarded or given Celery's options."""

import pytest

from tests.faults.checker import check
from tests.faults.story import Story
from tests.faults.workload import LONGEST_BODY, TIME_LIMIT


@pytest.mark.parametrize("kind", ["sent", "published"])
@pytest.mark.parametrize(
    ("sent", "result", "violations"), [(1.5, "TaskLocked", []), (9, "TaskLocked", ["lost"]), (1.5, None, ["lost"])]
)
def test_a_worker_may_skip_an_unchecked_call_only_for_a_holder_and_records_that(story, kind, sent, result, violations):
    story.run(story.call(kind, 0), 1, 2)
    call = story.call(kind, sent)
    story.add("aftermath", 20, results={call: result}, failed_at={call: sent + 0.1})
    assert story.violations() == violations


@pytest.mark.parametrize("kind", ["sent", "sent to lane", "published", "published to lane"])
@pytest.mark.parametrize(("start", "violations"), [(2.5, []), (1.5, ["overlap"])])
def test_unchecked_calls_may_change_places_but_not_overlap(story, kind, start, violations):
    first, second = story.call(kind, 0), story.call(kind, 0.5)
    story.run(second, 1, 2)
    story.run(first, start, 3, on="w2")
    assert story.violations() == violations


@pytest.mark.parametrize("kind", ["sent to lane", "published to lane"])
@pytest.mark.parametrize(("fault", "violations"), [("restart broker", []), ("redis outage", ["error"])])
def test_an_unchecked_call_raises_only_if_the_broker_is_down(kind, fault, violations):
    story = Story("rabbitmq")
    story.fault(fault, 0, 3)
    story.call(kind, 1, "error")
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("kind", "fault", "again", "violations"),
    [
        ("sent to lane", "drop broker", 3, []),
        ("sent to lane", "drop broker", 1, ["repeat"]),
        ("sent to lane", "long freeze", 7, []),
        ("sent to lane", "long freeze", 4, ["repeat"]),
        ("sent to lane", "kill worker", 7, ["repeat"]),
        ("lane", "drop broker", 3, ["repeat"]),
    ],
)
def test_only_a_late_copy_of_an_unchecked_message_runs_again_in_a_lane(story, kind, fault, again, violations):
    call = story.call(kind, 0)
    story.fault(fault, 0.05, on=None if fault == "drop broker" else "w2")
    story.run(call, 0.1, 0.2)
    story.run(call, again, again + 0.1)
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("start", "revoked_at", "fault", "violations"),
    [
        (None, 1.5, None, []),
        (None, None, None, ["lost"]),
        (0.9, None, None, []),
        (2, 1.5, None, ["unwanted"]),
        (2, 1.5, "redis outage", []),
        (2, 1.5, "full backend", ["unwanted"]),
    ],
)
def test_a_revoked_call_is_recorded_and_does_not_start_afterwards(story, start, revoked_at, fault, violations):
    call = story.call("revoked", 0, revoke=True)
    story.add("revoking", 1, call=call)
    story.add("revoked", 1.1, call=call)
    if fault:
        story.fault(fault, 0.8, 0.5)
    if start:
        story.run(call, start, 3)
    story.add("aftermath", 9, revoked_at={call: revoked_at} if revoked_at else {})
    assert story.violations() == violations


@pytest.mark.parametrize(("discarded", "replayed", "violations"), [(1, 0, []), (0, 0, ["lost"]), (1, 1, ["unwanted"])])
def test_a_failed_call_is_there_to_discard_and_is_then_gone(story, discarded, replayed, violations):
    call = story.call("discarded", 0, ending="fail")
    story.run(call, 1, 2, "failed")
    if discarded:
        story.add("discarding", 3, id=call)
    if replayed:
        story.put_right(call, 4)
    assert story.violations() == violations


@pytest.mark.parametrize(("answer", "violations"), [("accepted", []), ("rejected", ["lost"])])
def test_a_call_with_lock_bypass_passes_the_holder(story, answer, violations):
    holder = story.call("long period", 0)
    story.run(holder, 0.1, 0.2)
    call = story.call("bypass", 1, answer, holder if answer == "rejected" else None)
    if answer == "accepted":
        story.run(call, 1.1, 1.2)
    assert story.violations() == violations


@pytest.mark.parametrize(("start", "violations"), [(30, []), (0.6, ["out of order"])])
def test_a_priority_may_delay_a_call_but_not_reorder_its_lane(story, start, violations):
    story.run(story.call("priority", 0, priority=9), 1, 2)
    story.run(story.call("priority", 0.5, priority=0), start, start + 0.1)
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("option", "pool", "fault", "violations"),
    [
        ("time_limit", "prefork", None, ["stuck"]),
        ("soft_time_limit", "prefork", None, ["stuck"]),
        ("time_limit", "gevent", None, ["stuck"]),
        ("soft_time_limit", "gevent", None, []),
        ("time_limit", "threads", None, []),
        ("time_limit", "prefork", "hung loop", []),
    ],
)
def test_a_body_outlasts_its_time_limit_only_if_its_pool_cannot_stop_it(story, option, pool, fault, violations):
    story.add("worker", 0, process="w1", pool=pool)
    story.run(story.call("timed", 0, time_limit=option), 1, 1 + LONGEST_BODY)
    if fault:
        story.fault(fault, 1.1, 3, on="w1")
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("result", "fault", "violations"),
    [("TimeLimitExceeded", None, []), (None, None, ["lost"]), (None, "full backend", [])],
)
def test_a_call_that_its_time_limit_stops_is_recorded_as_failed(story, result, fault, violations):
    call = story.call("timed in lane", 0, time_limit="time_limit")
    story.run(call, 1, 1 + TIME_LIMIT, "cut")
    if fault:
        story.fault(fault, 1, 3)
    story.add("aftermath", 9, results={call: result}, failed_at={call: 2} if result else {})
    assert story.violations() == violations


@pytest.mark.parametrize(("cut_off", "violations"), [("w1", []), ("w2", ["lost"])])
def test_a_call_past_its_time_limit_may_be_recorded_as_dead_if_its_worker_was_cut_off(story, cut_off, violations):
    call = story.call("timed in lane", 0, time_limit="time_limit")
    story.run(call, 1, 1 + TIME_LIMIT, "cut")
    story.fault("cut off", 1.4, 3.5, on=cut_off)
    story.add("given_up", 3.4, id=call)
    story.add("aftermath", 9, results={call: "WorkerLostError"}, failed_at={call: 3.4})
    assert [finding.kind for finding in check(story.record)] == ["lost"]
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("killed", "result", "violations"),
    [("w1", "TooManyDeliveries", []), ("w2", "TooManyDeliveries", ["lost"]), ("w1", "WorkerLostError", ["lost"])],
)
def test_a_call_uses_up_its_one_delivery_only_if_its_own_worker_dies(story, killed, result, violations):
    call = story.call("one delivery", 0, late=True)
    story.run(call, 1, 1.2, None)
    story.fault("kill worker", 1.25, on=killed)
    story.add("aftermath", 9, results={call: result}, failed_at={call: 3.3})
    assert story.violations() == violations


@pytest.mark.parametrize(("at", "seconds", "violations"), [(11, 3, []), (11, 0.5, ["lost"]), (5, 3, ["lost"])])
def test_a_call_that_never_ran_uses_up_its_one_delivery_only_if_a_worker_was_held_up(story, at, seconds, violations):
    call = story.call("one delivery", 10, late=True)
    story.add("worker", 0, process="w1", pool="threads", second_fleet=False)
    story.fault("cut off", at, seconds, on="w1")
    story.add("aftermath", 30, results={call: "TooManyDeliveries"}, failed_at={call: 22})
    assert story.violations() == violations


@pytest.mark.parametrize(("kind", "violations"), [("lane", []), ("one delivery", ["repeat"])])
def test_a_call_with_one_delivery_does_not_run_again_after_a_death(story, kind, violations):
    call = story.call(kind, 0, late=True)
    story.run(call, 1, 1.2, None)
    story.fault("kill worker", 1.25, on="w1")
    story.run(call, 3.3, 3.5, on="w2")
    assert story.violations() == violations
