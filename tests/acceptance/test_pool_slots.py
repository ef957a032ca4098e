"""No pool slot is lost to a task that Celery could not finish."""

import pytest

from tests.support.matrix import repeat
from tests.support.watched_tasks import watched


@pytest.mark.parametrize("pool", ["threads", "solo", repeat("gevent")])
def test_a_plain_task_whose_failure_hook_raises_gives_its_slot_back(celery_setup, pool):
    site = watched(celery_setup)
    worker = site.start_worker(pool=pool, concurrency=1)
    site.tasks["laned"].delay("lane", "first", hold="first")
    site.history.started("first")
    site.tasks["has_a_broken_hook"].delay()
    site.history.release("first")
    worker.wait_for_log("ZeroDivisionError")

    assert site.tasks["laned"].delay("lane", "next").get(30) == "next"
    assert "met an unexpected error" not in worker.logs()
