"""Who may see the pages and send their forms.

Flask checks the host, Flask-HTTPAuth the password, and Flask-WTF each form's CSRF token. A client can send any host
that it likes, so the check of the host is no login. It only keeps other sites' scripts out of a user's browser.
"""

from __future__ import annotations

import hashlib
import ipaddress
import re
import secrets
from collections.abc import Callable, Collection
from urllib.parse import quote

from flask import Flask, Request, Response, g, request
from flask.sessions import SecureCookieSessionInterface
from flask_httpauth import HTTPBasicAuth
from flask_wtf.csrf import CSRFProtect
from werkzeug.exceptions import SecurityError

from celery_lockable.errors import ConfigurationError

_LOOPBACK = ("localhost", "127.0.0.1")
_ONLY_THIS_MACHINE = "It has no password and no is_allowed, so it answers only its own machine."
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class _OwnCookie(SecureCookieSessionInterface):
    """Gives each dashboard on a host its own cookie. Browsers tell cookies apart by their path, but not by port."""

    def get_cookie_name(self, app: Flask) -> str:
        port = re.search(r":(\d+)$", request.environ.get("HTTP_HOST", ""))
        return f"lockable_web_{port[1]}" if port else "lockable_web"

    def get_cookie_path(self, app: Flask) -> str:
        return quote(request.script_root) or "/"

    def get_cookie_secure(self, app: Flask) -> bool:
        return request.is_secure


def is_loopback(host: str) -> bool:
    """Whether this name or address can only mean this machine."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return re.fullmatch(r"(([\w.-]*\.)?localhost|127\.0\.0\.1)(:\d+)?", host.lower()) is not None
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_from_this_machine(request: Request) -> bool:
    return is_loopback(request.remote_addr or "")


def protect(
    web: Flask,
    hosts: Collection[str],
    password: str | None,
    is_allowed: Callable[[Request], object] | None,
    secret_key: str | bytes | None,
) -> None:
    """Add the checks of host, password, ``is_allowed`` and CSRF token, and the security headers."""
    web.config.update(
        TRUSTED_HOSTS=None if "*" in hosts else [*_LOOPBACK, *map(_host_name, hosts)],
        SESSION_COOKIE_SAMESITE="Lax",
        MAX_CONTENT_LENGTH=500_000,
    )
    web.session_interface = _OwnCookie()
    web.before_request(_refuse_foreign_host)
    web.before_request(_refuse_options)
    if password is not None:
        _ask_for(web, password)
    if is_allowed is not None:
        _admit_only(web, is_allowed)
    web.before_request(_note_admission)
    web.secret_key = secret_key or (_key_from(password) if password else secrets.token_bytes())
    CSRFProtect(web)
    web.after_request(_add_headers)


def _host_name(given: str) -> str:
    """Check an allowed host's name. Werkzeug ignores a port, and cannot match an IPv6 address."""
    if not re.fullmatch(r"[\w.-]+(:\d+)?", given):
        expected = "a name such as 'ops.example.com', '.example.com' for a whole domain, or an IPv4 address"
        raise ConfigurationError(f"a host must be {expected}, not {given!r}")
    return given.lower()


def _key_from(password: str) -> bytes:
    """Make the key that all processes with this password share. It is slow, so that a cookie is no help in guessing."""
    return hashlib.scrypt(password.encode(), salt=b"celery_lockable.web", n=2**14, r=8, p=1)


def _refuse_foreign_host() -> None:
    """Refuse a foreign host first. Flask would do so only after asking for the password."""
    if isinstance(request.routing_exception, SecurityError):
        raise request.routing_exception


def _refuse_options() -> Response | None:
    """Refuse the method OPTIONS, for which Flask-HTTPAuth asks no password."""
    return Response(status=405, headers={"Allow": "GET, HEAD, POST"}) if request.method == "OPTIONS" else None


def _note_admission() -> None:
    """Note that the user may see the app's name."""
    g.is_admitted = True


def _ask_for(web: Flask, password: str) -> None:
    if not isinstance(password, str) or not password.strip():
        raise ConfigurationError("the dashboard's password must be text, and not blank")

    def verify(user: str, given: str) -> bool:
        """Check the password. Any user name will do, as the name only goes into the log."""
        request.environ["REMOTE_USER"] = user
        return secrets.compare_digest(given.encode(), password.encode())

    auth = HTTPBasicAuth(realm="celery_lockable")
    auth.verify_password(verify)
    web.before_request(auth.login_required(lambda: None))


def _admit_only(web: Flask, is_allowed: Callable[[Request], object]) -> None:
    if not callable(is_allowed):
        raise ConfigurationError("is_allowed must be a function that takes the request, and returns True or False")

    @web.before_request
    def check() -> Response | None:
        """Refuse the request unless ``is_allowed`` returns True. Use plain text, as the pages show the app's name."""
        answer = is_allowed(request)
        if answer is True:
            return None
        if answer:  # such as a redirect or a coroutine, which is true even if it means no
            mistake = f"is_allowed must return True or False, not an object of type {type(answer).__name__}.\n"
            return Response(mistake, 500, mimetype="text/plain")
        advice = _ONLY_THIS_MACHINE if is_allowed is is_from_this_machine else "Sign in to the site as a user who may."
        return Response(f"You may not use this dashboard. {advice}\n", 403, mimetype="text/plain")


def _add_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    response.cache_control.private = True  # the only word that keeps a page out of Django 4.2's site cache
    return response
