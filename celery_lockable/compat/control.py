"""Hearing of a revocation as the worker does. Celery sends no signal unless the worker holds the task."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from celery.utils.functional import maybe_list
from celery.worker import state
from celery.worker.control import Panel

NEEDS = [("celery.worker.control", "Panel.data")]

_CELERYS_OWN = {name: Panel.data[name] for name in ("revoke", "terminate")}


def on_revoke(hear: Callable[[str], None]) -> None:
    def handle(command: Callable[..., object], panel: object, **arguments: object) -> object:
        for task_id in maybe_list(arguments.get("task_id")) or ():
            hear(str(task_id))
        return command(panel, **arguments)

    Panel.data.update({name: partial(handle, command) for name, command in _CELERYS_OWN.items()})


def is_revoked(task_id: str) -> bool:
    return task_id in state.revoked
