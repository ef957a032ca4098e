"""The caller's side of a task lock: taking it, and where that is safe, publishing the call in the same script."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable
from functools import partial

from celery_lockable.compat.types import Producer
from celery_lockable.errors import RedisUnavailable
from celery_lockable.limits.protocol import Duplicate, FoundDuplicate, InterceptingProducer, PublishOptions, Sending
from celery_lockable.model.header import Header, LockPart
from celery_lockable.model.message import longest_wait
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.model.verdicts import GRANTED, Granted
from celery_lockable.store.lease import Lease
from celery_lockable.task_locks import success
from celery_lockable.task_locks.claims import ANY_HOLDER, WHILE_STORED, Claim, ClaimState, TaskLock
from celery_lockable.task_locks.redis_queues import RedisQueues, redis_queues

logger = logging.getLogger(__name__)

#: By task name, whether this process's last call was accepted. Making a message for a duplicate is wasted work, so a
#: task's calls are locked and published in one script only while they are being accepted.
_last_was_accepted: dict[str, bool] = {}


def for_call(call: Sending) -> OutgoingLock | None:
    return OutgoingLock(call, call.header.lock) if call.header.lock else None


def claim_of(header: Header, part: LockPart) -> Claim:
    return Claim(part.ticket, header.id, header.task, part.mode, part.digest, header.retries + 1)


class OutgoingLock:
    """The ``Outgoing`` that takes a call's task lock, or finds that the call is a duplicate.

    Unless one script both locks and publishes, a lock that is to outlast a lease is first taken for one lease, in case
    the caller dies. That lease is renewed for as long as the broker takes to accept the call.
    """

    def __init__(self, call: Sending, part: LockPart) -> None:
        self._call, self._part, self._lock = call, part, TaskLock(call.store, part.key)
        #: The claim's state and length once the call is in the broker.
        self._in_broker = (ClaimState.PERIOD, part.period)
        self._claim = claim_of(call.header, part)
        self.taken = False
        self._provisional: Lease | None = None
        self.intercept: Callable[[Producer], Producer] | None = None

    async def on_send(self) -> Granted | Duplicate:
        call, part = self._call, self._part
        part.admitted = call.is_retry
        if call.is_retry and part.mode != "finished" and not call.names_lock:
            return GRANTED
        if part.mode != "period":
            self._in_broker = (ClaimState.QUEUED, longest_wait(call.app, part.period, call.options))
        if queues := self._queues_for_one_script():
            part.admitted, self.intercept = (
                True,
                partial(InterceptingProducer, take=partial(self._take_and_publish, queues)),
            )
            return GRANTED
        return await self._take()

    async def on_sent(self) -> None:
        if not self._provisional:
            return
        self._call.store.renewer.drop(self._provisional)
        try:
            await self._lock.sent(self._claim, self._in_broker[0], self._seconds(is_stored=self._call.is_stored))
        except RedisUnavailable as error:  # the call has been sent, so its caller must not see it fail
            task = f"{self._claim.task_name}[{self._claim.task_id}]"
            logger.warning("The lock of %s may lapse until a worker receives the call. %s", task, error)

    def _seconds(self, *, is_stored: bool) -> float:
        """How long the lock lasts once the call is sent."""
        return WHILE_STORED if is_stored and self._part.mode != "period" else self._in_broker[1]

    async def undo(self) -> bool:
        if self._provisional:
            self._call.store.renewer.drop(self._provisional)
        return self.taken and await self._lock.withdraw(self._claim)

    async def _take(self) -> Granted | Duplicate:
        call, part, lease = self._call, self._part, self._call.store.settings.lease
        longest = self._seconds(is_stored=call.header.is_scheduled)
        provisional = longest > lease
        state, seconds = (ClaimState.SENDING, lease) if provisional else self._in_broker
        shares_with = ANY_HOLDER if call.is_retry else call.replaces()
        _last_was_accepted[call.header.task] = False
        if provisional and part.mode == "period":
            command = self._lock.admit_period(self._claim, part.period, shares_with)
        else:
            command = self._lock.admit(self._claim, state, seconds, part.ticket, shares_with)
        try:
            holder = await success.admit(call.app, self._lock, part, command)
            if not holder and call.store.server.is_cluster:
                await self._lock.index_of(self._claim).note(longest)
        except RedisUnavailable as error:
            if not call.tolerates_outage():
                raise
            task = f"{call.header.task}[{call.header.id}]"
            logger.warning("Sending %s unchecked, for the worker to check. %s", task, error)
            return GRANTED
        if holder:
            return Duplicate(part.key, holder)
        part.admitted = self.taken = _last_was_accepted[call.header.task] = True
        if provisional:  # If an error skips both `on_sent` and `undo`, the renewals end when this object is freed.
            self._provisional, this = self._lock.lease_while_sending(self._claim), weakref.ref(self)
            call.store.renewer.keep(self._provisional, lambda: this() is not None)
        return GRANTED

    def _queues_for_one_script(self) -> RedisQueues | None:
        """Return the broker's queues if one script may both lock and publish this call, and otherwise None."""
        call = self._call
        if (
            not _last_was_accepted.get(call.header.task)
            or call.header.is_scheduled
            or call.is_retry
            or self._part.keeps
        ):
            return None
        queues = redis_queues(call.app, call.store)
        is_safe = queues and queues.holds_locks and call.may_be_made_first()
        return queues if is_safe and not (call.tolerates_outage() or call.replaces()) else None

    def _take_and_publish(
        self, queues: RedisQueues, producer: Producer, message: StoredMessage, options: PublishOptions
    ) -> bool:
        """Lock and publish in one script, and return True. If only kombu can publish, just lock and return False."""
        store, task = self._call.store, self._call.header.task
        if not (push := queues.push_for_call(message, options)):
            if isinstance(answer := store.run(self._take()), Duplicate):
                raise FoundDuplicate(answer)
            return False
        _last_was_accepted[task] = False
        command = self._lock.admit_and_push(self._claim, *self._in_broker, *push)
        if holder := store.run(self._lock.past_lost_holders(command, self._part.period)):
            raise FoundDuplicate(Duplicate(self._part.key, holder))
        _last_was_accepted[task] = True
        return True
