"""Steering a backlog that real workers serve: live limits, costs, head starts and demand."""

from functools import partial

import pytest
from celery import Celery

import celery_lockable
from celery_lockable import ConfigurationError, RateLimit, operations
from tests.support.history import most_at_once
from tests.support.matrix import each_broker, each_pool_and_broker, repeat
from tests.support.steered_tasks import APP, add_steered_tasks
from tests.support.waiting import stays, wait_for

HOUR = 3600


@pytest.fixture
def site(celery_setup):
    site = celery_setup.worker_cluster.site
    add_steered_tasks(site.app, site.directory)
    site.start_worker = partial(site.start_worker, app=APP)
    site.configure(lockable_lease=300)
    return celery_setup


@pytest.fixture
def stranger(site):
    """An app that has none of the tasks' code."""
    with Celery("stranger", set_as_current=False) as app:
        app.conf.update(site.worker_cluster.site.config)
        yield app


def free_tokens():
    one = RateLimit("tokens", "1/h", burst=100)
    return len(list(iter(partial(one.acquire, blocking=False), False)))


def position(site, result):
    info = operations.explain(site.app, result.id)
    return info and info.position


@each_pool_and_broker
def test_a_backlog_follows_live_limits_reported_costs_and_head_starts(site, pool):
    site.start_worker(pool=pool)
    tasks, history = site.tasks, site.history
    for kind, limits in (("rate", ["rate x 1000/s"]), ("semaphore", ["semaphore x 1"]), ("lane", [])):
        operations.set_limit(site.app, kind, "x", 0)
        send = partial(tasks["limited"].apply_async, concurrency_key=None if limits else "x")
        for number in range(3):
            send((limits, kind, number))
        send((limits, kind, "paying"), head_start=600)
    stays(lambda: not history.runs(), 0.3)
    operations.reset_limit(site.app, "rate", "x")
    operations.set_limit(site.app, "semaphore", "x", 1)
    operations.set_limit(site.app, "lane", "x", 1)
    history.ended(count=12)
    assert history.labels(key="semaphore") == history.labels(key="lane") == ["paying", 0, 1, 2]

    # Each of these starts only because the one before it has reported. The second reports are ignored.
    results = [tasks["priced"].delay(f"priced {number}", 70, [10, 0]) for number in range(3)]
    results.append(tasks["priced"].delay("underestimated", 1, [25]))
    assert [result.get(60) for result in results][-1] == "underestimated"
    assert free_tokens() == 100 - 3 * 10 - 25


@pytest.mark.parametrize("kind", ["semaphore", "lane"])
def test_lowering_a_limit_lets_running_calls_finish_and_raising_it_starts_more(site, kind):
    site.start_worker(concurrency=4)
    limits, lane = (["semaphore x 2"], {}) if kind == "semaphore" else ([], {"concurrency_key": "x"})
    send = partial(site.tasks["limited"].apply_async, **lane, **({"concurrency_limit": 2} if lane else {}))
    results = [send((limits, "before", number), {"hold": "before"}) for number in range(2)]
    results += [send((limits, "lowered", number), {"seconds": 0.05}) for number in range(2, 6)]
    results += [send((limits, "raised", number), {"hold": "raised"}) for number in range(6, 10)]
    site.history.started(0), site.history.started(1)
    operations.set_limit(site.app, kind, "x", 1)
    site.history.release("before")
    site.history.started(6)
    assert most_at_once(site.history.runs(key="lowered")) == 1
    stays(lambda: len(site.history.runs(key="raised")) == 1, 0.3)
    operations.set_limit(site.app, kind, "x", 4)
    wait_for(lambda: len(site.history.runs(key="raised")) == 4)
    site.history.release("raised")
    assert [result.get(60) for result in results] == list(range(10))


@each_broker
def test_a_lane_that_is_lowered_while_its_calls_are_in_the_broker_runs_each_once_and_in_order(site):
    for number in range(8):
        site.tasks["laned"].apply_async(("a", number), {"seconds": 0.02}, concurrency_limit=6)
    operations.set_limit(site.app, "lane", "a", 1)
    site.start_worker(concurrency=4)
    site.history.ended(7)
    assert site.history.labels() == list(range(8)) and most_at_once(site.history.runs()) == 1


@each_broker
def test_a_head_start_passes_the_ready_calls_in_the_brokers_queue(site):
    site.start_worker(concurrency=1)
    site.tasks["plain"].delay("busy", hold="sent")
    site.history.started("busy")
    for number in range(20):
        site.tasks["laned"].delay(number)
    site.tasks["laned"].apply_async(("paying",), head_start=600)
    site.history.release("sent")
    site.history.ended(count=22)
    assert site.history.labels().index("paying") < 10


def test_a_deploys_rate_applies_to_the_backlog_and_a_retry_of_an_old_call_does_not_undo_it(site):
    site.start_worker()
    send, fast = site.tasks["limited"].delay, ["rate api 1000/s"]
    retried = send(fast, "old", hold="deploy", then=["retry"])
    site.history.started("old")
    operations.set_limit(site.app, "rate", "api", 0)
    backlog = [send(fast, number) for number in range(3)]
    send(["rate api 1/h"], "new")
    site.history.release("deploy")
    wait_for(lambda: position(site, retried))
    assert operations.overrides(site.app)[0].shown_code_value == "1/h"
    operations.reset_limit(site.app, "rate", "api")
    assert operations.explain(site.app, backlog[2].id).starts_in > HOUR
    send(fast, "newest")
    assert retried.get(60) == "old"


