"""Redis refuses one command, and answers the rest. Only the call that needs that command suffers."""

import pytest

from celery_lockable import ConfigurationError, operations
from tests.support import topologies
from tests.support.matrix import each_pool
from tests.support.processes import RedisServer
from tests.support.waiting import wait_for

LARGE = "x" * 3_000_000


@pytest.fixture
def locks(second, tmp_path):
    """The locks have a Redis of their own, so that the broker and the result backend refuse nothing."""
    with topologies.running(RedisServer(tmp_path / "locks")) as server:
        second.configure(lockable_redis=server.url)
        yield server


def test_a_delayed_call_that_replaces_others_runs_in_a_full_redis(second, locks):
    tasks = second.tasks
    delayed = tasks["newest_waiting"].apply_async(("delayed",), countdown=3)
    others = [tasks["laned"].delay("lane", number) for number in range(3)]
    unseen = second.app.send_task("newest_waiting", ("unseen",), countdown=3)
    locks.redis.config_set("maxmemory", 1)
    second.start_worker()
    assert [result.get(30) for result in (*others, delayed, unseen)] == [0, 1, 2, "delayed", "unseen"]


@pytest.mark.parametrize("limit", ["proto-max-bulk-len", "client-query-buffer-limit"])
def test_a_call_that_is_too_large_for_redis_fails_alone_and_names_the_cause(second, locks, limit):
    locks.redis.config_set(limit, "1mb")
    echo = second.tasks["echo"]
    with pytest.raises(ConfigurationError, match=limit):
        echo.apply_async((LARGE,), concurrency_key="lane")
    large = echo.apply_async((LARGE,), concurrency_key="lane", countdown=0.1)
    small = echo.apply_async(("small",), concurrency_key="lane", countdown=0.2)
    locked = second.tasks["finished"].delay("locked")
    second.start_worker()
    assert (small.get(30), locked.get(30)) == (["small"], "locked")
    with pytest.raises(ConfigurationError, match=limit):
        large.get(30)
    wait_for(lambda: not locks.our_keys())


@each_pool
def test_calls_whose_keys_are_refused_wait_while_the_others_run(second, locks, pool):
    tasks = second.tasks
    refused = [tasks["finished"].delay(f"refused {number}") for number in range(6)]  # more than the prefetch
    others = [tasks["laned"].delay("lane", number) for number in range(3)] + [tasks["plain"].delay("plain")]
    topologies.add_user(locks, "worker", "~lockable:v1:{[^t]* &* +@all")
    url = locks.url.replace("//", f"//worker:{topologies.PASSWORD}@")
    worker = second.start_worker(pool=pool, lockable_redis=url, worker_prefetch_multiplier=1)
    assert [result.get(30) for result in others] == [0, 1, 2, "plain"]
    assert "no permissions" in worker.logs().lower() and not any(result.ready() for result in refused)
    assert not operations.quarantined(second.app)
    locks.redis.execute_command("ACL", "SETUSER", "worker", "allkeys")
    assert [result.get(30) for result in refused] == [f"refused {number}" for number in range(6)]
