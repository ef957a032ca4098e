"""Turn a call's arguments into a key that is the same in every process and Python version."""

from __future__ import annotations

import hashlib
import inspect
import json
import pickle
import re
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import lru_cache, partial
from string import Formatter
from typing import TYPE_CHECKING, Any

from kombu.utils import json as kombu_json

from celery_lockable import values
from celery_lockable.compat.types import Task
from celery_lockable.compat.validation import Arguments, validator_of
from celery_lockable.errors import ConfigurationError

if TYPE_CHECKING:
    from pydantic import BaseModel

_as_sent = kombu_json.JSONEncoder().encode
_sorted = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode
_UNENCODABLE = (TypeError, ValueError, RecursionError)
_PLACEHOLDER = re.compile(r"\{(\w+)(?:[.\[:!][^{}]*)?\}")
_SCALARS = frozenset({str, int, float, bool, type(None)})

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # An annotation may use a name that is imported only under TYPE_CHECKING, so it must not be evaluated.
    _signature = partial(inspect.signature, annotation_format=Format.STRING)
else:
    _signature = inspect.signature


def _canonical(value: object) -> str:
    """The value as sorted JSON. It is encoded and decoded first, so that it looks as it will in the worker."""
    return _sorted(json.loads(_as_sent(value)))


def _encodable(value: object) -> bool:
    with suppress(*_UNENCODABLE):
        return bool(_canonical(value))
    return False


