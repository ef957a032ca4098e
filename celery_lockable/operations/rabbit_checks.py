"""Queue settings with which RabbitMQ would drop a guarded call or cut its worker off.

AMQP shows a client neither policies nor rabbitmq.conf, so only the app's own declarations are read. A policy may
make up for what they lack, which is why most findings are warnings.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from celery_lockable import runtime
from celery_lockable.compat.types import App, Task
from celery_lockable.operations import broker, guarded_queues
from celery_lockable.operations.finding import Finding

#: RabbitMQ's default, in seconds.
_CONSUMER_TIMEOUT = 1800

#: The arguments for which kombu's ``Queue`` also has a keyword.
_KEYWORDS = {
    "x-message-ttl": "message_ttl",
    "x-max-length": "max_length",
    "x-max-length-bytes": "max_length_bytes",
    "x-expires": "expires",
}


def findings(app: App, serial: Iterable[str]) -> Iterator[Finding]:
    if not broker.is_rabbitmq(app):
        return
    tasks, queues = guarded_queues.guarded_tasks(app), app.amqp.queues
    for name in sorted({*serial, *tasks}):
        queue = queues[name] if name in queues else queues.new_missing(name)
        keywords = {key: value for key, word in _KEYWORDS.items() if (value := getattr(queue, word)) is not None}
        arguments = (queue.queue_arguments or {}) | keywords
        risks = list(_drops(arguments, bool(app.conf.broker_transport_options.get("confirm_publish"))))
        if not queue.durable:
            risks.append("is not durable, so a restart of RabbitMQ drops its calls")
        if not runtime.settings_for(app).is_serial(name):
            risks += _timeouts(arguments, tasks.get(name, []))
        elif queue.auto_delete:
            loss = "so RabbitMQ deletes it, with its calls, whenever it changes hands; turn that off"
            yield Finding("fault", "broker", f"The serial queue {name!r} has auto_delete, {loss}")
        for risk in risks:
            yield Finding("warning", "broker", f"The queue {name!r} {risk}")


def _drops(arguments: Mapping[str, object], confirmed: bool) -> Iterator[str]:
    """Describe each way in which these queue arguments let RabbitMQ drop a call."""
    if "x-expires" in arguments:
        yield "has x-expires, so RabbitMQ deletes it, with its calls, if it goes that long without a worker"
    bound = next((name for name in ("x-max-length", "x-max-length-bytes") if name in arguments), None)
    refuses = str(arguments.get("x-overflow")).startswith("reject-publish")
    if bound and refuses and not confirmed:
        cure = "set confirm_publish in broker_transport_options, so that the caller gets an error"
        yield f"has {bound}, and RabbitMQ refuses calls in silence when it is full; {cure}"
    if "x-dead-letter-exchange" in arguments:
        return
    cure = "give it a dead-letter exchange, unless a policy already does"
    if bound and not refuses:
        yield f"has {bound}, so RabbitMQ drops its oldest calls when it is full; set x-overflow to reject-publish"
    if "x-message-ttl" in arguments:
        yield f"has x-message-ttl, so RabbitMQ drops a call that waits longer; {cure}"
    if arguments.get("x-queue-type") == "quorum" and (limit := arguments.get("x-delivery-limit")) != -1:
        count = "20 by default in RabbitMQ 4" if limit is None else limit
        yield f"is a quorum queue, which drops a call at its delivery limit ({count}); {cure}"


def _timeouts(arguments: Mapping[str, object], tasks: Iterable[Task]) -> Iterator[str]:
    """Describe each ``acks_late`` task that may outlast the queue's consumer timeout.

    Serial queues need no such check: their owner only loses its channel to the timeout, and opens another.
    """
    declared = arguments.get("x-consumer-timeout")
    seconds = declared / 1000 if isinstance(declared, int) else _CONSUMER_TIMEOUT
    for task in tasks:
        limit = task.time_limit or task.app.conf.task_time_limit
        if task.acks_late and (float(limit) > seconds if limit else declared):
            setting = "its x-consumer-timeout" if declared else "RabbitMQ's default consumer_timeout"
            yield (
                f"carries the acks_late task {task.name}, which may run longer than {setting} of {seconds:g} s. "
                "RabbitMQ then cuts the worker off; keep the timeout above the task's time_limit"
            )
