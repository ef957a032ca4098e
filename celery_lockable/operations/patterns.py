"""Chooses calls by an id, or by patterns in which ``*`` is the one wildcard."""

from __future__ import annotations

import fnmatch
import glob
import re
from functools import lru_cache

from celery_lockable import values
from celery_lockable.errors import ConfigurationError


def read_task_id(given: object) -> str:
    """Read a task id, which may be given as an AsyncResult."""
    return values.key(getattr(given, "id", given), "the task id").strip()


def matches(pattern: str, text: str) -> bool:
    """Whether the whole text matches the pattern."""
    return _compiled(pattern).match(text) is not None


@lru_cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate("*".join(map(glob.escape, pattern.split("*")))))


class CallFilter:
    """Chooses calls by their task's name and their lane. A call without a lane matches no pattern for lanes."""

    def __init__(self, task: str | None, lane: str | None) -> None:
        self._task = None if task is None else values.key(getattr(task, "name", task), "task").strip()
        self._lane = None if lane is None else values.key(lane, "lane")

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
        """Whether a call is chosen. ``lanes`` are its concurrency key and its debounce key."""
        if self._task is not None and not matches(self._task, task):
            return False
        return self._lane is None or any(matches(self._lane, lane) for lane in lanes if lane is not None)
