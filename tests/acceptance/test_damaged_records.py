"""Something has overwritten a record or a message in Redis. Only that call may suffer, and it must show."""

import pytest
from celery import states

from celery_lockable import operations, runtime
from tests.support.waiting import wait_for


@pytest.fixture
def base(celery_setup):
    return runtime.store_for(celery_setup.app).keys.scheduler


def test_a_call_whose_message_cannot_be_read_fails_and_its_lane_goes_on(celery_setup, base):
    redis = celery_setup.redis.redis
    _, damaged, last = (celery_setup.tasks["laned"].delay("lane", number) for number in range(3))
    redis.hset(f"{base}messages", redis.hget(f"{base}ids", damaged.id), "nonsense")
    celery_setup.start_worker(pool="threads")
    assert last.get(30) == 2 and damaged.state == states.FAILURE


def test_a_running_call_whose_group_is_damaged_stops_no_other_queue(celery_setup, base):
    task, redis = celery_setup.tasks["laned"], celery_setup.redis.redis
    celery_setup.start_worker("-Q", "celery,other", pool="threads")
    task.delay("damaged", hold="end")
    celery_setup.history.started("damaged")
    redis.hset(f"{base}groups", *redis.hkeys(f"{base}groups"), "nonsense")
    celery_setup.history.release("end")
    wait_for(lambda: any(name.startswith(b"reports:") for name in redis.hkeys(f"{base}set-aside")))
    results = [task.apply_async(("sound", number), queue="other") for number in range(2)]
    assert [result.get(30) for result in results] == [0, 1]
    assert "set aside" in str(operations.check(celery_setup.app))
