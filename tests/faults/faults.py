"""The faults. Each writes down when it struck and when it was over, and leaves the cluster whole again."""

import contextlib
import itertools
import random
import threading
import time
from collections import defaultdict

import psutil

from tests.faults.cluster import PRODUCERS, log_entries
from tests.support.site import LEASE, POOLS

BRIEF, LONG = LEASE * 0.3, LEASE * 1.75

#: How many of each there are in one deck.
DECK = {
    "kill worker": 5,
    "kill child": 4,
    "kill producer": 3,
    "warm restart": 3,
    "cold restart": 3,
    "brief freeze": 2,
    "long freeze": 3,
    "freeze producer": 1,
    "cut off": 2,
    "drop redis": 2,
    "drop broker": 2,
    "restart redis": 1,
    "redis outage": 1,
    "restart broker": 1,
}


def schedule(seed, count):
    """Names, each with a number that picks its victim. Every fault comes once before any comes twice."""
    dice = random.Random(f"{seed}:faults")
    names = dice.sample(list(DECK), len(DECK))
    while len(names) < count:
        names += dice.sample(list(DECK), sum(DECK.values()), counts=DECK.values())
    return [(name, dice.randrange(1200)) for name in names[:count]]


class Faults:
    """Faults on different victims may overlap, so :meth:`strike` is called from many threads."""

    def __init__(self, cluster):
        self._cluster, self._numbers = cluster, itertools.count()
        self._busy = defaultdict(threading.Lock)

    def strike(self, name, pick):
        cluster, pool = self._cluster, POOLS[pick % len(POOLS)]
        match name:
            case "kill worker" | "warm restart" | "cold restart":
                self._replace_worker(name, pool)
            case "kill child":
                self._kill_child(name, pick)
            case "brief freeze" | "long freeze":
                with self._worker(pool) as worker:
                    self._freeze(name, worker, BRIEF if name == "brief freeze" else LONG)
            case "cut off":
                self._cut_off(name, list(cluster.links)[pick % len(cluster.links)])
            case "kill producer" | "freeze producer":
                self._strike_producer(name, pick % PRODUCERS)
            case "drop redis":
                with self._busy[cluster.redis], self._recorded(name):
                    cluster.redis.drop_connections()
            case "drop broker":
                with self._busy[cluster.broker], self._recorded(name):
                    cluster.broker_link.drop_connections()
            case "restart redis" | "redis outage":
                with self._busy[cluster.redis], self._recorded(name):
                    cluster.redis.teardown()
                    time.sleep(LONG if name == "redis outage" else 0)
                    cluster.redis.start()
            case "restart broker":
                with self._busy[cluster.broker], self._recorded(name):
                    cluster.broker.restart()

    def revive(self):
        """Replace the workers that have exited unasked."""
        for pool in POOLS:
            if self._busy[pool].acquire(blocking=False):
                self._revive(pool)
                self._busy[pool].release()

    def _revive(self, pool):
        if not (worker := self._cluster.workers[pool]).ready():
            cause = "".join(log_entries(worker, "Unrecoverable error"))
            with self._recorded("crash", worker, cause=cause):
                self._cluster.start_worker(pool)

    @contextlib.contextmanager
    def _worker(self, pool):
        with self._busy[pool]:
            while " ready." not in self._cluster.workers[pool].logs():
                self._revive(pool)
                time.sleep(0.1)
            yield self._cluster.workers[pool]

    @contextlib.contextmanager
    def _recorded(self, name, process=None, **details):
        number, history = next(self._numbers), self._cluster.history
        history.write(event="fault", fault=number, name=name, process=process and process.name, **details)
        yield
        history.write(event="mended", fault=number)

    def _replace_worker(self, name, pool):
        with self._worker(pool) as worker:
            with self._recorded(name, worker):
                if name == "kill worker":
                    worker.teardown()
                else:
                    worker.kill("SIGTERM" if name == "warm restart" else "SIGQUIT")
                    self._cluster.await_exit(worker)
            self._cluster.start_worker(pool)

    def _kill_child(self, name, pick):
        """Three times in four, one that is running a body if there is one."""
        with self._worker("prefork") as worker, contextlib.suppress(psutil.NoSuchProcess):
            children, busy = psutil.Process(worker.pid).children(), self._cluster.busy_pids() if pick % 4 else ()
            if children := [child for child in children if child.pid in busy] or children:
                child = children[pick // 4 % len(children)]
                with self._recorded(name, worker, pid=child.pid), contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()

    def _freeze(self, name, process, seconds):
        with self._recorded(name, process):
            process.freeze()
            time.sleep(seconds)
            process.thaw()

    def _cut_off(self, name, pool):
        with self._worker(pool) as worker, self._recorded(name, worker):
            self._cluster.links[pool].cut()
            time.sleep(LONG)
            self._cluster.links[pool].mend()

    def _strike_producer(self, name, number):
        with self._busy[number]:
            producer = self._cluster.producers[number]
            if name == "freeze producer":
                return self._freeze(name, producer, LONG)
            with self._recorded(name, producer):
                producer.teardown()
            return self._cluster.start_producer(number)
