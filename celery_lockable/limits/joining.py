"""A duplicate that joins the holder of its lock. It waits in a lane for that holder, and then ends as the holder did.

Only the lane's first call looks at the holder. The rest are let through once there is a result to share.
"""

from __future__ import annotations

import json
import logging
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from time import monotonic, time
from typing import NamedTuple

from celery import states
from celery.app.task import Context
from celery.exceptions import WorkerLostError

from celery_lockable import signals
from celery_lockable.compat.types import App
from celery_lockable.limits.lane_sending import send_slots, wake
from celery_lockable.limits.passing import Passing
from celery_lockable.limits.protocol import Received, Start
from celery_lockable.limits.running import Grant, SharedResult
from celery_lockable.limits.task_lock_sending import claim_of
from celery_lockable.model.header import HEADER, Header, LanePart, LockPart
from celery_lockable.model.parked import Parked
from celery_lockable.model.second_calls import JOIN_LANE, Joined, own_lane
from celery_lockable.model.task_class import is_lockable
from celery_lockable.model.timing import longest_wait
from celery_lockable.model.verdicts import GRANTED, Drop, Ending, Room, Verdict, Wait, Why
from celery_lockable.outcome import backend_for
from celery_lockable.store import Store, second_calls
from celery_lockable.store.commands import Errand, Service
from celery_lockable.store.lanes import Lane, Missing
from celery_lockable.store.lease import new_token
from celery_lockable.store.task_locks import ClaimState, Followed, Holder, TaskLock

logger = logging.getLogger(__name__)

#: How many joined calls are let through at once when there is a result.
_AT_ONCE = 64
_MEMORY_SECONDS = 2


class _Stored(NamedTuple):
    """What the result backend has under a call's id."""

    state: str = states.PENDING
    shared: SharedResult | None = None
    at: float = 0  # Unix time


#: The result that this worker has last read for a lane, and until when it serves that lane's other calls.
_last_read: dict[str, tuple[_Stored, float]] = {}


def header_for(header: Header, holder: Holder, call: str) -> Header:
    """The header of a call while it waits for ``holder``. It carries its own, in case it must run after all."""
    assert header.lock
    lane = header.lane and replace(header.lane, call=new_token(), ticket=None)
    then = replace(header, lock=replace(header.lock, admitted=False), lane=lane)
    waits_in = LanePart(own_lane(f"{JOIN_LANE}{holder.task_id} at {header.lock.key}"), 1, call)  # one id may hold two
    joined = Joined(holder.task_id, holder.task_name or header.task)
    return Header(
        header.task, header.id, header.retries, None, waits_in, sent_at=header.sent_at, joined=joined, then=then
    )


def announce(header: Header, key: str, holder: Holder) -> None:
    logger.info("%s[%s] joins task %r, which holds the lock %r", header.task, header.id, holder.task_id, key)
    signals.call_joined.send(sender=header.task, key=key, task_id=header.id, holder_id=holder.task_id)


def leader_of(store: Store, lane: str, message: Parked) -> str:
    """The id of the call whose result this message of the lane waits for."""
    noted, _ = store.run(second_calls.leader(Lane(store, lane)))
    joined = message.header().joined
    return str(json.loads(noted)[0]) if noted else joined.id if joined else ""


def for_message(received: Received) -> list[JoinedCall]:
    header = received.header
    if header.joined and header.lane and header.lane.ticket and header.then and header.then.lock:
        return [JoinedCall(received, header.joined, header.then, header.then.lock, header.lane.key)]
    return []


