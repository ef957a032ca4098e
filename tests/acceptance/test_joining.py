"""A duplicate that joins the holder ends as the holder did, or runs in its place. It never waits for ever."""

import random
import time

import pytest
from celery import chord
from celery.exceptions import ChordError, WorkerLostError

from celery_lockable import operations, send_task
from tests.support.history import most_at_once
from tests.support.matrix import each_broker
from tests.support.processes import RedisServer
from tests.support.site import LEASE
from tests.support.waiting import wait_for


def join(site, task, label, **script):
    """A call with an id of its own, so that it cannot simply be given the holder's."""
    return site.tasks[task].apply_async(("k", label), script, task_id=f"id {label}")


def all_sleep(site, results):
    wait_for(lambda: all(getattr(operations.explain(site.app, it.id), "state", "") == "joined" for it in results))


@each_broker
def test_workflows_share_one_run_of_a_step_and_go_on(second):
    second.configure(lockable_lease=300)
    second.start_workers(2)
    step, echo, history = second.tasks["joining"], second.tasks["echo"], second.history
    holder = step.delay("k", "the value", hold="end")
    history.started("the value")
    first_step = (step.si("k") | echo.s("first"))()
    later_step = (echo.si() | step.si("k") | echo.s("later"))()
    in_a_chord = chord([step.si("k"), step.si("k"), echo.si("other")], echo.s())()
    plain = second.app.send_task("joining", ("k",))
    all_sleep(second, [first_step.parent, later_step.parent, plain])
    assert operations.explain(second.app, plain.id).blocked_by == [holder.id]
    assert step.delay("k").id == holder.id
    history.release("end")
    assert first_step.get(30) == ["the value", "first"] and later_step.get(30) == ["the value", "later"]
    assert in_a_chord.get(30) == [["the value", "the value", ["other"]]] and plain.get(30) == "the value"
    assert history.labels() == ["the value"]
    assert {event["holder_id"] for event in history.events("holder_id") if event["signal"] == "call_joined"} == {
        holder.id
    }


def test_equal_calls_in_one_chord_share_one_run(second):
    result = chord([second.tasks["joining"].si("k", n) for n in range(3)], second.tasks["echo"].s())()
    second.start_worker()
    assert result.get(30) == [[0, 0, 0]] and second.history.labels() == [0]


@pytest.mark.parametrize("task", ["joining", "joining_started"])
def test_joined_calls_wait_through_retries_and_share_the_final_error(second, task):
    holder = second.tasks[task].delay("k", "holder", then=["retry", "raise"])
    errback = second.tasks["errback"].s()
    joined = [second.tasks[task].apply_async(("k", n), link_error=errback) for n in range(3)]
    second.start_worker()
    for result in (holder, *joined):
        with pytest.raises(ValueError, match="holder"):
            result.get(30)
    wait_for(lambda: {event["errback"] for event in second.history.events("errback")} == {it.id for it in joined})
    assert second.history.labels() == ["holder"] * 2
    second.no_keys_left()


def test_a_call_that_joins_a_late_holder_does_not_get_the_result_of_its_stand_in(second):
    task, history = second.tasks["joining"], second.history
    task.apply_async(("k", "late holder"), {"hold": "end"}, queue="later")
    stand_in, early = join(second, "joining", "stand-in"), task.apply_async(("k", "early"), task_id="a", queue="last")
    assert task.unlock("k")  # as if it had lapsed
    second.start_worker()
    assert stand_in.get(30) == "stand-in"
    second.app.control.add_consumer("later")
    history.started("late holder")
    late = join(second, "joining", "late")
    second.app.control.add_consumer("last")
    assert early.get(30) == "stand-in"
    history.release("end")
    assert late.get(30) == "late holder"


@pytest.mark.parametrize("ending", ["die", "ignore", "cancelled", "worker killed"])
def test_if_the_holder_leaves_no_result_one_joined_call_runs_and_the_others_share_that(second, ending):
    worker = second.start_worker()
    task, history = second.tasks["joining"], second.history
    if ending == "cancelled":
        holder = task.apply_async(("k", "holder"), countdown=300)
    else:
        holder = task.delay("k", "holder", hold="end", then=[ending])
        history.started("holder")
    joined = [join(second, "joining", n, seconds=0.2) for n in range(4)]
    all_sleep(second, joined)
    if ending == "cancelled":
        assert operations.cancel(second.app, holder.id)
    if ending == "worker killed":
        worker.kill()
        second.start_worker()
    history.release("end")
    values = {result.get(30) for result in joined}
    assert [label for label in history.labels() if label != "holder"] == list(values) and len(values) == 1


def test_joining_outlasts_the_workers_and_a_joined_call_can_be_cancelled(second):
    worker = second.start_worker()
    holder = second.tasks["joining_late"].apply_async(("k", "holder"), queue="later")
    cancelled, kept = join(second, "joining_late", "cancelled"), join(second, "joining_late", "kept")
    all_sleep(second, [cancelled, kept])
    assert operations.cancel(second.app, cancelled.id)
    worker.kill()
    second.start_worker("-Q", "celery,later")
    assert (holder.get(30), kept.get(30), cancelled.state) == ("holder", "holder", "REVOKED")
    second.no_keys_left()


