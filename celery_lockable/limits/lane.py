"""A call's way through its lane: joining it, being sent from it, and holding a slot."""

from __future__ import annotations

import logging
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic, sleep
from typing import Any

from amqp import FrameSyntaxError

from celery_lockable import signals
from celery_lockable.errors import LaneFull, LockableError, RedisUnavailable
from celery_lockable.limits.lane_size import check_size
from celery_lockable.limits.protocol import Ending, Refusal
from celery_lockable.limits.running import Grant
from celery_lockable.model.header import HEADER, Header
from celery_lockable.model.parked import PUBLISH_OPTIONS, Parked
from celery_lockable.model.timing import delay_of
from celery_lockable.outcome import record_failure
from celery_lockable.store import Store
from celery_lockable.store.lanes import Lane, Missing, Slot
from celery_lockable.store.lease import new_token
from celery_lockable.store.server import describe
from celery_lockable.store.task_locks import TaskLock
from celery_lockable.values import MAX_COUNT

logger = logging.getLogger(__name__)

_ONE_RETRY = {"retry": True, "retry_policy": {"max_retries": 1, "interval_start": 0}}

#: How AMQP refuses a header or a property, which no later try would change.
_UNSENDABLE = (FrameSyntaxError, struct.error)


def join(store: Store, header: Header, message: Parked, *, accepted: bool = False, **marks: Any) -> list[Slot]:
    """Put a call in its lane and return the slots to send. One already ``accepted`` is refused only for its size."""
    part = header.lane
    assert part is not None
    check_size(store.settings, header, message)
    most = MAX_COUNT if accepted else store.settings.lane_max_length
    status, slots = Lane(store, part.key).join(part.call, message.encode(), part.limit, most, **marks)
    if status == "full":
        raise LaneFull(
            f"the lane {part.key!r} has {most:,} waiting calls, the most that lockable_lane_max_length allows"
        )
    if status == "gone" and header.lock and header.lock.mode != "period":  # nobody would come for this copy's lock
        TaskLock(store, header.lock.key).withdraw(header.lock.ticket)
    if status == "joined" and all(slot.call != part.call for slot in slots):
        logger.debug("Parked %s[%s] in the lane %r", header.task, header.id, part.key)
        signals.call_parked.send(sender=header.task, key=part.key, task_id=header.id)
    return slots


def send_slots(app: Any, lane: Lane, slots: list[Slot], producer: Any = None) -> None:
    """Publish other callers' calls. One that fails stays in its slot, which lapses and is then sent again."""
    if not slots:
        return
    unsent = deque(slots)
    try:
        with app.producer_or_acquire(producer) as publisher:
            while unsent:
                slot = unsent.popleft()
                message = Parked.decode(slot.message)
                try:
                    message.publish(publisher, slot.token, **_ONE_RETRY)
                except _UNSENDABLE as error:
                    logger.error("Failed a call of the lane %r that the broker cannot carry: %r", lane.name, error)
                    record_failure(app, message.request(app), error)
                    unsent += lane.end(slot.token)
                else:
                    lane.sent(slot.token, delay_of(app, message.headers))
    except Exception as error:
        logger.warning(
            "Could not send the next call of the lane %r; a worker will try again: %s", lane.name, describe(error)
        )


