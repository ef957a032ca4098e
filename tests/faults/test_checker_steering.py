"""The checker finds a changed limit, a cost or a head start that is ignored, and an operator's command that fails."""

import pytest

from tests.faults.faults import LONG
from tests.faults.story import Story
from tests.faults.workload import COSTLY_BURST

STEERED = {
    "lane": ("steered lane", {}),
    "semaphore": ("steered permits", {"listed": [("semaphore", "steered permits-0")]}),
    "rate": ("steered rate", {"rate": 100}),
}


def run_under(story, kind, start, end, **more):
    name, fields = STEERED[kind]
    story.run(story.call(name, start - 0.5, **fields), start, end, **more)


def set_limit(story, kind, value, at, **more):
    story.set_limit(kind, f"{STEERED[kind][0]}-0", value, at, **more)


@pytest.mark.parametrize(
    ("kind", "finding"), [("lane", "overlap"), ("semaphore", "overlap"), ("rate", "over the rate")]
)
@pytest.mark.parametrize(("start", "is_wrong"), [(1.9, False), (3, True), (5.005, False), (6, False)])
def test_nothing_starts_while_a_limit_is_set_to_0(story, kind, finding, start, is_wrong):
    set_limit(story, kind, 0, 2)
    set_limit(story, kind, None, 5)
    run_under(story, kind, start, start + 2)
    assert story.violations() == [finding] * is_wrong


@pytest.mark.parametrize("kind", ["lane", "semaphore"])
@pytest.mark.parametrize(("granted", "violations"), [(1.9, []), (3, ["overlap"])])
def test_a_lowered_limit_counts_what_runs_and_spares_what_it_had_granted(story, kind, granted, violations):
    run_under(story, kind, 1, 4)
    set_limit(story, kind, 1, 2)
    name, fields = STEERED[kind]
    story.run(story.call(name, 1.5, **fields), 3, 4, fence=granted * 1e6)
    assert story.violations() == violations


@pytest.mark.parametrize(("frozen", "violations"), [("w1", []), ("w3", ["overlap"])])
def test_a_lowered_limit_does_not_count_a_holder_that_was_frozen_past_its_lease(story, frozen, violations):
    set_limit(story, "lane", 1, 0)
    run_under(story, "lane", 1, 5)
    run_under(story, "lane", 4, 4.1, on="w2")
    story.fault("long freeze", 1.1, LONG, frozen)
    assert story.violations() == violations


@pytest.mark.parametrize(("gap", "violations"), [(0.5, []), (0.1, ["over the rate"])])
def test_starts_keep_to_a_lowered_rate(story, gap, violations):
    set_limit(story, "rate", 2, 1)
    for index in range(4):
        run_under(story, "rate", 2 + index * gap, 2 + index * gap)
    assert story.violations() == violations


@pytest.mark.parametrize("doubt", [None, "it raised", "the one before it raised", "a failover"])
def test_only_a_change_that_certainly_holds_binds_the_starts(story, doubt):
    set_limit(story, "lane", 2, 1, raises=doubt == "the one before it raised")
    set_limit(story, "lane", 0, 3, raises=doubt == "it raised")
    if doubt == "a failover":
        story.fault("failover", 2.9, 0.3)
    run_under(story, "lane", 5, 6)
    assert story.violations() == ["overlap"] * (doubt in (None, "a failover"))


@pytest.mark.parametrize(("value", "violations"), [(0, []), (1, ["stuck"])])
def test_a_lane_may_stand_still_only_while_its_limit_is_0(story, value, violations):
    set_limit(story, "lane", value, 1)
    set_limit(story, "lane", None, 20)
    story.run(story.call("steered lane", 2), 21, 22)
    assert story.violations() == violations


def start_at_a_cost(story, at, cost, actual=None, reported=None):
    """The rate is one unit a second. ``reported`` is when the report began, and when it was answered."""
    call = story.call("costly", 0, rate=1, cost=cost, actual=actual)
    story.run(call, at, at)
    if reported:
        story.add("reporting", reported[0], call=call, report=call, process="w1")
        story.add("reported", reported[1], call=call, report=call)


