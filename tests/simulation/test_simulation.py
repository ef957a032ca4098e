"""A quick set of seeds, and proof that the checks can fail. ``python -m tests.simulation`` runs any number."""

import re
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import pytest

import celery_lockable
from tests.simulation.stand_ins import Simulation, seeds_with
from tests.simulation.virtual_redis import VirtualRedis


@contextmanager
def simulation_with(change=lambda text: text):
    with VirtualRedis(change) as redis, Simulation(redis).opened() as simulation:
        yield simulation


@pytest.mark.parametrize("first", [0, 40, 80])
def test_the_scheduler_keeps_its_promises_through_any_order_and_any_fault(first):
    with simulation_with() as simulation:
        for seed in range(first, first + 40):
            failure = simulation.run(seed)
            assert not failure, f"{failure}\n{simulation.world.describe(40)}"


#: Seeds that reach a case which the first few do not. A change to the plans gives a seed another meaning.
RARE_SEEDS = [
    4767,
    8973,  # a caller repeats its batch's command over a lease late
    9969,  # a slow copy of a worker's task_lock/receive comes after the body has begun
    13667,  # a caller sets the first timer, for a queue that has no worker
    14942,  # an operator sets a timer just after the timekeeper has run the last one
    15711,  # a busy solo worker has not checked in for a lease, and its call is no demand
    16170,  # a published call costs less than the room that its rate has left
    18336,  # a call with a head start comes while a newer call is still replacing the lane's backlog
    18672,  # a lower limit parks a resumed call again, and then another failure pauses its lane
    18783,  # a caller sets a timer just before the time of one that was removed
    19795,  # a resumed call dies just as its earlier run, in a frozen worker, succeeds
    23678,  # a retry keeps its slot under a lower limit, after Redis has lost the attempt before it
    24452,  # a plain task frees a slot of a pool that Redis takes for full
    28247,  # a slow copy of a caller's first try begins a batch, just before its second try
    34951,  # a step's reply is repeated, and a call that it had to publish has gone
    36642,  # a call expires just as its death is settled, so one worker gets two of its chores
    39959,  # a locked call fails before the worker that gave it back has let go of its claim
    41480,  # a call dies before its worker has checked in, and its ending counts as demand
    42317,  # a call with a head start comes to a paused lane that has a free slot
    46703,  # a resume makes a burst due, and nobody keeps time
    60314,  # a frozen worker gives back a locked call that has been kept as failed since
    72909,  # a frozen worker's locked call fails, when the scheduler is about to run it again
]


def test_the_scheduler_keeps_its_promises_in_rare_cases():
    with simulation_with() as simulation:
        for seed in RARE_SEEDS:
            failure = simulation.run(seed)
            assert not failure, f"{failure}\n{simulation.world.describe(40)}"


def test_a_seed_always_does_the_same():
    with simulation_with() as simulation:
        traces = []
        for seed in (3, 4, 3, 4):
            simulation.run(seed)
            traces.append(simulation.world.trace)
    assert traces[0] == traces[2] != traces[1] == traces[3]


def test_a_small_world_has_work_that_is_too_much_for_one_script():
    """The simulation lowers the scripts' ``AT_ONCE`` for that."""
    unfinished = "set_timer('F' .. lane.name, now)"
    with simulation_with(lambda text: text.replace(unfinished, "redis.call('SET', base .. 'unfinished', 1)")) as it:
        failures = filter(None, map(it.run, islice(seeds_with(["long lane", "newest wins"]), 300)))
        assert any("unfinished" in failure for failure in failures)


#: What the checks must say if this text in the scripts is replaced with that, and the features that can show it.
BREAKS = {
    "exceeds lane": ("lane.override and lane.override.value or lane.limit or 1", "9", "lanes"),
    "exceeds (lock|semaphore)": ("return taken < (tonumber(limit) or 1)", "return taken <= (tonumber(limit) or 1)"),
    "rate limit .* is exceeded": ("math.max(rate.burst - cost, 0) *", "rate.burst *", "rate"),
    "out of order": (
        "lane.name), digits((call.place or call.order) - (call.error and 6.4e13 or 0)), call.name",
        "lane.name), '-' .. call.order, call.name",
        "lanes",
    ),
    "in a paused lane": ("limit_of(lane) and not lane.paused)", "limit_of(lane))", "pause on failure"),
    "has stalled": ("if has_work(queue) then wake_a_worker(queue) end", "", "two queues", "lock"),
    "starves:": ("MOVES_FOR_PRECEDENCE = 3", "MOVES_FOR_PRECEDENCE = 300", "crowd"),
    "one ending": ("if args.records_endings then hand_chore(call) else post_chore(call) end", "remove(call)", "expiry"),
    "keys are left": ("redis.call('HDEL', base .. 'messages', call.name)", ""),
    "is set aside": ("function on_timer.L(name)", "function on_timer.L(name) error('broken')"),
    "exceeds lane.*whose value": ("return lane.used > limit_of(lane)", "return false", "set limit", "long lane"),
    "exceeds semaphore.*whose value": ("if set.override then return", "if false then return", "set limit", "semaphore"),
    "is exceeded.*correction": ("then return add_debt(rate, units, rate.now) end", "then return end", "costs"),
    "starves at the rate": ("if count == 0 then return 0 end", "do return 0 end", "crowd at a rate"),
    "out of turn": ("next_number() - (call.head_start or 0)", "next_number()", "head starts", "rate"),
    "miscounts": ("add_to_count(group, was.state, -1)", ""),
    "the demand is 0": ("redis.call('ZCARD', waiting) + (group.published or 0)", "0", "demand", "long lane"),
    "is lost": ("redis.call('ZADD', base .. 'failed', 0, member)", "redis.call('DEL', entry)", "keep failed"),
    "again twice": ("if not (in_its_lane and", "if not (false and", "keep failed", "pause on failure"),
    "lane is not paused": ("= true, pauses.failure", "= nil, pauses.failure", "pause on failure"),
    "its lane backs off": ("ends_at and ends_at > now and ends_at - now or nil", "nil", "lane back-off"),
    "its lane may have": ("lane.parked >= args.most_parked", "lane.parked > args.most_parked", "max waiting"),
    "is recorded 2 times": (
        "end_unrun(call, 'purged')",
        "end_unrun(call, 'purged') hand_chore(call)",
        "purge",
        "long lane",
    ),
    "over its size": ("call.items + batch.items <= batch.size", "true", "batches"),
    "wrong items": ("redis.call('APPEND', key('batch'", "redis.call('SET', key('batch'", "batches"),
    "in two batches": ("note_for_copies('batch ' .. joins.task_id)", "", "batches", "network"),
    "has succeeded in this period": ("shares and find_success(lock)", "false", "task locks", "broker"),
    "the resend .* is refused": ("not (for_new_call and claim.revoked)", "true", "task locks", "killed children"),
}


@pytest.mark.parametrize("complaint", BREAKS)
def test_a_broken_script_is_caught(complaint):
    right, wrong, *features = BREAKS[complaint]
    scripts = Path(celery_lockable.__file__).parent.rglob("*.lua")
    assert any(right in path.read_text() for path in scripts), "the scripts no longer have this text; update BREAKS"
    with simulation_with(lambda text: text.replace(right, wrong)) as simulation:
        failures = filter(None, map(simulation.run, islice(seeds_with(features), 300)))
        assert any(re.search(complaint, failure) for failure in failures)
