"""Several queues, brokers and workers on one Redis, and workers that come and go."""

import time

import pytest
from celery import chord
from celery.exceptions import NotRegistered

from celery_lockable import Lock, Semaphore, operations
from tests.support.matrix import each_transport
from tests.support.site import APP
from tests.support.tasks import make_app
from tests.support.waiting import stays, wait_for
from tests.support.watched_tasks import count_messages, store, watched


@pytest.fixture
def site(celery_setup):
    return watched(celery_setup)


@pytest.mark.parametrize("limit", ["lock shared", "rate shared 50/s"])
def test_fleets_that_are_down_or_busy_do_not_keep_a_shared_limit_from_another(site, limit):
    site.configure(lockable_lease=30)
    task, history = site.tasks["limited_in_order"], site.history
    site.start_worker("-Q", "busy", concurrency=1)
    site.tasks["laned"].apply_async(("blocker",), {"hold": "end"}, queue="busy")
    history.started("blocker")
    for number in range(90):
        task.apply_async(([limit], f"stalled {number}"), queue=("down", "busy")[number % 2], ignore_result=True)
    for number in range(60):
        task.delay([limit], f"key {number}", "healthy")
    site.start_worker()
    history.ended("healthy", count=60, timeout=40)  # a second for each call of either kind would be too long
    assert len(history.runs()) == 61


def test_overdue_bursts_of_an_app_that_shares_only_redis_are_left_to_it(site):
    other = make_app({"broker_url": site.redis.url[:-1] + "1", "lockable_redis": site.redis.url}, site.directory)
    for number in range(500):
        other.tasks["job"].apply_async((f"theirs {number}",), debounce_period=0.01, ignore_result=True)
    other.close()
    ours = site.tasks["job"].apply_async(("ours",), debounce_period=0.01)
    site.start_worker()
    assert ours.get(30) == "ours" and site.history.labels() == ["ours"]


@each_transport
def test_a_queue_whose_calls_wait_has_one_message_while_it_has_no_worker(site):
    tasks, worker = site.tasks, site.start_worker()
    site.queues.add("bursts")
    with Lock("a"):
        results = [tasks["limited"].delay(["lock a"], number) for number in range(3)]
        assert count_messages(site, "celery") == 0
        worker.kill("SIGTERM")
        worker.wait()
        results.append(tasks["limited"].delay(["lock a"], 3))
        results += [tasks["debounced"].apply_async((number,), queue="bursts") for number in (4, 5)]
        wait_for(lambda: count_messages(site, "celery") and count_messages(site, "bursts"))
        assert (count_messages(site, "celery"), count_messages(site, "bursts")) == (1, 1)
    site.start_worker("-Q", "celery,bursts")
    assert [result.get(30) for result in results] == list(range(6))
    assert len(site.history.runs()) == 6


def test_a_call_that_stays_ready_is_published_once_and_only_within_its_limits_room(site):
    def published():
        entries = site.redis.redis.lrange("unserved", 0, -1)
        return [sum(f"'{key}'".encode() in entry for entry in entries) for key in ("lane", "permits")]

    tasks = site.tasks
    site.start_worker()  # any worker of the broker publishes
    with Semaphore("s", 2), Semaphore("s", 2):
        calls = [tasks["limited"].si(["semaphore s 2"], "permits", number) for number in range(6)]
        results = [call.apply_async(queue="unserved") for call in calls]
        results += [store(tasks["job"].si("lane", n).set(queue="unserved"), f"lane {n % 3}") for n in range(6)]
    wait_for(lambda: published() == [3, 2], what="a message for each lane, and one for each permit")
    stays(lambda: published() == [3, 2], 3)
    site.start_worker("-Q", "unserved")
    assert [result.get(30) for result in results] == [*range(6)] * 2
    wait_for(lambda: not count_messages(site, "unserved"))
    assert len(site.history.runs()) == 12


def test_calls_of_a_task_that_a_deploy_has_removed_fail_and_their_lanes_go_on(site):
    tasks, history, old = site.tasks, site.history, site.start_worker(concurrency=3)
    with Lock("a"):
        removed = [
            tasks["limited_in_order"].delay([], "late", hold="end"),
            tasks["limited"].apply_async(([], "early"), {"hold": "end"}, concurrency_key="early"),
            tasks["limited_once"].apply_async((["lock a"], "waiting"), concurrency_key="waiting"),
        ]
        behind = [tasks["laned"].delay(lane, "behind") for lane in ("late", "early", "waiting")]
        history.started("late"), history.started("early")
        old.kill()
    site.start_worker(app=APP)
    assert [result.get(30) for result in behind] == ["behind"] * 3
    assert [type(result.get(30, propagate=False)) for result in removed] == [NotRegistered] * 3
    site.no_keys_left()


def test_a_chord_ends_if_a_members_worker_dies_between_storing_its_result_and_telling_the_chord(site):
    tasks = site.tasks
    result = chord([tasks["dies_before_telling_its_chord"].si("lane", n) for n in range(2)], tasks["echo"].s())()
    site.start_worker(wait=False).wait()
    assert result.parent[0].state == "SUCCESS"
    site.start_worker()
    assert result.get(30) == [[0, 1]]


def test_redis_works_for_each_call_and_not_for_each_worker(site):
    def count_scripts():
        return site.redis.redis.info("commandstats").get("cmdstat_evalsha", {"calls": 0})["calls"]

    def scripts_during(work):
        """Besides the one that each worker sends every second."""
        before, began = count_scripts(), time.monotonic()
        work()
        return count_scripts() - before - len(site.processes) * (time.monotonic() - began)

    def send_bursts():
        earlier = len(site.history.runs())
        for number in range(calls):
            site.tasks["job"].apply_async((earlier + number,), debounce_period=0.1, ignore_result=True)
            time.sleep(0.02)
        site.history.ended(count=earlier + calls)

    def revoke_plain_tasks():
        ids = [f"plain {len(site.processes)} {number}" for number in range(calls)]
        site.app.control.revoke(ids)
        # Workers deal with revokes in order. This one is sent as by a process without the package.
        last = site.tasks["laned"].delay("paused")
        site.app.control.broadcast("revoke", arguments={"task_id": last.id})
        wait_for(last.ready)

    site.configure(lockable_lease=30)
    calls, counts = 100, {}
    operations.pause(site.app, lane="paused")
    for workers in (1, 3):
        site.wait_until_listening(*site.start_workers(workers - len(site.processes), concurrency=4))
        counts[workers] = scripts_during(send_bursts), scripts_during(revoke_plain_tasks)
    assert counts[1][0] <= 6 * calls and counts[3][0] <= 1.5 * max(counts[1][0], 4 * calls)
    assert counts[3][1] < calls
