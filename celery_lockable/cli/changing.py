"""The commands that change something."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import click

from celery_lockable import operations, text, values
from celery_lockable.cli.common import (
    LockableCommand,
    answer,
    as_typed,
    coloured,
    confirm,
    hint,
    kind_option,
    lock_table,
    pattern_options,
    progress,
    require_busy,
    unknown_call,
)
from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError
from celery_lockable.operations.call_info import WAITING_KINDS
from celery_lockable.operations.kept_calls import count_failed
from celery_lockable.operations.limit_info import LIMIT_KINDS, title_of
from celery_lockable.operations.lock_info import LOCK_KINDS
from celery_lockable.operations.overrides import SETTABLE_KINDS, override_of, read_value
from celery_lockable.operations.patterns import CallFilter
from celery_lockable.operations.purging import count_purgeable

# -f and --force are how `celery purge` spells it.
_yes_option = click.option("-y", "--yes", "-f", "--force", "yes", is_flag=True, help="Do not ask first.")
_lane_option = click.option(
    "--lane", metavar="KEY", callback=as_typed, help="A concurrency or debounce key, in place of QUEUE."
)
_limit_kind_option = click.option(
    "--kind", metavar="KIND", help="QUEUE is a run limit of this kind: rate, lock, semaphore or read-write."
)


@click.command(cls=LockableCommand)
@click.argument("key", callback=as_typed)
@click.option("--kind", default="task", metavar="KIND", show_default=True, help="task, lock, semaphore or read-write.")
@_yes_option
def release(app: App, key: str, kind: str, yes: bool) -> None:
    """Free a lock by force. Its holder is not stopped."""
    kind = values.choice(kind, "--kind", LOCK_KINDS)
    what, holders = f"{_noun(kind)} {key!r}", operations.holders(app, key, kind=kind)
    if not holders:
        other = next((other for other in LOCK_KINDS if operations.holders(app, key, kind=other)), None)
        advice = f"A {_noun(other)} has that name: add --kind {other}." if other else "Give the key as `list` shows it."
        raise LockableError(f"Nobody holds the {what}. {advice}")
    if not yes:
        click.echo(lock_table(holders), err=True)
    if alive := sorted({holder.host for holder in holders if holder.alive}):
        warning = f"the holder on {', '.join(alive)} is alive, or was less than a lease ago"
        warning = text.line(f"WARNING: {warning}. It will not be stopped, and may overlap with the next.")
        click.echo(coloured(warning, "red"), err=True)
    has_newcomer = False
    if not yes:
        confirm(f"Release the {what}?")
        agreed = {holder.hold for holder in holders}
        has_newcomer = any(holder.hold not in agreed for holder in operations.holders(app, key, kind=kind))
    released = not has_newcomer and operations.release(app, key, kind=kind, only=holders)
    if not released and operations.holders(app, key, kind=kind):
        raise LockableError(f"The {what} has changed hands meanwhile, so it was not released.")
    data = {"key": key, "kind": kind, "released": released, "holders": holders}
    answer(data, f"Released the {what}." if released else f"The {what} is free already.")


@click.command(cls=LockableCommand)
@click.argument("task_id", metavar="ID", callback=as_typed)
def cancel(app: App, task_id: str) -> None:
    """Cancel a call that has not started, and free its lock."""
    app.loader.import_default_modules()  # for the task's own backend, and its errbacks
    if not operations.cancel(app, task_id := task_id.strip()):
        if (info := operations.explain(app, task_id)) is None:
            raise unknown_call(task_id)
        raise LockableError(f"Task {task_id!r} was not cancelled. {info.reason}")
    answer({"task_id": task_id, "cancelled": True}, f"Cancelled task {task_id!r}. It will not run.")


@click.command(cls=LockableCommand)
@click.argument("key", required=False, callback=as_typed)
@kind_option
@pattern_options
@_yes_option
def purge(app: App, key: str | None, kind: str, task: str | None, lane: str | None, yes: bool) -> None:
    """Revoke the calls that wait in a lane or for a run limit, or that match patterns.

    KEY is a concurrency key or a debounce key. Calls that only wait for a worker still run. With --kind, KEY is the
    name of a run limit. With --task or --lane in its place, every matching call that has not started is revoked.
    """
    kind, chosen = values.choice(kind, "--kind", WAITING_KINDS), CallFilter(task, lane)
    if (key is None) != bool(chosen):
        raise click.UsageError("Give either KEY, or the patterns --task and --lane.")
    app.loader.import_default_modules()  # for the tasks' own backends, and their errbacks
    data: dict[str, object] = {"task": task, "lane": lane} if key is None else {kind: key}
    what = str(chosen) if key is None else f"the {title_of(kind, key)}"
    total = count_purgeable(app, key, task=task, lane=lane, kind=kind)
    if key is None and not total:
        raise LockableError(f"No waiting call matches {what}. `status` shows the lanes in use.")
    if key is not None and not (total or yes):
        require_busy(app, kind, key)
        return answer(data | {"purged": 0}, f"No call waits in {what}.")
    if not yes:
        confirm(f"Revoke {text.plural(total, 'waiting call')} of {what}? There is no undo.")
    change = partial(operations.purge, app, key, task=task, lane=lane, kind=kind)
    count = _with_progress(change, "Revoked", total, f"Purge {what}")
    answer(data | {"purged": count}, f"Revoked {text.plural(count, 'waiting call')} of {what}.")


@click.command(cls=LockableCommand)
@click.argument("queue", required=False, callback=as_typed)
@_lane_option
@_limit_kind_option
@click.option("--idle", is_flag=True, help="Pause the lane or the run limit even if it has no call now.")
def pause(app: App, queue: str | None, lane: str | None, kind: str | None, idle: bool) -> None:
    """Pause a serial queue, a lane or a run limit, on all workers.

    A task that has started finishes, and new calls wait.
    """
    what, name = _target(queue, lane, kind)
    if not idle and (lane, kind) != (None, None):
        require_busy(app, what, name, "To pause it all the same, add --idle.")
    changed = operations.pause(app, queue, lane=lane, kind=kind)
    rest = "A task that has started will finish." if lane is None else "Calls that have a slot still run."
    words = f"Paused {name!r}. {rest}" if changed else f"{name!r} is paused already."
    answer({what: name, "paused": True, "changed": changed}, words)


@click.command(cls=LockableCommand)
@click.argument("queue", required=False, callback=as_typed)
@_lane_option
@_limit_kind_option
@click.option("--rate", metavar="NAME", callback=as_typed, help="A rate limit that is backing off, in place of QUEUE.")
def resume(app: App, queue: str | None, lane: str | None, kind: str | None, rate: str | None) -> None:
    """Resume a paused serial queue, lane or run limit, or end the back-off of a lane or a rate limit."""
    if rate is not None:
        if (queue, lane, kind) != (None, None, None):
            raise click.UsageError("Give only one of QUEUE, --lane KEY and --rate NAME.")
        changed = operations.end_back_off(app, rate)
        words = f"Ended the back-off of {rate!r}." if changed else f"{rate!r} was not backing off."
        return answer({"rate": rate, "changed": changed}, words)
    what, name = _target(queue, lane, kind)
    if (lane, kind) != (None, None):
        require_busy(app, what, name)
    changed = operations.resume(app, queue, lane=lane, kind=kind)
    words = f"Resumed {name!r}." if changed else f"{name!r} was not paused."
    answer({what: name, "paused": False, "changed": changed}, words)


# Without `ignore_unknown_options`, click would take a negative VALUE for an option, and not say what is wrong with it.
@click.command("set-limit", cls=LockableCommand, context_settings={"ignore_unknown_options": True})
@click.argument("kind")
@click.argument("name", callback=as_typed)
@click.argument("value")
@click.option("--burst", metavar="UNITS", help="A rate's burst. Without this, the code's burst holds.")
@click.option("--idle", is_flag=True, help="Set the limit even if nothing uses it now.")
def set_limit(app: App, kind: str, name: str, value: str, burst: str | None, idle: bool) -> None:
    """Give a rate, a semaphore or a lane a value that wins over the code's, until it is reset.

    KIND is rate, semaphore or lane. VALUE is a rate such as 2/s, or a number of calls at once. 0 stops all starts.
    """
    kind = values.choice(kind, "KIND", SETTABLE_KINDS)
    _, most = read_value(kind, value, burst)
    if not (idle or override_of(app, kind, name)):
        also = "To set it all the same, add --idle."
        if kind == "lane":
            require_busy(app, kind, name, also)
        elif not operations.limit(app, kind, name).is_in_use:
            names = [it.name for it in operations.limits(app) if it.kind == kind]
            advice = hint(name, names, "`status` shows the busy run limits.")
            raise LockableError(f"Nothing uses the {title_of(kind, name)} now. {advice} {also}")
    operations.set_limit(app, kind, name, value, burst=most)
    if now := override_of(app, kind, name):
        answer(now, f"Set the {now.title} to {now.shown_value}. The code's value is {now.shown_code_value}.")


@click.command("reset-limit", cls=LockableCommand)
@click.argument("kind")
@click.argument("name", callback=as_typed)
def reset_limit(app: App, kind: str, name: str) -> None:
    """Undo set-limit, so that the code's value holds again."""
    kind = values.choice(kind, "KIND", SETTABLE_KINDS)
    if not operations.reset_limit(app, kind, name):
        names = [it.name for it in operations.overrides(app) if it.kind == kind]
        advice = hint(name, names, "`status` shows the limits that are set.")
        raise LockableError(f"No value is set for the {title_of(kind, name)}. {advice}")
    answer({"kind": kind, "name": name, "changed": True}, f"The {title_of(kind, name)} has the code's value again.")


