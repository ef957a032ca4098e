"""``purge`` by the patterns ``task`` and ``lane``."""

import json
import signal
from collections import Counter

import pytest
from celery import states

from celery_lockable import ConfigurationError, operations
from celery_lockable.operations.purging import count_purgeable
from tests.support import failing_tasks
from tests.support.failing_tasks import command
from tests.support.limited_tasks import add_limited_tasks
from tests.support.waiting import wait_for

KILLED_PURGE = """
import os, signal
from celery_lockable import operations
from tests.support.failing_app import app

operations.purge(app, lane="acme:*", on_progress=lambda count: count == 50 and os.kill(os.getpid(), signal.SIGKILL))
"""


@pytest.fixture
def app(site):
    add_limited_tasks(site.app, site.directory)
    failing_tasks.add_to_site(site)
    return site.app


def revoked(results):
    return {name for name, result in results.items() if result.state == states.REVOKED}


def fill(app, count):
    """Give the tenant acme so many calls in seven lanes, each with an errback. Return their ids."""
    errback = app.tasks["errback"].s()
    return [app.tasks["hook"].apply_async((f"acme:{n % 7}",), link_error=errback).id for n in range(count)]


def test_only_a_star_is_a_wildcard_and_a_key_has_none(app):
    lanes = ["acme:1", "acme:2", "acme2:1", "Acme:1", "acme:*", "[a]cme:?", "acme:\n1"]
    slots = {lane: app.tasks["hook"].delay(lane) for lane in lanes}
    parked = {lane: app.tasks["hook"].delay(lane) for lane in lanes}
    assert operations.purge(app, "acme:*") == 1 and revoked(parked) == {"acme:*"} and not revoked(slots)
    assert operations.purge(app, lane="acme") == 0
    assert operations.purge(app, lane="[a]cme:?") == 2
    assert operations.purge(app, lane="acme:*") == 7
    assert revoked(slots) == revoked(parked) == set(lanes) - {"acme2:1", "Acme:1"}


def test_a_pattern_revokes_every_call_that_has_not_started_and_frees_its_lock(site, app):
    site.configure(lockable_lease=2)
    tasks, history = app.tasks, site.history
    site.start_worker(pool="threads")
    running = tasks["hook"].delay("acme:busy", hold="end")
    history.started("acme:busy")
    operations.pause(app, "acme:rate", kind="rate")
    calls = {
        "parked": tasks["hook_locked"].delay("acme:busy"),
        "retrying": tasks["hook"].delay("acme:retry", then=["retry_tomorrow"]),
        "backing off": tasks["hook"].delay("acme:down", back_off=[3600]),
        "debounced": tasks["kept_debounced"].apply_async(("acme:burst",), debounce_period=3600),
        "blocked": tasks["limited_in_order"].delay(["rate acme:rate 1/s"], "acme:blocked"),
        "in the broker": tasks["hook"].apply_async(("acme:queued",), queue="unread"),
        "countdown": tasks["hook"].apply_async(("acme:later",), countdown=3600),
        "locked countdown": tasks["hook_locked"].apply_async(("acme:later",), countdown=3600),
    }
    # These have no lane, whatever their rate is called.
    spared = [tasks["limited_acks_late"].apply_async((["rate acme:rate 1/s"],), countdown=it) for it in (None, 3600)]
    waits = (calls["retrying"], calls["countdown"], calls["locked countdown"], spared[1])
    wait_for(lambda: all(getattr(operations.explain(app, it), "state", "") == "scheduled" for it in waits))
    wait_for(lambda: "backs off" in operations.explain(app, calls["backing off"]).reason)
    wait_for(lambda: count_purgeable(app, lane="acme:*") == len(calls))

    assert operations.purge(app, lane="acme:*") == len(calls)
    assert revoked(calls) == set(calls) and not revoked(dict(enumerate(spared)))
    assert count_purgeable(app, lane="acme:*") == 0 and operations.failed(app) == []
    assert not tasks["hook_locked"].is_locked("acme:busy") and not tasks["hook_locked"].is_locked("acme:later")
    assert operations.purge(app, task="limited_*", lane="*") == 0 and operations.purge(app, task="limited_*") == 2
    history.release("end")
    later = tasks["hook"].delay("acme:down", "new")
    assert "backs off" in operations.explain(app, later).reason  # only a resume ends a lane's back-off
    operations.resume(app, lane="acme:down")
    assert running.get(30) == "acme:busy" and later.get(30) == "new"
    assert sorted(history.labels()) == ["acme:busy", "acme:down", "acme:retry", "new"]


