"""How long each operation on one call holds Redis, in a lane of a million."""

from functools import partial

from benchmarks.bench import bench
from benchmarks.figures import Row
from celery_lockable import operations, runtime

CALLS = 1_000_000
#: How many calls stand before each real one. The first and last are the slowest to find and to remove.
PLACES = (9_990, 500_000, CALLS - 9_990)


def fill(site):
    """Return the ids of real calls at each place. The rest are copies of one message, with names of their own."""
    keys, call = (
        runtime.store_for(site.app).keys.lane("long"),
        partial(site.tasks["lockable"].apply_async, (0,), concurrency_key="long"),
    )
    call(), call()
    parked_ms, _, name = site.redis.lindex(keys.waiting, 0).decode().partition(":")
    message, ids, length = site.redis.hget(keys.calls, name), [], 1
    for place in (*PLACES, CALLS):
        while length < place:
            names = [f"{number:024x}" for number in range(length, min(length + 500, place))]
            parked_ms = site.redis.lindex(keys.waiting, -1).decode().partition(":")[0]
            site.redis.rpush(keys.waiting, *(f"{parked_ms}:{name}" for name in names))
            site.redis.hset(keys.calls, mapping=dict.fromkeys(names, message if length < 20_000 else b"[]"))
            length += len(names)
        site.redis.blpop("a pause, so that the next call has a time of its own", 0.002)
        ids.append(call().id)
    return ids[: len(PLACES)]


def longest_ms(site, operation):
    """The slowest command that Redis ran for it."""
    site.redis.slowlog_reset()
    assert operation()
    return max(entry["duration"] for entry in site.redis.slowlog_get(-1) if entry["command"].startswith(b"EVAL")) / 1000


def rows(rounds):
    with bench(lockable_lane_max_length=2 * CALLS) as site:
        ids, app = fill(site), site.app
        site.redis.config_set("slowlog-log-slower-than", 20), site.redis.config_set("slowlog-max-len", 10_000)
        works = {
            "`explain`": [partial(operations.explain, app, task_id) for task_id in ids],
            "`waiting`": [partial(operations.waiting, app, "long", offset=place) for place in PLACES],
            "`cancel`": [partial(operations.cancel, app, task_id) for task_id in ids],
        }
        for name, each in works.items():
            values = [longest_ms(site, operation) for operation in each]
            yield Row(f"{name} in a lane of a million: Redis's longest step, ms", "", values, at_most=10)
