"""Which queues a message goes to, and what a redelivery from them looks like."""

from __future__ import annotations

from celery_lockable.compat.types import App, Message


def route_of(message: Message) -> tuple[str, str]:
    """The exchange and the routing key that it was sent with."""
    return message.delivery_info.get("exchange") or "", message.delivery_info.get("routing_key") or ""


def queues_of(app: App, exchange: str, routing_key: str) -> list[str]:
    """The queues that a message may reach, as far as this app knows."""
    if not exchange:
        return [routing_key]
    bound = [queue for queue in app.amqp.queues.values() if getattr(queue.exchange, "name", None) == exchange]
    return [queue.name for queue in [queue for queue in bound if queue.routing_key == routing_key] or bound]


def show_as_redelivered(app: App, message: Message, count: int) -> None:
    """A lane has sent a call again as a new message. Its task should see what the broker's redelivery would show."""
    message.delivery_info["redelivered"] = True
    known = [app.amqp.queues[name] for name in queues_of(app, *route_of(message)) if name in app.amqp.queues]
    if any((queue.queue_arguments or {}).get("x-queue-type") == "quorum" for queue in known):
        message.headers["x-delivery-count"] = count
