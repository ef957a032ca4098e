"""Serving from behind a proxy, which may change the scheme, the host, the port and the path of each request."""

from __future__ import annotations

import ipaddress
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import unquote_to_bytes, urlsplit

from flask import Flask, current_app, request

from celery_lockable.errors import ConfigurationError

if TYPE_CHECKING:
    from _typeshed.wsgi import StartResponse, WSGIEnvironment

_USUAL_PORTS = {"http": 80, "https": 443}


class PublicUrl:
    """The address at which browsers reach the dashboard."""

    def __init__(self, given: object) -> None:
        try:
            parts = urlsplit(given.strip() if isinstance(given, str) else "")
            name, port = parts.hostname, parts.port
        except ValueError:
            name = None
        # The message leaves out what was given, which may have a password in it.
        if not name or parts.scheme not in _USUAL_PORTS or "@" in parts.netloc or parts.query or parts.fragment:
            raise ConfigurationError(
                "the public URL must be like 'https://ops.example.com:8443/lockable', with no login and no query"
            )
        self.scheme, self.name, self.path = parts.scheme, name, parts.path.rstrip("/")
        self.host = name if port in (None, _USUAL_PORTS[self.scheme]) else f"{name}:{port}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}{self.path}/"


def serve_at(web: Flask, url: PublicUrl) -> None:
    """Make each request look as the browser sent it, whatever the proxy has made of it."""
    application, prefix = web.wsgi_app, unquote_to_bytes(url.path).decode("latin-1")

    def as_the_browser_sent_it(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path = environ.get("PATH_INFO", "")
        if not environ.get("SCRIPT_NAME") and path.startswith(f"{prefix}/"):  # some proxies leave the prefix on
            path = path.removeprefix(prefix)
        public = {"wsgi.url_scheme": url.scheme, "HTTP_HOST": url.host, "SCRIPT_NAME": prefix, "PATH_INFO": path}
        return application(environ | public, start_response)

    web.config["PUBLIC_URL"] = url
    web.wsgi_app = as_the_browser_sent_it  # type: ignore[method-assign]


def address_for_the_log() -> str | None:
    """Say where the request came from. Anyone can send the proxy's header, so the sender's own address is there too."""
    if current_app.config.get("PUBLIC_URL"):
        with suppress(ValueError):
            named = request.headers.get("X-Forwarded-For", "").rpartition(",")[2].partition("%")[0].strip()
            return f"{ipaddress.ip_address(named)} (through {request.remote_addr})"
    return request.remote_addr
