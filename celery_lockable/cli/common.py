"""What the commands share: ``--json``, asking first, and errors as one line and an exit status."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import TYPE_CHECKING, Any

import click

from celery_lockable import runtime, text, values
from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError, RedisUnavailable
from celery_lockable.text import probably_meant

if TYPE_CHECKING:
    from celery_lockable.operations import LaneInfo, LimitInfo, LockInfo

# -f and --force are how `celery purge` spells it.
yes_option = click.option("-y", "--yes", "-f", "--force", "yes", is_flag=True, help="Do not ask first.")

kind_option = click.option(
    "--kind",
    default="lane",
    metavar="KIND",
    show_default=True,
    help="lane, or for a run limit: rate, lock, semaphore or read-write.",
)


def pattern_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command ``--task`` and ``--lane``."""
    for name, what in (("--lane", "concurrency key"), ("--task", "task's name")):
        option = click.option(
            name,
            metavar="PATTERN",
            callback=lambda _, __, given: given and text.typed(given),
            help=f"Only the calls whose {what} matches this, with * as the one wildcard.",
        )
        command = option(command)
    return command


class LockableCommand(click.Command):
    """A command that takes ``--json``, and reports our errors without a traceback."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params.append(click.Option(["-j", "--json", "as_json"], is_flag=True, help="Print JSON."))

    def invoke(self, ctx: click.Context) -> object:
        runtime.forget(ctx.obj.app)  # importing the app may have read its settings before they were all set
        try:
            return super().invoke(ctx)
        except LockableError as error:
            report(error, ctx.params["as_json"])
            ctx.exit(os.EX_UNAVAILABLE if isinstance(error, RedisUnavailable) else 1)


def report(error: LockableError, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps({"error": str(error)}))
    click.echo(f"Error: {text.line(str(error))}", err=True)


def answer(as_json: bool, data: object, words: Callable[[], str]) -> None:
    """Print a command's result: ``data`` as JSON, or else ``words()``."""
    click.echo(json.dumps(data, default=vars) if as_json else words())


def confirm(question: str) -> None:
    """Ask, and raise unless the answer is yes. The question goes to standard error, so it cannot spoil JSON."""
    try:
        agreed = click.confirm(question, err=True)
    except click.Abort:
        raise LockableError("No answer came, so nothing was changed. In a script, add --yes.") from None
    if not agreed:
        raise LockableError("The answer was no, so nothing was changed.")


def require_lane(app: App, key: str, also: str = "") -> LaneInfo:
    """Return the lane, or raise if it has no call and is not paused. A misspelt lane looks just like an idle one."""
    from celery_lockable import operations

    info = operations.lane(app, key)
    if not info.is_in_use:
        close = probably_meant(key, [it.key for it in operations.lanes(app, top=100).longest])
        hint = f"Did you mean {close!r}?" if close else "`status` shows the lanes in use."
        raise LockableError(f"No call waits or runs in a lane named {key!r}. {hint} {also}".strip())
    return info


def require_limit(app: App, kind: str, name: str, also: str = "") -> LimitInfo:
    """Return the run limit, or raise if no call waits and it is not paused. A misspelt one looks like an idle one."""
    from celery_lockable import operations

    info = operations.limit(app, kind, name)
    if not (info.waiting or info.paused):
        raise LockableError(f"No call waits for the {info.title}. `status` shows the busy run limits. {also}".strip())
    return info


@contextmanager
def progress(what: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the count so far. A terminal shows the count once the work has taken a moment."""
    next_at, shown = monotonic() + 0.5, ""

    def show(count: int) -> None:
        nonlocal next_at, shown
        if monotonic() > next_at and sys.stderr.isatty():
            next_at, shown = monotonic() + 0.2, f"{what}: {count:,}" + (f" of {total:,}" if total else "")
            click.echo(f"\r{shown}", err=True, nl=False)

    try:
        yield show
    finally:
        if shown:
            click.echo(f"\r{' ' * len(shown)}\r", err=True, nl=False)


def lock_table(locks: Iterable[LockInfo]) -> str:
    rows = (
        (i.key, i.kind, i.task_name, i.task_id, i.state, i.host, values.duration(i.age), values.duration(i.ttl))
        for i in locks
    )
    return text.table(("KEY", "KIND", "TASK", "TASK ID", "STATE", "HOST", "AGE", "LEFT"), rows)
