"""A pool whose children are spawned, as on macOS, guards tasks as one whose children are forked."""

import itertools
from contextlib import suppress

import celery
import pytest

from celery_lockable import ConfigurationError, Lock, TaskLocked
from tests.support import scripts
from tests.support.waiting import wait_for

pytestmark = pytest.mark.skipif(celery.VERSION < (5, 7), reason="Celery has no worker_pool_start_method before 5.7")

APP = """
import os, pickle, redis
from celery import Celery, signals
from celery_lockable import set_redis

config = pickle.load(open(os.environ["SITE_CONFIG"], "rb"))
url = {url!r}
app = Celery("spawning", include=["tests.support.spawned_tasks"])
app.add_defaults({{"lockable_key_prefix": "default"}})  # Celery does not pass defaults on to a spawned child
{naming}
app.config_from_object(config)
"""

NAMINGS = {
    "a client": "app.conf.lockable_redis = redis.Redis.from_url(url)",
    "a function": "config['lockable_redis'] = lambda: redis.Redis.from_url(url)",
    "set_redis with a client": "set_redis(redis.Redis.from_url(url))",
    "set_redis in the main process": "signals.worker_init.connect(lambda **_: set_redis(url), weak=False)",
}

AS_ON_MACOS = """
import billiard
from celery_lockable import current_lease, lockable_task

billiard.set_start_method("spawn", force=True)
os.environ["LOCKS_URL"], config = url, "named_settings"

@lockable_task(app, name="of_the_app", concurrency_key="{key}")
def of_the_app(key):
    return current_lease().fence
"""

SETTINGS = """
import os, pickle, redis

globals().update(pickle.load(open(os.environ["SITE_CONFIG"], "rb")), worker_pool_start_method="fork")
lockable_redis = lambda: redis.Redis.from_url(os.environ["LOCKS_URL"])
"""


def start_spawning_worker(site, naming, *options, **keywords):
    """Its locks are in another database than its broker, so a child that overlooked ``naming`` would be noticed."""
    url = site.redis.url.removesuffix("/0") + "/5"
    (site.directory / "spawning.py").write_text(APP.format(url=url, naming=naming))
    site.configure(worker_pool_start_method="spawn", worker_proc_alive_timeout=60)
    worker = site.start_worker(*options, app="spawning", **keywords)
    site.configure(lockable_redis=url, lockable_key_prefix="default")
    return worker


def check_that_a_body_has_the_workers_redis(site):
    result = site.app.send_task("takes_locks")
    wait_for(lambda: site.history.events("holds_locks") or result.ready(), 60)
    assert Lock("inner").locked()
    site.history.release("locks")
    result.get(30)


@pytest.mark.parametrize("naming", list(NAMINGS)[1:])
def test_a_spawned_child_uses_the_workers_redis_however_that_is_named(celery_setup, naming):
    start_spawning_worker(celery_setup, NAMINGS[naming], concurrency=1)
    check_that_a_body_has_the_workers_redis(celery_setup)


def test_children_that_billiard_spawns_unasked_work_with_a_module_of_settings(celery_setup):
    """This is the default on macOS, where Celery's own setting still says "fork"."""
    (celery_setup.directory / "named_settings.py").write_text(SETTINGS)
    start_spawning_worker(celery_setup, AS_ON_MACOS, concurrency=1)
    assert celery_setup.app.send_task("is_spawned").get(60)
    check_that_a_body_has_the_workers_redis(celery_setup)
    with pytest.raises(ConfigurationError, match="would bypass"):
        celery_setup.app.send_task("celery.map", (celery_setup.app.signature("of_the_app"), ["k"])).get(30)
    assert celery_setup.app.send_task("of_the_app", ("k",)).get(30) > 0


def test_a_client_does_not_stop_a_spawning_worker_that_has_the_package_turned_off(celery_setup):
    start_spawning_worker(celery_setup, NAMINGS["a client"], concurrency=1, lockable_enabled=False)
    assert celery_setup.app.send_task("celery.map", (celery_setup.app.signature("locked"), ["k"])).get(60) == [None]


