"""The Celery application that the dashboard's demo shows: a small shop."""

import os
import random
import time

from celery import Celery

from celery_lockable import LockableTask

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


@app.task(name="shop.post")
def post():
    time.sleep(0.3)


@app.task(name="shop.pay_out")
def pay_out():
    pass
