"""Redis reaches ``maxmemory``: new calls are refused, and the accepted ones run."""

import pytest

from celery_lockable import Lock, RedisUnavailable
from tests.support.processes import RedisServer
from tests.support.site import LEASE
from tests.support.waiting import stays, wait_for


def test_work_goes_on_in_a_redis_that_refuses_every_new_write(celery_setup, tmp_path, request):
    full = RedisServer(tmp_path / "locks")
    request.addfinalizer(full.teardown)
    celery_setup.configure(lockable_redis=full.url, lockable_serial_queues="ledger")
    app, tasks, history = celery_setup.app, celery_setup.tasks, celery_setup.history
    laned = [tasks["laned"].delay("lane", number, then=["retry"] if number == 3 else []) for number in range(100)]
    long = tasks["finished"].delay("long", hold="end", then=["check"])
    with Lock("held", lease=LEASE) as lock:
        full.redis.config_set("maxmemory", 1)
        for task in ("laned", "finished"):
            with pytest.raises(RedisUnavailable, match="maxmemory"):
                tasks[task].delay("new")
        others = [app.send_task(name, (name,)) for name in ("laned", "period")]
        others.append(app.send_task("plain", ("serial",), queue="ledger"))
        worker = celery_setup.start_worker()
        assert [result.get(30) for result in (*laned, *others)] == [*range(100), "laned", "period", "serial"]
        history.started("long")
        stays(lambda: tasks["finished"].is_locked("long") and lock.owned(), LEASE * 1.2)
    history.release("end")
    assert long.get(30) == "long"
    assert "WARNING" not in worker.logs() and "ERROR" not in worker.logs()
    full.redis.config_set("maxmemory", 0)
    assert tasks["laned"].delay("new").get(30) == "new"


def test_an_accepted_call_may_replace_itself_in_a_full_redis(celery_setup, tmp_path, request):
    full = RedisServer(tmp_path / "locks")
    request.addfinalizer(full.teardown)
    celery_setup.configure(lockable_redis=full.url)
    ways = {"a": "replace", "b": "replace_by_a_chain", "c": "replace_by_a_group"}
    results = [celery_setup.tasks["laned"].delay(key, then=[way]) for key, way in ways.items()]
    results.append(celery_setup.tasks["finished"].delay("d", then=["replace"]))
    full.redis.config_set("maxmemory", 1)
    celery_setup.start_worker()
    assert [result.get(30) for result in results] == ["a replaced", "b replaced", ["c replaced"], "d replaced"]


def test_a_lanes_backlog_leaves_room_for_the_broker_and_results_in_the_same_redis(celery_setup):
    task, redis, accepted = celery_setup.tasks["echo"], celery_setup.redis.redis, 0
    redis.config_set("maxmemory", redis.info("memory")["used_memory"] + 12_000_000)
    with pytest.raises(RedisUnavailable, match="maxmemory"):
        while True:
            task.apply_async(kwargs={"padding": "x" * 100_000}, concurrency_key="lane", ignore_result=True)
            accepted += 1
    plain = celery_setup.tasks["plain"].delay("plain")
    celery_setup.start_worker()
    assert plain.get(30) == "plain"
    wait_for(lambda: len(celery_setup.history.events("echo")) == accepted > 50, what="the lane to drain")
    assert task.apply_async(("again",), concurrency_key="lane").get(30) == ["again"]
