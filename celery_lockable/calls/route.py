"""Which queue a call would be sent to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from celery_lockable import runtime
from celery_lockable.compat.types import Task


def queue_for(task: Task, args: Sequence[object], options: Mapping[str, object]) -> str:
    """The name of the queue that a call would be sent to.

    Celery's own ``Router.route`` would add a missing queue to the app, and a worker would then consume from it.
    """
    queue = options.get("queue") or getattr(task, "queue", None)
    if not queue:
        route = task.app.amqp.router.lookup_route(task.name, args, {}, dict(options), task)
        queue = route.get("queue") if isinstance(route, Mapping) else route
    return str(getattr(queue, "name", queue) or task.app.conf.task_default_queue)


def serial_queue_of(task: Task, args: Sequence[object], options: Mapping[str, object]) -> str | None:
    """The name of the call's queue, if that queue is serial."""
    settings = runtime.settings_for(task.app)
    return name if settings.serial_queues and settings.is_serial(name := queue_for(task, args, options)) else None
