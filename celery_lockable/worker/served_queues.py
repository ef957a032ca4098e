"""The scheduler's names for the queues that this worker serves."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from celery_lockable.compat.consumer import Consumer


class ServedQueues:
    """This worker's queues, each named "<broker>/<queue>".

    One broker can have several URLs, so a worker adopts each broker name that reaches it.
    """

    def __init__(self, consumer: Consumer, broker: str, serial_queues: Callable[[], Collection[str]]) -> None:
        self.broker, self._consumer, self._serial_queues = broker, consumer, serial_queues
        self.brokers = [broker]
        #: The queues that have calls in Redis, as far as this worker has heard.
        self.in_use: set[str] = set()

    def adopt(self, brokers: Iterable[str]) -> bool:
        """Accept these as names of this worker's broker. Return whether any is new."""
        new = [name for name in brokers if name and name not in self.brokers]
        self.brokers += new
        return bool(new)

    @property
    def own_names(self) -> list[str]:
        """The queues' names in the broker."""
        return [*self._consumer.queue_names, *self._serial_queues()]

    def all_names(self) -> list[str]:
        return [*self.brokers, *(f"{broker}/{queue}" for broker in self.brokers for queue in self.own_names)]

    def to_take_from(self) -> list[str]:
        """The queues whose calls may be taken from Redis. A serial queue runs only what it reads from the broker."""
        return [name for name in self.in_use if self._consumer.consumes(name.partition("/")[2])]
