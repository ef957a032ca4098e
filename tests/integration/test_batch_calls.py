"""Batches, as far as a caller and an operator see them without a worker."""

import itertools
import json
import random
import re
from datetime import timedelta

import pytest
from celery import Celery
from kombu import serialization
from prometheus_client import CollectorRegistry

from celery_lockable import (
    ConfigurationError,
    LaneFull,
    LockableError,
    LockableTask,
    RateLimit,
    RedisUnavailable,
    operations,
    runtime,
    signals,
)
from celery_lockable.model.header import MalformedHeader
from celery_lockable.prometheus import count_events
from celery_lockable.scheduler import Scheduler
from celery_lockable.scheduler.batches import whole_message
from tests.support.batch_tasks import SIZE, add_tasks, one_by_one
from tests.support.waiting import wait_for

LANE_OF_TWO = {"concurrency_key": "{collection}", "concurrency_max_waiting": 2}
ACCEPT = serialization.prepare_accept_content(["json", "pickle"])
BATCH = {"batch_arg": "doc_ids"}

names = (f"task {number}" for number in itertools.count())


@pytest.fixture
def tasks(site):
    site.configure(accept_content=["json", "pickle"])
    add_tasks(site.app)
    return site.app.tasks


def index(collection, doc_ids):
    return doc_ids


def index_with_defaults(collection, doc_ids=(), *, fast=False): ...


def index_each(*doc_ids): ...


def declare(app, body=index, **options):
    return app.task(name=next(names), shared=False, lazy=False, base=LockableTask, **options)(body)


def client(site):
    return runtime.store_for(site.app).server.client


def server_time(site):
    seconds, micros = client(site).time()
    return seconds + micros / 1e6


def stored(site):
    """Each waiting call's message as a worker would get it, by task id and in order. This closes every batch."""
    store = runtime.store_for(site.app)
    redis, base, messages = store.server.client, store.keys.scheduler, {}
    calls = {name.decode(): json.loads(call) for name, call in redis.hgetall(f"{base}calls").items()}
    for name in sorted(calls, key=lambda name: int(calls[name]["order"])):
        [job] = store.run(Scheduler(store).cancel(calls[name]["task_id"], "the test")).handed
        messages[job.task_id] = whole_message(site.app, job.message)
    return messages


def arguments(site):
    return [list(message.payload(ACCEPT)[0]) for message in stored(site).values()]


def is_due(site, result):
    return operations.explain(site.app, result.id).state != "batched"


@pytest.mark.parametrize("seed", range(8))
def test_lists_are_joined_in_order_and_a_batch_ends_only_when_the_next_list_does_not_fit(site, seed):
    chance, numbers = random.Random(seed), itertools.count()
    size = chance.randint(1, 12)
    task = declare(site.app, batch_arg="doc_ids", batch_size=size, batch_wait=300)
    expected, calls = {"a": [], "b": []}, []
    for _ in range(80):
        key, items = chance.choice("ab"), [next(numbers) for _ in range(chance.choice([0, 1, 1, 2, 3, size, size + 2]))]
        batches = expected[key]
        if not batches or len(batches[-1]) == size or len(batches[-1]) + len(items) > size:
            batches.append([])
        batches[-1] += items
        calls.append((task.apply_async((key, items), compression=chance.choice([None, "zlib"])).id, batches[-1]))
    found = {task_id: message.payload(ACCEPT)[0] for task_id, message in stored(site).items()}
    assert {key: [items for its_key, items in found.values() if its_key == key] for key in "ab"} == expected
    assert [found[task_id][1] for task_id, _ in calls] == [batch for _, batch in calls]


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_batch_never_exceeds_the_message_limit(site, tasks, compression):
    site.configure(lockable_lane_max_message_bytes=1000)
    items = [str(number) * 300 for number in range(7)]
    one_by_one(tasks["full_batch"], "k", items, compression=compression)
    with pytest.raises(LockableError, match="lockable_lane_max_message_bytes is 1,000"):
        tasks["full_batch"].apply_async(("k", [random.Random(0).randbytes(2000).hex()]), compression=compression)
    messages = stored(site).values()
    assert [message.payload(ACCEPT)[0][1] for message in messages] == [items[:2], items[2:4], items[4:6], items[6:]]
    assert max(len(message.body) for message in messages) <= 1000


def test_a_batch_is_due_as_soon_as_it_is_full_and_a_longer_list_runs_alone(site, tasks):
    task = tasks["full_batch"]
    first = one_by_one(task, "k", range(SIZE - 1))[0]
    assert not is_due(site, first)
    assert task.delay("k", ["last"]).id == first.id and is_due(site, first)
    before, long, after = task.delay("k", [0]), task.delay("k", [0] * (SIZE + 1)), task.delay("k", [0])
    assert [is_due(site, result) for result in (before, long, after)] == [True, True, False]


