"""The commands that change nothing: ``status``, ``check``, ``list``, ``explain``, ``waiting`` and ``failed``."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click

from celery_lockable import operations, text, values
from celery_lockable.cli.common import (
    LockableCommand,
    answer,
    as_typed,
    coloured,
    kind_option,
    lock_table,
    pattern_options,
    progress,
    report,
    require_busy,
    table,
    unknown_call,
    wants_json,
)
from celery_lockable.compat.types import App
from celery_lockable.errors import RedisUnavailable
from celery_lockable.operations.call_info import search
from celery_lockable.operations.findings import QUARANTINE_ADVICE
from celery_lockable.operations.kept_calls import count_failed

_COLOURS = {"ok": "green", "warning": "yellow", "fault": "red"}
_TIME = "%Y-%m-%d %H:%M:%S %Z"

_offset_option = click.option(
    "--offset", default=0, type=click.IntRange(0), show_default=True, help="How many calls to pass over."
)
_limit_option = click.option(
    "--limit", default=100, type=click.IntRange(1), show_default=True, help="How many calls to show."
)


@click.command(cls=LockableCommand)
@click.option("-w", "--watch", is_flag=True, help="Repeat until interrupted.")
@click.option("--interval", default="2", metavar="SECONDS", show_default=True, help="The pause between repeats.")
@click.option("--top", default=10, type=click.IntRange(0), show_default=True, help="How many lanes and limits to show.")
def status(app: App, watch: bool, interval: str, top: int) -> None:
    """Show each serial queue, the longest lanes, the busy and overridden limits, and any calls in trouble."""
    pause = values.seconds(interval, "--interval", least=0.1)
    if not watch:
        return _show_status(app, top, clears=False)
    with suppress(KeyboardInterrupt):
        while True:
            try:
                _show_status(app, top, clears=not wants_json())
            except RedisUnavailable as error:
                report(error)
            time.sleep(pause)


@click.command(cls=LockableCommand)
@click.option("-t", "--timeout", default="1", metavar="SECONDS", show_default=True, help="The wait for workers.")
def check(app: App, timeout: str) -> None:
    """Check the settings, the tasks, Redis, the broker's queues and their workers.

    The exit status is 1 if there is a fault.
    """
    app.loader.import_default_modules()
    findings = operations.check(app, timeout=timeout)
    ok = all(finding.level != "fault" for finding in findings)
    lines = [f"{coloured(it.level.ljust(7), _COLOURS[it.level])}  {text.line(it.message)}" for it in findings]
    answer({"ok": ok, "findings": findings}, "\n".join(lines))
    if not ok:
        raise click.exceptions.Exit(1)


@click.command("list", cls=LockableCommand)
@click.argument("pattern", default="", callback=as_typed)
def list_locks(app: App, pattern: str) -> None:
    """List held task locks, locks and semaphores.

    With PATTERN, the keys that contain it, or that match it with * as the one wildcard. PATTERN may also be a task id.
    """
    locks = []
    with progress("Found") as show:
        for lock in operations.list_locks(app, pattern):
            locks.append(lock)
            show(len(locks))
    locks.sort(key=lambda lock: (lock.key, lock.kind, -lock.age))
    nothing = f"No held lock matches {pattern!r}." if pattern else "No lock is held."
    if pattern.strip() and not locks and (call := operations.explain(app, pattern)):
        nothing = text.line(f"{_name_of(call)} holds no lock. {call.reason}")
    answer(locks, lock_table(locks) or nothing)


@click.command(cls=LockableCommand)
@click.argument("task_id", metavar="ID", callback=as_typed)
def explain(app: App, task_id: str) -> None:
    """Say why a call is not running, and what to do."""
    app.loader.import_default_modules()  # for the task's route
    if (info := search(app, task_id)) is None:
        raise unknown_call(task_id)
    error = f" Its error was {info.error}" if info.error else ""
    answer(info, text.line(f"{info.task_name or 'Task'}[{info.task_id}] is {info.state}. {info.reason}{error}"))


@click.command(cls=LockableCommand)
@click.argument("key", callback=as_typed)
@_offset_option
@_limit_option
@kind_option
def waiting(app: App, key: str, offset: int, limit: int, kind: str) -> None:
    """List the calls that are parked under a concurrency key, in order.

    With --kind, list the calls that wait for the run limit named KEY.
    """
    calls = operations.waiting(app, key, offset=offset, limit=limit, kind=kind)
    info = require_busy(app, kind, key)
    rows = [(it.position, it.task_name, it.task_id, _age_of(it)) for it in calls]
    total = f"The {info.title} has {text.plural(info.waiting, 'waiting call')}{' and is paused' * info.paused}."
    answer(calls, table(("POSITION", "TASK", "TASK ID", "WAITED"), rows), total)


@click.command(cls=LockableCommand)
@pattern_options
@_offset_option
@_limit_option
def failed(app: App, task: str | None, lane: str | None, offset: int, limit: int) -> None:
    """List the failed calls that keep_failed has kept, oldest first."""
    calls = operations.failed(app, task=task, lane=lane, offset=offset, limit=limit)
    rows = [(it.task_name, it.task_id, it.key, _age_of(it), it.error) for it in calls]
    total = 0 if wants_json() else count_failed(app, task=task, lane=lane)  # with a pattern, this reads them all
    answer(calls, table(("TASK", "TASK ID", "KEY", "AGO", "ERROR"), rows), f"{text.plural(total, 'failed call')} kept.")


def _name_of(call: Any) -> str:
    return f"{call.task_name}[{call.task_id}]"


def _age_of(call: operations.CallInfo) -> str:
    return values.duration(max(time.time() - (call.since or 0), 0))


def _show_status(app: App, top: int, *, clears: bool) -> None:
    queues, lanes, limits = operations.serial_queues(app), operations.lanes(app, top=top), operations.limits(app)
    held, repeats, overrides = operations.quarantined(app), operations.repeating(app), operations.overrides(app)
    demand, kept = operations.demand(app), count_failed(app)
    if clears:
        click.clear()
        click.echo(time.strftime(f"{_TIME}\n"))
    data = {"serial_queues": queues, "lanes": lanes, "limits": limits, "quarantined": held, "repeating": repeats}
    set_by_hand = [(it.name, it.kind, it.shown_value, it.shown_code_value, values.duration(it.age)) for it in overrides]
    answer(
        data | {"overrides": overrides, "demand": demand, "failed": kept},
        _queue_table(queues) or "No serial queues.",
        *_lane_paragraphs(lanes),
        _limit_table(limits[:top]),
        table(("OVERRIDE", "KIND", "VALUE", "THE CODE'S", "AGE"), set_by_hand),
        table(("QUEUE", "COULD START NOW"), [(queue, count) for queue, count in demand.items() if count]),
        f"{text.plural(kept, 'failed call')} kept; `failed` lists them." if kept else "",
        table(("QUARANTINED", "HOST", "REASON"), [(_name_of(it), it.host, it.reason) for it in held[:10]]),
        f"{text.plural(len(held), 'call')} in quarantine. {QUARANTINE_ADVICE}" if held else "",
        table(("REPEATING", "DELIVERIES"), [(_name_of(it), it.deliveries) for it in repeats[:10]]),
        "Each was requeued or lost its worker that many times. Cancel it, or set max_deliveries." if repeats else "",
    )


def _queue_table(queues: list[operations.QueueInfo]) -> str:
    rows = [
        (q.name, q.state, q.owner or "no owner", len(q.workers), "?" if q.backlog is None else q.backlog, q.running)
        for q in queues
    ]
    return table(("SERIAL QUEUE", "STATE", "OWNER", "WORKERS", "BACKLOG", "RUNNING"), rows)


def _limit_table(limits: list[operations.LimitInfo]) -> str:
    rows = [
        (
            it.name,
            f"{it.kind}, paused" if it.paused else it.kind,
            it.waiting,
            values.duration(it.oldest_wait) if it.waiting else None,
            "{}[{}]".format(*it.first_calls[0]) if it.first_calls else None,
            it.back_off_until and time.strftime(_TIME, time.localtime(it.back_off_until)),
        )
        for it in limits
    ]
    return table(("LIMIT", "KIND", "WAITING", "OLDEST WAIT", "NEXT", "BACKS OFF UNTIL"), rows)


def _lane_paragraphs(lanes: operations.Lanes) -> Iterator[str]:
    rows = [
        (
            lane.key,
            lane.waiting,
            values.duration(lane.oldest_wait) if lane.waiting else None,
            f"{lane.admitted}/{lane.limit}",
            lane.task_id and _name_of(lane),
            lane.queue,
            (f"{lane.state}, paused" if lane.admitted else "paused") if lane.paused else lane.state,
            lane.host,
        )
        for lane in lanes.longest
    ]
    yield table(("LANE", "WAITING", "OLDEST WAIT", "SLOTS", "BEHIND", "QUEUE", "STATE", "HOST"), rows)
    oldest = f", the oldest for {values.duration(lanes.oldest_wait)}" if lanes.waiting else ""
    yield f"{text.plural(lanes.count, 'lane')} in use; {text.plural(lanes.waiting, 'call')} waiting{oldest}."
    for lane in lanes.failed:
        if call := lane.failure:
            yield text.line(f"The lane {lane.key!r} is paused, as {_name_of(call)} has failed: {call.error}")
    for name, count in lanes.unfinished_purges.items():
        yield f"A purge of {text.shown(name)} has yet to record {text.plural(count, 'call')}."
