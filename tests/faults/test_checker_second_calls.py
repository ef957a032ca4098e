"""The checker finds a broken debounce, newest wins, join or cancel."""

import pytest

from tests.faults.checker import check


@pytest.mark.parametrize(
    ("runs", "violations"),
    [
        ([(1, 2)], []),
        ([], ["lost"]),
        ([(0, 2)], ["lost", "unwanted"]),  # with the older call's arguments
        ([(1, 1.2)], ["unwanted"]),  # too soon
        ([(0, 2), (1, 3)], ["unwanted", "unwanted"]),
    ],
)
def test_only_the_last_call_of_a_burst_runs_and_only_after_its_period(story, runs, violations):
    first = story.call("debounce", 0, debounce=1)
    story.call("debounce", 0.5, holder=first, debounce=1)
    for call, start in runs:
        story.run(call, start, start)
    assert story.violations() == violations


@pytest.mark.parametrize(("at", "violations"), [(0.5, ["unwanted"]), (1.1, [])])
def test_a_call_may_only_begin_a_new_burst_after_the_period(story, at, violations):
    story.run(story.call("debounce", 0, debounce=1), 1.2, 1.3)
    story.run(story.call("debounce", at, debounce=1), 3, 4)
    assert story.violations() == violations


@pytest.mark.parametrize("kind", ["newest waiting", "newest running"])
@pytest.mark.parametrize(("ran", "revoked", "violations"), [(1, [0], []), (1, [], ["lost"]), (0, [1], ["lost"])])
def test_only_an_older_call_may_be_replaced_and_it_must_be_recorded(story, kind, ran, revoked, violations):
    story.call(kind, 0), story.call(kind, 1)
    story.run(ran, ran + 0.5, ran + 0.6)
    story.add("aftermath", 9, revoked_ids=revoked)
    assert story.violations() == violations


@pytest.mark.parametrize(("slot_freed", "violations"), [(3, ["unwanted"]), (1.5, [])])
def test_a_call_that_was_still_parked_when_a_newer_one_came_must_not_run(story, slot_freed, violations):
    calls = [story.call("newest waiting", at) for at in (0, 1, 2)]
    for call, (start, end) in zip(calls, [(0.1, slot_freed), (4, 5), (6, 7)], strict=True):
        story.run(call, start, end)
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("start", "end", "violations"), [(0.5, 1.2, []), (1.1, 1.2, ["unwanted"]), (0.5, 4, ["unwanted"])]
)
def test_a_replaced_body_must_not_start_and_must_soon_stop(story, start, end, violations):
    story.run(story.call("newest running", 0), start, end, "cut")
    story.run(story.call("newest running", 1), 5, 6)
    story.add("aftermath", 9, revoked_ids=[0])
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("results", "runs", "violations"),
    [
        ({1: 1, 2: 1}, False, []),
        ({1: 1}, False, ["lost"]),
        ({0: 0, 1: 1, 2: 0}, False, ["lost"]),  # the result of a run that had ended before it was made
        ({1: "WorkerLostError", 2: "WorkerLostError"}, False, ["lost"]),
        ({1: 1, 2: 2}, True, ["unwanted"]),
        ({2: 2}, True, []),
    ],
)
def test_a_joined_call_gets_its_holders_result_or_else_runs(story, results, runs, violations):
    story.run(story.call("join", 0), 0.1, 0.2)
    story.run(holder := story.call("join", 1), 1.1, 3)
    story.add("joined", 2, id=2, holder=holder)
    joined = story.call("join", 2, "joined")
    if runs:
        story.run(joined, 4, 5)
    story.add("aftermath", 9, results=results)
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("won", "run", "revoked", "violations"),
    [
        (True, None, True, []),
        (True, None, False, ["lost"]),
        (True, (3, 4, "done"), True, ["unwanted"]),
        (True, (0.5, 0.6, "done"), True, ["unwanted"]),
        (True, (0.5, 0.6, "retry"), True, []),
        (False, (0.5, 4, "done"), False, []),
        (False, None, True, ["lost"]),
    ],
)
def test_a_call_runs_or_is_revoked_as_its_cancel_said(story, won, run, revoked, violations):
    call = story.call("lane", 0, cancel=True)
    story.add("cancel", 1, call=call)
    story.add("cancelled", 1.1, call=call, won=won)
    if run:
        story.run(call, *run)
    story.add("aftermath", 9, revoked_ids=[call] * revoked)
    assert story.violations() == violations


