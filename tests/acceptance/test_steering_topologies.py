"""Live limits, costs, head starts, places in line and demand on Sentinel and on a Cluster."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_lockable import RateLimit, Semaphore, operations
from tests.support import topologies
from tests.support.site import Site
from tests.support.steered_tasks import APP, add_steered_tasks
from tests.support.waiting import wait_for


@pytest.fixture(params=["sentinel", "cluster"])
def site(request, tmp_path, redis_server):
    with contextlib.ExitStack() as stack:
        if request.param == "cluster":
            place = stack.enter_context(topologies.cluster(tmp_path)).url
        else:
            group = stack.enter_context(topologies.sentinels(tmp_path))
            place = {"url": group.url, **group.options}
        site = Site(tmp_path, broker_url=redis_server.url, lockable_redis=place, lockable_lease=300)
        stack.enter_context(topologies.running(site))
        add_steered_tasks(site.app, tmp_path)
        site.app.set_current()
        yield site


def test_a_backlog_can_be_steered(site):
    app, place = site.app, site.config["lockable_redis"]
    for kind, name in (("rate", "tokens"), ("semaphore", "db"), ("lane", "a")):
        operations.set_limit(app, kind, name, 0)
    app.tasks["laned"].delay("a")
    app.tasks["limited"].delay(["semaphore db 1"], "db")
    results = [app.tasks["priced"].delay(number, 60, [10], paying=number == 2) for number in range(3)]
    assert [operations.explain(app, result.id).position for result in results] == [2, 3, 1]
    assert operations.demand(app) == {"celery": 0} and len(operations.overrides(app)) == 3

    with ThreadPoolExecutor(1) as threads:
        waiter = threads.submit(Semaphore("db", 1, renew=False, redis=place).acquire, timeout=30)
        wait_for(lambda: operations.limit(app, "semaphore", "db").waiting_threads)
        operations.set_limit(app, "semaphore", "db", 3)
        assert waiter.result()
    assert operations.reset_limit(app, "rate", "tokens") and operations.reset_limit(app, "lane", "a")
    assert operations.demand(app) == {"celery": 3}

    worker = site.start_worker(app=APP)
    site.history.ended(count=5)
    with RateLimit("tokens", "1/h", burst=100, cost=70, timeout=0) as rate:
        rate.report_cost(69)
    one = RateLimit("tokens", "1/h", burst=100)
    assert [one.acquire(blocking=False) for _ in range(2)] == [True, False]
    assert "met an unexpected error" not in worker.logs()
