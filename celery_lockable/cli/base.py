"""What the commands share: ``--json``, asking first, and errors as one line and an exit status."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import click

from celery_lockable import runtime
from celery_lockable.cli import text
from celery_lockable.errors import LockableError, RedisUnavailable

if TYPE_CHECKING:
    from celery_lockable.operations import LockInfo

# -f and --force are how `celery purge` spells it.
yes_option = click.option("-y", "--yes", "-f", "--force", "yes", is_flag=True, help="Do not ask first.")


class Command(click.Command):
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
    click.echo(json.dumps(data, default=vars) if as_json else words())


def confirm(question: str) -> None:
    """Ask, and raise unless the answer is yes. The question goes to standard error, so it cannot spoil JSON."""
    try:
        agreed = click.confirm(question, err=True)
    except click.Abort:
        raise LockableError("No answer came, so nothing was changed. In a script, add --yes.") from None
    if not agreed:
        raise LockableError("The answer was no, so nothing was changed.")


def lock_table(locks: Iterable[LockInfo]) -> str:
    rows = (
        (i.key, i.kind, i.task_name, i.task_id, i.state, i.host, text.duration(i.age), text.duration(i.ttl))
        for i in locks
    )
    return text.table(("KEY", "KIND", "TASK", "TASK ID", "STATE", "HOST", "AGE", "LEFT"), rows)
