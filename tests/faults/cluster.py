"""The servers, workers and producers of one run. A process that is replaced gets a new name."""

import contextlib
import itertools
import json
import math
import re
import socket
import subprocess
import threading
import time
from datetime import datetime

import celery
import kombu
import psutil
import redis

from tests.faults.heartbeat import start_heartbeat
from tests.faults.record import Record
from tests.faults.setups import QUEUES, Servers
from tests.faults.workload import BACKLOG_FLAG, FILLER, LEASE, POOL_SIZE, SECOND_FLEET, SERIAL_QUEUES
from tests.support.releases import unpack_first_release
from tests.support.site import POOLS, Site

PRODUCERS = 3
#: The first fleet has a worker for each pool. The second is one worker, with threads.
WORKERS = (*POOLS, SECOND_FLEET)
#: Of the plain calls, which are about a twelfth of all.
_MOST_UNFETCHED = 30
#: Asking the solo pool to kill a task raises, which in these versions ends the handler before it marks the shutdown.
SOLO_SURVIVES_COLD_SHUTDOWN = celery.VERSION < (5, 7)
_NOTE = re.compile(r"{scheduler}:(added:|ended:|reported:|replayed:|newest:|expected:|back-offs$)|:accepted$")
_KEPT_BY_AN_UPGRADE = re.compile(r"{lane:\d+}:(tickets$|joined:)")


def log_entries(process, *phrases):
    """The entries of its log that have one of the phrases, each with its traceback."""
    entries = re.split(r"^(?=\[\d{4}-)", process.logs(), flags=re.MULTILINE)
    return [entry for entry in entries if any(phrase in entry for phrase in phrases)]


def time_of(entry):
    return datetime.strptime(entry[1:24], "%Y-%m-%d %H:%M:%S,%f").timestamp()


def _without_the_package(folder):
    """A process that has this folder first on its path cannot import the package, not even through its entry point."""
    folder.mkdir()
    (folder / "celery_lockable.py").write_text("raise ImportError('a control run has no celery_lockable')")
    return folder


