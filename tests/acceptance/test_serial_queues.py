"""Serial queues in ordinary use: what reaches them, and what Celery's own tools make of them."""

import json
import time

import pytest
from celery.exceptions import NotRegistered, SoftTimeLimitExceeded, TimeLimitExceeded
from kombu import Exchange, Queue

from tests.support.history import most_at_once
from tests.support.matrix import each_transport
from tests.support.waiting import stays, wait_for


@pytest.fixture
def post(celery_setup):
    celery_setup.configure(lockable_serial_queues=["ledger"])

    def post(label, task="plain", options=None, **script):
        return celery_setup.tasks[task].apply_async(("ledger", label), script, **(options or {"queue": "ledger"}))

    return post


def test_one_task_at_a_time_on_three_workers_while_other_queues_run(celery_setup, post):
    history = celery_setup.history
    workers = celery_setup.start_workers(3)
    for number in range(50):
        post(number, hold="end" if number == 0 else None, seconds=0.005)
    history.started(0)
    assert celery_setup.tasks["plain"].delay("other").get(30) == "other"
    assert history.labels(key="ledger") == [0]
    assert celery_setup.redis.redis.llen("ledger") == 49
    history.release("end")
    history.ended(49)
    assert history.labels(key="ledger") == list(range(50)) and most_at_once(history.runs(key="ledger")) == 1
    assert {run.retries for run in history.runs()} == {0}
    for worker in workers:
        worker.kill("SIGTERM")
    assert [worker.wait() for worker in workers] == [0, 0, 0]
    assert celery_setup.redis.our_keys() == [] and not celery_setup.redis.redis.exists("unacked", "unacked_index")


@each_transport
def test_a_countdown_does_not_block_the_queue_and_a_retry_rejoins_at_the_back(celery_setup, post):
    history = celery_setup.history
    celery_setup.start_worker()
    for _ in range(20):  # more than a prefetch window
        post("far", options={"queue": "ledger", "countdown": 600})
    due = time.time() + 2
    post("soon", options={"queue": "ledger", "countdown": 2})
    post("retried", then=["retry_now"], hold="go")
    post("requeued", "plain_late", then=["requeue"])
    post("last")
    history.release("go")
    history.ended(count=6)
    assert [label for label in history.labels() if label != "soon"] == [
        "retried",
        "requeued",
        "requeued",
        "last",
        "retried",
    ]
    assert history.runs("soon")[0].start >= due and most_at_once(history.runs()) == 1


@each_transport
def test_priorities_rate_limits_and_custom_routing_hold(celery_setup, broker, post):
    queue = Queue("ledger", Exchange("money", "topic"), "book.*", queue_arguments={"x-max-priority": 9})
    celery_setup.configure(task_queues=[queue], task_default_queue="ledger")
    celery_setup.queues.add("money")
    first, second = (9, 0) if broker == "rabbitmq" else (0, 9)
    route = {"queue": "ledger", "exchange": "money", "routing_key": "book.entry"}
    for number in range(3):
        post(f"low {number}", "plain_limited", route | {"priority": second})
        post(f"high {number}", "plain", route | {"priority": first, "compression": "zlib"})
    celery_setup.start_worker()  # it has only this queue
    history = celery_setup.history
    history.ended("low 2")
    assert history.labels() == ["high 0", "high 1", "high 2", "low 0", "low 1", "low 2"]
    assert history.runs("low 2")[0].start - history.runs("high 2")[0].end > 0.15  # 5 a second


@each_transport
def test_messages_that_cannot_run_do_not_stop_the_queue(celery_setup, broker, post):
    app = celery_setup.app
    unknown = app.send_task("no.such.task", queue="ledger")
    with app.producer_or_acquire() as producer:
        for body, headers in [(b"{", {"task": "plain", "id": "x"}), (b"[]", {}), (b"[[],{},{}]", {"task": "plain"})]:
            producer.publish(
                body, routing_key="ledger", headers=headers, content_type="application/json", content_encoding="utf-8"
            )
    post("refused", options={"queue": "ledger", "serializer": "pickle"})
    if broker == "redis":
        celery_setup.redis.redis.lpush("ledger", "not a message", json.dumps({"nor": "this"}))
    last = post("last")
    celery_setup.start_worker()
    assert last.get(30) == "last" and celery_setup.history.labels() == ["last"]
    with pytest.raises(NotRegistered):
        unknown.get(30)
    assert not celery_setup.redis.redis.exists("unacked")


