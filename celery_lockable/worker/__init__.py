"""The parts of the package that run inside a worker. ``bootstep`` builds them.

A guarded message goes from ``dispatcher`` through ``admission`` to a ``delivery``. ``lifecycle`` says what a delivery
does next, and ``submission`` runs its body in the pool. Every ``celery`` command imports this file, so keep it light.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from celery.worker import WorkController


def add_step(sender: WorkController, **_: object) -> None:
    """Add our bootsteps, on ``worker_init``. They do all checks: Celery swallows an error here and runs unguarded."""
    sender.app.steps["worker"].add("celery_lockable.worker.bootstep:RateLimitCheck")
    sender.app.steps["consumer"].add("celery_lockable.worker.bootstep:LockableStep")
