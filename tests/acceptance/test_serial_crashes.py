"""Serial queues through deaths, deploys and broken connections."""

import time

import pytest
from kombu import Queue

from tests.support.history import most_at_once
from tests.support.matrix import each_transport
from tests.support.site import LEASE
from tests.support.waiting import stays, wait_for


@pytest.fixture
def fill(celery_setup):
    """Queue 20 tasks, of which the fourth waits to be released."""
    celery_setup.configure(lockable_serial_queues=["ledger"])

    def fill(task):
        for number in range(20):
            script = {"hold": "end" if number == 3 else None}
            celery_setup.tasks[task].apply_async(("ledger", number), script, queue="ledger")
        return celery_setup.process(celery_setup.history.started(3).host)

    return fill


def finish(history):
    history.release("end")
    history.ended(19)
    return history.labels()


ONCE, REPEATED = list(range(20)), [*range(4), *range(3, 20)]


@each_transport
def test_a_killed_owners_queue_resumes_after_its_lease_without_a_task_that_was_acknowledged(celery_setup, fill):
    history = celery_setup.history
    celery_setup.start_workers(2)
    owner = fill("plain")
    stays(lambda: len(history.runs()) == 4, 0.5)
    owner.kill()
    killed = time.time()
    assert history.started(4).start - killed < LEASE + 1
    assert finish(history) == ONCE


@pytest.mark.parametrize("broker", ["rabbitmq"])
def test_a_quorum_queue_keeps_its_order_through_a_kill_and_a_deploy(celery_setup, fill):
    quorum = {"x-queue-type": "quorum"}
    celery_setup.configure(
        task_queues=[Queue("ledger", routing_key="ledger", queue_arguments=quorum)],
        task_default_queue="ledger",
        broker_transport_options={"confirm_publish": True},
    )
    history = celery_setup.history
    celery_setup.start_workers(3)
    fill("plain_late").kill()
    celery_setup.process(history.started(3, 2).host).kill("SIGTERM")
    stays(lambda: len(history.runs()) == 5, 0.5)
    assert finish(history) == REPEATED
    assert len({run.host for run in history.runs()}) == 3


@each_transport
@pytest.mark.parametrize("soft", [0, 1])
def test_a_cold_or_soft_shutdown_passes_the_queue_on_without_an_overlap(celery_setup, fill, soft):
    history = celery_setup.history
    celery_setup.start_workers(2, worker_soft_shutdown_timeout=soft)
    owner = fill("plain_late")
    # Celery cancels only the tasks that it knows to have started.
    inspect = celery_setup.app.control.inspect([owner.name], limit=1, timeout=30)
    wait_for(lambda: "end" in str([task["kwargs"] for task in inspect.active()[owner.name]]))
    owner.stop_coldly()
    owner.wait()
    history.started(3, 2)
    assert finish(history) == REPEATED
    assert most_at_once(history.runs()) == 1  # a terminated body still records its end


@each_transport
@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_broker_reconnect_mid_task_causes_no_overlap_or_repeat(celery_setup, fill, proxy_to, pool):
    history, proxy = celery_setup.history, proxy_to(celery_setup.broker.container)
    owner = celery_setup.start_worker(pool=pool, broker_url=proxy.url, lockable_redis=celery_setup.redis.url)
    fill("plain_late")
    celery_setup.start_worker()
    proxy.drop_connections()
    owner.wait_for_log("Connected to", 2)
    stays(lambda: len(history.runs()) == 4, 1)
    assert finish(history) == ONCE and most_at_once(history.runs()) == 1


def test_a_task_that_outlasts_the_visibility_timeout_runs_once(celery_setup, fill):
    celery_setup.configure(broker_transport_options={"visibility_timeout": 1})
    celery_setup.start_worker()
    fill("plain_late")
    stays(lambda: len(celery_setup.history.runs()) == 4, LEASE + 1.5)
    celery_setup.start_worker()  # a starting worker restores what is overdue
    stays(lambda: celery_setup.redis.redis.llen("ledger") == 16, 1)
    assert finish(celery_setup.history) == ONCE


@each_transport
@pytest.mark.parametrize("fault", ["frozen", "cut off"])
def test_an_owner_that_lost_its_lease_starts_nothing_when_it_comes_back(celery_setup, fill, proxy_to, fault):
    history, proxy = celery_setup.history, proxy_to(celery_setup.redis)
    owner = celery_setup.start_worker(lockable_redis=proxy.url)
    fill("plain")
    celery_setup.tasks["plain"].apply_async(("ledger", "last"), {"hold": "never"}, queue="ledger")
    celery_setup.tasks["plain"].apply_async(("ledger", "behind"), queue="ledger")
    heir = celery_setup.start_worker()
    owner.freeze() if fault == "frozen" else proxy.cut()
    wait_for(lambda: "Took the serial queue" in heir.logs())
    history.release("end")
    history.started("last")
    owner.thaw()
    proxy.mend()
    history.ended(3)
    owner.wait_for_log("Lost the lease on serial queue 'ledger'")
    stays(lambda: history.labels() == [*ONCE, "last"], 1)
    assert {run.host for run in history.runs()[4:]} == {heir.name}