@click.command(cls=LockableCommand)
@click.argument("task_id", metavar="[ID]", required=False, callback=as_typed)
@pattern_options
@_yes_option
def replay(app: App, task_id: str | None, task: str | None, lane: str | None, yes: bool) -> None:
    """Send failed calls again, under their own ids and with fresh retries.

    In a lane they go first, in their old order.
    """
    app.loader.import_default_modules()  # for the tasks' own backends
    _replay_or_discard(app, operations.replay, task_id, task, lane, yes)


@click.command(cls=LockableCommand)
@click.argument("task_id", metavar="[ID]", required=False, callback=as_typed)
@pattern_options
@_yes_option
def discard(app: App, task_id: str | None, task: str | None, lane: str | None, yes: bool) -> None:
    """Forget failed calls, so that they can no longer be replayed."""
    _replay_or_discard(app, operations.discard, task_id, task, lane, yes)


def _replay_or_discard(
    app: App, change: Callable[..., int], task_id: str | None, task: str | None, lane: str | None, yes: bool
) -> None:
    """Deal with the chosen calls. Ask first, unless an id names the one call."""
    verb, title = change.__name__, change.__name__.capitalize()
    if task_id is None:
        CallFilter(task, lane).require(verb, "an ID")
    if not (total := count_failed(app, task_id, task=task, lane=lane)):
        raise LockableError("No kept call matches that. `failed` lists the calls that keep_failed has kept.")
    if not (yes or task_id):
        confirm(f"{title} {text.plural(total, 'failed call')}?")
    count = _with_progress(partial(change, app, task_id, task=task, lane=lane), f"{title}ed", total, f"{title} them")
    answer({f"{verb}ed": count}, f"{title}ed {text.plural(count, 'failed call')}.")


def _with_progress(change: Callable[..., int], done: str, total: int, how_to_repeat: str) -> int:
    try:
        with progress(done, total) as show:
            return change(on_progress=show)
    except KeyboardInterrupt:
        raise LockableError(f"Interrupted. {how_to_repeat} again to finish.") from None


def _target(queue: str | None, lane: str | None, kind: str | None) -> tuple[str, str]:
    """Return what is to be paused or resumed ("queue", "lane" or a run limit's kind), and its name."""
    if lane is not None and queue is None and kind is None:
        return "lane", lane
    if queue is None or lane is not None:
        raise click.UsageError("Give one of QUEUE, NAME --kind KIND and --lane KEY.")
    if kind is None:
        return "queue", queue.strip()
    values.choice(kind, "kind", LIMIT_KINDS)
    return kind, queue


def _noun(kind: str) -> str:
    return "task lock" if kind == "task" else kind
