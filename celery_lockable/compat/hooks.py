"""Hooks that Celery lacks: at a revoke, around errbacks, before a map, and in reports of the configuration."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial, wraps
from typing import Any

from celery import Celery, signature
from celery.app import utils
from celery.app.control import Control
from celery.app.task import Context
from celery.backends.base import Backend
from celery.canvas import Signature
from celery.utils.functional import maybe_list
from celery.worker.control import Panel

_CELERYS_OWN = {name: Panel.data[name] for name in ("revoke", "terminate")}

#: A check that takes the mapped task, the arguments of one item, and whether the map is a ``starmap``.
ItemCheck = Callable[[Signature, Sequence[object], bool], None]


def on_revoke(hear: Callable[[list[str]], None]) -> None:
    """Have the worker's ``revoke`` and ``terminate`` commands first call ``hear`` with the task ids."""

    def handle(command: Callable[..., object], panel: object, **arguments: object) -> object:
        hear([str(each) for each in maybe_list(arguments.get("task_id")) or ()])
        return command(panel, **arguments)

    Panel.data.update({name: partial(handle, command) for name, command in _CELERYS_OWN.items()})


def before_revoke(hear: Callable[..., None]) -> None:
    """Have each ``revoke`` in this process first call ``hear`` with the app, the task ids and ``terminate``."""
    broadcast = Control.revoke

    @wraps(broadcast)
    def revoke(
        self: Any,
        task_id: object,
        destination: object = None,
        terminate: bool = False,
        *args: object,
        **options: object,
    ) -> object:
        hear(self.app, [str(each) for each in maybe_list(task_id) or ()], terminate=bool(terminate))
        return broadcast(self, task_id, destination, terminate, *args, **options)

    Control.revoke = revoke


def call_errbacks_through(backend: Backend, call: Callable[[Hashable, Callable[[], object]], None]) -> None:
    """Make the backend hand a failure's errbacks to ``call``: their names, and a function that runs them."""

    def hand_over(request: Context, *args: object, **kwargs: object) -> None:
        if names := tuple(each.get("task") for each in maybe_list(request.errbacks) or ()):
            call(names, partial(type(backend)._call_task_errbacks, backend, request, *args, **kwargs))

    backend._call_task_errbacks = hand_over


def check_items_first(app: Celery, check: ItemCheck) -> None:
    """Make each map call ``check`` for all its items before it runs any. If ``check`` raises, the map fails.

    That covers ``map``, ``starmap`` and ``chunks``, which is a group of ``starmap`` calls.
    """

    # Celery passes `task` and `it` by name.
    def checked(run: Callable[..., object], star: bool, task: Signature, it: Iterable[Sequence[object]]) -> object:
        mapped, items = signature(task, app=app), list(it)
        for item in items:
            check(mapped, item if star else (item,), star)
        return run(task, items)

    for name, star in (("celery.map", False), ("celery.starmap", True)):
        builtin = app.tasks[name]
        builtin.run = partial(checked, builtin.run, star)


def hide_in_reports() -> None:
    """Make ``conf.humanize()``, ``celery report`` and ``inspect conf`` hide ``lockable_redis``.

    Celery hides the passwords of its own URL settings only. Ours is hidden whole, because a URL, a dict and even a
    client's ``repr`` can each show a password.
    """
    censor = utils.filter_hidden_settings

    def censor_ours_too(conf: Mapping[object, object]) -> dict[object, object]:
        ours = [key for key, value in conf.items() if str(key).strip().lower().endswith("lockable_redis") and value]
        return {**censor(conf), **dict.fromkeys(ours, "********")}

    utils.filter_hidden_settings = censor_ours_too
