"""The less usual ways of making a call: in a map, with a model, as a retry with options, or very large."""

import pytest
from celery import group, xstarmap

from celery_lockable import ConfigurationError
from tests.support.caller_tasks import add_tasks
from tests.support.waiting import wait_for

pytestmark = pytest.mark.filterwarnings("ignore::celery.exceptions.CDeprecationWarning")  # for a task's `queue`


@pytest.fixture
def start(celery_setup):
    def start(concurrency=2, **config):
        celery_setup.configure(**config)
        add_tasks(celery_setup.app, celery_setup.directory)
        return celery_setup.start_worker(app="tests.support.caller_worker", concurrency=concurrency)

    return start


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
