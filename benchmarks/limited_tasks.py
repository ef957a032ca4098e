"""The tasks for measuring run limits: ours, Celery's own ``rate_limit``, and the usual recipe."""

import json
import socket
import time
from urllib.request import urlopen

from celery_lockable import LockableTask, RateLimit, Semaphore
from tests.support.limited_tasks import limit

#: The rate of Celery's limit and of the recipe, in calls a second.
RATE = 20


def add_limited_tasks(app, noop, client):
    def body(number, limits=(), *, port=None, seconds=0, hold=None):
        """``limits`` are written as in the tests. With ``port``, it makes one request of a local API."""
        if port:
            with socket.socket() as api:  # an HTTP library would take much of a small machine at 200 a second
                api.connect(("127.0.0.1", port))
                api.sendall(b"GET / HTTP/1.0\r\n\r\n")
                api.recv(4096)
        noop(number, hold)
        if seconds:
            time.sleep(seconds)

    def listed(self, number, limits, **_):
        return [limit(text) for text in limits]

    own = {"shared": False, "lazy": False}
    app.task(name="limited", base=LockableTask, run_limits=listed, **own)(body)
    app.task(name="stacked", base=LockableTask, run_limits=[Semaphore("all", 6)], **own)(noop)
    app.task(name="rate_limit", rate_limit=f"{RATE}/s", **own)(body)

    def for_its_cost(self, tokens, *_):
        name, rate, burst, cost = tokens
        return [RateLimit(name, rate, burst=burst, cost=cost)]

    @app.task(name="priced", base=LockableTask, bind=True, run_limits=for_its_cost, **own)
    def priced(self, tokens, port, prompt, reports):
        with urlopen(f"http://127.0.0.1:{port}", json.dumps({"prompt": prompt}).encode()) as response:
            used = json.load(response)["usage"]["total_tokens"]
        if reports:
            self.report_cost(used)

    @app.task(name="count and retry", bind=True, max_retries=None, **own)
    def retrying(self, number, limits=(), *, port):
        second = f"recipe:{int(time.time())}"
        if client.pipeline().incr(second).expire(second, 2).execute()[0] > RATE:
            client.incr("retries")
            raise self.retry(countdown=1)
        body(number, port=port)
