"""Prepares messages for a Redis broker without kombu, so that one script can both take a lock and publish."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from celery_lockable import runtime
from celery_lockable.compat.brokers import RedisLayout, list_entry
from celery_lockable.compat.types import App
from celery_lockable.limits.protocol import PublishOptions
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.store import Store
from celery_lockable.store.server import Server

_known: WeakKeyDictionary[App, tuple[Store, RedisQueues | None]] = WeakKeyDictionary()


class Push(NamedTuple):
    """One publish to a Redis broker: the key of the queue's list, and the entry to add to it."""

    key: str
    entry: str


class RedisQueues:
    """The queues of a Redis broker. It turns a message into the list entry that kombu would write."""

    def __init__(self, app: App, server: Server, *, holds_locks: bool) -> None:
        self.server, self._layout = server, RedisLayout(app)
        #: Whether the broker is the lock's Redis too: the same database of the same server, under the same login.
        self.holds_locks = holds_locks

    def push_for(self, message: StoredMessage, headers: Mapping[str, object]) -> Push | None:
        """Return the push for a message, or None if it goes through an exchange, whose bindings kombu must look up."""
        if message.exchange:
            return None
        queue, properties = message.routing_key, message.properties
        entry = list_entry(queue, message.body, (message.content_type, message.content_encoding), headers, properties)
        return Push(self._layout.list_for(queue, properties.get("priority")), entry)

    def push_for_call(self, message: StoredMessage, options: PublishOptions) -> Push | None:
        """As ``push_for``, for a message straight from Celery. None also if kombu must put off its queue's expiry."""
        if any(queue.expires or "x-expires" in (queue.queue_arguments or ()) for queue in options.get("declare") or ()):
            return None
        if (seconds := options.get("expiration")) is not None:
            message.properties["expiration"] = str(int(seconds * 1000))
        return self.push_for(message, options["headers"] | message.headers)


def redis_queues(app: App, store: Store) -> RedisQueues | None:
    """Return the broker's queues, or None unless the broker is one Redis, or Sentinel, behind kombu's transport."""
    if (known := _known.get(app)) is None or known[0] is not store:
        known = _known[app] = (store, _find(app, store))
    return known[1]


def _find(app: App, store: Store) -> RedisQueues | None:
    broker = app.connection_for_write()
    is_sentinel = broker.transport_cls == "sentinel"
    is_plain = broker.transport_cls in ("redis", "rediss") and len(broker.alt) <= 1
    unusual = {"body_encoding", "client"} & broker.transport_options.keys()
    if not (is_plain or is_sentinel) or unusual or app.conf.broker_read_url != app.conf.broker_write_url:
        return None
    server = runtime.broker_server(app)
    # A hash tag suggests a sharded Redis, where one script cannot reach keys with different tags.
    shares_a_slot = _hash_tag(store.keys.root) == _hash_tag(RedisLayout(app).prefix)
    return RedisQueues(app, server, holds_locks=shares_a_slot and server.is_same_as(store.server))


def _hash_tag(prefix: str) -> list[str]:
    return re.findall(r"\{(.*?)\}", prefix)[:1]
