"""The scheduler stores the calls that must wait, and decides when each starts. It is a set of scripts in Redis.

This file has the commands that run them. ``scripts/calls.lua`` describes a call's states, and ``scheduled_calls/`` is
what callers and workers do with the answers.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from celery_lockable.model.routes import LEAST_URGENT
from celery_lockable.store import Store
from celery_lockable.store.commands import Command, Reply, T, ignore
from celery_lockable.store.lease import DEDUP_SECONDS, Lease, millis, new_token, process_name
from celery_lockable.values import MAX_COUNT

#: How a group's calls reach a worker: taken from Redis, published once they are ready, or read from a serial queue.
Route = Literal["taken", "published", "serial"]

_encode = json.JSONEncoder(separators=(",", ":")).encode


@dataclass
class Handed:
    """A call that a script has handed to us: to ``start`` it, to ``publish`` it, or to ``record`` its ending."""

    kind: str
    id: str
    ticket: str
    task: str
    task_id: str
    queue: str  #: with its broker's name in front
    broker: str
    place: str  #: its place in its lane
    #: The stored message. It is empty if we have the message already.
    message: bytes = b""
    lane: str | None = None
    burst: str | None = None
    #: The name of its latest start.
    token: str | None = None
    fence: str = "0"
    #: For each of its limits, in the order of ``needs``: a permit's fence, or something of a rate's own.
    taken: Sequence[str] = ()
    started_at: int = 0  #: in ms, on Redis's clock
    redeliveries: int = 0
    copies: int = 0  #: how often it has been published
    confirm: bool = False  #: whether Redis must be told once it is published
    acks_late: bool | None = None  #: as its sender saw it
    why: str | None = None  #: why it ends: "cancelled", "purged", "expired", "replaced", "stopped" or "died"
    awaited: str | None = None  #: what it last waited for, together with other calls
    leader: str | None = None  #: for a joined call: whom it now follows
    #: What its sender knew of ``keep_failed`` and ``concurrency_on_failure``.
    keep_ms: int | None = None
    pauses: bool = False
    has_failed: bool = False  #: whether it is a failed call that has paused its lane

    @property
    def queue_name(self) -> str | None:
        """The queue that workers take the call from. None if only a message starts it, as on a serial queue."""
        return None if self.confirm else self.queue.partition("/")[2]


@dataclass
class Answer:
    """A script's reply. Each script's first paragraph says which of the fields it gives."""

    now: int  #: Redis's clock, in ms
    handed: list[Handed]
    status: str = ""
    unfinished: bool = False
    # From `add`
    state: str = ""
    nudge: bool = False
    burst_id: str = ""
    due_in: int = 0
    is_closed: bool = False  #: whether the batch takes no more items
    # From `step`
    reports: Sequence[str] = ()
    messages: Sequence[str | int] = ()  #: why each call did not start, or else its place in ``handed``, from 1
    ready_band: int | None = None  #: the band of the next call that is ready in the worker's queues
    ready_in: float | None = None  #: ms until a rate lets another call of those queues start
    timer_in: float | None = None  #: ms until the next timer, if this worker must wait for it
    has_chores: bool = False
    in_use: Sequence[str] | None = None
    brokers: Sequence[str] = ()
    stopping: Sequence[str] = ()
    # From the other scripts
    wait: float = 0
    waits_for: str = ""
    redeliveries: int = 0
    left: Sequence[str] = ()
    nudges: Sequence[str] = ()


def read_answer(reply: Reply) -> Answer:
    fields = json.loads(reply[0])
    fields["handed"] = [Handed(**each, message=data) for each, data in zip(fields["handed"], reply[1:], strict=True)]
    return Answer(**fields)


def _has_changed(reply: Reply) -> bool:
    return read_answer(reply).status == "changed"


class Group(NamedTuple):
    """The calls with one queue and the same run limits."""

    name: str
    broker: str
    queue: str
    served_by: str  #: the queue or, if that is not certain, the broker
    route: Route
    needs: list[dict[str, object]]  #: see limits.lua


@dataclass
class Addition:
    """A call to add, and how. Times are in ms."""

    id: str
    group: Group
    #: The first fields of its record.
    call: dict[str, object]
    #: False for a retry or a call that returns. Only a new call changes a rate's value or a lane's limit, unless a
    #: retry ``changes_lane`` on purpose.
    is_new: bool = True
    changes_lane: bool = False
    #: Its caller has gone on, so it is not refused for lack of memory.
    accepted: bool = False
    most_parked: int = MAX_COUNT
    #: Of the messages that share this key, only one is added, unless it is a ``first_delivery``.
    copy_key: str | None = None
    copy_ms: int = millis(DEDUP_SECONDS)
    first_delivery: bool = False
    #: Whether we publish it if it can start at once, and record the calls that it replaces. A worker does neither.
    publishes: bool = False
    expires_in: int | None = None
    #: The token of the running attempt that it follows, and how long after now it is due.
    after: str | None = None
    delay: int | None = None
    #: The call waits for ``delay``, or until what it ``awaits`` has ended. ``why`` is what operators are told.
    why: str | None = None
    awaits: str | None = None
    #: The call's debounce: see ``debounce.py``.
    burst: dict[str, object] | None = None
    #: The call's contribution to a batch: see ``batches.py``.
    batch: dict[str, object] | None = None
    #: The task id of the burst or batch that the call will join, or "" if it will begin one.
    expects: str | None = None

    def arguments(self) -> dict[str, Any]:
        return vars(self) | {"group": self.group._asdict(), "call": _given(self.call)}


@dataclass
class Report:
    """How a start has ended. With ``ms``, the call waits that long, or until what it ``awaits`` has ended."""

    token: str
    ticket: str
    how: Literal["done", "again", "back", "died"]
    ms: int | None = None
    awaits: str | None = None
    why: str | None = None
    leader: str | None = None


@dataclass
class Step:
    """What a worker says and asks in one step, which is one exchange with the scheduler."""

    worker: str
    #: The step's number, which grows with each step. A step without one may only report.
    number: int | None
    #: The worker's own name for its broker, and all names that it knows.
    broker: str
    brokers: Sequence[str] = ()
    reports: Sequence[Report] = ()
    #: The ``id`` and ``ticket`` in each message that has a pool slot now.
    messages: Sequence[Mapping[str, object]] = ()
    #: The queues to take calls from, how many at most, and the least urgent band that may go before a plain task.
    queues: Sequence[str] = ()
    slots: int = 0
    least_urgent: int = LEAST_URGENT
    #: All free pool slots, and whether a running task stops the worker's loop.
    free: int = 0
    blocks: bool = False
    #: How many chores the worker takes of each kind.
    may_record: int = 0
    may_publish: int = 0
    #: The worker takes no calls from these queues, but records their calls' endings.
    serial_queues: Sequence[str] = ()
    #: To check in: all of its queues and brokers, and the names of its broker that messages have taught it.
    serves: Sequence[str] | None = None
    adopts: Sequence[str] | None = None


class Scheduler:
    """Makes the command for each of the scheduler's scripts. Nothing here sends one."""

    def __init__(self, store: Store) -> None:
        self.store, self._base, settings = store, store.keys.scheduler, store.settings
        self._always = {"lease": millis(settings.lease), "period": millis(settings.queued_period)}

    def command(
        self, script: str, decode: Callable[[Reply], T], message: bytes = b"", /, **arguments: object
    ) -> Command[T]:
        given = _given(arguments) | self._always | {"limits": self.store.keys.limits_root, "host": process_name()}
        # Neither key is ever written. A sharded Redis refuses the pair unless they share a hash tag. A Cluster refuses
        # it for as long as their slot is moving, when a script would see only some of the keys that it makes.
        keys = (self._base, f"{self.store.keys.limits_root}{{all limits}}")
        return Command(f"scheduler/{script}", keys, (_encode(given), message), decode)

    def add(self, new: Addition, message: bytes) -> Command[Answer]:
        return self.command("add", read_answer, message, **new.arguments(), records_endings=new.publishes)

    def step(self, step: Step) -> Command[Answer]:
        return self.command("step", read_answer, **vars(step) | {"reports": [_given(vars(it)) for it in step.reports]})

    def needs_a_worker(self, broker: str, queues: Sequence[str]) -> Command[bool]:
        return self.command("needs_a_worker", bool, broker=broker, queues=queues)

    def start(self, call: str, ticket: str | None, token: str | None) -> Command[Answer]:
        """Start a call for a serial queue's owner. Without a ``token``, only ask whether the call still waits."""
        return self.command("start", read_answer, id=call, ticket=ticket, token=token, worker="")

    def end(self, report: Report, message: bytes = b"") -> Command[Answer]:
        return self.command("end", read_answer, message, report=_given(vars(report)))

    def chore_done(self, chore: Handed, *, again: bool = False, failed: bool = False) -> Command[None]:
        which = {"id": chore.id, "kind": chore.kind, "token": chore.token, "copies": chore.copies}
        return self.command("chore_done", ignore, **which, again=again, failed=failed)

    def cancel(self, task_id: str, request: str) -> Command[Answer]:
        return self.command("cancel", read_answer, task_id=task_id, request=request, records_endings=True)

    def withdraw(self, call: str) -> Command[Answer]:
        """Remove a call that has not started, without recording an ending for it."""
        return self.command("cancel", read_answer, id=call, withdraws=True)

    def purge(self, ids: Sequence[str], before: int, lane: str | None = None) -> Command[Answer]:
        """End these calls, unless they came after the time ``before``. In a ``lane``, spare those that are ready."""
        which = {"ids": ids, "before": str(before), "lane": lane, "spares_ready": lane is not None}
        return self.command("purge", read_answer, **which, records_endings=True)

    def back_off_lane(self, lane: str, seconds: float) -> Command[None]:
        return self.command("change_lane", ignore, lane=lane, back_off_ms=millis(seconds))

    def set_limit(self, kind: str, name: str, value: float | None, burst: int | None = None) -> Command[Answer]:
        """Override a limit, or reset it if ``value`` is None. A rate's ``value`` is its interval."""
        override = None if value is None else _given({"value": value, "burst": burst})
        return self.command("set_limit", read_answer, kind=kind, name=f"{kind}:{name}", override=override)

    def report_cost(self, need: Mapping[str, object], units: float, started_at: int) -> Command[None]:
        """Add ``units``, which may be negative, to the cost of a start that was counted at ``started_at``, in ms."""
        return self.command("report_cost", ignore, need=need, units=units, started_at=started_at, request=new_token())

    def change_lane(self, lane: str, *, paused: bool | None = None) -> Command[Answer]:
        return self.command("change_lane", read_answer, lane=lane, paused=paused, records_endings=True)

    def pause_limit(self, name: str, *, paused: bool) -> Command[bool]:
        """Pause or resume a limit, and return whether that changed anything. ``name`` has its kind in front."""
        return self.command("pause_limit", _has_changed, name=name, paused=paused)

    def wake(self, awaits: str, *, everyone: bool = False, leader: str | None = None) -> Command[None]:
        return self.command("wake", ignore, awaits=awaits, all=everyone, leader=leader)

    def back_off(self, rate: str, seconds: float) -> Command[None]:
        return self.command("back_off", ignore, name=rate, ms=millis(seconds))

    def end_back_off(self, rate: str) -> Command[bool]:
        """End a rate's back-off. Return whether there was one."""
        return self.command("back_off", _has_changed, name=rate)

    def is_replaced(self, token: str, *, stops: bool = False) -> Command[bool]:
        return self.command("give_in", bool, token=token, stops=stops)

    def time_of_sending(self, lane: str | None = None, task_id: str = "", due_in: float = 0) -> Command[int]:
        """Return Redis's time in microseconds. A given ``lane`` remembers its newest call until this call comes."""
        ms = millis(due_in + self.store.settings.queued_period)
        return self.command("expect", int, lane=lane, task_id=task_id, ms=ms)

    def stop_expecting(self, lane: str, task_id: str) -> Command[None]:
        return self.command("expect", ignore, lane=lane, task_id=task_id, ms=0)

    def known_ids(self, task_ids: Sequence[str]) -> Command[list[str]]:
        """Return the task ids, among these, that have a call in the scheduler."""
        return self.command("known_ids", lambda reply: [each.decode() for each in reply], task_ids=task_ids)

    def leave(self, worker: str, serves: Sequence[str], *, is_final: bool) -> Command[Answer]:
        return self.command("leave", read_answer, worker=worker, serves=serves, is_final=is_final)

    def forget_copy(self, copy_key: str, *, after: float) -> Command[None]:
        """Forget that a message was added, ``after`` so many seconds, when no copy of it can come any more."""
        key = f"{self._base}added:{copy_key}"
        return Command("call/expire", [key], (after and millis(after),), ignore)

    def lease(self, call: Handed) -> Lease:
        kind, name = ("lane", call.lane) if call.lane else ("call", call.task_id)
        return Lease(kind, name, (f"{self._base}timers",), f"R{call.token}", self.store.settings.lease)

    def wake_channel(self, worker: str) -> str:
        return f"{self._base}wake:{worker}"


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the fields that are None, because Lua reads JSON's null as a value, and not as nil."""
    return {name: value for name, value in fields.items() if value is not None}
