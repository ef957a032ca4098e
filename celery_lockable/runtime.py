"""Finds the settings and the store to use, from an app, ``set_redis`` or ``redis=``, and keeps them for reuse."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import redis as redis_py
from redis import asyncio as redis_asyncio

from celery_lockable import celery_redis
from celery_lockable.compat import apps
from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError
from celery_lockable.settings import Settings, read_settings
from celery_lockable.store import Store
from celery_lockable.store.clients import client_factory, identity_of
from celery_lockable.store.keys import Keys
from celery_lockable.store.renewer import LeaseRenewer
from celery_lockable.store.replica import WAIT_SECONDS
from celery_lockable.store.server import Server

_Client = redis_py.Redis | redis_py.RedisCluster | redis_asyncio.Redis | redis_asyncio.RedisCluster
#: A URL, a dict of client options, a redis-py client, or a callable that returns one.
RedisSource = str | Mapping[str, object] | _Client | Callable[[], object]

current_task_app = apps.current_task_app


@dataclass
class _AppState:
    """One app's settings, and its store for each Redis. The key None stands for the app's default Redis."""

    settings: Settings
    stores: dict[Hashable, Store] = field(default_factory=dict)


_apps: WeakKeyDictionary[App, _AppState] = WeakKeyDictionary()
_servers: dict[Hashable, tuple[Server, LeaseRenewer, object]] = {}
#: What each function that was given as ``redis=`` returned.
_results: WeakKeyDictionary[Callable[[], object], object] = WeakKeyDictionary()
_override: Callable[[Settings], Settings] | None = None
_default: RedisSource | None = None


def set_redis(redis: RedisSource | None) -> None:
    """Name the Redis for code without a Celery app. An app's ``lockable_redis`` wins; ``None`` unsets it."""
    global _default
    if redis is not None:
        _connect(redis, "the argument of set_redis", Settings())
    _default = redis
    for state in list(_apps.values()):
        state.stores.pop(None, None)


def default_redis() -> RedisSource | None:
    """What ``set_redis`` was last given."""
    return _default


def settings_for(app: App | None = None) -> Settings:
    return _state(app or apps.current_app()).settings


def store_for(app: App | None = None, redis: RedisSource | None = None) -> Store:
    """The store of ``app``, or of the current app, on ``redis`` if that is given. It does not connect."""
    app = app or apps.current_app()
    state = _state(app)
    given: object = redis
    if callable(redis):  # use its result: a lambda written inline is a new one each time, and each would cost a thread
        given = _results[redis] if redis in _results else _results.setdefault(redis, redis())
    identity = None if given is None else identity_of(given)
    store = state.stores.get(identity)
    if store is None:
        source, name, outer_prefix = (given, "redis=", "") if given is not None else _choose(app, state.settings)
        server, renewer = _connect(source, name, state.settings)
        keys = Keys(outer_prefix + state.settings.key_prefix, server.is_named_as_a_cluster)
        store = state.stores[identity] = Store(server, renewer, keys, state.settings)
    return store


def broker_server(app: App) -> Server:
    """The broker of ``app``, which must be Redis."""
    return _connect(celery_redis.broker_options(app.connection_for_read), "broker_url", settings_for(app))[0]


def forget(app: App) -> None:
    """Read the app's settings afresh on next use."""
    _apps.pop(app, None)


def use_settings(app: App, settings: Settings) -> None:
    """Use these settings, which another process has read, in place of the app's own."""
    _apps[app] = _AppState(settings)


def override(change: Callable[[Settings], Settings] | None) -> None:
    """For tests: pass the settings of every app, present or future, through ``change``. None ends that."""
    global _override
    _override = change
    _apps.clear()


def _state(app: App) -> _AppState:
    state = _apps.get(app)
    if state is None:
        settings = read_settings(app.conf)
        settings = _override(settings) if _override else settings
        if settings.enabled and settings.redis is not None:
            _connect(settings.redis, "lockable_redis", settings)  # a wrong one is refused with the other settings
        state = _apps[app] = _AppState(settings)
    return state


def _connect(source: object, name: str, settings: Settings) -> tuple[Server, LeaseRenewer]:
    """The process's one server and lease renewer for this Redis, made on first use."""
    replica_seconds = min(WAIT_SECONDS, settings.lease / 2) if settings.wait_for_replica else 0
    identity = identity_of(source), replica_seconds
    if identity not in _servers:
        server = Server(client_factory(source, name), replica_seconds=replica_seconds)
        _servers.setdefault(identity, (server, LeaseRenewer(server), source))  # kept alive, so its id is not reused
    return _servers[identity][:2]


def _choose(app: App, settings: Settings) -> tuple[object, str, str]:
    """The Redis to use, the name of its setting, and its ``global_keyprefix``."""
    if settings.redis is not None:
        return settings.redis, "lockable_redis", ""
    if _default is not None:
        return _default, "the argument of set_redis", ""
    if found := celery_redis.find(app):
        return found
    raise ConfigurationError(
        "celery_lockable found no Redis: neither the broker nor the result backend is one. Set lockable_redis in "
        "Celery's configuration, call celery_lockable.set_redis(url), or pass redis=."
    )
