"""The header's parts for a call that may meet an earlier call: it is debounced, replaces that call, or joins it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from celery_lockable import values

REPLACE_MODES = ("waiting", "running")


class Circumstances(NamedTuple):
    """The facts that decide whether a call can debounce, replace or join, as its sender or its worker sees them."""

    is_in_a_workflow: bool  # the call has links or later steps, or its caller chose its id
    is_delayed: bool
    is_eager: bool
    ignores_result: bool
    group: str
    parent: str
    serial_queue: Callable[[], str | None]
    backend: Callable[[], object]


@dataclass(frozen=True)
class Debounce:
    """A call's debounce: its burst's key, the quiet seconds that end the burst, and the longest that it may last."""

    key: str
    period: float
    max_wait: float = values.MAX_SECONDS

    @classmethod
    def decode(cls, fields: Mapping[str, object]) -> Debounce:
        key, period = str(fields.get("key")), values.seconds(fields.get("period"), "debounce.period")
        values.key(key[-values.MAX_KEY_LENGTH :], "debounce.key")  # a default key starts with its task's name
        return cls(key, period, values.seconds(fields.get("max_wait"), "debounce.max_wait"))


@dataclass(frozen=True)
class Replace:
    """Which earlier calls a call replaces: only those that wait, or those that run too."""

    mode: str  # one of REPLACE_MODES
    # The new call spares the other calls of its Celery group, and the call that sent it.
    group: str = ""
    parent: str = ""

    @classmethod
    def decode(cls, fields: Mapping[str, object]) -> Replace:
        mode = values.choice(fields.get("mode"), "replace.mode", REPLACE_MODES)
        ids = [fields.get(name) for name in ("group", "parent")]
        return cls(mode, *(values.key(each, "an id in replace") if each else "" for each in ids))


@dataclass
class Joined:
    """The lock's holder whose result a joined call waits for."""

    id: str
    task: str
    #: The name under which all of the holder's joined calls wait in the scheduler.
    awaits: str
    #: When the holder was accepted, in seconds on Redis's clock.
    since: float = 0
    #: The Unix time since which the holder has seemed to be between two attempts.
    retrying_since: float = 0

    @classmethod
    def decode(cls, fields: Mapping[str, object]) -> Joined:
        return cls(
            values.key(fields.get("id"), "joined.id"),
            values.as_text(fields.get("task")),
            values.as_text(fields.get("awaits")),
            values.seconds(fields.get("since"), "joined.since"),
            values.seconds(fields.get("retrying_since"), "joined.retrying_since"),
        )


def group_of(group_id: object, later_steps: Sequence[Mapping[str, Any]] | None) -> str:
    """Return the call's Celery group id. A chain's is only on its last step, which comes first in ``later_steps``."""
    return str(group_id or (later_steps and (later_steps[0].get("options") or {}).get("group_id")) or "")
