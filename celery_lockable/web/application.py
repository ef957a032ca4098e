"""Puts the dashboard's parts together."""

from __future__ import annotations

from collections.abc import Iterable

from flask import Flask
from jinja2 import StrictUndefined

from celery_lockable import values
from celery_lockable.compat.types import App
from celery_lockable.web import access, changes, dashboard, failures, filters, pages


def create_app(
    app: App,
    allow_changes: bool = False,
    *,
    hosts: Iterable[str] | str = (),
    password: str | None = None,
    secret_key: str | bytes | None = None,
) -> Flask:
    """Return a WSGI application that shows the Celery ``app``. It connects to nothing until a page is asked for.

    ``hosts`` are the names under which it answers, besides localhost. With a ``password``, every page asks for it.
    ``secret_key`` signs the forms. The default is random, so give one if several processes serve the dashboard.
    """
    web = Flask(__package__)
    web.jinja_options = {"trim_blocks": True, "lstrip_blocks": True, "undefined": StrictUndefined}
    access.protect(web, values.names(hosts, "hosts"), password, secret_key)
    dashboard.attach(web, app, allow_changes=values.flag(allow_changes, "allow_changes"))
    for blueprint in (pages.blueprint, changes.blueprint, failures.blueprint, filters.blueprint):
        web.register_blueprint(blueprint)
    return web
