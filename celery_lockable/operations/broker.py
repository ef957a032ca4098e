"""Asks the broker about its queues and their consumers. Nothing here waits for a broker that is down."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from kombu import Connection

from celery_lockable import runtime
from celery_lockable.compat.types import App, Task
from celery_lockable.errors import ConfigurationError, LockableError
from celery_lockable.model.routes import queue_for
from celery_lockable.model.task_class import guards_itself, is_lockable
from celery_lockable.serial.redis_transport import BrokerKeys
from celery_lockable.serial.saved import SavedMessages
from celery_lockable.store.clients import TIMEOUT
from celery_lockable.store.failures import describe
from celery_lockable.store.scan import scan

#: These come from a mistake in code. Any other error is the broker's, as each transport has errors of its own.
_BUGS = (AssertionError, AttributeError, LookupError, NameError, TypeError)
#: How Redis and RabbitMQ refuse a login.
_REFUSED_LOGIN = re.compile("(?i)invalid (username-)?password|authentication required|ACCESS_REFUSED - Login")


class Served(NamedTuple):
    """The queues that have consumers, as far as the broker and the workers tell."""

    queues: set[str]  #: those known to have a consumer
    complete: bool  #: False if some worker did not answer


class QueuedCall(NamedTuple):
    """One message in a queue of the broker."""

    position: int  #: 1 is next
    task_name: str
    task_id: str


def guarded_tasks(app: App) -> dict[str, list[Task]]:
    """Return the tasks whose class asks for a guard, by the name of their usual queue."""
    tasks: dict[str, list[Task]] = {}
    for _, task in sorted(app.tasks.items()):
        if is_lockable(task) and guards_itself(task):
            with suppress(Exception):  # a router may need the arguments of a real call
                tasks.setdefault(queue_for(task, (), {}), []).append(task)
    return tasks


def reach(app: App) -> None:
    """Raise if the broker is unavailable."""
    with _broker(app) as broker:
        _connect(broker)


def is_rabbitmq(app: App) -> bool:
    with suppress(LockableError), _broker(app) as broker:
        return bool(broker.transport.driver_type == "amqp")
    return False


def served(app: App, queues: Collection[str], timeout: float) -> Served | None:
    """Find out whether ``queues`` have consumers. Others may be listed too. None means that the broker cannot tell."""
    with _broker(app) as broker:
        if broker.transport.driver_type == "amqp":
            _connect(broker)
            return Served(
                {queue for queue in {*queues, app.conf.task_default_queue} if _declared(broker, queue)[1]}, True
            )
        if broker.transport.driver_type != "redis" or not app.conf.worker_enable_remote_control:
            return None
        answers = _active_queues(app, broker, timeout)
        # Each worker binds a mailbox for remote control. One that did not answer is busy, or was killed.
        mailbox = app.control.mailbox
        bound = {binding[-1] for binding in broker.default_channel.get_table(mailbox.exchange.name)}
        silent = bound - {mailbox.get_queue(host).name for host, _ in answers}
        return Served({queue for _, names in answers for queue in names}, not silent)


def backlogs(app: App, known: Collection[str]) -> dict[str, int]:
    """Count the waiting messages of each known queue and, on Redis, of any other that a glob makes serial."""
    with _broker(app) as broker:
        if broker.transport.driver_type == "redis":
            return _redis_backlogs(app, known)
        _connect(broker)
        counts = {queue: _declared(broker, queue)[0] for queue in known}
    return {queue: count + SavedMessages(runtime.store_for(app), queue).count() for queue, count in counts.items()}


def queued_calls(app: App, queue: str, offset: int, limit: int) -> list[QueuedCall] | None:
    """List some of a queue's messages, in order, or return None unless the broker is Redis.

    Other brokers show a message only by delivering it. Those that the owner has set aside until their ETA are left out.
    """
    with _broker(app) as broker:
        if broker.transport.driver_type != "redis":
            return None
        server, lists = runtime.broker_server(app), BrokerKeys(app).lists(queue)
        messages: list[bytes] = []
        skip = offset
        for key, length in zip(lists, server.execute(*(("LLEN", key) for key in lists)), strict=True):
            if skip < length and (wanted := limit - len(messages)):
                messages += reversed(server.execute(("LRANGE", key, -skip - wanted, -skip - 1))[0])
            skip = max(skip - length, 0)
    return [QueuedCall(position, *_task_and_id(it)) for position, it in enumerate(messages, offset + 1)]


def _task_and_id(message: bytes) -> tuple[str, str]:
    """Read a message's task name and id. Both are empty for Celery's first protocol, and for what is no message."""
    with suppress(ValueError, LookupError, TypeError):
        headers = json.loads(message)["headers"]
        return str(headers["task"]), str(headers["id"])
    return "", ""


def consumers(app: App, timeout: float) -> Counter[tuple[str, str]]:
    """Count the workers of each name that say they consume each queue. ``inspect`` would merge those of one name."""
    with _broker(app) as broker:
        return Counter((host, queue) for host, queues in _active_queues(app, broker, timeout) for queue in queues)


def generations(app: App, timeout: float) -> list[tuple[str, int]]:
    """List each worker that answers, with its generation. That is 1 for version 0.1, or if the package is missing."""
    with _broker(app) as broker:
        if broker.transport.driver_type not in ("amqp", "redis"):
            return []
        answers = _ask_workers(app, broker, "stats", timeout)
    return [(host, stats.get("lockable", {}).get("generation", 1)) for host, stats in answers if "pid" in stats]


def _active_queues(app: App, broker: Connection, timeout: float) -> list[tuple[str, list[str]]]:
    answers = _ask_workers(app, broker, "active_queues", timeout)
    return [(host, [queue["name"] for queue in queues]) for host, queues in answers if isinstance(queues, list)]


def _ask_workers(app: App, broker: Connection, question: str, timeout: float) -> list[tuple[str, Any]]:
    _connect(broker)
    replies = app.control.broadcast(question, reply=True, timeout=timeout, connection=broker)
    return [answer for reply in replies for answer in reply.items()]


@contextmanager
def _broker(app: App) -> Iterator[Connection]:
    """Make a connection that gives up quickly, and raise our errors in place of the transport's."""
    try:
        broker = app.connection_for_read(connect_timeout=TIMEOUT)
    except ValueError:  # its text may quote the password
        raise ConfigurationError("broker_url is not a valid URL: check its port, and encode its password") from None
    try:
        broker.get_transport_cls()
    except (KeyError, ImportError) as error:
        raise ConfigurationError(f"broker_url needs a transport that kombu cannot load: {error}") from None
    try:
        with broker:
            if broker.transport.driver_type == "redis":  # by default, kombu waits for ever for a silent Redis
                longest_reply = TIMEOUT + (broker.transport_options.get("polling_interval") or 0)
                timeouts = {"socket_timeout": longest_reply, "socket_connect_timeout": TIMEOUT}
                broker.transport_options = timeouts | broker.transport_options
            yield broker
    except (ConfigurationError, *_BUGS):
        raise
    except Exception as error:
        reason = describe(error).removeprefix("Redis is unavailable: ")
        if _REFUSED_LOGIN.search(reason):
            cure = "check the user name and the password in broker_url"
            raise ConfigurationError(f"The broker refused the login, so {cure}: {reason}") from error
        raise LockableError(f"The broker is unavailable: {reason}") from error


