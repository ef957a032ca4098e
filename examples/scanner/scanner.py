"""Look in a folder every second, and ask another service to archive each file. That service's code is not here."""

import os
from pathlib import Path

from celery import Celery

from celery_lockable import LockableTask, send_task

app = Celery("scanner", broker=os.environ.get("REDIS_URL", "redis://localhost:6379/0"))
app.conf.beat_schedule = {"scan": {"task": "scanner.scan", "schedule": 1}}


@app.task(base=LockableTask, lock_until="finished")
def scan():
    """Every scan sees a file until it is archived. Only the first sends a message for it."""
    sent = 0
    for path in Path("inbox").glob("*.csv"):
        result = send_task(
            app,
            "archiver.archive",
            (path.name,),
            queue="archive",
            lock_key=f"archive:{path.name}",
            lock_until="finished",
        )
        sent += not result.duplicate
    return f"sent {sent}"
