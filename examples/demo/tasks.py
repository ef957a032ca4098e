"""The demo's Celery application. Each body writes down when and where it ran."""

import os
import time

from celery import Celery

from celery_lockable import LockableTask, RateLimit
from examples.demo.record import RATE, recording

app = Celery("demo", broker=os.environ["DEMO_REDIS_URL"])
app.conf.task_routes = {"examples.demo.tasks.post": {"queue": "ledger"}}
app.conf.lockable_serial_queues = ["ledger"]
app.conf.lockable_lease = 2  # the default, 30 s, would be a long wait to watch


@app.task(bind=True, base=LockableTask)
def refresh(self, user_id):
    with recording("refresh", "#", self.request.hostname):
        time.sleep(1)


@app.task(bind=True, base=LockableTask, debounce_period=1, debounce_key="the document")
def reindex(self, edit):
    with recording("reindex", edit, self.request.hostname):
        time.sleep(0.4)


@app.task(bind=True, base=LockableTask, run_limits=[RateLimit("api", RATE)])
def call_api(self, request):
    with recording("api", request, self.request.hostname):
        time.sleep(0.1)


@app.task(bind=True, acks_late=True)
def post(self, entry):
    with recording("ledger", entry, self.request.hostname):
        time.sleep(0.4)


@app.task(bind=True)
def mail(self, letter):
    with recording("mail", letter, self.request.hostname):
        time.sleep(1)
