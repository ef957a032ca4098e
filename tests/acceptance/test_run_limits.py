"""Locks and semaphores that are listed on a task: never over, never stuck, fair, and light."""

import random
import threading
import time

import pytest
from celery import chord

from celery_lockable import Lock, Semaphore, operations
from tests.support.history import most_at_once
from tests.support.matrix import each_broker, each_pool
from tests.support.waiting import stays, wait_for

#: With this lease, a call that nobody woke would wait for longer than any test does.
LONG = {"lockable_lease": 300}


def finish(results):
    return [result.get(60) for result in results]


def all_wait(site, results):
    wait_for(lambda: all(operations.explain(site.app, it.id).state in ("blocked", "parked") for it in results))


@each_broker
def test_a_semaphore_limits_all_workers_and_each_team_has_its_own_limit_too(limited):
    limited.start_workers(2, concurrency=4)
    calls = [(f"team{n % 4}", n) for n in range(32)]
    results = [limited.tasks["limited_by_team"].delay(["semaphore q 5"], *call, seconds=0.25) for call in calls]
    assert finish(results) == list(range(32))
    assert most_at_once(limited.history.runs()) == 5
    assert max(most_at_once(limited.history.runs(key=f"team{n}")) for n in range(4)) == 2
    assert {run.retries for run in limited.history.runs()} == {0}
    limited.no_keys_left()


@each_pool
def test_calls_wait_for_ordinary_code_outside_the_pool_and_then_run_in_order(limited, pool):
    limited.configure(**LONG)
    limited.start_worker(pool=pool, concurrency=1)
    results = []
    with Lock("repo"):
        for n in range(6):
            results.append(limited.tasks["limited_in_order" if n else "limited"].delay(["lock repo"], f"key{n}", n))
            all_wait(limited, results)
        assert limited.tasks["plain"].delay("plain").get(20) == "plain"
    assert finish(results) == list(range(6))
    assert limited.history.labels() == ["plain", *range(6)]
    fences = [run.fence for run in limited.history.runs()[1:]]
    assert fences == sorted(set(fences))


def test_threads_and_calls_take_turns(limited):
    limited.configure(**LONG)
    limited.start_worker()

    def request(n):
        limited.app.set_current()
        with Lock("repo"):
            limited.history.write(
                run=n, started=dict.fromkeys(("key", "id", "retries", "host", "pid", "fence")) | {"label": "thread"}
            )
            time.sleep(0.2)

    with Lock("repo"):
        results = [limited.tasks["limited_in_order"].delay(["lock repo"], n, "call") for n in range(20)]
        all_wait(limited, results)
        threads = [threading.Thread(target=request, args=(n,)) for n in range(3)]
        for thread in threads:
            thread.start()
        wait_for(lambda: limited.redis.redis.zcard("lockable:v1:{lock:repo}:line") == 4)
    finish(results)
    assert limited.history.labels() == ["call", "thread"] * 3 + ["call"] * 17


def test_a_team_with_a_backlog_delays_another_team_by_one_turn(limited):
    limited.start_worker(concurrency=3)
    for n in range(200):
        limited.tasks["limited_in_order"].delay(["lock db"], "big", n, hold="go")
    holder = limited.history.started(0)
    small = limited.tasks["limited_in_order"].delay(["lock db"], "small", "small")
    all_wait(limited, [small])
    assert operations.explain(limited.app, small.id).blocked_by == [holder.id]
    limited.history.release("go")
    small.get(30)
    assert limited.history.labels()[:2] == [0, "small"]


