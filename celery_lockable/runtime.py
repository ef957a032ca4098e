"""From an app, ``set_redis`` or ``redis=`` to a store. The one reader of Celery's current app."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import redis as redis_py
from celery import _state as celery_state

from celery_lockable import celery_redis
from celery_lockable.errors import ConfigurationError
from celery_lockable.settings import Settings, read_settings
from celery_lockable.store import Store
from celery_lockable.store.clients import identity_of, recipe_for
from celery_lockable.store.keys import Keys
from celery_lockable.store.renewer import LeaseRenewer
from celery_lockable.store.server import Server

#: A URL, a dict of client options, a redis-py client, or a callable that returns one.
RedisSource = str | Mapping[str, Any] | redis_py.Redis | redis_py.RedisCluster | Callable[[], Any]


@dataclass
class _AppState:
    settings: Settings
    stores: dict[Hashable, Store] = field(default_factory=dict)


_apps: WeakKeyDictionary[Any, _AppState] = WeakKeyDictionary()
_servers: dict[Hashable, tuple[Server, LeaseRenewer, object]] = {}
_results: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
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
    task = celery_state.get_current_task()
    return task.app if task else _current_app()


def settings_for(app: Any = None) -> Settings:
    return _state(app or _current_app()).settings


def store_for(app: Any = None, redis: RedisSource | None = None) -> Store:
    """The store of ``app``, or of the current app, on ``redis`` if that is given. It does not connect."""
    app = app or _current_app()
    state = _state(app)
    if callable(redis):  # a lambda written inline is a new one each time, and would cost a thread each
        redis = _results[redis] if redis in _results else _results.setdefault(redis, redis())
    identity = None if redis is None else identity_of(redis)
    store = state.stores.get(identity)
    if store is None:
        source, name, outer_prefix = (redis, "redis=", "") if redis is not None else _choose(app, state.settings)
        keys = Keys(outer_prefix + state.settings.key_prefix)
        store = state.stores[identity] = Store(*_connect(source, name), keys, state.settings)
    return store


def broker_server(app: Any) -> Server:
    """The broker of ``app``, which must be Redis."""
    return _connect(celery_redis.broker_options(app.connection_for_read), "broker_url")[0]


def forget(app: Any) -> None:
    """Read the app's settings afresh on next use."""
    _apps.pop(app, None)


_overrides: dict[str, Any] = {}


def override(**settings: Any) -> None:
    """Put these fields of ``Settings`` over those of every app, made or yet to be made. None given ends it."""
    global _overrides
    _overrides = settings
    _apps.clear()


def _current_app() -> Any:
    """Celery's is thread-local, and other threads get a blank app, whose locks would be in another place."""
    app = celery_state.get_current_app()
    if app.set_as_current or app.main != "default":
        return app
    made = [other for other in list(celery_state._get_active_apps()) if other.set_as_current]
    if len(made) > 1:
        raise ConfigurationError("this thread has no current Celery app, and there are several: call app.set_default()")
    return made[0] if made else app


def _state(app: Any) -> _AppState:
    state = _apps.get(app)
    if state is None:
        settings = read_settings(app.conf)
        settings = Settings(**vars(settings) | _overrides)
        if settings.enabled and settings.redis is not None:
            _connect(settings.redis, "lockable_redis")  # a wrong one is refused with the other settings
        state = _apps[app] = _AppState(settings)
    return state


def _connect(source: Any, name: str) -> tuple[Server, LeaseRenewer]:
    identity = identity_of(source)
    if identity not in _servers:
        server = Server(recipe_for(source, name))
        _servers.setdefault(identity, (server, LeaseRenewer(server), source))  # holding the source keeps ids unique
    return _servers[identity][:2]


def _choose(app: Any, settings: Settings) -> tuple[Any, str, str]:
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
