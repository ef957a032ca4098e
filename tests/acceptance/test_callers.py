"""The less usual ways of making a call: in a map, with a model, as a retry with options, or very large."""

import time
from functools import partial

import pytest
from celery import group, xstarmap

from celery_lockable import ConfigurationError, TaskLocked, operations, send_task
from tests.support.caller_tasks import add_tasks
from tests.support.history import most_at_once
from tests.support.waiting import wait_for

pytestmark = pytest.mark.filterwarnings("ignore::celery.exceptions.CDeprecationWarning")  # for a task's `queue`


@pytest.fixture
def start(celery_setup):
    def start(concurrency=2, **config):
        celery_setup.configure(**config)
        add_tasks(celery_setup.app, celery_setup.directory)
        return celery_setup.start_worker(app="tests.support.caller_worker", concurrency=concurrency)

    return start


def test_a_worker_logs_an_error_for_a_task_that_only_looks_guarded_and_still_starts(celery_setup, start):
    assert "ERROR/MainProcess] The task lacks_base sets lock_until but" in start().logs()
    assert celery_setup.tasks["lacks_base"].delay().get(30) == "ran"


def test_a_map_never_runs_a_guarded_body_unguarded(celery_setup, start):
    start(lockable_serial_queues=["ledger"], task_routes={"plain_late": "ledger"})
    tasks, history, pairs = celery_setup.tasks, celery_setup.history, [("a", 1), ("a", 2)]
    refused = [
        tasks["laned"].chunks(pairs, 1),
        tasks["finished"].map(["a"]),
        xstarmap(tasks["plain"].s().set(concurrency_key="a"), pairs),
        xstarmap(tasks["job"].s().set(lock=10), pairs),
        xstarmap(tasks["plain"].s().set(queue="ledger"), pairs),
        tasks["declared_serial"].map(["a"]),
        tasks["plain_late"].chunks(pairs, 2),
    ]
    for signature in refused:
        with pytest.raises(ConfigurationError, match=r"group\("):
            signature.delay().get(30)
    assert history.runs() == history.events("ran") == []

    assert tasks["job"].starmap(pairs).delay().get(30) == [1, 2]
    assert xstarmap(tasks["finished"].s().set(lock_bypass=True), pairs).delay().get(30) == [1, 2]
    assert tasks["calls_directly"].map(["a"]).delay().get(30) == ["a"]
    # Celery applies the task's route to the whole map, which then holds the serial queue.
    assert tasks["plain_late"].starmap([("s", 1), ("s", 2)]).delay().get(30) == [1, 2]
    assert all(run.fence for run in history.runs(key="s"))


def test_one_template_serves_a_model_however_it_is_sent(celery_setup, start):
    start()
    app, index = celery_setup.app, celery_setup.tasks["index"]
    chained = celery_setup.tasks["as_request"].s(3) | index.s()
    results = [index.delay({"id": 1}), app.send_task("index", ({"id": 2},)), chained.delay()]
    assert [result.get(30) for result in results] == [[1, True], [2, True], [3, True]]


def test_an_error_in_a_steps_options_fails_that_step_alone(celery_setup, start):
    start()
    tasks = celery_setup.tasks
    for bad in (tasks["laned"].si(""), tasks["job"].si().set(lock_untill="started")):
        last = (tasks["plain"].si("first") | bad.on_error(tasks["errback"].s()) | tasks["plain"].si("never")).delay()
        for result in (last, last.parent):
            assert isinstance(result.get(30, propagate=False), ConfigurationError)
        assert last.parent.parent.get(30) == "first"
        wait_for(lambda step=last.parent: step.id in [e["errback"] for e in celery_setup.history.events("errback")])

    both = (tasks["plain"].si("first") | group(tasks["laned"].si(""), tasks["laned"].si("sibling"))).delay()
    assert both.parent.get(30) == "first"
    assert isinstance(both[0].get(30, propagate=False), ConfigurationError) and both[1].get(30) == "sibling"
    assert celery_setup.history.runs("never") == []
    celery_setup.no_keys_left()


