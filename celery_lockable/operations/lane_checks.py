"""What keeps the scheduler's calls waiting: paused lanes, unreadable records, and queues that no worker serves."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from celery_lockable import runtime, text
from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError
from celery_lockable.model.routes import broker_of
from celery_lockable.model.task_class import class_option
from celery_lockable.operations import broker, guarded_queues
from celery_lockable.operations.finding import Finding
from celery_lockable.operations.lanes import Lanes, lanes
from celery_lockable.scheduler import scheduler_survey
from celery_lockable.store import Store

#: How many of the longest lanes are read.
_MOST_LANES = 1000
_START_ONE = "start one with that queue in its -Q"


def read_lanes(app: App) -> Lanes:
    return lanes(app, top=_MOST_LANES)


def findings(app: App, in_use: Lanes, timeout: float) -> Iterator[Finding]:
    store = runtime.store_for(app)
    key, count, names = scheduler_survey.set_aside(store)
    if count:
        what = f"{text.plural(count, 'record')} that it could not use, such as {', '.join(names)}"
        cure = f"their calls may never run; look at the Redis hash {key!r}, send those calls again, and then delete it"
        yield Finding("fault", "lanes", f"The scheduler has set aside {what}, so {cure}")
    for name, count in in_use.unfinished_purges.items():
        message = f"A purge of the lane {name!r} has yet to record {count:,} calls; if it has stopped, run it again"
        yield Finding("warning", "lanes", message)
    for each in in_use.failed:
        if call := each.failure:
            cause = f"{call.task_name}[{call.task_id}] has failed with {call.error.partition(':')[0]}"
            cure = "`resume --lane` runs that call again, and `cancel` before it skips the call"
            yield Finding("fault", "lanes", f"The lane {each.key!r} is paused, as {cause}; {cure}")
    for each in in_use.longest:
        if each.paused and not each.failure:
            yield Finding("warning", "lanes", f"The lane {each.key!r} is paused")
    yield from _unserved_queues(app, store, in_use, timeout)


def _unserved_queues(app: App, store: Store, in_use: Lanes, timeout: float) -> Iterator[Finding]:
    """Find queues whose scheduled calls have no worker, going by the workers' check-ins. Serial queues are left out."""
    stranded: Counter[str] = Counter()
    has_workers = set()
    for group in scheduler_survey.all_groups(store):
        queue = group.queue.partition("/")[2]
        if group.has_workers:
            has_workers.add(queue)
        elif group.route != "serial":
            stranded[queue] += group.calls
    routed = {
        queue: task.name
        for queue, tasks in guarded_queues.guarded_tasks(app).items()
        for task in tasks
        if class_option(task, "concurrency_key") is not None or class_option(task, "run_limits") is not None
        if not (queue in has_workers or queue in stranded or store.settings.is_serial(queue))
    }
    if not (stranded or routed):
        return
    try:
        served = broker.served(app, {*stranded, *routed}, timeout) or broker.Served(set(), complete=False)
    except LockableError as error:
        served = broker.Served(set(), complete=False)
        yield Finding("warning", "broker", f"Cannot tell whether workers consume the lanes' queues. {error}")
    lane_of = {lane.queue: lane for lane in reversed(in_use.longest)}
    for queue, count in sorted(stranded.items()):
        level, cause, cure = _judge(app, store, queue, served)
        first = f"the lane {lane.key!r} waits for {lane.task_name}, and " if (lane := lane_of.get(queue)) else ""
        yield Finding(level, "lanes", f"{cause}, so {first}nothing starts its {text.plural(count, 'call')}; {cure}")
    doubt = "" if served.complete else f", of those that answered within {timeout:g} s,"
    for queue in sorted(routed.keys() - served.queues) if served.queues else ():  # else no worker has been started yet
        message = f"No worker{doubt} consumes the queue {queue!r}, to which the task {routed[queue]} is routed"
        yield Finding("warning", "lanes", f"{message}; {_START_ONE}")


def _judge(app: App, store: Store, queue: str, served: broker.Served) -> tuple[str, str, str]:
    """The level, the cause and the cure, for a queue that has calls and no worker that has checked in for a lease."""
    connected = scheduler_survey.connected_workers(store)
    is_one_silent = bool(connected - scheduler_survey.live_workers(store, broker_of(app).name).keys())
    unasked = f"No worker has asked Redis for the calls of the queue {queue!r} lately"
    if is_one_silent and (queue in served.queues or not served.complete):
        return "warning", unasked, "its worker may be frozen, or be a solo worker that is busy with a long task"
    if queue in served.queues:
        return "fault", unasked, "see that its worker has celery_lockable, with the same Redis and key prefix"
    return "fault", f"No worker consumes the queue {queue!r}", _START_ONE
