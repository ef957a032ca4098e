"""A call's task lock, from its admission to its end."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic

from celery_lockable.limits.protocol import Ending, Refusal
from celery_lockable.limits.running import Grant
from celery_lockable.model.header import Header
from celery_lockable.store import Store
from celery_lockable.store.lease import new_token
from celery_lockable.store.task_locks import Claim, Earlier, Holder, TaskLease, TaskLock


class CallLock:
    """The lock of a call that no worker has yet. ``wait`` is how long it may stay in the broker."""

    def __init__(self, store: Store, header: Header, wait: float) -> None:
        assert header.lock is not None
        self._part = part = header.lock
        self._lock = TaskLock(store, part.key)
        self._claim = Claim(part.ticket, header.id, header.task, part.mode)
        self._state, self._seconds = ("period", part.period) if part.mode == "period" else ("queued", wait)
        self._lease = store.settings.lease
        self._provisional = False

    def admit(self, *, sending: bool, heir_of: str = "") -> Holder | None:
        """Take the lock or return its holder. While it is ``sending``, it outlives a dead caller by a lease."""
        holder = self._lock.admit(self._claim, *self._first_state(sending), by=self._part.ticket, heir_of=heir_of)
        self._part.admitted = holder is None
        return holder

    def admit_message(self, by: str, heir_of: str, delivery: str, *, redelivered: bool) -> Holder | Earlier | None:
        """At a worker, for a message whose sender did not take the lock."""
        state = self._first_state(self._part.mode != "period")
        answer = self._lock.admit_message(
            self._claim, *state, by=by, heir_of=heir_of, delivery=delivery, redelivered=redelivered
        )
        self._part.admitted = answer in (None, Earlier.ACCEPTED)
        return answer

    def settle_message(self, delivery: str) -> None:
        self._lock.settle_message(self._part.ticket, delivery)

    def _first_state(self, sending: bool) -> tuple[str, float]:
        self._provisional = sending and self._seconds > self._lease
        return ("sending", self._lease) if self._provisional else (self._state, self._seconds)

    def sent(self) -> None:
        if self._provisional:
            self._lock.sent(self._part.ticket, self._state, self._seconds)

    def withdraw(self) -> bool:
        """Free the lock of a call that was not sent. Return whether a duplicate holds its id."""
        return self._lock.withdraw(self._part.ticket)


class LockGuard:
    """The lock of a call that a worker has. ``wait`` tells how long it could stay in the broker, if handed back."""

    def __init__(self, store: Store, header: Header, wait: Callable[[], float]) -> None:
        assert header.lock is not None
        self._store, self._wait, mode = store, wait, header.lock.mode
        self._locks = mode == "finished" or (mode == "started" and not header.retries)
        self._held = TaskLease.create(store, header.lock.key, Claim(header.lock.ticket, header.id, header.task, mode))
        self.lease = self._held.lease

    def receive(self, *, fresh: bool = False) -> Refusal | None:
        self.lease.renewed = monotonic()
        if not self._held.receive(self._store, locks=self._locks, fresh=fresh):
            return Refusal.COMPLETED
        self._store.renewer.keep(self.lease)
        return None

    def begin(self, grant: Grant, *, rerun: bool) -> Refusal | None:
        answer = self._held.begin(self._store)
        if answer == "lost":  # an admitted call is never skipped, so it queues up for the lock again
            self._store.renewer.report_lost(self.lease)
            self.lease.token, self.lease.lost = new_token(), False
            return self.receive() or Refusal.WAIT
        if isinstance(answer, str):
            return Refusal.COMPLETED if answer == "completed" else Refusal.WAIT
        grant.add(self.lease, answer)
        if self._held.claim.mode == "finished":
            grant.finishers.append(self._held.finish)
        return None

    def end(self, ending: Ending) -> None:
        self._store.renewer.drop(self.lease)
        seconds = self._wait() if ending is Ending.AGAIN else self.lease.seconds
        self._held.end(self._store, ending.value, seconds)
