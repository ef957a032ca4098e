"""Decides what to do with a guarded message that has just arrived. It does no I/O: facts go in, a plan comes out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from celery_lockable.model.header import CALL_OPTIONS, Header, LanePart, LockPart, MalformedHeader, NewerHeader
from celery_lockable.model.run_limits import RunLimit
from celery_lockable.model.second_calls import Circumstances
from celery_lockable.settings import Settings


class Arrival(NamedTuple):
    """The facts about a received message that :func:`plan` needs."""

    task: str
    id: str
    #: Our header or its text, which a message from plain ``send_task`` may lack.
    header: object
    #: The message's properties. A producer without this package leaves its call options there.
    properties: Mapping[str, object]
    retries: int = 0
    #: How many tasks have replaced themselves under this id.
    replacements: int = 0
    #: How often it has been rejected, and sent back from a dead-letter queue.
    rejections: int = 0
    redelivered: bool = False
    has_eta: bool = False
    #: Whether its task's class lists run limits, which a sender without that code could not put in the header.
    has_run_limits: bool = False
    #: Returns the call's circumstances. That reads the message's body, so it is called only if the options need it.
    circumstances: Callable[[], Circumstances] | None = None


@dataclass(frozen=True)
class Guard:
    """The plan to ask the limits that ``header`` names. The other fields are as in ``limits.protocol.Received``."""

    header: Header
    attempt: str | None
    first_delivery: bool


@dataclass(frozen=True)
class Fail:
    """The plan to record the call's failure, as no worker could run it."""

    error: Exception


@dataclass(frozen=True)
class CannotGuard:
    """The plan to neither run nor drop the call, as another worker may be able to run it."""

    reason: str


@dataclass(frozen=True)
class LeaveToCelery:
    """The plan when no limit applies. Celery runs the call, or reports an unknown task or an unreadable body."""


Plan = Guard | Fail | CannotGuard | LeaveToCelery


class Options(Protocol):
    """One call's options: see ``calls.options.CallOptions``."""

    def lock(self, settings: Settings, ticket: str) -> LockPart | None: ...

    def lane(self) -> LanePart | None: ...

    def run_limits(self) -> tuple[RunLimit, ...]: ...

    def head_start(self, header: Header) -> float: ...

    def check_items(self) -> int | str | None: ...

    @property
    def answers_second_calls(self) -> bool: ...

    def answer_second_calls(self, header: Header, call: Circumstances) -> None: ...


#: Lays call options over the task's own, or returns None if the task is unknown or the body unreadable.
ReadOptions = Callable[[Mapping[str, object]], Options | None]


def plan(arrival: Arrival, settings: Settings, read_options: ReadOptions) -> Plan:
    try:
        given = arrival.header
        header = given if isinstance(given, Header) else Header.decode(given, arrival.task, arrival.id)
    except NewerHeader as error:
        return CannotGuard(str(error))
    except MalformedHeader as error:
        return Fail(error)
    header = header and header.for_attempt(arrival.retries, arrival.rejections)
    if header and header.options is None and (header.limits or header.joined or not arrival.has_run_limits):
        return _guard(arrival, header, None)
    try:
        return _from_options(arrival, header, settings, read_options)
    except Exception as error:  # a wrong option, or an error in the task's own key method
        return Fail(error)


def _from_options(arrival: Arrival, header: Header | None, settings: Settings, read_options: ReadOptions) -> Plan:
    """Make the plan from the call's options, working out the limits that its sender did not."""
    given = header.options if header else {name: arrival.properties.get(name) for name in CALL_OPTIONS}
    options = read_options({name: value for name, value in (given or {}).items() if value is not None})
    if options is None:
        return LeaveToCelery()
    lacks_only_run_limits = header is not None and header.options is None
    header = header or Header(arrival.task, arrival.id, arrival.retries)
    lock, lane = header.lock, header.lane
    ticket = lock.ticket if lock else header.call.id if header.call else None
    attempt = f"{arrival.id}.{arrival.retries}.{arrival.replacements}"
    limits = header.limits or options.run_limits()
    if not lacks_only_run_limits:
        lock = lock or options.lock(settings, ticket or attempt)
        lane = lane or options.lane()
    header = replace(header, lock=lock, lane=lane, options=None, limits=limits)
    is_first_attempt = not (
        arrival.retries or arrival.rejections or lacks_only_run_limits or (header.call and header.call.ticket)
    )
    if is_first_attempt and options.answers_second_calls and arrival.circumstances:
        has_no_time = header.order is None
        options.answer_second_calls(header, arrival.circumstances())
        if has_no_time and arrival.redelivered:  # it may be far older than the calls that it would replace
            header.replaces = None
            header.debounce = header.debounce and replace(header.debounce, key=f"{header.debounce.key} (redelivered)")
    options.check_items()
    header.head_start = header.head_start or options.head_start(header)
    return _guard(arrival, header, None if ticket else attempt)


def _guard(arrival: Arrival, header: Header, attempt: str | None) -> Guard:
    """Make the ``Guard`` plan, deciding whether this message is a new call or the broker's copy of an earlier one.

    The ticket cannot tell: plain calls may share a task id, and a dead letter may be sent back twice. The second call
    must run, so it counts as new unless it may be a copy. A Redis broker copies a message that waits for its ETA past
    the visibility timeout, and the original then lacks the ``redelivered`` flag.
    """
    may_share_name = (attempt is not None and not arrival.has_eta) or arrival.rejections > 0
    return Guard(header, attempt, first_delivery=may_share_name and not arrival.redelivered)