@pytest.mark.parametrize("seed", [1, 2])
def test_any_mix_of_limits_in_any_order_neither_deadlocks_nor_overlaps(limited, seed):
    limited.configure(**LONG)
    limited.start_worker(concurrency=3)
    limited.start_worker(pool="threads", concurrency=4)
    choose, wanted, results = random.Random(seed), {}, []
    for n in range(120):
        kinds = ["lock a", "lock b", "semaphore s 2", choose.choice(["read r", "write r"]), "rate x 200/s"]
        wanted[n] = choose.sample(kinds, choose.randint(1, 4))
        task = limited.tasks[choose.choice(["limited", "limited_by_team"])]
        results.append(task.delay(wanted[n], choose.randrange(20), n, seconds=choose.random() / 50))
    assert finish(results) == list(range(120))
    runs = limited.history.runs()
    assert len(runs) == 120
    for limit, most in {"lock a": 1, "lock b": 1, "semaphore s 2": 2, "write r": 1}.items():
        assert most_at_once([run for run in runs if limit in wanted[run.label]]) <= most
    readers, writers = ([run for run in runs if f"{side} r" in wanted[run.label]] for side in ("read", "write"))
    assert not [(a, b) for a in readers for b in writers if a.start < b.end and b.start < a.end]


def test_a_call_that_needs_two_busy_locks_is_not_starved(limited):
    limited.start_worker(concurrency=4)
    for n in range(150):
        for lock, seconds in (("a", 0.13), ("b", 0.17)):
            limited.tasks["limited_in_order"].delay([f"lock {lock}"], f"{lock}{n % 3}", lock, seconds=seconds)
    limited.history.ended("b", 2)
    limited.tasks["limited"].delay(["lock b", "lock a"], "both").get(60)
    assert limited.history.labels().count("a") < 100


def test_a_call_that_claims_a_lock_yields_to_a_thread_that_holds_its_other_lock(limited):
    limited.start_worker()
    a, b = Lock("a", timeout=30), Lock("b", timeout=30)
    a.acquire()
    result = limited.tasks["limited"].delay(["lock a", "lock b"])
    for held, other in ((a, b), (b, a), (a, b)):  # each refuses the call in turn, until it has precedence
        wait_for(lambda: repr(held.name) in operations.explain(limited.app, result.id).reason.partition(";")[0][-12:])  # noqa: B023
        other.acquire()
        held.release()
    with a:
        assert not limited.history.runs()
    b.release()
    assert result.get(30) == "k"


def test_the_body_holds_its_listed_locks(limited):
    limited.start_worker()
    task = limited.tasks["limited"]
    assert isinstance(task.delay(["rlock a"], takes="rlock a").get(30), int)
    assert "already holds" in task.delay(["lock a"], takes="lock a").get(30)
    assert task.delay(["lock a"], "checked", then=["check"]).get(30) == "checked"
    limited.no_keys_left()


def test_a_retry_holds_nothing_during_its_countdown(limited):
    limited.start_worker()
    limited.tasks["limited"].delay(["lock a"], "first", then=["retry_tomorrow"])
    again = limited.tasks["limited"].delay(["lock a"], "second", then=["retry", "retry_now"])
    assert again.get(30) == "second"
    assert most_at_once(limited.history.runs()) == 1
    assert Lock("a").acquire(timeout=10)


@each_broker
def test_plain_send_task_a_countdown_and_a_chord_are_limited_too(limited):
    limited.start_worker(concurrency=4)
    task, script = limited.tasks["limited"], {"seconds": 0.1}
    with Lock("a"):
        results = [limited.app.send_task("limited", (["lock a"], n), script) for n in range(3)]
        results += [task.apply_async((["lock a"], n), script, countdown=0.2) for n in (3, 4)]
        results.append(chord([task.s(["lock a"], n, **script) for n in (5, 6)], limited.tasks["echo"].s())())
        stays(lambda: not limited.history.runs(), 1)
    assert finish(results) == [0, 1, 2, 3, 4, [[5, 6]]]
    assert most_at_once(limited.history.runs()) == 1
    limited.no_keys_left()


