"""A new call cancels the older ones under its key. The newest always runs, and never beside an older one."""

import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import chain, chord, group

from celery_lockable import operations
from tests.support.history import most_at_once
from tests.support.matrix import each_broker
from tests.support.site import LEASE
from tests.support.waiting import stays, wait_for

#: Its acknowledgements do not return until the test releases them.
SLOW_ACK = """
import time
from celery.worker.request import Request
from celery_lockable.worker.delivery import Delivery
from tests.support.history import History
from tests.support.second_call_app import app

history, acknowledge, stop = History("."), Request.acknowledge, Delivery.stop_if_among

def acknowledge_slowly(request):
    acknowledge(request)
    history.write(acknowledging=request.id)
    while not history.is_released("ack"):
        time.sleep(0.02)

def stop_and_say_so(delivery, tokens):
    stop(delivery, tokens)
    history.write(told_to_stop=len(tokens))

Request.acknowledge, Delivery.stop_if_among = acknowledge_slowly, stop_and_say_so
"""


def states(results):
    wait_for(lambda: all(result.ready() for result in results))
    return [result.state for result in results]


@each_broker
def test_a_new_call_cancels_those_that_wait_and_lets_the_running_one_finish(second):
    second.start_worker()
    task, history = second.tasks["newest_waiting"], second.history
    results = [task.delay("app", 0, hold="end")]
    history.started(0)
    results.append(task.apply_async(("app", 1), lock_until="finished", link_error=second.tasks["errback"].s()))
    results += [task.delay("app", n) for n in (2, 3)]
    assert states(results[1:3]) == ["REVOKED"] * 2 and not task.is_locked("app")
    assert [event["errback"] for event in history.events("errback")] == [results[1].id]
    history.release("end")
    assert states(results) == ["SUCCESS", "REVOKED", "REVOKED", "SUCCESS"] and history.labels() == [0, 3]
    second.no_keys_left()


@pytest.mark.parametrize(
    ("pool", "task", "broker"),
    [
        ("prefork", "newest_running", "redis"),
        ("prefork", "newest_running_late", "rabbitmq"),
        ("gevent", "newest_running_late", "redis"),
    ],
)
def test_a_running_body_is_terminated_and_never_comes_back(second, pool, task):
    second.configure(lockable_lease=300)
    worker = second.start_worker(pool=pool)
    old = second.tasks[task].delay("app", "old", hold="never")
    pid = second.history.started("old").pid
    new = second.tasks[task].delay("app", "new")
    assert states([old, new]) == ["REVOKED", "SUCCESS"]
    if pool == "prefork":
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
    worker.kill("SIGTERM"), worker.wait()
    second.start_worker()
    assert second.tasks["plain"].delay("after").get(30) == "after"
    assert second.history.labels() == ["old", "new", "after"] and second.app.AsyncResult(old.id).state == "REVOKED"


def test_a_running_body_on_a_serial_queue_is_terminated_too(second):
    second.configure(lockable_serial_queues=["ledger"])
    second.start_worker(pool="prefork")
    old = second.tasks["newest_running"].apply_async(("app", "old"), {"hold": "never"}, queue="ledger")
    second.history.started("old")
    new = second.tasks["newest_running"].apply_async(("app", "new"), queue="ledger")
    assert states([old, new]) == ["REVOKED", "SUCCESS"]


@pytest.mark.parametrize("pool", ["threads", "solo", "prefork"])
def test_a_body_that_cannot_be_terminated_learns_from_its_lease_and_the_new_call_waits_for_it(second, pool):
    second.start_workers(2, pool=pool)
    task, history = second.tasks["newest_running_late"], second.history
    old = task.delay("app", "old", hold="end", then=["check_or_raise"], stubborn=pool == "prefork")
    history.started("old")
    time.sleep(0.2)  # for the stubborn body to ignore the signal
    new = task.delay("app", "new")
    assert "replaced" in operations.explain(second.app, old.id).reason
    stays(lambda: history.labels() == ["old"], 3)
    history.release("end")
    assert states([old, new]) == ["REVOKED", "SUCCESS"]
    assert history.labels() == ["old", "new"] and most_at_once(history.runs()) == 1
    second.no_keys_left()


