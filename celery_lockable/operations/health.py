"""Checks whether a Redis is fit to keep locks, and whether it runs each feature's scripts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from redis import ResponseError
from redis.cluster import RedisCluster

from celery_lockable.errors import LockableError
from celery_lockable.locks.rates import RateLine
from celery_lockable.locks.semaphores import Kind, PermitRequest, Wanted
from celery_lockable.scheduler import Addition, Group, Scheduler
from celery_lockable.store import Store
from celery_lockable.store.clients import Client
from celery_lockable.store.commands import Command, ignore
from celery_lockable.store.failures import translating_errors
from celery_lockable.store.keys import Keys
from celery_lockable.store.lease import new_token
from celery_lockable.task_locks.claims import Claim, ClaimState, TaskLock


class Node(NamedTuple):
    """One primary's settings. None means that the server would not tell, as is common if it is hosted or has ACLs."""

    name: str
    version: str | None
    eviction: str | None
    append_only: bool | None
    snapshots: bool | None


def try_lock(store: Store) -> None:
    """Take and release a lock that nobody else knows. A replica, a full Redis and a wrong ACL all answer PING."""
    request = PermitRequest(store, Wanted(Kind.LOCK, f"check {new_token()}", 1), new_token(), store.settings.lease)
    store.run(request.take_if_free())
    store.run(request.give_up())


def failing_features(store: Store) -> Iterator[tuple[str, LockableError]]:
    """Run each feature's main script under a prefix that no worker reads, and delete what it wrote."""
    apart = replace(store, keys=Keys(f"{store.keys.root}check:{new_token()}", store.server.is_named_as_a_cluster))
    commands = _main_commands(apart)
    try:
        for feature, reply in zip(commands, store.server.send_all(list(commands.values())), strict=True):
            if isinstance(reply, LockableError):
                yield feature, reply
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


def primaries(store: Store) -> list[Node]:
    with translating_errors():
        client = store.server.client
        if isinstance(client, RedisCluster):
            return [_node(f"Redis at {n.name}", client.get_redis_connection(n)) for n in client.get_primaries()]
        return [_node("Redis", client)]


def _node(name: str, client: Client) -> Node:
    info, config = {}, {}
    with suppress(ResponseError):
        info = client.info()
    with suppress(ResponseError):
        config = client.config_get("save")
    version = str(info["redis_version"]) if "redis_version" in info else None
    append_only = bool(info["aof_enabled"]) if "aof_enabled" in info else None
    snapshots = bool(config["save"]) if "save" in config else None
    return Node(name, version, info.get("maxmemory_policy"), append_only, snapshots)
