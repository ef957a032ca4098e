"""Rates that are listed on a task, judged as the API on the other side would judge them."""

import time

import pytest
from celery import group
from celery.exceptions import TaskRevokedError

from celery_lockable import ConfigurationError, RateLimit, operations
from tests.support.matrix import each_broker, each_pool
from tests.support.site import LEASE
from tests.support.victim import excess, victim
from tests.support.waiting import stays, wait_for

LONG = {"lockable_lease": 300}
#: For the way from Redis to the body, on a machine that runs other tests too. The benchmarks allow 50 ms.
ALLOWANCE = 0.4


def finish(results):
    return [result.get(60) for result in results]


def starts(site, **which):
    return [run.start for run in site.history.runs(**which)]


@each_broker
def test_an_api_refuses_nothing_though_a_backlog_built_up_while_no_worker_ran(limited):
    limited.configure(**LONG)
    with victim(most=15) as api:
        results = [
            limited.tasks[task].delay([f"rate {account} 10/s"], f"{account}{n}", url=f"{api.url}/{account}")
            for n in range(30)
            for account, task in (("a", "limited"), ("b", "limited_in_order"))
        ]
        limited.start_workers(2, concurrency=4)
        finish(results)
    assert not api.refused
    assert [len(times) for times in api.accepted.values()] == [30, 30]
    assert max(excess(times, 10, allowance=ALLOWANCE) for times in api.accepted.values()) <= 0
    assert {run.retries for run in limited.history.runs()} == {0}


@each_pool
def test_a_slow_rate_keeps_its_backlog_in_redis_and_starts_it_in_order(limited, pool):
    limited.configure(**LONG)
    limited.start_worker(pool=pool)
    for n in range(300):
        limited.tasks["limited"].delay(["rate api 1/s"], n)
    limited.history.started(3)
    assert limited.history.labels()[:4] == [0, 1, 2, 3]
    assert excess(starts(limited), 1, allowance=ALLOWANCE) <= 0
    assert limited.redis.redis.llen("celery") + limited.redis.redis.hlen("unacked") <= 3
    assert limited.tasks["plain"].delay("plain").get(20) == "plain"


def test_a_rate_counts_starts_so_long_bodies_overlap(limited):
    limited.start_worker(concurrency=4)
    results = [limited.tasks["limited"].delay(["rate api 2/s"], n, hold="end") for n in range(4)]
    limited.history.started(3)
    limited.history.release("end")
    finish(results)
    limited.no_keys_left()


def test_a_burst_goes_at_once_and_two_rates_both_hold(limited):
    limited.start_worker(concurrency=4)
    for n in range(12):
        limited.tasks["limited"].delay(["rate second 5/s", "rate hour 1/h 8"], n)
    limited.history.ended(count=8)
    stays(lambda: len(limited.history.runs()) == 8, 1.5)
    assert excess(starts(limited), 5, allowance=ALLOWANCE) <= 0


def test_a_call_that_needs_two_busy_rates_is_not_starved(limited):
    for n in range(60):
        limited.tasks["limited"].delay(["rate a 1.3/s"], n, "a")
        limited.tasks["limited"].delay(["rate b 0.9/s"], n, "b")
        if n == 1:
            both = limited.tasks["limited"].delay(["rate a 1.3/s", "rate b 0.9/s"], "both")
    limited.start_worker()
    both.get(60)
    assert limited.history.labels().count("b") < 15


def test_ordinary_code_shares_the_rate_and_does_not_stand_behind_the_backlog(limited):
    limited.configure(**LONG)
    limited.start_worker()
    for n in range(200):
        limited.tasks["limited_in_order"].delay(["rate api 4/s"], n)
    wait_for(lambda: operations.limit(limited.app, "rate", "api").waiting > 100)
    before, own = len(limited.history.runs()), []
    for _ in range(4):
        with RateLimit("api", "4/s"):
            own.append(time.time())
    assert 2 <= len(limited.history.runs()) - before <= 8
    assert excess(starts(limited) + own, 4, allowance=ALLOWANCE) <= 0


@each_broker
def test_after_a_429_everyone_backs_off_and_no_call_is_lost_or_retried(limited):
    limited.start_workers(2)
    with victim(most=4, retry_after=1) as api:
        results = [limited.tasks["limited_acks_late"].delay(["rate api 5/s"], n, url=api.url) for n in range(10)]
        assert finish(results) == list(range(10))
    assert api.refused
    # Others may start until the refused task has told Redis.
    for refusal, told in zip(api.refused, limited.history.events("backed_off"), strict=True):
        assert not [it for it in api.accepted["/"] + api.refused if told["at"] + ALLOWANCE < it < refusal + 1]
    assert sorted(limited.history.labels()) == list(range(10))
    assert {run.retries for run in limited.history.runs()} == {0}
    limited.no_keys_left()


