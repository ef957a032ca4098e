"""``celery lockable``. Every ``celery`` command imports this, so the code that does the work is imported on use."""

from __future__ import annotations

import click
from celery.bin.base import handle_preload_options

from celery_lockable.cli.changing import pause, purge, release, resume
from celery_lockable.cli.looking import check, list_locks, status
from celery_lockable.cli.one_call import cancel, explain, waiting
from celery_lockable.cli.web import web

__all__ = ["lockable"]


@click.group(commands=[list_locks, status, release, purge, pause, resume, check, explain, cancel, waiting, web])
@click.pass_context
@handle_preload_options  # type: ignore[untyped-decorator]
def lockable(context: click.Context, **preload_options: object) -> None:
    """Inspect and manage locks, lanes and serial queues."""
