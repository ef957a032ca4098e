"""Workers run the calls of a caller whose settings differ from theirs."""

import pytest
from kombu import Exchange, Queue

from celery_lockable import Lock, operations
from tests.support.waiting import wait_for


def test_a_serial_queue_runs_the_limited_calls_of_a_caller_that_lacks_the_setting(limited):
    tasks = limited.tasks
    limited.start_worker(lockable_serial_queues=["ledger"])
    results = [tasks["limited"].apply_async((["lock a"], 0), queue="ledger")]
    assert results[0].get(20) == 0
    with Lock("a"):
        results += [tasks["limited"].apply_async((["lock a"], number), queue="ledger") for number in (1, 2, 3)]
    assert [result.get(20) for result in results] == limited.history.labels() == [0, 1, 2, 3]
    wait_for(lambda: not any(operations.explain(limited.app, result.id) for result in results))


@pytest.fixture
def start_worker(celery_setup):
    """The caller and this worker have different URLs for one broker."""
    url = celery_setup.redis.url
    celery_setup.configure(broker_url=url.replace("127.0.0.1", "localhost"), lockable_redis=url)
    return lambda: celery_setup.start_worker(broker_url=url)


@pytest.mark.parametrize("first_is_parked", [False, True])
def test_a_lane_on_a_serial_queue_goes_on_under_another_url(celery_setup, start_worker, first_is_parked):
    site = celery_setup
    site.configure(lockable_serial_queues=["ledger"])
    if first_is_parked:
        operations.pause(site.app, lane="lane")
    results = [site.tasks["laned"].apply_async(("lane", number), queue="ledger") for number in range(3)]
    operations.resume(site.app, lane="lane")
    start_worker()
    assert [result.get(20) for result in results] == site.history.labels() == [0, 1, 2]


def test_a_burst_whose_queue_is_not_certain_runs_under_another_url(celery_setup, start_worker):
    celery_setup.configure(task_queues=[Queue("orders", Exchange("orders", "topic"), "order.#")])
    start_worker()
    route = {"queue": "orders", "routing_key": "order.new"}
    assert celery_setup.tasks["job"].apply_async(("burst",), debounce_period=0.01, **route).get(20) == "burst"
