"""Our threads, in a process that gevent has patched."""

import subprocess
import sys

from celery_lockable import threads
from tests.support.waiting import wait_for

EXITING = """
from gevent import monkey
monkey.patch_all()
import os, time
from celery_lockable import threads

class SlowToExit:
    def __del__(self, sleep=monkey.get_original("time", "sleep")):
        sleep(0.5)

def work():
    started.ring()
    for _ in range(30):
        time.sleep(0.01)
    os.write(1, b"at rest")
    threads.sleep(600)

started, slow = threads.Alarm(), SlowToExit()
threads.start(threads.Role.CLOCK, work)
started.wait(60)
"""


def test_exiting_waits_for_a_thread_to_leave_gevents_hub():
    process = subprocess.run([sys.executable, "-c", EXITING], capture_output=True, timeout=60, check=False)
    assert (process.returncode, process.stdout) == (0, b"at rest"), process.stderr


def test_a_thread_that_meets_an_error_logs_it_and_starts_over(caplog):
    tries = []

    def work():
        tries.append(1)
        if len(tries) < 3:
            raise KeyError("surprise")

    threads.start(threads.Role.CLOCK, work)
    wait_for(lambda: len(tries) == 3)
    assert caplog.text.count("met an unexpected error") == 2


LOGGING = """
from gevent import monkey
monkey.patch_all()
import gevent, logging, os, sys, time
from celery_lockable import signals
from celery_lockable import threads
from celery_lockable.store import renewer
from celery_lockable.store.lease import Lease

logging.basicConfig(stream=sys.stdout, format="%(message).4s")
signals.lease_lost.connect(lambda **_: logging.error("sent"), weak=False)
leases, finished = renewer.LeaseRenewer(None), []
sys.setswitchinterval(1e-6)  # so that threads are interrupted under any lock that they take

def work(sleep):
    gevent.sleep(0)  # as a socket would, this gives the thread a hub
    for _ in range(300):
        leases.report_lost(Lease("lock", "k", (), "", 1))
        sleep(0.0005)
    finished.append(1)

for _ in range(2):
    threads.start(threads.Role.CLOCK, lambda: work(threads.sleep))
    gevent.spawn(work, gevent.sleep)
while len(finished) < 4:
    time.sleep(0.05)
time.sleep(0.05)
"""


def test_our_threads_and_greenlets_can_log_at_once():
    """gevent's locks can lose a waiter when threads share them, and every log handler has one."""
    process = subprocess.run([sys.executable, "-c", LOGGING], capture_output=True, timeout=30, check=False)
    assert sorted(process.stdout.split()) == [b"Lost"] * 1200 + [b"sent"] * 1200, process.stderr


#: A greenlet keeps logging's module lock while our thread does each thing that has needed it.
MODULE_LOCK = """
from gevent import monkey
monkey.patch_all()
import logging, sys, time
from celery_lockable import threads

logging.basicConfig(stream=sys.stdout, format="%(message)s")
go, done = threads.Alarm(), []

def work():
    go.wait(60)
    for logger in loggers:
        logger.debug("hidden"), logger.info("shown")
    threads.start(threads.Role.CLOCK, lambda: done.append(True))

threads.start(threads.Role.CLOCK, work)
loggers = [logging.getLogger(name) for name in ("celery_lockable.threads", "celery_lockable.late", "redis")]
logging.root.setLevel(logging.INFO)  # which makes every logger look its level up again
with logging._lock:
    go.ring()
    deadline = time.monotonic() + 15
    while not done and time.monotonic() < deadline:
        time.sleep(0.01)
    print("finished" if done else "stuck")
time.sleep(0.05)
"""


def test_our_threads_never_wait_for_loggings_module_lock():
    process = subprocess.run([sys.executable, "-c", MODULE_LOCK], capture_output=True, timeout=60, check=False)
    assert sorted(process.stdout.split()) == [b"finished"] + [b"shown"] * 3, process.stderr
