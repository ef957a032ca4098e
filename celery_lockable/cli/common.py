"""What the commands share: ``--json``, asking first, and errors as one line and an exit status."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Any

import click

from celery_lockable import operations, runtime, text, values
from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError, RedisUnavailable

kind_option = click.option(
    "--kind",
    default="lane",
    metavar="KIND",
    show_default=True,
    help="lane, or for a run limit: rate, lock, semaphore or read-write.",
)


def as_typed(context: click.Context, parameter: click.Parameter, given: str | None) -> str | None:
    """Read an argument or an option that is a key or a name, which may be given as the JSON string that we show."""
    return given and text.typed(given)


def pattern_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command ``--task`` and ``--lane``."""
    for name, what in (("--lane", "concurrency key"), ("--task", "task's name")):
        meaning = f"Only the calls whose {what} matches this, with * as the one wildcard."
        command = click.option(name, metavar="PATTERN", callback=as_typed, help=meaning)(command)
    return command


class LockableCommand(click.Command):
    """A command that is given the Celery ``app``, takes ``--json``, and reports our errors without a traceback."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params.append(click.Option(["-j", "--json"], is_flag=True, help="Print JSON."))

    def invoke(self, ctx: click.Context) -> object:
        runtime.forget(ctx.obj.app)  # importing the app may have read its settings before they were all set
        ctx.meta["lockable.json"], ctx.params["app"] = ctx.params.pop("json"), ctx.obj.app
        try:
            return super().invoke(ctx)
        except LockableError as error:
            report(error)
            ctx.exit(os.EX_UNAVAILABLE if isinstance(error, RedisUnavailable) else 1)


def wants_json() -> bool:
    return bool(click.get_current_context().meta["lockable.json"])


def report(error: LockableError) -> None:
    if wants_json():
        click.echo(json.dumps({"error": str(error)}))
    click.echo(f"Error: {text.line(str(error))}", err=True)


def answer(data: object, *paragraphs: str) -> None:
    """Print a command's result: ``data`` as JSON, or else the paragraphs that are not empty."""
    click.echo(json.dumps(data, default=vars) if wants_json() else "\n\n".join(filter(None, paragraphs)))


def table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Lay out a table, or return an empty paragraph if it has no rows."""
    return text.table(headings, rows) if rows else ""


def coloured(words: str, colour: str) -> str:
    return str(click.get_current_context().obj.style(words, fg=colour))


def confirm(question: str) -> None:
    """Ask, and raise unless the answer is yes. The question goes to standard error, so it cannot spoil JSON."""
    try:
        agreed = click.confirm(question, err=True)
    except click.Abort:
        raise LockableError("No answer came, so nothing was changed. In a script, add --yes.") from None
    if not agreed:
        raise LockableError("The answer was no, so nothing was changed.")


def hint(written: str, names: Iterable[str], otherwise: str) -> str:
    """Suggest the name that someone has probably meant."""
    return f"Did you mean {close!r}?" if (close := text.probably_meant(written, names)) else otherwise


def require_busy(app: App, kind: str, name: str, also: str = "") -> operations.LaneInfo | operations.LimitInfo:
    """Return the lane or the run limit, or raise if it has no call and no pause, as a misspelt name looks like that."""
    if kind.strip().lower() == "lane":
        if (lane := operations.lane(app, name)).is_in_use:
            return lane
        names = [it.key for it in operations.lanes(app, top=100).longest]
        advice = hint(name, names, "`status` shows the lanes in use.")
        raise LockableError(f"No call waits or runs in a lane named {name!r}. {advice} {also}".strip())
    limit = operations.limit(app, kind, name)
    if limit.waiting or limit.paused:
        return limit
    raise LockableError(f"No call waits for the {limit.title}. `status` shows the busy run limits. {also}".strip())


def unknown_call(task_id: str) -> LockableError:
    return LockableError(
        f"Redis knows no call with the id {task_id!r}. It may have ended and left no result, or have no lock or "
        "concurrency key, or be a plain send_task that no worker has had yet. "
        "Only the broker knows all of a serial queue's backlog: see `status`."
    )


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


def lock_table(locks: Iterable[operations.LockInfo]) -> str:
    rows = [
        (i.key, i.kind, i.task_name, i.task_id, i.state, i.host, values.duration(i.age), values.duration(i.ttl))
        for i in locks
    ]
    return table(("KEY", "KIND", "TASK", "TASK ID", "STATE", "HOST", "AGE", "LEFT"), rows)
