"""A burst of calls runs once, with the newest arguments, and its last call is never lost."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import chain

from celery_lockable import Lock, operations
from tests.support.history import most_at_once
from tests.support.matrix import each_broker
from tests.support.waiting import stays, wait_for

#: With this lease, a burst that workers did not hear of would wait for longer than any test does.
LONG = {"lockable_lease": 300}


@each_broker
def test_a_burst_runs_once_with_its_newest_arguments_and_shares_one_result(second):
    second.configure(**LONG)
    second.start_workers(2)
    task = second.tasks["debounced"]
    results = [task.apply_async(("doc", n), debounce_period=3) for n in range(5)]
    info = operations.explain(second.app, results[0].id)
    assert (info.state, info.key) == ("debounced", "doc")
    last_sent_at = time.time()
    results.append(task.delay("doc", 5))
    other = task.delay("another doc", "other")
    assert [result.get(30) for result in results] == [5] * 6 and other.get(30) == "other"
    assert [result.duplicate for result in (*results, other)] == [False, *[True] * 5, False]
    assert len(second.history.runs()) == 2 and second.history.runs(5)[0].start >= last_sent_at + 1
    again = task.delay("doc", "next burst")
    assert again.get(30) == "next burst" and again.id != results[0].id and not again.duplicate


def test_max_wait_ends_a_burst_that_never_pauses(second):
    second.start_worker()

    def edit():
        second.tasks["debounced"].apply_async(("doc", time.time()), debounce_period=60, debounce_max_wait=" 0.5 ")
        return len(second.history.runs()) >= 3

    wait_for(edit)
    assert second.history.labels() == sorted(set(second.history.labels()))


@each_broker
def test_a_call_that_races_with_the_start_gets_into_that_run_or_a_later_one(second):
    """Each pause is about one period, so many calls come just as their burst ends."""
    second.start_workers(2, concurrency=3)

    def edit(key):
        chance, results = random.Random(key), []
        for n in range(40):
            call = second.tasks["debounced"].s(key, n, seconds=0.03)
            results.append(call.apply_async(debounce_period=0.05, concurrency_key=key))
            time.sleep(chance.uniform(0.03, 0.09))
        return [(result.id, result.duplicate) for result in results]

    keys = ["a", "b", "c"]
    with ThreadPoolExecutor() as threads:
        sent = dict(zip(keys, threads.map(edit, keys), strict=True))
    for key, calls in sent.items():
        last_of = {task_id: n for n, (task_id, _) in enumerate(calls)}
        assert {task_id: second.app.AsyncResult(task_id).get(30) for task_id in last_of} == last_of
        assert sum(not duplicate for _, duplicate in calls) == len(last_of)
        assert second.history.labels(key=key) == sorted(last_of.values())
        assert most_at_once(second.history.runs(key=key)) == 1
    second.no_keys_left()


def test_a_burst_outlives_its_caller_and_every_worker(second):
    worker = second.start_worker()
    program = (
        "import os; from tests.support.second_call_app import app\n"
        "for n in range(3): app.tasks['debounced'].apply_async(('doc', n), debounce_period=3)\n"
        "os.kill(os.getpid(), 9)"
    )
    second.spawn("caller", "-c", program).wait()
    worker.kill()
    second.start_worker()
    second.history.ended(2)
    second.no_keys_left()
    assert second.history.labels() == [2]


@pytest.mark.parametrize("options", [{}, {"concurrency_key": "lane"}])
def test_a_worker_that_dies_between_taking_a_burst_and_running_it_loses_nothing(second, options):
    program = (
        "import os, sys; from celery_lockable.worker import starter; from tests.support.second_call_app import app\n"
        "starter.Started = lambda *args, **_: os.kill(os.getpid(), 9)\n"
        "app.worker_main(['worker', '-P', 'threads', '--without-mingle', '--without-gossip'])"
    )
    result = second.tasks["debounced"].apply_async(("doc", "taken"), **options)
    second.spawn("dying", "-c", program).wait()
    assert result.state == "PENDING"
    second.start_worker()
    assert result.get(30) == "taken"
    second.no_keys_left()
    assert second.history.labels() == ["taken"]


@each_broker
def test_plain_messages_are_debounced_at_the_workers_and_superseded_ids_are_revoked(second):
    results = [second.app.send_task("debounced", ("doc", n)) for n in range(20)]
    second.start_workers(2, lockable_lease=5)
    assert results[-1].get(30) == 19
    wait_for(lambda: all(result.ready() for result in results))
    ran = second.history.labels()  # the workers may start far apart, but an older call never runs after a newer one
    assert ran == sorted(ran) and len(ran) <= 3
    assert [result.state for result in results] == ["SUCCESS" if n in ran else "REVOKED" for n in range(20)]


def test_retries_and_steps_of_a_workflow_are_not_debounced(second):
    second.start_worker()
    task = second.tasks["debounced"]
    retried = task.delay("doc", "retried", then=["retry"])
    second.history.started("retried")
    waits = task.apply_async(("doc", "waits"), debounce_period=300)
    assert retried.get(30) == "retried"
    assert chain(task.si("doc", 1), task.si("doc", 2))().get(30) == 2
    assert task.apply_async(("doc", 3), task_id="mine").get(30) == 3
    assert operations.cancel(second.app, waits.id) and waits.state == "REVOKED"
    after = task.delay("doc", "after")
    assert after.get(30) == "after" and not after.duplicate
    assert second.history.labels() == ["retried", "retried", 1, 2, 3, "after"]
    second.no_keys_left()


def test_a_debounced_call_then_waits_for_its_run_limits(second):
    second.start_worker()
    with Lock("repo"):
        for n in range(3):
            result = second.tasks["limited"].apply_async((["lock repo"], "k", n), debounce_period=1, debounce_key="k")
        wait_for(lambda: operations.explain(second.app, result.id).state == "blocked")
        stays(lambda: not second.history.runs(), 0.3)
    assert result.get(30) == 2 and second.history.labels() == [2]
    second.no_keys_left()


def test_a_burst_waits_while_its_key_is_paused(second):
    second.start_worker()
    operations.pause(second.app, lane="doc")
    result = second.tasks["debounced"].apply_async(("doc", "first"), debounce_period=0.05)
    stays(lambda: not second.history.runs(), 1)
    assert operations.explain(second.app, result.id).state == "paused"
    second.tasks["debounced"].apply_async(("doc", "last"), debounce_period=0.05)
    operations.resume(second.app, lane="doc")
    assert result.get(30) == "last"


def test_beats_ticks_are_debounced_by_the_options_of_their_entry(second):
    entry = {"task": "job", "schedule": 0.05, "options": {"debounce_period": 300, "debounce_max_wait": 1}}
    second.start_worker()
    command = ("-m", "celery", "-A", "tests.support.second_call_app", "beat", "-l", "INFO")
    beat = second.spawn("beat", *command, config={"beat_schedule": {"tick": entry}})
    second.history.ended(count=2)
    assert len(second.history.runs()) < beat.logs().count("Sending due task") / 2


@pytest.mark.parametrize("options", [{}, {"concurrency_key": "lane"}])
def test_two_tasks_with_one_debounce_key_each_have_their_own_burst(second, options):
    options = options | {"debounce_period": 0.5, "debounce_key": "doc:7"}
    names = ("job", "job_late")
    results = [second.tasks[name].apply_async(("k", f"{name} {n}"), **options) for n in range(2) for name in names]
    assert [result.duplicate for result in results] == [False, False, True, True]
    second.start_worker()
    assert [result.get(30) for result in results] == ["job 1", "job_late 1"] * 2
    assert sorted(second.history.labels()) == ["job 1", "job_late 1"]
    second.no_keys_left()
