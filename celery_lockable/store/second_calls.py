"""The commands of a lane for a call that is debounced, replaces others, or has joined a holder."""

from __future__ import annotations

from enum import Enum
from typing import Literal, NamedTuple

from celery_lockable.store.commands import Argument, Command, ignore, optional_text
from celery_lockable.store.lanes import Joined, Joining, Lane, Slot, read_slots
from celery_lockable.store.lease import DEDUP_SECONDS, millis


class Newcomer(NamedTuple):
    call: str
    task_id: str
    task: str
    message: bytes
    sent_at: float


class InBurst(Enum):
    FIRST = b"first"
    LATER = b"later"
    LATE = b"late"  # a newer call had come, so this one is replaced
    KNOWN = b"known"  # a copy of the message is in the lane
    GONE = b"gone"  # or has been through it
    WRONG = b"wrong"  # the burst is not the one that the caller expected, and nothing was stored


class Stored(NamedTuple):
    status: InBurst
    slots: list[Slot]
    due_in: float


def burst_id(lane: Lane, task: str) -> Command[str | None]:
    return lane.command("lane/burst_id", optional_text, task)


def debounce(
    lane: Lane,
    new: Newcomer,
    whose_id: Literal["first", "later", "own"],
    how: Joining,
    *,
    period: float,
    max_wait: float,
    moves_on: bool,
) -> Command[Stored]:
    arguments: list[Argument] = [new.message, new.task_id, whose_id, millis(period), millis(max_wait)]
    arguments += lane.store.keys.lanes_channel, new.sent_at, int(moves_on), new.task
    if whose_id != "later":
        arguments += new.call, millis(DEDUP_SECONDS), int(how.first_delivery)
    command = lane.command(
        "lane/debounce", lambda it: Stored(InBurst(it[0]), read_slots(it[1]), it[2] / 1000), *arguments
    )
    command.keys = _keys(lane, command, how, new.task)
    return command


def replace(
    lane: Lane, new: Newcomer, limit: int, how: Joining, *, stops_running: bool, group: str, parent: str
) -> Command[tuple[Joined, list[Slot]]]:
    arguments: tuple[Argument, ...] = (
        *(new.call, new.message, limit, millis(DEDUP_SECONDS), new.task_id, group, parent),
        *(lane.store.keys.lanes_channel, new.sent_at),
        *map(int, (how.may_be_late, stops_running, how.first_delivery, how.even_if_full)),
    )
    command = lane.command("lane/replace", lambda it: (Joined(it[0]), read_slots(it[1])), *arguments)
    command.keys = _keys(lane, command, how)
    return command


def expect(lane: Lane, task_id: str, seconds: float) -> Command[None]:
    """A call that replaces others is due in ``seconds``. By the time that it comes, it may itself be outdated."""
    return _expect(lane, task_id, millis(seconds + lane.store.settings.queued_period))


def stop_expecting(lane: Lane, task_id: str) -> Command[None]:
    return _expect(lane, task_id, 0)


def _expect(lane: Lane, task_id: str, ms: int) -> Command[None]:
    keys = (lane.store.keys.lane_newest(lane.name), lane.store.keys.lane_expected(lane.name))
    return Command("lane/expect", keys, (task_id, ms, millis(lane.store.settings.lease)), ignore)


def give_in(lane: Lane, token: str) -> Command[bool]:
    return lane.command("lane/give_in", bool, token)


def leader(lane: Lane, new: str = "", limit: int = 0) -> Command[tuple[str, list[Slot]]]:
    """Read or change whom a lane of joined calls follows. It is "" while that is still the first holder."""
    return lane.command("lane/leader", lambda it: (it[0].decode(), read_slots(it[1])), new, limit)


def _keys(lane: Lane, command: Command[object], how: Joining, task: str = "") -> tuple[str, ...]:
    keys = lane.store.keys
    dedup = [keys.lane_joined(lane.name, how.dedup_key)] if how.dedup_key else []
    return (*command.keys, keys.lane_newest(lane.name, task), *dedup)
