"""Shares out the pool's free slots, so that neither the broker's backlog nor Redis's keeps the other waiting.

While calls wait in Redis for this worker's queues, a received request stays here until it has a slot. A free slot
goes to whichever kind has fewer tasks running, and between equals to each kind in turn. Priority counts first.

While a slow Redis holds the worker up, guarded work keeps its slots idle most of the time. Plain requests then pass it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import islice
from time import monotonic
from typing import NamedTuple

from celery_lockable.compat.types import Message
from celery_lockable.model.header import CallPart
from celery_lockable.model.routes import LEAST_URGENT, band_of
from celery_lockable.scheduled_calls.started import Started
from celery_lockable.worker.publisher import settle
from celery_lockable.worker.worker import Worker

#: The longest that a slot is kept free for a call whose rate is about to let it start.
_LONGEST_HOLD = 0.25


class QueuedRequest(NamedTuple):
    """One of Celery's requests, and its priority."""

    raw: Hashable
    band: int


class TicketedMessage:
    """The message of a call that the scheduler has. Celery hears of it only if it turns out to start that call."""

    keeps_order = False

    def __init__(self, worker: Worker, message: Message, call: CallPart) -> None:
        self._worker, self.message, self.call = worker, message, call
        self.queue = worker.consumer.queue_of(message)
        self.band = band_of(worker.app, self.queue, message.properties.get("priority"))
        self.is_held, self._stop_counting = True, worker.consumer.count_as_reserved()

    def wait_outside_the_prefetch(self) -> None:
        self._stop_counting()
        if self.is_held and not self._worker.prefetch.raise_for(self):
            self.put_back(is_overdue=False)

    def let_the_worker_fetch_on(self) -> None:
        """While Redis is slow, have the worker fetch one more message, as this one must wait.

        Once the allowance is used up, do nothing. Putting the message back, as in an outage, would cost it its place.
        """
        if self._worker.prefetch.has_room:
            self.wait_outside_the_prefetch()

    def put_back(self, *, is_overdue: bool) -> None:
        """Republish the message at the back of its queue. It is the call's backup in case Redis comes back empty."""
        self.forget()
        work = self._worker.publisher.publish_again(self.message, self.queue)
        self._worker.conversations.run(work, lambda _: settle(self.message.ack), retry_in_outage=False)

    def forget(self) -> None:
        self.is_held = False
        self._stop_counting()
        self._worker.prefetch.lower_for(self)


@dataclass
class Share:
    """Who gets the free slots: these requests, these messages of scheduled calls, and so many calls from Redis."""

    requests: list[QueuedRequest] = field(default_factory=list)
    messages: list[TicketedMessage] = field(default_factory=list)
    calls: int = 0
    least_urgent: int = LEAST_URGENT
    #: The slots that no request has got.
    free: int = 0


class Turns:
    """The queue for pool slots, and a count of who has them. No I/O. Use it from the loop, except :meth:`leave`."""

    def __init__(self, size: Callable[[], int], is_plain: Callable[[Hashable], bool]) -> None:
        self._size, self._is_plain = size, is_plain
        self.queue: deque[QueuedRequest | TicketedMessage] = deque()
        #: The requests that the pool has, each with the time at which the pool got it.
        self.requests: dict[Hashable, float] = {}
        #: Those of the requests that have passed guarded work.
        self._passed: set[Hashable] = set()
        self.calls: set[Started] = set()
        #: The slots that are kept for a step that is on its way.
        self.asked = 0
        self._was_calls_turn = self._was_plain_last = False
        self._usual_run = 0.0

    def leave(self, request: Hashable) -> None:
        self._passed.discard(request)
        if (began := self.requests.pop(request, None)) is not None:
            self._usual_run = 0.75 * self._usual_run + 0.25 * (monotonic() - began)

    def count_free(self) -> int:
        return self._size() - len(self.requests) - self.asked - sum(call.needs_its_pool_slot for call in self.calls)

    def share_out(
        self, ready_band: int | None, ready_in: float | None, *, can_ask: bool, is_held_up: bool = False
    ) -> Share:
        """Decide who gets each free slot.

        ``ready_band`` is the priority of a call that may be ready, or None. ``ready_in`` is the seconds until a rate
        lets one start. Unless the worker ``can_ask`` Redis now, the slots for scheduled calls are only kept free.
        """
        share = Share(free=self.count_free())
        if is_held_up:
            self._let_plain_requests_pass(share, LEAST_URGENT if ready_band is None else ready_band)
        taken = sum(call.is_taken for call in self.calls)
        calls, others = taken + self.asked, len(self.requests) + len(self.calls) - taken
        # A plain task that got the slot would probably still be running when the rate's next call is due.
        holds_one = ready_band is None and ready_in is not None and ready_in < min(self._usual_run, _LONGEST_HOLD)
        for _ in range(share.free):
            first = self._first()
            # Requests that have passed guarded work do not use up its share.
            rivals = others - (len(self._passed) if first and not self._is_plain_request(first) else 0)
            is_calls_turn = calls < rivals or (calls == rivals and not self._was_calls_turn)
            if ready_band is not None and first is not None and ready_band != first.band:
                is_calls_turn = ready_band < first.band
            if ready_band is not None and (first is None or is_calls_turn):
                share.calls, calls = share.calls + can_ask, calls + 1
                share.least_urgent = first.band if first else share.least_urgent
                self._was_calls_turn |= can_ask
                self._was_plain_last &= not can_ask
            elif holds_one and is_calls_turn:
                holds_one, calls = False, calls + 1
            elif first is None or not (can_ask or isinstance(first, QueuedRequest)):
                break
            else:
                self._give(self.queue.popleft(), share)
                others, self._was_calls_turn = others + 1, False
        return share

    def _first(self) -> QueuedRequest | TicketedMessage | None:
        """The first in the queue, once the messages that have gone back to the broker are dropped."""
        while self.queue and not (isinstance(first := self.queue[0], QueuedRequest) or first.is_held):
            self.queue.popleft()
        return self.queue[0] if self.queue else None

    def _let_plain_requests_pass(self, share: Share, ready_band: int) -> None:
        """Give plain requests half of the pool, though its slots are kept for guarded work that waits for Redis.

        The other half is not lent, or guarded calls could always find their slots taken. A pool of one takes turns.
        """
        room = self._size() // 2 or (share.free > 0 and not self._was_plain_last)
        room -= sum(map(self._is_plain, list(self.requests)))
        least_urgent = min(ready_band, first.band) if (first := self._first()) else ready_band
        passing = (each for each in self.queue.copy() if self._is_plain_request(each) and each.band <= least_urgent)
        for request in list(islice(passing, max(room, 0))):
            self.queue.remove(request)
            self._give(request, share)
        self._passed.update(request.raw for request in share.requests)

    def _is_plain_request(self, queued: QueuedRequest | TicketedMessage) -> bool:
        return isinstance(queued, QueuedRequest) and self._is_plain(queued.raw)

    def _give(self, queued: QueuedRequest | TicketedMessage, share: Share) -> None:
        self._was_plain_last = self._is_plain_request(queued)
        if isinstance(queued, QueuedRequest):
            self.requests[queued.raw] = monotonic()
            share.requests.append(queued)
            share.free -= 1
        else:
            share.messages.append(queued)

    def let_requests_pass(self) -> Share:
        """Empty the queue, so that a silent Redis keeps no slot from a plain task. The pool queues what has no room."""
        share = Share()
        while self.queue:
            self._give(self.queue.popleft(), share)
        return share
