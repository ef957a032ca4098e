"""The commands for failed calls: ``failed``, ``replay`` and ``discard``."""

from __future__ import annotations

import time
from collections.abc import Callable

import click
from celery.bin.base import CLIContext

from celery_lockable import text, values
from celery_lockable.cli.common import LockableCommand, answer, confirm, pattern_options, progress, yes_option
from celery_lockable.errors import LockableError


@click.command(cls=LockableCommand)
@pattern_options
@click.option("--offset", default=0, type=click.IntRange(0), show_default=True, help="How many calls to pass over.")
@click.option("--limit", default=100, type=click.IntRange(1), show_default=True, help="How many calls to show.")
@click.pass_obj
def failed(cli: CLIContext, task: str | None, lane: str | None, offset: int, limit: int, as_json: bool) -> None:
    """List the failed calls that keep_failed has kept, oldest first."""
    from celery_lockable import operations
    from celery_lockable.operations.replaying import count_failed

    calls = operations.failed(cli.app, task=task, lane=lane, offset=offset, limit=limit)

    def words() -> str:
        rows = [
            (it.task_name, it.task_id, it.key, values.duration(max(time.time() - (it.since or 0), 0)), it.error)
            for it in calls
        ]
        table = [text.table(("TASK", "TASK ID", "KEY", "AGO", "ERROR"), rows)] if rows else []
        total = count_failed(cli.app, task=task, lane=lane)
        return "\n\n".join([*table, f"{text.plural(total, 'failed call')} kept."])

    answer(as_json, calls, words)


@click.command(cls=LockableCommand)
@click.argument("task_id", metavar="[ID]", required=False)
@pattern_options
@yes_option
@click.pass_obj
def replay(cli: CLIContext, task_id: str | None, task: str | None, lane: str | None, yes: bool, as_json: bool) -> None:
    """Send failed calls again, under their own ids and with fresh retries.

    In a lane they go first, in their old order.
    """
    from celery_lockable import operations

    cli.app.loader.import_default_modules()  # for the tasks' own backends
    _change(cli, operations.replay, task_id, task, lane, yes=yes, as_json=as_json)


@click.command(cls=LockableCommand)
@click.argument("task_id", metavar="[ID]", required=False)
@pattern_options
@yes_option
@click.pass_obj
def discard(cli: CLIContext, task_id: str | None, task: str | None, lane: str | None, yes: bool, as_json: bool) -> None:
    """Forget failed calls, so that they can no longer be replayed."""
    from celery_lockable import operations

    _change(cli, operations.discard, task_id, task, lane, yes=yes, as_json=as_json)


def _change(
    cli: CLIContext,
    change: Callable[..., int],
    task_id: str | None,
    task: str | None,
    lane: str | None,
    *,
    yes: bool,
    as_json: bool,
) -> None:
    """Replay or discard the chosen calls. Ask first, unless an id names the one call."""
    from celery_lockable.operations.patterns import CallFilter
    from celery_lockable.operations.replaying import count_failed

    verb, task_id = change.__name__, task_id and text.typed(task_id)
    if task_id is None:
        CallFilter(task, lane).require(verb, "an ID")
    if not (total := count_failed(cli.app, task_id, task=task, lane=lane)):
        raise LockableError("No kept call matches that. `failed` lists the calls that keep_failed has kept.")
    if not (yes or task_id):
        confirm(f"{verb.capitalize()} {text.plural(total, 'failed call')}?")
    try:
        with progress(f"{verb.capitalize()}ed", total) as show:
            count = change(cli.app, task_id, task=task, lane=lane, on_progress=show)
    except KeyboardInterrupt:
        raise LockableError(f"Interrupted. {verb.capitalize()} them again to finish.") from None
    answer(as_json, {f"{verb}ed": count}, lambda: f"{verb.capitalize()}ed {text.plural(count, 'failed call')}.")
