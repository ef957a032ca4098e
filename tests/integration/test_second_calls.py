"""Debounce, newest wins and joining, as far as a caller sees them without a worker."""

import json
from datetime import timedelta
from unittest.mock import Mock

import pytest
from celery import group
from kombu.exceptions import OperationalError
from prometheus_client import CollectorRegistry

from celery_lockable import ConfigurationError, LockableTask, RedisUnavailable, operations, send_task, signals
from celery_lockable.calls.class_checks import check_task
from celery_lockable.prometheus import count_events
from tests.support import second_call_tasks


@pytest.fixture
def tasks(site):
    site.configure(lockable_serial_queues=["ledger"])
    second_call_tasks.add_tasks(site.app)
    return site.app.tasks


@pytest.mark.parametrize(
    ("task", "options", "names"),
    [
        ("debounced", {"lock": 5}, "debounce_period.*task lock"),
        ("debounced", {"countdown": 5}, "debounce_period.*countdown"),
        ("debounced", {"queue": "ledger"}, "debounce_period.*'ledger'"),
        ("debounced", {"debounce_period": -1}, "debounce_period"),
        ("debounced", {"debounce_max_wait": "soon"}, "debounce_max_wait"),
        ("job", {"debounce_key": "k"}, "debounce_key.*debounce_period"),
        ("job", {"concurrency_replace": "waiting"}, "concurrency_replace.*concurrency_key"),
        ("laned", {"concurrency_replace": "all"}, "concurrency_replace.*waiting.*running"),
        ("newest_running", {"concurrency_limit": 2}, "'running'.*concurrency_limit"),
        ("job", {"on_locked": "join"}, "'join'.*lock_until"),
        ("period", {"on_locked": " JOIN "}, "'join'.*lock_until"),
        ("joining", {"ignore_result": True}, "'join'.*ignore_result"),
        ("joining", {"queue": "ledger"}, "'join'.*'ledger'"),
    ],
)
def test_options_that_contradict_each_other_are_named_and_nothing_is_sent(tasks, redis_server, task, options, names):
    with pytest.raises(ConfigurationError, match=names):
        tasks[task].apply_async(**options)
    assert not redis_server.redis.keys()


@pytest.mark.parametrize("backend", [None, "rpc://"])
def test_joining_needs_a_backend_that_workers_can_read(site, tasks, backend):
    site.configure(result_backend=backend)
    with pytest.raises(ConfigurationError, match=r"'join'.*result_backend"):
        tasks["joining"].delay()


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"debounce_period": 1, "lock_until": "finished"}, "debounce_period.*task lock"),
        ({"concurrency_replace": "running", "concurrency_key": "k", "concurrency_limit": 2}, "concurrency_limit"),
        ({"debounce_period": 1, "debounce_key": "{nothing}"}, "debounce_key"),
    ],
)
def test_a_class_whose_options_contradict_each_other_is_refused_as_a_worker_starts(site, options, names):
    @site.app.task(base=LockableTask, shared=False, lazy=False, **options)
    def task(doc): ...

    with pytest.raises(ConfigurationError, match=names):
        check_task(task)


def test_a_long_burst_keeps_one_call_and_sends_only_the_message_that_asks_for_a_worker(site, tasks, redis_server):
    heard = []
    signals.call_debounced.connect(hear := lambda key, **_: heard.append(key))
    first = tasks["debounced"].apply_async(("doc", 0), debounce_period=60)
    size = sum(map(redis_server.redis.memory_usage, redis_server.our_keys()))
    for number, period in enumerate([" 60 ", timedelta(minutes=1), 60.0] * 100):
        assert tasks["debounced"].apply_async(("doc", number), debounce_period=period).id == first.id
    assert send_task(site.app, "debounced", ("doc", "last"), debounce_period=60).id == first.id
    signals.call_debounced.disconnect(hear)
    assert heard == ["doc"] * 301
    (message,) = redis_server.redis.lrange("celery", 0, -1)
    assert json.loads(message)["headers"]["task"] == "celery.accumulate"
    assert sum(map(redis_server.redis.memory_usage, redis_server.our_keys())) < 2 * size
    assert send_task(site.app, "elsewhere", debounce_period=60, debounce_key="doc").id != first.id


