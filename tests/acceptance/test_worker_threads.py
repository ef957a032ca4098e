"""A worker starts each of our threads when it first needs it, and leaves Celery alone until it meets guarded work."""

import psutil

from tests.support.waiting import stays, wait_for

#: It has the name of a guarded task of the callers', but no class of ours.
PLAIN_APP = """
import os, pickle
from celery import Celery
from celery.worker.control import inspect_command

app = Celery()
app.conf.update(pickle.load(open(os.environ["SITE_CONFIG"], "rb")))

@app.task(name="laned")
def echo(key, label, **_):
    return label

@inspect_command()
def pool_patches(state):
    pool = state.consumer.pool
    parts = (pool, pool._pool, pool._pool._result_handler)
    found = [(name, getattr(value, "__module__", "")) for part in parts for name, value in vars(part).items()]
    return [name for name, module in found if str(module).startswith("celery_lockable")]
"""


def count_threads(worker):
    return psutil.Process(worker.pid).num_threads()


def start_plain_worker(site, **config):
    (site.directory / "plain_app.py").write_text(PLAIN_APP)
    worker = site.start_worker(app="plain_app", **config)
    site.wait_until_listening(worker)
    return worker


def pool_patches(site, worker):
    return site.app.control.broadcast("pool_patches", destination=[worker.name], reply=True, timeout=30)[0][worker.name]


def test_a_worker_without_guarded_tasks_has_one_thread_of_ours_and_only_one_patch_of_its_pool(celery_setup):
    site = celery_setup
    celerys_own = count_threads(other := start_plain_worker(site, lockable_enabled=False))
    other.kill("SIGTERM"), other.wait()
    worker = start_plain_worker(site)
    assert site.app.send_task("laned", ("k", "plain")).get(30) == "plain"
    stays(lambda: count_threads(worker) == celerys_own + 1, 1)
    assert pool_patches(site, worker) == ["_recv_message"]

    assert site.tasks["laned"].delay("k", "guarded").get(30) == "guarded"
    assert "terminate_job" in pool_patches(site, worker)


def test_such_a_worker_finds_the_calls_that_a_dead_worker_has_left(celery_setup):
    site = celery_setup
    doomed = site.start_worker()
    site.tasks["laned"].delay("k", "first", hold="never")
    site.history.started("first")
    left = site.tasks["laned"].delay("k", "left")
    doomed.kill()
    start_plain_worker(site)
    assert left.get(30) == "left"


def test_a_worker_at_work_has_at_most_six_threads_of_ours(celery_setup):
    site = celery_setup
    celerys_own = count_threads(other := start_plain_worker(site, lockable_enabled=False))
    other.kill("SIGTERM"), other.wait()
    worker = site.start_worker()
    site.tasks["period"].delay().get(30)
    wait_for(site.app.send_task("period").failed)
    results = [site.tasks["laned"].delay("k", number) for number in range(20)]
    assert [result.get(30) for result in results] == list(range(20))
    wait_for(lambda: count_threads(worker) <= celerys_own + 6)