class Cluster(Servers):
    def __init__(self, directory, options):
        super().__init__(directory, options.seed)
        self.options = options
        self.workers, self.producers = {}, {}  # by their names in WORKERS, and by number
        self.operator = None  # until the new features may be used
        #: For "worker" and for "producer", the folder that such processes now take the package from, if not ours.
        self.old_releases = {}
        self._record, self._mutex, self._fillers = Record(), threading.RLock(), itertools.count()

    def start(self):
        self.start_servers(self.options.setup)
        self.site = self.own(Site(self.directory, **self._config()))
        self.history = self.site.history
        servers = {"holds_locks": self.broker is self.redis, "is_cluster": bool(self.other_nodes)}
        self.history.write(event="setup", broker=self.broker_name, **servers)
        self._watch_redis()
        if self.options.control:
            self.old_releases = dict.fromkeys(("worker", "producer"), _without_the_package(self.directory / "control"))
        if self.options.setup == "upgrade":
            self.old_releases = dict.fromkeys(("worker", "producer"), unpack_first_release(self.directory / "old"))
        else:
            self.allow_new_features()
        for worker in [self.start_worker(place) for place in WORKERS]:
            worker.wait_for_log(" ready.")
        for number in range(PRODUCERS):
            self.start_producer(number)

    def allow_new_features(self):
        self.history.release("new features")
        if not self.options.control:
            self.start_operator()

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

    def start_worker(self, place):
        is_second = place == SECOND_FLEET
        pool, queues = (
            "threads" if is_second else place,
            [name for name in QUEUES if (name == SECOND_FLEET) == is_second],
        )
        # Under gevent, Celery's cold shutdown deadlocks if its signal lands in the heartbeat of task events.
        options = ("-Q", ",".join(queues), "--without-heartbeat")
        link = {"lockable_redis": self.links[place].url} if place in self.links else {}
        with self._mutex:
            release = self.old_releases.get("worker")
            self.workers[place] = worker = self.site.start_worker(
                *options, pool=pool, concurrency=POOL_SIZE, app="tests.faults.app", wait=False, release=release, **link
            )
            self.history.write(event="worker", process=worker.name, pool=pool, second_fleet=is_second)
            return worker

    def start_producer(self, number):
        """It goes on after the last call that its forerunner began, and finishes a cancel of that call."""
        with self._mutex:
            made = (call for call in reversed(self.record().calls.values()) if isinstance(call.number, int))
            last = next((call for call in made if call.number % PRODUCERS == number), None)
            first = last.number + PRODUCERS if last else number
            arguments = (self.options.seed, self.options.rate, first, self.options.calls, PRODUCERS)
            if last and last.cancels and last.cancel_answered == math.inf:
                arguments += (last.number, last.id)
            self.producers[number] = producer = self.site.spawn(
                f"p{len(self.site.processes) + 1}",
                *("-m", "tests.faults.producer", *arguments),
                release=self.old_releases.get("producer"),
            )
            if "producer" in self.old_releases and not self.options.control:
                self.history.write(event="old", process=producer.name)

    def start_operator(self):
        with self._mutex:
            arguments = ("-m", "tests.faults.operating", self.options.seed, self.options.rate)
            self.operator = self.site.spawn(f"o{len(self.site.processes) + 1}", *arguments)

    def top_up_fillers(self, waiting, wanted):
        """Send plain tasks until ``wanted`` have yet to start. Return the numbers of those, for the next time."""
        calls = self.record().calls
        waiting = [number for number in waiting if not calls[number].runs]
        while len(waiting) < wanted:
            number = f"filler {next(self._fillers)}"
            self.history.write(event="call", call=number, plan=vars(FILLER), process="the harness")
            try:
                result = self.site.app.send_task(FILLER.task, (number, vars(FILLER)), ignore_result=True)
            except Exception as error:
                self.history.write(event="answer", call=number, answer="error", error=repr(error))
                break
            self.history.write(event="answer", call=number, answer="accepted", id=result.id)
            waiting.append(number)
        return waiting

    def pace_producers(self):
        """They wait while the broker has a backlog, or a slow machine would test little but that backlog."""
        flag = self.directory / BACKLOG_FLAG
        flag.touch() if len(self.record().unfetched) > _MOST_UNFETCHED else flag.unlink(missing_ok=True)

    def note_memory(self):
        """Each worker's main process, and what Redis has allocated. One that is down or silent is left out."""
        used = {}
        for worker in [self.workers[pool] for pool in POOLS]:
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
        """All but those that are meant to stay, and the notes that will expire by themselves."""
        found = ((node, key) for node in (self.redis, *self.other_nodes) for key in node.our_keys(but_for_cancels=True))
        keys = [key for node, key in found if not (_NOTE.search(key) and node.redis.ttl(key) != -1)]
        return [key for key in keys if not (self.options.setup == "upgrade" and _KEPT_BY_AN_UPGRADE.search(key))]

    def backlog(self):
        """How many messages the broker still has to deliver."""
        if self.broker_name == "redis":
            return sum(map(self.broker.redis.llen, QUEUES)) + self.broker.redis.hlen("unacked")
        with self._connect() as connection:
            return sum(connection.default_channel.queue_declare(name, passive=True).message_count for name in QUEUES)

    def outcomes(self):
        """What the result backend has. A body returns or raises its call's number. Other errors count by name."""
        keys = list(self.backend.redis.scan_iter("celery-task-meta-*", count=1000))
        found = {"failed_at": {}, "revoked_ids": [], "revoked_at": {}, "retrying_ids": [], "results": {}}
        for meta in map(json.loads, self.backend.redis.mget(keys) if keys else []):
            task_id, result = meta["task_id"], meta["result"]
            if meta["status"] == "REVOKED":
                found["revoked_ids"].append(task_id)
                found["revoked_at"][task_id] = datetime.fromisoformat(meta["date_done"]).timestamp()
            elif meta["status"] == "FAILURE":
                found["failed_at"][task_id] = datetime.fromisoformat(meta["date_done"]).timestamp()
                found["results"][task_id] = (
                    result["exc_message"][0] if result["exc_type"] == "Planned" else result["exc_type"]
                )
            elif meta["status"] == "RETRY":
                found["retrying_ids"].append(task_id)
            elif meta["status"] == "SUCCESS":
                found["results"][task_id] = result
        return found

    def _connect(self):
        return kombu.Connection(self.broker.url, transport_options=self.config["broker_transport_options"])