def test_by_default_a_batch_has_100_items_or_waits_a_second_and_options_may_be_text(site):
    usual = declare(site.app, batch_arg="doc_ids")
    typed = declare(site.app, batch_arg=" doc_ids ", batch_size=" 2 ", batch_wait=timedelta(minutes=5))
    began, first = server_time(site), usual.delay("k", [0] * 99)
    [call] = map(json.loads, client(site).hvals("lockable:v1:{scheduler}:calls"))
    assert began + 1 <= call["due_at"] / 1000 + 0.001 <= server_time(site) + 1.001
    assert usual.delay("k", [0]).id == first.id != usual.delay("k", [0]).id
    assert [result.duplicate for result in one_by_one(typed, "k", range(3))] == [False, True, False]


def test_only_calls_whose_other_arguments_are_equal_share_a_batch(site, tasks):
    task = declare(site.app, index_with_defaults, batch_arg="doc_ids", batch_wait=300)
    first = task.delay("k", [0])
    assert task.delay("k", [0], fast=False).id == task.delay(doc_ids=[0], collection="k").id == first.id
    others = [task.delay("K", [0]), task.delay("k", [0], fast=True), task.delay("k"), tasks["batch"].delay("k", [0])]
    others.append(task.apply_async(("k", [0]), concurrency_key="lane"))
    assert len({first.id, *(other.id for other in others)}) == 6
    pickled = [task.apply_async((key, [0]), serializer="pickle").id for key in (range(1), range(1), range(2))]
    assert pickled[0] == pickled[1] != pickled[2]


@pytest.mark.parametrize("options", [{"queue": "other"}, {"serializer": "pickle"}, {"ignore_result": True}])
def test_a_call_that_cannot_share_the_message_ends_the_batch_so_that_the_order_is_kept(site, tasks, options):
    for item, its_options in enumerate([{}, {}, options, options, {}]):
        tasks["full_batch"].apply_async(("k", [item]), **its_options)
    assert arguments(site) == [["k", [0, 1]], ["k", [2, 3]], ["k", [4]]]


def test_adding_to_a_batch_is_the_same_work_however_full_it_is(site, redis_server, round_trips):
    task = declare(site.app, batch_arg="doc_ids", batch_size=10_000, batch_wait=300)

    def work_to_add():
        round_trips.clear()
        redis_server.redis.config_resetstat()
        task.apply_async(("k", [7]), ignore_result=True)
        commands = {name: used["calls"] for name, used in redis_server.redis.info("commandstats").items()}
        return len(round_trips), commands, sum(map(len, redis_server.redis.hvals("lockable:v1:{scheduler}:messages")))

    one_by_one(task, "k", range(2), ignore_result=True)
    when_small = work_to_add()
    one_by_one(task, "k", range(300), ignore_result=True)
    assert work_to_add() == when_small and when_small[0] == 1


def test_a_batch_is_one_waiting_call_in_its_lane(site):
    task = declare(site.app, batch_arg="doc_ids", batch_size=3, batch_wait=300, **LANE_OF_TWO)
    results = one_by_one(task, "k", range(9))
    assert [call.task_id for call in operations.waiting(site.app, "k")] == [results[3].id, results[6].id]
    with pytest.raises(LaneFull):
        task.delay("k", [9])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_arg": "ids"}, r"batch_arg names 'ids'.*no such argument.*\(collection, doc_ids\)"),
        ({"batch_arg": ["doc_ids"]}, "batch_arg.*the name of one parameter"),
        ({"batch_size": 5, "batch_wait": 1}, "batch_size and batch_wait.*without batch_arg"),
        (BATCH | {"batch_size": 0}, "batch_size"),
        (BATCH | {"batch_wait": "soon"}, "batch_wait"),
        (BATCH | {"lock_until": "finished"}, "batch_arg cannot go with a task lock"),
        (BATCH | {"debounce_period": 1}, "batch_arg cannot go with debounce_period"),
        (BATCH | {"concurrency_key": "k", "concurrency_replace": "waiting"}, "batch_arg.*concurrency_replace"),
        (BATCH | {"concurrency_key": "{doc_ids[0]}"}, "concurrency_key cannot use 'doc_ids'"),
        (BATCH | {"concurrency_key": lambda self, name, doc_ids: doc_ids[0]}, "concurrency_key cannot use 'doc_ids'"),
        (BATCH | {"concurrency_key": lambda self, *args: f"{args}"}, "concurrency_key cannot use 'doc_ids'"),
        (BATCH | {"concurrency_key": lambda self, name, doc_ids: doc_ids}, "concurrency_key cannot use 'doc_ids'"),
        (BATCH | {"run_limits": [RateLimit("api:{doc_ids}", "1/s")]}, "run_limits cannot use 'doc_ids'"),
        (BATCH | {"run_limits": lambda self, name, ids: [RateLimit("a", "9/s", cost=len(ids))]}, "run_limits cannot"),
    ],
)
def test_a_class_whose_options_cannot_batch_is_told_why_and_nothing_is_sent(site, redis_server, options, message):
    with pytest.raises(ConfigurationError, match=message):
        declare(site.app, **options).delay("products", [7])
    assert not redis_server.redis.keys()


