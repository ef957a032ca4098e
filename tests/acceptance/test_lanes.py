"""Concurrency keys in ordinary use."""

import uuid
from datetime import date

import pytest
from celery import chain, chord, group

from celery_lockable import LaneFull
from tests.support.history import most_at_once
from tests.support.matrix import each_broker, each_transport
from tests.support.waiting import stays


@pytest.mark.timeout(600)
def test_one_tenants_backlog_does_not_delay_another(celery_setup):
    task, history = celery_setup.tasks["laned"], celery_setup.history
    celery_setup.start_worker()
    for number in range(10_000):
        task.apply_async(("big", number), {"hold": "never"}, ignore_result=True)
    assert task.delay("small").get(10) == "small"
    assert history.labels() == [0, "small"]


def test_tasks_share_a_key_and_the_limit_is_reached_but_never_passed(celery_setup):
    tasks, history = celery_setup.tasks, celery_setup.history
    celery_setup.start_workers(2, pool="threads", concurrency=4)
    for number in range(12):
        task = tasks["job" if number % 2 else "job_late"]
        task.apply_async(
            ("k", number), {"hold": "end", "seconds": 0.02}, concurrency_key="shared", concurrency_limit="3"
        )
    for number in range(3):
        history.started(number)
    stays(lambda: len(history.runs()) == 3, 0.5)
    history.release("end")
    history.ended(count=12)
    assert most_at_once(history.runs()) == 3


@each_transport
def test_a_parked_call_keeps_everything(celery_setup):
    celery_setup.configure(accept_content=["json", "pickle"], lockable_lease=30)
    celery_setup.queues.add("other")
    tasks, history = celery_setup.tasks, celery_setup.history
    celery_setup.start_worker("-Q", "celery")
    other = celery_setup.start_worker("-Q", "other")
    tasks["laned"].delay("lane", "first", hold="end")

    def parked(*args, **options):
        return tasks["echo"].s(*args).set(concurrency_key="lane", **options)

    routed = tasks["laned"].apply_async(("lane", "routed"), queue="other", task_id="my-id", priority=3)
    linked = tasks["echo"].s("link")
    link_result = linked.freeze()
    parked("linked", headers={"tenant": "é"}, compression="zlib").apply_async(link=linked)
    pickled = tasks["laned"].apply_async(("lane", "pickled"), {"then": {0: "return", date.min: 1}}, serializer="pickle")
    failing = tasks["laned"].apply_async(("lane", "fails"), {"then": ["raise"]}, link_error=tasks["errback"].s())
    chained, grouped = chain(parked(1), parked(2))(), group(parked(3), parked(4))()
    chorded = chord([parked(5), parked(6)], parked())()
    history.started("first")
    assert history.labels() == ["first"] and not history.events("echo")
    history.release("end")

    assert routed.get(30) == "routed" and [(run.id, run.host) for run in history.runs("routed")] == [
        ("my-id", other.name)
    ]
    assert link_result.get(30) == [["linked"], "link"] and history.events("echo")[0]["headers"]["tenant"] == "é"
    assert pickled.get(30) == "pickled"
    assert [chained.get(30), grouped.get(30), chorded.get(30)] == [[[1], 2], [[3], [4]], [[[5], [6]]]]
    assert [event["errback"] for event in history.events("errback")] == [failing.id]


@each_broker
def test_a_retry_keeps_its_place_and_a_failure_frees_it(celery_setup):
    task, history = celery_setup.tasks["laned"], celery_setup.history
    task.delay("lane", 0, then=["retry", "retry_now"])
    task.delay("lane", 1, then=["raise"])
    task.delay("lane", 2)
    celery_setup.start_worker()
    history.ended(2)
    runs = history.runs()
    assert [(run.label, run.retries) for run in runs] == [(0, 0), (0, 1), (0, 2), (1, 0), (2, 0)]
    assert most_at_once(runs) == 1 and runs[1].start - runs[0].start >= 0.5
    celery_setup.no_keys_left()


@each_broker
def test_plain_messages_and_countdowns_join_at_the_worker_when_due(celery_setup):
    app, history = celery_setup.app, celery_setup.history
    celery_setup.start_worker(lockable_lane_max_length=10)
    later = celery_setup.tasks["laned"].apply_async(("lane", "later"), countdown=3)
    results = [app.send_task("laned", ("lane", number), {"hold": "end"}) for number in range(12)]
    with pytest.raises(LaneFull):
        results[-1].get(30)
    celery_setup.worker.container.wait_for_log(f"[{later.id}] received")
    history.release("end")
    later.get(30)
    assert history.labels() == [*range(11), "later"] and most_at_once(history.runs()) == 1
    celery_setup.no_keys_left()


