"""A cancelled or revoked call never runs, whatever happens to the workers."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery.exceptions import TaskRevokedError

from celery_lockable import operations
from tests.support import topologies
from tests.support.matrix import each_broker
from tests.support.site import LEASE
from tests.support.waiting import wait_for


def wait_for_its_retry(site, result):
    def is_scheduled():
        return result.state == "RETRY" and operations.explain(site.app, result.id).state == "scheduled"

    wait_for(is_scheduled)


@each_broker
def test_a_revoke_outlasts_the_workers_and_frees_the_lock(celery_setup):
    app, tasks, history = celery_setup.app, celery_setup.tasks, celery_setup.history
    celery_setup.queues.add("later")
    worker = celery_setup.start_worker()
    tasks["laned_late"].delay("lane", "first", hold="end"), history.started("first")
    parked = tasks["coalesced"].delay("lane", "parked")
    in_the_broker = tasks["finished"].apply_async(("k", "in the broker"), queue="later")
    for result in (parked, in_the_broker):
        result.revoke()
    wait_for(lambda: not (tasks["coalesced"].is_locked("lane") or tasks["finished"].is_locked("k")))
    again = [tasks["coalesced"].delay("lane", "again"), tasks["finished"].apply_async(("k", "again"), queue="later")]
    wait_for(lambda: not operations.lanes(app).unfinished_purges)
    worker.kill()
    history.release("end")
    celery_setup.start_worker("-Q", "celery,later")
    assert [result.get(30) for result in again] == ["again"] * 2 and set(history.labels()) == {"first", "again"}
    assert (parked.state, in_the_broker.state) == ("REVOKED", "REVOKED")


@pytest.mark.parametrize("task", ["laned", "finished", "period", "coalesced"])
def test_a_call_that_a_worker_keeps_is_cancelled_and_its_workflow_fails(celery_setup, task):
    app, tasks, history = celery_setup.app, celery_setup.tasks, celery_setup.history
    worker = celery_setup.start_worker(concurrency=1)
    tasks["plain"].delay("fills the pool", hold="end"), history.started("fills the pool")
    chains = [
        (tasks[task].si(key).set(**when) | tasks["plain"].si("next"))()
        for key, when in (("a", {}), ("b", {"countdown": 3}))
    ]
    worker.wait_for_log(f"[{chains[-1].parent.id}] received")
    for chain in chains:
        assert operations.cancel(app, chain.parent.id) and chain.parent.state == "REVOKED"
    assert task == "laned" or not (tasks[task].is_locked("a") or tasks[task].is_locked("b"))
    history.release("end")
    for chain in chains:
        wait_for(lambda chain=chain: app.AsyncResult(chain.id).state == "REVOKED")
    celery_setup.no_keys_left(but_for_cancels=True)
    assert history.labels() == ["fills the pool"] and "Lost the lease" not in worker.logs()


def test_a_worker_finishes_a_cancel_whose_process_died(celery_setup):
    result = celery_setup.tasks["laned"].delay()
    script = f"""if True:
        import os
        from celery_lockable import operations
        from tests.support.worker_app import app
        type(app.backend).mark_as_failure = lambda *args, **kwargs: os._exit(9)
        operations.cancel(app, {result.id!r})
    """
    assert celery_setup.spawn("canceller", "-c", script).wait() == 9
    celery_setup.start_worker()
    with pytest.raises(TaskRevokedError):
        result.get(30)
    celery_setup.no_keys_left()
    assert celery_setup.history.runs() == []


def test_a_retry_that_awaits_its_countdown_is_cancelled_and_its_lane_moves_on(celery_setup):
    task, history = celery_setup.tasks["laned"], celery_setup.history
    celery_setup.start_worker()
    retried, behind = task.delay("lane", "retried", then=["retry_tomorrow"]), task.delay("lane", "behind")
    wait_for_its_retry(celery_setup, retried)
    assert operations.cancel(celery_setup.app, retried.id) and behind.get(30) == "behind"
    with pytest.raises(TaskRevokedError):
        retried.get(30)
    assert history.labels() == ["retried", "behind"]


def test_a_revoked_step_that_waits_for_its_eta_fails_the_steps_after_it(celery_setup):
    tasks, worker = celery_setup.tasks, celery_setup.start_worker()
    chain = (tasks["finished"].si().set(countdown=1000) | tasks["plain"].si())()
    worker.wait_for_log(f"[{chain.parent.id}] received")
    chain.parent.revoke()
    wait_for(lambda: celery_setup.app.AsyncResult(chain.id).state == "REVOKED" and not tasks["finished"].is_locked())


@pytest.mark.parametrize(("broker", "locks"), [("rabbitmq", "one Redis"), ("redis", "Cluster")])
def test_either_the_cancel_or_the_start_wins_under_load_and_kills(celery_setup, tmp_path, request, locks):
    if locks == "Cluster":
        cluster = topologies.cluster(tmp_path)
        celery_setup.configure(lockable_redis=cluster.__enter__().url)
        request.addfinalizer(lambda: cluster.__exit__(None, None, None))
    app, tasks, history, chance = celery_setup.app, celery_setup.tasks, celery_setup.history, random.Random(1)
    # A Redis broker gives a killed worker's messages to nobody for an hour, and only a lane sends its own again.
    kinds = ["laned_late", "finished_late"] if locks == "one Redis" else ["laned_late", "both"]
    victims = celery_setup.start_workers(3, pool="threads", concurrency=3)[:2]

    def call_and_cancel(number, kind, pause):
        options = {"lock_until": "finished", "lock_key": number} if kind == "both" else {}
        task, key = tasks["laned_late" if kind == "both" else kind], number if kind == "finished_late" else number % 5
        seconds = 1 if key == 0 else 0.01  # one lane is slow, so that cancels win even where callers are slow too
        task_id = task.apply_async((key, number), {"seconds": seconds}, ignore_result=True, **options).id
        if number in (80, 160):
            victims.pop().kill()
        time.sleep(pause)
        return operations.cancel(app, task_id)

    plans = [(number, chance.choice(kinds), chance.choice([0, 0, 0.005, 0.02, 0.1])) for number in range(240)]
    with ThreadPoolExecutor(6) as threads:
        won = list(threads.map(lambda plan: call_and_cancel(*plan), plans))
    must_run = {number for number in range(240) if not won[number]}
    wait_for(
        lambda: {run.label for run in history.runs() if run.end} >= must_run and not operations.lanes(app).count, 60
    )
    survivor = celery_setup.processes[-1].name  # a run that a kill cut short may be cancelled before it starts again
    assert {run.label for run in history.runs() if run.host == survivor} <= must_run and 10 < len(must_run) < 230
    assert len({run.label for run in history.runs()} - must_run) <= 6


@pytest.mark.parametrize("task", ["laned", "coalesced", "finished"])
def test_a_discarded_copy_does_not_undo_a_cancel_and_its_id_can_be_used_again(celery_setup, task):
    app, history, redis = celery_setup.app, celery_setup.history, celery_setup.redis.redis
    result = celery_setup.tasks[task].apply_async(("k", "cancelled"), countdown=8)
    copy = redis.lindex("celery", 0).replace(b'"delivery_tag": "', b'"delivery_tag": "copy-')
    worker = celery_setup.start_worker(pool="threads")
    worker.wait_for_log(f"[{result.id}] received")
    assert operations.cancel(app, result.id)
    redis.lpush("celery", copy)
    celery_setup.tasks[task].apply_async(("k", "new"), countdown=0.5, task_id=result.id)
    history.ended("new")
    wait_for(lambda: not redis.hlen("unacked") and not operations.lanes(app).count)
    celery_setup.no_keys_left(but_for_cancels=True)
    assert history.labels() == ["new"]


@pytest.mark.parametrize("task", ["laned", "finished", "period"])
def test_a_cancelled_call_does_not_run_if_the_broker_delivers_it_long_after_it_was_discarded(celery_setup, task):
    redis = celery_setup.redis.redis
    worker = celery_setup.start_worker(pool="threads")
    result = celery_setup.tasks[task].apply_async(("k", "cancelled"), countdown=3)
    worker.wait_for_log(f"[{result.id}] received")
    (entry,) = redis.hvals("unacked")
    assert operations.cancel(celery_setup.app, result.id)
    wait_for(lambda: not redis.hlen("unacked"))
    time.sleep(1.5 * LEASE)  # for which a completed call is remembered
    redis.lpush("celery", json.dumps(json.loads(entry)[0]))
    celery_setup.tasks["plain"].apply_async(("later",), countdown=1).get(30)
    celery_setup.no_keys_left(but_for_cancels=True)
    assert celery_setup.history.labels() == ["later"]


def test_a_revoked_call_with_a_slot_is_recorded_once_by_all_the_workers(celery_setup):
    tasks, history = celery_setup.tasks, celery_setup.history
    workers = celery_setup.start_workers(2, pool="threads")
    celery_setup.wait_until_listening(*workers)
    step = tasks["coalesced"].si("k", then=["retry_tomorrow"]).on_error(tasks["errback"].s())
    chain = (step | tasks["plain"].si())()
    wait_for_its_retry(celery_setup, chain.parent)
    chain.parent.revoke()
    wait_for(lambda: celery_setup.app.AsyncResult(chain.id).state == "REVOKED")
    celery_setup.no_keys_left()
    assert len(history.events("errback")) == 1 and not any("Lost the lease" in worker.logs() for worker in workers)
