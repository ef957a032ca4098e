"""Handles a duplicate that joins its lock's holder: it waits in Redis, and then ends as the holder did.

Only the first of a holder's joined calls checks on the holder. The rest are woken once there is a result to share.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from time import monotonic, time
from typing import NamedTuple

from celery import states
from celery.app.task import Context
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from celery.exceptions import WorkerLostError

from celery_lockable import signals
from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError
from celery_lockable.limits.protocol import Limit, Received, Start
from celery_lockable.limits.running import Grant, SharedResult
from celery_lockable.model.header import HEADER, CallPart, Header, LockPart
from celery_lockable.model.message import longest_wait
from celery_lockable.model.second_calls import Circumstances, Joined
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.model.task_class import is_lockable
from celery_lockable.model.verdicts import GRANTED, Cause, Drop, Ending, Room, Verdict, Wait
from celery_lockable.outcome import backend_for, unix_time
from celery_lockable.scheduler import Scheduler
from celery_lockable.store.commands import BlockingCall, Service
from celery_lockable.store.lease import new_token
from celery_lockable.task_locks import success
from celery_lockable.task_locks.claims import ClaimState, Followed, Holder, TaskLock, claim_of

logger = logging.getLogger(__name__)

_MEMORY_SECONDS = 2


class _Stored(NamedTuple):
    """What the result backend has under a call's id."""

    state: str = states.PENDING
    shared: SharedResult | None = None
    at: float = 0  # Unix time


#: The holder's result that this worker has last read, and until when that holder's other joined calls may reuse it.
_last_read: dict[str, tuple[_Stored, float]] = {}


def can_share_results(call: Circumstances) -> bool:
    """Whether the call can join a holder, which an eager one cannot. Refuse one that could get no result that way."""
    if queue := call.serial_queue():
        raise ConfigurationError(f"on_locked='join' cannot go with the serial queue {queue!r}")
    if call.is_eager:
        return False
    backend = call.backend()
    if isinstance(backend, (DisabledBackend, RPCBackend)):
        has = "there is none" if isinstance(backend, DisabledBackend) else "only the caller can read rpc://"
        raise ConfigurationError(f"on_locked='join' needs a result_backend that every worker can read, and {has}")
    if call.ignores_result:
        raise ConfigurationError("on_locked='join' needs stored results, so it cannot go with ignore_result")
    return True


def header_for(header: Header, holder: Holder, call: str) -> Header:
    """Return the header for a call that waits for ``holder``. It nests the call's own, in case the call must run."""
    assert header.lock
    own_call = CallPart(new_token()) if header.lane or header.limits else None
    then = replace(header, lock=replace(header.lock, admitted=False), call=own_call)
    awaits = (
        f"task {holder.task_id} at {header.lock.key} since {holder.since}"  # one id may hold two locks, or one twice
    )
    joined = Joined(holder.task_id, holder.task_name or header.task, awaits, holder.since)
    return Header(
        header.task, header.id, header.retries, call=CallPart(call), sent_at=header.sent_at, joined=joined, then=then
    )


def may_wait_for(holder: Holder, senders: Collection[object]) -> bool:
    """Whether a call may join the holder. Not if it is among the call's ``senders``, and so may be waiting for it."""
    return holder.state == "succeeded" or holder.task_id not in senders


def announce(header: Header, key: str, holder: Holder) -> None:
    logger.info("%s[%s] joins task %r, which holds the lock %r", header.task, header.id, holder.task_id, key)
    signals.call_joined.send(sender=header.task, key=key, task_id=header.id, holder_id=holder.task_id)


def for_message(received: Received) -> list[JoinedCall]:
    header = received.header
    if received.start and header.joined and header.then and header.then.lock:
        return [JoinedCall(received, header.joined, header.then, header.then.lock)]
    return []


