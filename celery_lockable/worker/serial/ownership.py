"""The thread that wins serial queues for this worker, and gives them up."""

from __future__ import annotations

import logging
from contextlib import suppress
from time import monotonic, sleep
from typing import Any

from celery.worker import state

from celery_lockable import signals
from celery_lockable.compat import shutdown
from celery_lockable.errors import LockableError
from celery_lockable.store import native
from celery_lockable.store.owners import Membership
from celery_lockable.store.server import REDIS_ERRORS
from celery_lockable.worker.dispatcher import Gate
from celery_lockable.worker.loop import Waker
from celery_lockable.worker.serial.plan import assign
from celery_lockable.worker.serial.runner import Desk
from celery_lockable.worker.serial.transport import SerialTransport

logger = logging.getLogger(__name__)

_TICK = 0.1
#: How long a message waits for a full pool before its queue is offered to others, and how long room must last.
_STALL = 0.25
#: How long a free queue is left to the worker that the plan names, which may be dead and still listed.
_PATIENCE = 0.5


class Ownership:
    def __init__(self, gate: Gate, feed: SerialTransport) -> None:
        self._gate, self._feed, self._store = gate, feed, gate.store
        self._membership = Membership(gate.store, gate.consumer.hostname)
        self._waker, self._subscription = Waker(), _Subscription(gate)
        self._desks: dict[str, Desk] = {}
        self._free_since: dict[str, float] = {}
        self._kept_until: dict[str, float] = {}
        self._full_at: float | None = None
        self._started = self._finishing = self._finished = False
        #: kombu's queues by name. Replaced, never changed, as two threads read it.
        self.wanted: dict[str, Any] = {}

    def start(self) -> None:
        if not self._started:
            self._started = True
            native.start_thread(self._run)

    def want(self, queues: dict[str, Any]) -> None:
        self.wanted = queues
        self._waker.wake()

    def finish(self) -> None:
        """Wait a little for the queues to be given up; otherwise the lease runs out."""
        self._finishing, deadline = True, monotonic() + 2
        self.want({})
        while self._started and not self._finished and monotonic() < deadline:
            sleep(0.01)

    def _run(self) -> None:
        failing = False
        while not (self._finishing and not self._desks and (failing or not self._membership.listed)):
            try:
                self._step(news=self._subscription.wait(self._waker, _TICK))
                failing = False
            except Exception as error:
                if not failing:
                    unexpected = not isinstance(error, LockableError)
                    logger.warning("Serial queues cannot change hands for now. %s", error, exc_info=unexpected)
                failing = True
        self._subscription.close()
        self._feed.stop()
        self._finished = True

    def _step(self, news: bool) -> None:
        membership, now = self._membership, monotonic()
        # Under solo, the loop hears of a shutdown only after its task.
        wanted = {} if shutdown.has_begun() or self._gate.hung else self.wanted
        stalled = self._stalled(now)
        if membership.renew_if_lost():
            self._give_up(set(self._desks))
        self._give_up({name for name, desk in self._desks.items() if name not in wanted or not desk.open})
        if not self._sync(wanted, set(), news) or (roster := membership.roster) is None:
            return
        plan = assign(roster.members, roster.paused, stalled)
        moving = {name for name in self._desks if plan.get(name) != membership.token}
        self._give_up({name for name in moving if name not in plan or now > self._kept_until.get(name, 0)})
        if not self._sync(wanted, claims := self._claims(plan, wanted, now), news=False):
            return
        for name in claims.intersection(membership.owns):
            self._desks[name] = Desk(
                self._gate, self._feed, wanted[name], membership.lease, membership.clock, self._waker.wake
            )
            self._announce(name, owned=True)

    def _sync(self, wanted: dict[str, Any], claims: set[str], news: bool) -> bool:
        running = {name: task for name, desk in self._desks.items() if (task := desk.running)}
        faults = {name: reason for name, desk in self._desks.items() if (reason := desk.fault.reason)}
        owns, full = claims | set(self._desks), self._full_at is not None
        return self._membership.sync(wanted, owns, full, running, news, faults)

    def _claims(self, plan: dict[str, str], wanted: dict[str, Any], now: float) -> set[str]:
        free = self._membership.free(plan.keys() & wanted.keys() - self._desks.keys())
        self._free_since = {name: self._free_since.get(name, now) for name in free}
        mine = {name for name in free if plan[name] == self._membership.token}
        overdue = {name for name in free - mine if now > self._free_since[name] + _PATIENCE}
        self._kept_until |= dict.fromkeys(overdue, now + self._store.settings.lease)
        return mine | overdue

    def _stalled(self, now: float) -> set[str]:
        """The queues that wait for room in the pool. Also keeps track of whether to tell others that it is full."""
        consumer = self._gate.consumer
        if len(state.active_requests) < (consumer.controller.max_concurrency or consumer.pool.limit):
            if self._full_at and now > self._full_at + _STALL:
                self._full_at = None
            return set()
        stalled = {name for name, desk in self._desks.items() if now > (desk.waiting_since or now) + _STALL}
        if stalled or self._full_at:
            self._full_at = now
        return stalled

    def _give_up(self, names: set[str]) -> None:
        for name in names:
            if self._desks[name].close():
                del self._desks[name]
                self._kept_until.pop(name, None)
                self._announce(name, owned=False)

    def _announce(self, name: str, *, owned: bool) -> None:
        logger.info("%s the serial queue %r", "Took" if owned else "Gave up", name)
        signals.owner_changed.send(sender=name, hostname=self._gate.consumer.hostname, owned=owned)


class _Subscription:
    """News that the roster has changed. Without it, the roster is read twice a second."""

    def __init__(self, gate: Gate) -> None:
        self._server, self._channel = gate.store.server, gate.store.keys.serial_channel
        self._connection: Any = None
        self._next_try = 0.0

    def wait(self, waker: Waker, seconds: float) -> bool:
        try:
            if self._connection is None:
                if monotonic() < self._next_try:
                    return waker.wait(seconds)
                self._next_try = monotonic() + 0.5
                self._connection = self._server.connect()
                self._connection.send_command("SUBSCRIBE", self._channel, check_health=False)
                self._connection.read_response()
                return True
            news = waker.wait(seconds, self._connection._sock)
            while news and self._connection.can_read(0):
                self._connection.read_response()
        except REDIS_ERRORS:
            self.close()
            return True
        return news

    def close(self) -> None:
        connection, self._connection = self._connection, None
        with suppress(AttributeError, *REDIS_ERRORS):
            connection.disconnect()
