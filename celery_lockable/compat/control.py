"""Hearing of a revoke, where it is sent and where it arrives. Celery sends no signal unless a worker holds the task."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from celery.app.control import Control
from celery.utils.functional import maybe_list
from celery.worker import state
from celery.worker.control import Panel

NEEDS = [("celery.worker.control", "Panel.data"), ("celery.app.control", "Control.revoke")]

_CELERYS_OWN = {name: Panel.data[name] for name in ("revoke", "terminate")}


def on_revoke(hear: Callable[[list[str]], None]) -> None:
    """Have the worker's ``revoke`` and ``terminate`` commands first call ``hear`` with the task ids."""

    def handle(command: Callable[..., object], panel: object, **arguments: object) -> object:
        hear([str(each) for each in maybe_list(arguments.get("task_id")) or ()])
        return command(panel, **arguments)

    Panel.data.update({name: partial(handle, command) for name, command in _CELERYS_OWN.items()})


def before_revoke(hear: Callable[..., None]) -> None:
    """Have each ``revoke`` in this process first call ``hear`` with the app, the task ids and ``terminate``."""
    broadcast = Control.revoke

    @wraps(broadcast)
    def revoke(
        self: Any,
        task_id: object,
        destination: object = None,
        terminate: bool = False,
        *args: object,
        **options: object,
    ) -> object:
        hear(self.app, [str(each) for each in maybe_list(task_id) or ()], terminate=bool(terminate))
        return broadcast(self, task_id, destination, terminate, *args, **options)

    Control.revoke = revoke


def is_revoked(task_id: str) -> bool:
    return task_id in state.revoked
