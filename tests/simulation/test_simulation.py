"""A quick set of seeds, and proof that the checks can fail. ``python -m tests.simulation`` runs any number."""

import re
from contextlib import closing, contextmanager
from random import Random

import pytest

from tests.simulation.plan import Plan
from tests.simulation.virtual_redis import VirtualRedis
from tests.simulation.world import Simulation


@contextmanager
def simulation_in(server, change=lambda text: text):
    with closing(VirtualRedis(server.port, change)) as redis, Simulation(redis).opened() as simulation:
        yield simulation


@pytest.mark.parametrize("first", [0, 50, 100])
def test_the_scheduler_keeps_its_promises_through_any_order_and_any_fault(redis_server, first):
    with simulation_in(redis_server) as simulation:
        for seed in range(first, first + 50):
            failure = simulation.run(seed)
            assert not failure, f"{failure}\n{simulation.world.describe(40)}"


def test_a_seed_always_does_the_same(redis_server):
    with simulation_in(redis_server) as simulation:
        traces = []
        for seed in (3, 4, 3):
            simulation.run(seed)
            traces.append(simulation.world.trace)
    assert traces[0] == traces[2] != traces[1]


#: What the checks must say, if this text in the scripts is replaced with that.
BREAKS = {
    "exceeds lane|out of order": (
        "lane.used < limit_of(lane) and lane.parked == 0",
        "lane.used <= limit_of(lane) and lane.parked == 0",
    ),
    "exceeds (lock|semaphore)": ("return taken < (tonumber(limit) or 1)", "return taken <= (tonumber(limit) or 1)"),
    "rate limit .* is exceeded": ("math.max(rate.burst - cost, 0) *", "rate.burst *"),
    "out of order": ("lane.name), call.place or call.order,", "lane.name), '-' .. call.order,"),
    "in a paused lane": ("(lane.used < limit_of(lane) and not lane.paused)", "lane.used < limit_of(lane)"),
    "has stalled": ("if has_work(queue) then wake_a_worker(queue) end", ""),
    "starves": ("MOVES_TO_CLAIM = 3", "MOVES_TO_CLAIM = 300"),
    "one ending": ("if args.records_endings then hand_job(call) else post_job(call) end", "remove(call)"),
    "keys are left": ("redis.call('HDEL', base .. 'messages', call.name)", ""),
    "is set aside": ("function on_timer.L(name)", "function on_timer.L(name) error('broken')"),
}


@pytest.mark.parametrize("complaint", BREAKS)
def test_a_broken_script_is_caught(redis_server, complaint):
    seeds = (seed for seed in range(1000) if complaint != "starves" or "crowd" in Plan(Random(seed)).features)
    with simulation_in(redis_server, lambda text: text.replace(*BREAKS[complaint])) as simulation:
        failures = filter(None, map(simulation.run, seeds))
        assert any(re.search(complaint, failure) for failure in failures)
