"""A word index for each tenant. One tenant's changes apply in order, and no tenant waits for another."""

import json
import os
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from celery import Celery

from celery_lockable import LockableTask

app = Celery("indexing", broker=os.environ.get("REDIS_URL", "redis://localhost:6379/0"))


class TenantTask(LockableTask):
    concurrency_key = "tenant:{tenant}"  # both tasks share it, so a removal never overtakes an update
    acks_late = reject_on_worker_lost = True
    autoretry_for = (OSError,)  # a retry keeps its place
    max_retries = None
    retry_backoff = True


@app.task(base=TenantTask)
def update(tenant, document, text):
    with index_of(tenant) as index:
        index[document] = sorted(set(text.lower().split()))


@app.task(base=TenantTask)
def remove(tenant, document):
    with index_of(tenant) as index:
        index.pop(document, None)


@contextmanager
def index_of(tenant):
    """Read, change and write back. Two of these at once would lose a change."""
    path = Path(f"index-{quote(tenant, safe='')}.json")
    index = json.loads(path.read_text()) if path.exists() else {}
    yield index
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(index))
    draft.replace(path)
