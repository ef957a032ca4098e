"""One producer: ``python -m tests.faults.producer SEED RATE FIRST STOP STEP`` makes that range of calls."""

import sys
import time

from tests.faults.app import PROCESS, app, critical_section, history
from tests.faults.workload import plan

_PAUSE_AFTER_ERROR = 0.2
_MOST_BEHIND = 2  # seconds of calls that it makes up for after a hold-up


def call(number, planned):
    if planned.kind == "lock in producer":
        critical_section(number, planned)
        return {"answer": "local"}
    result = app.tasks[planned.task].apply_async((number, vars(planned)), **planned.options)
    return {"answer": "rejected" if getattr(result, "duplicate", False) else "accepted", "id": result.id}


def produce(seed, rate, first, stop, step):
    due = time.monotonic()
    for number in range(first, stop, step):
        due = max(due + step / rate, time.monotonic() - _MOST_BEHIND)
        time.sleep(max(due - time.monotonic(), 0))
        planned = plan(seed, number, rate)
        history.write(event="call", call=number, plan=vars(planned), process=PROCESS)
        try:
            history.write(event="answer", call=number, **call(number, planned))
        except Exception as error:
            history.write(event="answer", call=number, answer="error", error=repr(error))
            due = time.monotonic() + _PAUSE_AFTER_ERROR


if __name__ == "__main__":
    produce(*map(int, sys.argv[1:]))