@pytest.mark.parametrize("task", ["limited", "limited_in_order", "limited_once"])
def test_a_call_that_backs_off_runs_again_first_and_keeps_what_it_has(limited, task):
    limited.configure(**LONG, lockable_max_deliveries=1)
    limited.start_worker()
    task, rate = limited.tasks[task], ["rate api 1/s"]
    first = task.delay(rate, "k", "first", back_off=[[3600], [" 1.5 ", "api"]], hold="go")
    others = [limited.tasks["limited"].delay(rate, n, hold="go") for n in (0, 1, 2)]
    limited.history.release("go")
    reason = wait_for(lambda: "backs off until" in (it := operations.explain(limited.app, first.id).reason) and it)
    assert "rate limit 'api'" in reason
    if task.lock_until:
        assert task.delay(rate, "k").duplicate
    already = len(limited.history.runs())
    assert operations.end_back_off(limited.app, "api")
    assert first.get(30) == "first"
    finish(others)
    assert limited.history.labels()[already : already + 2] == ["first", "first"]
    _, second, third = limited.history.runs("first")
    assert third.start - second.start > 1.5
    assert {run.retries for run in limited.history.runs()} == {0}


def test_a_back_off_respects_expires_and_needs_a_rate(limited):
    limited.start_worker()
    task = limited.tasks["limited"]
    with pytest.raises(TaskRevokedError):
        task.apply_async((["rate api 9/s"],), {"back_off": [[4]]}, expires=3).get(30)
    with pytest.raises(ConfigurationError, match=r"needs a RateLimit .* it has none"):
        task.delay(["lock a"], "no rate", back_off=[[1]]).get(30)
    with pytest.raises(ConfigurationError, match=r"the RateLimit 'apj' .* are 'api'"):
        task.delay(["rate api 9/s"], "misspelt", back_off=[[1, "apj"]]).get(30)
    limited.no_keys_left()


def test_a_long_wait_outlasts_every_worker(limited):
    worker = limited.start_worker()
    RateLimit("api", "9/s").back_off(3600)
    results = [limited.tasks["limited_in_order"].delay(["rate api 9/s"], n) for n in range(20)]
    wait_for(lambda: len(operations.limit(limited.app, "rate", "api").first_calls) == 20)
    published = limited.redis.redis.info("commandstats").get("cmdstat_lpush")
    stays(lambda: limited.redis.redis.info("commandstats").get("cmdstat_lpush") == published, 1.5 * LEASE)
    worker.kill()
    operations.end_back_off(limited.app, "api")
    limited.start_worker()
    assert finish(results) == list(range(20))
    limited.no_keys_left()


@each_broker
def test_on_a_serial_queue_an_acks_late_call_that_backs_off_keeps_its_place(limited):
    limited.configure(lockable_serial_queues=["ledger"], lockable_max_deliveries=1)
    limited.queues.add("ledger")
    rate, ledger = ["rate api 50/s"], {"queue": "ledger"}
    results = [
        limited.tasks["limited_acks_late"].apply_async((rate, "late"), {"back_off": [[0.7]] + [[0]] * 4}, **ledger),
        limited.tasks["limited"].apply_async((rate, "early"), {"back_off": [[0]]}, **ledger),
        limited.tasks["plain"].apply_async(("plain",), **ledger),
    ]
    limited.start_worker()
    assert finish(results) == ["late", "early", "plain"]
    assert limited.history.labels() == ["late"] * 6 + ["early", "plain", "early"]
    assert starts(limited)[1] - starts(limited)[0] > 0.69
    assert not operations.repeating(limited.app)


def test_a_step_that_backs_off_keeps_its_workflow(limited):
    limited.start_worker()
    task, echo, rate = limited.tasks["limited"], limited.tasks["echo"], ["rate api 50/s"]
    steps = [task.si(rate, n, back_off=[[0.1]]) for n in range(3)]
    assert (steps[0] | group(steps[1:]) | echo.s()).delay().get(30) == [[1, 2]]
    sent_plainly = limited.app.send_task("limited", (rate, "plainly"), {"back_off": [[0.1]]})
    assert sent_plainly.get(30) == "plainly" and len(limited.history.runs()) == 8
    limited.no_keys_left()


def test_a_slow_rate_costs_nothing_until_its_next_turn(limited):
    def looks():
        return limited.redis.redis.zscore("lockable:v1:{scheduler}:timers", "Lrate:api") or 0

    limited.configure(**LONG)
    limited.start_worker()
    RateLimit("api", "1/m").acquire()
    limited.tasks["limited"].delay(["rate api 1/m"])
    wait_for(lambda: looks() / 1e3 > time.time() + 20)
