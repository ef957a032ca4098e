"""Requests add lines to a notebook, and a task sorts it. Both rewrite the file, so they share one lock."""

import asyncio
import os
from pathlib import Path

from celery import Celery
from fastapi import FastAPI, HTTPException

from celery_lockable import Lock, LockTimeout, aio, lockable_task

app = Celery("notes", broker=os.environ.get("REDIS_URL", "redis://localhost:6379/0"))
app.set_default()  # locks use the current app's Redis, and this makes it current in every thread
api = FastAPI()


@api.post("/notebooks/{notebook}")
async def add_line(notebook: int, line: str):
    try:
        async with aio.Lock(f"notebook:{notebook}", timeout=10):  # other requests go on while this one waits
            lines = await asyncio.to_thread(read, notebook)
            await asyncio.to_thread(write, notebook, [*lines, line])
    except LockTimeout:
        raise HTTPException(503, "The notebook is busy") from None
    result = await asyncio.to_thread(sort_lines.delay, notebook)  # `delay` waits for Redis and the broker
    return {"task_id": result.id, "already_queued": result.duplicate}


@lockable_task(app, lock_until="started")  # any number of edits leave one call in the queue
def sort_lines(notebook):
    with Lock(f"notebook:{notebook}"):
        write(notebook, sorted(read(notebook)))


def read(notebook):
    path = Path(f"notebook-{notebook}.txt")
    return path.read_text().splitlines() if path.exists() else []


def write(notebook, lines):
    Path(f"notebook-{notebook}.txt").write_text("".join(f"{line}\n" for line in lines))
