"""Batches keep their items and their order on a Cluster, and through a Sentinel's failover."""

import contextlib

import pytest

from celery_lockable import RedisUnavailable, operations
from tests.support import topologies
from tests.support.batch_tasks import add_to_site, items_of, one_by_one
from tests.support.waiting import wait_for


@pytest.mark.parametrize("kind", ["cluster", "sentinels"])
def test_every_item_runs_once_and_in_order(celery_setup, tmp_path, kind):
    site = celery_setup.worker_cluster.site
    add_to_site(site)
    task = site.app.tasks["full_batch_in_order"]

    def has_found_the_batch():
        with contextlib.suppress(RedisUnavailable):
            return operations.explain(site.app, results[-1].id)

    with getattr(topologies, kind)(tmp_path) as servers:
        site.configure(lockable_redis={"url": servers.url, **getattr(servers, "options", {})}, lockable_lease=60)
        site.start_workers(2)
        results = one_by_one(task, "k", range(12))
        site.history.ended(count=2)
        if kind == "sentinels":
            wait_for(lambda: not operations.explain(site.app, results[5].id))
            servers.fail_over()
        assert wait_for(has_found_the_batch).state == "batched"
        results += one_by_one(task, "k", range(12, 25))
        assert all(item in result.get(30) for item, result in enumerate(results))
    assert items_of(site.history.runs()) == list(range(25))
