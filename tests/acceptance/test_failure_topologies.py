"""Kept calls, paused lanes, back-offs and purges work on a Cluster, and across a Sentinel's failover."""

import contextlib

import pytest

from celery_lockable import RedisUnavailable, operations
from tests.support import failing_tasks, topologies
from tests.support.failing_tasks import failure_of, kept, results_of
from tests.support.waiting import wait_for


def answers(app):
    with contextlib.suppress(RedisUnavailable):
        return operations.failed(app)


@pytest.mark.parametrize("topology", [topologies.cluster, topologies.sentinels])
def test_failed_calls_are_kept_replayed_resumed_and_purged(celery_setup, tmp_path, topology):
    app, tasks, history = celery_setup.app, celery_setup.tasks, celery_setup.history
    failing_tasks.add_to_site(celery_setup.worker_cluster.site)
    with topology(tmp_path) as servers:
        celery_setup.configure(
            lockable_redis={"url": servers.url, **getattr(servers, "options", {})}, lockable_lease=20
        )
        celery_setup.start_worker(pool="threads")
        names = ["hook", "hook_locked", "kept_locked", "kept_limited", "kept"]
        ids = [tasks[name].delay(name, then=["raise"]).id for name in names]
        entries = [tasks["entry"].delay("ledger", number, then=["raise"] * (1 - number)).id for number in range(2)]
        down = [tasks["hook_locked"].delay("down", label, back_off=[3600]) for label in ("down 1", "down 2")]
        down.append(tasks["hook"].apply_async(("down",), countdown=3600))
        kept(app, len(names))
        failure_of(app, "ledger")
        wait_for(lambda: "backs off" in operations.explain(app, down[0]).reason and operations.explain(app, down[-1]))
        if topology is topologies.sentinels:
            servers.fail_over()
            wait_for(lambda: answers(app))

        assert operations.discard(app, ids.pop()) == 1 and operations.replay(app, task="*") == len(ids)
        assert results_of(app, ids) == names[:-1]
        assert operations.resume(app, lane="ledger") and results_of(app, entries) == [0, 1]
        assert history.labels(key="ledger") == [0, 0, 1]
        assert operations.purge(app, lane="d*") == 3 and {result.state for result in down} == {"REVOKED"}
        assert operations.failed(app) == [] and history.labels(key="down") == ["down 1"]