def test_a_replaced_call_is_not_retried_nor_redelivered_after_its_worker_dies(second):
    worker = second.start_worker(pool="threads")
    task, history = second.tasks["newest_running_late"], second.history
    retries = task.delay("a", "retries", hold="end", then=["retry"])
    dies = task.delay("b", "dies", hold="never")
    history.started("retries"), history.started("dies")
    new = [task.delay(key, f"new {key}") for key in "ab"]
    history.release("end")
    assert new[0].get(30) == "new a"
    worker.kill()
    second.start_worker()
    assert states([retries, dies, new[1]]) == ["REVOKED", "REVOKED", "SUCCESS"]
    assert sorted(history.labels()) == ["dies", "new a", "new b", "retries"]
    second.no_keys_left()


@pytest.mark.parametrize(
    ("pool", "task", "broker"),
    [
        ("prefork", "newest_running_late", "redis"),
        ("threads", "newest_running", "rabbitmq"),
        ("gevent", "newest_running", "redis"),
        ("prefork", "newest_waiting", "redis"),
    ],
)
def test_replacements_that_race_with_starts_and_ends(second, pool, task):
    """The pauses are about as long as the bodies. Plain tasks share the pool, and no signal may hit one of them."""
    second.start_workers(2, pool=pool, concurrency=3)

    def deploy(key):
        chance, results = random.Random(key), []
        for n in range(30):
            results.append(second.tasks[task].delay(key, n, seconds=chance.uniform(0, 0.05)).id)
            plain.append(second.tasks["plain"].delay("plain", seconds=0.02).id)
            time.sleep(chance.uniform(0, 0.08))
        return results

    keys, plain = ["a", "b", "c"], []
    with ThreadPoolExecutor() as threads:
        sent = dict(zip(keys, threads.map(deploy, keys), strict=True))
    for key, ids in sent.items():
        ended = states([second.app.AsyncResult(each) for each in ids])
        assert ended[-1] == "SUCCESS" and set(ended) <= {"SUCCESS", "REVOKED"}
        runs = second.history.runs(key=key)
        assert [run.label for run in runs] == sorted({run.label for run in runs})
        assert most_at_once([run for run in runs if run.end]) == 1
    assert set(states([second.app.AsyncResult(each) for each in plain])) == {"SUCCESS"}
    second.no_keys_left()


def test_a_call_that_is_replaced_while_gevent_acknowledges_it_is_recorded_as_revoked(second):
    (second.directory / "slow_ack.py").write_text(SLOW_ACK)
    second.start_worker(app="slow_ack", pool="gevent")
    task, history = second.tasks["newest_running"], second.history
    old = task.delay("app", "old", hold="never")
    wait_for(lambda: history.events("acknowledging"))
    new = task.delay("app", "new")
    wait_for(lambda: history.events("told_to_stop"))
    history.release("ack")
    assert states([old, new]) == ["REVOKED", "SUCCESS"]
    second.no_keys_left()


@each_broker
def test_an_older_call_that_arrives_late_is_the_one_that_is_cancelled(second):
    task = second.tasks["newest_running"]
    plain = second.app.send_task("newest_running", ("a", "plain"))
    delayed = task.apply_async(("b", "delayed"), countdown=4)
    new = [task.delay(key, key) for key in "ab"]
    second.start_worker()
    assert states([plain, delayed, *new]) == ["REVOKED", "REVOKED", "SUCCESS", "SUCCESS"]
    assert sorted(second.history.labels()) == ["a", "b"]


