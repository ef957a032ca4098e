"""What becomes of a call that has failed for good: ``keep_failed`` keeps it, and it may pause its lane.

Either way, Redis gets the message of the call's next run, so a replay or a resume only has to let that run start.
"""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import monotonic, time
from typing import Any

from celery import states
from celery.app.task import Context
from celery.exceptions import WorkerLostError
from kombu.compression import compress
from kombu.serialization import prepare_accept_content

from celery_lockable import runtime, signals
from celery_lockable.compat.requests import error_of
from celery_lockable.compat.types import App, Message
from celery_lockable.limits.protocol import Limit, Start
from celery_lockable.limits.running import Grant
from celery_lockable.model.header import CALL_OPTIONS, HEADER, CallPart, Header, MalformedHeader, NewerHeader
from celery_lockable.model.message import RETURNED, fields_of, is_redelivered
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.model.task_class import FailureRule, failure_rule
from celery_lockable.model.verdicts import GRANTED, Cause, Drop, Ending, Verdict
from celery_lockable.outcome import stored_error, stored_state
from celery_lockable.scheduler import Addition, Handed, failed_calls
from celery_lockable.scheduler.additions import check_size, describe_call, senders_rule
from celery_lockable.scheduler.batches import whole_message
from celery_lockable.scheduler.failed_calls import KeptCall
from celery_lockable.store import Store
from celery_lockable.store.commands import BlockingCall, Service
from celery_lockable.store.failures import describe
from celery_lockable.store.lease import new_token
from celery_lockable.store.refusals import MessageTooLarge

logger = logging.getLogger(__name__)

_LONGEST_ERROR = 500
_DIED = WorkerLostError("its worker died or stopped while it ran")
_REPLAYED = Drop(Cause.COMPLETED, "it was kept as failed, and has been replayed")
_NO_ROOM = "over 90% of Redis's maxmemory is in use"


def what_to_do(app: App, store: Store, task_name: str, start: Handed | None) -> FailureRule:
    """Return for how long a failed call is kept, and whether it pauses its lane."""
    keep_for, pauses = failure_rule(app.tasks.get(task_name), store.settings, senders_rule(start))
    return FailureRule(keep_for, bool(pauses and start and start.lane))


async def settle_start(
    app: App, store: Store, start: Handed, message: Message, header: Header | None, *, is_waiting: bool = False
) -> None:
    """Keep a call that the scheduler has, or pause its lane, if it has failed and its task asks for that."""
    if (error := error_of(message)) and any(what_to_do(app, store, start.task, start)):
        await settle(app, store, _copy_of(message, header), error, start=start, is_waiting=is_waiting)


async def settle_death(app: App, store: Store, call: Handed, request: Context, error: BaseException | None) -> None:
    """As :func:`settle_start`, for a call that has lost its worker. Without an ``error``, go by its stored result."""
    if not any(what_to_do(app, store, call.task, call)):
        return
    if not error:
        [error] = await BlockingCall(Service.BACKEND, lambda: [stored_error(app, request)])
    if error:
        try:
            await settle(app, store, whole_message(app, call.message), error, start=call)
        except (MalformedHeader, NewerHeader):
            await settle_unusable(app, store, call, error)


async def settle(
    app: App,
    store: Store,
    message: StoredMessage,
    error: BaseException,
    *,
    start: Handed | None = None,
    is_waiting: bool = False,
    queue: str | None = None,
    watch: str | None = None,
) -> bool:
    """Keep a failed call and pause its lane, as its task asks. Return whether Redis was told."""
    task, task_id = message.task_and_id()
    keep_for, pauses = what_to_do(app, store, task, start)
    if not (keep_for or pauses) or await _has_succeeded_after_all(app, message, error):
        return False
    try:
        call, new, data = _next_run(app, store, message, error, start.queue_name if start else queue, start)
    except MessageTooLarge as cause:
        logger.error("%s[%s] has failed, and was not kept: %s", task, task_id, cause)
        return False
    next_run = replace(new, id=new_token(), call=new.call | {"error": call.error}) if pauses and call.lane else None
    answer = await failed_calls.fail(
        store, call, data, keep_for=keep_for, next_run=next_run, start=start, is_waiting=is_waiting, watch=watch
    )
    if answer.status == "full":
        logger.error("%s[%s] has failed, and was not kept, as %s", task, task_id, _NO_ROOM)
    elif answer.status == "done" and keep_for:
        signals.call_kept.send(sender=task, key=call.lane or call.burst or call.lock_key, task_id=task_id)
    if answer.status != "late" and next_run and start:
        _announce_pause(start, "`resume --lane` runs that call again, and `cancel` before it skips the call")
    return True


