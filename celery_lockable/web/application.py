"""Puts the dashboard's parts together, with the pages for a request that cannot be answered."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache

from flask import Flask, Request, g, render_template
from flask.typing import ResponseReturnValue
from flask_wtf.csrf import CSRFError
from jinja2 import StrictUndefined
from werkzeug.exceptions import HTTPException, SecurityError

from celery_lockable import values
from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError, LockableError, RedisUnavailable
from celery_lockable.web import access, changes, filters, pages, proxy
from celery_lockable.web.readings import REFRESH, Readings


def create_app(
    app: App,
    allow_changes: bool = False,
    *,
    hosts: Iterable[str] | str = (),
    password: str | None = None,
    is_allowed: Callable[[Request], object] | None = None,
    secret_key: str | bytes | None = None,
    public_url: str | None = None,
) -> Flask:
    """Return a WSGI application that shows the Celery ``app``. It connects to nothing until a page is asked for.

    ``hosts`` are the names under which it answers, besides localhost. With a ``password``, every page asks for it.
    ``is_allowed`` takes each request, and returns whether the site's own login lets it in. With neither, the dashboard
    must be read-only, and answers only this machine.

    ``secret_key`` signs the forms. The default is made from the password. Without a password it is random, so give one
    if several processes serve the dashboard. Behind a proxy, ``public_url`` is the address that browsers use.
    """
    allow_changes, hosts = values.flag(allow_changes, "allow_changes"), values.names(hosts, "hosts")
    url = None if public_url is None else proxy.PublicUrl(public_url)
    if password is None and is_allowed is None:
        if allow_changes or url or not all(map(access.is_loopback, hosts)):
            option = "allow_changes" if allow_changes else "public_url" if url else "hosts"
            risk = "cancel and purge calls" if allow_changes else "read its keys"
            raise ConfigurationError(
                f"a dashboard with {option} needs a login, or anyone who reaches it could {risk}. Give create_app a "
                "password, or is_allowed, a function that takes the request and asks your site's own login."
            )
        is_allowed = access.is_from_this_machine
    web = Flask(__package__)
    web.jinja_options = {"trim_blocks": True, "lstrip_blocks": True, "undefined": StrictUndefined}
    web.jinja_env.globals.update(app_name=app.main, allow_changes=allow_changes, refresh_seconds=REFRESH)
    web.config.update(CELERY_APP=app, READINGS=Readings(), ALLOW_CHANGES=allow_changes)
    web.config["TO_ALLOW_CHANGES"] = "give it allow_changes=True"
    if url:
        proxy.serve_at(web, url)
    access.protect(web, (*hosts, url.name) if url else hosts, password, is_allowed, secret_key)

    @web.before_request
    @cache
    def import_tasks() -> None:
        """Import the tasks, for ``check`` and errbacks. A site may not be able to do so until it has started."""
        app.loader.import_default_modules()

    for blueprint in (pages.blueprint, changes.blueprint, filters.blueprint):
        web.register_blueprint(blueprint)
    web.register_error_handler(LockableError, _show_error)
    web.register_error_handler(HTTPException, _show_refused_request)
    return web


def _show_error(error: LockableError) -> ResponseReturnValue:
    message = str(error)
    if isinstance(error, ConfigurationError):
        return _refusal("That cannot be used", message[:1].upper() + message[1:], 400)
    # Redis or the broker gave no answer. This page refreshes too, so an open page comes back by itself.
    own_change, is_redis = list(filter(None, [g.get("own_change")])), isinstance(error, RedisUnavailable)
    return render_template("outage.html", message=message, is_redis=is_redis, changes=own_change), 503


def _show_refused_request(error: HTTPException) -> ResponseReturnValue:
    if isinstance(error, SecurityError):
        advice = (
            "If that is the dashboard's name, add it with --allow-host, or to create_app's hosts. "
            "Behind a proxy, give the address that browsers use, as --public-url or public_url."
        )
        return _refusal("Bad request", f"{error.description} {advice}", 400)
    if not isinstance(error, CSRFError):
        return _refusal(error.name, error.description or "", error.code or 500)
    if "referrer" in str(error.description):
        advice = "Behind a proxy, give the dashboard the address that browsers use, as --public-url or public_url."
    else:
        advice = "Go back, reload the page and try again. Processes that serve one dashboard must share a secret_key."
    return _refusal("Nothing was changed", f"{error.description} {advice}", 400)


def _refusal(heading: str, message: str, status: int) -> ResponseReturnValue:
    if not g.get("is_admitted"):  # a page would show the app's name
        return f"{message}\n", status, {"Content-Type": "text/plain; charset=utf-8"}
    return render_template("refusal.html", heading=heading, message=message), status
