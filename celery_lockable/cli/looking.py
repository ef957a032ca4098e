"""The commands that change nothing: ``list``, ``status`` and ``check``."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import click
from celery.bin.base import CLIContext

from celery_lockable import text, values
from celery_lockable.cli.common import LockableCommand, answer, lock_table, progress, report
from celery_lockable.errors import RedisUnavailable

if TYPE_CHECKING:
    from celery_lockable.operations import (
        Finding,
        Lanes,
        LimitInfo,
        OverrideInfo,
        QuarantinedCall,
        QueueInfo,
        RepeatingCall,
    )

_COLOURS = {"ok": "green", "warning": "yellow", "fault": "red"}


@click.command("list", cls=LockableCommand)
@click.argument("pattern", default="")
@click.pass_obj
def list_locks(cli: CLIContext, pattern: str, as_json: bool) -> None:
    """List held task locks, locks and semaphores.

    With PATTERN, the keys that contain it, or that match it with * as the one wildcard. PATTERN may also be a task id.
    """
    from celery_lockable import operations

    pattern = text.typed(pattern)
    locks = []
    with progress("Found") as show:
        for lock in operations.list_locks(cli.app, pattern):
            locks.append(lock)
            show(len(locks))
    locks.sort(key=lambda lock: (lock.key, lock.kind, -lock.age))
    nothing = f"No held lock matches {pattern!r}." if pattern else "No lock is held."
    if pattern.strip() and not locks and (call := operations.explain(cli.app, pattern)):
        nothing = text.line(f"{call.task_name}[{call.task_id}] holds no lock. {call.reason}")
    answer(as_json, locks, lambda: lock_table(locks) if locks else nothing)


@click.command(cls=LockableCommand)
@click.option("-w", "--watch", is_flag=True, help="Repeat until interrupted.")
@click.option("--interval", default="2", metavar="SECONDS", show_default=True, help="The pause between repeats.")
@click.option("--top", default=10, type=click.IntRange(0), show_default=True, help="How many lanes and limits to show.")
@click.pass_obj
def status(cli: CLIContext, watch: bool, interval: str, top: int, as_json: bool) -> None:
    """Show each serial queue, the longest lanes, the busy and overridden limits, and any calls in trouble."""
    from celery_lockable import operations
    from celery_lockable.operations.replaying import count_failed

    def show() -> None:
        queues, lanes = operations.serial_queues(cli.app), operations.lanes(cli.app, top=top)
        held, repeats = operations.quarantined(cli.app), operations.repeating(cli.app)
        limits, overrides, kept = operations.limits(cli.app), operations.overrides(cli.app), count_failed(cli.app)
        demand = operations.demand(cli.app)
        if watch and not as_json:
            click.clear()
            click.echo(time.strftime("%Y-%m-%d %H:%M:%S %Z\n"))
        data = {"serial_queues": queues, "lanes": lanes, "limits": limits, "quarantined": held, "repeating": repeats}
        data |= {"overrides": overrides, "demand": demand, "failed": kept}
        parts = [
            _queue_table(queues),
            *_lane_paragraphs(lanes),
            *_limits(limits[:top]),
            *_overrides(overrides),
            *_demand(demand),
            *[f"{text.plural(kept, 'failed call')} kept; `failed` lists them."] * bool(kept),
            *_quarantine(held),
            *_repeating(repeats),
        ]
        answer(as_json, data, lambda: "\n\n".join(parts))

    pause = values.seconds(interval, "--interval", least=0.1)
    if not watch:
        return show()
    with suppress(KeyboardInterrupt):
        while True:
            try:
                show()
            except RedisUnavailable as error:
                report(error, as_json)
            time.sleep(pause)


@click.command(cls=LockableCommand)
@click.option("-t", "--timeout", default="1", metavar="SECONDS", show_default=True, help="The wait for workers.")
@click.pass_obj
def check(cli: CLIContext, timeout: str, as_json: bool) -> None:
    """Check the settings, the tasks, Redis, the broker's queues and their workers.

    The exit status is 1 if there is a fault.
    """
    from celery_lockable import operations

    def describe(finding: Finding) -> str:
        return f"{cli.style(finding.level.ljust(7), fg=_COLOURS[finding.level])}  {text.line(finding.message)}"

    cli.app.loader.import_default_modules()
    findings = operations.check(cli.app, timeout=timeout)
    ok = all(finding.level != "fault" for finding in findings)
    answer(as_json, {"ok": ok, "findings": findings}, lambda: "\n".join(map(describe, findings)))
    if not ok:
        raise click.exceptions.Exit(1)


def _queue_table(queues: list[QueueInfo]) -> str:
    rows = [
        (q.name, q.state, q.owner or "no owner", len(q.workers), "?" if q.backlog is None else q.backlog, q.running)
        for q in queues
    ]
    headings = ("SERIAL QUEUE", "STATE", "OWNER", "WORKERS", "BACKLOG", "RUNNING")
    return text.table(headings, rows) if rows else "No serial queues."


def _limits(limits: list[LimitInfo]) -> Iterator[str]:
    rows = [
        (
            it.name,
            f"{it.kind}, paused" if it.paused else it.kind,
            it.waiting,
            values.duration(it.oldest_wait) if it.waiting else None,
            "{}[{}]".format(*it.first_calls[0]) if it.first_calls else None,
            it.back_off_until and time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(it.back_off_until)),
        )
        for it in limits
    ]
    if rows:
        yield text.table(("LIMIT", "KIND", "WAITING", "OLDEST WAIT", "NEXT", "BACKS OFF UNTIL"), rows)


def _overrides(overrides: list[OverrideInfo]) -> Iterator[str]:
    rows = [(it.name, it.kind, it.shown_value, it.shown_code_value, values.duration(it.age)) for it in overrides]
    if rows:
        yield text.table(("OVERRIDE", "KIND", "VALUE", "THE CODE'S", "AGE"), rows)


def _demand(demand: dict[str, int]) -> Iterator[str]:
    if rows := [(queue, count) for queue, count in demand.items() if count]:
        yield text.table(("QUEUE", "COULD START NOW"), rows)


def _quarantine(calls: list[QuarantinedCall]) -> Iterator[str]:
    from celery_lockable.operations.troubled_calls import ADVICE

    if calls:
        rows = [(f"{call.task_name}[{call.task_id}]", call.host, call.reason) for call in calls[:10]]
        yield text.table(("QUARANTINED", "HOST", "REASON"), rows)
        yield f"{text.plural(len(calls), 'call')} in quarantine. {ADVICE}"


def _repeating(calls: list[RepeatingCall]) -> Iterator[str]:
    if calls:
        yield text.table(
            ("REPEATING", "DELIVERIES"), [(f"{it.task_name}[{it.task_id}]", it.deliveries) for it in calls[:10]]
        )
        yield "Each was requeued or lost its worker that many times. Cancel it, or set max_deliveries."


def _lane_paragraphs(lanes: Lanes) -> Iterator[str]:
    rows = [
        (
            lane.key,
            lane.waiting,
            values.duration(lane.oldest_wait) if lane.waiting else None,
            f"{lane.admitted}/{lane.limit}",
            lane.task_id and f"{lane.task_name}[{lane.task_id}]",
            lane.queue,
            (f"{lane.state}, paused" if lane.admitted else "paused") if lane.paused else lane.state,
            lane.host,
        )
        for lane in lanes.longest
    ]
    if rows:
        yield text.table(("LANE", "WAITING", "OLDEST WAIT", "SLOTS", "BEHIND", "QUEUE", "STATE", "HOST"), rows)
    oldest = f", the oldest for {values.duration(lanes.oldest_wait)}" if lanes.waiting else ""
    yield f"{text.plural(lanes.count, 'lane')} in use; {text.plural(lanes.waiting, 'call')} waiting{oldest}."
    for lane in lanes.failed:
        if call := lane.failure:
            yield text.line(
                f"The lane {lane.key!r} is paused, as {call.task_name}[{call.task_id}] has failed: {call.error}"
            )
    for name, count in lanes.unfinished_purges.items():
        yield f"A purge of {text.shown(name)} has yet to record {text.plural(count, 'call')}."
