"""Calls that wait in Redis and the broker's messages share a worker's slots."""

import pytest

from tests.support.history import most_at_once
from tests.support.matrix import each_pool_and_broker, each_transport
from tests.support.victim import excess
from tests.support.waiting import wait_for
from tests.support.watched_tasks import store, watched


@pytest.fixture
def site(celery_setup):
    return watched(celery_setup)


def check_that_both_kinds_go_on(site, **worker):
    site.configure(lockable_lease=30)
    tasks, history, backlog, each = site.tasks, site.history, 150, 6
    for _ in range(backlog):
        tasks["plain"].apply_async(("plain",), {"seconds": 0.1}, ignore_result=True)
    for number in range(each):
        tasks["laned"].delay("lane", number, seconds=0.05)
        tasks["limited"].delay(["semaphore s 2"], "semaphore", number, seconds=0.05)
        tasks["limited"].delay(["rate r 20/s"], "rate", number, seconds=0.05)
    site.start_worker(**worker)
    wait_for(lambda: len([run for run in history.runs() if run.key != "plain" and run.end]) == 3 * each, 60)

    keys = [run.key for run in history.runs()]
    places = [place for place, key in enumerate(keys) if key != "plain"]
    assert keys[: places[-1]].count("plain") < backlog / 3
    assert keys[places[0] : places[-1]].count("plain") >= 3
    assert history.labels(key="lane") == list(range(each)) and most_at_once(history.runs(key="lane")) == 1
    assert sorted(history.labels(key="semaphore")) == sorted(history.labels(key="rate")) == list(range(each))


@each_pool_and_broker
def test_a_lane_a_semaphore_and_a_rate_do_not_wait_for_a_backlog_of_plain_tasks(site, pool):
    check_that_both_kinds_go_on(site, pool=pool)


def test_both_kinds_take_turns_without_prefetch_too(site):
    check_that_both_kinds_go_on(site, pool="prefork", worker_disable_prefetch=True)


@each_transport
def test_priority_counts_between_calls_and_messages_but_never_reorders_a_lane(site, broker):
    urgent, usual, lax = (0, 3, 9) if broker == "redis" else (9, 5, 1)
    site.configure(task_queue_max_priority=9, lockable_lease=30)
    tasks, history = site.tasks, site.history
    worker = site.start_worker(concurrency=1, worker_prefetch_multiplier=20)
    tasks["laned"].delay("blocker", hold="end")
    history.started("blocker")
    results = [store(tasks["job"].si(f"urgent {n}", "urgent").set(priority=urgent), f"urgent {n}") for n in range(3)]
    results += [store(tasks["job"].si(f"lax {n}", "lax").set(priority=lax), f"lax {n}") for n in range(3)]
    results.append(tasks["laned"].apply_async(("lax 2", "urgent, but behind a lax call"), priority=urgent))
    results += [tasks["plain"].apply_async(("usual",), priority=usual) for _ in range(3)]
    worker.wait_for_log(f"[{results[-1].id}] received")
    history.release("end")
    history.ended(count=1 + len(results))
    assert history.labels()[1:] == [*["urgent"] * 3, *["usual"] * 3, *["lax"] * 3, "urgent, but behind a lax call"]


def test_celerys_own_rate_limit_holds_for_calls_that_have_waited(site):
    task, history = site.tasks["laned_at_5_a_second"], site.history
    results = [task.delay(lane, number) for number in range(4) for lane in "abc"]
    site.start_worker(concurrency=3)
    assert [result.get(60) for result in results] == [number for number in range(4) for _ in "abc"]
    assert [history.labels(key=lane) for lane in "abc"] == [[0, 1, 2, 3]] * 3
    assert excess([run.start for run in history.runs()], 5, allowance=0.6) <= 0
    site.no_keys_left()