def test_globs_and_the_queue_options_choose_what_a_worker_serves(celery_setup):
    celery_setup.configure(lockable_serial_queues=" ledger , account.* ")
    only, without = celery_setup.start_worker("-Q", "account.7"), celery_setup.start_worker("-X", "ledger")
    celery_setup.wait_until_listening(only, without)
    served = celery_setup.app.control.inspect(limit=2, timeout=30).active_queues()
    assert {host: [queue["name"] for queue in queues] for host, queues in served.items()} == {
        only.name: ["account.7"],
        without.name: ["celery"],
    }
    for number in range(6):
        celery_setup.tasks["plain"].apply_async(("k", number), {"seconds": 0.05}, queue="account.7")
    celery_setup.history.ended(5)
    assert most_at_once(celery_setup.history.runs()) == 1
    assert celery_setup.owners() == {"account.7": only}


@each_transport
def test_add_consumer_and_cancel_consumer_move_the_queue_and_never_bypass_the_lock(celery_setup, post):
    history, control = celery_setup.history, celery_setup.app.control
    first, second = celery_setup.start_worker(), celery_setup.start_worker("-Q", "celery")
    celery_setup.wait_until_listening(first, second)

    def serves(worker):
        queues = control.inspect([worker.name], limit=1, timeout=30).active_queues()[worker.name]
        return "ledger" in [queue["name"] for queue in queues]

    for number in range(5):
        post(number, hold="end")
    history.started(0)
    control.add_consumer("ledger", destination=[second.name])
    control.cancel_consumer("ledger", destination=[first.name])
    wait_for(lambda: serves(second) and not serves(first))
    stays(lambda: len(history.runs()) == 1, 1)
    history.release("end")
    history.ended(4)
    assert [(run.label, run.host) for run in history.runs()] == [(0, first.name)] + [
        (number, second.name) for number in range(1, 5)
    ]


def test_the_lock_timeout_ends_a_hung_task_and_a_pool_that_cannot_says_so(celery_setup, post):
    celery_setup.configure(lockable_serial_lock_timeout="1", task_soft_time_limit=600)
    worker = celery_setup.start_worker(pool="threads")
    assert "The thread pool cannot enforce lockable_serial_lock_timeout" in worker.logs()
    worker.kill()
    celery_setup.start_worker()
    ordinary = celery_setup.tasks["plain"].delay("ordinary", seconds=1.5)
    hung, after = post("hung", hold="never", stubborn=True), post("after")
    assert after.get(30) == "after" and ordinary.get(30) == "ordinary"
    with pytest.raises((SoftTimeLimitExceeded, TimeLimitExceeded)):  # both fall due at once
        hung.get(30)


def test_a_testing_worker_guards_a_serial_queue(celery_setup, post):
    script = """if True:
        from celery.contrib.testing.worker import start_worker
        from tests.support.worker_app import app
        with start_worker(app, pool="threads", concurrency=3, perform_ping_check=False):
            results = [app.tasks["plain"].apply_async(("k", n), {"seconds": 0.05}, queue="ledger") for n in range(6)]
            while not results[-1].ready():
                pass
    """
    assert celery_setup.spawn("embedded", "-c", script).wait() == 0
    history = celery_setup.history
    assert history.labels() == list(range(6)) and most_at_once(history.runs()) == 1
    assert celery_setup.redis.our_keys() == []


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"broker_url": "filesystem://"}, "needs Redis or RabbitMQ as the broker, not 'filesystem'"),
        ({"broker_url": "memory://", "result_backend": None}, "found no Redis"),
        ({"task_queues": [Queue("ledger", Exchange("all", "fanout"))]}, "has a fanout exchange"),
        ({"lockable_serial_queue": ["ledger"]}, "did you mean lockable_serial_queues?"),
        ({"task_annotations": {"job": {"lock_until": "done"}}}, "task job: lock_until must be"),
    ],
)
def test_a_worker_that_cannot_guard_refuses_to_start(celery_setup, post, config, message):
    worker = celery_setup.start_worker(wait=False, **config)
    assert worker.wait() == 1
    assert message in worker.logs()
