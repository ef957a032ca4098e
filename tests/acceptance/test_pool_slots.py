"""No pool slot is lost to a task that Celery could not finish."""

import pytest

from tests.support.matrix import repeat
from tests.support.waiting import wait_for


@pytest.mark.parametrize("pool", ["threads", "solo", repeat("gevent")])
def test_a_plain_task_whose_errback_raises_gives_its_slot_back(celery_setup, pool):
    site = celery_setup
    worker = site.start_worker(pool=pool, concurrency=1)
    site.tasks["laned"].delay("lane", "first", hold="first")
    site.history.started("first")
    site.tasks["plain"].apply_async(("fails",), {"then": ["raise"]}, link_error=site.tasks["broken_errback"].s())
    site.history.release("first")
    wait_for(lambda: site.history.events("errback"), 30)

    assert site.tasks["laned"].delay("lane", "next").get(30) == "next"
    assert "met an unexpected error" not in worker.logs()
