"""One run on one broker: make the calls, strike the faults, let it all settle, and note what is left."""

import contextlib
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.faults.cluster import Cluster, log_entries, time_of
from tests.faults.faults import Faults, deck_for, schedule
from tests.faults.workload import CALLS_MADE, LEASE, QUEUED, WORKERS_STOPPED
from tests.support.waiting import wait_for

#: With nothing happening for this long, whatever is left will stay.
_PATIENCE = QUEUED + 6 * LEASE
_LONGEST_SILENCE = 180
#: The share of the calls that are made before an upgrade stops the old workers.
_WORKERS_UPGRADED = 0.15
_ALARMS = (
    *("met an unexpected error", "Cannot guard", "Could not start", "Celery could not take", "Dropped an item"),
    *("this worker's step fails", "message cannot be read", "which cannot be sent", "Could not add a call again"),
    *("messages cannot be read", "Ignored a second cost"),
)


def run(directory, options):
    """Return the record. ``options`` are the command's, with one ``seed`` and one ``setup``."""
    with Cluster(directory, options) as cluster:
        cluster.start()
        faults = Faults(cluster)
        _disturb(cluster, faults, options)
        _settle(cluster, faults)
        _close(cluster)
        return cluster.record()


def _tend(cluster, faults):
    time.sleep(0.2)
    faults.revive()
    cluster.pace_producers()
    cluster.note_memory()
    cluster.restore_invisible()


def _disturb(cluster, faults, options):
    """Faults are spaced by calls, not by time, so that a slow machine is not struck more often."""
    with ThreadPoolExecutor(32) as threads:
        deck = deck_for(options.setup, options.only)
        faults_in_order = enumerate(schedule(f"{options.setup}:{options.seed}", options.faults, deck), start=1)
        is_upgrade = options.setup == "upgrade"
        steps = [(_WORKERS_UPGRADED, faults.upgrade_workers), (0.55, faults.upgrade_producers)] * is_upgrade
        first = _WORKERS_UPGRADED * is_upgrade
        gap = (1 - first) / (options.faults + 1)
        steps += [(first + n * gap, partial(faults.strike, *fault)) for n, fault in faults_in_order]
        struck = []
        for share, step in sorted(steps, key=lambda step: step[0]):
            while cluster.record().made < int(options.calls * share):
                _check_producers(cluster)
                _tend(cluster, faults)
            struck.append(threads.submit(step))
        while not all(each.done() for each in struck) or any(each.ready() for each in cluster.producers.values()):
            _check_producers(cluster)
            _tend(cluster, faults)
        for each in struck:
            each.result()
    _check_producers(cluster)


def _check_producers(cluster):
    assert time.time() < cluster.record().last_event + _LONGEST_SILENCE, "neither producers nor workers make progress"
    for producer in filter(None, [*cluster.producers.values(), cluster.operator]):
        assert (producer.popen.poll() or 0) <= 0, f"{producer.name} failed:\n{producer.logs()}"


def _settle(cluster, faults):
    """An idle worker keeps its serial queues, and no other key."""
    began = time.time()
    cluster.history.release(CALLS_MADE)
    while (quiet := time.time() - max(cluster.record().last_event, began)) < _PATIENCE:
        _tend(cluster, faults)
        if quiet > LEASE and not cluster.backlog() and all("{serial}" in key for key in cluster.keys_in_use()):
            return


def _close(cluster):
    cluster.history.write(event="closing")
    for worker in cluster.workers.values():
        worker.wait_for_log(" ready.")
        worker.kill("SIGTERM")
    for worker in cluster.workers.values():
        cluster.await_exit(worker)
    cluster.history.release(WORKERS_STOPPED)
    if cluster.operator:
        assert cluster.operator.wait() == 0, f"the operator failed:\n{cluster.operator.logs()}"
    with contextlib.suppress(AssertionError):
        wait_for(lambda: not cluster.keys_in_use(), LEASE + 1)
    for process in cluster.site.processes:
        for entry in log_entries(process, *_ALARMS):
            cluster.history.write(event="logged", process=process.name, entry=entry)
        for entry in log_entries(process, "was recorded as failed while"):
            task_id = re.search(r"\[([\w-]+)\] was recorded", entry)[1]
            cluster.history.write(event="rejoined", at=time_of(entry), id=task_id, process=process.name)
        for entry in log_entries(process, "died, so the call has failed"):
            cluster.history.write(event="given_up", at=time_of(entry), id=re.search(r"\[([\w-]+)\] died", entry)[1])
    cluster.history.write(event="aftermath", keys=cluster.keys_in_use(), **cluster.outcomes())
