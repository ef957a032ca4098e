"""A remote server's Retry-After can neither fail a call nor stop its rate for long."""

import time

from celery_lockable import operations
from tests.support.waiting import wait_for


def test_a_call_outlives_any_retry_after(limited):
    worker = limited.start_worker()
    waits = {"empty": ("", 30), "absent": (None, 30), "far": ("4102444800", 86400), "doubled": ("300, 300", 300)}
    task = limited.tasks["limited"]
    results = {name: task.delay([f"rate {name} 9/s"], name, back_off=[[given]]) for name, (given, _) in waits.items()}
    for name, (_, seconds) in waits.items():
        until = wait_for(lambda name=name: (it := operations.limit(limited.app, "rate", name)) and it.back_off_until)
        assert limited.history.started(name).start + seconds - 1 < until < time.time() + seconds + 1
        assert operations.end_back_off(limited.app, name)
    assert [result.get(30) for result in results.values()] == list(waits)
    assert worker.logs().count("back_off was given") == 3
