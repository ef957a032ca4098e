"""Read values as users write them. ``name`` is the setting or option that an error should name."""

from __future__ import annotations

import ast
import inspect
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from numbers import Real
from uuid import UUID

from celery_lockable.errors import ConfigurationError

Duration = float | timedelta | str
Key = str | int | UUID

_YEAR = 365 * 86400
MAX_SECONDS = 100 * _YEAR
MAX_COUNT = 10**12
MAX_WHOLE = 10**15  # Lua's numbers are exact for the sum of any two
MAX_KEY_LENGTH = 1024
_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))
MIN_LEASE = 0.1

MAX_RATE = 1_000_000
_RATE = re.compile(r"([^/]+?)\s*(?:/|\sper\s)\s*([\d.]*)\s*([a-z]+)")
_RATE_UNITS = {
    word: size
    for words, size in (
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
    )
    for word in words.split()
}

_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def as_text(value: object) -> str:
    """``str(value)``, or nothing for a huge number or a deeply nested list, which Python refuses to print."""
    with suppress(ValueError, RecursionError):
        return str(value)
    return ""


def shown(value: object) -> str:
    """The value as an error message shows it."""
    with suppress(ValueError, RecursionError):
        return f"{value!r:.80}"
    return f"a huge {type(value).__name__}"


def wrong(name: str, expected: str, value: object) -> ConfigurationError:
    return ConfigurationError(f"{name} must be {expected}, not {shown(value)}")


def _number(value: object) -> float:
    """The value as a float, or NaN, which fails every range check."""
    if isinstance(value, (float, int, str, Decimal, Real)) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            return float(value)
    return float("nan")


def seconds(value: object, name: str, *, least: float = 0) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else _number(value)
    if not least <= number <= MAX_SECONDS:
        raise wrong(name, f"seconds or a timedelta, from {least:g} s to 100 years", value)
    return number


def wait_limit(value: object, name: str) -> float:
    """Read a timeout in seconds. None and -1 mean no limit, as in ``threading``."""
    return math.inf if value is None or _number(value) in (-1, math.inf) else seconds(value, name)


def count(value: object, name: str, *, least: int = 1) -> int:
    number = _number(value)
    if not (least <= number <= MAX_COUNT and number.is_integer()):
        raise wrong(name, f"a whole number from {least} to {MAX_COUNT:,}", value)
    return int(number)


def head_start(value: object, name: str) -> float:
    """Read a duration that may be negative."""
    number = value.total_seconds() if isinstance(value, timedelta) else _number(value)
    if not abs(number) <= _YEAR:
        raise wrong(name, "seconds or a timedelta, of at most a year either way", value)
    return number


def cost(value: object, name: str) -> float:
    number = _number(value)
    if not 0 <= number <= MAX_COUNT:
        raise wrong(name, f"a number from 0 to {MAX_COUNT:,}", value)
    return number


def rate(value: object, name: str, *, burst: int = 1, may_be_zero: bool = False) -> float:
    """Read a rate as starts a second, from "10/s", "600 / min", "5 per 10s" or a number."""
    number = _number(value)
    if isinstance(value, str) and len(value) < 100 and (parts := _RATE.fullmatch(value.strip().lower())):
        span = _number(parts[2] or 1) * _RATE_UNITS.get(parts[3], 0)
        number = _number(parts[1]) / span if span else math.nan
    if may_be_zero and number == 0:
        return 0
    if not 0 < number <= MAX_RATE:
        forms = "'10/s', '100/m', '5/h', '1000/d' or a number a second"
        raise wrong(
            name, f"{'0 or more' if may_be_zero else 'above 0'} and at most {MAX_RATE:,}/s, written as {forms}", value
        )
    if burst / number > MAX_SECONDS:
        raise ConfigurationError(f"at the {name} {shown(value)}, a burst of {burst:,} takes over 100 years to earn")
    return number


def real(value: object, name: str) -> float:
    if math.isnan(number := _number(value)):
        raise wrong(name, "a number", value)
    return number


def whole(value: object, name: str) -> int:
    number = _number(value)
    if not (abs(number) <= MAX_WHOLE and number.is_integer()):
        raise wrong(name, f"a whole number within ±{MAX_WHOLE:,}", value)
    return int(number)


def step(value: object, name: str) -> int | float | Decimal:
    """Read an amount to add. An int or a Decimal keeps its type."""
    number = real(value, name)
    if isinstance(value, str):
        with suppress(ValueError):
            return int(value)
    return value if isinstance(value, (int, Decimal)) else number


def check_runs_when_called(function: object, name: str, advice: str) -> None:
    """Refuse anything but a function whose body runs when it is called: no generator, and no async function."""
    if not callable(function):
        raise wrong(name, "a function", function)
    deferred = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(test(body) for test in deferred for body in (function, type(function).__call__)):
        raise ConfigurationError(
            f"{name} cannot be a generator or an async function, whose body runs after the call has returned; {advice}"
        )


def flag(value: object, name: str) -> bool:
    word = as_text(value).strip().lower()
    if word not in _FLAGS:
        raise wrong(name, "True or False", value)
    return _FLAGS[word]


def choice(value: object, name: str, choices: tuple[str, ...]) -> str:
    word = value.strip().lower() if isinstance(value, str) else ""
    if word not in choices:
        raise wrong(name, " or ".join(map(repr, choices)), value)
    return word


def names(value: object, name: str) -> tuple[str, ...]:
    """A list of names, or one string: comma-separated, or a list written out, as in an environment variable."""
    items = _split(value) if isinstance(value, str) else list(value) if isinstance(value, Iterable) else None
    if items is None or not all(isinstance(item, str) for item in items):
        raise wrong(name, "a list of names or one comma-separated string", value)
    return tuple(dict.fromkeys(item.strip() for item in items if item.strip()))


def _split(text: str) -> list[str] | None:
    """Split text into names. Quotes and a list's brackets are parsed, as in a name they would match nothing."""
    text = text.strip()
    if "'" not in text and '"' not in text and not (text.startswith("[") and text.endswith("]")):
        return text.split(",")
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        written = ast.literal_eval(text)
        return written.split(",") if isinstance(written, str) else list(written)
    return None


def key(value: object, name: str) -> str:
    """The name of a lock, lane or object. It is data, so its case and spaces count."""
    if not isinstance(value, (str, int, UUID)) or isinstance(value, bool) or not as_text(value):
        raise wrong(name, "a non-empty string", value)
    text = "".join([value]) if isinstance(value, str) else str(value)  # join reads a str enum's value
    if len(text) > MAX_KEY_LENGTH:
        raise ConfigurationError(f"{name} is {len(text):,} characters long; the most is {MAX_KEY_LENGTH:,}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise wrong(name, "valid Unicode text", value) from None
    return text


def per_time(per_second: float) -> str:
    """Format a rate for people, in the smallest unit in which it is a whole number, as in "100/m"."""
    for unit, size in reversed(_UNITS):
        if (amount := float(f"{per_second * size:.5g}")).is_integer():
            return f"{amount:.0f}/{unit}"
    return f"{per_second:g}/s"


def duration(seconds: float) -> str:
    """Format seconds for people, as in "4.2s" or "14m05s"."""
    if seconds < 60:
        return f"{seconds:.1f}s"
    (unit, size), (small_unit, small) = [pair for pair in _UNITS if pair[1] <= seconds][:2]
    return f"{seconds // size:.0f}{unit}{seconds % size // small:02.0f}{small_unit}"
