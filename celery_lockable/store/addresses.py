"""Turns the URL or dict that a user wrote into client options. No error repeats what may hold a password."""

from __future__ import annotations

import pkgutil
import ssl
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import redis
from redis.cluster import ClusterNode
from redis.connection import parse_url

from celery_lockable import values
from celery_lockable.errors import ConfigurationError

#: Each scheme, and the one that redis-py knows it by.
_SCHEMES = {
    "redis": "redis",
    "rediss": "rediss",
    "unix": "unix",
    "redis+socket": "unix",
    "sentinel": "redis",
    "redis+cluster": "redis",
    "rediss+cluster": "rediss",
}
_SERVERS = {"host", "unix_socket_path", "sentinels", "startup_nodes"}
_ALIASES = {"path": "unix_socket_path", "virtual_host": "db"}


def read_options(source: str | Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return options for ``redis.Redis``. Any ``sentinels`` or ``startup_nodes`` become (host, port) pairs."""
    options = _tidy({"url": source} if isinstance(source, str) else source)
    if "url" in options:
        options = _tidy(_url_options(str(options.pop("url")), name)) | options
    for option in options.keys() & _READERS.keys():
        try:
            options[option] = _READERS[option](options[option])
        except (ValueError, TypeError, KeyError, ImportError, AttributeError):
            raise ConfigurationError(f"{name} has an invalid {option}") from None
    if not any(options.get(option) for option in _SERVERS):
        raise ConfigurationError(f"{name} names no server: give it a URL or a host")
    if "sentinels" in options and "master_name" not in options:
        raise ConfigurationError(f"{name} names Sentinel servers but no master_name")
    if "startup_nodes" in options and options.pop("db", 0):
        raise ConfigurationError(f"{name} names a database, and a Cluster has only database 0")
    if not options.get("ssl") and any(option.startswith("ssl_") for option in options):
        raise ConfigurationError(f"{name} has ssl_* options, which need a rediss:// URL or ssl=True")
    if options.get("ssl") and options.get("ssl_cert_reqs", "required") not in (None, "none", ssl.CERT_NONE):
        options.setdefault("ssl_check_hostname", True)  # redis-py 5 would accept any host's certificate
    return options


def _tidy(written: Mapping[str, Any]) -> dict[str, Any]:
    """Normalise option names, and drop what an unset variable gives: to redis-py, a host of None is this machine."""
    options = {str(option).strip().lower(): value for option, value in written.items()}
    return {
        _ALIASES.get(option, option): value
        for option, value in options.items()
        if value != "" and (value is not None or option == "ssl_cert_reqs")  # there it means "none"
    }


def _url_options(urls: str, name: str) -> dict[str, Any]:
    """Read one URL, or several joined by semicolons for Sentinel and Cluster."""
    scheme, _, rest = urls.strip().partition("://")
    scheme = scheme.lower()
    if scheme not in _SCHEMES:
        raise ConfigurationError(f"{name} must start with one of {', '.join(s + '://' for s in _SCHEMES)}")
    listed = "sentinels" if scheme == "sentinel" else "startup_nodes" if scheme.endswith("+cluster") else None
    parts = [part.strip().split("://", 1)[-1] for part in rest.split(";") if part.strip()] if listed else [rest]
    options: dict[str, Any] = {}
    addresses: list[tuple[Any, Any]] = []
    try:
        for part in reversed(parts):
            options |= _one_url(f"{_SCHEMES[scheme]}://{part}")
            if listed:
                addresses.insert(0, (options.pop("host"), options.pop("port", None)))
    except (ValueError, KeyError):
        raise ConfigurationError(
            f"{name} is not a valid Redis URL: check its host, port, database and options, "
            "and percent-encode its password"
        ) from None
    if options.pop("connection_class", None) is redis.SSLConnection:
        options["ssl"] = True
    return options | ({listed: addresses} if listed else {})


def _one_url(text: str) -> dict[str, Any]:
    """Parse one URL strictly.

    A bare ``/``, ``?`` or ``#`` in a password makes a host of its first part, which errors would then print.
    """
    url = urlsplit(text)
    names = [name for name, _ in parse_qsl(url.query, keep_blank_values=True)]
    if url.fragment or any("@" in name for name in names):
        raise ValueError
    if url.scheme != "unix":
        int(url.path.strip("/") or 0)  # redis-py would take database 0 instead
    return dict(parse_url(text))


def _whole(value: object, most: int) -> int:
    number = int(str(value))
    if not 0 <= number <= most:
        raise ValueError
    return number


_port = partial(_whole, most=65535)


def _nodes(nodes: Any, default_port: int) -> list[tuple[str, int]]:
    pairs = []
    for node in values.names(nodes, "") if isinstance(nodes, str) else nodes:
        if isinstance(node, str):
            url = urlsplit(f"//{node.strip()}")
            node = url.hostname, url.port
        elif isinstance(node, Mapping):
            node = node["host"], node.get("port")
        host, port = (node.host, node.port) if isinstance(node, ClusterNode) else node
        pairs.append((values.key(host, ""), _port(port or default_port)))
    return pairs


def _verification(value: object) -> object:
    """Read ``ssl_cert_reqs``. Celery's documents spell it ``CERT_REQUIRED``, and redis-py's ``required``."""
    if not isinstance(value, str):
        return value
    return values.choice(value.upper().strip().removeprefix("CERT_"), "", ("required", "optional", "none"))


def _credential_provider(value: object) -> object:
    """Read ``credential_provider``. In a URL it is the dotted name of a class, as for Celery's broker."""
    return pkgutil.resolve_name(value.strip())() if isinstance(value, str) else value


_flag = partial(values.flag, name="")
_seconds = partial(values.seconds, name="", least=0.001)

_READERS: dict[str, Callable[[Any], object]] = {
    "host": str.strip,
    "port": _port,
    "db": partial(_whole, most=2**31),
    "unix_socket_path": str,
    "sentinels": partial(_nodes, default_port=26379),
    "min_other_sentinels": partial(_whole, most=2**31),
    "sentinel_kwargs": dict,
    "startup_nodes": partial(_nodes, default_port=6379),
    "socket_timeout": _seconds,
    "socket_connect_timeout": _seconds,
    "socket_keepalive": _flag,
    "health_check_interval": partial(values.seconds, name=""),
    "credential_provider": _credential_provider,
    "ssl": _flag,
    "ssl_check_hostname": _flag,
    "ssl_cert_reqs": _verification,
}
