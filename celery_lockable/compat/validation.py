"""Validating the arguments of a ``pydantic=True`` task in the caller, with Celery's own code."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import CellType, FunctionType

from celery.app.base import pydantic_wrapper

from celery_lockable.compat.types import Task

Arguments = tuple[Sequence[object], Mapping[str, object]]


def validator_of(task: Task, parameters: Sequence[str]) -> Callable[..., Arguments] | None:
    """A function that validates a call's arguments, or None if the task does not use pydantic.

    Celery keeps a task's pydantic options only inside the wrapper that it puts around the body. To validate exactly as
    the worker will, this copies that wrapper, and gives the copy a body that returns its arguments.
    """
    declared = getattr(task, "__wrapped__", None)
    wrapper = getattr(declared, "__func__", declared)
    if not isinstance(wrapper, FunctionType) or wrapper.__code__ not in pydantic_wrapper.__code__.co_consts:
        return None
    cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))
    cells["task_fun"] = CellType(lambda *args, **kwargs: (args, kwargs))
    copy = FunctionType(wrapper.__code__, wrapper.__globals__, closure=tuple(cells.values()))
    bound_to = () if declared is wrapper else (task,)  # with bind=True, the wrapper takes the task first

    def validate(args: Sequence[object], kwargs: Mapping[str, object]) -> Arguments:
        if dump := getattr(task, "_dump_pydantic_arguments", None):  # newer Celery sends a model as its dump
            args, kwargs = dump(args, kwargs)
        positional, named = copy(*bound_to, *args, **kwargs)
        positional, count = positional[len(bound_to) :], len(args)
        # The wrapper passes by position whatever it can, so give those arguments their names back.
        return positional[:count], dict(zip(parameters[count:], positional[count:], strict=False)) | named

    return validate