def test_a_call_that_cannot_be_batched_is_told_why_and_nothing_is_sent(site, tasks, redis_server):
    task = tasks["batch"]
    for items in (7, "seven", {"id": 7}, {7}, None, iter([7])):
        with pytest.raises(ConfigurationError, match=f"'items'.*must be a list, not a {type(items).__name__}"):
            task.delay("k", items)
    for options in ({"lock": 5}, {"debounce_period": 1}, {"concurrency_key": "k", "concurrency_replace": "waiting"}):
        with pytest.raises(ConfigurationError, match=f"batch_arg cannot go with {[*options][-1]}"):
            task.apply_async(("k", [7]), **options)
    with pytest.raises(ConfigurationError, match="batch_size is an option of the task's class"):
        task.apply_async(("k", [7]), batch_size=3)
    with pytest.raises(ConfigurationError, match="batch_arg names 'doc_ids'"):
        declare(site.app, index_each, **BATCH).delay(7)
    assert not redis_server.redis.keys()


def test_the_rpc_backend_is_refused_unless_results_are_ignored_as_it_would_answer_only_one_caller(site, tasks):
    site.configure(result_backend="rpc://")
    with pytest.raises(ConfigurationError, match=r"rpc://.*ignore_result=True"):
        tasks["batch"].delay("k", [7])
    assert one_by_one(tasks["batch"], "k", range(2), ignore_result=True)[1].duplicate


def test_a_batch_that_its_worker_cannot_encode_again_is_unusable_and_says_so(site, tasks, monkeypatch):
    one_by_one(tasks["full_batch"], "k")
    monkeypatch.setattr(serialization, "dumps", lambda *_, **__: 1 / 0)
    with pytest.raises(MalformedHeader, match="cannot encode a batch as application/json"):
        stored(site)


def test_an_eager_or_a_direct_call_runs_at_once_as_written_and_needs_no_redis():
    app = Celery(set_as_current=False, broker="memory://")
    app.conf.task_always_eager = True
    task = declare(app, batch_size=2, **BATCH)
    assert task("k", [1]) == task.apply(("k", [1])).get() == task.delay("k", [1]).get() == [1]
    assert task.delay("k", [1, 2, 3]).get() == [1, 2, 3]
    with pytest.raises(ConfigurationError, match="must be a list"):
        task.delay("k", 1)


def test_a_caller_is_told_at_once_that_redis_is_down(site, tasks, redis_server):
    tasks["batch"].apply_async(("k", [0]), ignore_result=True)
    redis_server.kill()
    with pytest.raises(RedisUnavailable):
        tasks["batch"].apply_async(("k", [1]), ignore_result=True)


def test_explain_counts_the_items_and_demand_counts_each_due_batch_once(site, tasks):
    result = one_by_one(tasks["full_batch"], "k", range(3))[0]
    info = operations.explain(site.app, result.id)
    assert info.state == "batched" and re.search("3 items so far.*or once it is full", info.reason)
    assert operations.demand(site.app) == {"celery": 0}
    one_by_one(tasks["full_batch"], "k", range(8))
    assert operations.demand(site.app) == {"celery": 2}
    one_by_one(tasks["batch"], "k", range(3))
    wait_for(lambda: operations.demand(site.app) == {"celery": 3})


def test_each_call_that_joins_a_batch_is_signalled_and_counted(tasks, monkeypatch):
    for name in signals.__all__:
        monkeypatch.setattr(getattr(signals, name), "receivers", [])
    heard, registry = [], CollectorRegistry()
    count_events(registry)
    signals.call_batched.connect(lambda sender, task_id, **_: heard.append((sender, task_id)), weak=False)
    results = one_by_one(tasks["full_batch"], "k", range(SIZE + 2))
    assert heard == [("full_batch", results[0].id)] * 4 + [("full_batch", results[-1].id)]
    assert registry.get_sample_value("celery_lockable_calls_batched_total", {"task": "full_batch"}) == 5
