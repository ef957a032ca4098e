"""Serial queues, lanes and task locks on RabbitMQ 4, through a deploy, a death and a restart of the broker."""

import pytest

from tests.support.history import most_at_once
from tests.support.rabbit import quorum_queue
from tests.support.waiting import stays

KEYS = ("ledger", "lane")


@pytest.fixture
def busy(celery_setup, broker):
    """One worker, which runs the holder of a task lock, and the fourth of ten calls of a serial queue and a lane."""
    celery_setup.configure(lockable_serial_queues=["ledger"], broker_transport_options={"confirm_publish": True})
    if broker == "quorum":
        celery_setup.configure(task_queues=[quorum_queue("celery"), quorum_queue("ledger")])
    tasks, history = celery_setup.tasks, celery_setup.history
    worker = celery_setup.start_worker(concurrency=4)
    tasks["finished_late"].delay("lock", hold="end")
    for number in range(10):
        script = {"hold": "end" if number == 3 else None}
        tasks["plain_late"].apply_async(("ledger", f"ledger {number}"), script, queue="ledger")
        tasks["laned_late"].delay("lane", f"lane {number}", **script)
    for label in ("lock", "ledger 3", "lane 3"):
        history.started(label)
    return worker


def finish(setup):
    """Let everything run, and return the numbers of the serial queue's runs and of the lane's."""
    history = setup.history
    history.release("end")
    for label in ("lock", "ledger 9", "lane 9"):
        history.ended(label)
    for key in ("lock", *KEYS):
        assert most_at_once([run for run in history.runs(key=key) if run.end]) == 1
    return [[int(label.split()[1]) for label in history.labels(key=key)] for key in KEYS]


@pytest.mark.parametrize("broker", ["rabbitmq4", "quorum", "tls"])
def test_a_deploy_repeats_nothing_and_keeps_the_order(celery_setup, busy):
    heir = celery_setup.start_worker(concurrency=4)
    busy.kill("SIGTERM")
    busy.wait_for_log("Warm shutdown")
    assert celery_setup.tasks["finished_late"].delay("lock").duplicate
    assert finish(celery_setup) == [list(range(10))] * 2
    assert celery_setup.history.runs("ledger 9")[0].host == heir.name and len(celery_setup.history.runs("lock")) == 1


@pytest.mark.parametrize("broker", ["quorum"])
def test_a_workers_death_repeats_only_the_interrupted_calls(celery_setup, busy):
    celery_setup.start_worker(concurrency=4)
    busy.teardown()
    for label in ("lock", "ledger 3", "lane 3"):
        celery_setup.history.started(label, 2)
    assert finish(celery_setup) == [[*range(4), *range(3, 10)]] * 2


@pytest.mark.parametrize("broker", ["quorum", "tls"])
def test_a_restart_of_the_broker_loses_nothing_and_overlaps_nothing(celery_setup, busy):
    rabbit, history = celery_setup.broker.container, celery_setup.history
    other = celery_setup.start_worker(concurrency=4)
    rabbit.stop()
    rabbit.start()
    for worker in (busy, other):
        worker.wait_for_log("Connected to", 2)
    stays(lambda: len(history.runs()) == 9, 1)
    assert finish(celery_setup) == [list(range(10))] * 2
    assert len(history.runs("lock")) == 1


@pytest.mark.parametrize("broker", ["quorum"])
def test_a_serial_task_that_outlasts_the_consumer_timeout_runs_once(celery_setup):
    queue = quorum_queue("ledger", {"x-consumer-timeout": 500, "x-delivery-limit": 2})
    celery_setup.configure(lockable_serial_queues=["ledger"], task_queues=[queue], task_default_queue="ledger")
    history, worker = celery_setup.history, celery_setup.start_worker()
    for number in range(3):
        celery_setup.tasks["plain_late"].delay("ledger", number, hold="end")
    worker.wait_for_log("can be read again", 2)
    history.release("end")
    history.ended(2)
    assert history.labels() == [0, 1, 2] and "timed out" in worker.logs()
