"""The Celery application that the dashboard's demo shows: a small shop."""

import os
import random
import time

from celery import Celery

from celery_lockable import LockableTask, RateLimit, Semaphore

app = Celery("shop", broker=os.environ["DEMO_REDIS_URL"])
app.conf.lockable_serial_queues = ["ledger", "payouts"]  # no worker takes payouts, so there is a fault to find


@app.task(name="shop.charge", base=LockableTask, concurrency_key="account:{account}")
def charge(account):
    time.sleep(random.uniform(0.3, 1.2))


@app.task(name="shop.export", base=LockableTask, concurrency_key="export:{team}")
def export(team):
    time.sleep(120)  # so slow that its lane looks stuck


@app.task(name="shop.reindex", base=LockableTask, lock_period=45, lock_key="reindex:{team}")
def reindex(team):
    time.sleep(0.2)


@app.task(name="shop.send_sms", base=LockableTask, bind=True, run_limits=[RateLimit("sms", "3/s")])
def send_sms(self):
    if time.time() % 40 < 20:  # half of the time, the provider answers "too many requests"
        raise self.back_off(20)


@app.task(name="shop.report", base=LockableTask, run_limits=[Semaphore("warehouse", 2)])
def report():
    time.sleep(random.uniform(2, 4))


@app.task(name="shop.save_draft", base=LockableTask, debounce_period=20, debounce_key="draft:{team}")
def save_draft(team):
    time.sleep(0.2)


@app.task(name="shop.send_webhook", base=LockableTask, concurrency_key="hook:{team}", keep_failed=600)
def send_webhook(team):
    if team != "acme":  # their endpoints are down, so there are calls to replay
        raise ConnectionRefusedError(f"{team} does not answer")


@app.task(name="shop.book", base=LockableTask, concurrency_key="books:{team}", concurrency_on_failure="pause")
def book(team, amount):
    if amount < 0:  # it pauses its lane, until someone skips it
        raise ValueError(f"cannot book {amount}")


@app.task(name="shop.post")
def post():
    time.sleep(0.3)


@app.task(name="shop.pay_out")
def pay_out():
    pass
