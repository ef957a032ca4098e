"""Copies the settings of a ``redis.asyncio`` client for a synchronous client, which our threads can use."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import redis
import redis.asyncio
import redis.asyncio.sentinel
from redis.sentinel import Sentinel, SentinelConnectionPool, SentinelManagedConnection, SentinelManagedSSLConnection

from celery_lockable.errors import ConfigurationError

_CONNECTIONS: dict[type, type] = {
    redis.asyncio.Connection: redis.Connection,
    redis.asyncio.SSLConnection: redis.SSLConnection,
    redis.asyncio.UnixDomainSocketConnection: redis.UnixDomainSocketConnection,
    redis.asyncio.sentinel.SentinelManagedConnection: SentinelManagedConnection,
    redis.asyncio.sentinel.SentinelManagedSSLConnection: SentinelManagedSSLConnection,
}
#: Options that redis-py adds to tie a connection to the pool or client that made it, or that reshape replies.
BOUND_OPTIONS = ("maint_notifications", "oss_cluster", "orig_", "himport_", "connection_pool", "cache", "legacy_")
_ASYNC_OPTIONS = ("parser_class", "retry", "response_callbacks", "connection_class")


def synchronous_client(client: Any, name: str) -> redis.Redis:
    """Make a synchronous client with the settings of an asyncio client, without connecting."""
    pool = client.connection_pool
    options = _options(pool.connection_kwargs, pool.connection_class, name)
    if not isinstance(pool, redis.asyncio.SentinelConnectionPool):
        return redis.Redis(connection_pool=redis.ConnectionPool(**options))
    theirs = pool.sentinel_manager
    ours = Sentinel([], min_other_sentinels=theirs.min_other_sentinels)
    ours.sentinels = [synchronous_client(sentinel, name) for sentinel in theirs.sentinels]
    ours._force_master_ip = getattr(theirs, "_force_master_ip", None)
    return redis.Redis(connection_pool=SentinelConnectionPool(pool.service_name, ours, **options))


def cluster_options(client: Any, name: str) -> dict[str, Any]:
    options = _options(client.connection_kwargs, client.connection_kwargs["connection_class"], name)
    nodes = client.nodes_manager
    return options | {
        "ssl": options.pop("connection_class") is redis.SSLConnection,
        "startup_nodes": [(node.host, node.port) for node in (*nodes.startup_nodes.values(), *client.get_nodes())],
        "address_remap": nodes.address_remap,
    }


def _options(theirs: Mapping[str, Any], connection_class: type, name: str) -> dict[str, Any]:
    if connection_class not in _CONNECTIONS or theirs.get("redis_connect_func"):
        raise ConfigurationError(
            f"{name} is an asyncio client with its own connection class or connect function, which the thread that "
            "renews leases cannot use; give a URL or a synchronous client, which also work with celery_lockable.aio"
        )
    options = {key: value for key, value in theirs.items() if not key.startswith((*BOUND_OPTIONS, *_ASYNC_OPTIONS))}
    return options | {"connection_class": _CONNECTIONS[connection_class]}
