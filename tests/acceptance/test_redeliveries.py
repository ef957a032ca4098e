"""A message that comes again: whether it runs, and what its task is told."""

import json

import kombu
import pytest

from celery_lockable import TaskLocked
from tests.support.matrix import each_broker
from tests.support.waiting import wait_for

#: Tasks that report what their request says. Each ends badly unless it says "redelivered".
SUSPICIOUS = """
import os
from celery.exceptions import Reject
from celery_lockable import LockableTask
from tests.support.history import History
from tests.support.worker_app import app

def body(self, how):
    flag = self.request.delivery_info.get("redelivered")
    History(".").write(seen=[flag, self.request.get("x-delivery-count")], task=self.name)
    if not flag:
        if how == "die":
            os.kill(os.getpid(), 9)
        if how == "kill the worker":
            os.killpg(os.getpgrp(), 9)
        raise Reject(requeue=True)

late = {"bind": True, "acks_late": True, "reject_on_worker_lost": True}
app.task(name="suspicious plain", **late)(body)
app.task(name="suspicious laned", base=LockableTask, concurrency_key="lane", **late)(body)
"""


def seen_by(celery_setup, task):
    return [event["seen"] for event in celery_setup.history.events("seen") if event["task"] == task]


@pytest.mark.parametrize("broker", ["redis", "rabbitmq", "quorum"])
def test_a_lanes_call_is_told_of_a_redelivery_as_a_plain_one_is(celery_setup):
    (celery_setup.directory / "suspicious.py").write_text(SUSPICIOUS)
    celery_setup.start_worker(app="suspicious")
    for how in ("requeue", "die"):
        for task in ("suspicious plain", "suspicious laned"):
            celery_setup.app.send_task(task, (how,)).get(20)
    assert len(seen_by(celery_setup, "suspicious plain")) == 4
    assert seen_by(celery_setup, "suspicious laned") == seen_by(celery_setup, "suspicious plain")


def test_a_lanes_call_is_told_that_it_is_redelivered_after_its_workers_death(celery_setup):
    (celery_setup.directory / "suspicious.py").write_text(SUSPICIOUS)
    result = celery_setup.app.send_task("suspicious laned", ("kill the worker",))
    celery_setup.start_worker(app="suspicious", wait=False).wait()
    celery_setup.start_worker(app="suspicious")
    result.get(20)
    assert [bool(flag) for flag, _ in seen_by(celery_setup, "suspicious laned")] == [False, True]


@pytest.mark.parametrize("broker", ["rabbitmq"])
def test_duplicates_that_a_stopping_worker_had_only_prefetched_are_still_duplicates(celery_setup):
    app, history = celery_setup.app, celery_setup.history
    results = [app.send_task("period", ("k", number)) for number in range(5)]
    with app.connection_for_read() as stopping:  # it fetches them and leaves, so the broker marks them as redelivered
        for _ in results:
            wait_for(lambda: stopping.default_channel.basic_get("celery"))
    celery_setup.start_worker()
    wait_for(lambda: all(result.ready() for result in results))
    assert history.labels(key="k") == [0]
    assert all(isinstance(result.result, TaskLocked) for result in results[1:])


@each_broker
@pytest.mark.parametrize("mode", ["period", "finished"])
def test_a_plain_message_that_a_worker_accepted_runs_though_its_lock_has_passed_to_another(celery_setup, mode):
    app, task, history = celery_setup.app, celery_setup.tasks["job"], celery_setup.history
    worker = celery_setup.start_worker(concurrency=1)
    app.send_task("plain", ("blocker",), {"hold": "end"})
    accepted = app.send_task("job", ("k", "accepted"), lock=600, lock_until=mode)
    worker.wait_for_log(f"[{accepted.id}] received")
    history.started("blocker")
    worker.kill("SIGTERM")
    worker.wait_for_log("Warm shutdown")
    history.release("end")
    worker.wait()
    assert task.unlock("k")
    other = task.apply_async(("k", "other"), lock=600, lock_until=mode)
    celery_setup.start_worker()
    assert [accepted.get(30), other.get(30)] == ["accepted", "other"]
    task.unlock("k")
    celery_setup.no_keys_left()


def test_a_copy_that_the_broker_does_not_mark_runs_when_the_first_delivery_has_died(celery_setup):
    redis, history = celery_setup.redis.redis, celery_setup.history
    result = celery_setup.app.send_task("job_late", (), {"hold": "end"}, lock=600)
    copy = json.loads(redis.lindex("celery", 0))
    worker = celery_setup.start_worker()
    history.started("k")
    worker.kill()
    history.release("end")
    redis.lpush("celery", json.dumps(copy))
    celery_setup.start_worker()
    assert result.get(30) == "k"


class DeadLetters:
    """The queue "work", whose rejected messages go to the queue "dead"."""

    def __init__(self, celery_setup):
        arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
        queue_type = {"x-queue-type": celery_setup.app.conf.task_default_queue_type}
        work = kombu.Queue("work", kombu.Exchange("work"), "work", queue_arguments=arguments | queue_type)
        celery_setup.configure(task_queues=[work], task_default_queue="work")
        celery_setup.queues.add("dead")
        self.connection = celery_setup.app.connection_for_write()
        self.queue = kombu.Queue("dead")(self.connection.default_channel)
        self.queue.declare()

    def count(self):
        return self.queue.queue_declare(passive=True).message_count

    def send_one_back(self):
        """As a shovel would."""
        channel = self.connection.default_channel
        channel.basic_publish(wait_for(lambda: channel.basic_get("dead", no_ack=True)), routing_key="work")


@pytest.fixture
def dead_letters(celery_setup):
    letters = DeadLetters(celery_setup)
    yield letters
    letters.connection.release()


@pytest.mark.parametrize("broker", ["rabbitmq", "quorum"])
def test_every_rejected_call_of_a_lane_is_dead_lettered(celery_setup, dead_letters):
    for number in range(18):
        celery_setup.tasks["laned_late"].delay("lane", number, then=["reject"])
    celery_setup.start_worker()
    celery_setup.history.ended(count=18)
    wait_for(lambda: dead_letters.count() == 18, 10, what="18 dead letters")


@pytest.mark.parametrize("broker", ["rabbitmq4"])
def test_a_dead_letter_that_is_sent_back_runs_again(celery_setup, dead_letters):
    celery_setup.configure(lockable_lease=30)
    celery_setup.start_worker()
    for task in ("laned_late", "finished_late"):
        celery_setup.tasks[task].delay(task, then=["reject", "reject"])
        dead_letters.send_one_back()
        dead_letters.send_one_back()
        celery_setup.history.ended(task, count=3, timeout=20)
    assert dead_letters.count() == 0
