"""The checker finds a second success, a failure that is not put right once, and a lane that does not hold back."""

import pytest

from tests.faults.faults import LONG
from tests.faults.story import Story
from tests.faults.workload import SUCCESS_PERIOD


@pytest.mark.parametrize(
    ("ending", "start", "fault", "violations"),
    [
        ("return", 2.5, None, ["duplicate"]),
        ("return", SUCCESS_PERIOD + 0.1, None, []),
        ("raise", 2.5, None, []),
        ("return", 2.5, ("kill worker", 0.21, 0.01, "w1"), []),
        ("return", 2.5, ("kill worker", 0.21, 0.01, "w3"), ["duplicate"]),
        ("return", 2.5, ("cut off", 0.15, LONG, "w1"), []),
        ("return", 2.5, ("drop redis", 0.2), ["duplicate"]),
        ("return", 2.5, ("full redis", 0.15, LONG), ["duplicate"]),
        ("return", 2.5, ("backend outage", 0.15, LONG), ["duplicate"]),
        ("return", 2.5, ("failover", 0.15), ["duplicate"]),
    ],
)
def test_nothing_runs_in_the_period_of_a_success_that_could_be_marked(story, ending, start, fault, violations):
    story.run(story.call("succeeded", 0, ending=ending), 0.1, 0.2)
    story.run(story.call("succeeded", start - 0.1), start, start + 0.1, on="w2")
    if fault:
        story.fault(*fault)
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("made", "result", "fault", "violations"),
    [
        (1, 0, None, []),
        (1, None, None, ["lost"]),
        (1, None, "full backend", []),
        (SUCCESS_PERIOD + 1, 0, None, ["lost"]),
    ],
)
def test_an_accepted_call_need_not_run_if_it_shares_a_success_of_its_period(made, result, fault, violations):
    story = Story("rabbitmq")
    story.run(story.call("succeeded", 0), 0.1, 0.2)
    story.receive(second := story.call("succeeded", made), made + 0.1)
    story.add("aftermath", 20, results={second: result})
    if fault:
        story.fault(fault, made, LONG)
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("made", "fault", "violations"),
    [(0.25, None, []), (0.35, None, ["stuck"]), (0.35, "backend outage", []), (0.35, "drop redis", ["stuck"])],
)
def test_a_call_that_is_made_after_a_failure_can_be_seen_is_accepted(story, made, fault, violations):
    story.run(holder := story.call("succeeded", 0, ending="raise"), 0.1, 0.2)
    story.add("failure_stored", 0.3, call=holder)
    story.call("succeeded", made, "rejected", holder)
    if fault:
        story.fault(fault, 0.31, LONG)
    assert story.violations() == violations


@pytest.mark.parametrize(("made", "violations"), [(SUCCESS_PERIOD - 0.1, []), (SUCCESS_PERIOD + 2, ["stuck"])])
def test_a_success_rejects_calls_only_for_its_period(story, made, violations):
    story.run(holder := story.call("succeeded", 0), 0.1, 0.2)
    story.call("succeeded", made, "rejected", holder)
    assert story.violations() == violations


each_kind = pytest.mark.parametrize("kind", ["kept", "kept in lane", "pausing"])


def failed_call(story, kind, **fields):
    story.run(call := story.call(kind, 0, ending="fail", **fields), 1, 1.1, "failed")
    return call


@each_kind
@pytest.mark.parametrize(("reruns", "violations"), [(0, ["lost"]), (1, []), (2, ["repeat"])])
def test_a_failed_call_that_is_put_right_runs_again_once(story, kind, reruns, violations):
    story.put_right(call := failed_call(story, kind), 2)
    for index in range(reruns):
        story.run(call, 3 + index, 3.1 + index, attempt=1)
    assert story.violations() == violations


@each_kind
def test_a_failed_call_does_not_run_again_by_itself(story, kind):
    story.run(call := failed_call(story, kind), 1.5, 1.6, "failed")
    story.put_right(call, 2)
    story.run(call, 3, 3.1, attempt=1)
    assert story.violations() == ["repeat"]


@each_kind
@pytest.mark.parametrize(("is_put_right", "violations"), [(True, []), (False, ["lost"])])
def test_an_early_ack_call_that_dies_must_be_put_right_too(story, kind, is_put_right, violations):
    story.run(call := story.call(kind, 0), 1, 1.1, None)
    story.fault("kill worker", 1.15, on="w1")
    if is_put_right:
        story.put_right(call, 4)
        story.run(call, 5, 5.1, on="w2")
    assert story.violations() == violations


