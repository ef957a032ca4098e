"""The commands for the failed calls that are kept. ``failed_calls.lua`` describes how they are stored."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from celery_lockable.scheduler import Addition, Answer, Group, Handed, Scheduler, read_answer
from celery_lockable.store import Store
from celery_lockable.store.commands import Command, Reply
from celery_lockable.store.lease import Lease, millis, new_token


@dataclass(frozen=True)
class KeptCall:
    """A failed call, without its message."""

    task: str
    task_id: str
    lane: str | None
    lock_key: str | None
    error: str
    #: The Unix time from which a success under its task id would make a replay needless.
    since: float
    #: How to add it to the scheduler again: the ``id``, ``group`` and ``call`` of an ``Addition``.
    addition: dict[str, Any]
    #: Its debounce key, which patterns for lanes match too.
    burst: str | None = None
    #: When it was kept, in microseconds on Redis's clock. It tells this failure from a later one of the same call.
    at: int = 0

    @property
    def group(self) -> Group:
        return Group(**self.addition["group"])


def _to_keep(call: KeptCall, seconds: float, origin: str, place: str | None) -> dict[str, object]:
    fields = {"task_id": call.task_id, "record": json.dumps(vars(call)), "ms": millis(seconds), "origin": origin}
    return fields | {"place": place} if place else fields


def fail(
    store: Store,
    call: KeptCall,
    message: bytes,
    *,
    keep_for: float,
    next_run: Addition | None,
    start: Handed | None,
    watch: str | None,
    is_waiting: bool = False,
) -> Command[Answer]:
    """Keep the call, unless ``keep_for`` is 0. With a ``next_run``, pause its lane and add that at the lane's front.

    ``start`` is the scheduler's start that failed. Otherwise ``watch`` may be the name under which it is watched.
    ``is_waiting`` says that the call has failed before it could start.
    """
    arguments: dict[str, Any] = next_run.arguments() if next_run else {}
    if keep_for:
        arguments["kept"] = _to_keep(call, keep_for, next_run.id if next_run else "", start.place if start else None)
    if start:
        arguments |= _about_start(start, call.error, pauses=next_run is not None, is_waiting=is_waiting)
    return Scheduler(store).command("fail", read_answer, message, **arguments, watch=watch, request=new_token())


def pause_lane(store: Store, start: Handed, error: str, *, is_waiting: bool) -> Command[Answer]:
    """Pause the lane of a failed call that has no usable message, and so no next run."""
    arguments = _about_start(start, error, pauses=True, is_waiting=is_waiting)
    return Scheduler(store).command("fail", read_answer, **arguments)


def _about_start(start: Handed, error: str, *, pauses: bool, is_waiting: bool) -> dict[str, Any]:
    which = {"id": start.id, "ticket": start.ticket, "is_waiting": is_waiting}
    pause = {"lane": start.lane, "failure": {"task": start.task, "task_id": start.task_id, "error": error}}
    return {"start": which | {"token": start.token} if start.token else which, "pauses": pause if pauses else None}


def watch(
    store: Store, name: str, call: KeptCall, message: bytes, keep_for: float, *, may_be_replayed: bool
) -> Command[str]:
    """Have the call kept if its ``lease_of_watch`` runs out. Return "done", "full" or "replayed"."""
    which = {"name": name, "task_id": call.task_id, "may_be_replayed": may_be_replayed}
    return Scheduler(store).command("watch", bytes.decode, message, **which, kept=_to_keep(call, keep_for, name, None))


def stop_watching(store: Store, name: str, task_id: str, *, may_be_replayed: bool = False) -> Command[str]:
    return Scheduler(store).command("watch", bytes.decode, name=name, task_id=task_id, may_be_replayed=may_be_replayed)


def lease_of_watch(store: Store, name: str, task_id: str) -> Lease:
    return Lease("call", task_id, (f"{store.keys.scheduler}timers",), f"K{name}", store.settings.lease)


def find(store: Store, task_id: str) -> Command[KeptCall | None]:
    return Scheduler(store).command("list_failed", lambda reply: next(iter(_page(reply)[1]), None), task_id=task_id)


def pages_of_all(store: Store) -> Iterator[list[KeptCall]]:
    """Yield the kept calls, a page at a time, in the order in which they were made."""
    after = None
    while after != "":
        after, page = store.run(Scheduler(store).command("list_failed", _page, after=after))
        yield page


def count(store: Store) -> int:
    return store.run(Scheduler(store).command("count_failed", int))


def messages_of(store: Store, calls: Sequence[KeptCall]) -> list[bytes | None]:
    """Return each call's message, or None if that call is no longer kept."""
    commands = [("HMGET", f"{store.keys.scheduler}failed:{call.task_id}", "at", "message") for call in calls]
    replies = store.server.execute(*commands)
    return [message if at and int(at) == call.at else None for call, (at, message) in zip(calls, replies, strict=True)]


def replay(store: Store, call: KeptCall, message: bytes) -> Command[Answer]:
    new = Addition(call.addition["id"], call.group, call.addition["call"], is_new=False, accepted=True)
    return Scheduler(store).command("replay", read_answer, message, **new.arguments(), at=str(call.at), nudges=True)


def discard(store: Store, call: KeptCall) -> Command[bool]:
    return Scheduler(store).command("discard", bool, task_id=call.task_id, at=str(call.at))


def _page(reply: Reply) -> tuple[str, list[KeptCall]]:
    pairs = zip(reply[1::2], reply[2::2], strict=True)
    return reply[0].decode(), [KeptCall(**json.loads(record) | {"at": int(at)}) for record, at in pairs]
