"""Whoever dies, at whichever step, the lane moves again with no call lost and none run twice."""

import time

import pytest
from celery.exceptions import WorkerLostError

from celery_lockable import operations
from tests.support.matrix import each_transport
from tests.support.proxy import Proxy
from tests.support.site import LEASE
from tests.support.waiting import stays, wait_for

#: A worker that is killed as it is about to run the ``nth`` script of one name.
DYING_WORKER = """
import itertools, os
from redis.connection import AbstractConnection
from celery_lockable.store.scripts import script
from tests.support.worker_app import app

count, send, worker = itertools.count(1), AbstractConnection.send_packed_command, os.getpid()

def or_die(self, command, *args, **kwargs):
    if any(form in b"".join(command) for form in script({script!r})) and next(count) == {nth}:
        os.killpg(worker, 9)
    return send(self, command, *args, **kwargs)

AbstractConnection.send_packed_command = or_die
"""

DIES_BEFORE_AN_ACK = """
import os, kombu.message
from tests.support.worker_app import app

kombu.message.Message.ack = lambda *args, **kwargs: os.killpg(0, 9)
"""


def start_dying_worker(celery_setup, script, nth=1):
    (celery_setup.directory / "dying.py").write_text(DYING_WORKER.format(script=script, nth=nth))
    celery_setup.start_worker(app="dying", wait=False).wait()


@pytest.mark.parametrize("nth", [1, 2, 3, 9])
def test_a_worker_killed_at_any_step_loses_and_repeats_nothing(celery_setup, nth):
    count = 12
    results = [celery_setup.tasks["laned_late"].delay("lane", number) for number in range(count)]
    start_dying_worker(celery_setup, "scheduler/step", nth)
    celery_setup.start_worker()
    assert [result.get(30) for result in results] == list(range(count))
    celery_setup.no_keys_left()
    assert celery_setup.history.labels() == list(range(count))


def test_a_worker_killed_as_it_moves_a_plain_message_into_the_lane_does_not_double_it(celery_setup):
    celery_setup.configure(broker_transport_options={"visibility_timeout": 0.1})
    result = celery_setup.app.send_task("laned")
    (celery_setup.directory / "dying.py").write_text(DIES_BEFORE_AN_ACK)
    celery_setup.start_worker(app="dying", wait=False).wait()
    worker = celery_setup.start_worker()
    assert result.get(30) == "k"
    celery_setup.no_keys_left()
    assert celery_setup.history.labels() == ["k"] and not celery_setup.redis.redis.exists("unacked"), worker.logs()


@pytest.mark.parametrize("late", ["the original", "the copy"])
def test_a_delayed_call_that_two_workers_hold_runs_once_however_late_one_of_them_is(celery_setup, late):
    celery_setup.configure(broker_transport_options={"visibility_timeout": 1})
    first = celery_setup.start_worker(pool="solo")
    result = celery_setup.tasks["laned"].apply_async(("lane", "once"), countdown=6)
    first.wait_for_log(f"[{result.id}] received")
    first.freeze()
    time.sleep(1.1)
    second = celery_setup.start_worker(pool="solo")  # a starting worker restores what is overdue
    second.wait_for_log(f"[{result.id}] received")
    if late == "the copy":
        second.freeze(), first.thaw()
    assert result.get(30) == "once"
    time.sleep(2 * LEASE)
    first.thaw(), second.thaw()
    wait_for(lambda: "Discarded a copy" in first.logs() + second.logs())
    stays(lambda: celery_setup.history.labels() == ["once"], 1)


def test_a_caller_killed_between_the_lane_and_the_broker_has_its_call_sent(celery_setup):
    script = """if True:
        import os, kombu
        from tests.support.worker_app import app
        kombu.Producer.publish = lambda *args, **kwargs: os.kill(os.getpid(), 9)
        app.tasks["laned"].delay("lane", 0)
    """
    celery_setup.start_worker()
    celery_setup.spawn("producer", "-c", script).wait()
    died = time.time()
    celery_setup.tasks["laned"].delay("lane", 1).get(30)
    assert celery_setup.history.labels() == [0, 1]
    assert celery_setup.history.runs(0)[0].start - died < 2 * LEASE