@each_kind
@pytest.mark.parametrize(
    ("fault", "on", "violations"),
    [
        ("kill worker", "w1", []),
        ("long freeze", "w1", []),
        ("kill worker", "w3", ["repeat"]),
        ("hung loop", "w1", ["repeat"]),
    ],
)
def test_a_call_that_returned_is_only_put_right_if_its_worker_fell_silent(story, kind, fault, on, violations):
    story.run(call := story.call(kind, 0), 1, 1.1)
    story.fault(fault, 1.15, LONG, on)
    story.put_right(call, 4)
    story.run(call, 5, 5.1, on="w2")
    assert story.violations() == violations


@each_kind
@pytest.mark.parametrize(("at", "is_in_time"), [(1, True), (-LONG, False), (9, False)])
def test_a_full_redis_may_refuse_to_keep_a_call_but_not_to_pause_its_lane(story, kind, at, is_in_time):
    failed_call(story, kind)
    story.fault("full redis", at, LONG)
    assert story.violations() == ([] if is_in_time and kind != "pausing" else ["lost"])


@pytest.mark.parametrize(
    ("kind", "late", "on", "violations"),
    [
        ("kept", True, "w1", []),
        ("kept", True, "w3", ["lost"]),
        ("kept", False, "w1", ["lost"]),
        ("kept in lane", True, "w1", ["lost"]),
    ],
)
def test_only_an_acks_late_call_outside_the_scheduler_may_die_between_its_ack_and_being_kept(
    kind, late, on, violations
):
    story = Story("rabbitmq")
    failed_call(story, kind, late=late)
    story.fault("kill worker", 1.15, on=on)
    assert story.violations() == violations


@pytest.mark.parametrize(("dropped", "violations"), [(1.1, []), (0.1 - LONG, ["repeat"])])
def test_a_copy_from_the_broker_may_run_beside_a_replay(dropped, violations):
    story = Story("rabbitmq")
    story.put_right(call := failed_call(story, "kept", late=True), 2)
    story.fault("drop broker", dropped)
    for start in (3, 4):
        story.run(call, start, start + 0.1, attempt=1)
    assert story.violations() == violations


@pytest.mark.parametrize(("replayed", "violations"), [(2.5, ["out of order"]), (3.5, [])])
def test_a_replayed_call_goes_before_the_calls_that_are_parked(story, replayed, violations):
    story.put_right(call := failed_call(story, "kept in lane"), replayed)
    story.run(story.call("kept in lane", 0.1), 2, 3)
    story.run(story.call("kept in lane", 0.2), 4, 5)
    story.run(call, 6, 7, attempt=1)
    assert story.violations() == violations


@pytest.mark.parametrize(("next_start", "violations"), [(2, ["out of order"]), (32, [])])
def test_a_paused_lane_skips_no_call_however_long_the_operator_takes(story, next_start, violations):
    story.put_right(call := failed_call(story, "pausing"), 30)
    story.run(call, 31, 31.1, attempt=1)
    story.run(story.call("pausing", 0.1), next_start, next_start + 0.1)
    assert story.violations() == violations


def test_a_resumed_lane_must_move(story):
    story.put_right(call := failed_call(story, "pausing"), 2)
    story.run(call, 31, 31.1, attempt=1)
    assert story.violations() == ["stuck"]


@pytest.mark.parametrize(
    ("start", "key", "fault", "violations"),
    [
        (2.3, None, None, ["over the rate"]),
        (2.6, None, None, []),
        (2.3, "another", None, []),
        (2.3, None, ("drop redis", 2), []),
    ],
)
def test_nothing_starts_in_a_lane_that_backs_off(story, start, key, fault, violations):
    story.run(call := story.call("breaker", 0, ending="back off"), 1.9, 2.02, "retry")
    story.add("backed_off", 2.01, call=call, since=2, process="w1")
    story.run(story.call("breaker", 2.1, key=key), start, start + 0.1)
    story.run(call, 4, 4.1, attempt=1)
    if fault:
        story.fault(*fault)
    assert story.violations() == violations


@pytest.mark.parametrize(("outcome", "hung", "repeats"), [("failed", "w1", 0), ("failed", "w3", 1), ("done", "w1", 1)])
def test_a_worker_whose_loop_hangs_may_repeat_only_a_call_that_it_could_not_keep(story, outcome, hung, repeats):
    call = story.call("kept in lane", 0, late=True)
    story.run(call, 1, 2, outcome)
    story.fault("hung loop", 1.5, 11, on=hung)
    story.run(call, 11, 11.5, on="w2")
    assert story.violations() == ["repeat"] * repeats


@pytest.mark.parametrize(("has_run", "violations"), [(False, ["lost"]), (True, ["stuck", "stuck"])])
def test_a_succeeded_lock_may_stay_only_for_a_message_that_never_came(story, has_run, violations):
    holder = story.call("succeeded", 0, ending="raise")
    if has_run:
        story.run(holder, 1, 2)
    story.call("succeeded", 60, answer="rejected", holder=holder)
    story.add("aftermath", 70, keys=["lockable:v1:{task:succeeded-0}:leases"])
    assert story.violations() == violations
