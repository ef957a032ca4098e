"""The message header, through which a caller and a worker meet. Its value is JSON text."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from typing import Any

from celery_lockable.errors import ConfigurationError, LockableError

HEADER = "lockable"
VERSION = 1

#: The options of ours that a call can have. A producer without this package leaves them in the message's properties.
CALL_OPTIONS = frozenset(
    {"lock", "lock_until", "lock_key", "lock_bypass", "on_locked", "concurrency_key", "concurrency_limit"}
)


class MalformedHeader(ConfigurationError):
    """No release could guard the call with this header, so the call fails."""


class NewerHeader(LockableError):
    """A later release wrote this header, and a worker of that release can run the call."""


_encode = json.JSONEncoder(separators=(",", ":")).encode


@dataclass
class LockPart:
    key: str
    mode: str  # "period", "started" or "finished"
    period: float  # in the last two modes, the longest wait in the broker
    ticket: str
    admitted: bool = False


@dataclass
class LanePart:
    key: str
    limit: int
    call: str
    ticket: str | None = None  # None until the lane admits the call


@dataclass
class Header:
    """Celery copies headers to retries and to a chord's body, so this one says whose it is."""

    task: str
    id: str
    retries: int = 0
    lock: LockPart | None = None
    lane: LanePart | None = None
    options: dict[str, Any] | None = None  # call options that only the worker can resolve

    def encode(self) -> str:
        record: dict[str, Any] = {"v": VERSION, "task": self.task, "id": self.id, "retries": self.retries}
        if self.lock:
            record["lock"] = vars(self.lock)
        if self.lane:
            record["lane"] = vars(self.lane)
        if self.options is not None:
            record["options"] = self.options
        return _encode(record)

    @classmethod
    def decode(cls, text: Any, task: str, task_id: str | None) -> Header | None:
        """The header, if ``text`` is one and belongs to this call."""
        try:
            record = json.loads(text)
            if record["v"] > VERSION:
                raise NewerHeader(
                    f"task {task_id!r} was sent by a later celery_lockable (format {record['v']}); upgrade this worker"
                )
            if (record["task"], record["id"]) != (task, task_id):
                return None
            lock = LockPart(**record["lock"]) if "lock" in record else None
            lane = LanePart(**record["lane"]) if "lane" in record else None
            return cls(task, record["id"], record["retries"], lock, lane, record.get("options"))
        except (TypeError, ValueError, KeyError):
            return None

    def for_attempt(self, retries: int, rejections: int = 0) -> Header:
        """Two new attempts come with the header as it was, and must not look like copies of the earlier one.

        One is the retry of a task that is no LockableTask. The other is a rejected message that was sent back from
        a dead-letter queue.
        """
        if retries == self.retries and not rejections:
            return self
        suffix = f"{retries}.{rejections}" if rejections else retries
        lock = self.lock and replace(self.lock, ticket=f"{self.lock.ticket}.{suffix}", admitted=True)
        lane = self.lane and replace(self.lane, call=f"{self.lane.call}.{suffix}", ticket=None)
        return replace(self, retries=retries, lock=lock, lane=lane)
