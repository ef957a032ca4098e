"""Many small calls run as one. Every item reaches exactly one batch, in order, and every caller gets a result."""

import itertools
import json
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import chain, group
from celery.exceptions import TaskRevokedError, WorkerLostError
from kombu import Exchange, Queue

from celery_lockable import ConfigurationError, RedisUnavailable, operations, send_task
from tests.support.batch_tasks import SIZE, Shop, add_to_site, items_of, one_by_one
from tests.support.failing_tasks import results_of
from tests.support.history import most_at_once
from tests.support.matrix import each_broker, each_pool_and_broker, each_transport, repeat
from tests.support.waiting import wait_for
from tests.support.watched_tasks import count_messages

FULL = list(range(SIZE))
#: With this lease, a batch that workers did not hear of would wait for longer than any test does.
LONG = {"lockable_lease": 300}


@pytest.fixture
def site(celery_setup):
    add_to_site(celery_setup.worker_cluster.site)
    return celery_setup


def values(results):
    return [result.get(30) for result in results]


def no_call_left(site):
    """For a site with a serial queue, whose owner has keys for as long as it lives."""
    wait_for(lambda: not [key for key in site.redis.our_keys() if "{serial" not in key])


def use_protocol(app, protocol):
    app.amqp.create_task_message = app.amqp.task_protocols[protocol]


@each_pool_and_broker
def test_calls_with_equal_arguments_run_as_one_and_share_its_result(site, pool):
    site.configure(**LONG)
    site.start_worker(pool=pool)
    task = site.tasks["full_batch"]
    first, other = task.delay("products", [0]), task.delay("people", ["ann"])
    results = [first, task.delay("products", items=(1, 2)), task.delay(items=[3, 4], key="products")]
    assert values(results) == [FULL] * 3
    assert [(result.id, result.duplicate) for result in results] == [(first.id, False), *[(first.id, True)] * 2]
    assert task.delay("people", list("bcdefg")).get(30) == list("bcdefg")
    assert other.get(30) == ["ann"]
    assert len(site.history.runs()) == 3


def test_a_batch_is_due_its_wait_after_its_first_call_however_many_follow(site):
    site.configure(**LONG)
    site.start_worker()
    task, began = site.tasks["batch_in_a_second"], time.time()
    first = task.delay("k", [1])
    [run] = wait_for(lambda: task.delay("k", []) and site.history.runs([1]))
    assert run.id == first.id and run.start >= began + 1


@each_broker
def test_an_item_that_comes_as_its_batch_starts_gets_into_that_batch_or_the_next(site):
    """Each pause is about one batch_wait, so many calls come just as their batch starts."""
    site.start_workers(2, concurrency=3)

    def send(key):
        chance, ids = random.Random(key), []
        for item in range(40):
            ids.append(site.tasks["batch_in_order"].delay(key, [item], seconds=0.01).id)
            time.sleep(chance.choice([0, chance.uniform(0.04, 0.06)]))
        return ids

    with ThreadPoolExecutor() as threads:
        sent = dict(zip("abc", threads.map(send, "abc"), strict=True))
    for key, ids in sent.items():
        assert all(item in site.app.AsyncResult(task_id).get(30) for item, task_id in enumerate(ids))
        assert items_of(site.history.runs(key=key)) == list(range(40))
        assert most_at_once(site.history.runs(key=key)) == 1
    site.no_keys_left()


def test_several_processes_fill_the_same_batches_and_each_hears_of_its_own_items(site):
    program = """
import sys
from tests.support.batch_app import app
from tests.support.history import History
from tests.support.waiting import wait_for

name, history = sys.argv[1], History(".")
history.write(caller=name)
wait_for(lambda: history.is_released("callers"))
results = {f"{name} {n}": app.tasks["full_batch_in_order"].delay("k", [f"{name} {n}"]) for n in range(50)}
assert all(item in result.get(30) for item, result in results.items())
"""
    site.configure(**LONG)
    site.start_workers(2)
    callers = [site.spawn(name, "-c", program, name) for name in "abcd"]
    wait_for(lambda: len(site.history.events("caller")) == 4)
    site.history.release("callers")
    assert [caller.wait() for caller in callers] == [0] * 4
    runs = site.history.runs()
    assert [len(run.label) for run in runs] == [SIZE] * 40
    for name in "abcd":
        assert [item for item in items_of(runs) if item[0] == name] == [f"{name} {n}" for n in range(50)]


