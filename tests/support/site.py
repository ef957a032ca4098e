"""One application on private servers: its producer, its workers and its history. It needs no pytest fixture."""

import contextlib
import os
import pickle
import sys
from pathlib import Path

import kombu
import kombu.pools

from celery_lockable import runtime
from tests.support.history import History
from tests.support.processes import Process
from tests.support.tasks import make_app
from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[2]
APP = "tests.support.worker_app"
POOLS = ("prefork", "threads", "gevent", "solo")

#: Short enough to wait out, long enough for a loaded machine to renew.
LEASE = 2


#: For every process of a site. Without bytecode, compiling this package afresh would slow each start.
ENVIRONMENT = {"C_FORCE_ROOT": "1", "PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": ""}


class Site:
    #: Under pytest, what starts processes cheaply. Benchmarks and long fault runs start theirs as a user would.
    fork_server = None

    def __init__(self, directory, **config):
        self.directory = Path(directory)
        self.config = {"lockable_lease": LEASE, "broker_connection_retry_on_startup": True, **config}
        self.app = make_app(self.config, directory)
        self.history = History(directory)
        self.processes = []
        self.queues = {"celery"}

    def configure(self, **config):
        """For the producer, before its first call, and for the workers that start later."""
        self.config |= config
        self.app.conf.update(config)
        runtime.forget(self.app)

    def spawn(self, name, *arguments, config=None, release=None):
        """Run Python with ``arguments``. It may import ``tests.support.worker_app``.

        ``release`` is a folder with another version of celery_lockable, which the process then uses.
        """
        path = self.directory / f"{name}.pickle"
        path.write_bytes(pickle.dumps(self.config | (config or {})))
        env = ENVIRONMENT | {"SITE_CONFIG": str(path), "PYTHONPATH": str(ROOT)}
        if release:
            env["PYTHONPATH"] = f"{release}{os.pathsep}{ROOT}"
        self.processes.append(Process(name, [sys.executable, *arguments], self.directory, env, self.fork_server))
        return self.processes[-1]

    def start_worker(self, *options, pool="prefork", concurrency=2, app=APP, wait=True, release=None, **config):
        """The process's name is the worker's hostname. ``config`` is for this worker alone."""
        name = f"w{len(self.processes) + 1}@test"
        command = ["-m", "celery", "-A", app, "worker", "-n", name, "-l", "INFO", "-P", pool, "-c", concurrency]
        command += ["--without-mingle", "--without-gossip", *options]
        worker = self.spawn(name, *command, config=config, release=release)
        if wait:
            worker.wait_for_log(" ready.")
        return worker

    def start_workers(self, count, *options, **keywords):
        workers = [self.start_worker(*options, wait=False, **keywords) for _ in range(count)]
        for worker in workers:
            worker.wait_for_log(" ready.")
        return workers

    def wait_until_listening(self, *workers):
        """On a Redis broker, a worker says that it is ready just before it subscribes to control commands."""
        names = [worker.name for worker in workers]
        wait_for(lambda: len(self.app.control.ping(names, timeout=0.5)) == len(names))

    def process(self, name):
        return next(process for process in self.processes if process.name == name)

    def owners(self):
        """Each serial queue's owner, from the signals that workers sent. A killed worker owns nothing."""
        changes = [event for event in self.history.events("signal") if event["signal"] == "owner_changed"]
        owned = {(event["sender"], event["hostname"]): event["owned"] for event in changes}
        return {queue: self.process(host) for (queue, host), has in owned.items() if has and self.process(host).ready()}

    def teardown(self):
        for process in self.processes:
            process.teardown()
        if self.config["broker_url"].startswith("amqp"):
            self._delete_queues()
        with contextlib.suppress(Exception):
            self.app.backend.result_consumer.stop()
        self.app.AsyncResult.__del__ = lambda result: None  # or it would seek its Redis for 20 s, in a later test
        self.app.close()
        kombu.pools.reset()

    def _delete_queues(self):
        """RabbitMQ takes seconds to start, so tests share one."""
        with contextlib.suppress(OSError), self.app.connection_for_write() as connection:
            channel = connection.channel()
            for name in self.queues | set(self.app.amqp.queues):
                channel.queue_delete(name)
                channel.exchange_delete(name)
