"""Runs ``check``, which looks for what would lose a call, let two overlap, or leave work waiting."""

from __future__ import annotations

import glob
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase

from celery_lockable import runtime, values
from celery_lockable.calls.class_checks import check_for_workers, task_faults, task_warnings
from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError, LockableError
from celery_lockable.model.header import GENERATION
from celery_lockable.model.task_class import is_lockable
from celery_lockable.operations import broker
from celery_lockable.operations.findings import (
    Finding,
    check_kept_calls,
    check_lanes,
    check_limits,
    check_troubled_calls,
)
from celery_lockable.operations.lane_info import Lanes, lanes
from celery_lockable.operations.limit_info import limits
from celery_lockable.operations.overrides import overrides
from celery_lockable.operations.queue_info import QueueInfo, read_roster, serial_queues
from celery_lockable.operations.server_checks import check_rabbitmq, check_redis
from celery_lockable.scheduled_calls.migration import has_old_calls
from celery_lockable.store import Store

#: How many of the longest lanes are looked at for a pause.
MOST_LANES = 1000


def check(app: App, *, timeout: values.Duration = 1.0) -> list[Finding]:
    """Check the settings, the tasks, Redis, the broker and the workers, which have ``timeout`` to answer.

    Bad settings and servers that are down are findings, not errors.
    """
    seconds = values.seconds(timeout, "timeout", least=0.001)
    return check_with(app, seconds, lambda: lanes(app, top=MOST_LANES))


def check_with(app: App, timeout: float, read_lanes: Callable[[], Lanes]) -> list[Finding]:
    """Do :func:`check` for a caller that counts the lanes anyway. ``read_lanes`` is called late, to give it time."""
    findings: list[Finding] = []
    try:
        for finding in _findings(app, timeout, read_lanes):
            findings.append(finding)
    except LockableError as error:
        findings.append(Finding("fault", "settings" if isinstance(error, ConfigurationError) else "redis", str(error)))
    return findings


def _findings(app: App, timeout: float, read_lanes: Callable[[], Lanes]) -> Iterator[Finding]:
    if not runtime.settings_for(app).enabled:
        yield Finding("warning", "settings", "lockable_enabled is False, so no task or queue is guarded")
    store = runtime.store_for(app)
    yield from list(_bad_tasks(app)) or [Finding("ok", "settings", "The settings and the tasks' options are valid")]
    yield from check_redis(store)
    if has_old_calls(store):
        cure = "upgrade every worker and every caller, and a new worker then takes those calls over"
        message = f"Redis has calls or pauses that an older celery_lockable stored, which no command shows; {cure}"
        yield Finding("warning", "lanes", message)
    yield from check_troubled_calls(app)
    queues = serial_queues(app)
    yield from _serial(app, store, queues, timeout)
    yield from _old_workers(app, timeout)
    yield from check_rabbitmq(app, [queue.name for queue in queues])
    yield from check_lanes(app, read_lanes, timeout)
    yield from check_limits(limits(app), overrides(app))
    yield from check_kept_calls(app)


def _old_workers(app: App, timeout: float) -> Iterator[Finding]:
    """Warn of workers with an older celery_lockable, or none. Other checks report a broker that is down."""
    with suppress(LockableError):
        if old := sorted(host for host, generation in broker.generations(app, timeout) if generation < GENERATION):
            cure = "upgrade those that get guarded calls before you use a task option or a command that they lack"
            yield Finding(
                "warning", "workers", f"These run an older celery_lockable, or none: {', '.join(old)}; {cure}"
            )


def _bad_tasks(app: App) -> Iterator[Finding]:
    for task in filter(is_lockable, app.tasks.values()):
        try:
            check_for_workers(task)
        except ConfigurationError as error:
            yield Finding("fault", "settings", str(error))
    for fault in task_faults(app):
        yield Finding("fault", "settings", fault)
    for warning in task_warnings(app):
        yield Finding("warning", "settings", warning)


def _serial(app: App, store: Store, queues: list[QueueInfo], timeout: float) -> Iterator[Finding]:
    for pattern in filter(glob.has_magic, store.settings.serial_queues):
        if not any(fnmatchcase(queue.name, pattern) for queue in queues):
            yield Finding("fault", "serial", f"No worker consumes a queue that matches {pattern!r}; name one with -Q")
    for queue in queues:
        if queue.paused:
            yield Finding("warning", "serial", f"The serial queue {queue.name!r} is paused")
        if queue.workers:
            yield Finding("ok", "serial", f"{', '.join(queue.workers)} can own the serial queue {queue.name!r}")
        else:
            yield Finding("fault", "serial", f"No worker consumes the serial queue {queue.name!r} with the lock")
    for worker in read_roster(store):
        for name, reason in worker.faults.items():
            yield Finding("fault", "serial", f"{worker.host} cannot read the serial queue {name!r}. {reason}")
    if queues or store.settings.serial_queues:
        yield from _unguarded(app, store, {queue.name for queue in queues if queue.workers}, timeout)


def _unguarded(app: App, store: Store, served: set[str], timeout: float) -> Iterator[Finding]:
    """Find workers that consume a serial queue without its lock.

    The roster is read before and after, so that a worker that starts or stops meanwhile is not blamed.
    """
    before = _guarded(store)
    try:
        consuming = broker.consumers(app, timeout)
    except LockableError as error:
        yield Finding("fault", "broker", str(error))
        return
    guarded = before | _guarded(store)
    for host, queue in sorted(consuming - guarded):
        if queue in served or store.settings.is_serial(queue):
            cure = "give it celery_lockable, and the same lockable_* settings as the others"
            yield Finding("fault", "serial", f"{host} consumes the serial queue {queue!r} without the lock; {cure}")
    if silent := sorted({host for host, _ in guarded - consuming}):
        doubt = "so a worker that consumes without the lock may have been missed too"
        yield Finding("warning", "serial", f"{', '.join(silent)} did not answer within {timeout:g} s, {doubt}")


def _guarded(store: Store) -> Counter[tuple[str, str]]:
    """Count the workers of each name that want each serial queue, by the roster."""
    return Counter((worker.host, queue) for worker in read_roster(store) for queue in worker.wants)
