"""A call that must wait long waits in Redis, and not unacknowledged in a worker."""

import time

import pytest

from celery_lockable import operations, runtime
from celery_lockable.scheduler import Scheduler
from tests.support.history import most_at_once
from tests.support.matrix import each_broker
from tests.support.rabbit import quorum_queue
from tests.support.site import LEASE
from tests.support.waiting import stays, wait_for


def accept(site, label, task="finished", *, options=None, **script):
    """An accepted call under the lock "k", whoever holds it, as after a backlog that outlasted its period."""
    return site.tasks[task].apply_async(
        ("k", label), script, lock_until="finished", lock_key="k", retries=1, **options or {}
    )


def in_redis(site, *results):
    store = runtime.store_for(site.app)
    return store.run(Scheduler(store).known_ids([result.id for result in results]))


def wait_until_blocked_in_redis(site, *results):
    wait_for(lambda: len(in_redis(site, *results)) == len(results))
    wait_for(lambda: all(operations.explain(site.app, result.id).state == "blocked" for result in results))


def scripts_run(site):
    return site.redis.redis.info("commandstats")["cmdstat_evalsha"]["calls"]


def scripts_run_during(site, seconds):
    before = scripts_run(site)
    time.sleep(seconds)
    return scripts_run(site) - before


def test_a_crowd_that_waits_for_one_lock_costs_nothing_and_is_woken_one_by_one(celery_setup):
    celery_setup.configure(lockable_lease=300)  # so that no timer can stand in for a wake-up
    history, redis = celery_setup.history, celery_setup.redis.redis
    celery_setup.start_worker()
    accept(celery_setup, "first", hold="end"), history.started("first")
    crowd = [accept(celery_setup, number) for number in range(200)]
    wait_until_blocked_in_redis(celery_setup, *crowd)
    assert celery_setup.tasks["plain"].delay("plain").get(30) == "plain"
    wait_for(lambda: not redis.hlen("unacked"))
    assert redis.zcard("lockable:v1:{task:k}:leases") < 20
    wait_for(lambda: scripts_run_during(celery_setup, seconds=1.5) < 5)  # the last calls' reports may still be coming
    history.release("end")
    history.ended(count=202)
    assert sorted(history.labels(key="k")[1:]) == list(range(200)) and most_at_once(history.runs(key="k")) == 1
    wait_for(lambda: not in_redis(celery_setup, *crowd) and not list(operations.list_locks(celery_setup.app)))


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
def test_a_call_sleeps_in_its_own_lane_and_keeps_its_place_and_its_lock(celery_setup, pool):
    celery_setup.configure(lockable_lease=300)
    history = celery_setup.history
    celery_setup.start_worker(pool=pool)
    accept(celery_setup, "first", hold="end"), history.started("first")
    sleeper = accept(celery_setup, "sleeper", "laned")
    behind = celery_setup.tasks["laned"].delay("k", "behind")
    wait_until_blocked_in_redis(celery_setup, sleeper)
    wait_for(lambda: sorted(lock.state for lock in operations.list_locks(celery_setup.app)) == ["queued", "running"])
    history.release("end")
    assert behind.get(30) == "behind" and history.labels() == ["first", "sleeper", "behind"]


@each_broker
def test_waiters_outlive_the_holders_worker_and_their_own(celery_setup):
    history, worker = celery_setup.history, celery_setup.start_worker()
    accept(celery_setup, "first", hold="never"), history.started("first")
    results = [accept(celery_setup, number) for number in range(3)]
    wait_until_blocked_in_redis(celery_setup, *results)
    worker.kill()
    celery_setup.start_worker()
    assert [result.get(30) for result in results] == [0, 1, 2] and len(history.runs()) == 4


def test_a_waiters_retry_keeps_no_other_waiter_back_during_its_countdown(celery_setup):
    history = celery_setup.history
    celery_setup.start_worker()
    accept(celery_setup, "first", hold="end"), history.started("first")
    wait_until_blocked_in_redis(celery_setup, accept(celery_setup, "retries", then=["retry"]))
    wait_until_blocked_in_redis(celery_setup, accept(celery_setup, "next"))
    history.release("end")
    history.ended("retries", count=2)
    assert history.labels() == ["first", "retries", "next", "retries"]
    celery_setup.no_keys_left()


def deliver_twice(site):
    """Return a worker, and a call of which one delivery runs until "end" while the other waits in Redis."""
    redis, result = site.redis.redis, site.tasks["finished_late"].delay(hold="end")
    redis.lpush("celery", redis.lindex("celery", 0).replace(b'"delivery_tag": "', b'"delivery_tag": "copy-'))
    worker = site.start_worker()
    wait_for(lambda: in_redis(site, result))
    return worker, result


def test_a_parked_second_delivery_is_discarded_however_late_it_comes_back(celery_setup):
    history, redis, task = celery_setup.history, celery_setup.redis.redis, celery_setup.tasks["finished_late"]
    worker, result = deliver_twice(celery_setup)
    celery_setup.app.control.cancel_consumer("celery", reply=True, limit=1, timeout=30)
    history.release("end")
    result.get(30)
    wait_for(lambda: not task.is_locked() and not redis.hlen("unacked"))
    stays(lambda: len(history.runs()) == 1, LEASE + 0.5)  # Redis forgets a completed call after a lease
    celery_setup.app.control.add_consumer("celery")
    worker.wait_for_log("another delivery of it has run")
    celery_setup.no_keys_left()
    assert len(history.runs()) == 1


def test_a_second_delivery_that_has_woken_too_early_sleeps_again(celery_setup):
    """It looks for itself three times a lease, in case the first one's worker has died."""
    history = celery_setup.history
    worker, result = deliver_twice(celery_setup)
    wait_for(lambda: worker.logs().count(f"[{result.id}] received") > 2)
    assert scripts_run_during(celery_setup, seconds=LEASE) < 80
    history.release("end")
    result.get(30)
    celery_setup.no_keys_left()
    assert len(history.runs()) == 1


@pytest.mark.parametrize("broker", ["quorum"])
@pytest.mark.parametrize("cause", ["another run", "an outage"])
def test_a_wait_outlasts_rabbitmqs_consumer_timeout_and_delivery_limit(celery_setup, proxy_to, cause):
    queue = quorum_queue("timed", {"x-consumer-timeout": 4000, "x-delivery-limit": 1})
    celery_setup.configure(task_queues=[queue], task_default_queue="timed")
    history, proxy = celery_setup.history, proxy_to(celery_setup.redis)
    worker = celery_setup.start_worker(lockable_redis=proxy.url)
    if cause == "an outage":
        proxy.refuse()
    else:
        accept(celery_setup, "first", hold="end"), history.started("first")
    result = accept(celery_setup, "waits")
    stays(lambda: worker.ready() and not history.runs("waits"), 7)
    proxy.mend(), history.release("end")
    assert result.get(30) == "waits" and len(history.runs("waits")) == 1 and "timed out" not in worker.logs()
