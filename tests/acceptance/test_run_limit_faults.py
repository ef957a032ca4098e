"""Run limits hold, and no call is lost or stuck, whatever happens to a worker or to Redis."""

import contextlib
import time

import pytest

from celery_lockable import Lock, RateLimit, RedisUnavailable, operations
from tests.support import topologies
from tests.support.history import most_at_once
from tests.support.processes import RedisServer
from tests.support.site import LEASE
from tests.support.victim import excess
from tests.support.waiting import stays, wait_for

#: A worker that is killed just after Redis has run a script for it, if the reply has these words.
DYING_WORKER = """
import os
from celery_lockable.store.commands import Conversation
from tests.support.limited_app import app

answer, worker = Conversation.answer, os.getpid()

def or_die(self, reply):
    if getattr(self.awaited, "script", None) == {script!r} and {words!r} in str(reply):
        os.killpg(worker, 9)
    answer(self, reply)

Conversation.answer = or_die
"""
#: After each of these, the worker owes a call its next step.
STEPS = [("scheduler/step", '"start"'), ("scheduler/step", '["ok"'), ("scheduler/back_off", "")]


@pytest.fixture
def enter():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


def send(site, limit, count=4, **script):
    """Half of the calls have a concurrency key."""
    tasks = site.tasks["limited_acks_late"], site.tasks["limited_in_order"]
    return [tasks[n % 2].delay([limit], f"{limit} {n}", **script) for n in range(count)]


def all_run_once(site, results):
    labels = [result.get(20) for result in results]
    assert [site.history.labels().count(label) for label in labels] == [1] * len(labels)


def runs_under(site, limit):
    return [run for run in site.history.runs() if str(run.label).startswith(limit)]


def sleepers(site, kind, name):
    return len(operations.limit(site.app, kind, name).first_calls)


def exercise(site, name="a"):
    """Calls sleep behind ordinary code's lock and behind a back-off, and are woken."""
    RateLimit(name, 10).back_off(600)
    with Lock(name):
        results = send(site, f"lock {name}", seconds=0.02) + send(site, f"rate {name} 10/s")
        wait_for(lambda: sleepers(site, "lock", name) >= 3 and sleepers(site, "rate", name) == 4)
        assert not runs_under(site, f"lock {name}") + runs_under(site, f"rate {name}")
    operations.end_back_off(site.app, name)
    all_run_once(site, results)
    assert most_at_once(runs_under(site, f"lock {name}")) == 1


@pytest.mark.parametrize(("script", "words"), STEPS)
def test_a_worker_killed_between_two_steps_loses_and_strands_nothing(limited, script, words):
    (limited.directory / "dying.py").write_text(DYING_WORKER.format(script=script, words=words))
    with Lock("a"):
        results = send(limited, "lock a", seconds=0.02) + send(limited, "rate a 1.5/s", 3)
        results.append(limited.tasks["limited_acks_late"].delay(["rate b 9/s"], "backs off", back_off=[[0.6]]))
        doomed = limited.start_worker(app="dying", wait=False)
        wait_for(lambda: not doomed.ready() or limited.history.runs())
    assert doomed.wait(20) == -9
    limited.start_worker()
    for result in results:
        result.get(20)
    limited.no_keys_left()
    assert most_at_once([run for run in runs_under(limited, "lock a") if run.end]) == 1
    assert excess([run.start for run in runs_under(limited, "rate a")], 1.5, allowance=0.4) <= 0


def test_sleeping_calls_and_a_back_off_outlast_a_restart_of_redis(limited, enter):
    server = enter(topologies.running(RedisServer(limited.directory / "locks", "--appendonly", "yes")))
    limited.configure(lockable_redis=server.url, lockable_lease=300)
    limited.start_worker()
    RateLimit("a", 10).back_off(600)
    results = send(limited, "lock a", hold="go") + send(limited, "rate a 10/s")
    wait_for(lambda: limited.history.runs() and sleepers(limited, "rate", "a") == 4)
    server.kill("SIGTERM"), server.wait()
    limited.history.release("go")
    limited.history.ended()
    server.start()
    all_run_once(limited, results[:4])
    assert not runs_under(limited, "rate a")
    assert operations.end_back_off(limited.app, "a")
    all_run_once(limited, results[4:])
    assert most_at_once(runs_under(limited, "lock a")) == 1
    exercise(limited, "after")


def test_calls_in_the_broker_stay_limited_when_redis_forgets_everything(limited, enter):
    server = enter(topologies.running(RedisServer(limited.directory / "locks")))
    limited.configure(lockable_redis=server.url)
    task, calls = limited.tasks["limited"], [("semaphore a 2", 0), ("semaphore a 2", 1), ("rate a 5/s", 0)]
    results = [task.delay([limit], f"{limit} early {n}", seconds=0.1) for limit, n in calls]  # all are published
    server.restart()
    results += send(limited, "semaphore a 2", seconds=0.1) + send(limited, "rate a 5/s")
    worker = limited.start_worker(concurrency=4)
    all_run_once(limited, results)
    assert most_at_once(runs_under(limited, "semaphore a")) <= 2
    assert excess([run.start for run in runs_under(limited, "rate a")], 5, allowance=0.3) <= 0
    assert "lost its record of" in worker.logs()


