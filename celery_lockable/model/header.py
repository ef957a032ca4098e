"""The message header, through which a caller and a worker meet. Its value is JSON text.

A later release may add fields, which this one ignores. If a worker would be wrong to ignore something, that release
raises ``"v"`` or lists it under ``"limits"``. In every version, ``"task"`` and ``"id"`` name the header's call.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import cast

from celery_lockable import values
from celery_lockable.errors import ConfigurationError, LockableError
from celery_lockable.model.run_limits import KINDS, RunLimit, in_order
from celery_lockable.model.second_calls import Debounce, Joined, Replace

HEADER = "lockable"
#: A message with this header only shows that calls wait in Redis. Its value is the name of its broker.
NUDGE = "lockable_nudge"
#: A later step of a workflow has this header, which says when the first step was sent.
WORKFLOW_ORDER = "lockable_order"
#: The latest version. A header says 1 unless it has something that a worker of version 1 would be wrong to ignore.
VERSION = 3
#: The number by which ``check`` finds outdated workers. It grows whenever workers learn something that all of them
#: must know before anyone uses it. In version 0.1 it is 1.
GENERATION = 4

#: The options that a call can have. A producer without this package leaves them in the message's properties.
FIRST_CALL_OPTIONS = frozenset(
    {"lock", "lock_until", "lock_key", "lock_bypass", "on_locked", "concurrency_key", "concurrency_limit"}
)
LATER_CALL_OPTIONS = frozenset({"concurrency_replace", "debounce_period", "debounce_key", "debounce_max_wait"})
CALL_OPTIONS = FIRST_CALL_OPTIONS | LATER_CALL_OPTIONS | {"head_start"}

_KNOWN_FIELDS = frozenset({"v", "task", "id", "retries", "lock", "lane", "options", "at", "limits", "call"})
_KNOWN_FIELDS |= {"debounce", "replaces", "joins", "joined", "then", "order", "back_offs", "head_start", "items_at"}
_MAX_LENGTH = 1_000_000
_MAX_DEPTH = 20

#: A token is part of keys, so it has no colon. Nor has it a lone surrogate, which UTF-8 cannot encode.
_TOKEN = re.compile("[^:\ud800-\udfff]+")


class MalformedHeader(ConfigurationError):
    """The header is invalid. No release could guard the call with it, so the call fails."""


class NewerHeader(LockableError):
    """A later release wrote this header, and a worker of that release can run the call."""


_encode = json.JSONEncoder(separators=(",", ":")).encode


@dataclass
class LockPart:
    """A call's task lock, as its header carries it."""

    key: str
    mode: str  # "period", "started" or "finished"
    period: float  # in the last two modes, the longest wait in the broker
    ticket: str  # names one attempt; copies of its message have the same ticket
    admitted: bool = False  # True if the call is never skipped as a duplicate, as for a retry
    # ``lock_until="succeeded"`` is the mode "finished" with these:
    keeps: float = 0  # a success keeps the lock until so many seconds after ``since``
    since: int = 0  # when the first attempt was accepted, in ms on Redis's clock. The first worker fills it in.
    digest: str = ""  # of the arguments, if they are no part of the key

    def encode(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if value or name == "admitted"}


@dataclass
class LanePart:
    """A call's lane: its concurrency key, and how many calls with that key may run at once."""

    key: str
    limit: int


@dataclass
class CallPart:
    """One attempt, as the scheduler knows it."""

    id: str
    #: None until the scheduler has the call. It tells a call that has ended from one that Redis has lost.
    ticket: str | None = None
    #: The sender's name for the broker.
    broker: str = ""
    #: True for any message but the call's first.
    is_copy: bool = False
    #: The task has rejected the call, and this message is only on its way to a dead-letter exchange.
    is_rejected: bool = False
    #: In a running task: the name of this start.
    token: str | None = None


