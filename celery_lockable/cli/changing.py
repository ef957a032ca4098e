"""The commands that change something: ``release``, ``purge``, ``pause`` and ``resume``."""

from __future__ import annotations

import click
from celery.bin.base import CLIContext

from celery_lockable import values
from celery_lockable.cli import text
from celery_lockable.cli.base import Command, answer, confirm, lock_table, yes_option
from celery_lockable.errors import LockableError


def _noun(kind: str) -> str:
    return "task lock" if kind == "task" else kind


@click.command(cls=Command)
@click.argument("key")
@click.option("--kind", default="task", metavar="task|lock|semaphore", show_default=True, help="As `list` shows it.")
@yes_option
@click.pass_obj
def release(cli: CLIContext, key: str, kind: str, yes: bool, as_json: bool) -> None:
    """Free a lock by force. Its holder is not stopped."""
    from celery_lockable import operations
    from celery_lockable.store.survey import KINDS

    key, kind = text.typed(key), values.choice(kind, "--kind", KINDS)
    what, holders = f"{_noun(kind)} {key!r}", operations.holders(cli.app, key, kind=kind)
    if not holders:
        other = next((other for other in KINDS if operations.holders(cli.app, key, kind=other)), None)
        hint = f"A {_noun(other)} has that name: add --kind {other}." if other else "Give the key as `list` shows it."
        raise LockableError(f"Nobody holds the {what}. {hint}")
    if not yes:
        click.echo(lock_table(holders), err=True)
    if alive := sorted({holder.host for holder in holders if holder.alive}):
        warning = f"the holder on {', '.join(alive)} is alive, or was less than a lease ago"
        cli.error(text.line(f"WARNING: {warning}. It will not be stopped, and may overlap with the next."), fg="red")
    if not yes:
        confirm(f"Release the {what}?")
        agreed = {(holder.task_id, holder.host, holder.alive) for holder in holders}
        if any((h.task_id, h.host, h.alive) not in agreed for h in operations.holders(cli.app, key, kind=kind)):
            raise LockableError(f"The {what} has changed hands since you were asked, so it was not released.")
    released = operations.release(cli.app, key, kind=kind)
    data = {"key": key, "kind": kind, "released": released, "holders": holders}
    answer(as_json, data, lambda: f"Released the {what}." if released else f"The {what} is free already.")


@click.command(cls=Command)
@click.argument("lane")
@yes_option
@click.pass_obj
def purge(cli: CLIContext, lane: str, yes: bool, as_json: bool) -> None:
    """Revoke the calls that wait in a lane.

    LANE is a concurrency key. Calls that already have a slot still run.
    """
    from celery_lockable import operations

    lane = text.typed(lane)
    cli.app.loader.import_default_modules()  # for the tasks' own backends, and their errbacks
    if not yes:
        unfinished = operations.lanes(cli.app, top=0).unfinished_purges.get(lane, 0)
        if not (waiting := operations.lane(cli.app, lane).waiting + unfinished):
            return answer(as_json, {"lane": lane, "purged": 0}, lambda: f"No call waits in the lane {lane!r}.")
        confirm(f"Revoke {text.plural(waiting, 'waiting call')} of the lane {lane!r}? There is no undo.")
    try:
        count = operations.purge(cli.app, lane)
    except KeyboardInterrupt:
        raise LockableError(f"Interrupted. Purge the lane {lane!r} again to finish.") from None
    data = {"lane": lane, "purged": count}
    answer(as_json, data, lambda: f"Revoked {text.plural(count, 'waiting call')} of the lane {lane!r}.")


@click.command(cls=Command)
@click.argument("queue")
@click.pass_obj
def pause(cli: CLIContext, queue: str, as_json: bool) -> None:
    """Pause a serial queue on all workers.

    Its running task finishes, and new calls wait in the broker.
    """
    from celery_lockable import operations

    queue = text.typed(queue).strip()
    changed = operations.pause(cli.app, queue)
    words = f"Paused {queue!r}. A task that has started will finish." if changed else f"{queue!r} is paused already."
    answer(as_json, {"queue": queue, "paused": True, "changed": changed}, lambda: words)


@click.command(cls=Command)
@click.argument("queue")
@click.pass_obj
def resume(cli: CLIContext, queue: str, as_json: bool) -> None:
    """Resume a paused serial queue."""
    from celery_lockable import operations

    queue = text.typed(queue).strip()
    changed = operations.resume(cli.app, queue)
    words = f"Resumed {queue!r}." if changed else f"{queue!r} was not paused."
    answer(as_json, {"queue": queue, "paused": False, "changed": changed}, lambda: words)
