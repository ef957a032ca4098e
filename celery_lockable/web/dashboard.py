"""What one dashboard keeps between requests, and how its pages read through it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import TypeVar, cast

from flask import Flask, current_app, g

from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError
from celery_lockable.operations.changes import ChangeInfo, latest, recent_changes
from celery_lockable.web.readings import REFRESH, Reading, Readings

T = TypeVar("T")


@dataclass(frozen=True)
class Dashboard:
    """One dashboard's state, which all its requests share."""

    app: App
    allow_changes: bool
    readings: Readings = field(default_factory=Readings)

    def ask(self, operation: Callable[..., T], *args: Hashable, rest: float = 5) -> Reading[T]:
        """Return a recent reading of ``operation(app, *args)``, or begin one. See ``Readings.get`` for ``rest``."""
        reading = self.readings.get((operation, args), partial(operation, self.app, *args), rest)
        g.setdefault("readings", []).append(reading)
        return reading

    def catch_up(self) -> Reading[list[ChangeInfo]]:
        """Drop what was read before the last change ended, in any process, and ask for the recent changes."""
        begun, ended = latest(self.app)
        self.readings.forget_unless_after(ended)
        return self.readings.get(("changes", begun), partial(recent_changes, self.app), rest=5)

    @contextmanager
    def forgetting_in_an_outage(self) -> Iterator[None]:
        """Drop all readings if Redis does not answer. It may come back with other contents."""
        try:
            yield
        except LockableError:
            self.readings.forget()
            raise


def age_of_page() -> float:
    """Return the age in seconds of the oldest reading that this request has asked for."""
    return max((float(reading.age) for reading in g.get("readings", ())), default=0.0)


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
