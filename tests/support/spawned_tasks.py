"""One task for each feature. A spawned child imports this module, and has only tasks that are declared this way.

Nothing here imports the app, as in a Django project. Callers send these tasks by name.
"""

import subprocess
import sys
import time

from celery import shared_task

from celery_lockable import Lock, RateLimit, RLock, Semaphore, current_lease, lockable_task, signals
from tests.support import scripts
from tests.support.history import History
from tests.support.waiting import wait_for

history = History(".")
signals.call_joined.connect(lambda task_id, **_: history.write(joined=task_id), weak=False)


def declare(name, decorator=lockable_task, **options):
    def work(key, label=None, hold=None):
        lease, start = current_lease(), time.time()
        history.write(began=label)
        wait_for(lambda: hold is None or history.is_released(hold))
        time.sleep(0.05)
        if lease:
            lease.check()
        history.write(ran=name, label=label, start=start, end=time.time())
        return label

    decorator(name=name, **options)(work)


declare("unguarded", shared_task)
declare("serial", shared_task)
declare("locked", lock_until="finished", lock_args=["key"])
declare("in_lane", concurrency_key="lane {key}")
declare("debounced", debounce_period=1, debounce_key="{key}")
declare("joining", lock_until="finished", lock_args=["key"], on_locked="join")
declare("in_semaphore", run_limits=[Semaphore("{key}", 1), RateLimit("{key}", "50/s")])


@lockable_task(name="newest", concurrency_key="{key}", concurrency_replace="running")
def newest(key, runs_a_script):
    if runs_a_script:
        subprocess.run(scripts.command(key))
    return scripts.still_running(history.directory.resolve(), key)


@lockable_task(name="takes_locks", run_limits=[RLock("listed")])
def takes_locks():
    """It can take its listed lock again only in the same Redis as the worker, under the same prefix."""
    with RLock("listed"), Lock("inner"):
        history.write(holds_locks=True)
        wait_for(lambda: history.is_released("locks"))


@shared_task(name="is_spawned")
def is_spawned():
    return "--billiard-fork" in sys.orig_argv
