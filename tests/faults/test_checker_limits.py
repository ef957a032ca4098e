"""The checker finds a broken rate, run limit, read-write lock or fence."""

import pytest

from tests.faults.faults import LONG


def hold(story, mode, start, end, kind="lock in asyncio", **more):
    """Ordinary code holds the lock "x", or a task that lists it."""
    if kind == "listed":
        story.run(story.call(kind, 0, listed=[(mode, "x")]), start, end, **more)
    else:
        story.run(story.call(kind, 0, "local", key="x", mode=mode), start, end, attempt=None, **more)


@pytest.mark.parametrize("kind", ["lock in producer", "lock in asyncio", "listed"])
@pytest.mark.parametrize(
    ("modes", "violations"),
    [
        ("read read read", []),
        ("read write", ["overlap"]),
        ("write read", ["overlap"]),
        ("write write", ["overlap"]),
        ("lock lock", ["overlap"]),
        ("rlock rlock", ["overlap"]),
        ("lock rlock", ["overlap"]),
        ("semaphore semaphore", []),
        ("semaphore semaphore semaphore", ["overlap"]),
    ],
)
def test_tasks_and_ordinary_code_share_each_kind_of_lock(story, kind, modes, violations):
    for index, mode in enumerate(modes.split()):
        hold(story, mode, 1 + index, 5, kind if index else "lock in asyncio")
    assert story.violations() == violations


@pytest.mark.parametrize(("keys", "names"), [("aaa", "xyz"), ("abc", "xxx")])
def test_each_of_a_stacked_calls_limits_counts(story, keys, names):
    for index, (key, name) in enumerate(zip(keys, names, strict=True)):
        assert story.violations() == []
        story.run(story.call("stacked", 0, key=key, listed=[("semaphore", name)]), 1 + index, 5)
    assert story.violations() == ["overlap"]


@pytest.mark.parametrize(
    ("starts", "violations"),
    [
        ([1, 1, 1.5, 2, 2.5, 3], []),
        ([1, 1, 1.1], ["over the rate"]),
        ([1 + n * 0.45 for n in range(14)], ["over the rate"]),
    ],
)
def test_starts_may_not_outrun_their_rate_and_burst(story, starts, violations):
    for start in starts:
        story.run(story.call("rate", 0, rate=2), start, start)
    assert story.violations() == violations


@pytest.mark.parametrize(("on", "violations"), [("w1", set()), ("w2", {"over the rate"})])
def test_calls_that_were_counted_apart_may_only_start_together_if_their_worker_was_held_up(story, on, violations):
    for index in range(4):
        story.run(story.call("rate", 0, rate=10), 5, 5, fence=1_000_000 + index * 100_000)
    story.fault("long freeze", 1.4, LONG, on)
    assert set(story.violations()) == violations


@pytest.mark.parametrize("kind", ["lane", "wide", "serial", "finished"])
@pytest.mark.parametrize(("fence", "violations"), [(3_000_000, []), (1_000_000, ["fence"]), (7, ["fence"])])
def test_a_later_run_must_have_a_higher_fence(story, kind, fence, violations):
    story.run(story.call(kind, 0), 1, 2, fence=1_000_000)
    story.run(story.call(kind, 2.5), 3, 4, fence=fence)
    story.fault("long freeze", -LONG, LONG, "w1")
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("mode", "frozen", "violations"), [("lock", False, ["fence"]), ("lock", True, []), ("read", False, [])]
)
def test_an_older_fence_may_only_come_second_beside_other_readers_or_after_a_freeze(story, mode, frozen, violations):
    hold(story, mode, 4, 4.1, fence=4_000_000, on="w2")
    hold(story, mode, 5, 5.1, fence=1_000_000)
    if frozen:
        story.fault("long freeze", 1.01, LONG, "w1")
    assert story.violations() == violations


def test_a_lock_may_not_stand_idle_for_a_call_that_is_behind_a_backlog(story):
    story.run(story.call("listed", 8, listed=[("lock", "x")]), 16, 17)
    story.run(story.call("plain", 8), 15, 15)
    story.add("timeout", 9, key="x")
    story.add("timeout", 15, key="x")
    assert story.violations() == ["stuck"]


@pytest.mark.parametrize(("is_same_hold", "violations"), [(True, []), (False, ["error"])])
def test_the_holder_of_an_rlock_gets_the_same_hold_again(story, is_same_hold, violations):
    hold(story, "rlock", 1, 2)
    story.add("reentered", 0.9, call=0, is_same_hold=is_same_hold)
    assert story.violations() == violations


def start_in_ordinary_code(story, at, key="rate-0"):
    story.run(story.call("rate in producer", at - 0.005, "local", key=key, rate=2), at, at, attempt=None)


@pytest.mark.parametrize(("key", "violations"), [("rate-0", ["over the rate"]), ("rate-1", [])])
def test_ordinary_code_shares_a_rate_with_the_tasks_that_use_its_name(story, key, violations):
    for _ in range(2):
        story.run(story.call("rate", 0, rate=2), 1, 1)
    start_in_ordinary_code(story, 1.1, key)
    assert story.violations() == violations


def test_both_fleets_count_towards_their_shared_rate(story):
    for index in range(3):
        assert story.violations() == []
        story.run(story.call("shared in lane" if index else "shared", 0, key=f"k{index}", rate=2), 1, 1)
    assert story.violations() == ["over the rate"]


@pytest.mark.parametrize(("started", "violations"), [(None, ["stuck"]), (12, [])])
def test_a_rate_that_refuses_ordinary_code_while_nothing_starts_is_stuck(story, started, violations):
    story.add("timeout", 9, key="rate-0")
    if started:
        start_in_ordinary_code(story, started)
    story.add("timeout", 15, key="rate-0")
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("start", "fault", "violations"),
    [
        (2.3, None, ["over the rate"]),
        (2.6, None, []),
        (2.3, ("drop redis", 2), []),
        (2.3, ("drop redis", 1), ["over the rate"]),
        (2.3, ("backend outage", 2), ["over the rate"]),
    ],
)
def test_nothing_starts_during_a_back_off_that_redis_was_told_of(story, start, fault, violations):
    call = story.call("rate", 0, rate=2, ending="back off")
    story.run(call, 1.9, 2.02, "retry")
    story.add("backed_off", 2.01, call=call, since=2, process="w1")
    start_in_ordinary_code(story, start)
    story.run(call, 4, 4.1, attempt=1)
    if fault:
        story.fault(*fault)
    assert story.violations() == violations


def test_a_call_that_backs_off_must_run_again(story):
    story.run(story.call("rate", 0, rate=2, ending="back off"), 1, 1.1, "retry")
    assert story.violations() == ["lost"]


@pytest.mark.parametrize(("killed", "violations"), [("w1", []), ("w3", ["repeat"])])
def test_a_call_may_only_run_twice_after_its_back_off_if_its_first_message_came_again(story, killed, violations):
    call = story.call("rate", 0, rate=2, ending="back off", late=True)
    story.run(call, 1, 1.1, "retry")
    story.fault("kill worker", 1.11, on=killed)
    for start in (4, 5):
        story.run(call, start, start + 0.1, on="w2", attempt=1)
    assert story.violations() == violations
