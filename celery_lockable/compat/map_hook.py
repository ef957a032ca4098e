"""A hook in Celery's built-in ``map`` and ``starmap`` tasks. ``chunks`` is a group of ``starmap`` calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from celery import Celery, signature
from celery.canvas import Signature

NEEDS: list[tuple[str, str]] = [("celery.app.builtins", "add_map_task"), ("celery.app.builtins", "add_starmap_task")]

#: A check that takes the mapped task, the arguments of one item, and whether the map is a ``starmap``.
ItemCheck = Callable[[Signature, Sequence[object], bool], None]


def check_items_first(app: Celery, check: ItemCheck) -> None:
    """Make each map call ``check`` for all its items before it runs any. If ``check`` raises, the map fails."""

    # Celery passes `task` and `it` by name.
    def checked(run: Callable[..., object], star: bool, task: Signature, it: Iterable[Sequence[object]]) -> object:
        mapped, items = signature(task, app=app), list(it)
        for item in items:
            check(mapped, item if star else (item,), star)
        return run(task, items)

    for name, star in (("celery.map", False), ("celery.starmap", True)):
        builtin = app.tasks[name]
        builtin.run = partial(checked, builtin.run, star)
