"""The threads that do a worker's blocking work."""

import random
import threading
from functools import partial

from celery_lockable.background.blocking_calls import Runner
from tests.support.waiting import wait_for


def test_one_thread_does_the_work_in_order_and_outlives_an_error(caplog):
    runner, done = Runner(), []
    for work in (partial(done.append, 1), partial(int, "x"), partial(done.append, 2)):
        runner.submit(work)
    wait_for(lambda: done == [1, 2])
    assert caplog.text.count("unexpected error") == 1


def test_threads_start_on_need_up_to_the_most_and_end_when_idle():
    runner, go_on, at_work = Runner(most_threads=3, idle_seconds=0.05), threading.Event(), []
    for number in range(5):
        assert runner.is_backed_up == (number > 3)
        runner.submit(lambda: (at_work.append(threading.current_thread()), go_on.wait()))
    wait_for(lambda: len(at_work) == 3)
    go_on.set()
    wait_for(lambda: len(at_work) == 5 and not any(thread.is_alive() for thread in at_work))
    assert len(set(at_work)) == 3


def test_no_work_is_left_lying_as_threads_come_and_go():
    chance, runner, finished = random.Random(1), Runner(most_threads=2, idle_seconds=0.0005), threading.Semaphore(0)
    for _ in range(300):
        for _ in range(count := chance.randint(1, 3)):
            runner.submit(finished.release)
        assert all(finished.acquire(timeout=30) for _ in range(count))
        threading.Event().wait(chance.random() / 1000)
