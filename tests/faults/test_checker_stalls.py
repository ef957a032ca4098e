"""The checker sees work stand still for a fault that should not stop it, though it moves on when that fault ends."""

import pytest

from tests.faults.faults import BACKLOG, FLEET_OUTAGE, LONG
from tests.faults.story import Story
from tests.faults.workload import POOL_SIZE


@pytest.mark.parametrize(
    ("broker", "name", "on", "violations"),
    [
        ("rabbitmq", "redis outage", None, ["stuck"]),
        ("rabbitmq", "silent redis", None, ["stuck"]),
        ("redis", "cut off", "w1", ["stuck"]),
        ("redis", "long freeze", "w2", ["stuck"]),
        ("redis", "long freeze", "w1", []),
        ("redis", "silent redis", None, []),  # it is the broker
        ("rabbitmq", "restart broker", None, []),
        ("rabbitmq", "backend outage", None, []),
    ],
)
def test_plain_tasks_go_on_unless_the_fault_is_in_what_celery_needs(broker, name, on, violations):
    story = Story(broker)
    story.run(story.call("plain", 0), 0.1, 0.2)
    story.fault(name, 1, LONG, on)
    story.run(story.call("plain", 1.1), 1 + LONG, 5)
    assert story.violations() == violations


@pytest.mark.parametrize(("busy", "violations"), [(POOL_SIZE, []), (POOL_SIZE - 1, ["stuck"])])
def test_a_plain_task_may_wait_for_a_full_pool(story, busy, violations):
    for _ in range(busy):
        story.run(story.call("plain", 0), 0.1, 4)
    story.run(story.call("plain", 0.5), 4, 4.1)
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("name", "on", "violations"),
    [
        ("long freeze", "w2", ["stuck"]),
        ("cut off", "w2", ["stuck"]),
        ("backend outage", None, ["stuck"]),
        ("full redis", None, ["stuck"]),
        ("cut off", "w1", []),
        ("redis outage", None, []),
        ("restart broker", None, []),
    ],
)
def test_guarded_tasks_go_on_beside_plain_ones_unless_their_worker_cannot_reach_redis(name, on, violations):
    story = Story("rabbitmq")
    guarded = story.call("period", 0.9)
    story.fault(name, 1, LONG, on)
    for at in (1, 2, 3, 4):
        story.run(story.call("plain", at), at + 0.1, at + 0.2)
    story.run(guarded, 1 + LONG, 5)
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("start", "waiting", "fault", "violations"),
    [
        (4, 10, None, []),
        (11, 0, None, ["stuck"]),
        (11, 10, None, ["stuck"]),
        (11, 0, ("redis outage", 2, LONG), []),
        (11, 0, ("kill worker", 1, 0.01, "w5"), ["stuck"]),  # that is how the second fleet went down
    ],
)
def test_the_first_fleet_goes_on_while_the_second_is_down(story, start, waiting, fault, violations):
    story.add("worker", 0, process="w5", pool="threads", second_fleet=True)
    for index in range(waiting):
        call = story.call("shared in lane", 0.5, key=f"k{index}", rate=100, second_fleet=True)
        story.run(call, 12 + index / 10, 12 + index / 10, on="w6")
    story.fault("fleet outage", 1, FLEET_OUTAGE, "w5")
    if fault:
        story.fault(*fault)
    story.run(story.call("shared", 1.1, rate=100), start, start + 0.1)
    assert story.violations() == violations


@pytest.mark.parametrize(("second_fleet", "violations"), [(True, []), (False, ["stuck"])])
def test_only_the_second_fleets_lanes_may_wait_for_it(story, second_fleet, violations):
    story.fault("fleet outage", 1, FLEET_OUTAGE, "w5")
    story.run(story.call("lane", 0, second_fleet=second_fleet), 15, 16)
    assert story.violations() == violations


@pytest.mark.parametrize(
    ("gap", "between", "violations"), [(0.1, "filler", []), (1.5, "filler", ["stuck"]), (1.5, "lane", [])]
)
def test_beside_a_backlog_a_lane_may_only_wait_long_for_other_lanes(story, gap, between, violations):
    story.fault("plain backlog", 1, BACKLOG)
    for index in range(5):
        at = 1 + index * gap
        for key in ("lane-0", "lane-1"):
            story.run(story.call("lane", index / 10, key=key), at, at)
        story.run(story.call(between, at, key=f"k{index}"), at + 0.05, at + 0.05)
    assert story.violations() == violations


def test_the_first_fleets_wait_counts_though_another_call_ends_the_stall(story):
    story.fault("fleet outage", 1, FLEET_OUTAGE, "w5")
    story.run(story.call("shared in lane", 1, rate=100, second_fleet=True), 11, 11.1, on="w6")
    story.run(story.call("shared", 1.1, rate=100), 11.2, 11.3)
    assert story.violations() == ["stuck"]


@pytest.mark.parametrize(
    ("pool", "ended", "has_result", "violations"),
    [
        ("prefork", POOL_SIZE, True, []),
        ("prefork", POOL_SIZE, False, ["stuck"]),
        ("prefork", POOL_SIZE - 1, True, ["stuck"]),
        ("threads", 1, True, []),
        ("threads", 0, True, ["stuck"]),
        ("solo", 0, True, []),
    ],
)
def test_a_plain_task_may_only_wait_for_slots_that_are_documented_to_wait_for_redis(
    pool, ended, has_result, violations
):
    story = Story("rabbitmq")
    story.add("worker", 0, process="w1", pool=pool)
    story.run(story.call("plain", 0), 0.1, 0.2)
    for index in range(ended):
        story.run(story.call("join" if has_result else "lane", 0, key=f"k{index}", late=True), 0.5, 1.05)
    story.fault("silent redis", 1, LONG)
    story.run(story.call("plain", 1.1), 1 + LONG, 5)
    assert story.violations() == violations


@pytest.mark.parametrize(("start", "violations"), [(43, []), (46, ["stuck"])])
def test_a_queue_may_wait_for_celery_to_reconnect_after_a_long_restart_of_the_broker(start, violations):
    story = Story("rabbitmq")
    story.run(story.call("serial", 0), start, start + 1)
    story.fault("restart broker", 0.5, 20)
    assert story.violations() == violations


@pytest.mark.parametrize(("kind", "violations"), [("serial", []), ("lane", ["stuck"])])
def test_a_backlog_of_plain_tasks_may_hold_up_a_serial_queue_but_not_a_lane(story, kind, violations):
    story.run(story.call(kind, 0), 15, 16)
    story.fault("plain backlog", 1, BACKLOG)
    assert story.violations() == violations
