"""Turns each way of naming a Redis into a factory for clients of our own.

A user's client is copied, not shared, so that ours is synchronous, always has timeouts, returns bytes, speaks RESP2 and
never repeats a command unasked.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any, TypeAlias, cast
from weakref import WeakKeyDictionary

import redis
import redis.asyncio
import redis.asyncio.sentinel
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode, RedisCluster
from redis.retry import Retry
from redis.sentinel import Sentinel, SentinelConnectionPool, SentinelManagedConnection, SentinelManagedSSLConnection

from celery_lockable.errors import ConfigurationError
from celery_lockable.per_process import PerProcess
from celery_lockable.store.addresses import read_options
from celery_lockable.store.cluster import Cluster

#: A ``redis.Redis`` or a ``RedisCluster``. redis-py's annotations say that each reply may be an awaitable.
Client: TypeAlias = Any
#: Options as redis-py takes them.
Options = Mapping[str, Any]
#: Makes a new client. Its keyword arguments override connection options.
ClientFactory = Callable[..., Client]

#: Seconds to wait for a connection or a reply, unless the user's options give a limit.
TIMEOUT = 3.0

_MAX_CONNECTIONS = 2**31  # redis-py's default is a limit that raises, and a gevent pool can pass it

#: Options that tell one server, or one way to reach it, from another. fakeredis has ``server``.
_NAMING_OPTIONS = ("host", "port", "path", "db", "username", "password", "credential_", "server", "socket_", "ssl")
#: Options that redis-py adds to tie a connection to the pool or client that made it, or that reshape replies.
_BOUND_OPTIONS = ("maint_notifications", "oss_cluster", "orig_", "himport_", "connection_pool", "cache", "legacy_")
#: The options of an asyncio client that would not suit a synchronous one, and the twin of each of its connections.
_ASYNC_OPTIONS = ("parser_class", "retry", "response_callbacks", "connection_class")
_SYNCHRONOUS_TWINS: dict[type, type] = {
    redis.asyncio.Connection: redis.Connection,
    redis.asyncio.SSLConnection: redis.SSLConnection,
    redis.asyncio.UnixDomainSocketConnection: redis.UnixDomainSocketConnection,
    redis.asyncio.sentinel.SentinelManagedConnection: SentinelManagedConnection,
    redis.asyncio.sentinel.SentinelManagedSSLConnection: SentinelManagedSSLConnection,
}
_SENTINEL_POOLS = (SentinelConnectionPool, redis.asyncio.SentinelConnectionPool)

_pool_identities: WeakKeyDictionary[object, Hashable] = WeakKeyDictionary()


def client_factory(source: object, name: str) -> ClientFactory:
    """Check ``source`` and return its factory, without connecting. No error repeats it, as it may hold a password."""
    if isinstance(source, RedisCluster):
        return partial(_copy_cluster, source)
    if isinstance(source, redis.Redis):
        return partial(copy_client, source)
    if isinstance(source, redis.asyncio.RedisCluster):
        return partial(_cluster, _asyncio_cluster_options(source, name))
    if isinstance(source, redis.asyncio.Redis):
        return partial(copy_client, copy_client(source, name))
    if callable(source):
        return _FromFunction(source, name)
    if not isinstance(source, (str, Mapping)):
        raise ConfigurationError(
            f"{name} must be a URL, a dict of client options, a redis-py client or a callable that "
            f"returns one, not {type(source).__module__}.{type(source).__name__}"
        )
    options = read_options(source, name)
    try:
        return _from_options(options)
    except (TypeError, redis.RedisError) as error:
        raise ConfigurationError(f"{name} has an option that redis-py refuses: {error}") from None


def identity_of(source: object) -> Hashable:
    """Return a key that sources of the same Redis share, so that a client made for each request costs no thread."""
    if isinstance(source, (str, int, float, type(None))):
        return source
    if isinstance(source, (redis.Redis, redis.asyncio.Redis)):
        pool = source.connection_pool
        if (identity := _pool_identities.get(pool)) is None:
            identity = _pool_identities[pool] = _pool_identity(pool)
        return identity
    if isinstance(source, Mapping):
        return frozenset((option, identity_of(value)) for option, value in source.items())
    if isinstance(source, (list, tuple)):
        return tuple(map(identity_of, source))
    return source if isinstance(source, Hashable) else id(source)


def makes_clusters(factory: ClientFactory) -> bool:
    """Whether the factory makes Cluster clients. This does not connect, but may call a function of the user's."""
    if isinstance(factory, _FromFunction):
        return makes_clusters(factory.resolve())
    return isinstance(factory, partial) and factory.func in (_cluster, _copy_cluster)


