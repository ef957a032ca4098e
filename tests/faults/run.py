"""One run on one broker: make the calls, strike the faults, let it all settle, and note what is left."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

from tests.faults.cluster import Cluster, log_entries
from tests.faults.faults import Faults, schedule
from tests.faults.workload import QUEUED
from tests.support.site import LEASE
from tests.support.waiting import wait_for

#: With nothing happening for this long, whatever is left will stay.
_PATIENCE = QUEUED + 6 * LEASE
_ALARMS = ("met an unexpected error", "Cannot guard", "Could not start", "Celery could not take", "Dropped an item")


def run(directory, broker, options):
    """Return the record. ``options`` has ``seed``, ``calls``, ``faults``, ``rate`` and ``locks_off``."""
    with Cluster(directory, broker, options) as cluster:
        cluster.start()
        faults = Faults(cluster)
        _disturb(cluster, faults, options)
        _settle(cluster, faults)
        _close(cluster)
        return cluster.record()


def _tend(cluster, faults):
    time.sleep(0.2)
    faults.revive()
    cluster.restore_invisible()


def _disturb(cluster, faults, options):
    """Faults are spaced by calls, not by time, so that a slow machine is not struck more often."""
    with ThreadPoolExecutor(32) as threads:
        struck = []
        for index, fault in enumerate(schedule(options.seed, options.faults), start=1):
            while len(cluster.record().calls) < options.calls * index // (options.faults + 1):
                _check_producers(cluster)
                _tend(cluster, faults)
            struck.append(threads.submit(faults.strike, *fault))
        while not all(each.done() for each in struck) or any(each.ready() for each in cluster.producers.values()):
            _tend(cluster, faults)
        for each in struck:
            each.result()
    _check_producers(cluster)


def _check_producers(cluster):
    for producer in list(cluster.producers.values()):
        assert (producer.popen.poll() or 0) <= 0, f"{producer.name} failed:\n{producer.logs()}"


def _settle(cluster, faults):
    """An idle worker keeps its serial queues, and no other key."""
    began = time.time()
    while (quiet := time.time() - max(cluster.record().last_event, began)) < _PATIENCE:
        _tend(cluster, faults)
        if quiet > LEASE and not cluster.backlog() and all("{serial}" in key for key in cluster.redis.our_keys()):
            return


def _close(cluster):
    for worker in cluster.workers.values():
        worker.wait_for_log(" ready.")
        worker.kill("SIGTERM")
    for worker in cluster.workers.values():
        cluster.await_exit(worker)
    with contextlib.suppress(AssertionError):
        wait_for(lambda: not cluster.redis.our_keys(), LEASE + 1)
    for process in cluster.site.processes:
        for entry in log_entries(process, *_ALARMS):
            cluster.history.write(event="logged", process=process.name, entry=entry)
    cluster.history.write(event="aftermath", keys=cluster.redis.our_keys(), failed_ids=cluster.failed_ids())
