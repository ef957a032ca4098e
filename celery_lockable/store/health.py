"""What a Redis says of its own fitness to keep locks."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from redis import ResponseError
from redis.cluster import RedisCluster

from celery_lockable.store import Store
from celery_lockable.store.clients import Client
from celery_lockable.store.failures import translating_errors
from celery_lockable.store.lease import new_token
from celery_lockable.store.semaphores import Kind, PermitRequest, Wanted


class Node(NamedTuple):
    """None stands for what the server would not tell, as hosted ones and confined users often do."""

    name: str
    eviction: str | None
    append_only: bool | None
    snapshots: bool | None


def try_lock(store: Store) -> None:
    """Take and release a lock that nobody else knows. A replica, a full Redis and a wrong ACL all answer PING."""
    request = PermitRequest(store, Wanted(Kind.LOCK, f"check {new_token()}", 1), new_token(), store.settings.lease)
    store.run(request.take_if_free())
    store.run(request.give_up())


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
    append_only = bool(info["aof_enabled"]) if "aof_enabled" in info else None
    return Node(name, info.get("maxmemory_policy"), append_only, bool(config["save"]) if "save" in config else None)
