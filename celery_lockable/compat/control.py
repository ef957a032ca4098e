"""Hearing of a revocation as the worker does. Celery sends no signal unless the worker holds the task."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps

from celery.utils.functional import maybe_list
from celery.worker import state
from celery.worker.control import Panel

NEEDS = [("celery.worker.control", "Panel.data")]

_celerys_own = Panel.data["revoke"]


def on_revoke(hear: Callable[[str], None]) -> None:
    @wraps(_celerys_own)
    def revoke(panel: object, task_id: object, *args: object, **options: object) -> object:
        for each in maybe_list(task_id) or ():
            hear(str(each))
        return _celerys_own(panel, task_id, *args, **options)

    Panel.data["revoke"] = revoke


def is_revoked(task_id: str) -> bool:
    return task_id in state.revoked
