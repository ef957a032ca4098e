"""Run the teams' queries on one database: six at once in all, and two for each team."""

import os
import sqlite3
from contextlib import closing

from celery import Celery

from celery_lockable import LockableTask, Semaphore

url = os.environ.get("REDIS_URL", "redis://localhost:6379/0")
app = Celery("reports", broker=url, backend=url)


@app.task(base=LockableTask, concurrency_key="team:{team}", concurrency_limit=2, run_limits=[Semaphore("queries", 6)])
def query(team, sql):
    with closing(sqlite3.connect("warehouse.sqlite3", timeout=60)) as db:
        return db.execute(sql).fetchall()