@each_transport
def test_a_countdown_survives_its_owners_death_and_runs_once(celery_setup, fill):
    history = celery_setup.history
    celery_setup.start_workers(2)
    celery_setup.tasks["plain"].apply_async(("ledger", "later"), queue="ledger", countdown=4)
    fill("plain_late").kill()
    finish(history)
    history.ended("later")
    stays(lambda: len(history.runs("later")) == 1, 0.5)


def test_a_cold_shutdown_that_hangs_on_another_task_does_not_hold_up_a_queue_or_a_lane(celery_setup, fill):
    tasks, history = celery_setup.tasks, celery_setup.history
    owner = celery_setup.start_worker()
    tasks["plain"].delay("stubborn", hold="never", stubborn=True)
    history.started("stubborn")
    fill("plain_late")
    waiting = tasks["laned"].delay("lane")
    wait_for(lambda: not celery_setup.redis.redis.llen("celery"))
    heir = celery_setup.start_worker()
    owner.stop_coldly()
    assert history.started(3, 2).host == heir.name
    assert waiting.get(30) == "lane"


@pytest.mark.parametrize("pool", ["gevent", "solo"])
def test_a_cold_shutdown_of_an_in_process_pool_does_not_lose_the_running_task(celery_setup, fill, pool):
    owner = celery_setup.start_worker(pool=pool)
    fill("plain_late")
    owner.stop_coldly()  # which the solo pool survives before Celery 5.7
    celery_setup.start_worker()
    celery_setup.history.started(3, 2)
    assert finish(celery_setup.history) == REPEATED


SLOW_RETRY = """
import time
from celery import signals
from tests.support.worker_app import app

@signals.before_task_publish.connect
def stall(**_):
    print("sending the retry")
    time.sleep(600)
"""


def test_a_cold_shutdown_that_breaks_into_a_retry_does_not_lose_the_call(celery_setup):
    (celery_setup.directory / "slow_retry.py").write_text(SLOW_RETRY)
    worker = celery_setup.start_worker(app="slow_retry", pool="solo")
    result = celery_setup.tasks["laned_late"].delay(then=["retry"])
    worker.wait_for_log("sending the retry")
    worker.stop_coldly()
    celery_setup.start_worker()
    assert result.get(30) == "k"


SLOW_START = """
import time
from celery.app import trace
from celery_lockable.worker import submission
from tests.support.worker_app import app

def stall(*args, **kwargs):
    print("about to run")
    while True:  # a signal that comes just before a sleep is handled only after it
        time.sleep(0.05)

{step} = stall
"""


@pytest.mark.parametrize("step", ["submission.run_traced", "trace.Context"])
def test_a_cold_shutdown_that_breaks_in_just_before_the_body_does_not_lose_the_call(celery_setup, step):
    celery_setup.configure(lockable_serial_queues=["ledger"])
    (celery_setup.directory / "slow_start.py").write_text(SLOW_START.format(step=step))
    worker = celery_setup.start_worker(app="slow_start", pool="solo")
    celery_setup.tasks["plain_late"].apply_async(queue="ledger")
    worker.wait_for_log("about to run")
    worker.stop_coldly()
    celery_setup.start_worker()
    celery_setup.history.ended(count=1)
    assert celery_setup.history.labels() == ["k"]


HANGING = """
import time
from celery.worker.control import control_command
from tests.support.worker_app import app

app.conf.lockable_serial_queues = []
app.tasks["job"].is_locked()  # reads the settings too early
app.conf.lockable_serial_queues = ["ledger"]

@control_command()
def hang(state):
    print("hanging")
    time.sleep(600)
"""


def test_a_worker_whose_loop_hangs_gives_up_its_queue_and_its_waiting_calls(celery_setup, fill):
    (celery_setup.directory / "hanging.py").write_text(HANGING)
    task = celery_setup.tasks["finished"]
    worker = celery_setup.start_worker(app="hanging")
    worker.wait_for_log(f"[{task.apply_async(countdown=600).id}] received")
    worker.wait_for_log("Took the serial queue")
    celery_setup.app.control.broadcast("hang")
    worker.wait_for_log("hanging\n")
    heir = celery_setup.start_worker()
    assert fill("plain") is heir
    wait_for(lambda: not task.is_locked())
