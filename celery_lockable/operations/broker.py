"""What the broker knows of serial queues. Nothing here waits for a broker that is down."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from celery_lockable import runtime
from celery_lockable.errors import ConfigurationError, LockableError
from celery_lockable.store.clients import TIMEOUT
from celery_lockable.store.saved import SavedMessages
from celery_lockable.store.scan import scan
from celery_lockable.store.server import describe
from celery_lockable.worker.serial.redis_feed import BrokerKeys


def backlogs(app: Any, known: Collection[str]) -> dict[str, int]:
    """The waiting messages of each known queue and, on Redis, of any other that a glob makes serial."""
    with _broker(app) as broker:
        if broker.transport.driver_type == "redis":
            return _redis_backlogs(app, known)
        _connect(broker)
        counts = {queue: _declared_count(broker, queue) for queue in known}
    return {queue: count + SavedMessages(runtime.store_for(app), queue).count() for queue, count in counts.items()}


def consumers(app: Any, timeout: float) -> Counter[tuple[str, str]]:
    """How many workers of each name say that they consume each queue. ``inspect`` would merge those of one name."""
    with _broker(app) as broker:
        _connect(broker)
        replies = app.control.broadcast("active_queues", reply=True, timeout=timeout, connection=broker)
        answers = [answer for reply in replies for answer in reply.items()]
        return Counter(
            (host, queue["name"]) for host, queues in answers if isinstance(queues, list) for queue in queues
        )


@contextmanager
def _broker(app: Any) -> Iterator[Any]:
    try:
        broker = app.connection_for_read(connect_timeout=TIMEOUT)
    except ValueError:  # its text may quote the password
        raise ConfigurationError("broker_url is not a valid URL: check its port, and encode its password") from None
    try:
        with broker:
            yield broker
    except Exception as error:  # each transport has errors of its own
        reason = describe(error).removeprefix("Redis is unavailable: ")
        raise LockableError(f"The broker is unavailable: {reason}") from error


def _connect(broker: Any) -> None:
    broker.ensure_connection(max_retries=len(broker.alt), interval_start=0, interval_step=0)


def _declared_count(broker: Any, queue: str) -> int:
    with broker.channel() as channel:
        try:
            return int(channel.queue_declare(queue, passive=True).message_count)
        except broker.channel_errors as error:
            if str(getattr(error, "reply_code", "")) != "404":
                raise
            return 0


def _redis_backlogs(app: Any, known: Collection[str]) -> dict[str, int]:
    server, keys = runtime.broker_server(app), BrokerKeys(app)
    counts = {}
    for queue in {*known, *_redis_queues(app, keys)}:
        deferred = ("ZCOUNT", keys.taken(queue), "(0", "+inf")
        counts[queue] = sum(server.execute(deferred, *(("LLEN", key) for key in keys.lists(queue))))
    return counts


def _redis_queues(app: Any, keys: BrokerKeys) -> Iterator[str]:
    """A queue that only a glob names, and that no worker consumes, is known to nobody but the broker."""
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
