"""Which queues guarded calls go to."""

from __future__ import annotations

from contextlib import suppress

from celery_lockable.calls.route import queue_for
from celery_lockable.compat.types import App, Task
from celery_lockable.model.task_class import guards_itself, is_lockable


def guarded_tasks(app: App) -> dict[str, list[Task]]:
    """The tasks whose class asks for a guard, by the name of their usual queue."""
    tasks: dict[str, list[Task]] = {}
    for _, task in sorted(app.tasks.items()):
        if is_lockable(task) and guards_itself(task):
            with suppress(Exception):  # a router may need the arguments of a real call
                tasks.setdefault(queue_for(task, (), {}), []).append(task)
    return tasks