class JoinedCall(Limit):
    """The limit of a joined call. It shares the holder's result, waits for that, or sends the call to run instead.

    The *leader* is the holder that the call follows. It changes if a holder leaves no result.
    """

    arrival_order = start_order = 5

    def __init__(self, received: Received, leader: Joined, own: Header, part: LockPart) -> None:
        self._received, self._leader, self._own, self._part = received, leader, own, part
        self._lock, self._scheduler = TaskLock(received.store, part.key), Scheduler(received.store)
        self._shared: SharedResult | None = None
        self._is_stored = self._must_look_again = False
        if received.start and received.start.leader and json.loads(received.start.leader)[0] != leader.id:
            self._follow(*json.loads(received.start.leader))

    async def on_receive(self) -> Verdict:
        # A result from before the holder was accepted is that of an earlier call with the holder's id.
        app, accepted_at = self._received.app, self._leader.since + self._received.clock_ahead - 0.1
        can_share = is_lockable(app.tasks.get(self._own.task))  # any other task would run its body, without the lock
        stored, until = _last_read.get(self._leader.awaits, (_Stored(), 0))
        if can_share and monotonic() < until:
            self._shared = stored.shared
            return GRANTED
        if time() > accepted_at + self._part.period:
            await self._lock.past_lost_holders(self._lock.reject(), self._part.period)
        followed = await self._lock.follow(self._leader.id)
        # A success is marked before its call ends. In this order, a leader that has gone cannot hide one.
        if can_share and await self._finds_success():
            return GRANTED
        if followed is Followed.UNDER_WAY:
            self._leader.retrying_since = 0
            return GRANTED
        stored = await BlockingCall(Service.BACKEND, partial(_read_result, app, self._leader), until_it_works=True)
        if stored.state in states.READY_STATES and stored.at < accepted_at and followed is Followed.GONE:
            stored = _Stored()
        if self._leader.id == self._own.id and stored.state in states.READY_STATES:  # a worker died sending the call
            await self._scheduler.wake(self._leader.awaits)
            return Drop(Cause.COMPLETED, "it has run in its holder's place")
        if stored.shared and can_share:
            _last_read.clear()
            self._shared, _last_read[self._leader.awaits] = stored.shared, (stored, monotonic() + _MEMORY_SECONDS)
            await self._scheduler.wake(self._leader.awaits, everyone=True, leader=self._leaders_name)
            return GRANTED
        if followed is Followed.IN_PERIOD or self._awaits_a_retry(stored):
            return GRANTED
        return await self._run_instead()

    async def _finds_success(self) -> bool:
        """Share the result of any success under the lock, unless its holder has yet to store that result."""
        app, part = self._received.app, self._part
        if not (part.keeps and (holder := await self._lock.success())):
            return False
        is_storing = not holder.value and await self._lock.follow(holder.task_id) is Followed.UNDER_WAY
        read = partial(success.result_of, app, part, holder, may_yet_be_stored=is_storing)
        self._shared = await BlockingCall(Service.BACKEND, read, until_it_works=True)
        if self._shared:
            await self._scheduler.wake(self._leader.awaits, everyone=True)
        return self._shared is not None

    def _awaits_a_retry(self, stored: _Stored) -> bool:
        """Whether to wait, for one lease at most, because the holder seems to be between two attempts.

        Under a "started" lock, Redis does not know of the holder's retry until a worker receives it.
        """
        if stored.state == states.RETRY and self._part.mode == "started":
            self._leader.retrying_since = self._leader.retrying_since or time()
            self._must_look_again = time() < self._leader.retrying_since + self._received.store.settings.lease
        return self._must_look_again

    async def reserve(self, start: Start) -> Verdict:
        if self._shared:
            return GRANTED
        # A holder that dies or is cancelled wakes nobody, so the first joined call also looks for itself.
        seconds, on_stored = self._received.store.settings.lease / 3, partial(setattr, self, "_is_stored", True)
        room = Room(seconds, "join", self._leader.awaits, on_stored, self._leaders_name)
        return Wait(0.1, f"the result of task {self._leader.id}", room)

    def commit(self, grant: Grant) -> None:
        grant.shared = self._shared

    async def release(self, ending: Ending) -> None:
        awaits = self._leader.awaits
        is_gone = self._is_stored and await self._lock.follow(self._leader.id, awaits) is Followed.GONE
        if is_gone and not self._must_look_again:
            await self._scheduler.wake(awaits)  # the holder has just ended

    @property
    def _leaders_name(self) -> str:
        return json.dumps([self._leader.id, self._leader.task])

    def _follow(self, task_id: str, task: str) -> None:
        self._leader.id, self._leader.task, self._leader.retrying_since = task_id, task, 0

    async def _run_instead(self) -> Verdict:
        """Take the lock and send the call to run, as the holder left no result. Or follow the lock's new holder."""
        received, own, part = self._received, self._own, self._part
        claim, lease = claim_of(own, part), received.store.settings.lease
        if holder := await self._lock.admit(claim, ClaimState.SENDING, lease, received.delivery_id):
            if success.has_other_arguments(part, holder):
                refuse = partial(success.result_of, received.app, part, holder)
                self._shared = await BlockingCall(Service.BACKEND, refuse)
                await self._scheduler.wake(self._leader.awaits)  # the next joined call must find that out too
            else:
                self._follow(holder.task_id, holder.task_name)
            return GRANTED
        logger.info("Task %r left no result, so %s[%s] runs instead", self._leader.id, own.task, own.id)
        self._follow(own.id, own.task)
        message = StoredMessage.from_delivery(received.message, received.header)
        message.headers[HEADER] = replace(own, lock=replace(part, admitted=True)).encode()
        await self._scheduler.wake(self._leader.awaits, leader=self._leaders_name)
        await BlockingCall(Service.BROKER, lambda: message.publish(received.producer()), until_it_works=True)
        await self._lock.sent(claim, ClaimState.QUEUED, longest_wait(received.app, part.period, received.fields))
        return Drop(Cause.COMPLETED, "it has been sent again, to run")


def _read_result(app: App, leader: Joined) -> _Stored:
    backend = backend_for(app, Context(task=leader.task))
    meta = backend.get_task_meta(leader.id, cache=False)
    state, result = meta["status"], meta.get("result")
    at = unix_time(meta.get("date_done"))
    if state == states.SUCCESS:
        return _Stored(state, SharedResult(result, is_error=False), at)
    if state == states.FAILURE and not isinstance(result, WorkerLostError):
        return _Stored(state, SharedResult(backend.prepare_exception(result), is_error=True), at)
    return _Stored(state, None, at)
