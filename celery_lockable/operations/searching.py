"""Looks for a task id in the places that ``explain`` leaves out, because reading them is slow."""

from __future__ import annotations

import re
from contextlib import suppress

from celery import states
from celery.app.task import Context

from celery_lockable.compat.django_connections import closing_connections
from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError
from celery_lockable.operations import broker, reasons
from celery_lockable.operations.calls import CallInfo, explain, read_task_id
from celery_lockable.operations.limits import title_of
from celery_lockable.operations.locks import list_locks
from celery_lockable.operations.queues import serial_queues
from celery_lockable.outcome import stored_state

#: How many messages of each serial queue are looked at, and how many of them are read at once.
_MOST_MESSAGES, _PAGE = 10_000, 500
_AS_IN_LOGS = re.compile(r"^[\w.-]+\[(.+)\]$")


@closing_connections()
def search(app: App, task_id: str) -> CallInfo | None:
    """As ``explain``, but also look in the result backend, in the serial queues, and among the holders of all locks.

    The id may follow its task's name, as in logs: "shop.charge[ID]".
    """
    text = read_task_id(task_id)
    ids = [text, *_AS_IN_LOGS.findall(text)]  # an id may itself have brackets
    places = (explain, _ended, _in_a_serial_queue, _holding_a_lock)
    return next((info for look in places for each in ids if (info := look(app, each))), None)


def _ended(app: App, task_id: str) -> CallInfo | None:
    with suppress(Exception):  # each result backend has errors of its own
        if (state := stored_state(app, Context(id=task_id, task=None))) in states.READY_STATES:
            return CallInfo(task_id, None, "ended", f"It has ended, and the result backend has it as {state}.", None)
    return None


def _in_a_serial_queue(app: App, task_id: str) -> CallInfo | None:
    """Find the call in a serial queue's backlog. Only a Redis broker shows a message without delivering it."""
    with suppress(LockableError):
        for queue in serial_queues(app):
            for offset in range(0, min(queue.backlog or 0, _MOST_MESSAGES), _PAGE):
                for call in broker.queued_calls(app, queue.name, offset, _PAGE) or ():
                    if call.task_id == task_id:
                        why = reasons.in_serial_queue(queue.name)
                        return CallInfo(task_id, call.task_name, *why, queue.name, position=call.position)
    return None


def _holding_a_lock(app: App, task_id: str) -> CallInfo | None:
    """Find a plain task that has taken a lock or a semaphore in its body."""
    for lock in list_locks(app):
        if lock.task_id == task_id and lock.kind != "task":
            reason = f"It is running on {lock.host}, and holds the {title_of(lock.kind, lock.key)}."
            return CallInfo(task_id, lock.task_name, "running", reason, None, deliveries=1)
    return None
