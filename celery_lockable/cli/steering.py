"""The commands that change a limit's value: ``set-limit`` and ``reset-limit``."""

from __future__ import annotations

import click
from celery.bin.base import CLIContext

from celery_lockable import text, values
from celery_lockable.cli.common import LockableCommand, answer, require_lane
from celery_lockable.errors import LockableError
from celery_lockable.text import probably_meant


# Without `ignore_unknown_options`, click would take a negative VALUE for an option, and not say what is wrong with it.
@click.command("set-limit", cls=LockableCommand, context_settings={"ignore_unknown_options": True})
@click.argument("kind")
@click.argument("name")
@click.argument("value")
@click.option("--burst", metavar="UNITS", help="A rate's burst. Without this, the code's burst holds.")
@click.option("--idle", is_flag=True, help="Set the limit even if nothing uses it now.")
@click.pass_obj
def set_limit(cli: CLIContext, kind: str, name: str, value: str, burst: str | None, idle: bool, as_json: bool) -> None:
    """Give a rate, a semaphore or a lane a value that wins over the code's, until it is reset.

    KIND is rate, semaphore or lane. VALUE is a rate such as 2/s, or a number of calls at once. 0 stops all starts.
    """
    from celery_lockable import operations
    from celery_lockable.operations.overrides import KINDS, override_of, read_value

    kind, name = values.choice(kind, "KIND", KINDS), text.typed(name)
    _, most = read_value(kind, value, burst)
    if not (idle or override_of(cli.app, kind, name)):
        also = "To set it all the same, add --idle."
        if kind == "lane":
            require_lane(cli.app, name, also)
        elif not (info := operations.limit(cli.app, kind, name)).is_in_use:
            close = probably_meant(name, [it.name for it in operations.limits(cli.app) if it.kind == kind])
            hint = f"Did you mean {close!r}?" if close else "`status` shows the busy run limits."
            raise LockableError(f"Nothing uses the {info.title} now. {hint} {also}")
    operations.set_limit(cli.app, kind, name, value, burst=most)
    if now := override_of(cli.app, kind, name):
        words = f"Set the {now.title} to {now.shown_value}. The code's value is {now.shown_code_value}."
        answer(as_json, now, lambda: words)


@click.command("reset-limit", cls=LockableCommand)
@click.argument("kind")
@click.argument("name")
@click.pass_obj
def reset_limit(cli: CLIContext, kind: str, name: str, as_json: bool) -> None:
    """Undo set-limit, so that the code's value holds again."""
    from celery_lockable import operations
    from celery_lockable.operations.limits import title_of
    from celery_lockable.operations.overrides import KINDS

    kind, name = values.choice(kind, "KIND", KINDS), text.typed(name)
    if not operations.reset_limit(cli.app, kind, name):
        close = probably_meant(name, [it.name for it in operations.overrides(cli.app) if it.kind == kind])
        hint = f"Did you mean {close!r}?" if close else "`status` shows the limits that are set."
        raise LockableError(f"No value is set for the {title_of(kind, name)}. {hint}")
    data = {"kind": kind, "name": name, "changed": True}
    answer(as_json, data, lambda: f"The {title_of(kind, name)} has the code's value again.")
