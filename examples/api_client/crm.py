"""Send contacts to an API that allows each account 10 requests a second, and may answer 429 all the same."""

import json
import os
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen

from celery import Celery

from celery_lockable import LockableTask, RateLimit

API = os.environ.get("API_URL", "http://localhost:8000")
app = Celery("crm", broker=os.environ.get("REDIS_URL", "redis://localhost:6379/0"))


@app.task(base=LockableTask, bind=True, run_limits=[RateLimit("api:{account}", "10/s")])
def push(self, account, contact):
    try:
        return post(account, contact)
    except HTTPError as error:
        if error.code == 429:
            raise self.back_off(error.headers.get("Retry-After", 30)) from None
        raise


def push_now(account, contact):
    """For a web request. It shares the account's rate, and does not stand behind the tasks' backlog."""
    with RateLimit(f"api:{account}", "10/s", timeout=5):
        return post(account, contact)


def post(account, contact):
    request = Request(f"{API}/{quote(account, safe='')}", json.dumps(contact).encode())
    with urlopen(request, timeout=10) as response:
        return response.status