def test_a_batch_outlives_its_callers_and_every_worker(site):
    worker = site.start_worker()
    program = (
        "import os; from tests.support.batch_app import app\n"
        "for n in range(3): app.tasks['full_batch'].delay('k', [n])\n"
        "os.kill(os.getpid(), 9)"
    )
    site.spawn("caller", "-c", program).wait()
    worker.kill()
    last = site.tasks["full_batch"].delay("k", [3, 4])
    site.start_worker()
    assert last.get(30) == FULL and site.history.labels() == [FULL]


@each_broker
def test_when_a_worker_dies_an_acks_late_batch_runs_again_whole_and_any_other_fails_and_can_be_replayed(site):
    worker, history, script = site.start_worker(pool="prefork"), site.history, {"hold": "end"}
    late = one_by_one(site.tasks["full_batch_in_order"], "late", range(10), script)
    early = one_by_one(site.tasks["full_batch_kept"], "early", script=script)
    history.started(FULL, count=2)
    worker.teardown()
    history.release("end")
    site.start_worker()
    assert values(late) == [FULL] * 5 + [[5, 6, 7, 8, 9]] * 5
    assert history.labels(key="late") == [FULL, FULL, [5, 6, 7, 8, 9]]
    assert all(isinstance(result.get(30, propagate=False), WorkerLostError) for result in early)
    wait_for(lambda: operations.failed(site.app))
    assert operations.replay(site.app, early[0].id) == 1
    assert results_of(site.app, [early[0].id]) == [FULL] and history.labels(key="early") == [FULL, FULL]
    site.no_keys_left()


def test_a_worker_that_dies_between_taking_a_batch_and_running_it_loses_nothing(site):
    program = (
        "import os; from celery_lockable.worker import starter; from tests.support.batch_app import app\n"
        "starter.Started = lambda *args, **_: os.kill(os.getpid(), 9)\n"
        "app.worker_main(['worker', '-P', 'threads', '--without-mingle', '--without-gossip'])"
    )
    results = one_by_one(site.tasks["full_batch_late"], "k")
    assert site.spawn("dying", "-c", program).wait() == -9
    site.start_worker()
    assert values(results) == [FULL] * SIZE and site.history.labels() == [FULL]


@each_broker
def test_a_backlog_behind_a_rate_leaves_in_full_batches_that_each_count_once(site):
    site.start_worker(concurrency=1)
    task = site.tasks["batch_at_a_rate"]
    operations.pause(site.app, "api", kind="rate")
    results = []
    for item in range(22):
        results.append(task.delay("k", [item]))
        wait_for(lambda: operations.explain(site.app, results[-1].id).state == "paused")  # so it is long due
    began = time.time()
    operations.resume(site.app, "api", kind="rate")
    batches = [list(range(22))[start : start + SIZE] for start in range(0, 22, SIZE)]
    assert values(results[::SIZE]) == batches == site.history.labels()
    assert site.history.runs()[-1].start >= began + 0.79


@each_broker
def test_a_batch_that_is_published_while_it_waits_for_a_pool_slot_still_fills_and_runs_once(site):
    site.start_worker(concurrency=1)
    site.tasks["plain"].delay("busy", hold="end")
    site.history.started("busy")
    task, calls = site.tasks["batch"], "lockable:v1:{scheduler}:calls"
    results = [task.apply_async(("k", [0]), expires=60), task.delay("k", [1]), task.delay("alone", ["only"])]
    wait_for(lambda: [json.loads(call).get("copies") for call in site.redis.redis.hvals(calls)] == [1, 1])
    results.append(task.delay("k", [2]))
    site.history.release("end")
    assert values(results) == [[0, 1, 2], [0, 1, 2], ["only"], [0, 1, 2]]
    site.no_keys_left()
    wait_for(lambda: not count_messages(site, "celery"))
    assert len(site.history.runs()) == 3


