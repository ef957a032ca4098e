"""No-op tasks, plain, ours, the peers' and the usual recipes'. Each notes its number and the time in a file."""

import os
import time
from pathlib import Path

import redis
from celery import Celery
from celery_batches import Batches
from celery_once import QueueOnce
from celery_singleton import Singleton

from benchmarks.limited_tasks import add_limited_tasks
from celery_lockable import LockableTask

BATCH_SIZE, BATCH_WAIT = 100, 0.2


def make_app(config, directory):
    app, directory = Celery("benchmarks", set_as_current=False), Path(directory)
    app.conf.update({"task_ignore_result": True} | config)
    url = config.get("lockable_redis") or config["broker_url"]
    app.conf.update(ONCE={"backend": "celery_once.backends.Redis", "settings": {"url": url}}, singleton_backend_url=url)
    client, log = redis.Redis.from_url(url), os.open(directory / "ran", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def noop(number, hold=None):
        while hold and not (directory / hold).exists():
            time.sleep(0.005)
        os.write(log, b"%d %f\n" % (number, time.monotonic()))

    for name, options in {
        "plain": {},
        "period": {"base": LockableTask, "lock_period": 600},
        "started": {"base": LockableTask, "lock_until": "started"},
        "finished": {"base": LockableTask, "lock_until": "finished"},
        "lockable": {"base": LockableTask},
        "celery-once": {"base": QueueOnce, "once": {"graceful": True}},
        "celery-singleton": {"base": Singleton},
    }.items():
        app.task(name=name, shared=False, lazy=False, **options)(noop)

    ours = {"base": LockableTask, "batch_arg": "numbers", "batch_size": BATCH_SIZE}
    theirs = {"base": Batches, "flush_every": BATCH_SIZE, "flush_interval": 600}

    def batched(numbers):
        for number in numbers:
            noop(number)

    app.task(name="batched", shared=False, lazy=False, batch_wait=600, **ours)(batched)
    app.task(name="batched soon", shared=False, lazy=False, batch_wait=BATCH_WAIT, **ours)(batched)

    @app.task(name="celery-batches", shared=False, lazy=False, **theirs)
    def batched_by_the_peer(requests):
        for request in requests:
            noop(*request.args)

    @app.task(name="sleep", shared=False, lazy=False)
    def sleep(seconds):
        time.sleep(seconds)

    @app.task(name="blocking lock", shared=False, lazy=False)
    def blocking(number, hold=None):
        with client.lock("recipe", timeout=600, sleep=0.001):
            noop(number, hold)

    @app.task(name="lock and retry", bind=True, max_retries=None, shared=False, lazy=False)
    def retrying(self, number, hold=None):
        lock = client.lock("recipe", timeout=600)
        while hold and not (directory / hold).exists():
            time.sleep(0.005)
        if not lock.acquire(blocking=False):
            raise self.retry(countdown=0.01)
        try:
            noop(number)
        finally:
            lock.release()

    add_limited_tasks(app, noop, client)
    return app