class _FromFunction:
    """A client factory made from a function of the user's. That function is called once in each process."""

    def __init__(self, function: Callable[[], object], name: str) -> None:
        self.resolve = PerProcess(lambda: client_factory(function(), f"the result of {name}")).get

    def __call__(self, **overrides: object) -> Client:
        return self.resolve()(**overrides)


def address_of(factory: ClientFactory) -> Hashable:
    """Where a factory's clients connect, and as whom. None for Sentinel, a Cluster or a function of the user's."""
    if not (isinstance(factory, partial) and factory.func is copy_client):
        return None
    pool = factory.args[0].connection_pool
    parts = [pool.connection_kwargs.get(part) for part in ("host", "port", "path", "db", "username", "server")]
    return (
        None if isinstance(pool, SentinelConnectionPool) else (pool.connection_class, *(str(it or "") for it in parts))
    )


def _pool_identity(pool: Any) -> Hashable:
    options = {option: value for option, value in pool.connection_kwargs.items() if option.startswith(_NAMING_OPTIONS)}
    if isinstance(pool, _SENTINEL_POOLS):
        options["sentinels"] = pool.service_name, frozenset(map(identity_of, pool.sentinel_manager.sentinels))
    return pool.connection_class, identity_of(options)


def _from_options(options: dict[str, Any]) -> ClientFactory:
    options = _with_defaults(options)
    if "startup_nodes" in options:
        own = inspect.signature(RedisCluster.__init__).parameters
        _checked({option: options[option] for option in options if option not in own})  # it ignores unknown ones
        return partial(_cluster, options)
    if "sentinels" not in options:
        return partial(copy_client, _checked(options))
    master_name = options.pop("master_name")
    sentinel = Sentinel(
        options.pop("sentinels"),
        min_other_sentinels=options.pop("min_other_sentinels", 0),
        sentinel_kwargs=_with_defaults(
            {"socket_timeout": options["socket_timeout"]} | options.pop("sentinel_kwargs", {})
        ),
    )
    _checked(options)
    return partial(copy_client, sentinel.master_for(master_name, **options))


def _checked(options: Options) -> redis.Redis:
    client = redis.Redis(**options)
    client.connection_pool.make_connection()  # does not connect
    return client


class _Credentials(redis.CredentialProvider):
    """The user's provider, without its streaming, and with a clear error if it works only with asyncio.

    A streaming provider has one callback, which each new client takes from the last. Ours leave it to the user's
    client. When the server ends a connection whose token has expired, the next one logs in with the new token.
    """

    def __init__(self, provider: redis.CredentialProvider) -> None:
        self._provider = provider

    def get_credentials(self) -> tuple[str] | tuple[str, str]:
        ask = getattr(self._provider, "get_credentials", None)
        if ask and not inspect.iscoroutinefunction(ask):
            with suppress(NotImplementedError):  # as from redis-py's base class
                return cast("tuple[str] | tuple[str, str]", ask())
        raise ConfigurationError(
            f"the credential provider {type(self._provider).__name__} has no synchronous get_credentials method. "
            "Add one: celery_lockable reaches Redis from its own threads, also for celery_lockable.aio."
        )


class _RetryHealthChecks(Retry):
    """Retries the PING of ``health_check_interval``, but no command. redis-py has one policy for both."""

    def call_with_retry(self, do: Any, *args: Any, **options: Any) -> Any:
        if getattr(do, "__name__", "") == "_send_ping":
            return Retry(NoBackoff(), 1).call_with_retry(do, *args, **options)
        return super().call_with_retry(do, *args, **options)


def _with_defaults(options: Options) -> dict[str, Any]:
    if (provider := options.get("credential_provider")) and not isinstance(provider, _Credentials):
        options = {**options, "credential_provider": _Credentials(provider)}
    timeout = options.get("socket_timeout") or TIMEOUT
    connect_timeout = options.get("socket_connect_timeout") or timeout
    return {**options, "socket_timeout": timeout, "socket_connect_timeout": connect_timeout}