@each_transport
def test_a_serial_queue_runs_batches_in_order_even_when_its_owner_dies(site):
    site.configure(lockable_serial_queues=["ledger"])
    site.queues.add("ledger")
    site.start_workers(3)
    task, history = site.tasks["full_batch_late"], site.history
    results = one_by_one(task, "k", range(100), {"hold": "end"}, queue="ledger", compression="zlib")
    site.process(history.started(FULL).host).kill()
    history.release("end")
    assert all(item in result.get(30) for item, result in enumerate(results))
    assert items_of(history.runs()) == FULL + list(range(100))


@each_broker
def test_a_batch_that_is_sent_to_a_fanout_exchange_runs_once_with_all_of_its_items(site):
    queues = [Queue("celery"), *(Queue(name, Exchange("news", "fanout")) for name in ("one", "two"))]
    site.configure(task_queues=queues)
    site.wait_until_listening(site.start_worker("-Q", "one"), site.start_worker("-Q", "two"))
    results = one_by_one(site.tasks["full_batch_in_order"], "k", range(10), queue="one")
    assert values(results[::SIZE]) == [FULL, [5, 6, 7, 8, 9]]
    site.no_keys_left()
    assert items_of(site.history.runs()) == list(range(10))


def lose_the_reply(site, proxy, call):
    """Make a call that reaches Redis, and whose caller hears nothing."""
    proxy.cut_after(b'"most_bytes"')
    try:
        return call()
    finally:
        proxy.drop_connections()
        proxy.mend()


def through_a_proxy(site, proxy_to, timeout, **config):
    """Start a worker that reaches Redis directly, and return the proxy through which only the caller goes."""
    site.configure(**config)
    site.start_worker()
    proxy = proxy_to(site.redis)
    site.configure(lockable_redis={"url": proxy.url, "socket_timeout": timeout})
    return proxy


def test_a_caller_whose_reply_is_lost_adds_its_items_once(site, proxy_to):
    proxy, task = through_a_proxy(site, proxy_to, 30, **LONG), site.tasks["full_batch"]
    task.delay("warm-up", [])
    results = []
    for item in FULL:  # the first begins the batch, and the last fills it
        proxy.cut_after(b'"most_bytes"')
        with ThreadPoolExecutor(1) as thread:
            call = thread.submit(lambda item=item: task.delay("k", [item]).id)
            wait_for(proxy.is_cut)
            wait_for(lambda item=item: len(site.redis.redis.keys("*:added:*")) == item + 2)
            proxy.drop_connections()
            proxy.mend()
            results.append(site.app.AsyncResult(call.result()))
    assert values(results) == [FULL] * SIZE

    site.configure(lockable_redis={"url": proxy.url, "socket_timeout": 2})
    task.delay("silence", [0])
    with pytest.raises(RedisUnavailable):
        lose_the_reply(site, proxy, lambda: task.delay("silence", [1]))
    assert task.delay("silence", [2, 3, 4]).get(30) == FULL


@pytest.mark.parametrize("queue", ["celery", repeat("ledger")])
def test_a_call_that_is_published_after_a_lost_reply_adds_nothing_and_gets_its_batchs_result(site, proxy_to, queue):
    proxy = through_a_proxy(site, proxy_to, 2, lockable_on_redis_error="publish", lockable_serial_queues=["ledger"])
    task, history = site.tasks["full_batch"], site.history

    def call(*items):
        return task.apply_async(("k", items), {"then": ["retry"]}, queue=queue)

    assert task.apply_async(("warm-up", FULL), queue=queue).get(30) == FULL
    results = [lose_the_reply(site, proxy, lambda: call(10)), lose_the_reply(site, proxy, lambda: call(11))]
    assert results[0].id != results[1].id
    assert wait_for(lambda: operations.explain(site.app, results[1].id)).state == "batched"
    results.append(call(12, 13, 14))
    assert values(results) == [[10, 11, 12, 13, 14]] * 3

    proxy.refuse()
    assert task.apply_async(("k", ["in an outage"]), queue=queue).get(30) == ["in an outage"]
    assert history.labels(key="k") == [[10, 11, 12, 13, 14]] * 2 + [["in an outage"]]
    no_call_left(site)


