"""Lanes whose calls go to a queue that no worker consumes."""

from __future__ import annotations

from collections.abc import Iterator

from celery_lockable import runtime
from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError
from celery_lockable.model.task_class import class_option
from celery_lockable.operations import broker, reasons, routes
from celery_lockable.operations.finding import Finding
from celery_lockable.operations.lanes import LaneInfo, Lanes, lanes
from celery_lockable.store.lease import WITH_A_WORKER

#: How many of the longest lanes are read.
_MOST_LANES = 1000


def read_lanes(app: App) -> Lanes:
    return lanes(app, top=_MOST_LANES)


def findings(app: App, in_use: list[LaneInfo], timeout: float) -> Iterator[Finding]:
    """It is a fault only if a call waits in the queue, other queues have workers, and none can have been overlooked."""
    for each in in_use:
        if each.paused:
            yield Finding("warning", "lanes", f"The lane {each.key!r} is paused")
        if each.state == "undelivered":
            yield Finding("fault", "lanes", reasons.vanishing(each.key, each.queue))
    waiting = {lane.queue: lane for lane in reversed(in_use) if lane.queue and lane.state == "queued"}
    at_work = {lane.queue for lane in in_use if lane.state in WITH_A_WORKER}
    routed = {
        queue: task.name
        for queue, tasks in routes.guarded_tasks(app).items()
        for task in tasks
        if class_option(task, "concurrency_key") is not None or class_option(task, "run_limits") is not None
    }
    is_serial = runtime.settings_for(app).is_serial  # those have findings of their own
    queues = {queue for queue in {*waiting, *routed} - at_work if not is_serial(queue)}
    if not queues:
        return
    try:
        served = broker.served(app, queues, timeout)
    except LockableError as error:
        yield Finding("warning", "broker", f"Cannot tell whether workers consume the lanes' queues. {error}")
        return
    if served is None:
        return
    for queue in sorted(queues - served.queues):
        doubt = "" if served.complete else f", of those that answered within {timeout:g} s,"
        start, cure = f"No worker{doubt} consumes the queue {queue!r}", "start one with that queue in its -Q"
        if lane := waiting.get(queue):
            level = "fault" if served.complete and served.queues else "warning"
            yield Finding(level, "lanes", f"{start}, so the lane {lane.key!r} waits for {lane.task_name}; {cure}")
        elif served.queues:  # else no worker has been started yet
            yield Finding("warning", "lanes", f"{start}, to which the task {routed[queue]} is routed; {cure}")