async def settle_unusable(app: App, store: Store, call: Handed, error: BaseException) -> None:
    """Pause the lane of a call whose message cannot be read or sent, if its task asks for that. It cannot be kept."""
    if what_to_do(app, store, call.task, call).pauses:
        answer = await failed_calls.pause_lane(store, call, _text_of(error), is_waiting=call.kind == "publish")
        if answer.status != "late":
            _announce_pause(call, "its message is unusable, so `resume --lane` goes on without it")


def _announce_pause(call: Handed, cure: str) -> None:
    logger.error("The lane %r is paused, as %s[%s] has failed; %s", call.lane, call.task, call.task_id, cure)
    signals.lane_paused.send(sender=call.task, key=call.lane, task_id=call.task_id)


def _text_of(error: BaseException) -> str:
    text = type(error).__name__
    with suppress(Exception):  # the error's own `__str__` may fail
        text += f": {describe(error)}"
    return text[:_LONGEST_ERROR].encode(errors="replace").decode()


async def _has_succeeded_after_all(app: App, message: StoredMessage, error: BaseException) -> bool:
    """Whether a process died just after it had stored the call's success."""
    with suppress(Exception):
        if isinstance(error, WorkerLostError):
            read = partial(stored_state, app, message.request(app))
            return bool(await BlockingCall(Service.BACKEND, read) == states.SUCCESS)
    return False


def _copy_of(message: Message, header: Header | None) -> StoredMessage:
    """Copy a received message. If its sender compressed it, do that again, or it might be too large to keep."""
    copy = StoredMessage.from_delivery(message, header or _header_with_options(message))
    if kind := message.headers.get("compression"):
        copy.body, copy.headers["compression"] = compress(copy.body, kind)
    return copy


def _header_with_options(message: Message) -> Header:
    """Make a header for a call whose options have not been worked out, or could not be. Its next run tries again."""
    fields = fields_of(message)
    task, task_id = str(fields["task"]), str(fields["id"])
    with suppress(MalformedHeader, NewerHeader):
        if header := Header.decode(message.headers.get(HEADER), task, task_id):
            return header
    options = {name: value for name, value in message.properties.items() if name in CALL_OPTIONS}
    return Header(task, task_id, options=options)


def _next_run(
    app: App, store: Store, message: StoredMessage, error: BaseException, queue: str | None, start: Handed | None
) -> tuple[KeptCall, Addition, bytes]:
    """Describe the call's next run, and make its message. That run has fresh retries, and the call's old place."""
    failed = message.header()
    own = failed.then or failed
    # The call was accepted, so it is never skipped. But one that shared its holder's failure may share again.
    lock = own.lock and replace(own.lock, ticket=new_token(), admitted=not failed.joined, since=0)
    header = Header(own.task, own.id, lock=lock, lane=own.lane, limits=own.limits, call=CallPart(new_token()))
    header.options, header.unknown, header.joins, header.head_start = (
        own.options,
        own.unknown,
        own.joins,
        own.head_start,
    )
    again = _as_first_attempt(app, message)
    again.headers[HEADER] = header.encode()
    if not start:  # otherwise Redis has accepted the message already
        check_size(store.settings, header, again)
    new = describe_call(app, store.settings, header, again, None, queue, start)
    new.accepted, new.is_new = True, False
    keys = (header.lane.key if header.lane else None, lock.key if lock else None)
    addition = {name: value for name, value in new.arguments().items() if name in ("id", "group", "call")}
    burst = start.burst if start else None
    return KeptCall(own.task, own.id, *keys, _text_of(error), time(), addition, burst), new, again.encode()


