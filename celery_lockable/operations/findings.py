"""What ``check`` reports of the calls that cannot go on, and of the lanes and limits that hold them up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from time import time

from redis import ResponseError
from redis.cluster import RedisCluster

from celery_lockable import runtime, text, values
from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError
from celery_lockable.model.routes import broker_of
from celery_lockable.model.task_class import class_option
from celery_lockable.operations import broker
from celery_lockable.operations.call_info import quarantined, repeating
from celery_lockable.operations.kept_calls import count_failed
from celery_lockable.operations.lane_info import Lanes
from celery_lockable.operations.limit_info import LimitInfo
from celery_lockable.operations.overrides import OverrideInfo
from celery_lockable.operations.scheduler_survey import all_groups, live_workers
from celery_lockable.scheduler import Scheduler
from celery_lockable.store import Store
from celery_lockable.store.failures import translating_errors

QUARANTINE_ADVICE = "Upgrade or restart the worker. Its calls go back to the broker when it stops."
_START_ONE = "start one with that queue in its -Q"
_MOST_OVERRIDES = 20


@dataclass(frozen=True)
class Finding:
    """One thing that ``check`` found, good or bad."""

    level: str  #: "ok", "warning" or "fault"
    subject: str  #: what was checked, such as "settings", "redis", "lanes", "limits", "broker" or "serial"
    message: str


def check_troubled_calls(app: App) -> Iterator[Finding]:
    """Report quarantined and repeating calls. Each worker gets one fault, as it may hold many calls for one reason."""
    for host, (call, *others) in groupby(quarantined(app), lambda call: call.host):
        held = f"{call.task_name}[{call.task_id}]" + (f" and {len(others):,} more" if others else "")
        yield Finding("fault", "quarantine", f"The worker {host} cannot run {held}: {call.reason}. {QUARANTINE_ADVICE}")
    for it in repeating(app)[:10]:
        history = f"has been requeued or lost its worker {it.deliveries} times; cancel it, or set max_deliveries"
        yield Finding("warning", "deliveries", f"{it.task_name}[{it.task_id}] {history}")


def check_kept_calls(app: App) -> Iterator[Finding]:
    if count := count_failed(app):
        are, cure = "is" if count == 1 else "are", "`failed` lists them, and `replay` or `discard` deals with them"
        yield Finding("warning", "failed", f"{text.plural(count, 'failed call')} {are} kept; {cure}")


def check_limits(limits: list[LimitInfo], overrides: list[OverrideInfo]) -> list[Finding]:
    """Report the limits that are paused, back off or were set by hand."""
    found = []
    for info in limits:
        if info.paused:
            found.append(f"The {info.title} is paused; `resume NAME --kind {info.kind}` ends that")
        if info.back_off_until:
            left = values.duration(max(info.back_off_until - time(), 0))
            found.append(f"The {info.title} backs off for another {left}; `resume --rate` ends that")
    for it in sorted(overrides, key=lambda it: bool(it.value))[:_MOST_OVERRIDES]:
        effect = "" if it.value else ", so nothing starts"
        cure = f"the code's value is {it.shown_code_value}, and `reset-limit` brings that back"
        found.append(f"The {it.title} was set to {it.shown_value} ({values.duration(it.age)} ago){effect}; {cure}")
    if more := overrides[_MOST_OVERRIDES:]:
        found.append(f"{len(more):,} more limits have been set; `status` lists them")
    return [Finding("warning", "limits", message) for message in found]


def check_lanes(app: App, read_lanes: Callable[[], Lanes], timeout: float) -> Iterator[Finding]:
    """Report unreadable records, unfinished purges, paused lanes, and queues that no worker serves."""
    store, read_lanes = runtime.store_for(app), cache(read_lanes)
    # This waits for the workers to answer. It comes first, so that the dashboard can count the lanes meanwhile.
    unserved, in_use = list(_unserved_queues(app, store, read_lanes, timeout)), read_lanes()
    key = f"{store.keys.scheduler}set-aside"
    count, names = store.server.execute(("HLEN", key), ("HRANDFIELD", key, 3))
    if count:
        examples = ", ".join(sorted(name.decode(errors="replace") for name in names))
        what = f"{text.plural(count, 'record')} that it could not use, such as {examples}"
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
    yield from unserved


def _unserved_queues(app: App, store: Store, read_lanes: Callable[[], Lanes], timeout: float) -> Iterator[Finding]:
    """Find queues whose scheduled calls have no worker, going by the workers' check-ins. Serial queues are left out."""
    stranded: Counter[str] = Counter()
    has_workers = set()
    for group in all_groups(store):
        queue = group.queue.partition("/")[2]
        if group.has_workers:
            has_workers.add(queue)
        elif group.route != "serial":
            stranded[queue] += group.calls
    routed = {
        queue: task.name
        for queue, tasks in broker.guarded_tasks(app).items()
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
    lane_of = {lane.queue: lane for lane in reversed(read_lanes().longest)}
    for queue, count in sorted(stranded.items()):
        level, cause, cure = _judge(app, store, queue, served)
        first = f"the lane {lane.key!r} waits for {lane.task_name}, and " if (lane := lane_of.get(queue)) else ""
        yield Finding(level, "lanes", f"{cause}, so {first}nothing starts its {text.plural(count, 'call')}; {cure}")
    doubt = "" if served.complete else f", of those that answered within {timeout:g} s,"
    for queue in sorted(routed.keys() - served.queues) if served.queues else ():  # else no worker has been started yet
        message = f"No worker{doubt} consumes the queue {queue!r}, to which the task {routed[queue]} is routed"
        yield Finding("warning", "lanes", f"{message}; {_START_ONE}")


def _judge(app: App, store: Store, queue: str, served: broker.Served) -> tuple[str, str, str]:
    """Return the level, the cause and the cure, for a queue that has calls and no worker that has checked in lately."""
    is_one_silent = bool(_connected_workers(store) - live_workers(store, broker_of(app).name).keys())
    unasked = f"No worker has asked Redis for the calls of the queue {queue!r} lately"
    if is_one_silent and (queue in served.queues or not served.complete):
        return "warning", unasked, "its worker may be frozen, or be a solo worker that is busy with a long task"
    if queue in served.queues:
        return "fault", unasked, "see that its worker has celery_lockable, with the same Redis and key prefix"
    return "fault", f"No worker consumes the queue {queue!r}", _START_ONE


def _connected_workers(store: Store) -> set[str]:
    """Return the workers that subscribe to wake-ups. One that is too busy to check in does; a dead one does not."""
    start, client, channels = Scheduler(store).wake_channel(""), store.server.client, []
    nodes = {"target_nodes": RedisCluster.ALL_NODES} if isinstance(client, RedisCluster) else {}
    with translating_errors(), suppress(ResponseError):  # a confined user may not ask
        channels = client.pubsub_channels("*{scheduler}:wake:*", **nodes)
    return {name.removeprefix(start) for channel in channels if (name := channel.decode()).startswith(start)}
