"""The faults. Each writes down when it struck and when it was over, and leaves the cluster whole again."""

import contextlib
import itertools
import random
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

from tests.faults.cluster import PRODUCERS, WORKERS, log_entries, time_of
from tests.faults.workload import CROWD_FLAG, HANG, LEASE, SECOND_FLEET
from tests.support.site import POOLS
from tests.support.topologies import wait_for_cluster
from tests.support.waiting import wait_for

BRIEF, LONG = LEASE * 0.3, LEASE * 1.75
#: How long the second fleet stays down, and how long a backlog of plain tasks stands.
FLEET_OUTAGE, BACKLOG = LEASE * 5, LEASE * 3
#: About two seconds' work for the first fleet.
_FILLERS = 100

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
    "slow redis": 1,
    "silent redis": 1,
    "full redis": 1,
    "hung loop": 1,
    "backend outage": 1,
    "full backend": 1,
    "fleet outage": 1,
    "plain backlog": 1,
    "failover": 4,
}
#: With a replica, an outage would be a failover too. A worker that is told its servers' addresses cannot be cut off.
_OUTAGES = {"restart redis", "redis outage", "silent redis"}
_LEFT_OUT = {
    "sentinel": {*_OUTAGES, "cut off"},
    "cluster": {"failover", "cut off"},
    "cluster-replica": {*_OUTAGES, "cut off"},
}
_BALLAST = 50_000_000
_LONGEST_STOP = 120


def deck_for(setup, only=DECK):
    left_out = _LEFT_OUT.get(setup, {"failover"})
    return {name: count for name, count in DECK.items() if name in only and name not in left_out}


def schedule(seed, count, deck):
    """Names, each with a number that picks its victim. Every fault comes once before any comes twice."""
    dice = random.Random(f"{seed}:faults")
    names = dice.sample(list(deck), len(deck))
    while len(names) < count:
        names += dice.sample(list(deck), sum(deck.values()), counts=deck.values())
    return [(name, dice.randrange(1200)) for name in names[:count]]


def _pause(process, seconds):
    process.freeze()
    time.sleep(seconds)
    process.thaw()


def _restart(server, seconds):
    server.teardown()
    time.sleep(seconds)
    server.start()


def _limit_memory(server, most):
    server.redis.config_set("maxmemory", most)
    time.sleep(LONG)
    server.redis.config_set("maxmemory", 0)


