"""Celery's task events for the endings that we record, so that monitors such as Flower show them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from celery import states
from celery.app.task import Context

from celery_lockable.compat.types import App
from celery_lockable.store.failures import describe

logger = logging.getLogger(__name__)

#: For an app that runs a worker: that worker's name, and whether it sends task events, which monitors can turn on.
_workers: WeakKeyDictionary[App, tuple[str, Callable[[], bool]]] = WeakKeyDictionary()


def follow_worker(app: App, hostname: str, sends_events: Callable[[], bool]) -> None:
    """Note that this app runs a worker, so that our events carry its name and follow its setting for task events."""
    _workers[app] = (hostname, sends_events)


def send_endings(app: App, requests: Sequence[Context], error: BaseException, state: str) -> None:
    """Send an event for each call, if this worker or this app's settings ask for task events.

    An operator's revocation is always sent, as that process cannot see whether workers were started with ``-E``.
    """
    hostname, sends_events = _workers.get(app, (None, lambda: app.conf.worker_send_task_events))
    revoked = state == states.REVOKED
    if not (revoked or sends_events() or app.conf.task_send_sent_event):
        return
    fields: dict[str, object]
    if revoked:
        kind, fields = "task-revoked", {"terminated": False, "signum": None, "expired": str(error) == "expired"}
    else:
        kind, fields = "task-failed", {"exception": repr(error), "traceback": ""}
    try:
        with app.events.default_dispatcher(hostname) as dispatcher:
            for request in requests:
                if getattr(app.tasks.get(request.task), "send_events", True):
                    dispatcher.send(kind, uuid=request.id, name=request.task, **fields)
    except Exception as failure:
        logger.warning("Could not send the event %s for task %r: %s", kind, requests[0].id, describe(failure))
