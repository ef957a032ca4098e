"""The servers, workers and producers of one run. A process that is replaced gets a new name."""

import contextlib
import json
import math
import re
import socket
import subprocess
import threading
import time

import celery
import kombu
import psutil
import redis

from tests.faults.heartbeat import start_heartbeat
from tests.faults.record import Record
from tests.faults.setups import QUEUES, Servers
from tests.faults.workload import BACKLOG_FLAG, LEASE, POOL_SIZE, SERIAL_QUEUES
from tests.support.releases import unpack_first_release
from tests.support.site import POOLS, Site

PRODUCERS = 3
#: Of the plain calls, which are about a twelfth of all.
_MOST_UNFETCHED = 30
#: Asking the solo pool to kill a task raises, which in these versions ends the handler before it marks the shutdown.
SOLO_SURVIVES_COLD_SHUTDOWN = celery.VERSION < (5, 7)


def log_entries(process, *phrases):
    """The entries of its log that have one of the phrases, each with its traceback."""
    entries = re.split(r"^(?=\[\d{4}-)", process.logs(), flags=re.MULTILINE)
    return [entry for entry in entries if any(phrase in entry for phrase in phrases)]


def _without_the_package(folder):
    """A process that has this folder first on its path cannot import the package, not even through its entry point."""
    folder.mkdir()
    (folder / "celery_lockable.py").write_text("raise ImportError('a control run has no celery_lockable')")
    return folder


class Cluster(Servers):
    def __init__(self, directory, options):
        super().__init__(directory, options.seed)
        self.options = options
        self.workers, self.producers = {}, {}  # by pool, and by number
        #: For "worker" and for "producer", the folder that such processes now take the package from, if not ours.
        self.old_releases = {}
        self._record, self._mutex = Record(), threading.RLock()

    def start(self):
        self.start_servers(self.options.setup)
        self.site = self.own(Site(self.directory, **self._config()))
        self.history = self.site.history
        self.history.write(event="setup", broker=self.broker_name, holds_locks=self.broker is self.redis)
        self._watch_redis()
        if self.options.control:
            self.old_releases = dict.fromkeys(("worker", "producer"), _without_the_package(self.directory / "control"))
        elif self.options.setup == "upgrade":
            self.old_releases = dict.fromkeys(("worker", "producer"), unpack_first_release(self.directory / "old"))
        else:
            self.history.release("new features")
        for worker in [self.start_worker(pool) for pool in POOLS]:
            worker.wait_for_log(" ready.")
        for number in range(PRODUCERS):
            self.start_producer(number)

    def _watch_redis(self):
        """A machine can starve Redis too, or this process, which relays some workers' connections."""

        def ping():
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.redis.port), 30) as server:
                server.sendall(b"PING\r\n")
                server.recv(100)

        over = threading.Event()
        self.callback(over.set)
        start_heartbeat(self.history, None, probe=ping, is_over=over.is_set)

    def _config(self):
        return self.config | {
            "broker_connection_max_retries": None,
            "broker_channel_error_retry": True,
            "result_backend_always_retry": True,  # or an outage leaves messages unacknowledged, and crashes solo
            "result_backend_max_sleep_between_retries_ms": 200,
            "task_ignore_result": True,
            "task_store_errors_even_if_ignored": True,
            "lockable_lease": LEASE,
            "lockable_serial_queues": SERIAL_QUEUES,
            "lockable_enabled": not self.options.locks_off,
            "is_control_run": self.options.control,
        }

    def record(self):
        with self._mutex:
            return self._record.read(self.directory)

    def start_worker(self, pool):
        # Under gevent, Celery's cold shutdown deadlocks if its signal lands in the heartbeat of task events.
        options = ("-Q", ",".join(QUEUES), "--without-heartbeat")
        link = {"lockable_redis": self.links[pool].url} if pool in self.links else {}
        with self._mutex:
            release = self.old_releases.get("worker")
            self.workers[pool] = self.site.start_worker(
                *options, pool=pool, concurrency=POOL_SIZE, app="tests.faults.app", wait=False, release=release, **link
            )
            if release and not self.options.control:
                self.history.write(event="old", process=self.workers[pool].name)
            self.history.write(event="worker", process=self.workers[pool].name, pool=pool)
            return self.workers[pool]

    def start_producer(self, number):
        """It goes on after the last call that its forerunner began, and finishes a cancel of that call."""
        with self._mutex:
            last = next(
                (call for call in reversed(self.record().calls.values()) if call.number % PRODUCERS == number), None
            )
            first = last.number + PRODUCERS if last else number
            arguments = (self.options.seed, self.options.rate, first, self.options.calls, PRODUCERS)
            if last and last.cancels and last.cancel_answered == math.inf:
                arguments += (last.number, last.id)
            self.producers[number] = self.site.spawn(
                f"p{len(self.site.processes) + 1}",
                *("-m", "tests.faults.producer", *arguments),
                release=self.old_releases.get("producer"),
            )

    def pace_producers(self):
        """They wait while the broker has a backlog, or a slow machine would test little but that backlog."""
        flag = self.directory / BACKLOG_FLAG
        flag.touch() if len(self.record().unfetched) > _MOST_UNFETCHED else flag.unlink(missing_ok=True)

    def note_memory(self):
        """Each worker's main process, and what Redis has allocated. One that is down or silent is left out."""
        used = {}
        for worker in list(self.workers.values()):
            with contextlib.suppress(psutil.Error):
                used[worker.name] = psutil.Process(worker.pid).memory_info().rss
        with contextlib.suppress(redis.RedisError):
            used["Redis"] = self.redis.redis.info("memory")["used_memory"]
        self.history.write(event="memory", used=used)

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

    def keys_in_use(self):
        """A lane remembers for an hour that it took a delayed call, if the broker has delivered that call twice."""
        keys, ttl = self.redis.our_keys(but_for_cancels=True), self.redis.redis.ttl
        return [key for key in keys if not (":joined:" in key and 0 <= ttl(key) <= 3600)]

    def backlog(self):
        """How many messages the broker still has to deliver."""
        if self.broker_name == "redis":
            return sum(map(self.broker.redis.llen, QUEUES)) + self.broker.redis.hlen("unacked")
        with self._connect() as connection:
            return sum(connection.default_channel.queue_declare(name, passive=True).message_count for name in QUEUES)

    def outcomes(self):
        """What the result backend has. A body returns or raises its call's number. Other errors count by name."""
        keys = list(self.backend.redis.scan_iter("celery-task-meta-*", count=1000))
        found = {"failed_ids": [], "revoked_ids": [], "results": {}}
        for meta in map(json.loads, self.backend.redis.mget(keys) if keys else []):
            task_id, result = meta["task_id"], meta["result"]
            if meta["status"] == "REVOKED":
                found["revoked_ids"].append(task_id)
            elif meta["status"] == "FAILURE":
                found["failed_ids"].append(task_id)
                found["results"][task_id] = (
                    result["exc_message"][0] if result["exc_type"] == "Planned" else result["exc_type"]
                )
            elif meta["status"] == "SUCCESS":
                found["results"][task_id] = result
        return found

    def _connect(self):
        return kombu.Connection(self.broker.url, transport_options=self.config["broker_transport_options"])
