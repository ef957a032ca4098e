"""The worker's main loop hangs, while its other threads and its children go on."""

import pytest

from tests.support.history import most_at_once
from tests.support.site import LEASE
from tests.support.waiting import stays, wait_for

#: The loop stops just after the first job is given to the pool, before that job is written to a child.
HANGING = """
import time
from celery.concurrency.prefork import TaskPool
from kombu.asynchronous import get_event_loop
from tests.support.history import History
from tests.support.worker_app import app

submit, history = TaskPool.apply_async, History(".")

def submit_and_hang(self, *args, **kwargs):
    TaskPool.apply_async = submit
    get_event_loop().call_soon(hang)
    return submit(self, *args, **kwargs)

def hang():
    history.write(hung=True)
    while not history.is_released("loop"):
        time.sleep(0.05)

TaskPool.apply_async = submit_and_hang
"""


def test_a_job_on_its_way_to_a_child_keeps_its_lock_and_is_not_overlapped(celery_setup):
    task, history = celery_setup.tasks["finished"], celery_setup.history
    (celery_setup.directory / "hanging.py").write_text(HANGING)
    celery_setup.start_worker(app="hanging")
    first = task.delay("k", "first", seconds=0.5)
    wait_for(lambda: history.events("hung"))
    celery_setup.start_worker()
    assert not history.runs()
    stays(task.is_locked, 2 * LEASE + 6.5)  # the watchdog acts a lease and 6 s into a hang
    assert task.unlock()
    second = task.delay("k", "second", seconds=0.5)
    history.release("loop")
    assert [first.get(30), second.get(30)] == ["first", "second"]
    assert most_at_once(history.runs()) == 1


#: The only child is stopped, is sent a job, and dies. The broker's connection breaks before the pool hears of that.
ORPHANING = """
import os, signal, time
from celery.concurrency.prefork import TaskPool
from kombu.asynchronous import get_event_loop
from redis import ConnectionError
from tests.support.worker_app import app

submit = TaskPool.apply_async

def submit_to_a_stopped_child(self, *args, **kwargs):
    TaskPool.apply_async, child, hub = submit, self._pool._pool[0].pid, get_event_loop()
    os.kill(child, signal.SIGSTOP)
    hub.call_later(0.3, hub.call_soon, kill_and_disconnect, child)
    return submit(self, *args, **kwargs)

def kill_and_disconnect(child):
    os.kill(child, signal.SIGKILL)
    time.sleep(0.2)
    raise ConnectionError("the broker is gone")

TaskPool.apply_async = submit_to_a_stopped_child
"""


def test_a_job_that_a_dead_child_left_in_its_pipe_does_not_run_beside_its_redelivery(celery_setup):
    """Left to Celery, the child that takes its place would read that pipe, and run a job that nobody knows of."""
    celery_setup.configure(lockable_serial_queues="ledger")
    (celery_setup.directory / "orphaning.py").write_text(ORPHANING)
    celery_setup.start_worker(app="orphaning", concurrency=1)
    results = [celery_setup.tasks["plain"].apply_async((number,), queue="ledger") for number in range(2)]
    assert [result.get(30) for result in results] == [0, 1] == celery_setup.history.labels()


STUCK_IN_A_START = """
import time
from celery.worker import state
from celery_lockable.worker.delivery import Delivery
from tests.support.history import History
from tests.support.worker_app import app

def cold_shutdown(self, asked_at):
    state.should_terminate = True
    History(".").write(hung=True)
    time.sleep(600)

Delivery._is_fresh = cold_shutdown  # the signal comes just as Redis has granted the limits
"""


def test_a_cold_shutdown_that_hangs_in_the_middle_of_a_start_keeps_no_lock(celery_setup):
    (celery_setup.directory / "stuck.py").write_text(STUCK_IN_A_START)
    celery_setup.start_worker(app="stuck", pool="solo")
    task, history = celery_setup.tasks["finished"], celery_setup.history
    task.delay()
    wait_for(lambda: history.events("hung"))
    wait_for(lambda: not task.is_locked())
    assert history.runs() == []


STUCK_IN_A_FETCH = """
import time
from celery_lockable.serial.redis_transport import RedisReader
from tests.support.history import History
from tests.support.worker_app import app

def hang(self):
    History(".").write(hung=True)
    time.sleep(600)

RedisReader.take = hang
"""


