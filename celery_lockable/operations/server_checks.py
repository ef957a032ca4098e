"""Checks that Redis and RabbitMQ are set up so that they lose no lock and no call."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from redis import ResponseError
from redis.cluster import RedisCluster

from celery_lockable import runtime
from celery_lockable.compat.types import App, Task
from celery_lockable.errors import ConfigurationError, LockableError
from celery_lockable.locks.rates import RateLine
from celery_lockable.locks.semaphores import Kind, PermitRequest, Wanted
from celery_lockable.operations import broker
from celery_lockable.operations.findings import Finding
from celery_lockable.scheduler import Addition, Group, Scheduler
from celery_lockable.store import Store
from celery_lockable.store.clients import Client
from celery_lockable.store.commands import Command, ignore
from celery_lockable.store.failures import translating_errors
from celery_lockable.store.keys import Keys
from celery_lockable.store.lease import new_token
from celery_lockable.task_locks.claims import Claim, ClaimState, TaskLock

#: RabbitMQ's default, in seconds.
_CONSUMER_TIMEOUT = 1800

#: The arguments for which kombu's ``Queue`` also has a keyword.
_KEYWORDS = {
    "x-message-ttl": "message_ttl",
    "x-max-length": "max_length",
    "x-max-length-bytes": "max_length_bytes",
    "x-expires": "expires",
}


def check_redis(store: Store) -> Iterator[Finding]:
    """Check that Redis grants a lock and runs each feature's main script, and check each primary's settings."""
    # A replica, a full Redis and a wrong ACL all answer PING, so take a lock that nobody else knows.
    request = PermitRequest(store, Wanted(Kind.LOCK, f"check {new_token()}", 1), new_token(), store.settings.lease)
    store.run(request.take_if_free())
    store.run(request.give_up())
    yield from list(_failing_scripts(store)) or [Finding("ok", "redis", "Redis is reachable and grants locks")]
    with translating_errors():
        client = store.server.client
        if isinstance(client, RedisCluster):
            for node in client.get_primaries():
                yield from _check_primary(f"Redis at {node.name}", client.get_redis_connection(node))
        else:
            yield from _check_primary("Redis", client)


def _failing_scripts(store: Store) -> Iterator[Finding]:
    """Run each feature's main script under a prefix that no worker reads, and delete what it wrote."""
    apart = replace(store, keys=Keys(f"{store.keys.root}check:{new_token()}", store.server.is_named_as_a_cluster))
    commands = _main_commands(apart)
    try:
        for feature, reply in zip(commands, store.server.send_all(list(commands.values())), strict=True):
            if isinstance(reply, ConfigurationError):  # the other checks would only repeat it
                raise reply
            if isinstance(reply, LockableError):
                yield Finding("fault", "redis", f"Redis does not run the script for {feature}. {reply}")
    finally:
        store.run(Scheduler(apart).withdraw("check"))
        keys = {key for command in commands.values() for key in command.keys}
        store.server.execute(*(("DEL", key) for key in {*keys, f"{apart.keys.scheduler}state"}))


def _main_commands(store: Store) -> dict[str, Command[object]]:
    name, queue = "check", "check/check"
    group = Group(name, name, queue, queue, "taken", [{"name": "lock:check", "permits": "1"}])
    call = Addition(name, group, {"task": name, "task_id": name, "lane": name, "lane_limit": 1}, accepted=True)
    roster_entry = '{"wants": ["check"], "owns": []}'
    return {
        "task locks": TaskLock(store, name).admit(Claim(name, name, name, "period"), ClaimState.PERIOD, 1, name),
        "concurrency keys, run limits and debounce": Scheduler(store).add(call, b""),
        "rate limits": RateLine(store, name, 1, 1).take(name, 0, 0),
        "serial queues": Command("serial/sync", store.keys.serial, (name, 1, "", 1000, roster_entry, ""), ignore),
    }


def _check_primary(name: str, client: Client) -> Iterator[Finding]:
    """Check one server's settings. One that is hosted or has ACLs often does not tell them."""
    info, config = {}, {}
    with suppress(ResponseError):
        info = client.info()
    with suppress(ResponseError):
        config = client.config_get("save")
    version, policy = str(info.get("redis_version", "")), info.get("maxmemory_policy")
    if version and [int(part) for part in re.findall(r"\d+", version)] < [6, 2]:
        yield Finding("fault", "redis", f"{name} is version {version}, and must be 6.2 or later")

    if policy is None:
        yield Finding("warning", "eviction", f"{name} would not tell its maxmemory-policy, which must be noeviction")
    elif policy == "noeviction":
        yield Finding("ok", "eviction", f"{name} evicts nothing")
    else:
        risk = "so it may drop live locks and parked calls; set it to noeviction"
        yield Finding("fault", "eviction", f"{name} has maxmemory-policy {policy}, {risk}")

    if "aof_enabled" not in info:
        yield Finding("warning", "persistence", f"{name} would not tell whether it keeps an append-only file")
    elif info["aof_enabled"]:
        yield Finding("ok", "persistence", f"{name} keeps an append-only file")
    else:
        may_have_snapshots = config.get("save", True)
        lost = "the locks and parked calls since any snapshot" if may_have_snapshots else "all locks and parked calls"
        yield Finding("warning", "persistence", f"A crash of {name} loses {lost}; set appendonly yes")


def check_rabbitmq(app: App, serial: Iterable[str]) -> Iterator[Finding]:
    """Find the queue settings with which RabbitMQ would drop a guarded call or cut its worker off.

    AMQP shows a client neither policies nor rabbitmq.conf, so only the app's own declarations are read. A policy may
    make up for what they lack, which is why most findings are warnings.
    """
    if not broker.is_rabbitmq(app):
        return
    tasks, queues = broker.guarded_tasks(app), app.amqp.queues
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
