"""Our threads, in a process that gevent has patched."""

import subprocess
import sys

from celery_lockable.store import native
from tests.support.waiting import wait_for

EXITING = """
from gevent import monkey
monkey.patch_all()
import os, time
from celery_lockable.store import native

class SlowToExit:
    def __del__(self, sleep=monkey.get_original("time", "sleep")):
        sleep(0.5)

def work():
    started.ring()
    for _ in range(30):
        time.sleep(0.01)
    os.write(1, b"at rest")
    native.sleep(600)

started, slow = native.Alarm(), SlowToExit()
native.start_thread(work)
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

    native.start_thread(work)
    wait_for(lambda: len(tries) == 3)
    assert caplog.text.count("met an unexpected error") == 2
