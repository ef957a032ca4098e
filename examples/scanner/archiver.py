"""The service that the scanner calls by name."""

import gzip
import os
from pathlib import Path

from celery import Celery

from celery_lockable import LockableTask

app = Celery("archiver", broker=os.environ.get("REDIS_URL", "redis://localhost:6379/0"))
app.conf.task_default_queue = "archive"


@app.task(base=LockableTask)
def archive(name):
    source = Path("inbox", name)
    if source.exists():  # a scan may list a file just before its archiving ends
        Path("archive").mkdir(exist_ok=True)
        Path("archive", f"{name}.gz").write_bytes(gzip.compress(source.read_bytes()))
        source.unlink()