def test_an_interrupted_call_fails_unless_it_is_acks_late_and_its_old_copy_never_runs(celery_setup):
    tasks, history = celery_setup.tasks, celery_setup.history
    first = celery_setup.start_worker()
    early, late = tasks["laned"].delay("a", "early", hold="end"), tasks["laned_late"].delay("b", "late", hold="end")
    behind = [tasks["laned"].delay(key, f"behind {key}") for key in "ab"]
    history.started("early"), history.started("late")
    celery_setup.start_worker()
    first.kill()
    died = time.time()
    assert history.started("late", 2).start - died < 2 * LEASE
    history.release("end")
    with pytest.raises(WorkerLostError):
        early.get(30)
    assert [result.get(30) for result in (late, *behind)] == ["late", "behind a", "behind b"]
    celery_setup.no_keys_left()

    celery_setup.start_worker(broker_transport_options={"visibility_timeout": 0.1})
    celery_setup.processes[1].kill()
    wait_for(lambda: not celery_setup.redis.redis.exists("celery", "unacked"))
    stays(lambda: len(history.runs()) == 5, 1)


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_an_early_ack_call_runs_once_if_its_worker_was_cut_off_before_it_could_start_it(celery_setup, pool, request):
    proxy = Proxy(celery_setup.redis)
    request.addfinalizer(proxy.teardown)
    proxy.cut_after(b'"messages":[{')  # the step that names the call's message
    celery_setup.start_worker(pool=pool, lockable_redis=proxy.url)
    result = celery_setup.tasks["laned"].delay("lane", "cut off")
    wait_for(proxy.is_cut)
    celery_setup.tasks["laned"].delay("lane", "passes", hold="end")
    last = celery_setup.tasks["laned"].delay("lane", "last")
    celery_setup.start_worker().wait_for_log("died, so the call has failed")
    celery_setup.history.started("passes")
    proxy.mend()
    wait_for(lambda: [call.task_id for call in operations.waiting(celery_setup.app, "lane")] == [result.id, last.id])
    celery_setup.history.release("end")
    assert last.get(30) == "last" and celery_setup.app.AsyncResult(result.id).state == "SUCCESS"
    celery_setup.no_keys_left()
    assert celery_setup.history.labels() == ["passes", "cut off", "last"]


def test_a_purged_call_is_sent_again(celery_setup):
    results = [celery_setup.tasks["laned"].delay("lane", number) for number in range(3)]
    assert celery_setup.app.control.purge() == 1
    celery_setup.start_worker()
    assert [result.get(30) for result in results] == [0, 1, 2]


@each_transport
def test_calls_behind_a_backlog_are_not_sent_again(celery_setup):
    celery_setup.configure(lockable_lease=0.5)
    tasks, history = celery_setup.tasks, celery_setup.history
    celery_setup.start_worker(concurrency=1, worker_prefetch_multiplier=1)
    for _ in range(3):
        tasks["plain"].delay("backlog", hold="end")
    history.started("backlog")
    results = [tasks["laned"].delay(number) for number in range(100)]
    with celery_setup.app.connection_for_read() as broker:
        stays(lambda: broker.default_channel.queue_declare("celery", passive=True).message_count <= 105, 3)
    history.release("end")
    assert [result.get(30) for result in results] == list(range(100))
    assert len(history.runs()) == 103


def test_a_call_whose_message_is_lost_runs_though_its_queue_never_empties(celery_setup):
    lost = celery_setup.tasks["laned"].delay("lost")
    assert celery_setup.app.control.purge() == 1
    for number in range(400):
        celery_setup.tasks["plain"].delay(number, seconds=0.05)
    celery_setup.start_worker(concurrency=1, worker_prefetch_multiplier=1)
    assert lost.get(30) == "lost" and len(celery_setup.history.runs()) < 350


def test_another_applications_worker_on_the_same_redis_leaves_the_lane_alone(celery_setup):
    url = celery_setup.redis.url
    settings = f"broker={url[:-1] + '1'!r}, changes={{'lockable_redis': {url!r}, 'lockable_lease': 0.3}}"
    (celery_setup.directory / "other.py").write_text(f"import celery\napp = celery.Celery({settings})")
    other = celery_setup.start_worker(app="other", pool="solo")
    result = celery_setup.tasks["laned"].delay()
    stays(lambda: "unregistered" not in other.logs(), LEASE * 1.5)
    celery_setup.start_worker()
    assert result.get(30) == "k"
