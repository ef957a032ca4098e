"""Recording a call that was taken out of its lane, and freeing what it held."""

from __future__ import annotations

import logging
from functools import partial

from celery import states
from celery.exceptions import TaskRevokedError

from celery_lockable.compat.types import App
from celery_lockable.model.header import MalformedHeader, NewerHeader
from celery_lockable.model.parked import Parked
from celery_lockable.outcome import record_failure
from celery_lockable.store import Store
from celery_lockable.store.call_lines import CallLine
from celery_lockable.store.commands import Errand, Service
from celery_lockable.store.deliveries import count_of
from celery_lockable.store.task_locks import Claim, TaskLock

logger = logging.getLogger(__name__)


async def revoke(app: App, store: Store, message: Parked, why: str) -> None:
    """The lock goes first, so whoever sees the result may call again."""
    request = message.request(app)
    await free_limits(store, message)
    await count_of(store, vars(request)).end()
    await Errand(Service.BACKEND, partial(record_failure, app, request, TaskRevokedError(why), states.REVOKED))


async def free_limits(store: Store, message: Parked) -> None:
    try:
        header = message.header()
    except (MalformedHeader, NewerHeader) as error:
        return logger.warning("If this removed call holds a task lock, the lock stays until it lapses: %s", error)
    if lock := header.lock:
        await TaskLock(store, lock.key).free(Claim(lock.ticket, header.id, header.task, lock.mode))
    if header.turn and header.lane:  # it may sleep in a run limit's line
        for line in (CallLine(store, limit.namespace, limit.name) for limit in header.limits):
            if (await line.leave(header.lane.call)).next_look is not None:
                await line.look_within(0)
