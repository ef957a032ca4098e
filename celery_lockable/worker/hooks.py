"""The signal handlers that put the package into every worker. Every ``celery`` command imports this: keep it light."""

from __future__ import annotations

from typing import Any

from celery import signals

from celery_lockable.calls.duplicate import note_result_expiry


def note_options(instance: Any, options: dict[str, Any], **_: Any) -> None:
    """On ``celeryd_init``: keep ``-Q`` and ``-X``, which Celery does not."""
    instance._lockable_queue_options = (options.get("queues"), options.get("exclude_queues"))


def add_step(sender: Any, **_: Any) -> None:
    """On ``worker_init``. Celery swallows an error here and would start unguarded, so the step does the checking."""
    sender.app.steps["consumer"].add("celery_lockable.worker.step:LockableStep")
    signals.task_postrun.connect(note_result_expiry)
