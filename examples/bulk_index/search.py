"""A search index that takes documents one at a time from its callers, and writes them a hundred at a time."""

import os
import sqlite3
from contextlib import closing

from celery import Celery

from celery_lockable import LockableTask

app = Celery("search", broker=os.environ.get("REDIS_URL", "redis://localhost:6379/0"))


@app.task(
    base=LockableTask,
    batch_arg="documents",
    batch_size=100,
    batch_wait=2,
    concurrency_key="index:{collection}",  # one batch at a time, so an older text never overwrites a newer one
    acks_late=True,  # if its worker dies, the whole batch runs again
    reject_on_worker_lost=True,
)
def index(collection, documents):
    """Call it as ``index.delay("products", [{"id": 7, "text": "green tea"}])``. Writing a document twice is safe."""
    rows = [(collection, document["id"], document["text"]) for document in documents]
    with closing(sqlite3.connect("search.sqlite3", timeout=30)) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS documents (collection, id, text, PRIMARY KEY (collection, id))")
        db.executemany("REPLACE INTO documents VALUES (?, ?, ?)", rows)
    return f"indexed {len(rows)} {collection}"
