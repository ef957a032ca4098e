"""The operator: ``python -m tests.faults.operating SEED RATE`` acts on the run through ``operations``.

One thread changes limits and pauses, one replays or discards failed calls and resumes their lanes, one purges, one
reads the shared objects, and two only look. Each writes down what it does. Once the workers have stopped, the operator
writes down the demand that is left, and exits.
"""

import contextlib
import itertools
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from celery_lockable import operations, web
from tests.faults.app import PROCESS, app, history
from tests.faults.guarded import Shop
from tests.faults.workload import CALLS_MADE, KINDS, OBJECTS, PAUSED, WORKERS_STOPPED, steered_limits

_PAUSE = 0.2
#: It explains calls in these lanes, and at the limits that it changes.
_WATCHED_LANES = [f"{name}-0" for name, kind in KINDS.items() if kind.lane and kind.limit]
_PAGES = ["/", "/lane?key=lane-0", "/queue?name=serial-0", "/limit?kind=rate&name=rate-0", "/locks", "/failed"]


@contextlib.contextmanager
def _errors_recorded(command):
    since = time.time()
    try:
        yield
    except Exception as error:
        history.write(event="command_failed", command=command, since=since, process=PROCESS, error=repr(error))


def _change(kind, name, value):
    """Set a limit, or with None reset it. What is in ``PAUSED`` is paused, or with None resumed."""
    history.write(event="steering", kind=kind, name=name, value=value)
    with _errors_recorded("set_limit"):
        if (kind, name) in PAUSED:
            where = {"lane": {"lane": name}, "queue": {"queue": name}}.get(kind, {"queue": name, "kind": kind})
            (operations.resume if value is None else operations.pause)(app, **where)
        elif value is None:
            operations.reset_limit(app, kind, name)
        else:
            operations.set_limit(app, kind, name, value)
        history.write(event="steered", name=name)


def steer(dice, limits):
    """Give one limit another value. It has the code's value for half of the time, and again once all calls are made."""
    if history.is_released(CALLS_MADE):
        with _errors_recorded("overrides"):
            for override in operations.overrides(app):
                _change(override.kind, override.name, None)
        for kind, name in PAUSED:
            _change(kind, name, None)
    else:
        (kind, name), values = next(limits)
        _change(kind, name, dice.choice([None, dice.choice(values)]))
        time.sleep(dice.uniform(0, 2 * _PAUSE))


def _put_right(task_id, run_again):
    """Remove the cause of the failure, and only then have the call run again."""
    history.write(event="putting_right", id=task_id)
    history.release(f"put-right-{task_id}")
    history.write(event="put_right", id=task_id, has_worked=bool(run_again()))


def replay():
    """It replays or discards each kept call. It then replays that call again, which must do nothing."""
    with _errors_recorded("replay"):
        for call in operations.failed(app):
            replay_it = partial(_put_right, call.task_id, partial(operations.replay, app, call.task_id))
            if call.task_name.startswith("discarding"):
                history.write(event="discarding", id=call.task_id)
                if not operations.discard(app, call.task_id):
                    continue
            else:
                replay_it()
            replay_it()


def resume():
    with _errors_recorded("resume"):
        if failure := (lane := operations.lane(app, "pausing-0")).failure:
            _put_right(failure.task_id, partial(operations.resume, app, lane=lane.key))


def purge():
    history.write(event="purging")
    with _errors_recorded("purge"):
        operations.purge(app, "purged-0")
    time.sleep(3 * _PAUSE)


def consume():
    with _errors_recorded("each"):
        queue = Shop.WorkQueue.for_id(Shop.id)
        queue.recover()
        queue.each(lambda number: history.write(event="found", name="WorkQueue", times=[(number, 1)]), timeout=0)


def empty_the_objects():
    """Once all calls are made, write down how often each object has each call's number. A counter has only a sum."""
    if not history.is_released(CALLS_MADE):
        return
    with _errors_recorded("clear"):
        for name in set(OBJECTS) - {"WorkQueue"}:
            if (shared := getattr(Shop, name).for_id(Shop.id)).exists():
                history.write(event="found", name=name, times=list(_times_in(name, shared).items()))
                shared.clear()


def _times_in(name, shared):
    if name == "Counter":
        return {None: shared.value}
    return Counter([shared.value] if name == "Value" else shared)


def look(places):
    """Read the demand, and explain the first and the last call in one place where calls wait."""
    with _errors_recorded("demand"):
        operations.demand(app)
    with _errors_recorded("explain"):
        kind, name = next(places)
        calls = operations.waiting(app, name, kind=kind)
        front = operations.lane(app, name).task_id if kind == "lane" else None
        for task_id in {front, *(call.task_id for call in calls[:1] + calls[-1:])} - {None}:
            operations.explain(app, task_id)


def browse(browser, pages):
    """Open one of the dashboard's pages. It may say that a server is away, but no fault excuses any other error."""
    with _errors_recorded("dashboard"):
        status = browser.get(page := next(pages)).status_code
        assert status != 503, f"{page} says that a server is away"
    assert status in (200, 503), f"{page} answered {status}"
    time.sleep(10 * _PAUSE)


def _repeat(*steps):
    """The last round begins after the workers have stopped."""
    is_last = False
    while not is_last:
        is_last = history.is_released(WORKERS_STOPPED)
        for step in steps:
            step()
        time.sleep(0 if is_last else _PAUSE)


def operate(seed, rate):
    limits, dice = steered_limits(rate), random.Random(f"{seed}:{PROCESS}")
    places = itertools.cycle([*(it for it in limits if it[0] != "queue"), *(("lane", it) for it in _WATCHED_LANES)])
    jobs = [[partial(steer, dice, itertools.cycle(limits.items()))], [replay, resume], [purge]]
    jobs += [[consume, empty_the_objects], [partial(look, places)]]
    jobs += [[partial(browse, web.create_app(app).test_client(), itertools.cycle(_PAGES))]]
    with ThreadPoolExecutor(len(jobs)) as threads:
        for job in [threads.submit(_repeat, *steps) for steps in jobs]:
            job.result()
    history.write(event="demand_left", demand=operations.demand(app))


if __name__ == "__main__":
    operate(*map(int, sys.argv[1:]))
