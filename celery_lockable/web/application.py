"""Puts the dashboard's parts together."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from flask import Flask, Request
from jinja2 import StrictUndefined

from celery_lockable import values
from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError
from celery_lockable.web import access, changes, dashboard, error_pages, filters, pages, proxy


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
    web.config["TO_ALLOW_CHANGES"] = "give it allow_changes=True"
    if url:
        proxy.serve_at(web, url)
    access.protect(web, (*hosts, url.name) if url else hosts, password, is_allowed, secret_key)
    dashboard.attach(web, app, allow_changes=allow_changes)
    for blueprint in (pages.blueprint, changes.blueprint, error_pages.blueprint, filters.blueprint):
        web.register_blueprint(blueprint)
    return web
