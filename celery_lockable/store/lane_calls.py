"""The commands that find, list and cancel single calls in lanes."""

from __future__ import annotations

import json
from typing import NamedTuple

from celery_lockable.store import Store
from celery_lockable.store.commands import Command, Reply, ignore
from celery_lockable.store.keys import LANE_SHARDS
from celery_lockable.store.lanes import Lane, Slot, read_slots

#: How a token among the overdue slots starts if it stands for a cancelled call: see lua/includes/lane_cancels.lua.
CANCEL_MARK = "cancel-"


class Entry(NamedTuple):
    """Where a task id was last put. The call may have left since."""

    lane: str
    call: str
    parked_ms: str


class SlotRecord(NamedTuple):
    state: str  # as in lua/includes/lane.lua, or "asleep", or "undelivered" if the lane has given up sending it
    since: float
    host: str
    ttl: float
    is_replaced: bool = False  # its body has been told to stop


class Place(NamedTuple):
    """A head is a stored message without its body."""

    head: bytes
    position: int  # 0 if it has a slot
    is_paused: bool
    heads_in_slots: list[bytes]
    slot: SlotRecord | None


class Page(NamedTuple):
    next_index: int  # 0 at the end of the lane
    first_position: int
    is_paused: bool
    heads_in_slots: list[bytes]
    calls: list[tuple[bytes, bytes]]  # when each was parked, in ms, and its head


def find_in_lanes(store: Store, task_id: str) -> list[Command[Entry | None]]:
    """One command for each shard."""
    keys = [store.keys.lane_ids(number) for number in range(LANE_SHARDS)]
    return [
        Command("lane/find", [key], (task_id,), lambda it: Entry(*map(bytes.decode, it)) if it else None)
        for key in keys
    ]


def known_in_lanes(store: Store, task_ids: list[str]) -> list[Command[list[str]]]:
    """One command for each shard."""
    keys = [store.keys.lane_ids(number) for number in range(LANE_SHARDS)]
    return [Command("lane/known_ids", [key], task_ids, lambda it: list(map(bytes.decode, it))) for key in keys]


def place_of(store: Store, entry: Entry) -> Command[Place | None]:
    return Lane(store, entry.lane).command("lane/explain", _place, entry.call, entry.parked_ms)


def page_of(store: Store, lane: str, first: int, most: int) -> Command[Page]:
    return Lane(store, lane).command("lane/waiting", lambda it: Page(*it), first, most)


def cancel(
    store: Store, entry: Entry, task_id: str, stub: bytes, request_id: str
) -> Command[tuple[bytes, list[Slot]] | bool | None]:
    """Return the call's message and the slots to send; :func:`recorded` must then follow.

    Return False if it has started, or another request has cancelled it, and None if it has left the lane.
    """
    arguments = (entry.call, entry.parked_ms, task_id, stub, request_id)
    command = Lane(store, entry.lane).command(
        "lane/cancel", lambda it: (it[0], read_slots(it[1])) if isinstance(it, list) else it and False, *arguments
    )
    command.keys = (*command.keys, *_record_keys(store, entry.lane, entry.call))
    return command


def take_over_cancel(store: Store, lane: str, call: str, request_id: str) -> Command[bytes | None]:
    """Return the message of a cancelled call that nobody has recorded in time; :func:`recorded` must then follow."""
    command = Lane(store, lane).command("lane/take_over_cancel", lambda message: message, call, request_id)
    command.keys = (*command.keys, *_record_keys(store, lane, call))
    return command


def recorded(store: Store, lane: str, call: str, task_id: str, *, worked: bool = True) -> Command[None]:
    command = Lane(store, lane).command("lane/recorded", ignore, call, task_id, int(worked))
    command.keys = (*command.keys, *_record_keys(store, lane, call))
    return command


def _record_keys(store: Store, lane: str, call: str) -> tuple[str, str]:
    return store.keys.purged(store.keys.lane(lane)), store.keys.lane_joined(lane, f"cancel.{call}")


def _place(reply: Reply) -> Place | None:
    if not reply:
        return None
    head, position, is_paused, heads, *own = reply
    if not own:
        return Place(head, position, bool(is_paused), heads, None)
    slot = json.loads(own[0])
    record = SlotRecord(slot["state"], slot["since"] / 1000, slot.get("host", ""), own[1] / 1000, "replaced" in slot)
    return Place(head, position, bool(is_paused), heads, record)