@dataclass
class Header:
    """The content of the ``lockable`` header: what guards one call.

    It names its call by task and id, because Celery copies headers to retries and to a chord's body.
    """

    task: str
    id: str
    retries: int = 0
    lock: LockPart | None = None
    lane: LanePart | None = None
    options: Mapping[str, object] | None = None  # call options that only the worker can resolve
    unknown: dict[str, object] = field(default_factory=dict)  # a later release's optional fields, which are passed on
    sent_at: float | None = None  # the caller's Unix time
    limits: tuple[RunLimit, ...] = ()
    call: CallPart | None = None
    order: int | None = None  # when it was sent, in microseconds on Redis's clock, if it may reach Redis late
    back_offs: int = 0  # how often this attempt has backed off
    debounce: Debounce | None = None
    replaces: Replace | None = None
    joins: bool = False  # whether it would join the holder of its lock
    joined: Joined | None = None
    then: Header | None = None  # the header that a joined call has if it must run after all
    head_start: float = 0
    items_at: int | str | None = None  # for a batch: the position or the keyword of the argument with its items

    @property
    def has_limits(self) -> bool:
        return self.lock is not None or self.is_scheduled

    @property
    def is_scheduled(self) -> bool:
        return bool(self.call or self.lane or self.limits or self.debounce)

    def encode(self) -> str:
        return _encode(self._record())

    def _record(self) -> dict[str, object]:
        version = VERSION if self.is_scheduled or self.replaces or (self.lock and self.lock.keeps) else 1
        record = {"v": version, "task": self.task, "id": self.id, "retries": self.retries, **self.unknown}
        if self.limits:
            record["limits"] = [limit.encode() for limit in self.limits] + cast(list[object], record.get("limits", []))
        optional = {
            "debounce": self.debounce and vars(self.debounce),
            "replaces": self.replaces and vars(self.replaces),
            "joined": vars(self.joined) if self.joined and version > 1 else None,
            "call": self.call and {name: value for name, value in vars(self.call).items() if value},
            "order": self.order or None,
            "back_offs": self.back_offs or None,
            "head_start": self.head_start or None,
            "items_at": self.items_at,
            "then": self.then and self.then._record(),
            "joins": self.joins or None,
            "at": self.sent_at or None,
            "lock": self.lock and self.lock.encode(),
            "lane": self.lane and vars(self.lane),
            "options": self.options,
        }
        return record | {name: value for name, value in optional.items() if value is not None}

    @classmethod
    def decode(cls, text: object, task: str, task_id: str | None) -> Header | None:
        """Read the header, or return None if it is missing or another call's. Raise MalformedHeader or NewerHeader."""
        if text is None:
            return None
        try:
            record = parse(text)
            if "task" in record and "id" in record and (record["task"], record["id"]) != (task, task_id):
                return None
            return _read(record, task, task_id)
        except ConfigurationError as error:
            raise MalformedHeader(
                f"the {HEADER!r} header of {task}[{task_id}] is malformed: {error}. "
                "Only celery_lockable should write that header; make the call again without it"
            ) from None

    def for_task(self) -> Header:
        """The header as the task sees it, and so as its retry has it."""
        return replace(self, joined=None, then=None) if self.joined else self

    def for_attempt(self, retries: int, rejections: int = 0) -> Header:
        """Give a new attempt its own tickets, so that it is not mistaken for a copy of the attempt before it.

        Two kinds of attempt arrive with an unchanged header: the retry of a task that is not a LockableTask, and a
        rejected message that was sent back from a dead-letter queue.
        """
        if retries == self.retries and not rejections:
            return self
        suffix = f"{retries}.{rejections}" if rejections else retries
        lock = self.lock and replace(self.lock, ticket=f"{self.lock.ticket}.{suffix}", admitted=True)
        call = self.call and CallPart(f"{self.call.id}.{suffix}")
        return replace(self, retries=retries, lock=lock, call=call, back_offs=0, debounce=None, replaces=None)


def parse(text: object) -> dict[str, object]:
    """A header's fields, unchecked."""
    if not isinstance(text, (str, bytes)):
        raise values.wrong("it", "JSON text", text)
    if len(text) > _MAX_LENGTH:
        raise ConfigurationError(f"it is {len(text):,} characters long, and the most is {_MAX_LENGTH:,}")
    try:
        record = json.loads(text)
    except RecursionError:
        raise ConfigurationError("it is nested too deeply") from None
    except ValueError:
        raise values.wrong("it", "JSON text", text) from None
    return _object(record, "it")


def _read(record: dict[str, object], task: str, task_id: str | None) -> Header:
    known, optional = _check_version(record, f"{task}[{task_id}]")
    if task_id is None or "task" not in record or "id" not in record:
        raise ConfigurationError("it must name its task and id")
    retries, options = record.get("retries"), record.get("options")
    if not isinstance(retries, int):
        raise values.wrong("retries", "a whole number", retries)
    unknown = {name: value for name, value in record.items() if name not in _KNOWN_FIELDS}
    if optional:
        unknown["limits"] = optional
    if (options or unknown) and _is_deeper(record, _MAX_DEPTH):  # `encode` could run out of stack
        raise ConfigurationError("it is nested too deeply")
    header = Header(
        task,
        task_id,
        retries,
        lock=_read_lock(record["lock"], task, task_id) if "lock" in record else None,
        lane=_read_lane(record["lane"]) if "lane" in record else None,
        options=None if options is None else _object(options, "options"),
        unknown=unknown,
        sent_at=at if isinstance(at := record.get("at"), float) and 0 < at < math.inf else None,
        limits=in_order(map(RunLimit.decode, known)) if known else (),
        call=_read_call(record["call"], task_id) if "call" in record else None,
        order=order if type(order := record.get("order")) is int and 0 < order < 2**53 else None,
        back_offs=values.count(record.get("back_offs", 0), "back_offs", least=0),
        joins=record.get("joins") is True,
        head_start=values.head_start(record.get("head_start", 0), "head_start"),
        items_at=place if isinstance(place := record.get("items_at"), (int, str)) else None,
    )
    if record["v"] != 1:
        _read_second_call(record, header)
    return header


