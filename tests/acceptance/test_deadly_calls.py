"""By default, a call that kills its worker every time fails after 20 deaths. Nothing else counts towards those."""

import json

import pytest

from celery_lockable import TooManyDeliveries, runtime
from tests.support.matrix import each_broker, repeat
from tests.support.waiting import wait_for

APP = "tests.support.quick_repeats_app"
GUARDS = {"lane": ("laned_late", {}), "lock": ("finished_late", {}), "serial": ("plain_late", {"queue": "ledger"})}


@pytest.fixture
def site(celery_setup):
    celery_setup.configure(lockable_serial_queues="ledger", worker_lost_wait=0.01)
    celery_setup.queues.add("ledger")
    return celery_setup


def call_under_each_guard(site, **script):
    return {guard: site.tasks[task].apply_async((guard,), script, **more) for guard, (task, more) in GUARDS.items()}


def store_count(site, task_id, **count):
    """Stand in for the earlier starts of a call, each of which would need a new worker."""
    key = runtime.store_for(site.app).keys.starts(task_id)
    site.redis.redis.set(key, json.dumps({"attempt": "0.0", "assumed": 1, "last": 0, **count}), ex=3600)


@pytest.mark.parametrize("broker", ["redis", repeat("rabbitmq"), repeat("quorum")])
def test_a_call_that_always_kills_its_child_fails_after_20_deaths_and_others_go_on(site, broker):
    """A worker may put a quorum queue's message back unstarted. The next delivery must assume that it had died once."""
    site.start_worker(app=APP, concurrency=3)
    results = call_under_each_guard(site, then=["die"] * 99)
    behind = [site.tasks["laned"].delay("lane", "next"), site.tasks["plain"].apply_async(("next",), queue="ledger")]
    for guard, result in results.items():
        with pytest.raises(TooManyDeliveries, match="lost its worker 20 times"):
            result.get(240)
        assert len(site.history.runs(guard)) in ((19, 20) if (broker, guard) == ("quorum", "lock") else (20,))
    assert [result.get(30) for result in behind] == ["next", "next"]
    wait_for(lambda: not site.tasks["finished_late"].is_locked("lock"))
    wait_for(lambda: not [key for key in site.redis.our_keys() if "repeating" in key])


@each_broker
@pytest.mark.parametrize("pool", ["prefork", repeat("threads")])
def test_requeues_do_not_count_by_default(site, pool):
    site.start_worker(app=APP, pool=pool, concurrency=3)
    for guard, result in call_under_each_guard(site, then=["requeue"] * 22).items():
        assert result.get(120) == guard and len(site.history.runs(guard)) == 23
    wait_for(lambda: not [key for key in site.redis.our_keys() if "repeating" in key])


@each_broker
def test_a_killed_worker_counts_and_a_shutdown_does_not(site):
    task, history = site.tasks["laned_late"], site.history
    worker = site.start_worker(app=APP)
    doomed, behind = task.delay("lane", "doomed", hold="never"), task.delay("lane", "next")
    history.started("doomed")
    store_count(site, doomed.id, starts=19, unsurvived={f"start {n}": True for n in range(19)})
    worker.kill()
    worker = site.start_worker(app=APP)
    history.started("doomed", 2)
    worker.stop_coldly(), worker.wait()
    worker = site.start_worker(app=APP)
    history.started("doomed", 3)
    worker.kill()
    site.start_worker(app=APP)
    with pytest.raises(TooManyDeliveries, match="lost its worker 20 times"):
        doomed.get(30)
    assert behind.get(30) == "next" and len(history.runs("doomed")) == 3
