"""A rejected step fails its workflow visibly, and nothing after it waits for ever."""

import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError

from celery_lockable import TaskLocked
from tests.support.waiting import wait_for


@pytest.fixture
def steps(celery_setup):
    """Makers of a step whose lock is held, and of one that is free to run."""
    celery_setup.start_worker()
    celery_setup.tasks["period"].delay("held").get(30)
    return lambda: celery_setup.tasks["period"].si("held"), celery_setup.tasks["plain"].si


def test_a_duplicate_anywhere_in_a_workflow_fails_it(celery_setup, steps):
    held, free = steps
    workflows = {
        "head": chain(held(), free("never")),
        "middle": chain(free("runs"), held(), free("never"), free("never")),
        "last": chain(free("runs"), held()),
        "group": group(free("runs"), held()),
        "before a group": chain(held(), group(free("never"), free("never"))),
        "later, before a group": chain(free("runs"), held(), group(free("never"), free("never"))),
        "before a chord": chain(free("runs"), held(), chord([free("never"), free("never")], free("never"))),
        "chord's header": chord([free("runs"), held()], free("never")),
        "whole header": chord([held(), held()], free("never")),
        "chord's body": chord([free("runs"), free("runs")], held()),
        "after a chord": chain(chord([free("runs"), held()], free("never")), free("never")),
        "chain in a chord": chord([chain(held(), free("never")), free("runs")], free("never")),
    }
    for name, workflow in workflows.items():
        with pytest.raises((TaskLocked, ChordError), match=r"the lock 'period:|TaskLocked"):
            print(name)
            workflow.apply_async().get(10)
    assert "never" not in celery_setup.history.labels()


def test_a_skip_fires_errbacks_fails_links_and_spares_the_step_before(celery_setup, steps):
    held, free = steps
    link = free("never")
    linked = link.freeze()
    held().apply_async(link=link, link_error=celery_setup.tasks["errback"].s())
    with pytest.raises(TaskLocked):
        linked.get(10)
    result = chain(free("before"), held().set(on_locked="raise").on_error(celery_setup.tasks["errback"].s()))()
    wait_for(result.failed)
    assert result.parent.get(10) == "before"
    assert [event["error"] for event in celery_setup.history.events("errback")] == ["TaskLocked"] * 2


def test_one_key_may_follow_itself_in_a_chain_and_a_chords_body_is_not_taken_for_a_member(celery_setup):
    finished, echo = celery_setup.tasks["finished"], celery_setup.tasks["echo"]
    celery_setup.start_worker()
    assert chain(finished.si("k", 1), finished.si("k", 2), finished.si("k", 3))().get(30) == 3
    members = [finished.si(key).set(concurrency_key="lane") for key in "abc"]
    assert chord(members, echo.s().set(concurrency_key="lane"))().get(30) == [["a", "b", "c"]]
    celery_setup.no_keys_left()


def test_an_errback_that_raises_stops_nothing(celery_setup):
    celery_setup.configure(lockable_serial_queues="ledger")
    app, tasks = celery_setup.app, celery_setup.tasks
    tasks["period"].delay()
    skipped = app.send_task("period", queue="ledger", link_error=tasks["broken_errback"].s())
    behind = tasks["finished"].apply_async(queue="ledger")
    celery_setup.start_worker()
    assert behind.get(30) == "k" and skipped.state == "FAILURE"
    assert len(celery_setup.history.events("errback")) == 1


@pytest.mark.parametrize("broker", ["rabbitmq"])
def test_a_skip_reaches_the_caller_through_the_rpc_backend(celery_setup):
    celery_setup.configure(result_backend="rpc://", lockable_redis=celery_setup.redis.url)
    held, free = celery_setup.tasks["period"].si, celery_setup.tasks["laned"].si
    celery_setup.start_worker()
    assert chain(free("a"), held())().get(30) == "k"
    for workflow in (chain(held(), free("never")), chain(free("b"), held(), free("never"))):
        with pytest.raises(TaskLocked):
            workflow().get(30)