@each_broker
def test_on_a_serial_queue_a_waiting_call_holds_up_the_queue(limited):
    limited.configure(lockable_serial_queues=["ledger"])
    limited.start_worker()
    with Lock("a"):
        results = [limited.tasks["limited"].apply_async((["lock a"], 0), queue="ledger")]
        results.append(limited.app.send_task("limited", (["lock a", "rate r 1/s"], 1), queue="ledger"))
        results.append(limited.tasks["limited"].apply_async((["rate r 1/s"], 2), queue="ledger"))
        results.append(limited.tasks["plain"].apply_async((3,), queue="ledger"))
        stays(lambda: not limited.history.runs(), 1.5)
    assert finish(results) == limited.history.labels() == [0, 1, 2, 3]


def test_calls_get_a_lock_even_if_each_is_late_for_its_turn(limited):
    """A turn is kept for a second. Here a woken call spends two seconds behind plain tasks that never run out."""
    limited.configure(**LONG, worker_prefetch_multiplier=1)
    limited.start_worker(concurrency=1)
    with Lock("repo"):
        results = [limited.tasks["limited_in_order"].delay(["lock repo"], n, n) for n in range(8)]
        all_wait(limited, results)
        for _ in range(8):
            limited.tasks["backlog"].delay(0.25)
    limited.history.ended(count=8, timeout=45)
    assert finish(results) == list(range(8))


def test_a_busy_worker_does_not_keep_an_idle_one_from_the_permits(limited):
    limited.start_worker(concurrency=1)
    limited.tasks["plain"].delay("long", hold="end")
    limited.history.started("long")
    results = [limited.tasks["limited"].delay(["lock a"], n) for n in range(8)]
    wait_for(lambda: operations.explain(limited.app, results[0].id).state == "ready")
    limited.start_worker()
    assert results[-1].get(30) == 7
    limited.history.release("end")
    assert finish(results) == list(range(8))


@each_broker
@pytest.mark.parametrize("task", ["limited_acks_late", "limited_in_order"])
def test_a_killed_holder_frees_its_permit_and_its_call_runs_again(limited, task):
    doomed = limited.start_worker()
    results = [limited.tasks[task].delay(["lock a"], 0, hold="go")]
    limited.history.started(0)
    results += [limited.tasks[task].delay(["lock a"], n) for n in (1, 2, 3)]
    all_wait(limited, results[1:])
    limited.start_worker()
    doomed.kill()
    limited.history.release("go")
    assert finish(results) == [0, 1, 2, 3]
    assert sorted(limited.history.labels()) == [0, 0, 1, 2, 3]
    assert most_at_once(limited.history.runs()[1:]) == 1


def test_a_killed_thread_frees_its_permit(limited):
    limited.start_worker()
    code = "from tests.support.worker_app import app; from celery_lockable import Semaphore; import time\n"
    holder = limited.spawn("holder", "-c", code + "with Semaphore('s', 1): print('held'); time.sleep(100)")
    holder.wait_for_log("held")
    result = limited.tasks["limited"].delay(["semaphore s 1"])
    all_wait(limited, [result])
    holder.kill()
    assert result.get(30) == "k"
    assert Semaphore("s", 1).acquire(timeout=10)


def test_cancelled_and_expired_calls_leave_the_line(limited):
    limited.configure(**LONG)
    limited.start_worker()
    task = limited.tasks["limited_in_order"]
    with Lock("a"):
        cancelled = [task.delay(["lock a"], n) for n in range(50)]
        expired = [task.apply_async((["lock a"], n), expires=3) for n in range(50, 100)]
        last = task.delay(["lock a"], "last")
        all_wait(limited, [*cancelled, last])
        assert all(operations.cancel(limited.app, result.id) for result in cancelled)
        time.sleep(3)
    assert last.get(30) == "last"  # each that stayed in line would keep the lock for a second
    wait_for(lambda: {result.state for result in cancelled + expired} == {"REVOKED"})  # recorded in the background
    assert limited.history.labels() == ["last"]
