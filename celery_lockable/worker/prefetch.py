"""Raises the worker's prefetch while guarded messages wait, so that plain messages are still fetched.

For each message that waits, the worker fetches one more, up to an allowance. A message beyond the allowance, or one
that has waited too long for RabbitMQ's ``consumer_timeout``, is published again at the back of its queue.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Protocol

from celery_lockable.background.loop import Loop
from celery_lockable.compat import requests
from celery_lockable.compat.consumer import Consumer
from celery_lockable.compat.pool import Pool

ALLOWANCE = 1000
#: A message that has yet to join its lane could lose its place at the back of a queue, so it is kept this many leases.
_LEASES_IF_ORDERED = 10
_RENEWAL_PAUSE = 0.005


class WaitingMessage(Protocol):
    """A message that waits in the worker: a ``Delivery`` or a ``TicketedMessage``."""

    @property
    def keeps_order(self) -> bool: ...

    def put_back(self, *, is_overdue: bool) -> None: ...


@dataclass
class _Raise:
    """When one message began to wait, and what lowers the prefetch again, if it was raised for that message."""

    since: float
    lower: Callable[[], None] | None = None


class Prefetch:
    """Tracks the waiting messages, and raises the prefetch by one for each. Use it from the loop."""

    def __init__(self, consumer: Consumer, pool: Pool, loop: Loop, lease: float) -> None:
        self._consumer, self._pool, self._loop, self._lease = consumer, pool, loop, lease
        self._waits: dict[WaitingMessage, _Raise] = {}
        self._raised = self._raised_in_window = 0

    @property
    def has_room(self) -> bool:
        return self._raised < ALLOWANCE

    def raise_for(self, waiter: WaitingMessage) -> bool:
        """Fetch one more message while ``waiter`` waits. Return False if the allowance is used up."""
        wait = self._waits.setdefault(waiter, _Raise(monotonic()))
        if wait.lower is None and self.has_room:
            self._raised += 1
            wait.lower = self._raise()
        return wait.lower is not None

    def lower_for(self, waiter: WaitingMessage) -> None:
        if (wait := self._waits.pop(waiter, None)) and wait.lower:
            self._raised -= 1
            wait.lower()

    def tick(self) -> None:
        """Republish messages that are overdue or beyond the allowance.

        If one that is bound for a lane is overdue, republish all such messages, to keep their order.
        """
        self._renew_window()
        now = monotonic()
        longest = self._lease if self._consumer.broker_type == "amqp" else float("inf")  # see consumer_timeout
        waits = list(self._waits.items())
        ordered_are_overdue = any(now > it.since + longest * _LEASES_IF_ORDERED for who, it in waits if who.keeps_order)
        for waiter, wait in waits:
            is_overdue = ordered_are_overdue if waiter.keeps_order else now > wait.since + longest
            if waiter in self._waits and (is_overdue or not self.raise_for(waiter)):
                waiter.put_back(is_overdue=is_overdue)

    def _raise(self) -> Callable[[], None]:
        if not self._consumer.has_fixed_window:
            return self._consumer.raise_prefetch()
        self._raised_in_window += 1
        if self._raised_in_window == self._consumer.window:
            self._loop.post(self._renew_window)
        elif self._raised_in_window == 1:
            self._loop.later(_RENEWAL_PAUSE, self._renew_window)
        return lambda: None

    def _renew_window(self) -> None:
        """Renew a fixed prefetch window, unless the worker has enough work: a new one brings a whole prefetch."""
        if not (self._raised_in_window and self._consumer.is_open):
            return
        in_hand = self._consumer.count_rate_limited() + len(requests.in_the_pool())
        if not self._pool.is_full() and in_hand < self._consumer.window:
            self._raised_in_window = 0
            if self._raised:
                self._consumer.renew_window()