@pytest.mark.parametrize(("pool", "dies"), [("prefork", False), ("threads", False), ("threads", True)])
def test_joined_calls_end_when_a_full_backend_has_room_again(second, tmp_path, request, pool, dies):
    locks, backend = RedisServer(tmp_path / "locks"), second.redis.redis
    request.addfinalizer(locks.teardown)
    second.configure(broker_url=locks.url, lockable_redis=locks.url)
    worker = second.start_worker(pool=pool)
    holder = second.tasks["joining"].delay("k", "the value", hold="end")
    second.history.started("the value")
    duplicate = second.tasks["joining"].si("k").set(queue="later")  # no worker serves it until the backend is full
    alone = duplicate.apply_async(task_id="alone")
    in_a_chord = chord([duplicate.clone(), duplicate.clone()], second.tasks["echo"].s())()
    second.history.release("end")
    holder.get(30)
    backend.config_set("maxmemory", 1)
    second.wait_until_listening(worker)
    second.app.control.add_consumer("later")
    worker.wait_for_log("Celery could not record the failure", 3)
    second.tasks["plain"].apply_async(("plain",), ignore_result=True), second.history.ended("plain")
    time.sleep(2 * LEASE)
    if dies:
        worker.kill()
        second.start_worker("-Q", "celery,later", pool=pool)
    backend.config_set("maxmemory", 0)
    assert alone.get(30) == "the value"
    if dies:  # they are not acks_late, and their chord must not hear of them twice
        with pytest.raises((ChordError, WorkerLostError), match="its worker died"):
            in_a_chord.get(30)
    else:
        assert in_a_chord.get(30) == [["the value"] * 2]


def test_a_holder_that_replaces_itself_leaves_nobody_waiting(second):
    second.start_worker()
    holder = second.tasks["joining"].delay("k", "holder", hold="end", then=["replace"])
    second.history.started("holder")
    joined = [join(second, "joining", n) for n in range(2)]
    all_sleep(second, joined)
    second.history.release("end")
    assert [result.get(30) for result in (holder, *joined)] == ["holder replaced"] * 3
    second.no_keys_left()


@pytest.mark.parametrize("how", ["directly", "through another", "replace"])
def test_a_call_that_would_join_its_own_ancestor_does_not_wait_for_it(second, how):
    second.start_worker()
    outcome = second.tasks["calls_itself"].delay("k", how).get(30, propagate=False)
    assert outcome == "ran" if how == "replace" else "TaskLocked" in outcome  # a replaced task frees its lock
    second.no_keys_left()


@each_broker
def test_calls_that_join_as_holders_start_retry_and_end_all_get_a_value_that_a_run_returned(second):
    second.start_workers(2, concurrency=3)
    chance, results = random.Random(7), []
    for n in range(120):
        script = {"seconds": chance.uniform(0, 0.08), "then": ["retry_now"] * (chance.random() < 0.1)}
        results.append(join(second, "joining_late", n, **script))
        time.sleep(chance.uniform(0, 0.04))
    values = [result.get(60) for result in results]
    assert set(values) == set(second.history.labels()) and 1 < len(set(values)) < 120
    assert most_at_once(second.history.runs()) == 1
    second.no_keys_left()


def test_a_joined_call_never_gets_the_result_of_another_run_under_its_holders_id(second):
    second.start_worker(concurrency=3)
    task, history = second.tasks["joining"], second.history
    for label, then in [("first", []), ("second", ["ignore"])]:
        task.apply_async(("k", label), {"hold": label, "then": then}, task_id="nightly")
        joined = join(second, "joining", f"beside {label}")
        history.started(label), history.release(label)
        assert joined.get(30) == ("beside second" if then else label)
        time.sleep(0.3)  # a result up to 0.1 s older than the holder counts as its own, as clocks differ

    for key in "ab":  # one id holds two locks, and leaves no result
        task.apply_async((key, "both"), {"hold": "both", "then": ["ignore"] * 2}, task_id="both")
    history.started("both", 2)
    joined = [task.apply_async((key, key), task_id=key) for key in "ab"]
    history.release("both")
    assert [result.get(30) for result in joined] == ["a", "b"]


def test_a_joined_call_waits_neither_for_run_limits_nor_for_the_end_of_its_holders_period(second):
    second.start_worker()
    call = second.tasks["limited"].s(["rate api 1/h"], "k").set(lock_key="k", lock_until="finished", on_locked="join")
    call.apply_async(kwargs={"label": "limited", "hold": "end"})
    second.history.started("limited")
    limited = call.apply_async(task_id="limited")
    second.history.release("end")
    assert second.tasks["period"].apply_async(("p", "period"), lock_key="p").get(30) == "period"
    in_period = second.tasks["joining"].apply_async(task_id="in the period", lock_key="p")
    assert (limited.get(15), in_period.get(10)) == ("limited", "period")


def test_joined_calls_of_a_task_that_cannot_share_a_result_run_in_turn(second):
    second.start_worker(concurrency=3)
    second.app.tasks.pop("plain")  # so the caller cannot tell that it is no LockableTask
    options = {"lock_key": "k", "lock_until": "finished", "on_locked": "join"}
    results = [send_task(second.app, "plain", ("k", n), {"seconds": 0.5}, task_id=str(n), **options) for n in range(3)]
    assert [result.get(30) for result in results] == [0, 1, 2] and most_at_once(second.history.runs()) == 1