def test_a_child_that_cannot_get_the_workers_client_says_so_and_takes_no_lock_elsewhere(celery_setup):
    naming = "signals.worker_init.connect(lambda **_: set_redis(redis.Redis.from_url(url)), weak=False)"
    start_spawning_worker(celery_setup, naming, concurrency=1)
    assert celery_setup.app.send_task("is_spawned").get(60)
    with pytest.raises(ConfigurationError, match="spawned"):
        celery_setup.app.send_task("takes_locks").get(30)


def test_each_feature_works_in_spawned_children(celery_setup):
    celery_setup.configure(lockable_serial_queues=["serial"], task_routes={"serial": {"queue": "serial"}})
    worker = start_spawning_worker(celery_setup, NAMINGS["a client"], "--task-events")
    assert celery_setup.app.send_task("is_spawned").get(60)
    check_that_a_body_has_the_workers_redis(celery_setup)
    check_that_maps_are_refused(celery_setup)
    check_that_bodies_take_turns(celery_setup)
    check_second_calls(celery_setup)
    check_that_a_child_reports_a_skipped_step(celery_setup, worker)
    check_that_the_newest_call_wins(celery_setup)
    check_that_maps_are_refused(celery_setup)  # in the child that has replaced the stopped one too


def check_that_maps_are_refused(site):
    def signature(name, items):
        return site.app.signature(name), items

    for name in ("locked", "in_lane", "debounced", "in_semaphore", "serial"):
        for builtin, items in (("celery.map", ["k"]), ("celery.starmap", [["k"]])):
            with pytest.raises(ConfigurationError, match="would bypass"):
                site.app.send_task(builtin, signature(name, items)).get(30)
    with pytest.raises(ConfigurationError, match="would bypass"):
        celery.chunks(*signature("in_lane", [["k"], ["k"]]), 1, app=site.app).delay().get(30)
    assert site.app.send_task("celery.starmap", signature("unguarded", [["k", 1], ["k", 2]])).get(30) == [1, 2]


def check_that_bodies_take_turns(site):
    names = ("in_lane", "in_semaphore", "serial")
    for result in [site.app.send_task(name, ("k", label)) for name in names for label in range(4)]:
        result.get(30)
    for name in names:
        runs = [event for event in site.history.events("ran") if event["ran"] == name]
        assert sorted(run["label"] for run in runs) == [0, 1, 2, 3]
        assert all(earlier["end"] <= later["start"] for earlier, later in itertools.pairwise(runs))


def has_begun(site, label):
    return label in [event["began"] for event in site.history.events("began")]


def check_second_calls(site):
    *_, last = [site.app.send_task("debounced", ("k", f"burst {number}")) for number in range(3)]
    assert last.get(30) == "burst 2"
    assert not has_begun(site, "burst 0")

    site.app.send_task("joining", ("k", "holder", "joined"))
    wait_for(lambda: has_begun(site, "holder"))
    duplicate = site.app.send_task("joining", ("k", "duplicate"))
    wait_for(lambda: duplicate.id in [event["joined"] for event in site.history.events("joined")])
    site.history.release("joined")
    assert duplicate.get(30) == "holder"


def check_that_a_child_reports_a_skipped_step(site, worker):
    """The child that runs a chain's first step sends the second, finds its lock held, and records that."""
    holder, failures = site.app.send_task("locked", ("k", "locked", "skipped")), {}
    wait_for(lambda: has_begun(site, "locked"))
    with site.app.connection_for_read() as connection:
        handlers = {"task-failed": lambda event: failures.update({event["uuid"]: event["hostname"]})}
        with site.app.events.Receiver(connection, handlers).consumer_context(wakeup=False) as (listening, *_):

            def has_heard(task_id):
                with suppress(TimeoutError):
                    listening.drain_events(timeout=0.1)
                return task_id in failures

            has_heard(None)  # the first read subscribes
            skipped = (site.app.signature("unguarded", ("k", "k")) | site.app.signature("locked")).delay()
            wait_for(lambda: has_heard(skipped.id))
    assert failures[skipped.id] == worker.name
    with pytest.raises(TaskLocked):
        skipped.get(30)
    site.history.release("skipped")
    holder.get(30)
    assert site.app.send_task("locked", ("k", "again")).get(30) == "again"


def check_that_the_newest_call_wins(site):
    scripts.install(site.directory)
    try:
        site.app.send_task("newest", ("script", True))
        scripts.started(site.directory, "script")
        assert site.app.send_task("newest", ("script", False)).get(60) == []
    finally:
        scripts.kill_all(site.directory)
