"""Which serial queue a call would be sent to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from celery_lockable import runtime
from celery_lockable.compat.types import Task


def serial_queue_of(task: Task, args: Sequence[object], options: Mapping[str, object]) -> str | None:
    """The name of the call's queue, if that queue is serial.

    Celery's own ``Router.route`` would add a missing queue to the app, and a worker would then consume from it.
    """
    app = task.app
    settings = runtime.settings_for(app)
    if not settings.serial_queues:
        return None
    queue = options.get("queue") or getattr(task, "queue", None)
    if not queue:
        route = app.amqp.router.lookup_route(task.name, args, {}, dict(options), task)
        queue = route.get("queue") if isinstance(route, Mapping) else route
    name: str = (queue if isinstance(queue, str) else getattr(queue, "name", None)) or app.conf.task_default_queue
    return name if settings.is_serial(name) else None