def test_fifty_calls_during_a_run_become_exactly_one_more(celery_setup):
    task, history = celery_setup.tasks["coalesced"], celery_setup.history
    celery_setup.start_worker()
    task.delay("doc", "first", hold="end")
    history.started("first")
    results = [task.delay("doc", number) for number in range(50)]
    assert [result.duplicate for result in results] == [False] + [True] * 49
    history.release("end")
    assert results[-1].get(30) == 0
    celery_setup.no_keys_left()
    assert history.labels() == ["first", 0] and most_at_once(history.runs()) == 1


def test_a_task_can_schedule_its_own_next_run(celery_setup):
    celery_setup.start_worker()
    celery_setup.tasks["coalesced"].delay(then=["again"] * 9)
    celery_setup.history.ended(count=10)
    celery_setup.no_keys_left()
    assert len(celery_setup.history.runs()) == 10 and most_at_once(celery_setup.history.runs()) == 1


@pytest.mark.parametrize("broker", ["rabbitmq"])
def test_a_parked_call_that_the_broker_cannot_carry_fails_and_the_lane_moves_on(celery_setup):
    """A serial queue runs only what it reads from the broker, so no worker could take this call from Redis."""
    task = celery_setup.tasks["laned"]
    celery_setup.queues.add("other")
    celery_setup.configure(lockable_serial_queues=["other"])
    task.delay("lane", "first")
    bad, last = (
        task.apply_async(("lane", "bad"), headers={"id too": uuid.uuid4()}, queue="other"),
        task.delay("lane", "last"),
    )
    celery_setup.start_worker()
    assert last.get(30) == "last" and bad.state == "FAILURE"


def test_a_full_lane_still_takes_the_next_step_of_a_chain(celery_setup):
    celery_setup.configure(lockable_lane_max_length=1)
    tasks = celery_setup.tasks
    celery_setup.start_worker()
    tasks["laned"].delay("lane", hold="end"), tasks["laned"].delay("lane")
    result = chain(tasks["plain"].si("pay"), tasks["laned"].si("lane", "notify"))()
    assert result.parent.get(30) == "pay"
    celery_setup.history.release("end")
    assert result.get(30) == "notify"


def test_a_task_that_replaces_itself_joins_its_full_lane_at_the_back(celery_setup):
    celery_setup.configure(lockable_lane_max_length=1)
    task, history = celery_setup.tasks["laned"], celery_setup.history
    result = task.delay("lane", "first", then=["replace"])
    task.delay("lane", "second")
    celery_setup.start_worker()
    assert result.get(30) == "first replaced"
    assert history.labels() == ["first", "second", "first replaced"]


def test_a_key_from_task_routes_joins_the_tasks_own_lock(celery_setup):
    celery_setup.configure(task_routes={"finished": {"concurrency_key": "routed"}})
    task, history = celery_setup.tasks["finished"], celery_setup.history
    for number in range(3):
        task.delay(number, seconds=0.1, then=["retry"] * (number == 0))
    assert task.delay(0).duplicate
    celery_setup.start_worker()
    history.ended(count=4)
    assert history.labels() == [0, 0, 1, 2] and most_at_once(history.runs()) == 1
    celery_setup.no_keys_left()


@pytest.mark.parametrize("pool", ["prefork", "solo"])
def test_a_busy_lane_neither_starves_other_work_nor_stays_with_a_worker_that_left_its_queue(celery_setup, pool):
    tasks, history = celery_setup.tasks, celery_setup.history
    first = celery_setup.start_worker(pool=pool, concurrency=1)
    for number in range(500):
        tasks["laned"].apply_async(("lane", number), {"hold": "go", "seconds": 0.02}, ignore_result=True)
    history.started(0)
    other = tasks["plain"].delay("other")
    history.release("go")
    other.get(30)
    assert history.labels().index("other") <= 3
    celery_setup.app.control.cancel_consumer("celery")
    first.wait_for_log("Canceling queue celery")
    ran = len(history.runs())
    stays(lambda: len(history.runs()) <= ran + 20, 1)