def test_a_batch_retries_whole_and_is_kept_and_replayed_as_one_call(site):
    site.start_worker()
    history = site.history
    for name in ("full_batch", "full_batch_in_order"):
        results = one_by_one(site.tasks[name], name, [f"{name} {n}" for n in range(10)], {"then": ["retry"]})
        first, second = values(results[::SIZE])
        assert first + second == [f"{name} {n}" for n in range(10)]
        assert sorted(history.labels(key=name)) == [first, first, second, second]
    assert history.labels(key="full_batch_in_order") == [first, first, second, second]

    results = one_by_one(site.tasks["full_batch_kept"], "kept", script={"then": ["raise"]})
    assert all(isinstance(result.get(30, propagate=False), ValueError) for result in results)
    assert [call.task_id for call in wait_for(lambda: operations.failed(site.app))] == [results[0].id]
    assert operations.replay(site.app, results[0].id) == 1
    assert results_of(site.app, [results[0].id]) == [FULL]
    site.no_keys_left()


def test_cancelling_a_batch_revokes_all_of_its_items_and_no_later_one(site):
    site.start_worker()
    task = site.tasks["full_batch"]
    for cancel in (lambda result: operations.cancel(site.app, result.id), lambda result: result.revoke()):
        cancelled = one_by_one(task, "k", "abc")
        cancel(cancelled[1])
        assert values(one_by_one(task, "k")) == [FULL] * SIZE
        assert all(isinstance(result.get(30, propagate=False), TaskRevokedError) for result in cancelled)
    assert site.history.labels() == [FULL, FULL]
    site.no_keys_left(but_for_cancels=True)


def test_a_batch_expires_with_its_last_item(site):
    site.configure(lockable_serial_queues=["ledger"])
    task, results, soon = site.tasks["batch"], {}, 1
    for queue, protocol in itertools.product(("celery", "ledger"), (1, 2)):
        use_protocol(site.app, protocol)
        for expiries in ((soon, soon), (soon, 300), (soon, None), (300, soon), (None, soon)):
            key = f"{queue} {protocol} {expiries}"
            for item, expires in enumerate(expiries):
                results[key] = task.apply_async((key, [item]), expires=expires, queue=queue)
    has_expired_at = time.time() + soon
    wait_for(lambda: time.time() > has_expired_at)
    site.start_worker()
    for key, result in results.items():
        outcome = result.get(30, propagate=False)
        assert isinstance(outcome, TaskRevokedError) if str((soon, soon)) in key else outcome == [0, 1], key
    no_call_left(site)


@each_broker
def test_every_serializer_compression_and_protocol_can_be_batched(site):
    site.configure(accept_content=["json", "pickle", "msgpack", "yaml"], lockable_serial_queues=["ledger"])
    site.queues.add("ledger")
    site.start_worker(pool="prefork")
    task, items, results = site.tasks["full_batch"], ["line\nbreak", "*3:é", {"a": [1]}, None, 2.5], []
    for queue in ("celery", "ledger"):
        for protocol in (1, 2):
            use_protocol(site.app, protocol)
            for serializer in ("json", "pickle", "msgpack", "yaml"):
                for first, later in ((None, "gzip"), ("bzip2", None)):
                    key, options = (
                        f"{queue} {protocol} {serializer} {first}",
                        {"serializer": serializer, "queue": queue},
                    )
                    results.append(task.apply_async((key, items[:1]), compression=first, **options))
                    task.apply_async((key,), {"items": items[1:3]}, compression=later, **options)
                    task.apply_async((key, items[3:]), **options)
    assert values(results) == [items] * 32 == site.history.labels()