@pytest.mark.parametrize("kind", ["finished", "lane"])
def test_a_cancelled_call_must_not_run_even_as_a_late_copy_from_the_broker(story, kind):
    call = story.call(kind, 0, cancel=True)
    story.add("cancel", 1, call=call)
    story.add("cancelled", 1.1, call=call, won=True)
    story.fault("restart broker", 1.2)
    story.run(call, 9, 10)
    assert story.violations() == ["unwanted"]


@pytest.mark.parametrize(
    ("result", "at", "violations"),
    [("OutOfMemoryError", 3, []), ("OutOfMemoryError", 9, ["lost"]), (None, 3, ["lost"])],
)
def test_a_joined_call_may_end_with_a_full_backends_error_but_not_without_a_result(story, result, at, violations):
    call = story.call("join", 2, "joined")
    story.receive(call, 3.5)
    story.fault("full backend", at, 1)
    story.add("aftermath", 20, results={call: result})
    assert story.violations() == violations


def test_a_joined_call_may_share_the_error_that_a_full_backend_gave_its_holder(story):
    story.run(holder := story.call("join", 0), 0.1, 12)
    story.fault("full backend", 0.5, 1)
    story.add("joined", 10, id=1, holder=holder)
    story.add("aftermath", 20, results={story.call("join", 10, "joined"): "OutOfMemoryError"})
    assert story.violations() == []


@pytest.mark.parametrize(("joined", "failed", "is_lost"), [(1, 4, False), (1, 2, True), (7, 8, True)])
def test_a_joined_call_may_share_a_failure_that_its_holders_repeat_then_replaces(story, joined, failed, is_lost):
    story.run(holder := story.call("join", 0, late=True), 0.1, 3, "retry unsent")
    story.fault("restart broker", 1.5, 4)
    story.run(holder, 6, 9)
    story.add("joined", joined, id=1, holder=holder)
    call = story.call("join", joined, "joined")
    story.add("aftermath", 20, results={holder: 0, call: "Reject"}, failed_at={call: failed})
    assert ("lost" in [finding.kind for finding in check(story.record)]) == is_lost


@pytest.mark.parametrize(("late", "violations"), [(True, []), (False, ["unwanted"])])
def test_two_tasks_with_one_debounce_key_have_a_burst_each(story, late, violations):
    story.run(story.call("debounce", 0, debounce=1), 1.2, 1.3)
    story.run(story.call("debounce", 0.5, debounce=1, late=late), 2, 3)
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("pool", "start", "violations"), [("prefork", 0.2, ["unwanted"]), ("prefork", 0.4, []), ("gevent", 0.2, [])]
)
def test_a_call_awaits_its_countdown_unless_gevent_times_it(story, pool, start, violations):
    story.add("worker", 0, process="w1", pool=pool)
    story.run(story.call("lane", 0, countdown=0.3), start, 1)
    assert story.violations() == violations


@pytest.mark.parametrize(("newer_at", "violations"), [(0.1, ["unwanted"]), (0.5, [])])
def test_a_delayed_call_must_not_run_if_a_newer_one_came_during_its_countdown(story, newer_at, violations):
    story.run(story.call("newest waiting", 0, countdown=0.3), 0.6, 0.7)
    story.run(story.call("newest waiting", newer_at), 1, 1.1)
    assert story.violations() == violations


