"""Redis loses what it knew of a lane. Each call that a broker or a worker still has must run."""

import json
from time import sleep

import pytest

from tests.support.history import most_at_once
from tests.support.processes import RedisServer
from tests.support.waiting import wait_for


@pytest.fixture
def lock_redis(celery_setup, tmp_path):
    """It keeps nothing over a restart, unless the test saves a snapshot."""
    server = RedisServer(tmp_path / "locks")
    celery_setup.configure(lockable_redis=server.url)
    yield server
    server.teardown()


def wait_until_settled(broker):
    """A worker takes a message from the list a moment before it notes it as unacknowledged."""
    wait_for(lambda: not broker.exists("celery") and not sleep(0.5) and not broker.exists("celery", "unacked"))


def lost_lanes(celery_setup):
    return {event["key"] for event in celery_setup.history.events("signal") if event["signal"] == "lane_lost"}


@pytest.mark.parametrize("loss", ["restart", "flush", "older snapshot"])
def test_calls_in_the_broker_run_through_their_lanes_and_the_loss_is_reported(celery_setup, lock_redis, loss):
    task, history, lanes = celery_setup.tasks["laned"], celery_setup.history, [f"lane {n}" for n in range(20)]
    for lane in lanes:  # so that every shard below has issued tickets before the loss, and again after it
        task.delay(f"{lane} before")
    if loss == "older snapshot":  # which is also what a lagging replica has
        lock_redis.redis.save()
    published = [task.delay(lane, "published", seconds=0.05) for lane in lanes]
    for lane in lanes:
        task.delay(lane, "parked")
    lock_redis.redis.flushall() if loss == "flush" else lock_redis.restart()
    later = [task.delay(lane, "later", seconds=0.05) for lane in lanes]
    worker = celery_setup.start_worker(concurrency=4)
    assert {result.get(30) for result in published + later} == {"published", "later"}
    assert all(most_at_once(history.runs(key=lane)) == 1 and len(history.runs(key=lane)) == 2 for lane in lanes)
    assert lost_lanes(celery_setup) >= set(lanes)
    assert "ERROR/MainProcess] Redis has lost its record of the lane 'lane 0'" in worker.logs()


def test_a_late_copy_of_a_finished_call_does_not_run_before_or_after_the_loss(celery_setup, lock_redis):
    task, redis = celery_setup.tasks["laned"], celery_setup.redis.redis
    with_result, without_result = task.delay("a"), task.apply_async(("b",), ignore_result=True)
    copies = {json.loads(copy)["headers"]["id"]: copy for copy in redis.lrange("celery", 0, -1)}
    celery_setup.start_worker()
    with_result.get(30)
    wait_for(lambda: not lock_redis.our_keys())
    lock_redis.redis.save()
    lock_redis.restart()
    redis.lpush("celery", copies[without_result.id])
    wait_until_settled(redis)
    assert not lost_lanes(celery_setup)
    lock_redis.redis.flushall()
    redis.lpush("celery", copies[with_result.id])
    wait_until_settled(redis)
    assert sorted(celery_setup.history.labels()) == ["a", "b"]


def test_of_several_copies_of_a_forgotten_call_one_runs(celery_setup, lock_redis):
    task, redis = celery_setup.tasks["laned"], celery_setup.redis.redis
    task.apply_async(ignore_result=True)
    copy = redis.lindex("celery", 0)
    lock_redis.restart()
    celery_setup.start_worker()
    celery_setup.history.ended("k")
    redis.lpush("celery", copy)
    task.apply_async(("k", "last"), countdown=0.5).get(30)
    assert celery_setup.history.labels() == ["k", "last"]


def test_a_call_that_waits_in_a_worker_runs_and_a_running_one_reports_the_loss(celery_setup, lock_redis):
    tasks, history = celery_setup.tasks, celery_setup.history
    celery_setup.start_worker(concurrency=1)
    running = tasks["laned"].delay("running", hold="end")
    history.started("running")
    waiting = [tasks["laned"].delay("waiting"), tasks["coalesced"].delay("with a lock")]
    wait_for(lambda: not celery_setup.redis.redis.llen("celery"))
    lock_redis.restart()
    history.release("end")
    assert [result.get(30) for result in (running, *waiting)] == ["running", "waiting", "with a lock"]
    assert lost_lanes(celery_setup) == {"running", "waiting", "with a lock"}
    assert len(history.runs()) == 3
