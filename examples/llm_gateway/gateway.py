"""Pass prompts to an LLM provider that allows 600 requests and 120,000 tokens a minute. Paying tenants go first."""

import json
import os
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from celery import Celery

from celery_lockable import LockableTask, RateLimit

API = os.environ.get("API_URL", "http://localhost:8000")
REDIS = os.environ.get("REDIS_URL", "redis://localhost:6379/0")
PAYING = {"acme"}
app = Celery("gateway", broker=REDIS, backend=REDIS)

# A minute's rate and the burst add up to the provider's quota.
REQUESTS = RateLimit("requests", "540/min", burst=60)
TOKENS = RateLimit("tokens", "90000/min", burst=30000, cost="{estimate}")


@app.task(base=LockableTask, bind=True, run_limits=[REQUESTS, TOKENS])
def complete(self, prompt, max_tokens, estimate):
    try:
        answer = post({"prompt": prompt, "max_tokens": max_tokens})
    except HTTPError as error:
        if error.code == 429:
            self.report_cost(0)
            raise self.back_off(error.headers.get("Retry-After", 30)) from None
        raise
    self.report_cost(answer["usage"]["total_tokens"])
    return answer["text"]


def ask(tenant, prompt, max_tokens=1000):
    estimate = len(prompt.encode()) + max_tokens  # never too low, as a token has at least one byte
    return complete.apply_async((prompt, max_tokens, estimate), head_start=120 if tenant in PAYING else 0)


def post(body):
    request = Request(f"{API}/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urlopen(request, timeout=120) as response:
        return json.load(response)