class Faults:
    """Faults on different victims may overlap, so :meth:`strike` is called from many threads."""

    def __init__(self, cluster):
        self._cluster, self._numbers = cluster, itertools.count()
        self._busy = defaultdict(threading.Lock)
        self._has_no_old_workers = threading.Event()
        if cluster.options.setup != "upgrade":
            self._has_no_old_workers.set()

    def strike(self, name, pick):
        """It waits until any workers of version 0.1 have stopped, as their own faults are not ours to find."""
        self._has_no_old_workers.wait(_LONGEST_STOP)
        cluster, pool = self._cluster, POOLS[pick % len(POOLS)]
        match name:
            case "kill worker" | "warm restart" | "cold restart":
                self._replace_worker(name, pool)
            case "fleet outage":
                self._stop_second_fleet(name, ("kill worker", "warm restart")[pick % 2])
            case "plain backlog":
                self._keep_a_backlog(name)
            case "kill child":
                wait_for(partial(self._kill_child, name, pick), _LONGEST_STOP, what="a pool child to kill")
            case "brief freeze" | "long freeze":
                with self._worker(pool) as worker:
                    self._freeze(name, worker, BRIEF if name == "brief freeze" else LONG)
            case "cut off":
                self._cut_off(name, list(cluster.links)[pick % len(cluster.links)])
            case "kill producer":
                self._strike_producer(name, pick % PRODUCERS)
                self._replace_operator()
            case "freeze producer":
                self._strike_producer(name, pick % PRODUCERS)
            case "hung loop":
                with self._worker(pool) as worker, self._recorded(name, worker):
                    worker.kill("SIGUSR1")
                    time.sleep(HANG)
            case "drop broker" | "restart broker":
                with self._busy["redis" if cluster.broker is cluster.redis else "broker"], self._recorded(name):
                    cluster.broker.restart() if name == "restart broker" else cluster.broker_link.drop_connections()
            case "backend outage":
                with self._busy["backend"], self._recorded(name):
                    _restart(cluster.backend, LONG)
            case "full backend":
                with self._busy["backend"], self._recorded(name):
                    _limit_memory(cluster.backend, 1)
            case "failover":
                with self._busy["redis"]:
                    with self._recorded(name):
                        cluster.fail_over()
                    cluster.replace_replica()
            case _:
                with self._busy["redis"], self._recorded(name):
                    nodes = [cluster.redis, cluster.redis, *cluster.other_nodes]
                    self._strike_redis(name, nodes[pick % len(nodes)])

    def _strike_redis(self, name, redis):
        match name:
            case "drop redis":
                redis.drop_connections()
            case "restart redis" | "redis outage":
                _restart(redis, LONG if name == "redis outage" else 0)
                if self._cluster.other_nodes:  # a node refuses commands for its first two seconds
                    wait_for_cluster([redis])
            case "silent redis":
                _pause(redis, LONG)
            case "slow redis":
                for _ in range(20):
                    _pause(redis, LONG / 20)
                    time.sleep(0.01)
            case "full redis" if redis is self._cluster.broker:  # past 90%, where lanes leave the rest to the broker
                redis.redis.setrange("ballast", _BALLAST, "x")
                _limit_memory(redis, int(redis.redis.info("memory")["used_memory"] / 0.92))
                redis.redis.delete("ballast")
            case "full redis":
                _limit_memory(redis, 1)

    def upgrade_workers(self):
        """As the changelog says: every old worker stops before a new one starts. The old producers go on calling."""
        cluster = self._cluster
        with self._busy["upgrade"], contextlib.ExitStack() as held, ThreadPoolExecutor(len(WORKERS)) as threads:
            workers = [held.enter_context(self._worker(place)) for place in WORKERS]
            with self._recorded("upgrade"):
                list(threads.map(partial(self._stop, "warm restart"), workers))
                cluster.old_releases.pop("worker")
                self._has_no_old_workers.set()
                for worker in [cluster.start_worker(place) for place in WORKERS]:
                    worker.wait_for_log(" ready.")

    def upgrade_producers(self):
        """After that, the new features may be used."""
        cluster = self._cluster
        with self._busy["upgrade"]:
            cluster.old_releases.pop("producer")
        for number in range(PRODUCERS):
            self._strike_producer("kill producer", number)
        cluster.allow_new_features()

    def revive(self):
        """Replace the workers that have exited unasked."""
        for pool in WORKERS:
            if self._busy[pool].acquire(blocking=False):
                self._revive(pool)
                self._busy[pool].release()

    def _revive(self, pool):
        if not (worker := self._cluster.workers[pool]).ready():
            cause = "".join(log_entries(worker, "Unrecoverable error"))
            # A worker can take half a minute to exit after it has logged its crash.
            logged = {"at": time_of(cause)} if cause else {}
            with self._recorded("crash", worker, cause=cause, **logged):
                self._cluster.start_worker(pool)

    @contextlib.contextmanager
    def _worker(self, pool):
        with self._busy[pool]:
            while not ((worker := self._cluster.workers[pool]).ready() and " ready." in worker.logs()):
                self._revive(pool)
                time.sleep(0.1)
            yield worker

    @contextlib.contextmanager
    def _recorded(self, name, process=None, **details):
        number, history = next(self._numbers), self._cluster.history
        history.write(event="fault", fault=number, name=name, process=process and process.name, **details)
        yield
        history.write(event="mended", fault=number)

    def _replace_worker(self, name, pool):
        with self._worker(pool) as worker:
            self._stop(name, worker)
            self._cluster.start_worker(pool)

    def _stop(self, name, worker):
        with self._recorded(name, worker):
            if name == "kill worker":
                worker.teardown()
            else:
                worker.kill("SIGTERM" if name == "warm restart" else "SIGQUIT")
                self._cluster.await_exit(worker)

    def _stop_second_fleet(self, name, how):
        """It goes down just after it has put a crowd of calls in line for a semaphore that both fleets use."""
        with self._worker(SECOND_FLEET) as worker:
            (flag := self._cluster.directory / CROWD_FLAG).touch()
            time.sleep(1)
            flag.unlink(missing_ok=True)
            with self._recorded(name, worker):
                back_at = time.monotonic() + FLEET_OUTAGE
                self._stop(how, worker)
                time.sleep(max(back_at - time.monotonic(), 0))
                self._cluster.start_worker(SECOND_FLEET)

    def _keep_a_backlog(self, name):
        with self._busy["fillers"], self._recorded(name):
            waiting, over_at = [], time.monotonic() + BACKLOG
            while time.monotonic() < over_at:
                waiting = self._cluster.top_up_fillers(waiting, _FILLERS)
                time.sleep(0.1)

    def _kill_child(self, name, pick):
        """Three times in four, one that is running a body. Return False if the worker has none, as when it crashes."""
        with self._worker("prefork") as worker, contextlib.suppress(psutil.NoSuchProcess):
            children, busy = psutil.Process(worker.pid).children(), self._cluster.busy_pids() if pick % 4 else ()
            if children := [child for child in children if child.pid in busy] or children:
                child = children[pick // 4 % len(children)]
                with self._recorded(name, worker, pid=child.pid), contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
                return True
        return False

    def _freeze(self, name, process, seconds):
        with self._recorded(name, process):
            _pause(process, seconds)

    def _cut_off(self, name, pool):
        with self._worker(pool) as worker, self._recorded(name, worker):
            self._cluster.links[pool].cut()
            time.sleep(LONG)
            self._cluster.links[pool].mend()

    def _replace_operator(self):
        with self._busy["operator"]:
            if operator := self._cluster.operator:
                with self._recorded("kill operator", operator):
                    operator.teardown()
                self._cluster.start_operator()

    def _strike_producer(self, name, number):
        with self._busy[number]:
            producer = self._cluster.producers[number]
            if name == "freeze producer":
                return self._freeze(name, producer, LONG)
            with self._recorded(name, producer):
                producer.teardown()
            return self._cluster.start_producer(number)