class LaneProducer:
    """Stands in for kombu's producer while Celery sends one call, and takes its finished message to the lane.

    ``slot_token`` is the running attempt's slot, if this is its retry. An ``owed`` call is never refused.
    A call that is published when Redis does not answer may be in the lane too, so it leaves a mark there.
    """

    def __init__(
        self, app: Any, store: Store, header: Header, producer: Any, slot_token: str | None, *, owed: bool
    ) -> None:
        assert header.lane is not None
        self._app, self._store, self._header, self._producer = app, store, header, producer
        self._lane = Lane(store, header.lane.key)
        self._call, self._slot_token, self._owed = header.lane.call, slot_token, owed
        self._tolerates_outage = owed or store.settings.on_redis_error == "publish"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def publish(self, body: Any, **options: Any) -> Any:
        if HEADER not in (options.get("headers") or ()):  # the task-sent event
            return self._producer.publish(body, **options)
        message = Parked.from_publish(body, options)
        own = {name: options[name] for name in PUBLISH_OPTIONS if name in options}
        for entity in options.get("declare") or ():  # whoever sends it later may not know its queue
            self._producer.maybe_declare(entity, retry=own.get("retry", False), **own.get("retry_policy") or {})
        try:
            if self._keep_slot(message) if self._slot_token else self._join(message, own):
                return None
        except RedisUnavailable:
            if not self._tolerates_outage:
                raise
        return self._producer.publish(body, **options)  # without a ticket it joins at the worker

    def _join(self, message: Parked, options: dict[str, Any]) -> bool:
        mark = self._call if self._tolerates_outage else None
        slots = join(self._store, self._header, message, accepted=self._owed, even_if_full=self._owed, mark=mark)
        if mark:
            self._lane.unmark(mark)
        mine = slots.pop() if slots and slots[-1].call == self._call else None
        send_slots(self._app, self._lane, slots, self._producer)
        if mine:
            try:
                message.publish(self._producer, mine.token, **options)
            except Exception:
                with suppress(LockableError):
                    send_slots(self._app, self._lane, self._lane.end(mine.token), self._producer)
                raise
            self._lane.sent(mine.token, 0)
        return True

    def _keep_slot(self, message: Parked) -> bool:
        """Wait out an outage for as long as the slot could last, as the retry would otherwise lose its place."""
        assert self._slot_token is not None
        check_size(self._store.settings, self._header, message)
        deadline = monotonic() + self._store.settings.lease
        while True:
            try:
                kept = self._lane.retry(self._slot_token, message.encode(), self._call)
            except RedisUnavailable:
                if monotonic() > deadline:
                    raise
                sleep(0.1)
            else:
                self._lane.unmark(self._call)
                return kept


def _finish(name: str, token: str, store: Store) -> None:
    Lane(store, name).finish(token)


class SlotGuard:
    """The slot of a call that a worker has. ``shortcut`` may take the next call, in place of the broker."""

    def __init__(self, app: Any, store: Store, header: Header, shortcut: Callable[[Slot], bool] | None) -> None:
        part = header.lane
        assert part is not None and part.ticket is not None
        self._app, self._store, self._ticket, self._task = app, store, part.ticket, header.task
        self._lane, self._shortcut = Lane(store, part.key), shortcut
        self._token = part.ticket = new_token()  # a retry finds its slot through the header
        self.lease = self._lane.lease(self._token)
        #: How often the lane has sent this message again, where a broker would have redelivered it.
        self.redeliveries = 0

    def receive(self, *, fresh: bool = False) -> Refusal | None:
        self.lease.renewed = monotonic()
        answer = self._lane.receive(self._ticket, self._token)
        if isinstance(answer, Missing):
            return self._refusal(answer)
        self.redeliveries = answer
        self._store.renewer.keep(self.lease)
        return None

    def begin(self, grant: Grant, *, rerun: bool) -> Refusal | None:
        fence = self._lane.begin(self._ticket, self._token, rerun=rerun)
        if isinstance(fence, Missing):
            self._store.renewer.drop(self.lease)
            self._store.renewer.report_lost(self.lease)
            return self._refusal(fence)
        if self.lease.lost:  # a failover took the slot from this worker, and `begin` has taken it back
            self.lease.lost, self.lease.renewed = False, monotonic()
            self._store.renewer.keep(self.lease)
        grant.add(self.lease, fence)
        if rerun:
            grant.finishers.append(partial(_finish, self._lane.name, self._token))
        return None

    def end(self, ending: Ending) -> None:
        self._store.renewer.drop(self.lease)
        if ending is Ending.DIED:  # the slot lapses, and is recovered as after any death
            return
        slots = self._lane.end_redeemed(self._ticket, self._token, again=ending is Ending.AGAIN)
        if isinstance(slots, Missing):
            self._refusal(slots)
        elif not (ending is Ending.DONE and len(slots) == 1 and self._shortcut and self._shortcut(slots[0])):
            send_slots(self._app, self._lane, slots)

    def _refusal(self, why: Missing) -> Refusal:
        if why is Missing.STALE:
            return Refusal.STALE
        logger.error(
            "Redis has lost its record of the lane %r, in a restart, a failover or a flush. Calls that were parked "
            "there may be lost, and must then be made again. Calls that a broker or a worker has will still run.",
            self._lane.name,
        )
        signals.lane_lost.send(sender=self._task, key=self._lane.name)
        return Refusal.FORGOTTEN
