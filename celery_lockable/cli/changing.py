"""The commands that change something: ``release``, ``purge``, ``pause`` and ``resume``."""

from __future__ import annotations

import click
from celery.bin.base import CLIContext

from celery_lockable import text, values
from celery_lockable.cli.common import (
    LockableCommand,
    answer,
    confirm,
    kind_option,
    lock_table,
    pattern_options,
    progress,
    require_lane,
    require_limit,
    yes_option,
)
from celery_lockable.errors import LockableError


def _noun(kind: str) -> str:
    return "task lock" if kind == "task" else kind


@click.command(cls=LockableCommand)
@click.argument("key")
@click.option("--kind", default="task", metavar="KIND", show_default=True, help="task, lock, semaphore or read-write.")
@yes_option
@click.pass_obj
def release(cli: CLIContext, key: str, kind: str, yes: bool, as_json: bool) -> None:
    """Free a lock by force. Its holder is not stopped."""
    from celery_lockable import operations
    from celery_lockable.operations.survey import KINDS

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


@click.command(cls=LockableCommand)
@click.argument("key", required=False)
@kind_option
@pattern_options
@yes_option
@click.pass_obj
def purge(
    cli: CLIContext, key: str | None, kind: str, task: str | None, lane: str | None, yes: bool, as_json: bool
) -> None:
    """Revoke the calls that wait in a lane or for a run limit, or that match patterns.

    KEY is a concurrency key or a debounce key. Calls that only wait for a worker still run. With --kind, KEY is the
    name of a run limit. With --task or --lane in its place, every matching call that has not started is revoked.
    """
    from celery_lockable import operations
    from celery_lockable.operations.backlog import KINDS
    from celery_lockable.operations.limits import title_of
    from celery_lockable.operations.patterns import CallFilter
    from celery_lockable.operations.purging import count_matching

    name, kind, chosen = key and text.typed(key), values.choice(kind, "--kind", KINDS), CallFilter(task, lane)
    if (name is None) != bool(chosen):
        raise click.UsageError("Give either KEY, or the patterns --task and --lane.")
    cli.app.loader.import_default_modules()  # for the tasks' own backends, and their errbacks
    data: dict[str, object] = {"task": task, "lane": lane} if name is None else {kind: name}
    if name is None:
        what, total = str(chosen), count_matching(cli.app, task=task, lane=lane)
        if not total:
            raise LockableError(f"No waiting call matches {what}. `status` shows the lanes in use.")
    elif kind == "lane":
        what, total = f"the {title_of(kind, name)}", operations.lane(cli.app, name).purgeable
    else:
        what, total = f"the {title_of(kind, name)}", operations.limit(cli.app, kind, name).waiting
    if not yes:
        if name is not None and not total:
            require_lane(cli.app, name) if kind == "lane" else require_limit(cli.app, kind, name)
            return answer(as_json, data | {"purged": 0}, lambda: f"No call waits in {what}.")
        confirm(f"Revoke {text.plural(total, 'waiting call')} of {what}? There is no undo.")
    try:
        with progress("Revoked", total) as show:
            count = operations.purge(cli.app, name, task=task, lane=lane, on_progress=show, kind=kind)
    except KeyboardInterrupt:
        raise LockableError(f"Interrupted. Purge {what} again to finish.") from None
    answer(as_json, data | {"purged": count}, lambda: f"Revoked {text.plural(count, 'waiting call')} of {what}.")


_lane_option = click.option("--lane", metavar="KEY", help="A concurrency or debounce key, in place of QUEUE.")


_kind_option = click.option(
    "--kind", metavar="KIND", help="QUEUE is a run limit of this kind: rate, lock, semaphore or read-write."
)


def _target(queue: str | None, lane: str | None, kind: str | None) -> tuple[str, dict[str, str]]:
    """The name that was given, and the arguments that tell ``pause`` or ``resume`` what it names."""
    if lane is not None and queue is None and kind is None:
        return (name := text.typed(lane)), {"lane": name}
    if queue is None or lane is not None:
        raise click.UsageError("Give one of QUEUE, NAME --kind KIND and --lane KEY.")
    if kind is not None:
        return (name := text.typed(queue)), {"queue": name, "kind": kind}
    return (name := text.typed(queue).strip()), {"queue": name}


@click.command(cls=LockableCommand)
@click.argument("queue", required=False)
@_lane_option
@_kind_option
@click.option("--idle", is_flag=True, help="Pause the lane or the run limit even if it has no call now.")
@click.pass_obj
def pause(cli: CLIContext, queue: str | None, lane: str | None, kind: str | None, idle: bool, as_json: bool) -> None:
    """Pause a serial queue, a lane or a run limit, on all workers.

    A task that has started finishes, and new calls wait.
    """
    from celery_lockable import operations

    (name, target), also = _target(queue, lane, kind), "To pause it all the same, add --idle."
    if lane is not None and not idle:
        require_lane(cli.app, name, also)
    if kind is not None and not idle:
        require_limit(cli.app, kind, name, also)
    changed = operations.pause(cli.app, **target)
    rest = "A task that has started will finish." if lane is None else "Calls that have a slot still run."
    words = f"Paused {name!r}. {rest}" if changed else f"{name!r} is paused already."
    answer(as_json, ({kind: name} if kind else target) | {"paused": True, "changed": changed}, lambda: words)


@click.command(cls=LockableCommand)
@click.argument("queue", required=False)
@_lane_option
@_kind_option
@click.option("--rate", metavar="NAME", help="A rate limit that is backing off, in place of QUEUE.")
@click.pass_obj
def resume(
    cli: CLIContext, queue: str | None, lane: str | None, kind: str | None, rate: str | None, as_json: bool
) -> None:
    """Resume a paused serial queue, lane or run limit, or end the back-off of a lane or a rate limit."""
    from celery_lockable import operations

    if rate is not None:
        if queue is not None or lane is not None or kind is not None:
            raise click.UsageError("Give only one of QUEUE, --lane KEY and --rate NAME.")
        changed = operations.end_back_off(cli.app, rate := text.typed(rate))
        words = f"Ended the back-off of {rate!r}." if changed else f"{rate!r} was not backing off."
        return answer(as_json, {"rate": rate, "changed": changed}, lambda: words)
    name, target = _target(queue, lane, kind)
    if lane is not None:
        require_lane(cli.app, name)
    if kind is not None:
        require_limit(cli.app, kind, name)
    changed = operations.resume(cli.app, **target)
    words = f"Resumed {name!r}." if changed else f"{name!r} was not paused."
    answer(as_json, ({kind: name} if kind else target) | {"paused": False, "changed": changed}, lambda: words)