class Parameters:
    """One task's parameters. They give each argument its name, so that ``f(1)`` and ``f(a=1)`` get one key."""

    def __init__(self, task: Task) -> None:
        self._task_name = task.name
        self._signature = _signature(task.run)
        parameters = self._signature.parameters.values()
        self._var_keyword = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), None)
        self._plain = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        by_position = (p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
        self._positions = {name: index for index, name in enumerate(by_position)}
        self._all_plain = len(self._plain) == len(parameters)
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        # A default that JSON cannot encode, such as a sentinel, is never sent, so it is left out of the key.
        self._local_defaults = {name: value for name, value in self._defaults.items() if not _encodable(value)}
        #: None unless the task has ``pydantic=True``.
        self.validate = validator_of(task, list(self._signature.parameters))

    def check(self, names: Sequence[str], option: str) -> None:
        """Refuse a name that is not a parameter. If the task takes ``**kwargs``, only a call can tell."""
        if not self._var_keyword:
            for name in names:
                if name not in self._signature.parameters:
                    raise self._lacks(name, option)

    def check_takes_one_value(self, name: str, option: str) -> None:
        """Refuse a name that is not a parameter, or that is ``*args`` or ``**kwargs``."""
        parameter = self._signature.parameters.get(name)
        if parameter is None or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise self._lacks(name, option)

    def place_of(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> int | str | None:
        """Where a call has this argument: its index in ``args``, its key in ``kwargs``, or None if it is left out."""
        if name in self._positions and self._positions[name] < len(args):
            return self._positions[name]
        return name if name in kwargs else None

    def pickled_digest(self, args: Sequence[object], kwargs: Mapping[str, object], ignore: str) -> str:
        """The md5 of arguments that JSON cannot encode. Other arguments never share it, but equal ones may not."""
        others = {name: value for name, value in self._bind(args, kwargs).items() if name != ignore}
        return hashlib.md5(pickle.dumps(sorted(others.items())), usedforsecurity=False).hexdigest()

    def is_template(self, text: str) -> bool:
        """Whether ``text`` has ``{name}`` for one of the task's parameters."""
        return any(f"{{{name}}}" in text for name in self._signature.parameters)

    def unfilled_in(self, text: str, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
        """Whether ``text`` has a placeholder for an argument. One that came from the arguments themselves is data."""
        return any(
            (found[1] in self._signature.parameters or found[1] in kwargs)
            and f"{{{found[1]}" not in values.as_text((args, kwargs))
            for found in _PLACEHOLDER.finditer(text)
        )

    def digest(
        self,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        only: Sequence[str] | None,
        ignore: Sequence[str],
        option: str = "lock_key",
    ) -> str:
        """The md5 of the arguments that count."""
        bound = self._bind(args, kwargs)
        if only is not None:
            bound = self._pick(bound, only, "lock_args")
        for name in ignore:
            bound.pop(name, None)
            if self._var_keyword in bound:
                bound[self._var_keyword] = {
                    key: value for key, value in bound[self._var_keyword].items() if key != name
                }
        for name, default in self._local_defaults.items():
            if name in bound and bound[name] is default:
                del bound[name]
        try:
            text = _sorted(bound) if _SCALARS.issuperset(map(type, bound.values())) else _canonical(bound)
        except _UNENCODABLE:
            other_cure = ", or leave the argument out with lock_args or lock_ignore" * (option == "lock_key")
            name = next((name for name, value in bound.items() if not _encodable(value)), "?")
            raise ConfigurationError(
                f"{self._task_name}: the argument {name!r} cannot be part of a {option.replace('_', ' ')}, as JSON "
                f"cannot encode it. Give the task a {option}{other_cure}."
            ) from None
        return hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()

    def format(self, template: str, option: str, args: Sequence[object], kwargs: Mapping[str, object]) -> str:
        """Fill in the placeholders of ``template`` from the call's arguments."""
        names = placeholders(template, option)
        if not names:
            return template.format()
        chosen = self._pick(self._bind(args, kwargs), names, option)
        try:
            return _KeyFormatter(has_models=self.validate is not None).vformat(template, (), chosen)
        except (LookupError, AttributeError, *_UNENCODABLE) as error:
            raise ConfigurationError(
                f"{self._task_name}: {option} {template!r} cannot be filled from this call's arguments "
                f"({type(error).__name__}). Each placeholder must lead to a value that JSON can encode; "
                f"otherwise make {option} a method."
            ) from None

    def _bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
        if self._all_plain:  # the usual case, in a fifth of the time that `inspect` takes
            given = dict(zip(self._plain, args, strict=False), **kwargs)
            whole = self._defaults | given
            if len(given) == len(args) + len(kwargs) and whole.keys() == self._signature.parameters.keys():
                return whole
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self._task_name}(): {error}") from None
        bound.apply_defaults()
        return dict(bound.arguments)

    def _pick(self, bound: dict[str, Any], names: Sequence[str], option: str) -> dict[str, object]:
        known = bound[self._var_keyword] | bound if self._var_keyword else bound
        try:
            return {name: known[name] for name in names}
        except KeyError as error:
            raise self._lacks(error.args[0], option) from None

    def _lacks(self, name: str, option: str) -> ConfigurationError:
        return ConfigurationError(
            f"{option} names {name!r}, but {self._task_name} has no such argument; "
            f"its parameters are ({', '.join(self._signature.parameters)})"
        )


@lru_cache(maxsize=1024)
def placeholders(template: str, option: str) -> tuple[str, ...]:
    """The parameters that a format string uses."""
    values.key(template, option)
    try:
        fields = [field for _, field, _, _ in Formatter().parse(template) if field is not None]
    except ValueError as error:
        raise ConfigurationError(f"{option} {template!r} is not a valid format string: {error}") from None
    names = tuple(re.split(r"[.\[]", field)[0].strip() for field in fields)
    if not all(name.isidentifier() for name in names):
        raise ConfigurationError(
            f"{option} {template!r} must name a parameter in each placeholder, as in '{{user_id}}'"
        )
    return names


class _KeyFormatter(Formatter):
    """Fills placeholders from JSON. An object's ``repr`` could hold an address, or be the same for two objects."""

    def __init__(self, *, has_models: bool) -> None:
        self._has_models = has_models

    def get_field(self, field_name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[object, object]:
        value, name = super().get_field(field_name.strip(), args, kwargs)
        if self._has_models and not _encodable(value):
            value = key_data(value)
        if type(value) not in _SCALARS:
            value = kombu_json.loads(_as_sent(value))
        return (_canonical(value) if isinstance(value, (list, dict)) else value), name


# The models among the arguments of a `pydantic=True` task. pydantic is imported only for such a task.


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
