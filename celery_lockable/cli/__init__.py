"""``celery lockable``. Every ``celery`` command imports this, so the code that does the work is imported on use."""

from __future__ import annotations

import click
from celery.bin.base import handle_preload_options

from celery_lockable.cli.changing import pause, purge, release, resume
from celery_lockable.cli.kept_calls import discard, failed, replay
from celery_lockable.cli.looking import check, list_locks, status
from celery_lockable.cli.one_call import cancel, explain, waiting
from celery_lockable.cli.steering import reset_limit, set_limit
from celery_lockable.cli.web import web

__all__ = ["lockable"]

_LOOKING = [list_locks, status, check, explain, waiting, failed, web]
_CHANGING = [release, purge, pause, resume, cancel, set_limit, reset_limit, replay, discard]


@click.group(commands=[*_LOOKING, *_CHANGING])
@click.pass_context
@handle_preload_options  # type: ignore[untyped-decorator]
def lockable(context: click.Context, **preload_options: object) -> None:
    """Inspect and manage locks, lanes and serial queues."""
