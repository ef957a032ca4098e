"""Steps, scores and positions, as users write them and as Redis wants them."""

from __future__ import annotations

import math
import operator
from contextlib import suppress
from decimal import Decimal
from typing import Any, SupportsIndex

from celery_lockable.errors import ConfigurationError

#: Lua's numbers are exact for the sum of any two of these.
MAX_WHOLE = 10**15


def real(value: Any, name: str) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and not math.isnan(number := float(value)):
            return number
    raise ConfigurationError(f"{name} must be a number, not {value!r:.80}")


def whole(value: Any, name: str) -> int:
    number = real(value, name)
    if not (number.is_integer() and abs(number) <= MAX_WHOLE):
        raise ConfigurationError(f"{name} must be a whole number within ±{MAX_WHOLE:,}, not {value!r:.80}")
    return int(number)


def step(value: Any, name: str) -> int | float | Decimal:
    """A number that keeps its type."""
    number = real(value, name)
    if isinstance(value, str):
        with suppress(ValueError):
            return int(value)
    return value if isinstance(value, (int, Decimal)) else number


def position(index: SupportsIndex) -> int:
    return max(-MAX_WHOLE, min(operator.index(index), MAX_WHOLE))


def inclusive(start: SupportsIndex | None, stop: SupportsIndex | None) -> tuple[int, int]:
    """The first and last position that Redis takes for Python's ``[start:stop]``."""
    if stop is not None and position(stop) == 0:
        return 1, 0
    return 0 if start is None else position(start), -1 if stop is None else position(stop) - 1