def _our_options(theirs: Options, overrides: Options) -> dict[str, Any]:
    options = {option: value for option, value in theirs.items() if not option.startswith(_BOUND_OPTIONS)}
    return _with_defaults(options) | {
        "decode_responses": False,
        "encoding": "utf-8",
        "protocol": 2,
        "retry": _RetryHealthChecks(NoBackoff(), 0),
        "max_connections": _MAX_CONNECTIONS,
        **overrides,
    }


class _Client(redis.Redis):
    """A client whose ``repr`` shows only its address."""

    def __repr__(self) -> str:
        """Leave out the password, which some redis-py releases list here and a failed Sentinel lookup repeats."""
        options = self.connection_pool.connection_kwargs
        return f"<Redis {' '.join(str(options[part]) for part in ('host', 'port', 'path') if part in options)}>"


class _Sentinels(Sentinel):
    """The Sentinels of one client, which many threads may ask at once."""

    def discover_master(self, service_name: str) -> tuple[str, int]:
        """Search a copy of the list. redis-py reorders that, so two threads could skip a Sentinel, or lose it."""
        search = copy(self)
        search.sentinels = list(self.sentinels)
        address: tuple[str, int] = Sentinel.discover_master(search, service_name)
        self.sentinels = search.sentinels
        return address


def copy_client(client: Client, name: str = "", /, **overrides: object) -> redis.Redis:
    """Make a client of our own with another's settings, without connecting. ``name`` is what an error calls it."""
    pool = client.connection_pool
    options = {**pool.connection_kwargs, "connection_class": pool.connection_class}
    if isinstance(client, redis.asyncio.Redis):
        options = _synchronous_options(options, name)
    options = _our_options(options, overrides)
    if not isinstance(pool, _SENTINEL_POOLS):
        return _Client(connection_pool=redis.ConnectionPool(**options))
    theirs = pool.sentinel_manager
    ours = _Sentinels([], min_other_sentinels=theirs.min_other_sentinels)
    ours.sentinels = [copy_client(sentinel, name) for sentinel in theirs.sentinels]
    ours._force_master_ip = getattr(theirs, "_force_master_ip", None)
    return _Client(connection_pool=SentinelConnectionPool(pool.service_name, ours, **options))


def _synchronous_options(theirs: Options, name: str) -> dict[str, Any]:
    """Turn an asyncio client's connection options into a synchronous client's."""
    if theirs["connection_class"] not in _SYNCHRONOUS_TWINS or theirs.get("redis_connect_func"):
        raise ConfigurationError(
            f"{name} is an asyncio client with its own connection class or connect function, which the thread that "
            "renews leases cannot use; give a URL or a synchronous client, which also work with celery_lockable.aio"
        )
    options = {option: value for option, value in theirs.items() if not option.startswith(_ASYNC_OPTIONS)}
    return options | {"connection_class": _SYNCHRONOUS_TWINS[theirs["connection_class"]]}


def _asyncio_cluster_options(client: Client, name: str) -> dict[str, Any]:
    options, nodes = _synchronous_options(client.connection_kwargs, name), client.nodes_manager
    return options | {
        "ssl": options.pop("connection_class") is redis.SSLConnection,
        "startup_nodes": [(node.host, node.port) for node in (*nodes.startup_nodes.values(), *client.get_nodes())],
        "address_remap": nodes.address_remap,
    }


def _copy_cluster(client: Client, **overrides: object) -> Cluster:
    options = dict(client.get_connection_kwargs(), address_remap=client.nodes_manager.address_remap)
    options["redis_connect_func"] = client.user_on_connect_func
    if issubclass(options.pop("connection_class", object), redis.SSLConnection):  # so `from_url` says "rediss"
        options["ssl"] = True
    return _cluster(options | {"startup_nodes": [(node.host, node.port) for node in client.get_nodes()]}, **overrides)


def _cluster(options: Options, **overrides: object) -> Cluster:
    ours = _our_options(options, overrides)
    for option in ("db", "host", "port"):
        ours.pop(option, None)
    if provider := ours.get("credential_provider"):
        provider.get_credentials()  # redis-py would report its error as a Cluster that cannot be reached
    return Cluster(startup_nodes=[ClusterNode(*node) for node in ours.pop("startup_nodes")], **ours)
