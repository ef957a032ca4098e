"""Choosing keys and calls by patterns, in which ``*`` is the one wildcard."""

from __future__ import annotations

import fnmatch
import glob
import re
from collections.abc import Callable

from celery_lockable import values
from celery_lockable.errors import ConfigurationError


def wildcard(pattern: str) -> Callable[[str], object]:
    """Return a test of whether a whole text matches the pattern."""
    return re.compile(fnmatch.translate("*".join(map(glob.escape, pattern.split("*"))))).match


class CallFilter:
    """Chooses calls by their task's name and their lane. A call without a lane matches no pattern for lanes."""

    def __init__(self, task: str | None, lane: str | None) -> None:
        self._task = None if task is None else values.key(getattr(task, "name", task), "task").strip()
        self._lane = None if lane is None else values.key(lane, "lane")
        self._matches_task = None if self._task is None else wildcard(self._task)
        self._matches_lane = None if self._lane is None else wildcard(self._lane)

    def __bool__(self) -> bool:
        return not (self._task is None and self._lane is None)

    def __str__(self) -> str:
        given = {"task": self._task, "lane": self._lane}
        return " and ".join(f"the {what} {pattern!r}" for what, pattern in given.items() if pattern is not None)

    def require(self, change: str, other_way: str) -> None:
        """Refuse a change that names no calls, so that a forgotten argument cannot reach them all."""
        if not self:
            raise ConfigurationError(f"{change} needs {other_way}, a task or a lane; for all calls, give the task '*'")

    def matches(self, task: str, *lanes: str | None) -> bool:
        """``lanes`` are the call's concurrency key and its debounce key."""
        if self._matches_task and not self._matches_task(task):
            return False
        return not self._matches_lane or any(self._matches_lane(lane) for lane in lanes if lane is not None)
