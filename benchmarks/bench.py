"""A site with the benchmark's tasks, on servers of its own."""

import itertools
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.relay import Relay
from benchmarks.tasks import make_app
from celery_lockable import runtime
from tests.support.processes import RedisServer
from tests.support.rabbit import RabbitServer
from tests.support.site import Site
from tests.support.waiting import wait_for


class Bench(Site):
    def __init__(self, directory, redis_server, **config):
        super().__init__(directory, **{"lockable_lease": 30, "lockable_redis": redis_server.url} | config)
        self.app, self.redis = make_app(self.config, directory), redis_server.redis
        self.tasks, self.numbers, self._ran = self.app.tasks, itertools.count(), self.directory / "ran"
        self._lock_server, self._relays = redis_server, []

    def relay(self, delay):
        self._relays.append(Relay(self._lock_server, delay))
        return self._relays[-1]

    def teardown(self):
        super().teardown()
        for relay in self._relays:
            relay.teardown()

    def wait_until_read(self):
        with self.app.connection_for_write() as connection:
            queue = self.app.amqp.queues["celery"](connection)
            wait_for(lambda: not queue.queue_declare().message_count, 300)

    def wait_until_done(self):
        """Until no lock is held, no call waits or runs, and no worker has a message from a Redis broker."""
        calls = f"{runtime.store_for(self.app).keys.scheduler}calls"
        wait_for(lambda: not self.redis.exists(calls, "unacked") and not self.redis.keys("*:records"), 300)
        self.forget_runs()

    def scripts(self):
        """How many scripts Redis has run since its statistics were reset, and their seconds in all."""
        used = [it for name, it in self.redis.info("commandstats").items() if name.startswith("cmdstat_eval")]
        return sum(it["calls"] - it["failed_calls"] for it in used), sum(it["usec"] for it in used) / 1e6

    def worker(self, *options, **keywords):
        worker = self.start_worker("-l", "WARNING", *options, app="benchmarks.worker_app", wait=False, **keywords)
        wait_for(lambda: self.app.control.ping([worker.name], timeout=0.2), what="a worker")
        return worker

    def forget_runs(self):
        self._ran.write_bytes(b"")

    def runs(self, count):
        """Wait for so many runs, and return each one's number and time."""
        while (text := self._ran.read_bytes()).count(b"\n") < count:
            time.sleep(0.1)
        return [(int(number), float(moment)) for number, moment in map(bytes.split, text.splitlines())]


@contextmanager
def bench(broker="redis", own_lock_redis=False, results=False, **config):
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback((redis := RedisServer(directory)).teardown)
        url = redis.url
        config |= {"result_backend": url, "task_ignore_result": False} if results else {}
        if broker == "rabbitmq":
            stack.callback((rabbit := RabbitServer(directory / "rabbit")).teardown)
            url = rabbit.url
        elif own_lock_redis:
            stack.callback((redis := RedisServer(directory / "locks")).teardown)
        stack.callback((site := Bench(directory, redis, broker_url=url, **config)).teardown)
        yield site
