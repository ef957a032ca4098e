"""Finding the Celery app that the running code belongs to."""

from __future__ import annotations

from celery import _state

from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError


def current_task_app() -> App:
    """The app of the task that is running here, or else the current app."""
    task = _state.get_current_task()
    return task.app if task else current_app()


def current_call() -> tuple[str, str] | None:
    """The name and the id of the task that is running here, unless it was called directly."""
    task = _state.get_current_task()
    return (task.name, str(task.request.id)) if task and task.request.id else None


def current_app() -> App:
    """Celery's current app, also in a thread that did not create it.

    Celery gives such a thread a blank app named "default". Its settings are not the user's, so its locks would be in
    another place. If the program has made exactly one app, this returns that one instead.
    """
    apps = [_state.get_current_app()]
    if apps[0].main == "default" and not apps[0].set_as_current:
        apps = [app for app in list(_state._get_active_apps()) if app.set_as_current] or apps
    if len(apps) > 1:
        raise ConfigurationError("this thread has no current Celery app, and there are several: call app.set_default()")
    app: App = apps[0]
    return app