def test_a_loop_that_hangs_while_it_fetches_gives_up_its_serial_queue(celery_setup):
    celery_setup.configure(lockable_serial_queues="ledger")
    (celery_setup.directory / "stuck.py").write_text(STUCK_IN_A_FETCH)
    celery_setup.start_worker(app="stuck")
    wait_for(lambda: celery_setup.history.events("hung"))
    celery_setup.start_worker()
    assert celery_setup.tasks["plain"].apply_async((7,), queue="ledger").get(30) == 7


#: The pool loses the first job, and its worker is frozen. As it wakes, the broker's connection breaks.
LOSING_A_JOB = """
import os, signal
from celery.concurrency.prefork import TaskPool
from kombu.asynchronous import get_event_loop
from redis import ConnectionError
from tests.support.history import History
from tests.support.worker_app import app

submit = TaskPool.apply_async

def submit_and_freeze(self, *args, **kwargs):
    TaskPool.apply_async = submit
    get_event_loop().call_soon(freeze_and_disconnect, self._pool._pool[0].pid)
    return submit(self, *args, **kwargs)

def freeze_and_disconnect(child):
    os.kill(child, signal.SIGKILL)
    History(".").write(hung=True)
    os.kill(os.getpid(), signal.SIGSTOP)
    raise ConnectionError("the broker is gone")

TaskPool.apply_async = submit_and_freeze
"""


def test_a_call_that_its_lane_gave_up_but_that_never_reached_a_child_still_runs(celery_setup):
    (celery_setup.directory / "losing.py").write_text(LOSING_A_JOB)
    frozen = celery_setup.start_worker(app="losing", concurrency=1)
    result = celery_setup.tasks["laned"].delay("k", "late")
    wait_for(lambda: celery_setup.history.events("hung"))
    celery_setup.start_worker()
    wait_for(lambda: celery_setup.app.AsyncResult(result.id).state == "FAILURE")
    frozen.thaw()
    celery_setup.history.ended(count=1)
    celery_setup.no_keys_left()
    assert celery_setup.history.labels() == ["late"]


#: The only child accepts a job and dies while the pool is replacing another, so its acceptance lies unread.
DYING_UNHEARD = """
import os, signal, time
from celery.concurrency.prefork import TaskPool
from kombu.asynchronous import get_event_loop
from tests.support.worker_app import app

submit = TaskPool.apply_async

def submit_to_a_stopped_child(self, *args, **kwargs):
    TaskPool.apply_async, child = submit, self._pool._pool[0]
    os.kill(child.pid, signal.SIGSTOP)
    job = submit(self, *args, **kwargs)
    get_event_loop().call_later(0.3, notice_its_death, self._pool, child, job)
    return job

def notice_its_death(pool, child, job):
    os.kill(child.pid, signal.SIGCONT)
    while child._is_alive():
        time.sleep(0.01)
    pool.on_job_process_down(job, child.pid)

TaskPool.apply_async = submit_to_a_stopped_child
"""


def test_a_job_that_killed_its_child_before_the_pool_heard_of_its_start_is_not_run_again(celery_setup):
    (celery_setup.directory / "unheard.py").write_text(DYING_UNHEARD)
    celery_setup.start_worker(app="unheard", concurrency=1)
    task = celery_setup.tasks["laned"]
    first, second = task.delay("k", "first", then=["die"]), task.delay("k", "second")
    assert second.get(30) == "second"
    assert celery_setup.history.labels() == ["first", "second"] and first.state == "FAILURE"


#: The prefetch changes just as the worker shuts down, and the broker's answer to that would never come.
UNANSWERED_PREFETCH = """
import time
from amqp import Channel
from celery import signals
from tests.support.worker_app import app

consumers = []

@signals.worker_ready.connect
def note(sender, **_):
    consumers.append(sender)

@signals.worker_shutting_down.connect
def garble(**_):
    Channel.basic_qos = lambda *args, **kwargs: time.sleep(600)
    consumers[0].qos.increment_eventually()
"""


@pytest.mark.parametrize("broker", ["rabbitmq4"])
def test_a_cold_shutdown_under_gevent_does_not_wait_to_change_the_prefetch(celery_setup):
    (celery_setup.directory / "unanswered.py").write_text(UNANSWERED_PREFETCH)
    worker = celery_setup.start_worker(app="unanswered", pool="gevent")
    assert celery_setup.tasks["finished"].delay().get(30) == "k"
    worker.stop_coldly()
    wait_for(lambda: not worker.ready())