def test_a_workflow_does_not_replace_its_own_steps_and_a_retry_replaces_nothing(second):
    second.start_worker()
    task, history = second.tasks["newest_running"], second.history
    assert chain(task.si("app", n) for n in range(3))().get(30) == 2
    assert group(task.si("app", n, seconds=0.1) for n in range(3, 6))().get(30) == [3, 4, 5]
    assert task.delay("app", "first", then=["replace"]).get(30) == "first replaced"
    retried = task.delay("app", "retried", hold="end", then=["retry"])
    history.started("retried")
    behind = second.tasks["laned"].delay("app", "behind")
    history.release("end")
    assert states([retried, behind]) == ["SUCCESS"] * 2
    second.no_keys_left()


def test_a_delayed_or_redelivered_call_with_no_time_of_its_own_replaces_nothing_newer(second):
    def send_without_this_package(name, task_id, key, *, redelivered=False, **options):
        message = second.app.amqp.as_task_v2(task_id, name, (key, task_id), **options)
        with second.app.producer_or_acquire() as producer:
            producer.publish(message.body, routing_key="aside", headers=message.headers)
        entry = json.loads(second.redis.redis.rpop("aside"))
        entry["properties"]["delivery_info"] |= {"routing_key": "celery", "redelivered": redelivered}
        second.redis.redis.lpush("celery", json.dumps(entry))
        wait_for(lambda: operations.explain(second.app, task_id) or second.app.AsyncResult(task_id).ready())
        return second.app.AsyncResult(task_id)

    second.start_worker()
    task = second.tasks["newest_running"]
    kept = [task.delay("a", "running", hold="end")]
    second.history.started("running")
    kept.append(send_without_this_package(task.name, "again", "a", redelivered=True))
    kept.append(second.tasks["debounced"].delay("doc", "last"))
    kept.append(send_without_this_package("debounced", "earlier", "doc", redelivered=True))
    delayed = send_without_this_package(task.name, "delayed", "b", countdown=3)
    kept.append(task.delay("b", "new"))
    second.history.release("end")
    assert states([delayed, *kept]) == ["REVOKED"] + ["SUCCESS"] * 5


def test_a_delayed_call_is_cancelled_however_late_it_reaches_a_worker(second):
    second.start_worker()
    task = second.tasks["newest_running"]
    old = task.apply_async(("app", "old"), countdown=0.1, queue="stalled")
    assert task.delay("app", "new").get(30) == "new"
    time.sleep(LEASE + 0.5)
    second.redis.redis.rpoplpush("stalled", "celery")
    assert states([old]) == ["REVOKED"]
    second.no_keys_left()


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_call_whose_body_has_ended_is_left_to_store_its_result(second, pool):
    second.start_worker(pool=pool)
    old = chord(
        [second.tasks["slow_to_store"].si("app", "old"), second.tasks["plain"].si("other")], second.tasks["echo"].s()
    )()
    wait_for(lambda: second.history.events("storing"))
    new = second.tasks["newest_running"].delay("app", "new")
    time.sleep(1)  # for its worker to hear of that
    second.history.release("store")
    assert (old.get(15), new.get(30)) == ([["old", "other"]], "new")


def test_a_caller_that_dies_between_replacing_and_publishing_leaves_nothing_pending(second):
    old = second.tasks["newest_running"].delay("app", "old")
    program = (
        "import os; from celery_lockable.model import stored_message\n"
        "from tests.support.second_call_app import app\n"
        "stored_message.StoredMessage.publish = lambda *args, **_: os.kill(os.getpid(), 9)\n"
        "app.tasks['newest_running'].apply_async(('app', 'new'), task_id='new')"
    )
    second.spawn("caller", "-c", program).wait()
    assert old.state == "PENDING"
    second.start_worker()
    assert states([old, second.app.AsyncResult("new")]) == ["REVOKED", "SUCCESS"]
    assert second.history.labels() == ["new"]
    second.no_keys_left()
