"""A broker. It gives each worker up to its prefetch, and delivers again what a worker has not acknowledged."""

import json
from collections import defaultdict, deque
from functools import partial

from celery_lockable.compat.messages import LocalMessage
from celery_lockable.model.header import HEADER


class Broker:
    """It also stands in for kombu's producer. Whatever the exchange, the routing key names the queue."""

    def __init__(self, world):
        self._world, self.queues, self.on_their_way = world, defaultdict(deque), 0
        #: By worker, the messages that it has not acknowledged.
        self.held = defaultdict(dict)

    @property
    def is_empty(self):
        return not (self.on_their_way or any(self.queues.values()) or any(self.held.values()))

    def publish(self, body, *, routing_key, headers, exchange="", priority=0, **_):
        world, delays = self._world, [0]
        header = json.loads(headers.get(HEADER, "{}"))
        has_ticket = "ticket" in header.get("call", {})
        if (has_ticket or "lock" in header) and world.strikes("broker", 0.3):
            # A message without a ticket is the only copy of its call, so nothing could make up for its loss.
            delays = world.random.choice([[0, 0], [0, 1], [0, 4], [0.5], [4], *[[]] * has_ticket])
            world.fault(f"the broker delivers {headers['id']} after {delays} s", max(delays, default=0))
            world.checks.has_lost_a_message |= not delays
        for delay in delays:
            self._put_later(delay, (exchange, routing_key, body, dict(headers), priority, False), self._append)

    def _append(self, stored):
        self.queues[stored[1]].append(stored)

    def _put_back(self, stored):
        self.queues[stored[1]].appendleft((*stored[:-1], True))

    def _put_later(self, seconds, stored, put):
        def arrive():
            self.on_their_way -= 1
            put(stored)
            self.deliver()

        self.on_their_way += 1
        self._world.clock.later(seconds, arrive)

    def take_back_from(self, worker):
        seconds = self._world.seconds_to_redeliver()
        for stored in reversed(self.held.pop(worker, {}).values()):
            self._put_later(seconds, stored, self._put_back)

    def deliver(self):
        world = self._world
        for name, queue in self.queues.items():
            while queue and (workers := [it for it in world.workers if it.takes_a_message_from(name)]):
                worker = world.random.choice(workers)
                exchange, _, body, headers, priority, is_redelivered = stored = queue.popleft()
                message = LocalMessage(
                    partial(self._settle, worker),
                    body=body if isinstance(body, bytes) else json.dumps(body).encode(),
                    content_type="application/json",
                    content_encoding="utf-8",
                    headers=dict(headers),
                    properties={"priority": priority},
                    delivery_info={"exchange": exchange, "routing_key": name, "redelivered": is_redelivered},
                )
                self.held[worker][message] = stored
                worker.later(0.0005, partial(worker.on_the_loop, worker.receive, message))

    def _settle(self, worker, message, outcome):
        stored = self.held[worker].pop(message, None)
        if stored and outcome == "REQUEUED":
            self._put_back(stored)
        self.deliver()