def test_a_replay_pays_its_cost_again_and_brings_no_value_to_the_rate(site):
    site.start_worker()
    priced = site.tasks["priced_by_method"]
    old = priced.delay("old", 30, rate="2/h", then=["raise"])
    wait_for(lambda: operations.failed(site.app))
    operations.set_limit(site.app, "rate", "tokens", 0)
    priced.delay("new", 5)
    assert operations.replay(site.app, old.id) == 1
    assert operations.overrides(site.app)[0].shown_code_value == "1/h with a burst of 100"
    operations.reset_limit(site.app, "rate", "tokens")
    site.history.ended(count=3)
    assert free_tokens() == 100 - 30 - 30 - 5


def test_each_attempt_pays_and_reports_and_a_retry_keeps_its_head_start(site):
    site.start_worker()
    priced = site.tasks["priced"]
    paying = priced.apply_async(("paying", 40, [15]), {"hold": "first", "then": ["retry"]}, head_start=600)
    site.history.started("paying")
    operations.set_limit(site.app, "rate", "tokens", 0)
    free = priced.delay("free", 5)
    site.history.release("first")
    wait_for(lambda: (position(site, paying), position(site, free)) == (1, 2))
    operations.reset_limit(site.app, "rate", "tokens")
    assert (paying.get(60), free.get(60), free_tokens()) == ("paying", "free", 100 - 15 - 15 - 5)


@each_broker
def test_a_call_from_plain_send_task_gets_its_cost_its_head_start_and_the_override(site, stranger):
    operations.set_limit(site.app, "rate", "tokens", 0)
    site.start_worker()
    bad = stranger.send_task("priced", ("bad", -1))
    sent = [
        stranger.send_task("priced", ("free", 60, [10])),
        stranger.send_task("priced", ("by its class", 60, [10]), {"paying": True}),
        stranger.send_task("priced", ("by a plain option", 60, [10]), head_start=300),
        celery_lockable.send_task(stranger, "priced", ("by our option", 60, [10]), head_start=600),
        celery_lockable.send_task(stranger, "priced", ("in a lane", 60, [10]), head_start=900, concurrency_key="a"),
    ]
    wait_for(lambda: [position(site, result) for result in sent] == [5, 4, 3, 2, 1])
    with pytest.raises(ConfigurationError, match="must be a number from 0"):
        site.app.AsyncResult(bad.id).get(60)
    operations.reset_limit(site.app, "rate", "tokens")
    site.history.ended(count=5)
    assert free_tokens() == 50


def test_a_serial_queue_follows_an_override_and_reported_costs(site):
    site.configure(lockable_serial_queues=["ledger"])
    operations.set_limit(site.app, "rate", "tokens", 0)
    site.start_worker()
    results = [site.tasks["priced"].apply_async((number, 70, [10]), queue="ledger") for number in range(3)]
    wait_for(lambda: operations.limit(site.app, "rate", "tokens").waiting)
    assert not site.history.runs() and operations.demand(site.app)["ledger"] == 0
    operations.reset_limit(site.app, "rate", "tokens")
    assert [result.get(30) for result in results] == [0, 1, 2] and free_tokens() == 70


@pytest.mark.parametrize("large", ["call", repeat("thread")])
def test_a_large_cost_is_not_starved_by_an_endless_backlog_of_small_calls(site, large):
    site.start_worker()
    for number in range(300):  # enough for a minute
        site.tasks["limited"].delay(["rate tokens 5/s 4"], "small", number)
        if number == 8 and large == "call":
            site.tasks["priced_by_method"].delay("large", 5, rate="5/s", burst=4)
    site.history.started(6)
    if large == "call":
        site.history.started("large")
    else:
        assert RateLimit("tokens", "5/s", burst=4, cost=5).acquire(timeout=30)
    assert operations.limit(site.app, "rate", "tokens").waiting


@each_broker
def test_demand_asks_for_a_worker_after_the_last_one_was_killed(site):
    site.configure(lockable_lease=2)
    worker = site.start_worker()
    results = [site.tasks["laned_late"].delay("a", number, hold="end") for number in range(3)]
    site.history.started(0)
    assert operations.demand(site.app) == {"celery": 0}
    worker.teardown()
    wait_for(lambda: operations.demand(site.app) == {"celery": 1})
    site.history.release("end")
    site.start_worker()
    assert [result.get(60) for result in results] == [0, 1, 2]
    wait_for(lambda: operations.demand(site.app) == {"celery": 0})


def test_demand_counts_a_retry_that_falls_due_after_the_last_worker_has_stopped(site):
    worker = site.start_worker()
    site.tasks["laned"].delay("tomorrow", then=["retry_tomorrow"])
    result = site.tasks["laned"].delay("soon", hold="stop", then=["retry"])
    site.history.ended("tomorrow"), site.history.started("soon")
    worker.kill("SIGTERM")
    worker.wait_for_log("Warm shutdown")
    site.history.release("stop")
    worker.wait()
    wait_for(lambda: operations.demand(site.app) == {"celery": 1})
    site.start_worker()
    assert result.get(60) == "soon"