def test_a_pydantic_task_batches_calls_whose_models_are_equal(site):
    site.start_worker()
    task = site.tasks["full_batch_with_a_model"]
    results = [task.delay({"number": 7}, [0, 1]), task.delay({"number": 8}, FULL), task.delay({"number": "7"}, [2])]
    results.append(task.delay(Shop(number=7).model_dump(), [3, 4]))
    assert values(results) == [[7, FULL], [8, FULL], [7, FULL], [7, FULL]]


SIGNING_APP = """
import sys
from tests.support.batch_app import app

name = "stranger" if "stranger" in sys.argv else "trusted"
app.conf.update(task_serializer="auth", accept_content=["auth"], result_accept_content=["json"])
app.conf.update(security_key=f"{name}.key", security_certificate=f"{name}.crt", security_cert_store="trusted.crt")
app.setup_security(allowed_serializers=["json"])
"""

SIGNING_CALLER = """
import sys
from signing import app

for key in sys.argv[2:]:
    for queue in ("celery", "ledger"):
        app.tasks["batch"].apply_async((f"{key} in {queue}", [sys.argv[1]]), queue=queue, serializer="auth")
"""


def test_signed_calls_are_batched_without_the_items_of_a_caller_who_is_not_trusted(site):
    site.configure(lockable_serial_queues=["ledger"])
    for name in ("trusted", "stranger"):
        command = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -keyout {name}.key -out {name}.crt"
        subprocess.run(command.split(), cwd=site.directory, check=True, capture_output=True)
    (site.directory / "signing.py").write_text(SIGNING_APP)
    for number, arguments in enumerate(["a later", "stranger later first", "b later first"]):
        caller = site.spawn(f"caller {number}", "-c", SIGNING_CALLER, *arguments.split())
        assert caller.wait() == 0, caller.logs()
    worker = site.start_worker(app="signing", pool="prefork")
    site.history.ended(count=4)
    for queue in ("celery", "ledger"):
        assert site.history.labels(key=f"later in {queue}") == [["a", "b"]]
        assert site.history.labels(key=f"first in {queue}") == [["b"]]
    assert worker.logs().count("runs without 1 call that this worker cannot read: DecodeError(SecurityError") == 4
    no_call_left(site)


def test_a_caller_who_wants_the_result_gets_it_after_one_who_does_not(site):
    task = site.tasks["batch"]
    task.apply_async(("k", [0]), ignore_result=True)
    result = task.delay("k", [1])
    site.start_worker()
    assert result.get(30) == [1]


def test_a_call_that_someone_awaits_or_that_comes_by_plain_send_task_runs_alone(site):
    site.start_worker()
    app, task = site.app, site.tasks["full_batch"]
    gathering = task.delay("k", [0])
    assert task.apply_async(("k", ["id"]), task_id="mine").get(30) == ["id"]
    assert task.apply_async(("k", ["link"]), link=site.tasks["echo"].s()).get(30) == ["link"]
    assert task.apply_async(("k", ["countdown"]), countdown=0.1).get(30) == ["countdown"]
    assert chain(task.si("k", ["step 1"]), task.si("k", ["step 2"]))().get(30) == ["step 2"]
    assert group(task.si("k", [name]) for name in "ab")().get(30) == [["a"], ["b"]]
    assert app.send_task(task.name, ("k", ["plain"])).get(30) == ["plain"]
    with pytest.raises(ConfigurationError, match="'items' is its batch_arg, so it must be a list"):
        app.send_task(task.name, ("k", 7)).get(30)
    send_task(app, task.name, ("k", [1, 2])), task.s("k", [3, 4]).delay()
    assert gathering.get(30) == FULL


def test_beats_ticks_are_batched(site):
    entry = {"task": "full_batch", "schedule": 0.05, "args": ("k", ["tick"])}
    site.start_worker()
    command = ("-m", "celery", "-A", "tests.support.batch_app", "beat", "-l", "INFO")
    site.spawn("beat", *command, config={"beat_schedule": {"tick": entry}})
    assert site.history.ended(count=2).label == ["tick"] * SIZE
