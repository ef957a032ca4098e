"""Run limits without a worker: eager calls, and what operators see of the calls that wait."""

import json
import time

import pytest
from celery.bin.base import CLIContext
from celery.exceptions import Retry
from click.testing import CliRunner
from prometheus_client import CollectorRegistry

from celery_lockable import Lock, LockableTask, RateLimit, Semaphore, operations
from celery_lockable.cli import lockable
from celery_lockable.prometheus import LockableCollector
from tests.support.limited_tasks import add_limited_tasks
from tests.support.waiting import wait_for


@pytest.fixture
def task(site):
    add_limited_tasks(site.app, site.directory)
    return site.app.tasks["limited"]


def test_an_eager_call_waits_for_its_limits_and_holds_them(site, task, threads):
    site.configure(task_always_eager=True)
    with Semaphore("s", 1):
        call = threads.submit(task.delay, ["semaphore s 1", "read r"], hold="end")
        wait_for(lambda: operations.limit(site.app, "semaphore", "s").waiting_threads)
        assert not site.history.runs()
    site.history.started("k")
    assert Semaphore("s", 1).locked()
    site.history.release("end")
    assert call.result(30).get() == "k" and not Semaphore("s", 1).locked()
    assert isinstance(task.delay(["rlock a"], takes="rlock a").get(), int)
    assert "already holds" in task.delay(["lock a"], takes="lock a").get()
    assert task.delay(["lock a"], "retried", then=["retry"]).get() == "retried"


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("name", ["limited", "limited_once"])
def test_an_eager_call_that_backs_off_runs_again_and_spends_no_retry(site, task, redis_server, enabled, name):
    site.configure(task_always_eager=True, task_eager_propagates=True, lockable_enabled=enabled)
    assert site.app.tasks[name].delay(["rate api 100/s"], back_off=[[0.2]]).get() == "k"
    first, second = site.history.runs()
    assert second.start - first.start > 0.19 and second.retries == 0
    assert bool(redis_server.our_keys()) == enabled


def test_back_off_stops_only_the_rate_that_is_named_in_either_form(site):
    @site.app.task(base=LockableTask, bind=True, run_limits=[RateLimit("a:{n}", 1), RateLimit("b", 1)], shared=False)
    def job(self, n, name):
        raise self.back_off(60, name)

    for n, name, stopped in ((1, "a:{n}", {"a:1"}), (2, "a:2", {"a:1", "a:2"}), (3, None, {"a:1", "a:2", "a:3", "b"})):
        with pytest.raises(Retry):  # a direct call, as after `retry`
            job(n, name)
        assert {limit.name for limit in operations.limits(site.app)} == stopped


@pytest.mark.parametrize("own", [5, lambda self, *arguments: 5])
def test_a_subclass_keeps_its_own_back_off(site, own):
    site.configure(task_always_eager=True)
    base = type("Own", (LockableTask,), {"back_off": own})

    @site.app.task(base=base, bind=True, run_limits=[Lock("a")], shared=False)
    def job(self):
        return self.back_off(1) if callable(own) else self.back_off

    assert job.delay().get() == 5


def test_operators_see_who_waits_and_can_end_a_back_off(site, task):
    def run(*arguments):
        context = CLIContext(site.app, no_color=True, workdir=None)
        return CliRunner().invoke(lockable, arguments, obj=context, catch_exceptions=False).output

    name = "a}\x1b[31m{*"
    results = [task.delay([f"rate {name} 1/s", "lock b"]) for _ in range(4)]
    RateLimit(name, 1).back_off(600)
    assert "backs off until" in run("explain", results[3].id)
    assert operations.cancel(site.app, results[3].id) and results[3].state == "REVOKED"

    rate, lock = json.loads(run("status", "--json"))["limits"]
    assert [(it["kind"], it["name"], it["waiting"]) for it in (rate, lock)] == [("rate", name, 3), ("lock", "b", 3)]
    assert rate["back_off_until"] == pytest.approx(time.time() + 600, abs=30) and lock["back_off_until"] is None
    assert "BACKS OFF UNTIL" in (status := run("status")) and "[31m" in status  # click would strip a real escape
    assert "backs off for another" in run("check", "--timeout", "0.1")

    (registry := CollectorRegistry()).register(LockableCollector(site.app))
    gauge = registry.get_sample_value
    assert [gauge("celery_lockable_limit_waiting_calls", {"kind": kind}) for kind in ("rate", "semaphore")] == [3, 0]
    assert gauge("celery_lockable_back_offs") == 1 and 570 < gauge("celery_lockable_back_off_longest_seconds") <= 600

    assert "only one of" in run("resume", "queue", "--rate", name)
    assert "Ended the back-off" in run("resume", "--rate", name)
    assert "was not backing off" in run("resume", "--rate", name)
    assert gauge("celery_lockable_back_offs") == 0 and "backs off" not in run("explain", results[2].id)
