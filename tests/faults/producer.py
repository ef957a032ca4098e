"""One producer: ``python -m tests.faults.producer SEED RATE FIRST STOP STEP`` makes that range of calls.

Any further arguments are the number and id of a call that its forerunner was cancelling when it died.
"""

import asyncio
import sys
import time
import uuid

from tests.faults.app import PROCESS, app, history
from tests.faults.workload import BACKLOG_FLAG, KINDS, plan

if not app.conf.is_control_run:
    from celery_lockable import operations
    from tests.faults.guarded import critical_section, critical_section_in_asyncio

_PAUSE_AFTER_ERROR = 0.2
_MOST_BEHIND = 2  # seconds of calls that it makes up for after a hold-up

_loop = asyncio.new_event_loop()


def call(number, planned):
    if planned.kind == "lock in producer":
        critical_section(number, planned)
        return {"answer": "local"}
    if planned.kind == "lock in asyncio":
        _loop.run_until_complete(critical_section_in_asyncio(number, planned))
        return {"answer": "local"}
    own_id = {"task_id": str(uuid.uuid4())} if planned.kind == "join" else {}  # only such a duplicate joins
    result = app.tasks[planned.task].apply_async((number, vars(planned)), **planned.options, **own_id)
    if getattr(result, "duplicate", False) and not KINDS[planned.kind].debounced:
        return {"answer": "joined" if own_id else "rejected", "id": result.id}
    return {"answer": "accepted", "id": result.id}


def cancel(number, task_id):
    """A cancel that raises is called again, as the manual says."""
    while True:
        history.write(event="cancel", call=number)
        try:
            return history.write(event="cancelled", call=number, won=operations.cancel(app, task_id))
        except Exception as error:
            print(f"Could not cancel call {number}: {error!r}")
            time.sleep(_PAUSE_AFTER_ERROR)


def produce(seed, rate, first, stop, step):
    due = time.monotonic()
    for number in range(first, stop, step):
        due = max(due + step / rate, time.monotonic() - _MOST_BEHIND)
        time.sleep(max(due - time.monotonic(), 0))
        while (history.directory / BACKLOG_FLAG).exists():
            time.sleep(0.05)
        only_old = not history.is_released("new features")
        planned = plan(seed, number, rate, only_old=only_old, only_plain=app.conf.is_control_run)
        history.write(event="call", call=number, plan=vars(planned), process=PROCESS)
        try:
            answer = call(number, planned)
        except Exception as error:
            answer, due = {"answer": "error", "error": repr(error)}, time.monotonic() + _PAUSE_AFTER_ERROR
        history.write(event="answer", call=number, **answer)
        if planned.cancel and answer["answer"] == "accepted":
            cancel(number, answer["id"])


if __name__ == "__main__":
    if sys.argv[6:]:
        cancel(int(sys.argv[6]), sys.argv[7])
    produce(*map(int, sys.argv[1:6]))
