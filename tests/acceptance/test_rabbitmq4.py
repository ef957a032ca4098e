"""Serial queues, lanes and task locks on RabbitMQ 4."""

import pytest

from tests.support.history import most_at_once


@pytest.mark.parametrize("broker", ["rabbitmq4", "quorum", "tls"])
def test_each_guard_holds(celery_setup):
    celery_setup.configure(lockable_serial_queues=["ledger"])
    tasks, history = celery_setup.tasks, celery_setup.history
    celery_setup.start_workers(2)
    holder = tasks["finished"].delay("lock", hold="end")
    assert tasks["finished"].delay("lock").id == holder.id
    for number in range(10):
        tasks["plain"].apply_async(("ledger", number), {"seconds": 0.01}, queue="ledger")
        tasks["laned"].delay("lane", number, seconds=0.01)
    history.ended(count=20)
    history.release("end")
    assert holder.get(30) == "lock"
    for key in ("ledger", "lane"):
        assert history.labels(key=key) == list(range(10)) and most_at_once(history.runs(key=key)) == 1
