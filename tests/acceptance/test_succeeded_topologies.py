"""``lock_until="succeeded"`` with its locks in a Cluster, and behind Sentinel."""

import contextlib

import pytest

from celery_lockable import ArgumentsDiffer, operations
from tests.support import succeeded_tasks, topologies
from tests.support.site import Site
from tests.support.waiting import wait_for


@pytest.mark.parametrize("kind", ["cluster", "sentinels"])
def test_a_charge_runs_once_and_again_only_after_a_failure(tmp_path, redis_server, kind):
    with contextlib.ExitStack() as stack:
        servers = stack.enter_context(getattr(topologies, kind)(tmp_path))
        if kind == "cluster":
            config = {"broker_url": redis_server.url, "lockable_redis": servers.url}
        else:
            config = {"broker_url": servers.url, "broker_transport_options": servers.options}
        site = Site(tmp_path, result_backend=redis_server.url, lockable_lease=60, **config)
        stack.enter_context(topologies.running(site)).app.set_current()
        succeeded_tasks.add_to_site(site)
        worker = site.start_worker()
        for name in ("charge", "charge_laned", "charge_limited"):
            task = site.app.tasks[name]
            with pytest.raises(ValueError, match="declined"):
                task.delay(name, label=f"{name} declined", then=["raise"]).get(30)
            first = task.delay(name, hold=name)
            site.history.started(name)
            others = [task.delay(name), task.apply_async((name,), task_id=name), site.app.send_task(name, (name,))]
            site.history.release(name)
            assert [result.get(30) for result in (first, *others)] + [task.delay(name).get(30)] == [name] * 5
            with pytest.raises(ArgumentsDiffer):
                task.delay(name, 2)
            assert len(site.history.runs(name)) == 1
        wait_for(lambda: [lock.state for lock in operations.list_locks(site.app, "charge:")] == ["succeeded"] * 3)
        assert task.unlock(name) and task.delay(name, 2, label="anew").get(30) == "anew"
        assert "met an unexpected error" not in worker.logs()
