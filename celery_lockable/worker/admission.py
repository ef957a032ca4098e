"""A guarded message on arrival: take over its slot and its lock, or skip it, or move it into its lane."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from celery_lockable.calls.options import CallOptions
from celery_lockable.compat import shutdown
from celery_lockable.errors import LaneFull, RedisUnavailable
from celery_lockable.limits import lane
from celery_lockable.limits.protocol import Ending, Refusal
from celery_lockable.limits.task_lock import CallLock, LockGuard
from celery_lockable.model.header import CALL_OPTIONS, HEADER, Header, LanePart
from celery_lockable.model.message import is_redelivered, rejections_of
from celery_lockable.model.parked import Parked, request_of
from celery_lockable.model.timing import delay_of, longest_wait
from celery_lockable.outcome import (
    Conflict,
    call_on_locked,
    has_result,
    record_failure,
    report_rejection,
)
from celery_lockable.store.lanes import Lane
from celery_lockable.store.lease import new_token
from celery_lockable.store.task_locks import Earlier, Holder
from celery_lockable.worker.backlog import queues_of
from celery_lockable.worker.delivery import Delivery
from celery_lockable.worker.handoff import Shortcut

if TYPE_CHECKING:
    from celery_lockable.worker.dispatcher import Gate

logger = logging.getLogger(__name__)


class Admission:
    """Its steps are repeated after an outage, so each leaves a mark or is safe to run twice."""

    def __init__(self, gate: Gate, delivery: Delivery, fields: Mapping[str, Any]) -> None:
        self._gate, self._app, self._delivery, self._fields = gate, gate.app, delivery, fields
        self._message = delivery.message
        self._header: Header | None = None
        self._slot: lane.SlotGuard | None = None
        self._lock: LockGuard | None = None
        self._nonce = new_token()
        self._may_be_copy = is_redelivered(self._message)
        self._forgotten = False
        #: The name that copies of this message share, if no producer gave it a ticket.
        self._attempt: str | None = None

    def run(self) -> None:
        if self._delivery.ended:
            return
        try:
            if self._header or self._read_header():
                self._admit()
        except RedisUnavailable:
            raise
        except Exception:
            logger.exception("Cannot guard %s, so it waits here, unacknowledged, until this worker stops", self._name)
            self._delivery.step_aside()

    @property
    def _name(self) -> str:
        return f"{self._fields['task']}[{self._fields['id']}]"

    @property
    def _fresh(self) -> bool:
        """Whether it is taken for no copy. Whatever Redis remembers under its name is then an earlier call's."""
        unticketed = self._attempt is not None and not self._fields.get("eta")
        return (unticketed or rejections_of(self._message) > 0) and not self._may_be_copy

    def _mark(self, part: LanePart) -> str:
        """The name under which the lane remembers this message and its copies."""
        return self._attempt or part.call

    def _read_header(self) -> bool:
        name, task_id, retries = self._fields["task"], self._fields["id"], self._fields.get("retries") or 0
        header = Header.decode(self._message.headers.get(HEADER), name, task_id)
        header = header and header.for_attempt(retries, rejections_of(self._message))
        if header and header.options is None:
            self._header = header
            return True
        if name not in self._app.tasks or self._request() is None:
            self._delivery.enter()  # for Celery to report
            return False
        given = header.options if header else {k: self._message.properties.get(k) for k in CALL_OPTIONS - {"on_locked"}}
        lock, part = (header.lock, header.lane) if header else (None, None)
        ticket = lock.ticket if lock else part.call if part else None
        if ticket is None:
            self._attempt = f"{task_id}.{retries}.{self._fields.get('replaced_task_nesting') or 0}"
        try:
            options = self._options({option: value for option, value in (given or {}).items() if value is not None})
            lock = lock or options.lock(self._gate.settings, ticket or str(self._attempt))
            part = part or options.lane(ticket or self._nonce)
        except Exception as error:
            self._fail(error)
            return False
        self._header = Header(name, task_id, retries, lock, part)
        return True

    def _admit(self) -> None:
        header, delivery = self._header, self._delivery
        assert header is not None
        if header.lane and header.lane.ticket and (refusal := self._take_slot(header)):
            if refusal is not Refusal.FORGOTTEN or self._has_ended():
                return delivery.refused(Refusal.STALE)
            self._leave_slot()
        if header.lock:
            answer = None if header.lock.admitted else self._take_lock(header)
            if isinstance(answer, Holder):
                return self._skip(header, answer)
            if answer is Earlier.COMPLETED:
                delivery.refused(Refusal.COMPLETED)
                return self._release_mark()
            wait = partial(_wait_if_handed_back, self._gate, header.lock.period, self._fields)
            self._lock = self._lock or LockGuard(self._gate.store, header, wait)
            refusal = self._lock.receive(fresh=self._fresh)
            delivery.guards = [self._lock, *delivery.guards]
            if refusal:
                delivery.refused(refusal)
                return self._release_mark()
        if header.lane and not self._slot:
            if not delay_of(self._app, self._fields):
                return self._join()
            delivery.when_due = self._join
        delivery.header = header
        return delivery.enter()

    def _take_slot(self, header: Header) -> Refusal | None:
        assert header.lane is not None and header.lane.ticket is not None
        gate, message = self._gate, self._message
        if self._slot is None:
            if not hasattr(message, "lockable_streak"):  # a local hand-off passes the broker's backlog
                gate.backlogs.note_arrival(
                    message.delivery_info, message.properties.get("priority"), header.lane.ticket
                )
            shortcut = None if self._delivery.desk else Shortcut(gate, message)
            self._slot = lane.SlotGuard(self._app, gate.store, header, shortcut)
        if refusal := self._slot.receive():
            return refusal
        if self._slot.redeliveries:
            self._show_redelivered(self._slot.redeliveries)
        self._delivery.guards, self._delivery.rejoin = [self._slot], self._rejoin
        return None

    def _show_redelivered(self, count: int) -> None:
        """The lane has sent the call again as a new message. Its task should see what a redelivery would show."""
        info, app = self._message.delivery_info, self._app
        info["redelivered"] = True
        for name in queues_of(app, info.get("exchange") or "", info.get("routing_key") or ""):
            if (
                name in app.amqp.queues
                and (app.amqp.queues[name].queue_arguments or {}).get("x-queue-type") == "quorum"
            ):
                self._message.headers["x-delivery-count"] = count

    def _has_ended(self) -> bool:
        """Redis cannot say whether a forgotten call has run, but the result backend may."""
        with suppress(Exception):
            return bool(has_result(self._app, self._request()))
        return False

    def _leave_slot(self) -> None:
        """Redis has forgotten the lane, so the call joins it afresh."""
        assert self._header is not None and self._header.lane is not None
        self._slot = self._header.lane.ticket = None
        self._forgotten, self._delivery.guards = True, [self._lock] if self._lock else []

    def _rejoin(self) -> None:
        if not self._delivery.ended:
            self._leave_slot()
            self._join()

    def _take_lock(self, header: Header) -> Holder | Earlier | None:
        """A retry is never skipped, and neither is a message that some worker has accepted before."""
        assert header.lock is not None
        if header.retries and header.lock.mode == "period":
            header.lock.admitted = True
            return None
        lock = CallLock(self._gate.store, header, longest_wait(self._app, header.lock.period, self._fields))
        heir_of = (
            "*" if header.retries else header.id if self._slot or self._fields.get("replaced_task_nesting") else ""
        )
        by = self._nonce if self._attempt else header.lock.ticket  # its producer's own try may have got through late
        answer = lock.admit_message(by, heir_of, self._nonce, redelivered=self._may_be_copy)
        self._may_be_copy |= answer is Earlier.ACCEPTED
        if header.lock.admitted:
            self._delivery.when_settled = partial(lock.settle_message, self._nonce)
        return answer

    def _skip(self, header: Header, holder: Holder) -> None:
        assert header.lock is not None
        request = self._request()
        args, kwargs = (request.args, request.kwargs) if request else ((), {})
        conflict = Conflict(header.lock.key, holder.task_id, holder.ttl, tuple(args), dict(kwargs))

        def report() -> None:
            report_rejection(self._app, header.task, conflict, None if holder.task_id == header.id else request)
            if request:
                call_on_locked(self._options({}).on_locked, conflict, has_caller=False)

        self._discard_after(report)

    def _fail(self, error: Exception) -> None:
        if shutdown.is_cold():
            return self._delivery.recall()
        logger.error("Failed %s without running it: %s: %s", self._name, type(error).__name__, error)
        if request := self._request():
            return self._discard_after(partial(record_failure, self._app, request, error))
        return self._delivery.discard()

    def _discard_after(self, record: Callable[[], object]) -> None:
        """The message stays unacknowledged until its ending is recorded."""
        delivery = self._delivery

        def discard() -> None:
            if not delivery.ended:
                delivery.discard()
                self._release_mark()

        if not self._gate.backend.run(lambda: delivery.ended or record(), discard):
            delivery.step_aside()

    def _join(self) -> None:
        """The lane takes the message before the broker lets go of it, and a mark keeps a copy from joining too."""
        header, store, delivery = self._header, self._gate.store, self._delivery
        assert header is not None and header.lane is not None
        if delivery.ended:
            return
        if self._lock:
            self._lock.end(Ending.AGAIN)  # the lock waits in the lane as it would in the broker
            self._lock, delivery.guards = None, []
        mark, message = self._mark(header.lane), Parked.from_delivery(self._message, header)
        accepted = self._attempt is None or header.retries > 0
        try:
            slots = lane.join(
                store, header, message, accepted=accepted, even_if_full=True, mark=mark, fresh=self._fresh
            )
        except LaneFull as error:
            if header.lock:
                CallLock(store, header, 0).withdraw()
            return self._fail(error)
        lane.send_slots(self._app, Lane(store, header.lane.key), slots)
        delivery.discard()
        return self._release_mark()

    def _release_mark(self) -> None:
        """After a discard. The mark is this worker's, or that of a sender who got no reply from the lane.

        A forgotten call keeps its mark, as its lane may have sent several copies.
        """
        part = self._header.lane if self._header else None
        if part and not (self._slot or self._forgotten) and self._message.acknowledged:
            self._gate.outage.run(partial(Lane(self._gate.store, part.key).acknowledged, self._mark(part)))

    def _options(self, given: Mapping[str, Any]) -> CallOptions:
        name, request = self._fields["task"], self._request()
        return CallOptions(name, self._app.tasks.get(name), request.args, request.kwargs, given)

    def _request(self) -> Any:
        """None if the body cannot be read."""
        with suppress(Exception):
            return request_of(self._message.headers, self._message.properties, self._message.payload)
        return None


def _wait_if_handed_back(gate: Gate, period: float, fields: Mapping[str, Any]) -> float:
    """After a lost connection, a Redis broker may keep the message from everyone until its visibility timeout."""
    wait = longest_wait(gate.app, period, fields)
    return min(wait, gate.settings.lease) if gate.reconnecting else wait
