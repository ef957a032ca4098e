"""Remembers which thread or asyncio task entered a ``with`` block that is open in a generator.

Another thread or task may resume or close the generator, as with a streamed response, and must find its permit.
"""

from __future__ import annotations

import inspect
from types import FrameType

from celery_lockable.locks.holdings import Holdings
from celery_lockable.per_process import PerProcess

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR

#: By :func:`generator_id`, the owner of each open block, outermost first.
_in_generators: PerProcess[dict[int, list[Holdings]]] = PerProcess(dict)


def generator_id(frame: FrameType) -> int | None:
    """An id for the generator that runs in this frame, or None if the frame is not a generator's."""
    return id(frame) if frame.f_code.co_flags & _GENERATOR else None


def note_entry(generator: int, holdings: Holdings) -> None:
    _in_generators.get().setdefault(generator, []).append(holdings)


def who_entered(generator: int | None) -> Holdings | None:
    """Remove and return the holdings of whoever entered the generator's innermost open block, if it has one."""
    if not (generator and (blocks := _in_generators.get().get(generator))):
        return None
    if len(blocks) == 1:
        del _in_generators.get()[generator]
    return blocks.pop()