def test_on_a_cluster(limited, enter):
    cluster = enter(topologies.cluster(limited.directory))
    limited.configure(lockable_redis=cluster.url, lockable_lease=300)
    limited.start_worker()
    exercise(limited)
    limits = [f"lock {n}" for n in range(8)] + [f"rate {n} 50/s" for n in range(8)]
    all_run_once(limited, [limited.tasks["limited_in_order"].delay(limits, n, seconds=0.02) for n in range(4)])
    assert most_at_once(limited.history.runs()[-4:]) == 1
    for node in cluster.nodes:
        node.drop_connections()
        node.redis.script_flush()
    exercise(limited, "after")


def test_through_a_sentinels_failover(limited, enter):
    def end_back_off():
        with contextlib.suppress(RedisUnavailable):
            return operations.end_back_off(limited.app, "a")

    group = enter(topologies.sentinels(limited.directory))
    limited.configure(lockable_redis={"url": group.url, **group.options}, lockable_lease=300)
    limited.start_worker()
    RateLimit("a", 10).back_off(600)
    results = send(limited, "rate a 10/s")
    wait_for(lambda: sleepers(limited, "rate", "a") == 4)
    group.fail_over()
    wait_for(end_back_off)
    all_run_once(limited, results)
    exercise(limited, "after")


@pytest.mark.parametrize("has_channels", [True, False])
def test_as_the_documented_acl_user(limited, has_channels):
    rules = topologies.documented_acl_rules() + ("" if has_channels else " resetchannels")
    url = topologies.add_user(limited.redis, "lockable", rules)
    limited.configure(lockable_redis=url, lockable_lease=300 if has_channels else LEASE)
    worker = limited.start_worker()
    exercise(limited)
    assert topologies.PASSWORD not in worker.logs()
    assert ("channel" in {entry["reason"] for entry in limited.redis.redis.acl_log(128)}) != has_channels


@pytest.mark.parametrize("absence", ["cut off", "stopped"])
def test_a_release_that_no_worker_heard_wakes_its_calls_when_one_is_back(limited, proxy_to, absence):
    proxy, names = proxy_to(limited.redis), [f"n{n}" for n in range(3)]
    limited.configure(lockable_lease=300)
    worker = limited.start_worker(lockable_redis=proxy.url)
    with contextlib.ExitStack() as locks:
        for name in names:
            locks.enter_context(Lock(name))
        results = [result for name in names for result in send(limited, f"lock {name}", 2)]
        wait_for(lambda: [sleepers(limited, "lock", name) for name in names] == [2] * 3)
        stays(lambda: not limited.history.runs(), 0.3)
        proxy.refuse() if absence == "cut off" else worker.teardown()
        wait_for(lambda: not limited.redis.redis.pubsub_channels("*{scheduler}:wake:*"))
    proxy.mend() if absence == "cut off" else limited.start_worker()
    all_run_once(limited, results)


def test_with_a_distant_redis(limited, proxy_to):
    (proxy := proxy_to(limited.redis)).delay = 0.025
    limited.configure(lockable_lease=300)
    limited.start_worker(lockable_redis=proxy.url)
    exercise(limited)


def test_accepted_calls_go_on_in_a_full_redis(limited, enter):
    full = enter(topologies.running(RedisServer(limited.directory / "locks")))
    limited.configure(lockable_redis=full.url, lockable_lease=300)
    results = send(limited, "lock a", 8, seconds=0.02) + send(limited, "rate a 3/s", 6)
    backs_off = limited.tasks["limited"].delay(["rate b 9/s"], "backs off", back_off=[[0.6]])
    full.redis.config_set("maxmemory", 1)
    with pytest.raises(RedisUnavailable, match="maxmemory"):
        send(limited, "lock a")
    worker = limited.start_worker(concurrency=3)
    all_run_once(limited, results)
    assert backs_off.get(20) == "backs off" and most_at_once(runs_under(limited, "lock a")) == 1
    assert "WARNING" not in worker.logs() and "ERROR" not in worker.logs()


def test_a_call_backs_off_alone_if_redis_cannot_be_told(limited, proxy_to):
    proxy = proxy_to(limited.redis)
    worker = limited.start_worker(lockable_redis=proxy.url)
    result = limited.tasks["limited"].delay(["rate a 9/s"], hold="go", back_off=[[1]])
    limited.history.started("k")
    proxy.refuse()
    limited.history.release("go")
    worker.wait_for_log("Only this call of limited backs off")
    told = time.time()
    proxy.mend()
    assert result.get(20) == "k"
    stays(lambda: len(limited.history.runs()) == 2, 0.5)
    assert limited.history.runs()[1].start > told + 0.5
