"""A call that has waited reaches the workers that its message would have reached."""

import uuid

import pytest
from kombu import Exchange, Queue, binding

from celery_lockable import operations
from tests.support.history import most_at_once
from tests.support.matrix import each_transport
from tests.support.rabbit import QUORUM
from tests.support.site import LEASE
from tests.support.sqs import SqsServer
from tests.support.waiting import stays
from tests.support.watched_tasks import count_messages, watched


@pytest.fixture
def site(celery_setup):
    return watched(celery_setup)


def test_workers_serve_a_caller_that_has_another_url_for_their_broker(site):
    tasks, workers_url = site.tasks, site.redis.url
    site.configure(broker_url=workers_url.replace("127.0.0.1", "localhost"), lockable_redis=site.redis.url)
    first = site.start_worker(broker_url=workers_url)
    assert tasks["job"].apply_async(("burst",), debounce_period=0.01).get(30) == "burst"
    operations.pause(site.app, lane="lane")
    results = [tasks["laned"].delay("lane", number) for number in range(3)]
    first.kill()  # the next worker gets no message with that URL
    site.start_worker(broker_url=workers_url)
    operations.resume(site.app, lane="lane")
    assert [result.get(20) for result in results] == site.history.labels(key="lane") == [0, 1, 2]


@each_transport
def test_calls_whose_queue_is_not_certain_go_through_the_broker_and_keep_their_limits(site):
    tasks, history, route = site.tasks, site.history, {"queue": "orders", "routing_key": "order.new"}
    queues = [Queue("celery"), Queue("orders", Exchange("orders", "topic"), "order.#")]
    site.configure(task_queues=queues)
    site.start_worker("-Q", "celery")
    worker = site.start_worker("-Q", "orders", concurrency=4)
    calls = [tasks["laned"].si("lane", n, then=["retry"] if n == 1 else []) for n in range(4)]
    calls += [tasks["limited"].si(["semaphore s 2"], "permits", n, seconds=0.1) for n in range(10, 16)]
    calls += [tasks["limited"].si(["rate r 20/s"], "rate", n) for n in range(20, 26)]
    results = [call.apply_async(**route) for call in calls]
    assert [result.get(30) for result in results] == [*range(4), *range(10, 16), *range(20, 26)]
    assert history.labels(key="lane") == [0, 1, 1, 2, 3] and most_at_once(history.runs(key="permits")) <= 2
    assert [run.host for run in history.runs()] == [worker.name] * 17
    site.no_keys_left()


def test_a_purged_message_is_made_up_for_under_any_limit_and_by_any_route(site):
    queues = [Queue("celery"), Queue("orders", Exchange("orders", "topic"), "order.#")]
    site.configure(task_queues=queues, lockable_queued_period=1)
    results = []
    for number, route in enumerate([{}, {"queue": "orders", "routing_key": "order.new"}]):
        for limits in ([], [f"lock {number}"], [f"rate {number} 1/s"]):
            results.append(site.tasks["limited_in_order"].apply_async((limits, len(results)), **route))
    assert site.app.control.purge() == 6
    site.start_worker()
    assert [result.get(30) for result in results] == sorted(site.history.labels()) == list(range(6))


@each_transport
def test_a_queue_that_is_declared_with_bindings_gets_no_copies_behind_its_backlog(site):
    exchange = Exchange("bound")
    site.configure(task_queues=[Queue("bound", [binding(exchange, key) for key in "ab"])], task_default_queue="bound")
    tasks, history, route = site.tasks, site.history, {"exchange": "bound", "routing_key": "b"}
    site.start_worker(concurrency=1, worker_prefetch_multiplier=1)
    for _ in range(3):
        tasks["plain"].apply_async(("backlog",), {"hold": "end"}, **route)
    history.started("backlog")
    results = [tasks["laned"].apply_async((lane, number), **route) for number in range(2) for lane in "abc"]
    stays(lambda: count_messages(site, "bound") <= 2 + 3, 2 * LEASE)
    history.release("end")
    assert [result.get(30) for result in results] == [0, 0, 0, 1, 1, 1]
    assert len(history.runs()) == 9


@pytest.mark.parametrize("broker", ["quorum"])
def test_a_call_that_rabbitmq_has_delayed_does_not_wait_again_when_it_is_requeued(site):
    queue = Queue("later", Exchange("later", "topic"), "later", queue_arguments=QUORUM)
    site.configure(task_queues=[queue], task_default_queue="later", task_default_routing_key="later")
    site.configure(task_default_exchange="later", task_default_exchange_type="topic")
    tasks, history, script = site.tasks, site.history, {"then": ["requeue"]}
    site.start_worker()
    results = [
        tasks["laned_late"].apply_async(("delayed",), script, countdown=6),
        tasks["retries_later"].delay("retried", 6, **script),
        tasks["laned"].delay("retried", "behind"),
    ]
    assert [result.get(30) for result in results] == ["delayed", "retried", "behind"]
    assert history.labels(key="retried") == ["retried", "retried", "behind"]
    for first, second in map(history.runs, ("delayed", "retried")):
        assert second.start - first.end < 5
    with site.app.connection_for_read() as broker:  # it raises unless Celery has set up its delayed delivery
        broker.default_channel.queue_declare("celery_delayed_2", passive=True)


def test_sqs_dropping_messages_by_their_deduplication_id_stalls_no_lane(site, tmp_path):
    options = {"region": "us-east-1", "wait_time_seconds": 1, "polling_interval": 0.05}
    server = SqsServer(tmp_path / "sqs")
    try:
        site.configure(broker_url=server.url, broker_transport_options=options, task_default_queue="jobs.fifo")
        site.configure(lockable_redis=site.redis.url)
        calls = [site.tasks["laned_late"].si("lane", n, then=["retry", "requeue"] if n else []) for n in range(3)]
        results = [call.apply_async(MessageGroupId="g", MessageDeduplicationId=uuid.uuid4().hex) for call in calls]
        site.start_worker()
        assert [result.get(60) for result in results] == [0, 1, 2]
        assert site.history.labels() == [0, 1, 1, 1, 2, 2, 2]
    finally:
        server.teardown()
