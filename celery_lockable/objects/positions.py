"""Python's indexes and slices, as Redis wants them."""

from __future__ import annotations

import operator
from typing import SupportsIndex

from celery_lockable.values import MAX_WHOLE


def position(index: SupportsIndex) -> int:
    """An index, clamped to the range in which Lua's numbers are exact."""
    return max(-MAX_WHOLE, min(operator.index(index), MAX_WHOLE))


def inclusive(start: SupportsIndex | None, stop: SupportsIndex | None) -> tuple[int, int]:
    """The first and last position that Redis takes for Python's ``[start:stop]``."""
    if stop is not None and position(stop) == 0:
        return 1, 0
    return 0 if start is None else position(start), -1 if stop is None else position(stop) - 1
