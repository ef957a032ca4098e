"""The servers, workers and producers of one run. A process that is replaced gets a new name."""

import contextlib
import json
import random
import re
import subprocess
import threading
import time

import celery
import kombu

from tests.faults.record import Record
from tests.faults.workload import POOL_SIZE, SERIAL_QUEUES, VISIBILITY
from tests.support.processes import RedisServer
from tests.support.proxy import Proxy
from tests.support.rabbit import RabbitServer
from tests.support.site import POOLS, Site

PRODUCERS = 3
#: Asking the solo pool to kill a task raises, which in these versions ends the handler before it marks the shutdown.
SOLO_SURVIVES_COLD_SHUTDOWN = celery.VERSION < (5, 7)

_QUEUES = ["celery", *SERIAL_QUEUES]
_DURABLE = ("--appendonly", "yes", "--appendfsync", "no", "--auto-aof-rewrite-min-size", "8mb")
_TRANSPORT = {
    "redis": {"visibility_timeout": VISIBILITY, "unacked_mutex_expire": 1},
    "rabbitmq": {"confirm_publish": True},  # without it, Celery loses what it sends into a dead connection
}


def log_entries(process, *phrases):
    """The entries of its log that have one of the phrases, each with its traceback."""
    entries = re.split(r"^(?=\[\d{4}-)", process.logs(), flags=re.MULTILINE)
    return [entry for entry in entries if any(phrase in entry for phrase in phrases)]


class Cluster(contextlib.ExitStack):
    def __init__(self, directory, broker, options):
        super().__init__()
        self.directory, self.broker_name, self.options = directory, broker, options
        self.workers, self.producers = {}, {}  # by pool, and by number
        self._record, self._mutex = Record(), threading.RLock()

    def start(self):
        self.redis = self.broker = self._own(RedisServer(self.directory / "redis", *_DURABLE))
        self.broker_link = self.redis  # what drops the broker's connections
        if self.broker_name == "rabbitmq":
            self.broker = self._own(RabbitServer(self.directory / "rabbit"))
            self.broker_link = self._own(Proxy(self.broker))
        #: The workers that can be cut off from Redis. Relaying them all would cost too much processor time.
        self.links = {pool: self._own(Proxy(self.redis)) for pool in random.Random(self.options.seed).sample(POOLS, 2)}
        self.site = self._own(Site(self.directory, **self._config()))
        self.history = self.site.history
        self.history.write(event="setup", broker=self.broker_name)
        for worker in [self.start_worker(pool) for pool in POOLS]:
            worker.wait_for_log(" ready.")
        for number in range(PRODUCERS):
            self.start_producer(number)

    def _own(self, thing):
        self.callback(thing.teardown)
        return thing

    def _config(self):
        return {
            "broker_url": self.broker_link.url,
            "broker_transport_options": _TRANSPORT[self.broker_name],
            "broker_connection_max_retries": None,
            "broker_channel_error_retry": True,
            "result_backend": self.redis.url,
            "result_backend_always_retry": True,  # or an outage leaves messages unacknowledged, and crashes solo
            "result_backend_max_sleep_between_retries_ms": 200,
            "task_ignore_result": True,
            "task_store_errors_even_if_ignored": True,
            "lockable_serial_queues": SERIAL_QUEUES,
            "lockable_enabled": not self.options.locks_off,
        }

    def record(self):
        with self._mutex:
            return self._record.read(self.directory)

    def start_worker(self, pool):
        # Under gevent, Celery's cold shutdown deadlocks if its signal lands in the heartbeat of task events.
        options = ("-Q", ",".join(_QUEUES), "--without-heartbeat")
        redis = self.links.get(pool, self.redis).url
        with self._mutex:
            self.workers[pool] = self.site.start_worker(
                *options, pool=pool, concurrency=POOL_SIZE, app="tests.faults.app", wait=False, lockable_redis=redis
            )
            self.history.write(event="worker", process=self.workers[pool].name, pool=pool)
            return self.workers[pool]

    def start_producer(self, number):
        """It goes on after the last call that its forerunner began."""
        with self._mutex:
            made = (call for call in self.record().calls if call % PRODUCERS == number)
            first = max(made, default=number - PRODUCERS) + PRODUCERS
            arguments = (self.options.seed, self.options.rate, first, self.options.calls, PRODUCERS)
            self.producers[number] = self.site.spawn(
                f"p{len(self.site.processes) + 1}",
                *("-m", "tests.faults.producer", *arguments),
                config={"lockable_redis": self.redis.url},
            )

    def busy_pids(self):
        with self._mutex:
            return {run.pid for run in self.record().runs.values() if run.outcome is None}

    def await_exit(self, worker):
        try:
            worker.wait(45)  # Celery's cold shutdown can wait 30 s for a child
        except subprocess.TimeoutExpired:
            worker.kill("SIGUSR2")  # it logs its stacks
            time.sleep(2)
            stacks = re.split(r"Thread 0x|Running:|Spawned at:", worker.logs().partition("* Threads")[2])
            aborted = SOLO_SURVIVES_COLD_SHUTDOWN and "does not implement kill_job" in worker.logs()
            self.history.write(event="hung", process=worker.name, stacks=stacks, aborted=aborted)
            worker.teardown()

    def restore_invisible(self):
        """Do what workers do every 100 s on a Redis broker: requeue the messages past their visibility timeout."""
        if self.broker_name == "redis":
            with self._connect() as connection, contextlib.suppress(*connection.connection_errors):
                connection.channel().qos.restore_visible(num=None, interval=1)

    def backlog(self):
        """How many messages the broker still has to deliver."""
        if self.broker_name == "redis":
            return sum(map(self.redis.redis.llen, _QUEUES)) + self.redis.redis.hlen("unacked")
        with self._connect() as connection:
            return sum(connection.default_channel.queue_declare(name, passive=True).message_count for name in _QUEUES)

    def failed_ids(self):
        keys = list(self.redis.redis.scan_iter("celery-task-meta-*", count=1000))
        results = map(json.loads, self.redis.redis.mget(keys) if keys else [])
        return [result["task_id"] for result in results if result["status"] in ("FAILURE", "REVOKED")]

    def _connect(self):
        return kombu.Connection(self.broker.url, transport_options=_TRANSPORT[self.broker_name])