def test_a_purge_by_key_also_revokes_the_call_that_is_held_back_in_its_slot(app):
    operations.pause(app, "api", kind="rate")
    calls = {number: app.tasks["limited_in_order"].delay(["rate api 1/s"], "acme") for number in range(2)}
    assert operations.purge(app, "acme") == 2 and revoked(calls) == {0, 1}


def test_a_purge_by_task_leaves_the_other_tasks_of_the_lane_in_their_order(app):
    results = [app.tasks[name].delay("shared") for name in ["hook", "entry"] * 3]
    assert operations.purge(app, task=app.tasks["hook"]) == 3
    assert operations.lane(app, "shared").task_id == results[1].id
    assert [it.task_id for it in operations.waiting(app, "shared")][-2:] == [results[3].id, results[5].id]


def test_a_purge_spares_the_calls_that_are_made_while_it_runs(app):
    fill(app, 50)
    later = []
    assert operations.purge(app, lane="acme:*", on_progress=lambda _: later.extend(fill(app, 1))) == 50
    assert len(later) == 50 == count_purgeable(app, task="hook")


def test_two_purges_at_once_record_each_ending_once(site, app, threads, redis_server):
    ids = fill(app, 200)
    purges = [threads.submit(operations.purge, app, **which) for which in ({"lane": "acme:*"}, {"task": "hook"})]
    assert sum(it.result() for it in purges) == len(ids)
    assert Counter(it["errback"] for it in site.history.events("errback")) == Counter(ids)
    assert not redis_server.our_keys("lockable:v1:{scheduler}:[^e]")  # an ending is remembered for a lease


def test_a_purge_that_is_killed_is_finished_by_the_next_and_records_each_ending_once(site, app, redis_server):
    site.configure(lockable_lease=2)
    ids = fill(app, 150)
    killed = site.spawn("purge", "-c", KILLED_PURGE)
    assert killed.wait() == -signal.SIGKILL, killed.logs()
    assert operations.purge(app, lane="acme:*") == 100
    assert {app.AsyncResult(it).state for it in ids} == {states.REVOKED}
    assert Counter(it["errback"] for it in site.history.events("errback")) == Counter(ids)
    wait_for(lambda: not redis_server.our_keys())


def test_the_command_asks_first_and_refuses_no_filter_and_no_match(app):
    fill(app, 9)
    for wrong in ([], ["acme:1", "--lane", "*"]):
        assert "Give either KEY" in command(app, "purge", "--yes", *wrong, status=2)
    assert "No waiting call matches the lane 'acme'" in command(app, "purge", "--lane", "acme", "--yes", status=1)
    assert "lane" in command(app, "purge", "--lane", "", "--yes", status=1)
    assert "Revoke 9 waiting calls" in command(app, "purge", "--task", "*", answer="n", status=1)
    for wrong in ({}, {"key": "acme:1", "task": "*"}, {"lane": "*", "kind": "rate"}):
        with pytest.raises(ConfigurationError):
            operations.purge(app, **wrong)
    assert json.loads(command(app, "purge", "--lane", "*:1", "-y", "--json"))["purged"] == 2
    assert "Revoked 7 waiting calls of the task 'hook'." in command(app, "purge", "--task", " hook ", answer="y")