def _connect(broker: Connection) -> None:
    try:
        broker.ensure_connection(max_retries=len(broker.alt), interval_start=0, interval_step=0)
    except _BUGS as error:  # no code of ours has run, but kombu hands the user's options to a client unchecked
        raise ConfigurationError(f"The broker's client refuses its settings: {describe(error)}") from error


def _declared(broker: Connection, queue: str) -> tuple[int, int]:
    """Return how many messages and consumers the queue has."""
    with broker.channel() as channel:
        try:
            reply = channel.queue_declare(queue, passive=True)
            return reply.message_count, reply.consumer_count
        except broker.channel_errors as error:
            if str(getattr(error, "reply_code", "")) != "404":
                raise
            return 0, 0


def _redis_backlogs(app: App, known: Collection[str]) -> dict[str, int]:
    server, keys = runtime.broker_server(app), BrokerKeys(app)
    counts = {}
    for queue in {*known, *_redis_queues(app, keys)}:
        deferred = ("ZCOUNT", keys.taken(queue), "(0", "+inf")
        counts[queue] = sum(server.execute(deferred, *(("LLEN", key) for key in keys.lists(queue))))
    return counts


def _redis_queues(app: App, keys: BrokerKeys) -> Iterator[str]:
    """Search a Redis broker for queues that match a serial glob. Only the broker knows one that has no worker."""
    server, settings = runtime.broker_server(app), runtime.settings_for(app)
    prefix = app.conf.broker_transport_options.get("global_keyprefix") or ""
    priorities = [key.removeprefix(prefix) for key in keys.lists("") if key != prefix]
    for start in {glob[0] for pattern in settings.serial_queues if (glob := re.match(r".*?(?=[*?\[])", pattern))}:
        for key in scan(server, prefix + start, redis_type="list"):
            queue = key.removeprefix(prefix)
            queue = min((queue.removesuffix(suffix) for suffix in priorities), key=len, default=queue)
            if settings.is_serial(queue) and not queue.endswith(".pidbox"):
                first = server.execute(("LINDEX", key, 0))[0]
                if first and b'"delivery_tag"' in first:  # else the list is the application's own
                    yield queue
