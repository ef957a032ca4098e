"""Our threads, in a process that gevent has patched."""

import subprocess
import sys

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
