"""The commands that change something: ``release``, ``purge``, ``pause`` and ``resume``."""

from __future__ import annotations

import click
from celery.bin.base import CLIContext

from celery_lockable import text, values
from celery_lockable.cli.base import (
    Command,
    answer,
    confirm,
    kind_option,
    lock_table,
    progress,
    require_lane,
    yes_option,
)
from celery_lockable.errors import LockableError


def _noun(kind: str) -> str:
    return "task lock" if kind == "task" else kind


@click.command(cls=Command)
@click.argument("key")
@click.option("--kind", default="task", metavar="KIND", show_default=True, help="task, lock, semaphore or read-write.")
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
        warning = text.line(f"WARNING: {warning}. It will not be stopped, and may overlap with the next.")
        click.echo(cli.style(warning, fg="red"), err=True)
    has_newcomer = False
    if not yes:
        confirm(f"Release the {what}?")
        agreed = {holder.hold for holder in holders}
        has_newcomer = any(holder.hold not in agreed for holder in operations.holders(cli.app, key, kind=kind))
    released = not has_newcomer and operations.release(cli.app, key, kind=kind, only=holders)
    if not released and operations.holders(cli.app, key, kind=kind):
        raise LockableError(f"The {what} has changed hands meanwhile, so it was not released.")
    data = {"key": key, "kind": kind, "released": released, "holders": holders}
    answer(as_json, data, lambda: f"Released the {what}." if released else f"The {what} is free already.")


@click.command(cls=Command)
@click.argument("lane")
@kind_option
@yes_option
@click.pass_obj
def purge(cli: CLIContext, lane: str, kind: str, yes: bool, as_json: bool) -> None:
    """Revoke the calls that wait in a lane, or for a run limit.

    LANE is a concurrency key or a debounce key. Calls that already have a slot still run. With --kind, LANE is the name
    of a run limit.
    """
    from celery_lockable import operations
    from celery_lockable.operations.backlog import KINDS
    from celery_lockable.operations.limits import title_of

    name, kind = text.typed(lane), values.choice(kind, "--kind", KINDS)
    what = title_of(kind, name)
    cli.app.loader.import_default_modules()  # for the tasks' own backends, and their errbacks
    total = (
        operations.lane(cli.app, name).purgeable if kind == "lane" else operations.limit(cli.app, kind, name).waiting
    )
    if not yes:
        if not total and kind != "lane":
            raise LockableError(f"No call waits for the {what}. `status` shows the run limits that calls wait for.")
        if not total:
            require_lane(cli.app, name)
            return answer(as_json, {kind: name, "purged": 0}, lambda: f"No call waits in the {what}.")
        confirm(f"Revoke {text.plural(total, 'waiting call')} of the {what}? There is no undo.")
    try:
        with progress("Revoked", total) as show:
            count = operations.purge(cli.app, name, on_progress=show, kind=kind)
    except KeyboardInterrupt:
        raise LockableError(f"Interrupted. Purge the {what} again to finish.") from None
    answer(
        as_json, {kind: name, "purged": count}, lambda: f"Revoked {text.plural(count, 'waiting call')} of the {what}."
    )


_lane_option = click.option("--lane", metavar="KEY", help="A concurrency or debounce key, in place of QUEUE.")


def _target(queue: str | None, lane: str | None) -> tuple[str, str]:
    """The kind of thing that was named, and its name."""
    if lane is not None and queue is None:
        return "lane", text.typed(lane)
    if queue is not None and lane is None:
        return "queue", text.typed(queue).strip()
    raise click.UsageError("Give either QUEUE or --lane KEY.")


@click.command(cls=Command)
@click.argument("queue", required=False)
@_lane_option
@click.option("--idle", is_flag=True, help="Pause the lane even if it has no call now.")
@click.pass_obj
def pause(cli: CLIContext, queue: str | None, lane: str | None, idle: bool, as_json: bool) -> None:
    """Pause a serial queue or a lane, on all workers.

    A task that has started finishes, and new calls wait.
    """
    from celery_lockable import operations

    kind, name = _target(queue, lane)
    if kind == "lane" and not idle:
        require_lane(cli.app, name, also="To pause it all the same, add --idle.")
    changed = operations.pause(cli.app, **{kind: name})
    rest = "Calls that have a slot still run." if kind == "lane" else "A task that has started will finish."
    words = f"Paused {name!r}. {rest}" if changed else f"{name!r} is paused already."
    answer(as_json, {kind: name, "paused": True, "changed": changed}, lambda: words)


@click.command(cls=Command)
@click.argument("queue", required=False)
@_lane_option
@click.option("--rate", metavar="NAME", help="A rate limit that is backing off, in place of QUEUE.")
@click.pass_obj
def resume(cli: CLIContext, queue: str | None, lane: str | None, rate: str | None, as_json: bool) -> None:
    """Resume a paused serial queue or lane, or end a rate limit's back-off."""
    from celery_lockable import operations

    if rate is not None:
        if queue is not None or lane is not None:
            raise click.UsageError("Give only one of QUEUE, --lane KEY and --rate NAME.")
        changed = operations.end_back_off(cli.app, rate := text.typed(rate))
        words = f"Ended the back-off of {rate!r}." if changed else f"{rate!r} was not backing off."
        return answer(as_json, {"rate": rate, "changed": changed}, lambda: words)
    kind, name = _target(queue, lane)
    if kind == "lane":
        require_lane(cli.app, name)
    changed = operations.resume(cli.app, **{kind: name})
    words = f"Resumed {name!r}." if changed else f"{name!r} was not paused."
    answer(as_json, {kind: name, "paused": False, "changed": changed}, lambda: words)
