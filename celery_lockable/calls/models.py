"""The arguments of a ``pydantic=True`` task, as its body will see them. Only such a task makes this import pydantic."""

from __future__ import annotations

import hashlib
import json
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from types import CellType, FunctionType
from typing import Any

from celery.app.base import pydantic_wrapper

Arguments = tuple[Sequence[Any], Mapping[str, Any]]


def validator_of(task: Any, parameters: Sequence[str]) -> Callable[..., Arguments] | None:
    """A function that validates a call's arguments, or None if the task does not use pydantic.

    Celery keeps a task's pydantic options only inside the wrapper that it puts around the body. To validate exactly as
    the worker will, this copies that wrapper, and gives the copy a body that returns its arguments.
    """
    declared = getattr(task, "__wrapped__", None)
    wrapper: Any = getattr(declared, "__func__", declared)
    if not isinstance(wrapper, FunctionType) or wrapper.__code__ not in pydantic_wrapper.__code__.co_consts:
        return None
    cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))
    cells["task_fun"] = CellType(lambda *args, **kwargs: (args, kwargs))
    copy = FunctionType(wrapper.__code__, wrapper.__globals__, closure=tuple(cells.values()))
    itself = () if declared is wrapper else (task,)  # with bind=True

    def validate(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        if dump := getattr(task, "_dump_pydantic_arguments", None):  # newer Celery sends a model as its dump
            args, kwargs = dump(args, kwargs)
        positional, named = copy(*itself, *args, **kwargs)
        positional, count = positional[len(itself) :], len(args)
        # The wrapper passes by position whatever it can, so give those arguments their names back.
        return positional[:count], dict(zip(parameters[count:], positional[count:], strict=False)) | named

    return validate


def convert_models(arguments: Arguments, convert: Callable[[Any], Any]) -> Arguments:
    from pydantic import BaseModel

    def each(value: Any) -> Any:
        return convert(value) if isinstance(value, BaseModel) else value

    args, kwargs = arguments
    return [each(value) for value in args], {name: each(value) for name, value in kwargs.items()}


def as_dict(model: Any) -> Any:
    return model.model_dump(mode="json", by_alias=True)


def key_data(value: Any) -> Any:
    """A model, or a part of one, as data for a key.

    ``model_dump`` would not do. It hides secrets and excluded fields, so different calls would look alike, and it
    lists a set in an order that differs between processes.
    """
    from pydantic import BaseModel
    from pydantic_core import to_jsonable_python

    if isinstance(value, BaseModel):
        return {type(value).__name__: {name: _field(value, name, item) for name, item in value if _counts(value, name)}}
    if is_dataclass(value):
        return {field.name: key_data(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {_text(key_data(name)): key_data(item) for name, item in value.items()}
    if isinstance(value, (set, frozenset)):
        return sorted(map(key_data, value), key=_text)
    if isinstance(value, (list, tuple, deque)):
        return [key_data(item) for item in value]
    if hasattr(value, "get_secret_value"):
        return hashlib.sha256(_text(key_data(value.get_secret_value())).encode()).hexdigest()
    return to_jsonable_python(value, bytes_mode="base64")


def _text(data: Any) -> str:
    return json.dumps(data, sort_keys=True)


def _field(model: Any, name: str, item: Any) -> Any:
    from pydantic_core import PydanticSerializationError

    try:
        return key_data(item)
    except PydanticSerializationError:  # only the model knows how to dump a type of the user's own
        return model.model_dump(mode="json", include={name})


def _counts(model: Any, name: str) -> bool:
    """Leave out what a ``default_factory`` makes. If that is a UUID or the time, no two calls would agree."""
    field = type(model).model_fields.get(name)
    if field is None or field.default_factory is None or getattr(field, "default_factory_takes_validated_data", False):
        return True
    return name in model.model_fields_set and (getattr(model, name) == field.default_factory()) is not True
