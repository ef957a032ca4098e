"""Convert the models among a ``pydantic=True`` task's arguments. pydantic is imported only for such a task."""

from __future__ import annotations

import hashlib
import json
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING

from celery_lockable.compat.validation import Arguments

if TYPE_CHECKING:
    from pydantic import BaseModel


def convert_models(arguments: Arguments, convert: Callable[[BaseModel], object]) -> Arguments:
    from pydantic import BaseModel

    def each(value: object) -> object:
        return convert(value) if isinstance(value, BaseModel) else value

    args, kwargs = arguments
    return [each(value) for value in args], {name: each(value) for name, value in kwargs.items()}


def as_dict(model: BaseModel) -> object:
    return model.model_dump(mode="json", by_alias=True)


def key_data(value: object) -> object:
    """A model, or a part of one, as data for a key.

    ``model_dump`` would not do. It hides secrets and excluded fields, so different calls would look alike, and it
    lists a set in an order that differs between processes.
    """
    from pydantic import BaseModel
    from pydantic_core import to_jsonable_python

    if isinstance(value, BaseModel):
        return {
            type(value).__name__: {
                name: _field_data(value, name, item) for name, item in value if _is_in_key(value, name)
            }
        }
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


def _text(data: object) -> str:
    return json.dumps(data, sort_keys=True)


def _field_data(model: BaseModel, name: str, item: object) -> object:
    from pydantic_core import PydanticSerializationError

    try:
        return key_data(item)
    except PydanticSerializationError:  # only the model knows how to dump a type of the user's own
        return model.model_dump(mode="json", include={name})


def _is_in_key(model: BaseModel, name: str) -> bool:
    """Whether a field counts in the key. A ``default_factory``'s value does not, as a UUID or a time never repeats."""
    field = type(model).model_fields.get(name)
    if field is None or field.default_factory is None or getattr(field, "default_factory_takes_validated_data", False):
        return True
    if name not in model.model_fields_set:
        return False
    return (getattr(model, name) == field.get_default(call_default_factory=True)) is not True
