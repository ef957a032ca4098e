"""Keep the checksum of each file that changes. Many changes make few tasks, and none is missed."""

import hashlib
import os
from pathlib import Path

from celery import Celery

from celery_lockable import LockableTask
from celery_lockable.objects import Hash, WorkQueue

app = Celery("checksums", broker=os.environ.get("REDIS_URL", "redis://localhost:6379/0"))
app.conf.lockable_lease = 5
app.set_default()  # objects use the current app's Redis, and this makes it current in every thread

changed = WorkQueue("changed")
checksums = Hash("checksums")


def file_changed(path):
    # Push first. Then the call is either accepted, or rejected because a drain has yet to start, which will see it.
    changed.push(path)
    drain.delay()


@app.task(
    bind=True,
    base=LockableTask,
    lock_until="started",
    concurrency_key="checksums",
    acks_late=True,
    reject_on_worker_lost=True,
    max_retries=None,
)
def drain(self):
    changed.recover()
    handled = changed.each(store_checksum, timeout=0)
    if changed.backups():  # a killed drain's id cannot be recovered until its lease has run out
        raise self.retry(countdown=1)
    return handled


def store_checksum(path):
    try:
        checksums[path] = hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:  # if this raised, every later drain would stop at the same file
        checksums.pop(path, None)
