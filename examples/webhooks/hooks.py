"""Send each endpoint its webhooks in order. An endpoint that is down delays no other, and a refused event is kept."""

import json
import os
from datetime import timedelta
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen

from celery import Celery

from celery_lockable import LaneFull, LockableTask

app = Celery("hooks", broker=os.environ.get("REDIS_URL", "redis://localhost:6379/0"))


@app.task(
    base=LockableTask,
    bind=True,
    acks_late=True,
    reject_on_worker_lost=True,
    concurrency_key="hook:{tenant}:{endpoint}",
    concurrency_max_waiting=1000,
    max_deliveries=100,  # after so many back-offs, the event fails and the next one has its turn
    keep_failed=timedelta(days=3),
)
def deliver(self, tenant, endpoint, event):
    headers = {"Content-Type": "application/json", "Webhook-Id": self.request.id}  # a replay has the same id
    try:
        urlopen(Request(url_of(tenant, endpoint), json.dumps(event).encode(), headers), timeout=10).close()
    except HTTPError as error:
        if error.code == 429 or error.code >= 500:
            raise self.back_off(error.headers.get("Retry-After", 60)) from None
        raise RuntimeError(f"HTTP {error.code}") from None  # an HTTPError would lose its text
    except OSError:  # no answer at all
        raise self.back_off(60) from None


def publish(tenant, endpoint, event):
    """Return False if the endpoint is too far behind to take another event."""
    try:
        deliver.delay(tenant, endpoint, event)
    except LaneFull:
        return False
    return True


def url_of(tenant, endpoint):
    """A real application would look this up in its database."""
    return "/".join([os.environ.get("HOOKS_URL", "http://localhost:8000"), quote(tenant, ""), quote(endpoint, "")])
