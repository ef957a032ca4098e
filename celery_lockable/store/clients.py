"""From each way of naming a Redis to a recipe for clients of our own.

A user's client is copied, not shared, so that ours always has timeouts, returns bytes, speaks RESP2 and never
repeats a command unasked.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode, RedisCluster
from redis.connection import parse_url
from redis.retry import Retry
from redis.sentinel import Sentinel, SentinelConnectionPool, SentinelManagedSSLConnection

from celery_lockable.errors import ConfigurationError

#: Makes a new ``redis.Redis`` or ``RedisCluster``. Its keyword arguments override connection options.
Recipe = Callable[..., Any]

#: Seconds to wait for a connection or a reply, unless the user's options give a limit.
TIMEOUT = 3.0

_SENTINEL_PORT = 26379
_MAX_CONNECTIONS = 2**31  # redis-py's default is a limit that raises, and a gevent pool can pass it

#: Options that redis-py adds to tie a connection to the pool or client that made it.
_BOUND_OPTIONS = ("maint_notifications", "oss_cluster", "orig_", "himport_", "connection_pool", "cache")


def recipe_for(source: Any, name: str) -> Recipe:
    """Check ``source`` without connecting. No error repeats it, as it may hold a password."""
    if isinstance(source, RedisCluster):
        return partial(_copy_cluster, source)
    if isinstance(source, redis.Redis):
        return partial(_copy, source)
    if callable(source):
        return lambda **overrides: recipe_for(source(), f"the result of {name}")(**overrides)
    if not isinstance(source, (str, Mapping)):
        raise ConfigurationError(
            f"{name} must be a URL, a dict of client options, a redis-py client or a callable that "
            f"returns one, not {type(source).__module__}.{type(source).__name__}"
        )
    options = {"url": source} if isinstance(source, str) else dict(source)
    if "url" in options:
        options = _url_options(str(options.pop("url")), name) | options
    if not options.keys() & {"host", "path", "unix_socket_path", "sentinels", "startup_nodes"}:
        raise ConfigurationError(f"{name} names no server: give it a URL or a host")
    if "sentinels" in options and not options.get("master_name"):
        raise ConfigurationError(f"{name} names Sentinel servers but no master_name")
    try:
        return _from_options(options)
    except (TypeError, redis.RedisError) as error:
        raise ConfigurationError(f"{name} has an option that redis-py refuses: {error}") from None


def _url_options(urls: str, name: str) -> dict[str, Any]:
    """Read one URL, or several joined by semicolons for Sentinel and Cluster."""
    scheme, _, rest = urls.strip().partition("://")
    scheme = scheme.lower()
    plain = {
        "redis": "redis",
        "rediss": "rediss",
        "unix": "unix",
        "redis+socket": "unix",
        "sentinel": "redis",
        "redis+cluster": "redis",
        "rediss+cluster": "rediss",
    }
    if scheme not in plain:
        raise ConfigurationError(f"{name} must start with one of {', '.join(s + '://' for s in plain)}")
    several = scheme == "sentinel" or scheme.endswith("+cluster")
    parts = [part.strip().rpartition("://")[2] for part in rest.split(";") if part.strip()] if several else [rest]
    options: dict[str, Any] = {}
    try:
        for part in reversed(parts):
            options |= parse_url(f"{plain[scheme]}://{part}")
        addresses = [(url.hostname, url.port) for url in (urlsplit(f"//{part}") for part in parts)]
    except ValueError:
        raise ConfigurationError(
            f"{name} is not a valid Redis URL: check its port and options, and percent-encode its password"
        ) from None
    if "virtual_host" in options:  # kombu's name for the database, in a socket URL
        options["db"] = options.pop("virtual_host")
    if options.pop("connection_class", None) is redis.SSLConnection:
        options["ssl"] = True
    if several and options.pop("host", None):
        options.pop("port", None)
        field, default = ("sentinels", _SENTINEL_PORT) if scheme == "sentinel" else ("startup_nodes", 6379)
        options[field] = [(host, port or default) for host, port in addresses]
    return options


def _from_options(options: dict[str, Any]) -> Recipe:
    if "startup_nodes" in options:
        return partial(_cluster, options)
    if "sentinels" in options:
        limits = {"socket_timeout": options.get("socket_timeout")}
        sentinel = Sentinel(
            options.pop("sentinels"),
            min_other_sentinels=int(options.pop("min_other_sentinels", 0)),
            sentinel_kwargs=limits | (options.pop("sentinel_kwargs", None) or {}),
        )
        if options.pop("ssl", False):
            options["connection_class"] = SentinelManagedSSLConnection
        template = sentinel.master_for(options.pop("master_name"), **options)
    else:
        if "path" in options:
            options["unix_socket_path"] = options.pop("path")
        if not options.get("ssl") and any(option.startswith("ssl_") for option in options):
            raise TypeError("ssl_* options need a rediss:// URL or ssl=True")
        options.setdefault("socket_timeout", TIMEOUT)
        options.setdefault("socket_connect_timeout", TIMEOUT)
        template = redis.Redis(**options)
    template.connection_pool.make_connection()  # checks the options; does not connect
    return partial(_copy, template)


def _our_options(theirs: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    options = {option: value for option, value in theirs.items() if not option.startswith(_BOUND_OPTIONS)}
    timeout = options.get("socket_timeout") or TIMEOUT
    return options | {
        "socket_timeout": timeout,
        "socket_connect_timeout": options.get("socket_connect_timeout") or timeout,
        "decode_responses": False,
        "encoding": "utf-8",
        "protocol": 2,
        "retry": Retry(NoBackoff(), 0),
        **overrides,
    }


def _copy(client: Any, **overrides: Any) -> redis.Redis:
    pool = client.connection_pool
    options = _our_options(pool.connection_kwargs, overrides)
    options |= {"connection_class": pool.connection_class, "max_connections": _MAX_CONNECTIONS}
    if not isinstance(pool, SentinelConnectionPool):
        return redis.Redis(connection_pool=redis.ConnectionPool(**options))
    theirs = pool.sentinel_manager
    ours = Sentinel([], min_other_sentinels=theirs.min_other_sentinels)
    ours.sentinels = [_copy(sentinel) for sentinel in theirs.sentinels]
    return redis.Redis(connection_pool=SentinelConnectionPool(pool.service_name, ours, **options))


def _copy_cluster(client: Any, **overrides: Any) -> Any:
    options = dict(client.get_connection_kwargs(), address_remap=client.nodes_manager.address_remap)
    options["redis_connect_func"] = client.user_on_connect_func
    return _cluster(options | {"startup_nodes": client.get_nodes()}, **overrides)


def _cluster(options: Mapping[str, Any], **overrides: Any) -> Any:
    ours = _our_options(options, overrides)
    ours.pop("db", None)
    nodes = [(n.host, n.port) if isinstance(n, ClusterNode) else n for n in ours.pop("startup_nodes")]
    return RedisCluster(startup_nodes=[ClusterNode(*node) for node in nodes], **ours)
