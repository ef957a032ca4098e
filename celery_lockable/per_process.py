"""Keeps the state that a forked child must not share, such as threads, sockets and what the process holds."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """Gives each process its own result of ``make``, on first use. Threads that race may each call ``make``.

    It goes by the process id, because servers that fork in C, such as uWSGI, run none of Python's fork hooks.
    A child keeps its parent's value unused, so that no destructor closes what the parent still needs.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._by_pid: dict[int, T] = {}

    def get(self) -> T:
        try:
            return self._by_pid[os.getpid()]
        except KeyError:
            return self._by_pid.setdefault(os.getpid(), self._make())