def _read_second_call(record: dict[str, object], header: Header) -> None:
    """Fill in the parts of ``header`` that say whether the call is debounced, replaces others or has joined one."""
    if "debounce" in record:
        header.debounce = Debounce.decode(_object(record["debounce"], "debounce"))
    if "replaces" in record:
        header.replaces = Replace.decode(_object(record["replaces"], "replaces"))
    if "then" in record:
        if "then" in (then := _object(record["then"], "then")):
            raise ConfigurationError("it is nested too deeply")
        header.then = _read(then, header.task, header.id)
    if "joined" in record:
        if not (header.then and header.then.lock):
            raise ConfigurationError("a joined call must have a lock to take if it has to run")
        header.joined = Joined.decode(_object(record["joined"], "joined"))


def _check_version(record: dict[str, object], call: str) -> tuple[list[dict[str, object]], list[dict[str, object]]]:
    """Return the limits of the kinds that this release knows, and the optional ones of other kinds."""
    version, limits = record.get("v"), record.get("limits", [])
    if type(version) is not int or version < 1:
        raise values.wrong("v", "a version number", version)
    if version > VERSION:
        raise NewerHeader(f"{call} was sent by a later celery_lockable (format {version}); upgrade this worker")
    if not isinstance(limits, list):
        raise values.wrong("limits", "a list", limits)
    for limit in limits:
        if not isinstance(kind := _object(limit, "each of its limits").get("kind"), str):
            raise values.wrong("a limit's kind", "a string", kind)
        if kind not in KINDS and limit.get("optional") is not True:
            needed = f"it needs a limit of the kind {values.shown(kind)}"
            raise NewerHeader(f"{call} was sent by a later celery_lockable ({needed}); upgrade this worker")
    return [it for it in limits if it["kind"] in KINDS], [it for it in limits if it["kind"] not in KINDS]


def _read_call(value: object, task_id: str) -> CallPart:
    part = _object(value, "call")
    ticket, broker, token = (
        _token(part[name], f"call.{name}", task_id) if name in part else None for name in ("ticket", "broker", "token")
    )
    flags = (part.get("is_copy") is True, part.get("is_rejected") is True)
    return CallPart(_token(part.get("id"), "call.id", task_id), ticket, broker or "", *flags, token)


def _read_lock(value: object, task: str, task_id: str) -> LockPart:
    part = _object(value, "lock")
    mode, period, admitted = part.get("mode"), part.get("period"), part.get("admitted", False)
    if not isinstance(mode, str) or mode not in ("period", "started", "finished"):
        raise values.wrong("lock.mode", "'period', 'started' or 'finished'", mode)
    if isinstance(period, bool) or not isinstance(period, (int, float)) or not 0 < period <= values.MAX_SECONDS:
        raise values.wrong("lock.period", "a number of seconds, above 0 and up to 100 years", period)
    if not isinstance(admitted, bool):
        raise values.wrong("lock.admitted", "true or false", admitted)
    key = _key(part.get("key"), "lock.key", task)
    lock = LockPart(key, mode, period, _token(part.get("ticket"), "lock.ticket", task_id), admitted)
    if "keeps" in part and mode == "finished":
        lock.keeps = values.seconds(part["keeps"], "lock.keeps")
        lock.since = values.whole(part.get("since", 0), "lock.since")
        lock.digest = _token(part["digest"], "lock.digest") if "digest" in part else ""
    return lock


def _read_lane(value: object) -> LanePart:
    part = _object(value, "lane")
    if type(limit := part.get("limit")) is not int or not 1 <= limit <= values.MAX_COUNT:
        raise values.wrong("lane.limit", f"a whole number from 1 to {values.MAX_COUNT:,}", limit)
    return LanePart(_key(part.get("key"), "lane.key"), limit)


def _key(value: object, name: str, task: str = "") -> str:
    """Check a key. A default lock key starts with its task's name, which does not count towards the longest key."""
    if not isinstance(value, str):
        raise values.wrong(name, "a non-empty string", value)
    values.key(value.removeprefix(task) or value[:1], name)
    return value


def _token(value: object, name: str, task_id: str = "") -> str:
    """Check a token. One made for a plain ``send_task`` starts with the task's id, which may have a colon."""
    if not isinstance(value, str) or not _TOKEN.fullmatch(value.removeprefix(f"{task_id}.")):
        raise values.wrong(name, "a non-empty string without a colon", value)
    return value


def _object(value: object, name: str) -> dict[str, object]:
    if not isinstance(value, dict):
        raise values.wrong(name, "a JSON object", value)
    return value


def _is_deeper(value: object, levels: int) -> bool:
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(levels == 0 or _is_deeper(item, levels - 1) for item in inside)
