"""Many serial queues, a busy owner and a long backlog."""

import itertools
import json
from collections import Counter

import psutil
import pytest

from tests.support.history import most_at_once
from tests.support.waiting import stays, wait_for

QUEUES = [f"q{number}" for number in range(64)]


def test_queues_spread_evenly_over_workers_that_start_one_by_one_and_cost_little_when_idle(celery_setup):
    celery_setup.configure(lockable_serial_queues=QUEUES, lockable_lease=6)
    redis, history = celery_setup.redis.redis, celery_setup.history
    for shares in ([64], [32, 32], [21, 21, 22], [16] * 4):
        celery_setup.start_worker(pool="threads")
        wait_for(
            lambda shares=shares: sorted(Counter(o.name for o in celery_setup.owners().values()).values()) == shares
        )

    owners = celery_setup.owners()
    stays(lambda: celery_setup.owners() == owners, 1)
    with redis.monitor() as monitor:
        stays(lambda: celery_setup.owners() == owners, 3)
        redis.echo("enough")
        sent = list(itertools.takewhile(lambda each: each["command"] != "ECHO enough", monitor.listen()))
    names = Counter(each["command"].split()[0].upper() for each in sent if each["client_type"] != "lua")
    assert (
        0 < sum(names[name] for name in ("EVALSHA", "EVAL", "EXISTS", "RPOP")) <= 4 * 12
    )  # four workers, half a lease

    for number in range(3):
        for queue in QUEUES:
            celery_setup.tasks["plain"].apply_async((queue, number), queue=queue)
    history.ended(count=3 * 64)
    for queue in QUEUES:
        assert history.labels(key=queue) == [0, 1, 2] and most_at_once(history.runs(key=queue)) == 1


@pytest.mark.parametrize(("pool", "broker"), [("prefork", "redis"), ("solo", "rabbitmq"), ("gevent", "redis")])
def test_an_owner_whose_pool_is_full_hands_the_queue_to_an_idle_worker(celery_setup, pool):
    celery_setup.configure(lockable_serial_queues="ledger")
    task, history = celery_setup.tasks["plain"], celery_setup.history
    busy = celery_setup.start_worker(pool=pool, concurrency=1)
    wait_for(lambda: celery_setup.owners() == {"ledger": busy})
    task.delay("blocker", hold="end")
    history.started("blocker")
    idle = celery_setup.start_worker("-Q", "ledger")
    for number in range(5):
        task.apply_async(("ledger", number), queue="ledger")
    history.ended(4)
    history.release("end")
    history.ended("blocker")
    stays(
        lambda: [(run.label, run.host) for run in history.runs(key="ledger")] == [(n, idle.name) for n in range(5)], 1
    )


def test_a_backlog_stays_in_the_broker(celery_setup):
    celery_setup.configure(lockable_serial_queues="ledger")
    redis, task = celery_setup.redis.redis, celery_setup.tasks["plain"]
    worker = celery_setup.start_worker()
    task.apply_async(("first",), {"hold": "first"}, queue="ledger")
    celery_setup.history.started("first")
    before = psutil.Process(worker.pid).memory_info().rss
    task.apply_async(("second",), {"hold": "never"}, queue="ledger")
    message = redis.lindex("ledger", 0)
    assert json.loads(message)["headers"]["task"] == "plain"
    for _ in range(100):
        redis.lpush("ledger", *[message] * 1000)
    celery_setup.history.release("first")
    celery_setup.history.started("second")
    stays(lambda: redis.llen("ledger") == 100_000, 0.5)
    assert psutil.Process(worker.pid).memory_info().rss - before < 5_000_000
