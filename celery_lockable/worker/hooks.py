"""The signal handlers that put the package into every worker. Every ``celery`` command imports this: keep it light."""

from __future__ import annotations

from typing import TYPE_CHECKING

from celery_lockable.compat.queues import note_options

if TYPE_CHECKING:
    from celery.worker import WorkController

__all__ = ["add_step", "note_options"]


def add_step(sender: WorkController, **_: object) -> None:
    """On ``worker_init``. Celery swallows an error here and would start unguarded, so the step does the checking."""
    sender.app.steps["consumer"].add("celery_lockable.worker.step:LockableStep")
