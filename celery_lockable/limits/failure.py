"""What becomes of a message that does not run here: its call fails, has been cancelled, or is put in quarantine."""

from __future__ import annotations

import json
import logging

from celery import states
from celery.exceptions import TaskRevokedError

from celery_lockable.compat.requests import note_error
from celery_lockable.compat.types import App, Message
from celery_lockable.limits.protocol import LeasedLimit, Received, Start
from celery_lockable.model.message import delay_of, fields_of, request_in
from celery_lockable.model.verdicts import GRANTED, Cause, Drop, Ending, Verdict
from celery_lockable.outcome import record_failure
from celery_lockable.store import Store
from celery_lockable.store.commands import Command, ignore
from celery_lockable.store.lease import DEDUP_SECONDS, Lease, millis, new_token, process_name

logger = logging.getLogger(__name__)


def failure(app: App, message: Message, error: Exception) -> Drop:
    """Return the verdict that drops the message and records ``error`` as its call's result."""
    reason, fields = f"{type(error).__name__}: {error}", fields_of(message)
    note_error(message, error)

    def record() -> None:
        if request := request_in(message):
            record_failure(app, request, error)
        logger.error("Failed %s[%s] without running it: %s", fields["task"], fields["id"], reason)

    return Drop(Cause.REFUSED, reason, record)


def cancelled(app: App, message: Message) -> Drop:
    """Return the verdict that drops a cancelled call's message and records the call as revoked.

    Whoever cancelled the call had no message, and so could not fail the later steps of its workflow.
    """

    def record() -> None:
        if request := request_in(message):
            record_failure(app, request, TaskRevokedError("cancelled"), states.REVOKED)

    return Drop(Cause.REFUSED, "it is cancelled", record)


def seconds_to_remember_cancel(received: Received) -> float:
    """How long a call stays cancelled once a worker has discarded it, as the broker may deliver it again.

    A plain ``send_task`` is known only by its id, so remembering it for long would cancel a new call with that id.
    """
    delay = delay_of(received.app, received.fields)
    return delay + DEDUP_SECONDS if delay or received.attempt is None else received.store.settings.lease


class Quarantine(LeasedLimit):
    """The limit that never lets a message start here, and lists it for operators for as long as it is held."""

    def __init__(self, store: Store, task: str, task_id: str, reason: str) -> None:
        super().__init__(store, Lease("quarantine", task_id, store.keys.quarantine, new_token(), store.settings.lease))
        self._record = json.dumps({"task": task, "id": task_id, "host": process_name(), "reason": reason})

    async def on_receive(self) -> Verdict:
        self._restart_lease()
        lease = self._lease
        await Command("lease/put", lease.keys, (lease.token, self._record, millis(lease.seconds)), ignore)
        self._start_renewal()
        return GRANTED

    async def reserve(self, start: Start) -> Verdict:
        return Drop(Cause.NOT_OURS, "this worker cannot guard it")

    async def release(self, ending: Ending) -> None:
        self._stop_renewal()
        await Command("lease/remove", self._lease.keys, (self._lease.token,), ignore)
