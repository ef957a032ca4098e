"""The worker's main process runs ``on_locked`` and errbacks for calls that never ran. A slow one delays nobody else."""

import pytest
from celery import chord

from tests.support.site import LEASE
from tests.support.waiting import stays, wait_for

HANGING = """
import time
from celery_lockable import LockableTask
from tests.support.history import History
from tests.support.worker_app import app

history = History(".")

def hang(name, until="callbacks"):
    history.write(hanging=name)
    while not history.is_released(until):
        time.sleep(0.05)
    history.write(returned=name)

@app.task(name="hanging_errback")
def hanging_errback(request, error, traceback):
    hang(request.id)

@app.task(name="calls_back", base=LockableTask, lock_period=300, on_locked=lambda self, conflict: hang("on_locked"))
def calls_back():
    pass

@app.task(name="newest_wins", base=LockableTask, concurrency_key="k", concurrency_replace="waiting")
def newest_wins():
    hang("body", until="body")
"""


@pytest.fixture
def site(celery_setup):
    (celery_setup.directory / "hanging.py").write_text(HANGING)
    return celery_setup


def names(site, kind):
    return [event[kind] for event in site.history.events(kind)]


def hangs(site, name):
    wait_for(lambda: name in names(site, "hanging"), what=f"the callback of {name}")


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_calls_end_while_other_calls_callbacks_hang(site, pool):
    app, tasks, history = site.app, site.tasks, site.history
    hanging, quick = ({"link_error": app.signature(name)} for name in ("hanging_errback", "errback"))
    site.wait_until_listening(site.start_worker(app="hanging", pool=pool))
    app.send_task("calls_back").get(30), tasks["period"].apply_async(lock=300).get(30)

    # Skipped calls. There are more of them than one callback has threads.
    skipped = [app.send_task("calls_back") for _ in range(20)] + [app.send_task("period", **hanging)]
    hangs(site, "on_locked"), hangs(site, skipped[-1].id)

    # Celery calls the errbacks of a chord's body when it is told of the chord's last call.
    body = chord([app.signature("calls_back")], tasks["plain"].si().on_error(hanging["link_error"])).delay()
    hangs(site, body.id)

    # Revoked calls, which the worker takes out of their lane.
    tasks["laned"].delay("revoked", hold="never")
    history.started("revoked")
    revoked = [tasks["laned"].apply_async(("revoked",), **options) for options in (hanging, quick)]
    revoked[0].revoke(), hangs(site, revoked[0].id), revoked[1].revoke()

    last = app.send_task("period", **quick)
    wait_for(lambda: all(result.ready() for result in (*skipped, body, *revoked, last)))
    wait_for(lambda: set(names(site, "errback")) == {revoked[1].id, last.id})
    assert not names(site, "returned")
    history.release("callbacks")
    wait_for(lambda: names(site, "returned").count("on_locked") == 21)


def test_lanes_of_a_dead_worker_move_on_while_their_errbacks_hang(site):
    tasks, history = site.tasks, site.history
    doomed = site.start_worker(pool="threads")
    errback = site.app.signature("hanging_errback")
    lost = [tasks["laned"].apply_async((lane,), {"hold": "never"}, link_error=errback) for lane in "ab"]
    history.started("a"), history.started("b")
    following = [tasks["laned"].delay(lane, "next") for lane in "ab"]
    doomed.kill()
    site.start_worker(app="hanging")
    assert [result.get(30) for result in following] == ["next", "next"]
    for result in lost:
        hangs(site, result.id)
        assert result.state == "FAILURE"


def test_replaced_calls_end_while_their_errbacks_hang_and_a_warm_shutdown_waits_for_those(site):
    worker = site.start_worker(app="hanging", lockable_lease=150 * LEASE)
    site.app.send_task("newest_wins")
    hangs(site, "body")
    errback = site.app.signature("hanging_errback")
    *replaced, newest = [site.app.send_task("newest_wins", link_error=errback) for _ in range(3)]
    for result in replaced:
        hangs(site, result.id)
        assert result.state == "REVOKED"
    site.history.release("body")
    newest.get(30)
    worker.kill("SIGTERM")
    worker.wait_for_log("Warm shutdown")
    stays(worker.ready, 2)
    site.history.release("callbacks")
    assert worker.wait() == 0 and {result.id for result in replaced} <= set(names(site, "returned"))


def test_a_skipped_calls_message_is_kept_until_its_callbacks_have_run(site):
    site.start_worker(app="hanging")
    site.app.send_task("calls_back").get(30)
    wait_for(site.app.send_task("calls_back").failed)
    hangs(site, "on_locked")
    stays(lambda: site.redis.redis.hlen("unacked") == 1, 0.5)
    site.history.release("callbacks")
    wait_for(lambda: not site.redis.redis.hlen("unacked"))
