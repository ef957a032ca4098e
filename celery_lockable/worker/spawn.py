"""Giving a spawned pool child what a forked one inherits from the worker's main process.

A spawned child is a new interpreter. Celery sends it the app as a pickle of its configuration, and imports the
modules that have tasks. We add to that pickle: our settings, the choice of Redis, and what :func:`equip` sets up.

A client or a lambda cannot be pickled. The child gets its own by importing the modules that hold the app.
"""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from types import ModuleType
from typing import Any, NoReturn

from billiard.reduction import ForkingPickler
from celery import Celery, signals
from celery.utils.imports import import_from_cwd

from celery_lockable import outcome, runtime
from celery_lockable.calls.maps import refuse_guarded_maps
from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError
from celery_lockable.settings import Settings, read_settings


def equip(app: App, hostname: str, sends_events: Callable[[], bool]) -> None:
    """Set up what each process of a worker needs, as it may run tasks."""
    refuse_guarded_maps(app)
    outcome.follow_worker(app, hostname, sends_events)


def prepare_for_spawning(app: App, hostname: str, sends_events: Callable[[], bool]) -> None:
    """Change how billiard pickles ``app``. It does so only for a process that it does not fork."""
    find_app = cache(partial(_names_of, app))

    def reduce(pickled: App) -> object:
        if pickled is not app:
            return pickled.__reduce__()
        settings = runtime.settings_for(app)
        redis, default_redis = _pickle(settings.redis), _pickle(runtime.default_redis())
        names = [] if redis and default_redis else find_app()
        inheritance = _Inheritance(replace(settings, redis=None), redis, default_redis, names, hostname, sends_events())
        return inheritance.make_app, (_pickle_without([] if redis else [settings.redis], app.__reduce__()),)

    ForkingPickler.register(type(app), reduce)


@dataclass(frozen=True, repr=False)  # the pickles may hold a password
class _Inheritance:
    """What the main process sends to a child. The methods run in the child."""

    settings: Settings
    #: Pickles of ``lockable_redis`` and of the argument of ``set_redis``. None if the value cannot be pickled.
    redis: bytes | None
    default_redis: bytes | None
    #: Each module that holds the app, with its name for the app. Empty unless a value cannot be pickled.
    app_names: list[tuple[str, str]]
    hostname: str
    sends_events: bool

    def make_app(self, pickled: bytes) -> object:
        make, args, *_ = _Unpickler(pickled, stand_in=self.imported_redis).load()
        app = make(*args)
        # The imports wait until Celery has prepared for them. It takes each task's `run` before `worker_process_init`.
        signals.import_modules.connect(lambda **_: self._import_apps(), weak=False)
        if self.settings.enabled:
            app.on_after_finalize.connect(lambda **_: equip(app, self.hostname, lambda: self.sends_events), weak=False)
        signals.worker_process_init.connect(lambda **_: self._choose_redis(app), weak=False)
        return app

    def imported_redis(self) -> object:
        """The ``lockable_redis`` of the app that the user's modules make, or else a function that raises."""
        for app in self._import_apps():
            if (redis := read_settings(app.conf).redis) is not None:
                return redis
        return partial(_refuse, "lockable_redis")

    def _import_apps(self) -> list[App]:
        found = [getattr(import_from_cwd(module), name, None) for module, name in self.app_names]
        return [app for app in found if isinstance(app, Celery)]

    def _choose_redis(self, app: App) -> None:
        if self.redis:
            redis = pickle.loads(self.redis)
        elif (redis := read_settings(app.conf).redis) in (None, self.imported_redis):  # no module of settings gave one
            redis = self.imported_redis()
        runtime.use_settings(app, replace(self.settings, redis=redis))
        if self.default_redis is None and runtime.default_redis() is None:
            runtime.set_redis(partial(_refuse, "the argument of set_redis"))
        elif self.default_redis and (default_redis := pickle.loads(self.default_redis)) is not None:
            runtime.set_redis(default_redis)


def _refuse(name: str) -> NoReturn:
    """Raise, in place of a Redis that the child could not get. Otherwise it would take its locks in the broker's."""
    raise ConfigurationError(
        f"{name} cannot be pickled for this spawned pool process, and importing the Celery app did not set it. "
        "Set it in the module that makes the app, outside any signal handler, or give a URL or a dict."
    )


def _names_of(app: App) -> list[tuple[str, str]]:
    return [
        (module_name, name)
        for module_name, module in list(sys.modules.items())
        if type(module) is ModuleType and module_name.partition(".")[0] != "celery"
        for name, value in list(vars(module).items())
        if value is app
    ]


def _pickle(value: object) -> bytes | None:
    try:
        return pickle.dumps(value)
    except Exception:  # each kind of object fails in its own way
        return None


def _pickle_without(left_out: list[object], value: object) -> bytes:
    """Pickle ``value`` without the objects in ``left_out``, wherever the app's configuration has them."""

    class Pickler(ForkingPickler):  # type: ignore[misc]
        def persistent_id(self, part: object) -> str | None:
            return "left out" if any(part is each for each in left_out) else None

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _Unpickler(pickle.Unpickler):
    """Loads a pickle from :func:`_pickle_without`, with ``stand_in`` in the place of what was left out."""

    def __init__(self, pickled: bytes, stand_in: object) -> None:
        super().__init__(io.BytesIO(pickled))
        self._stand_in = stand_in

    def persistent_load(self, pid: Any) -> object:
        return self._stand_in
