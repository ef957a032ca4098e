"""A hook around errbacks. Celery has none, and a backend calls them while it stores a failure, such as a chord's."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial

from celery.app.task import Context
from celery.backends.base import Backend
from celery.utils.functional import maybe_list

NEEDS = [("celery.backends.base", "Backend._call_task_errbacks")]


def call_errbacks_through(backend: Backend, call: Callable[[Hashable, Callable[[], object]], None]) -> None:
    """Make the backend hand a failure's errbacks to ``call``: their names, and a function that runs them."""

    def hand_over(request: Context, *args: object, **kwargs: object) -> None:
        if names := tuple(each.get("task") for each in maybe_list(request.errbacks) or ()):
            call(names, partial(type(backend)._call_task_errbacks, backend, request, *args, **kwargs))

    backend._call_task_errbacks = hand_over
