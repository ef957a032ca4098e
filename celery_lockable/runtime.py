"""From an app, ``set_redis`` or ``redis=`` to a store. The one reader of Celery's current app."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, urlsplit
from weakref import WeakKeyDictionary

import redis as redis_py
from celery._state import get_current_app, get_current_task

from celery_lockable.errors import ConfigurationError
from celery_lockable.settings import Settings, read_settings
from celery_lockable.store import Store
from celery_lockable.store.clients import recipe_for
from celery_lockable.store.keeper import Keeper
from celery_lockable.store.keys import Keys
from celery_lockable.store.server import Server

#: A URL, a dict of client options, a redis-py client, or a callable that returns one.
RedisSource = str | Mapping[str, Any] | redis_py.Redis | redis_py.RedisCluster | Callable[[], Any]

_REDIS_SCHEMES = ("redis", "rediss", "sentinel", "redis+socket", "socket")
_SHARED_TRANSPORT_OPTIONS = (
    "master_name",
    "min_other_sentinels",
    "sentinel_kwargs",
    "socket_timeout",
    "socket_connect_timeout",
    "socket_keepalive",
    "socket_keepalive_options",
    "client_name",
)


@dataclass
class _AppState:
    settings: Settings
    stores: dict[Hashable, Store] = field(default_factory=dict)


_apps: WeakKeyDictionary[Any, _AppState] = WeakKeyDictionary()
_servers: dict[Hashable, tuple[Server, Keeper, object]] = {}
_default: RedisSource | None = None


def set_redis(redis: RedisSource | None) -> None:
    """Name the Redis for code without a Celery app. An app's ``lockable_redis`` wins; ``None`` unsets it."""
    global _default
    if redis is not None:
        _connect(redis, "the argument of set_redis")
    _default = redis
    for state in list(_apps.values()):
        state.stores.pop(None, None)


def current_task_app() -> Any:
    task = get_current_task()
    return task.app if task else get_current_app()


def settings_for(app: Any = None) -> Settings:
    return _state(app or get_current_app()).settings


def store_for(app: Any = None, redis: RedisSource | None = None) -> Store:
    """The store of ``app``, or of the current app, on ``redis`` if that is given. It does not connect."""
    app = app or get_current_app()
    state = _state(app)
    identity = None if redis is None else _identity(redis)
    store = state.stores.get(identity)
    if store is None:
        source, name, outer_prefix = (redis, "redis=", "") if redis is not None else _choose(app, state.settings)
        keys = Keys(outer_prefix + state.settings.key_prefix)
        store = state.stores[identity] = Store(*_connect(source, name), keys, state.settings)
    return store


def broker_server(app: Any) -> Server:
    """The broker of ``app``, which must be Redis."""
    return _connect(_broker_options(app.connection_for_read()), "broker_url")[0]


def forget(app: Any) -> None:
    """Read the app's settings afresh on next use."""
    _apps.pop(app, None)


def _state(app: Any) -> _AppState:
    state = _apps.get(app)
    if state is None:
        state = _apps[app] = _AppState(read_settings(app.conf))
    return state


def _identity(source: Any) -> Hashable:
    """Equal for sources that name the same Redis, so that a client made for each request costs no thread."""
    if isinstance(source, (str, int, float, type(None))):
        return source
    if isinstance(source, Mapping):
        return frozenset((option, _identity(value)) for option, value in source.items())
    if isinstance(source, (list, tuple)):
        return tuple(map(_identity, source))
    if isinstance(source, redis_py.Redis) and type(pool := source.connection_pool) is redis_py.ConnectionPool:
        options = pool.connection_kwargs
        named = (
            "host",
            "port",
            "path",
            "db",
            "username",
            "password",
            "credential_provider",
            "server",
            "socket_",
        )
        return pool.connection_class, _identity({k: options[k] for k in options if k.startswith((*named, "ssl"))})
    return source if isinstance(source, Hashable) else id(source)


def _connect(source: Any, name: str) -> tuple[Server, Keeper]:
    identity = _identity(source)
    if identity not in _servers:
        server = Server(recipe_for(source, name))
        _servers.setdefault(identity, (server, Keeper(server), source))  # holding the source keeps ids unique
    return _servers[identity][:2]


def _choose(app: Any, settings: Settings) -> tuple[Any, str, str]:
    """The Redis to use, the name of its setting, and its ``global_keyprefix``."""
    if settings.redis is not None:
        return settings.redis, "lockable_redis", ""
    if _default is not None:
        return _default, "the argument of set_redis", ""
    conf = app.conf
    if _is_redis(conf.broker_write_url) or _is_redis(conf.broker_transport):
        prefix = conf.broker_transport_options.get("global_keyprefix")
        return _broker_options(app.connection_for_write()), "broker_url", prefix or ""
    if _is_redis(os.environ.get("CELERY_RESULT_BACKEND") or app.backend_cls or conf.result_backend):
        prefix = conf.result_backend_transport_options.get("global_keyprefix")
        return app.backend.client, "result_backend", prefix or ""
    raise ConfigurationError(
        "celery_lockable found no Redis: neither the broker nor the result backend is one. Set lockable_redis in "
        "Celery's configuration, call celery_lockable.set_redis(url), or pass redis=."
    )


def _is_redis(url: Any) -> bool:
    first = url[0] if isinstance(url, (list, tuple)) and url else url
    return isinstance(first, str) and first.partition("://")[0].strip().lower() in _REDIS_SCHEMES


def _broker_options(broker: Any) -> dict[str, Any]:
    """Client options that reach the server behind a kombu connection just as kombu does."""
    given = broker.transport_options
    options = {option: given[option] for option in _SHARED_TRANSPORT_OPTIONS if given.get(option) is not None}
    options |= {"username": broker.userid, "password": broker.password}
    if provider := getattr(broker, "credential_provider", None):
        from kombu.utils.imports import symbol_by_name

        provider = symbol_by_name(provider)() if isinstance(provider, str) else provider
        options |= {"credential_provider": provider, "username": None, "password": None}
    if broker.ssl and isinstance(broker.ssl, Mapping):
        options |= {**broker.ssl, "ssl": True}
    database, host = broker.virtual_host, broker.hostname or "127.0.0.1"
    if "://" in host:
        url = urlsplit(host)
        database = dict(parse_qsl(url.query)).get("virtual_host", database)
        options |= {"url": "unix://" + host.partition("://")[2].partition("?")[0]}
        options = {k: v for k, v in options.items() if v is not None and not k.startswith("socket_keepalive")}
    elif broker.transport_cls == "sentinel":
        urls = [urlsplit(url) for url in broker.alt]
        options["sentinels"] = [(u.hostname, u.port or 26379) for u in urls] or [(host, broker.port or 26379)]
    else:
        options |= {"host": host, "port": broker.port or 6379}
    if "sentinels" not in options:
        options = {k: v for k, v in options.items() if k not in _SHARED_TRANSPORT_OPTIONS[:3]}
    return options | {"db": int(str(database or "").strip("/") or 0)}
