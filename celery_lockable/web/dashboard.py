"""What one dashboard keeps between requests, and how its pages read through it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cache, partial
from typing import TypeVar, cast

from flask import Flask, current_app

from celery_lockable.compat.types import App
from celery_lockable.web.readings import REFRESH, Reading, Readings

T = TypeVar("T")


@dataclass(frozen=True)
class Dashboard:
    """One dashboard's state, which all its requests share."""

    app: App
    allow_changes: bool
    readings: Readings = field(default_factory=Readings)
    #: By lane, the purges that this process is running.
    purges: dict[str, Future[int]] = field(default_factory=dict)

    def ask(self, operation: Callable[..., T], *args: Hashable, rest: float = 5) -> Reading[T]:
        """Return a recent reading of ``operation(app, *args)``, or begin one. See ``Readings.get`` for ``rest``."""
        return self.readings.get((operation, args), partial(operation, self.app, *args), rest)


def attach(web: Flask, app: App, *, allow_changes: bool) -> None:
    @cache
    def import_tasks() -> None:
        """Import the tasks, for ``check`` and errbacks. A site may not be able to do so until it has started."""
        app.loader.import_default_modules()

    web.extensions["lockable"] = Dashboard(app, allow_changes)
    web.before_request(import_tasks)
    web.jinja_env.globals.update(app_name=app.main, allow_changes=allow_changes, refresh_seconds=REFRESH)


def current() -> Dashboard:
    return cast(Dashboard, current_app.extensions["lockable"])