def test_a_retry_moves_to_the_lane_or_lock_that_it_asks_for(celery_setup, start):
    start(concurrency=3)
    tasks, history = celery_setup.tasks, celery_setup.history
    in_lane, in_lock = {"concurrency_key": "host:b"}, {"lock_key": "host:b"}
    finished = {"lock_until": "finished"}
    cases = {
        "lane option": ("fetch", {"concurrency_key": "host:a"}, in_lane, in_lane),
        "lane template": ("fetch_laned", {}, {}, {}),
        "no LockableTask": ("fetch_plain", {"concurrency_key": "host:a"}, in_lane, in_lane),
        "lock option": ("fetch", finished | {"lock_key": "host:a"}, in_lock, finished | in_lock),
        "lock template": ("fetch_locked", {}, {}, {}),
    }
    for case, (name, first, on_retry, on_b) in cases.items():
        send, moved = partial(send_task, celery_setup.app, name), f"{case}: moved"
        send(("b", f"{case}: holder"), {"hold": case}, **on_b)
        history.started(f"{case}: holder")
        retried = send(("a", "first"), {"retry": {"args": ("b", moved), **on_retry}}, **first)
        wait_for(lambda retried=retried: retried.state != "PENDING")
        after = wait_for(lambda send=send, first=first: accepted(send(("a", "behind"), **first)))
        assert after.get(30) == "behind"  # the retry has let go of a
        assert history.runs(moved) == [], case
        history.release(case)
        assert retried.get(30) == moved
    assert most_at_once(history.runs(key="b")) == 1

    throttled = tasks["fetch"].delay("c", "throttled", retry={"lock": 60, "lock_key": "c"})
    assert throttled.get(30) and tasks["fetch"].apply_async(("c", "again"), lock=60, lock_key="c").id == throttled.id


def accepted(result):
    return None if result.duplicate else result


def test_a_retry_with_new_arguments_keeps_a_key_that_did_not_come_from_a_template(celery_setup, start):
    start()
    tasks, history = celery_setup.tasks, celery_setup.history
    kwargs = {"hold": "end", "retry": {"args": ("b", "retried")}}
    tasks["fetch_once"].delay("a", "first", **kwargs)
    tasks["fetch_laned"].apply_async(("a", "first"), kwargs, concurrency_key="chosen")
    history.started("retried", count=2)
    assert tasks["fetch_once"].is_locked("a", "first", **kwargs)
    assert operations.lane(celery_setup.app, "chosen").admitted == 1
    history.release("end")


def test_a_retry_with_a_wrong_option_fails_visibly(celery_setup, start):
    start()
    result = celery_setup.tasks["fetch_laned"].delay("a", "never", retry={"concurrency_limit": 0})
    with pytest.raises(ConfigurationError, match="concurrency_limit must be"):
        result.get(10)
    celery_setup.no_keys_left()


def test_an_accepted_call_that_is_too_large_for_its_lane_fails_visibly(celery_setup, start):
    start(lockable_lane_max_message_bytes=5000)
    tasks = celery_setup.tasks
    step = (tasks["big"].s(5000) | tasks["echo"].s().set(concurrency_key="a", lock_until="finished")).delay()
    retried = tasks["fetch_laned"].delay("a", "grows", retry={"size": 5000})
    unchecked = celery_setup.app.send_task("coalesced", ("a", "x" * 5000))
    for result in (step, retried, unchecked):
        with pytest.raises(ConfigurationError, match="lockable_lane_max_message_bytes"):
            result.get(10)
    assert step.parent.get(30) == "x" * 5000
    celery_setup.no_keys_left()


def test_a_duplicate_waits_for_a_result_that_is_to_come_but_not_for_one_that_has_expired(celery_setup, start):
    start(result_expires=1)
    call, history = partial(celery_setup.tasks["period"].delay, hold="end"), celery_setup.history
    first, started = call(), history.started("k")
    wait_for(lambda: time.time() > started.start + 1.2)  # the holder is older than result_expires, but still runs
    early = call()
    assert early.state == "PENDING"
    history.release("end")
    assert early.get(30) == "k"

    wait_for(lambda: celery_setup.app.backend.get(celery_setup.app.backend.get_key_for_task(first.id)) is None)
    late = call()
    assert (late.id, late.duplicate, late.ready()) == (first.id, True, True)
    with pytest.raises(TaskLocked):
        late.get(10)