def test_without_a_key_only_equal_arguments_share_a_burst(tasks):
    ids = [tasks["echo"].apply_async(args, debounce_period=60).id for args in ([1], [2], [1])]
    assert ids[0] == ids[2] != ids[1]


def test_a_new_call_replaces_a_long_lane(site, tasks):
    old = [tasks["laned"].delay("app", number) for number in range(251)]
    new = tasks["newest_waiting"].delay("app")
    assert [call.task_id for call in operations.waiting(site.app, "app")] == [new.id]
    assert [result.state for result in old] == ["PENDING"] + ["REVOKED"] * 250


def test_a_full_redis_refuses_a_new_call_and_keeps_the_older_ones(site, tasks, redis_server):
    site.configure(broker_url="memory://", lockable_redis=redis_server.url)
    kept = [tasks["debounced"].apply_async(debounce_period=60), tasks["newest_running"].delay()]
    redis_server.redis.config_set("maxmemory", 1)
    for task in ("debounced", "newest_running"):
        with pytest.raises(RedisUnavailable):
            tasks[task].apply_async(ignore_result=True)
    redis_server.redis.config_set("maxmemory", 0)
    assert [operations.explain(site.app, result.id).state for result in kept] == ["debounced", "queued"]


def test_in_eager_mode_every_call_runs_at_once(site, tasks, redis_server):
    site.configure(task_always_eager=True)
    for task in ("debounced", "newest_running", "joining"):
        assert [tasks[task].delay("k", n).get() for n in range(2)] == [0, 1]
    assert not redis_server.our_keys()


def test_chains_in_one_group_do_not_replace_each_other(site, tasks):
    step = tasks["newest_running"].si("app")
    group(step.clone() | step.clone() for _ in range(3))()
    assert len(operations.waiting(site.app, "app")) == 2


def test_a_call_that_has_replaced_another_is_kept_though_the_broker_fails(site, tasks, redis_server, monkeypatch):
    site.configure(broker_url="memory://", lockable_redis=redis_server.url)
    tasks["newest_running"].delay()
    monkeypatch.setattr("kombu.Producer.publish", Mock(side_effect=OperationalError("the broker is down")))
    new = tasks["newest_running"].delay()
    assert operations.explain(site.app, new.id).state == "queued"


def test_a_failing_backend_is_tried_once_and_only_once_the_new_call_has_its_slot(site, tasks, monkeypatch):
    def fail(*args, **kwargs):
        in_the_slot.append(operations.lane(site.app, "app").task_id)
        raise TimeoutError

    in_the_slot, old = [], [tasks["laned"].delay("app") for _ in range(3)]
    monkeypatch.setattr(site.app.backend, "store_result", fail)
    assert [tasks["newest_running"].delay("app").id] == in_the_slot
    assert [operations.explain(site.app, result.id).state for result in old] == ["replaced"] * 3


def test_a_nearly_full_redis_refuses_a_new_burst(site, tasks, redis_server):
    redis_server.redis.setrange("ballast", 20_000_000, "x")
    first = tasks["debounced"].apply_async(("old",), debounce_period=60)
    redis_server.redis.config_set("maxmemory", int(redis_server.redis.info("memory")["used_memory"] * 1.06))
    assert tasks["debounced"].delay("old").id == first.id
    with pytest.raises(RedisUnavailable, match="90%"):
        tasks["debounced"].delay("new")


def test_each_answer_to_a_second_call_is_counted(tasks, monkeypatch):
    for name in signals.__all__:  # so that the counters' receivers do not outlive this test
        monkeypatch.setattr(getattr(signals, name), "receivers", [])
    count_events(registry := CollectorRegistry())
    for task in ("debounced", "newest_running"):
        tasks[task].delay(), tasks[task].delay()
    tasks["joining"].delay(), tasks["joining"].apply_async(task_id="its own")
    for counter, task in {"debounced": "debounced", "replaced": "newest_running", "joined": "joining"}.items():
        assert registry.get_sample_value(f"celery_lockable_calls_{counter}_total", {"task": task}) == 1


@pytest.mark.parametrize("name", ["debounce_perod", "concurrency_replac", "run_limit"])
def test_a_near_miss_of_a_new_option_only_warns(site, caplog, name):
    @site.app.task(base=LockableTask, shared=False, lazy=False, **{name: 1})
    def task(doc): ...

    assert not task.delay(1).duplicate
    assert f"has the attribute {name!r}; did you mean" in caplog.text
