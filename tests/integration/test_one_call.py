"""Explaining, listing and cancelling calls that no worker has."""

import random
import time

import pytest
from celery import chord
from celery.exceptions import ChordError, TaskRevokedError

from celery_lockable import ConfigurationError, LockableError, operations, runtime
from celery_lockable.model.routes import broker_of
from celery_lockable.operations import reasons
from celery_lockable.operations.lane_info import read_lane
from celery_lockable.scheduler import Report, Scheduler, Step
from celery_lockable.store.connections import Link
from tests.integration.test_operations import stored_calls
from tests.support.long_lanes import PADDING, in_the_middle_of_a_long_lane


@pytest.fixture
def app(site):
    return site.app


def fill(app, count, lane="a", task="laned", **options):
    return [app.tasks[task].apply_async((lane, number), **options).id for number in range(count)]


def waiting_ids(app, lane="a", **options):
    return [call.task_id for call in operations.waiting(app, lane, **options)]


def end_front_call(app, lane="a"):
    """Start it and end it, as a worker would."""
    store, broker = runtime.store_for(app), broker_of(app).name
    (front,) = store.run(read_lane(store, lane)).slots
    (call,) = store.run(Scheduler(store).step(Step("worker", None, broker, messages=[{"id": front.id}]))).handed
    store.run(Scheduler(store).end(Report(call.token, call.ticket, "done")))
    return call.task_id


def test_a_parked_call_knows_its_place_in_two_round_trips(app, round_trips):
    ids = fill(app, 4)
    operations.explain(app, ids[1]), round_trips.clear()
    info = operations.explain(app, app.AsyncResult(ids[3]))
    assert len(round_trips) == 2 and "3rd in line" in info.reason and 0 <= time.time() - info.since < 30
    assert (info.state, info.key, info.position, info.blocked_by, info.deliveries) == ("parked", "a", 3, ids[:1], 0)
    assert operations.explain(app, "unknown") is None and not operations.cancel(app, "unknown")


def test_waiting_pages_through_a_lane(app):
    ids = fill(app, 260)
    assert waiting_ids(app) == ids[1:101] and waiting_ids(app, offset="5", limit=1000) == ids[6:]
    assert [call.position for call in operations.waiting(app, "a", offset=257)] == [258, 259]
    assert waiting_ids(app, offset=259) == waiting_ids(app, "other") == []
    with pytest.raises(ConfigurationError, match="offset"):
        operations.waiting(app, "a", offset=-1)


@pytest.mark.parametrize("options", [{"concurrency_key": "a"}, {}], ids=["in a lane", "in the broker"])
@pytest.mark.parametrize("lock", [{"lock": 60}, {"lock_until": "started"}, {"lock_until": "finished"}], ids=str)
def test_a_cancel_frees_the_lock_at_once_and_wins_once(app, lock, options):
    fill(app, 1)
    first = app.tasks["job"].apply_async(**lock, **options)
    assert [operations.cancel(app, first.id) for _ in range(2)] == [True, False]
    assert operations.explain(app, first.id) is None and not app.tasks["job"].apply_async(**lock, **options).duplicate
    with pytest.raises(TaskRevokedError, match="cancelled"):
        first.get(5)


def test_a_cancel_whose_reply_is_lost_still_wins(app, monkeypatch):
    results, ask = [app.AsyncResult(fill(app, 2)[1]), app.tasks["finished"].delay()], Link.ask
    monkeypatch.setattr(Link, "ask", lambda *args, **kwargs: (ask(*args, **kwargs), ask(*args, **kwargs))[1])
    assert [(operations.cancel(app, result.id), result.state) for result in results] == [(True, "REVOKED")] * 2


def test_a_cancelled_step_fails_its_workflow(app):
    fill(app, 1)
    step, plain = app.tasks["laned"].si("a"), app.tasks["plain"].si()
    chained = (step.clone() | plain.clone())()
    assert operations.cancel(app, chained.parent.id) and chained.state == "REVOKED"
    joined = chord([step.clone()], plain.clone())()
    assert operations.cancel(app, joined.parent[0].id)
    with pytest.raises((ChordError, TaskRevokedError)):
        joined.get(5)
    assert app.AsyncResult(joined.id).ready()


def test_a_call_deep_in_a_lane_knows_its_exact_place_and_is_cancelled(app, redis_server):
    ids = fill(app, 5)
    with in_the_middle_of_a_long_lane(app, redis_server.redis, "a"):
        assert operations.explain(app, ids[3]).position == PADDING + 3
        assert operations.cancel(app, ids[2])
    assert operations.explain(app, ids[3]).position == 2 and operations.lane(app, "a").waiting == 3
    assert operations.purge(app, "a") == 3


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_cancels_and_pauses_keeps_the_order_and_leaves_nothing(app, redis_server, seed):
    chance, model, is_paused, has_slot = random.Random(seed), [], False, False
    for action in chance.choices(["call", "cancel", "end", "pause"], [8, 3, 3, 1], k=80):
        if action == "call":
            model += fill(app, 1, ignore_result=True)
        elif action == "pause":
            assert (operations.resume if is_paused else operations.pause)(app, lane="a")
            is_paused = not is_paused
        elif action == "end" and has_slot:
            assert end_front_call(app) == model.pop(0)
            has_slot = False
        elif action == "cancel" and model:
            index = chance.randrange(len(model))
            assert operations.cancel(app, model.pop(index))
            has_slot &= index > 0
        has_slot |= bool(model) and not is_paused
        parked = model[has_slot:]
        assert waiting_ids(app) == parked and operations.lane(app, "a").waiting == len(parked)
        assert not parked or operations.explain(app, parked[-1]).position == len(parked)
    operations.resume(app, lane="a")
    assert [end_front_call(app) for _ in model] == model and not stored_calls(redis_server)


@pytest.mark.parametrize("task", ["laned", "finished", "period", None])
def test_any_other_call_takes_two_round_trips_too(app, round_trips, monkeypatch, task):
    monkeypatch.setattr(reasons, "_USUAL_WAIT", 1000)
    task_id = app.tasks[task].delay().id if task else "unknown"
    operations.explain(app, task_id), round_trips.clear()
    assert getattr(operations.explain(app, task_id), "state", None) == (task and "queued") and len(round_trips) == 2


def test_a_cancel_that_cannot_record_is_finished_by_the_next(app, redis_server, monkeypatch):
    chained = (app.tasks["laned"].si("a") | app.tasks["plain"].si())()
    with monkeypatch.context() as patch, pytest.raises(LockableError, match=r"will never run.*ZeroDivisionError"):
        patch.setattr(type(app.backend), "mark_as_failure", lambda *args, **kwargs: 1 / 0)
        operations.cancel(app, chained.parent.id)
    assert operations.cancel(app, *fill(app, 1))  # the lane fills and empties meanwhile
    assert operations.cancel(app, chained.parent.id) and chained.state == "REVOKED" and not stored_calls(redis_server)


def test_following_a_call_never_scans_the_keyspace(app, redis_server):
    ids, locked = fill(app, 3), app.tasks["finished"].delay().id
    redis_server.redis.config_resetstat()
    assert operations.explain(app, ids[2]) and waiting_ids(app) and list(operations.list_locks(app, locked))
    assert operations.pause(app, lane="a") and operations.resume(app, lane="a")
    assert operations.cancel(app, ids[1]) and operations.cancel(app, locked)
    assert not {"cmdstat_scan", "cmdstat_keys"} & redis_server.redis.info("commandstats").keys()
