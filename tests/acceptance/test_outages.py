"""Only the lock's Redis is down, or has forgotten everything."""

import pytest

from celery_lockable import RedisUnavailable, TaskLocked
from tests.support.history import most_at_once
from tests.support.processes import RedisServer
from tests.support.site import LEASE
from tests.support.waiting import stays, wait_for


@pytest.fixture
def lock_redis(celery_setup, tmp_path):
    server = RedisServer(tmp_path / "locks", "--appendonly", "yes", "--appendfsync", "always")
    celery_setup.configure(lockable_redis=f"{server.url}?socket_timeout=1")
    yield server
    server.teardown()


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_guarded_work_waits_out_an_outage_while_other_tasks_run(celery_setup, lock_redis, pool):
    tasks, history = celery_setup.tasks, celery_setup.history
    waiting = [tasks["finished"].delay(number) for number in range(12)] + [tasks["laned"].delay("lane")]
    lock_redis.kill()
    with pytest.raises(RedisUnavailable):
        tasks["finished"].delay("refused")
    celery_setup.start_worker(pool=pool)
    assert tasks["plain"].delay("other").get(30) == "other"
    assert history.labels() == ["other"]
    lock_redis.start()
    assert [result.get(30) for result in waiting] == [*range(12), "lane"]
    wait_for(lambda: not lock_redis.our_keys())


def test_publish_mode_leaves_the_check_to_the_worker(celery_setup, lock_redis):
    celery_setup.configure(lockable_on_redis_error="publish")
    tasks = celery_setup.tasks
    lock_redis.kill()
    first, second = (tasks["period"].delay("k", label) for label in ("first", "second"))
    laned = [tasks["laned"].delay("lane", number) for number in range(5)]
    assert not first.duplicate and not second.duplicate
    celery_setup.start_worker().wait_for_log("Guarded tasks wait until Redis is back")
    lock_redis.start()
    assert first.get(30) == "first"
    with pytest.raises(TaskLocked):
        second.get(30)
    laned[-1].get(30)
    assert celery_setup.history.labels(key="lane") == list(range(5))


def test_a_task_that_ends_or_retries_during_an_outage_loses_nothing(celery_setup, lock_redis):
    tasks, history = celery_setup.tasks, celery_setup.history
    celery_setup.start_worker()
    ending, retrying = tasks["laned"].delay("lane", 0, hold="end"), tasks["finished"].delay(hold="end", then=["retry"])
    behind = tasks["laned"].delay("lane", 1)
    history.started(0), history.started("k")
    lock_redis.kill()
    history.release("end")
    assert ending.get(30) == 0
    stays(lambda: len(history.runs()) == 2, LEASE * 1.2)
    lock_redis.start()
    assert [behind.get(30), retrying.get(30), ending.state] == [1, "k", "SUCCESS"]
    assert len(history.runs()) == 4
    wait_for(lambda: not lock_redis.our_keys())


def test_a_standby_waits_when_redis_restarts_empty_under_a_running_task(celery_setup, tmp_path, proxy_to, request):
    forgetful = RedisServer(tmp_path / "forgetful")
    request.addfinalizer(forgetful.teardown)
    celery_setup.configure(lockable_serial_queues="ledger", lockable_redis=forgetful.url, lockable_lease=4)
    history, proxy = celery_setup.history, proxy_to(forgetful)
    owner = celery_setup.start_worker(lockable_redis=proxy.url)
    for number in range(3):
        celery_setup.tasks["plain"].apply_async(("ledger", number), {"hold": "end"}, queue="ledger")
    history.started(0)
    celery_setup.start_worker()
    wait_for(lambda: forgetful.redis.zcard("lockable:v1:{serial}:leases") == 2)
    proxy.cut()  # so that the standby is the first to come back
    forgetful.restart()
    wait_for(lambda: forgetful.redis.zcard("lockable:v1:{serial}:leases") == 1)
    stays(lambda: len(history.runs()) == 1, 1.5)
    proxy.mend()
    owner.wait_for_log("Lost the lease on serial queue 'ledger'")
    stays(lambda: len(history.runs()) == 1, 3)
    history.release("end")
    history.ended(2)
    assert history.labels() == [0, 1, 2] and most_at_once(history.runs()) == 1
