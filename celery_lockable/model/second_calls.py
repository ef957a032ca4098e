"""What a header says of a call that may meet an earlier one: it is debounced, it replaces that one, or it joins it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from celery_lockable import values

REPLACE_MODES = ("waiting", "running")


class Circumstances(NamedTuple):
    """What decides whether a call can use these options, as its sender or its worker sees it."""

    is_in_a_workflow: bool  # it has links or later steps, or its caller chose its id
    is_delayed: bool
    is_eager: bool
    ignores_result: bool
    group: str
    parent: str
    serial_queue: Callable[[], str | None]
    backend: Callable[[], object]


@dataclass(frozen=True)
class Debounce:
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
    mode: str  # one of REPLACE_MODES
    # It spares the other calls of its group, and the call that sent it.
    group: str = ""
    parent: str = ""

    @classmethod
    def decode(cls, fields: Mapping[str, object]) -> Replace:
        mode = values.choice(fields.get("mode"), "replace.mode", REPLACE_MODES)
        ids = [fields.get(name) for name in ("group", "parent")]
        return cls(mode, *(values.key(each, "an id in replace") if each else "" for each in ids))


@dataclass
class Joined:
    """The call whose result this one waits for."""

    id: str
    task: str
    #: The name under which all of its joined calls wait in the scheduler.
    awaits: str
    #: When it was accepted, in seconds on Redis's clock.
    since: float = 0
    #: The Unix time since which that call has seemed to be between two attempts.
    retrying_since: float = 0

    @classmethod
    def decode(cls, fields: Mapping[str, object]) -> Joined:
        names = (values.as_text(fields.get(name)) for name in ("task", "awaits"))
        since, retrying_since = (
            values.seconds(fields.get(name), f"joined.{name}") for name in ("since", "retrying_since")
        )
        return cls(values.key(fields.get("id"), "joined.id"), next(names), next(names), since, retrying_since)


def group_of(group_id: object, later_steps: Sequence[Mapping[str, Any]] | None) -> str:
    """Celery gives a chain's group only to its last step, which comes first in the list."""
    return str(group_id or (later_steps and (later_steps[0].get("options") or {}).get("group_id")) or "")
