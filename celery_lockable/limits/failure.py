"""The verdict for a message whose call must fail without running."""

from __future__ import annotations

import logging

from celery import states
from celery.exceptions import TaskRevokedError

from celery_lockable.compat.requests import note_error
from celery_lockable.compat.types import App, Message
from celery_lockable.limits.protocol import Received
from celery_lockable.model.message import delay_of, fields_of, request_in
from celery_lockable.model.verdicts import Cause, Drop
from celery_lockable.outcome import record_failure
from celery_lockable.store.lease import DEDUP_SECONDS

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
