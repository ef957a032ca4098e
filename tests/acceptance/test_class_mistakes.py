"""A worker and ``check`` name each option on a task's class that does not do what it seems to."""

import pytest

from celery_lockable import operations
from tests.support.mistaken_tasks import FAULTS, WARNINGS, add_mistaken_tasks, add_task_with_our_rate_limit


def said(app, level):
    return [it.message for it in operations.check(app, timeout=0.01) if (it.level, it.subject) == (level, "settings")]


def test_the_worker_and_check_name_each_mistake_and_the_worker_runs_on(celery_setup):
    app, worker = celery_setup.app, celery_setup.start_worker(app="tests.support.mistaken_app")
    add_mistaken_tasks(app)
    for level, log_level, mistakes in (("warning", "WARNING", WARNINGS), ("fault", "ERROR", FAULTS)):
        messages = said(app, level)
        assert [message.split()[2] for message in messages] == sorted(mistakes)
        for message, option in zip(messages, sorted(mistakes), strict=True):
            assert option in message.split(maxsplit=3)[3] and f"{log_level}/MainProcess] {message}" in worker.logs()
    first, second = (app.tasks["lock_key"].apply_async((7,), lock=60) for _ in range(2))
    assert second.duplicate and first.get(30) == 7


@pytest.mark.parametrize("base", ["celery:Task", "celery_lockable:LockableTask"])
def test_a_rate_limit_of_ours_in_celerys_option_stops_the_worker_with_its_cause(celery_setup, base):
    worker = celery_setup.start_worker(app="tests.support.mistaken_app", wait=False, base_with_rate_limit=base)
    assert worker.wait() == 1
    assert "ConfigurationError: task throttled: rate_limit is Celery's own option" in worker.logs()
    add_task_with_our_rate_limit(celery_setup.app, base)
    (fault,) = said(celery_setup.app, "fault")
    assert "throttled" in fault and "run_limits=[RateLimit(...)]" in fault
