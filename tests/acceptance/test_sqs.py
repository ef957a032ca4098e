"""Task locks and lanes with SQS as the broker. It marks no message as redelivered."""

import uuid

import pytest
from pytest_celery import CeleryTestBroker

from celery_lockable import TaskLocked
from tests.support.history import most_at_once
from tests.support.sqs import SqsServer

OPTIONS = {"region": "us-east-1", "visibility_timeout": 3, "wait_time_seconds": 1, "polling_interval": 0.05}


@pytest.fixture(scope="module")
def sqs_server(tmp_path_factory):
    server = SqsServer(tmp_path_factory.mktemp("sqs"))
    yield server
    server.teardown()


@pytest.fixture
def celery_broker(sqs_server):
    return CeleryTestBroker(sqs_server)


@pytest.fixture(autouse=True)
def own_queues(celery_setup):
    celery_setup.configure(broker_transport_options=OPTIONS | {"queue_name_prefix": uuid.uuid4().hex})


def test_task_locks_and_lanes_work(celery_setup):
    tasks, history = celery_setup.tasks, celery_setup.history
    first = tasks["finished"].delay("locked", hold="end")
    laned = [tasks["laned_late"].delay("lane", number, then=["retry"] if number == 1 else []) for number in range(4)]
    celery_setup.start_workers(2)
    history.started("locked")
    assert tasks["finished"].delay("locked").id == first.id
    with pytest.raises(TaskLocked):
        celery_setup.app.send_task("finished", ("locked",)).get(30)
    history.release("end")
    assert [result.get(60) for result in (first, *laned)] == ["locked", 0, 1, 2, 3]
    assert history.labels(key="lane") == [0, 1, 1, 2, 3] and most_at_once(history.runs(key="lane")) == 1
    celery_setup.no_keys_left()


def test_calls_whose_worker_is_killed_run_again_and_are_no_duplicates_of_themselves(celery_setup):
    app, history = celery_setup.app, celery_setup.history
    locked = app.send_task("job_late", ("locked",), {"hold": "end"}, lock=600)
    laned = [celery_setup.tasks["laned_late"].delay("lane", number, hold="end") for number in range(2)]
    worker = celery_setup.start_worker()
    history.started("locked"), history.started(0)
    worker.kill()
    history.release("end")
    celery_setup.start_worker()
    assert [result.get(30) for result in (locked, *laned)] == ["locked", 0, 1]
    assert history.labels(key="lane") == [0, 0, 1]