def _as_first_attempt(app: App, message: StoredMessage) -> StoredMessage:
    """Copy the message with no retries spent and no times. Take it out of any chord, as that chord has failed."""
    fresh: dict[str, Any] = {"retries": 0, "eta": None, "expires": None}
    with suppress(Exception):  # a body that cannot be read here stays as it is
        payload = message.payload(prepare_accept_content(app.conf.accept_content))
        is_first_protocol = isinstance(payload, dict)
        links = payload if is_first_protocol else payload[2]
        in_chord = [it for it in (links, *(step["options"] for step in links.get("chain") or ())) if it.get("chord")]
        for fields in in_chord:
            fields |= {name: None for name in ("chord", "group_id", "group_index") if name in fields}
        if is_first_protocol:
            return message.with_payload(payload | fresh)
        if in_chord:
            message = message.with_payload(payload)
    headers = {name: value for name, value in message.headers.items() if name != RETURNED}
    return replace(message, headers=headers | fresh if "task" in headers else headers)


def for_message(app: App, message: Message, header: Header | None, queue: str | None) -> Watched | None:
    """Return the limit that keeps a call which the scheduler does not have, if its task's failed calls are kept."""
    fields = fields_of(message)
    if not isinstance(name := fields.get("task"), str) or "id" not in fields:
        return None
    keep_for = failure_rule(app.tasks.get(name), runtime.settings_for(app)).keep_for
    return Watched(app, message, header, queue, keep_for) if keep_for else None


class Watched(Limit):
    """The limit that keeps a failed call which the scheduler does not have.

    The broker forgets a call that is not ``acks_late`` as it starts. So Redis gets a copy first, under a lease, and
    keeps the call as failed if its worker dies. A worker whose loop hangs renews that lease all the same, as nothing
    waits for it, and the body may have succeeded.
    """

    start_order = 35

    def __init__(self, app: App, message: Message, header: Header | None, queue: str | None, keep_for: float) -> None:
        self._app, self._store, self._keep_for = app, runtime.store_for(app), keep_for
        self._message, self._header, self._queue = message, header, queue
        fields = fields_of(message)
        self._task_id = str(fields["id"])
        # Each delivery of one attempt has this name, so a redelivery takes over from a worker that has died.
        parts = (fields.get("retries"), fields.get("replaced_task_nesting"), header and header.sent_at)
        self._name = ".".join([self._task_id, *(str(part or 0) for part in parts)])
        self._may_be_replayed = is_redelivered(message)
        self._lease = failed_calls.lease_of_watch(self._store, self._name, self._task_id)
        self._has_asked = self._has_run = False

    async def on_receive(self) -> Verdict:
        """Take over from an earlier delivery now, as this one may go on to wait in the scheduler."""
        if not self._may_be_replayed:
            return GRANTED
        status = await failed_calls.stop_watching(self._store, self._name, self._task_id, may_be_replayed=True)
        return _REPLAYED if status == "replayed" else GRANTED

    async def reserve(self, start: Start) -> Verdict:
        if start.acks_late:
            return GRANTED
        with suppress(MessageTooLarge):  # if the call fails, `settle` says so
            copy = _copy_of(self._message, self._header)
            call, _, data = _next_run(self._app, self._store, copy, _DIED, self._queue, None)
            self._has_asked, self._lease.renewed = True, monotonic()
            status = await failed_calls.watch(
                self._store, self._name, call, data, self._keep_for, may_be_replayed=self._may_be_replayed
            )
            if status == "replayed":
                return _REPLAYED
            self._may_be_replayed = True  # if this worker is held up for a lease, and asks again
            if status == "done":
                self._store.renewer.keep(self._lease)
            else:
                logger.warning("%s will not be kept if its worker dies, as %s", start.task, _NO_ROOM)
        return GRANTED

    def commit(self, grant: Grant) -> None:
        self._has_run = True

    async def undo(self) -> None:
        self._store.renewer.drop(self._lease)
        if self._has_asked:
            await failed_calls.stop_watching(self._store, self._name, self._task_id)
        self._has_asked = False

    async def release(self, ending: Ending) -> None:
        self._store.renewer.drop(self._lease)
        has_died = ending is Ending.DIED and self._has_run
        if error := _DIED if has_died else error_of(self._message) if ending is Ending.DONE else None:
            copy = _copy_of(self._message, self._header)
            if await settle(self._app, self._store, copy, error, queue=self._queue, watch=self._name):
                return
        await self.undo()
