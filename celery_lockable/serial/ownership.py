"""The thread that wins serial queues for this worker, and gives them up."""

from __future__ import annotations

import logging
from collections.abc import Callable
from time import monotonic, sleep

from kombu import Queue

from celery_lockable import signals, threads
from celery_lockable.errors import LockableError
from celery_lockable.serial.owned_queue import OwnedSerialQueue
from celery_lockable.serial.owners import Membership
from celery_lockable.serial.plan import assign
from celery_lockable.serial.roster_news import RosterNews
from celery_lockable.store import Store
from celery_lockable.threads import Waker

logger = logging.getLogger(__name__)

_TICK = 0.1
#: How long a message waits for a full pool before its queue is offered to others, and how long room must last.
_STALL = 0.25
#: How long a free queue is left to the worker that the plan names, which may be dead and still listed.
_PATIENCE = 0.5


class Ownership:
    """Keeps this worker's entry in the roster up to date, and opens and closes queues to follow the plan."""

    def __init__(
        self,
        store: Store,
        hostname: str,
        *,
        open_queue: Callable[[Queue, Membership, Callable[[], None]], OwnedSerialQueue],
        can_serve: Callable[[], bool],
        is_pool_full: Callable[[], bool],
        on_finish: Callable[[], None],
    ) -> None:
        self._store, self._hostname, self._membership = store, hostname, Membership(store, hostname)
        self._open_queue, self._can_serve, self._is_pool_full = open_queue, can_serve, is_pool_full
        self._waker, self._news, self._on_finish = Waker(), RosterNews(store), on_finish
        self._owned: dict[str, OwnedSerialQueue] = {}
        self._free_since: dict[str, float] = {}
        self._kept_until: dict[str, float] = {}
        #: Whether other workers are told that the pool is full, and since when every look has found room in it.
        self._says_full = False
        self._room_since: float | None = None
        self._started = self._finishing = self._finished = False
        #: kombu's queues by name. Replaced, never changed, as two threads read it.
        self.wanted: dict[str, Queue] = {}

    def start(self) -> None:
        if not self._started:
            self._started = True
            threads.start(threads.Role.SERIAL_OWNER, self._run)

    def want(self, queues: dict[str, Queue]) -> None:
        self.wanted = queues
        self._waker.wake()

    def finish(self) -> None:
        """Give up every queue, waiting two seconds at most. A queue that is still owned is freed as the lease ends."""
        self._finishing, deadline = True, monotonic() + 2
        self.want({})
        while self._started and not self._finished and monotonic() < deadline:
            sleep(0.01)

    def _run(self) -> None:
        failing = False
        while not (self._finishing and not self._owned and (failing or not self._membership.listed)):
            try:
                self._keep_to_the_plan(news=self._news.wait(self._waker, _TICK))
                failing = False
            except Exception as error:
                if not failing:
                    unexpected = not isinstance(error, LockableError)
                    logger.warning("Serial queues cannot change hands for now. %s", error, exc_info=unexpected)
                failing = True
        self._news.close()
        self._on_finish()
        self._finished = True

    def _keep_to_the_plan(self, news: bool) -> None:
        """Read the roster, give up the queues that should move, and claim those that should come here."""
        membership, now = self._membership, monotonic()
        wanted = self.wanted if self._can_serve() else {}
        stalled = self._stalled(now)
        if membership.replace_lease_if_lost():
            self._give_up(set(self._owned))
        self._give_up({name for name, owned in self._owned.items() if name not in wanted or not owned.is_open})
        if not self._sync(wanted, set(), news) or (roster := membership.roster) is None:
            return
        plan = assign(roster.members, roster.paused, stalled)
        moving = {name for name in self._owned if plan.get(name) != membership.token}
        self._give_up({name for name in moving if name not in plan or now > self._kept_until.get(name, 0)})
        if not self._sync(wanted, claims := self._claims(plan, wanted, now), news=False):
            return
        for name in claims.intersection(membership.owns):
            self._owned[name] = self._open_queue(wanted[name], membership, self._waker.wake)
            self._announce(name, owned=True)

    def _sync(self, wanted: dict[str, Queue], claims: set[str], news: bool) -> bool:
        running = {name: task for name, owned in self._owned.items() if (task := owned.running)}
        faults = {name: reason for name, owned in self._owned.items() if (reason := owned.fault.reason)}
        return self._membership.sync(wanted, claims | set(self._owned), self._says_full, running, news, faults)

    def _claims(self, plan: dict[str, str], wanted: dict[str, Queue], now: float) -> set[str]:
        """The free queues to ask for: those planned for this worker, and those that another was slow to take."""
        free = self._membership.free(plan.keys() & wanted.keys() - self._owned.keys())
        self._free_since = {name: self._free_since.get(name, now) for name in free}
        mine = {name for name in free if plan[name] == self._membership.token}
        overdue = {name for name in free - mine if now > self._free_since[name] + _PATIENCE}
        self._kept_until |= dict.fromkeys(overdue, now + self._store.settings.lease)
        return mine | overdue

    def _stalled(self, now: float) -> set[str]:
        """Return the queues that wait for room in the pool. Also note whether to tell others that the pool is full."""
        if not self._is_pool_full():
            self._room_since = self._room_since or now  # one look may fall between two tasks, however late it comes
            self._says_full &= now < self._room_since + _STALL
            return set()
        stalled = {name for name, owned in self._owned.items() if now > (owned.waiting_since or now) + _STALL}
        self._says_full, self._room_since = self._says_full or bool(stalled), None
        return stalled

    def _give_up(self, names: set[str]) -> None:
        for name in names:
            if self._owned[name].close():
                del self._owned[name]
                self._kept_until.pop(name, None)
                self._announce(name, owned=False)

    def _announce(self, name: str, *, owned: bool) -> None:
        logger.info("%s the serial queue %r", "Took" if owned else "Gave up", name)
        signals.owner_changed.send(sender=name, hostname=self._hostname, owned=owned)
