"""Shares out the pool's free slots, so that neither the broker's backlog nor Redis's keeps the other waiting.

While calls wait in Redis for this worker's queues, a received request stays here until it has a slot. A free slot
goes to whichever kind has fewer tasks running, and between equals to each kind in turn. Priority counts first.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from time import monotonic
from typing import Generic, NamedTuple, Protocol, TypeVar

from celery_lockable.model.routes import LEAST_URGENT

#: The longest that a slot is kept free for a call whose rate is about to let it start.
_LONGEST_HOLD = 0.25


class Queued(Protocol):
    """Something from the broker that needs a pool slot."""

    @property
    def band(self) -> int: ...


class Running(Protocol):
    """A call that the scheduler has started."""

    is_taken: bool

    @property
    def needs_its_pool_slot(self) -> bool: ...


class Request(NamedTuple):
    """One of Celery's requests. ``start`` gives it to the pool."""

    raw: Hashable
    band: int
    start: Callable[[], object]


Q = TypeVar("Q", bound=Queued)


@dataclass
class Share(Generic[Q]):
    """Who gets the free slots: these requests, these messages of scheduled calls, and so many calls from Redis."""

    requests: list[Request] = field(default_factory=list)
    messages: list[Q] = field(default_factory=list)
    calls: int = 0
    least_urgent: int = LEAST_URGENT
    #: The slots that no request has got.
    free: int = 0


class Turns(Generic[Q]):
    """The queue for pool slots, and a count of who has them. No I/O. Use it from the loop, except :meth:`leave`."""

    def __init__(self, size: Callable[[], int]) -> None:
        self._size = size
        self.queue: deque[Request | Q] = deque()
        #: The requests that the pool has, each with the time at which the pool got it.
        self.requests: dict[Hashable, float] = {}
        self.calls: set[Running] = set()
        #: The slots that are kept for a step that is on its way.
        self.asked = 0
        self._was_calls_turn, self._usual_run = False, 0.0

    def leave(self, request: Hashable) -> None:
        if (began := self.requests.pop(request, None)) is not None:
            self._usual_run = 0.75 * self._usual_run + 0.25 * (monotonic() - began)

    def count_free(self) -> int:
        return self._size() - len(self.requests) - self.asked - sum(call.needs_its_pool_slot for call in self.calls)

    def share_out(self, ready_band: int | None, ready_in: float | None, *, can_ask: bool) -> Share[Q]:
        """Decide who gets each free slot.

        ``ready_band`` is the priority of a call that may be ready, or None. ``ready_in`` is the seconds until a rate
        lets one start. Unless the worker ``can_ask`` Redis now, the slots for scheduled calls are only kept free.
        """
        share: Share[Q] = Share(free=self.count_free())
        taken = sum(call.is_taken for call in self.calls)
        calls, others = taken + self.asked, len(self.requests) + len(self.calls) - taken
        # A plain task that got the slot would probably still be running when the rate's next call is due.
        holds_one = ready_band is None and ready_in is not None and ready_in < min(self._usual_run, _LONGEST_HOLD)
        for _ in range(share.free):
            first = self.queue[0] if self.queue else None
            is_calls_turn = calls < others or (calls == others and not self._was_calls_turn)
            if ready_band is not None and first is not None and ready_band != first.band:
                is_calls_turn = ready_band < first.band
            if ready_band is not None and (first is None or is_calls_turn):
                share.calls, calls = share.calls + can_ask, calls + 1
                share.least_urgent = first.band if first else share.least_urgent
                self._was_calls_turn |= can_ask
            elif holds_one and is_calls_turn:
                holds_one, calls = False, calls + 1
            elif first is None or not (can_ask or isinstance(first, Request)):
                break
            else:
                self._give(self.queue.popleft(), share)
                others, self._was_calls_turn = others + 1, False
        return share

    def _give(self, queued: Request | Q, share: Share[Q]) -> None:
        if isinstance(queued, Request):
            self.requests[queued.raw] = monotonic()
            share.requests.append(queued)
            share.free -= 1
        else:
            share.messages.append(queued)

    def let_requests_pass(self) -> Share[Q]:
        """Empty the queue, so that a silent Redis keeps no slot from a plain task. The pool queues what has no room."""
        share: Share[Q] = Share()
        while self.queue:
            self._give(self.queue.popleft(), share)
        return share
