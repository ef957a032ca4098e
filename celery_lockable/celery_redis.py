"""The Redis that a Celery app already uses, as its broker or its result backend."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

import redis
from kombu import Connection

from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError
from celery_lockable.store.clients import TIMEOUT, copy_client

_SCHEMES = ("redis", "rediss", "sentinel", "redis+socket")
_SENTINEL_OPTIONS = ("master_name", "min_other_sentinels", "sentinel_kwargs")
_TCP_OPTIONS = ("socket_keepalive", "socket_keepalive_options")


class Found(NamedTuple):
    """A Redis that Celery uses: a client or its options, the setting that names it, and Celery's key prefix there."""

    source: redis.Redis | dict[str, object]
    setting: str
    global_keyprefix: str = ""


def find(app: App) -> Found | None:
    """The broker if it is Redis, or else the result backend if that is.

    Celery's timeouts are not copied, because the backend's default of two minutes is longer than a lease.
    """
    conf = app.conf
    if _is_redis(conf.broker_write_url) or _is_redis(conf.broker_transport):
        prefix = conf.broker_transport_options.get("global_keyprefix") or ""
        return Found(broker_options(app.connection_for_write), "broker_url", prefix)
    if _is_redis(app.backend_cls or conf.result_backend):
        prefix = conf.result_backend_transport_options.get("global_keyprefix") or ""
        if prefix and prefix[-1] not in ":_-.":  # as the backend does, so that one ACL pattern covers both
            prefix += "_"
        with _hiding_url_errors("result_backend"):
            client = copy_client(app.backend.client, socket_timeout=TIMEOUT, socket_connect_timeout=TIMEOUT)
        return Found(client, "result_backend", prefix)
    return None


def broker_options(make_connection: Callable[[], Connection]) -> dict[str, object]:
    """Client options that reach the server behind a kombu connection just as kombu does."""
    with _hiding_url_errors("broker_url"):
        return _options_of(make_connection())


@contextmanager
def _hiding_url_errors(setting: str) -> Iterator[None]:
    """Replace a URL parser's error with our own. The parser quotes a bad port, which may really be the password."""
    try:
        yield
    except ValueError:
        raise ConfigurationError(
            f"{setting} is not a valid Redis URL: check its port, database and TLS options, "
            "and percent-encode its password"
        ) from None


def _options_of(broker: Connection) -> dict[str, object]:
    def given(*names: str) -> dict[str, object]:
        return {name: broker.transport_options.get(name) for name in names}

    options = given("client_name", "health_check_interval") | _credentials(broker)
    if broker.ssl and isinstance(broker.ssl, Mapping):
        as_kombu = inspect.signature(redis.SSLConnection.__init__).parameters["ssl_check_hostname"].default
        options |= {"ssl_check_hostname": as_kombu, **broker.ssl, "ssl": True}
    database, host = broker.virtual_host, broker.hostname or "127.0.0.1"
    if "://" in host:
        address, _, query = host.partition("://")[2].partition("?")
        in_query = dict(parse_qsl(query))
        database = in_query.get("virtual_host", database)
        options["url"] = f"unix://{address}"
        options.setdefault("credential_provider", in_query.get("credential_provider"))
    elif broker.transport_cls == "sentinel":
        sentinels = [(url.hostname, url.port) for url in map(urlsplit, broker.alt)] or [(host, broker.port)]
        options |= given(*_TCP_OPTIONS, *_SENTINEL_OPTIONS) | {"sentinels": sentinels}
    else:
        options |= given(*_TCP_OPTIONS) | {"host": host, "port": broker.port}
    return options | {"db": str(database or "").strip("/")}


def _credentials(broker: Connection) -> dict[str, object]:
    if provider := getattr(broker, "credential_provider", None):
        return {"credential_provider": provider}
    return {"username": broker.userid, "password": broker.password}


def _is_redis(url: object) -> bool:
    first = url[0] if isinstance(url, (list, tuple)) and url else url
    return isinstance(first, str) and first.partition("://")[0].strip().lower() in _SCHEMES