@pytest.mark.parametrize(
    ("starts", "violations"),
    [
        ([(1, 3), (1, 1), (3, 2)], []),
        ([(1, 3), (1.5, 2)], ["over the rate"]),
        ([(1, 0.5)] * 8, []),
        ([(1, COSTLY_BURST + 2), (4, 1)], []),
        ([(1, COSTLY_BURST + 2), (3.5, 1)], ["over the rate"]),
        ([(1, 1), (1.5, COSTLY_BURST + 2)], ["over the rate"]),
    ],
)
def test_a_rate_counts_each_starts_cost(story, starts, violations):
    for at, cost in starts:
        start_at_a_cost(story, at, cost)
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("cost", "actual", "reported", "fault", "violations"),
    [
        (4, 1, (1.1, 1.2), None, []),
        (4, 1, (2.1, 2.2), None, ["over the rate"]),
        (1, 4, (1.1, 1.2), None, ["over the rate"]),
        (1, 4, (1.1, 2.2), None, []),
        (1, 4, (1.1, 1.2), ("drop redis", 1.15), []),
        (1, 4, (1.1, 1.2), ("drop redis", 1.5), ["over the rate"]),
    ],
)
def test_a_reported_cost_counts_from_when_it_is_reported(story, cost, actual, reported, fault, violations):
    start_at_a_cost(story, 1, cost, actual, reported)
    start_at_a_cost(story, 2, 3)
    if fault:
        story.fault(*fault)
    assert story.violations() == violations


@pytest.mark.parametrize(("silent", "violations"), [(True, []), (False, ["over the rate"])])
def test_a_report_that_a_silent_redis_took_late_may_make_room_then(story, silent, violations):
    start_at_a_cost(story, 1, 3, 1, (1.1, 2.1))
    if silent:
        story.fault("silent redis", 1.05, LONG)
    start_at_a_cost(story, 4.6, 3)
    start_at_a_cost(story, 4.7, 2)
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("head_starts", "order", "violations"),
    [
        ((None, 60), "ba", []),
        ((None, 60), "ab", ["out of order"]),
        ((-60, None), "ab", ["out of order"]),
        ((None, 0.5), "ab", []),
        ((None, 0.5), "ba", ["out of order"]),
        ((60, 60), "ba", ["out of order"]),
    ],
)
def test_parked_calls_start_in_the_order_of_their_head_starts(story, head_starts, order, violations):
    story.run(story.call("head start", 0), 0.5, 3)
    calls = {name: story.call("head start", 1 + n, head_start=head_starts[n]) for n, name in enumerate("ab")}
    for index, name in enumerate(order):
        story.run(calls[name], 4 + index, 4.5 + index)
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("busy_until", "frozen", "violations"), [(1.5, None, []), (5, "w1", []), (5, "w3", ["out of order"])]
)
def test_a_head_start_need_not_pass_a_call_that_may_have_had_the_slot(story, busy_until, frozen, violations):
    story.run(story.call("head start", 0), 0.5, busy_until)
    story.run(story.call("head start", 1), 6, 7, on="w2")
    story.run(story.call("head start", 4, head_start=60), 8, 9, on="w2")
    if frozen:
        story.fault("long freeze", 0.6, LONG, frozen)
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("command", "fault", "at", "violations"),
    [
        ("demand", "redis outage", 4, []),
        ("demand", "redis outage", 0, ["error"]),
        ("explain", "kill worker", 4, ["error"]),
        ("explain", "full redis", 4, ["error"]),
        ("set_limit", "backend outage", 4, ["error"]),
        ("replay", "backend outage", 4, []),
        ("resume", "full redis", 4, []),
    ],
)
def test_an_operators_command_may_only_raise_in_an_outage_of_what_it_needs(command, fault, at, violations):
    story = Story("rabbitmq")
    story.add("command_failed", 5.1, command=command, since=5, process="o1", error="RedisUnavailable()")
    story.fault(fault, at, LONG)
    assert story.violations() == violations


@pytest.mark.parametrize(("demand", "violations"), [(0, []), (2, ["leftover"])])
def test_no_demand_is_left_at_the_end(story, demand, violations):
    story.add("demand_left", 9, demand={"celery": demand, "second": 0})
    assert story.violations() == violations
