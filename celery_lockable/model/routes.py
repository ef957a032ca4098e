"""Which broker and which queue a call belongs to, and how urgent it is there."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

from kombu import Queue

from celery_lockable import runtime
from celery_lockable.compat.types import App, Message, Task

#: Bands of priority go from 0, the most urgent, to this.
LEAST_URGENT = 17

#: Celery's native delayed delivery sends a call to this exchange, with its delay in front of its routing key.
_DELAY_EXCHANGE, _DELAY = "celery_delayed_27", re.compile(r"^(?:[01]\.){28}")


class Broker(NamedTuple):
    """What this package needs to know of an app's broker."""

    #: The same in every process that reaches the broker by the same address. It holds no password.
    name: str
    #: "amqp", "redis", "sqs" and so on.
    kind: str
    priority_steps: tuple[int, ...]


_brokers: WeakKeyDictionary[App, tuple[object, Broker]] = WeakKeyDictionary()


def broker_of(app: App) -> Broker:
    if (known := _brokers.get(app)) is None or known[0] != app.conf.broker_write_url:
        broker = app.connection_for_write()
        options, kind = broker.transport_options, broker.transport.driver_type
        extras = [options.get(name) for name in ("global_keyprefix", "master_name", "queue_name_prefix", "region")]
        port, path = broker.port or broker.transport.default_port, str(broker.virtual_host or "").strip("/")
        address = repr([kind, broker.hostname, port, path or ("0" if kind == "redis" else ""), *extras])
        name = hashlib.md5(address.encode(), usedforsecurity=False).hexdigest()[:8]
        steps = tuple(options.get("priority_steps") or (0, 3, 6, 9))
        known = _brokers[app] = (app.conf.broker_write_url, Broker(name, kind, steps))
    return known[1]


def route_of(message: Message) -> tuple[str, str]:
    """The exchange and the routing key that the message was sent with."""
    return message.delivery_info.get("exchange") or "", message.delivery_info.get("routing_key") or ""


def without_delay(app: App, exchange: str, routing_key: str) -> tuple[str, str]:
    """Return the route that reaches the same queue at once, so that a stored call does not wait its countdown twice."""
    if exchange != _DELAY_EXCHANGE:
        return exchange, routing_key
    routing_key = _DELAY.sub("", routing_key)
    found = {name for queue in app.amqp.queues.values() for name, key, _ in _bindings(queue) if key == routing_key}
    return (found.pop(), routing_key) if len(found) == 1 else (exchange, "0." * 28 + routing_key)


def certain_queue(app: App, exchange: str, routing_key: str) -> str | None:
    """The one queue that this route leads to, if it is the default exchange's or the app declares it."""
    if not exchange:
        return routing_key
    found = set()
    for queue in app.amqp.queues.values():
        for name, key, kind in _bindings(queue):
            if name == exchange and (kind not in ("direct", "topic") or (kind == "topic" and {*"*#"} & {*key})):
                return None
            if (name, key) == (exchange, routing_key):
                found.add(str(queue.name))
    return found.pop() if len(found) == 1 else None


def _bindings(queue: Queue) -> list[tuple[str, str, str]]:
    """Return the exchange, the routing key and the type of exchange for each of the queue's bindings."""
    return [
        (it.exchange.name, it.routing_key or "", it.exchange.type) for it in queue.bindings or [queue] if it.exchange
    ]


def band_of(app: App, queue: str | None, priority: object, broker: Broker | None = None) -> int:
    """Celery's ``priority`` as the broker would count it, from 0 for the most urgent. ``broker`` is the app's."""
    broker, number = broker or broker_of(app), 0
    with suppress(TypeError, ValueError):
        number = max(int(str(priority)), 0) if priority else 0
    if broker.kind == "redis":
        return max((step for step in broker.priority_steps if step <= min(number, 9)), default=0)
    if broker.kind != "amqp":
        return 0
    known = app.amqp.queues.get(queue) if number and queue in app.amqp.queues else None
    arguments = (known and known.queue_arguments) or {}
    if arguments.get("x-queue-type") == "quorum":
        return LEAST_URGENT - (number >= 5)
    highest = arguments.get("x-max-priority") or (known and known.max_priority) or 0
    return LEAST_URGENT - min(number, highest, LEAST_URGENT)


def show_as_redelivered(app: App, message: Message, queue: str, count: int) -> None:
    """Make a message look as the broker's redelivery would, for a call that runs again from its stored message."""
    message.delivery_info["redelivered"] = True
    if queue in app.amqp.queues and (app.amqp.queues[queue].queue_arguments or {}).get("x-queue-type") == "quorum":
        message.headers["x-delivery-count"] = count


def queue_for(task: Task, args: Sequence[object], options: Mapping[str, object]) -> str:
    """The name of the queue that a call would be sent to.

    Celery's own ``Router.route`` would add a missing queue to the app, and a worker would then consume from it.
    """
    queue = options.get("queue") or getattr(task, "queue", None)
    if not queue:
        route = task.app.amqp.router.lookup_route(task.name, args, {}, dict(options), task)
        queue = route.get("queue") if isinstance(route, Mapping) else route
    return str(getattr(queue, "name", queue) or task.app.conf.task_default_queue)


def serial_queue_of(task: Task, args: Sequence[object], options: Mapping[str, object]) -> str | None:
    """The name of the call's queue, if that queue is serial."""
    settings = runtime.settings_for(task.app)
    return name if settings.serial_queues and settings.is_serial(name := queue_for(task, args, options)) else None