class JoinedCall(Passing):
    arrival_order = start_order = 5

    def __init__(self, received: Received, leader: Joined, own: Header, part: LockPart, lane: str) -> None:
        self._received, self._leader, self._own, self._part = received, leader, own, part
        self._lock, self._lane = TaskLock(received.store, part.key), Lane(received.store, lane)
        self._shared: SharedResult | None = None
        self._sleeps_in: str | None = None
        self._is_between_attempts = False

    async def on_receive(self) -> Verdict:
        """The result backend is read here, so that no pool slot waits for it."""
        # A result from before this call was sent is that of an earlier call with the holder's id.
        app, sent_at = self._received.app, self._received.header.sent_at or 0
        can_share = is_lockable(app.tasks.get(self._own.task))  # any other task would run its body, without the lock
        stored, until = _last_read.get(self._lane.name, (_Stored(), 0))
        if can_share and monotonic() < until and stored.at >= sent_at:
            self._shared = stored.shared
            return GRANTED
        if (noted := (await second_calls.leader(self._lane))[0]) and json.loads(noted)[0] != self._leader.id:
            self._follow(*json.loads(noted))
        if (followed := await self._lock.follow(self._leader.id)) is Followed.UNDER_WAY:
            self._leader.retrying_since = 0
            return GRANTED
        stored = await Errand(Service.BACKEND, partial(_read_result, app, self._leader), until_it_works=True)
        if stored.state in states.READY_STATES and stored.at < sent_at and followed is Followed.GONE:
            stored = _Stored()
        if self._leader.id == self._own.id and stored.state in states.READY_STATES:  # a worker died as it sent this
            return Drop(Why.COMPLETED, "it has run in its holder's place")
        if stored.shared and can_share:
            self._shared = stored.shared
            return await self._let_the_others_through(stored)
        if followed is Followed.IN_PERIOD or self._awaits_a_retry(stored):
            return GRANTED
        return await self._run_instead()

    def _awaits_a_retry(self, stored: _Stored) -> bool:
        """Under a "started" lock, Redis does not know of the holder's retry until a worker receives it."""
        if stored.state == states.RETRY and self._part.mode == "started":
            self._leader.retrying_since = self._leader.retrying_since or time()
            self._is_between_attempts = time() < self._leader.retrying_since + self._lane.store.settings.lease
        return self._is_between_attempts

    async def reserve(self, start: Start) -> Verdict:
        if self._shared:
            return GRANTED
        # A holder that dies or is cancelled wakes nobody, so this call also looks for itself.
        room = Room("", self._lane.store.settings.lease / 3, partial(setattr, self, "_sleeps_in"))
        return Wait(0.1, f"the result of task {self._leader.id}", room)

    def commit(self, grant: Grant) -> None:
        grant.shared = self._shared

    async def release(self, ending: Ending) -> None:
        received = self._received
        if not self._sleeps_in:
            return
        if await self._lock.follow(self._leader.id, self._sleeps_in) is Followed.GONE and not self._is_between_attempts:
            await wake(received.app, received.store, self._sleeps_in, received.producer)  # it has just ended

    def _follow(self, task_id: str, task: str) -> None:
        self._leader.id, self._leader.task, self._leader.retrying_since = task_id, task, 0

    async def _let_the_others_through(self, stored: _Stored) -> Verdict:
        _last_read.clear()
        _last_read[self._lane.name] = (stored, monotonic() + _MEMORY_SECONDS)
        _, slots = await second_calls.leader(self._lane, limit=_AT_ONCE)
        await send_slots(self._received.app, self._lane, slots, self._received.producer)
        return GRANTED

    async def _run_instead(self) -> Verdict:
        """The holder has left no result. Take the lock, or else follow the call that has it now."""
        received, own, part = self._received, self._own, self._part
        claim, lease = claim_of(own, part), received.store.settings.lease
        holder = await self._lock.admit(claim, ClaimState.SENDING, lease, received.delivery_id)
        if holder:
            self._follow(holder.task_id, holder.task_name)
            await second_calls.leader(self._lane, json.dumps([holder.task_id, holder.task_name]))
            return GRANTED
        slot = (received.header.lane and received.header.lane.ticket) or ""
        if isinstance(await self._lane.begin(slot, slot, rerun=True), Missing):  # from here on, no cancel can win
            await self._lock.withdraw(claim)
            return Drop(Why.STALE, "it has been cancelled")
        await second_calls.leader(self._lane, json.dumps([own.id, own.task]))
        message = Parked.from_delivery(received.message, received.header)
        message.headers[HEADER] = replace(own, lock=replace(part, admitted=True)).encode()
        await Errand(Service.BROKER, lambda: message.publish(received.producer()), until_it_works=True)
        await self._lock.sent(claim, ClaimState.QUEUED, longest_wait(received.app, part.period, received.fields))
        logger.info("Task %r left no result, so %s[%s] runs instead", self._leader.id, own.task, own.id)
        return Drop(Why.COMPLETED, "it has been sent again, to run")


def _read_result(app: App, leader: Joined) -> _Stored:
    backend = backend_for(app, Context(task=leader.task))
    meta = backend.get_task_meta(leader.id, cache=False)
    state, result = meta["status"], meta.get("result")
    at = _unix_time(meta.get("date_done"))
    if state == states.SUCCESS:
        return _Stored(state, SharedResult(result, is_error=False), at)
    if state == states.FAILURE and not isinstance(result, WorkerLostError):
        return _Stored(state, SharedResult(backend.prepare_exception(result), is_error=True), at)
    return _Stored(state, None, at)


def _unix_time(date_done: object) -> float:
    """Return the latest Unix time that ``date_done`` could stand for, or the present if the backend gave none.

    A database may store it in UTC or in local time, and may cut off the fraction of a second.
    """
    try:
        moment = datetime.fromisoformat(str(date_done))
    except ValueError:
        return time()
    exact = max(moment.timestamp(), moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp())
    return exact if moment.microsecond else exact + 1
