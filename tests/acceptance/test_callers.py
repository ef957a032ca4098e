"""The less usual ways of making a call: in a map, with a model, as a retry with options, or very large."""

import pytest
from celery import xstarmap

from celery_lockable import ConfigurationError
from tests.support.caller_tasks import add_tasks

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
