"""The commands for single calls: ``explain``, ``cancel`` and ``waiting``."""

from __future__ import annotations

import time

import click
from celery.bin.base import CLIContext

from celery_lockable import text, values
from celery_lockable.cli.common import LockableCommand, answer, kind_option, require_lane, require_limit
from celery_lockable.errors import LockableError


def _unknown(task_id: str) -> LockableError:
    return LockableError(
        f"Redis knows no call with the id {task_id!r}. It may have ended and left no result, or have no lock or "
        "concurrency key, or be a plain send_task that no worker has had yet. "
        "Only the broker knows all of a serial queue's backlog: see `status`."
    )


@click.command(cls=LockableCommand)
@click.argument("task_id", metavar="ID")
@click.pass_obj
def explain(cli: CLIContext, task_id: str, as_json: bool) -> None:
    """Say why a call is not running, and what to do."""
    from celery_lockable.operations.searching import search

    cli.app.loader.import_default_modules()  # for the task's route
    if (info := search(cli.app, text.typed(task_id))) is None:
        raise _unknown(task_id)
    error = f" Its error was {info.error}" if info.error else ""
    answer(
        as_json,
        info,
        lambda: text.line(f"{info.task_name or 'Task'}[{info.task_id}] is {info.state}. {info.reason}{error}"),
    )


@click.command(cls=LockableCommand)
@click.argument("task_id", metavar="ID")
@click.pass_obj
def cancel(cli: CLIContext, task_id: str, as_json: bool) -> None:
    """Cancel a call that has not started, and free its lock."""
    from celery_lockable import operations

    cli.app.loader.import_default_modules()  # for the task's own backend, and its errbacks
    task_id = text.typed(task_id).strip()
    if not operations.cancel(cli.app, task_id):
        if (info := operations.explain(cli.app, task_id)) is None:
            raise _unknown(task_id)
        raise LockableError(f"Task {task_id!r} was not cancelled. {info.reason}")
    answer(as_json, {"task_id": task_id, "cancelled": True}, lambda: f"Cancelled task {task_id!r}. It will not run.")


@click.command(cls=LockableCommand)
@click.argument("lane", metavar="KEY")
@click.option("--offset", default=0, type=click.IntRange(0), show_default=True, help="How many calls to pass over.")
@click.option("--limit", default=100, type=click.IntRange(1), show_default=True, help="How many calls to show.")
@kind_option
@click.pass_obj
def waiting(cli: CLIContext, lane: str, offset: int, limit: int, kind: str, as_json: bool) -> None:
    """List the calls that are parked under a concurrency key, in order.

    With --kind, list the calls that wait for the run limit named KEY.
    """
    from celery_lockable import operations

    name = text.typed(lane)
    calls = operations.waiting(cli.app, name, offset=offset, limit=limit, kind=kind)
    info = require_lane(cli.app, name) if kind.strip().lower() == "lane" else require_limit(cli.app, kind, name)
    rows = [
        (it.position, it.task_name, it.task_id, values.duration(max(time.time() - (it.since or 0), 0))) for it in calls
    ]
    total = f"The {info.title} has {text.plural(info.waiting, 'waiting call')}{' and is paused' * info.paused}."
    table = [text.table(("POSITION", "TASK", "TASK ID", "WAITED"), rows)] if rows else []
    answer(as_json, calls, lambda: "\n\n".join([*table, total]))