@pytest.mark.parametrize("kind", ["newest waiting", "newest running"])
@pytest.mark.parametrize(("older_start", "violations"), [(0.2, []), (2, ["unwanted"])])
def test_an_older_call_may_run_during_a_newer_ones_countdown_but_not_after_it(story, kind, older_start, violations):
    older, newer = story.call(kind, 0, countdown=0.15), story.call(kind, 0.1, countdown=0.3)
    story.run(older, older_start, older_start + 0.1)
    story.run(newer, 1, 1.1)
    assert story.violations() == violations


@pytest.mark.parametrize(("revoked_at", "violations"), [(5.1, []), (0.5, ["lost"])])
def test_a_call_may_only_be_replaced_by_one_that_had_been_made_by_then(story, revoked_at, violations):
    story.call("newest waiting", 0)
    story.run(story.call("newest waiting", 5), 6, 7)
    story.add("aftermath", 9, revoked_ids=[0], revoked_at={0: revoked_at})
    assert story.violations() == violations


@pytest.mark.parametrize(("late", "violations"), [(True, []), (False, ["out of order"])])
def test_only_the_bursts_of_one_task_have_an_order_in_their_lane(story, late, violations):
    story.run(story.call("debounce in lane", 0, debounce=1), 5, 5.1)
    story.run(story.call("debounce in lane", 2, debounce=1, late=late), 4, 4.1)
    assert story.violations() == violations


@pytest.mark.parametrize(("hung", "violations"), [("w1", set()), ("w3", {"unwanted"})])
def test_an_older_call_may_only_run_after_a_newer_one_if_a_hung_worker_gave_it_back(story, hung, violations):
    older = story.call("newest waiting", 0)
    story.fault("hung loop", 0.1, 10, hung)
    story.run(story.call("newest waiting", 4, countdown=0.3), 5, 6, on="w2")
    story.add("rejoined", 10.2, id=older, process="w1")
    story.run(older, 11, 12, on="w2")
    assert set(story.violations()) == violations


@pytest.mark.parametrize(("has_a_copy", "end", "violations"), [(True, 1, 0), (False, 1, 1), (True, 3, 1)])
def test_a_call_that_joined_a_copy_of_a_finished_holder_runs_itself(story, has_a_copy, end, violations):
    holder = story.call("join", 0)
    if has_a_copy:
        story.receive(holder, 0.1, on="w2")
    story.run(holder, 0.5, end)
    story.add("joined", 2, id=1, holder=holder)
    story.run(story.call("join", 2, "joined"), 4, 4.1)
    story.add("aftermath", 9, results={holder: holder})
    assert story.violations() == ["unwanted"] * violations


@pytest.mark.parametrize(("cut_off", "newer", "lost"), [("w1", 2, 0), ("w3", 2, 1), ("w1", 6, 1)])
def test_a_replaced_retry_may_lack_its_result_if_its_worker_was_cut_off_as_it_sent_it(story, cut_off, newer, lost):
    story.run(story.call("newest running", 0, late=True, ending="retry"), 1, 4, "retry")
    story.fault("cut off", 1.01, 3.5, on=cut_off)
    story.run(story.call("newest running", newer), 7, 8, on="w2")
    story.add("aftermath", 9, retrying_ids=[0])
    assert story.violations().count("lost") == lost


@pytest.mark.parametrize(
    ("frozen_at", "seconds", "retrying_ids", "lost"),
    [(2.01, 3.5, [0], 0), (2.01, 3.5, [], 1), (2.01, 0.5, [0], 1), (3.5, 3.5, [0], 1)],
)
def test_a_replaced_retry_may_stay_in_retry_if_its_worker_then_froze(story, frozen_at, seconds, retrying_ids, lost):
    story.run(story.call("newest running", 0, ending="retry"), 1, 2, "retry")
    story.fault("long freeze", frozen_at, seconds, on="w1")
    story.run(story.call("newest running", 2.5), 7, 8, on="w2")
    story.add("aftermath", 9, retrying_ids=retrying_ids)
    assert story.violations().count("lost") == lost
