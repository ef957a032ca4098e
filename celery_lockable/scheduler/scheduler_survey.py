"""Reads the scheduler's state for operators. Each command reads one page at most, however many calls wait."""

from __future__ import annotations

import heapq
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from redis import ResponseError
from redis.cluster import RedisCluster

from celery_lockable.scheduler import Route, Scheduler
from celery_lockable.store import Store
from celery_lockable.store.commands import Command, Reply, T
from celery_lockable.store.failures import translating_errors
from celery_lockable.store.scan import pages


@dataclass(frozen=True)
class CallView:
    """One call, as operators see it. ``calls.lua`` has its states, but here "waiting" is "blocked" or "ready"."""

    id: str
    task: str
    task_id: str
    state: str
    since: float  #: the Unix time of its arrival, or of its burst's first call
    queue: str  #: with its broker's name in front
    route: Route
    has_workers: bool
    needs: Sequence[Mapping[str, Any]]
    why: str | None = None
    lane: str | None = None  #: for a burst, its debounce key
    due_in: float = 0  #: seconds until its delay or its lease ends
    host: str = ""  #: where it last started
    is_paused: bool = False  #: whether its lane is paused
    is_stopped: bool = False  #: whether its lane's limit is set to 0
    is_replaced: bool = False
    has_message: bool = False  #: whether it has a message in the broker
    waits_for: str | None = None  #: the limit in whose line its group stands
    awaits: str | None = None
    in_slot_for: float = 0  #: seconds
    attempt: int = 1
    running_for: float | None = None  #: seconds
    items: int | None = None  #: how many a batch has
    error: str | None = None  #: how it failed, if it has paused its lane
    # Only from `find_call`
    position: int | None = None
    ahead: Sequence[CallView] = ()  #: for a parked call, up to five of the calls in its lane's slots
    leader: str | None = None
    starts_in: float | None = None  #: seconds

    @property
    def queue_name(self) -> str | None:
        """The queue without its broker's name. None if only the broker can tell, as for a topic's wildcards."""
        return None if self.route == "published" else self.queue.partition("/")[2]


class Length(NamedTuple):
    """How many calls are parked in one lane, and for how many seconds the first has waited."""

    lane: str
    waiting: int
    oldest_wait: float
    unrecorded: int  #: calls that a purge has removed, and not yet recorded
    has_failed: bool  #: whether a failed call has paused it


class LaneView(NamedTuple):
    """One lane, as operators see it, with some of its calls."""

    length: Length
    used: int
    limit: int
    paused: bool
    slots: list[CallView]
    bursts: list[CallView]
    parked: list[CallView]
    failure: dict[str, str] | None  #: the ``task``, ``task_id`` and ``error`` of the call that has paused it
    back_off_until: float | None


class GroupView(NamedTuple):
    """One group (the calls with one queue and the same run limits), as operators see it."""

    name: str
    queue: str
    route: Route
    has_workers: bool
    limits: Sequence[str]
    calls: int  #: in any state
    waiting: int  #: the calls that are blocked or ready
    oldest_wait: float  #: the seconds since its first waiting call got its turn
    first_rank: int


class GroupDemand(NamedTuple):
    """What one group would ask of its queue's workers."""

    stands_for: float  #: how many groups this one is a sample of
    wanting: int  #: its calls that only a run limit could hold back
    running: int
    is_serial: bool
    #: For each limit that has an end: its name, its free units or permits, and how many of those one call takes.
    rooms: Sequence[tuple[str, float, float]]


class LimitView(NamedTuple):
    """One run limit, as operators see it: how many threads wait for it, and any back-off or pause."""

    threads: int
    back_off_until: float | None
    paused: bool
    is_in_use: bool  #: whether anything holds it, waits for it, or has just used it
    is_stopped: bool  #: whether it is set to 0


def find_call(store: Store, task_id: str) -> Command[CallView | None]:
    return _command(store, "call", lambda reply: _view(json.loads(reply)) if reply else None, task_id=task_id)


def message_of(store: Store, call: CallView) -> bytes:
    return store.server.execute(("HGET", f"{store.keys.scheduler}messages", call.id))[0] or b""


def read_lane(store: Store, name: str, *, slots: int = 1, offset: int = 0, parked: int = 0) -> Command[LaneView]:
    def decode(reply: Reply) -> LaneView:
        lane = json.loads(reply)
        calls = (list(map(_view, lane[part])) for part in ("slots", "bursts", "parked"))
        slots, bursts, parked = calls
        counts, troubles = (lane["used"], lane["limit"]), (lane.get("failure"), lane.get("back_off_until"))
        return LaneView(Length(*lane["length"]), *counts, lane["paused"], slots, bursts, parked, *troubles)

    return _command(store, "lane", decode, lane=name, slots=slots, offset=offset, parked=parked)


def all_lengths(store: Store) -> Iterator[Length]:
    return (Length(*row) for row in _scan(store, "lanes"))


def all_groups(store: Store) -> Iterator[GroupView]:
    return (GroupView._make([*row[:-1], int(row[-1])]) for row in _scan(store, "groups"))


def first_waiting(store: Store, lines: Sequence[Iterable[GroupView]], start: int, stop: int) -> list[list[CallView]]:
    """For each list of groups, a slice of all their waiting calls, in order of rank."""
    chosen = [heapq.nsmallest(stop, line, key=lambda group: group.first_rank) for line in lines]
    # Each earlier group has at least one earlier call, so a later group can supply fewer.
    commands = [
        ("ZRANGEBYSCORE", _group_key(store, group), "-inf", "+inf", "WITHSCORES", "LIMIT", 0, stop - index)
        for line in chosen
        for index, group in enumerate(line)
    ]
    replies = (reply for page in pages(commands) for reply in store.server.execute(*page))
    ids = [
        [call for _, call in sorted(it for _ in line for it in _ranked(next(replies)))[start:stop]] for line in chosen
    ]
    views = _read_calls(store, {call for line in ids for call in line})
    return [[views[call] for call in line if call in views] for line in ids]


def ids_in(store: Store, kind: str, name: str) -> Iterator[list[str]]:
    """Yield, in pages, the calls in a sorted set such as "parked" or "group". They may be removed meanwhile.

    It stops at the call that was last at the start, however many come after that.
    """
    key, after, seen = f"{store.keys.scheduler}{kind}:{name}", "-inf", set[str]()
    last = _ranked(store.server.execute(("ZREVRANGEBYSCORE", key, "+inf", "-inf", "WITHSCORES", "LIMIT", 0, 1))[0])
    while last:
        command = ("ZRANGEBYSCORE", key, after, last[0][0], "WITHSCORES", "LIMIT", 0, len(seen) + 200)
        page = _ranked(store.server.execute(command)[0])
        if not (ids := [call for _, call in page if call not in seen]):
            return
        yield ids
        after, seen = str(page[-1][0]), {call for score, call in page if score == page[-1][0]}  # scores may be equal


def all_records(store: Store) -> Iterator[dict[str, dict[str, Any]]]:
    """Yield the record of every call, in pages and in no order, by the call's id. A call may come twice."""
    cursor = "0"
    while True:
        cursor, *page = store.run(_command(store, "records", list, cursor=cursor))
        records = {}
        for call, text in zip(page[::2], page[1::2], strict=True):
            with suppress(ValueError):  # the scheduler sets such a record aside
                records[call.decode()] = json.loads(text)
        yield {call: record for call, record in records.items() if isinstance(record, dict)}
        if (cursor := cursor.decode()) == "0":
            return


def queues_with_calls(store: Store) -> list[str]:
    """Return each queue that has calls, with its broker's name in front."""
    return [name.decode() for name in store.server.execute(("HKEYS", f"{store.keys.scheduler}queues"))[0]]


def read_demand(store: Store, queue: str) -> Command[list[GroupDemand]]:
    return _command(store, "demand", lambda reply: [GroupDemand(*row) for row in json.loads(reply)], queue=queue)


def read_overrides(store: Store, names: Iterable[str] | None = None) -> Iterator[dict[str, Any]]:
    """Yield the overrides of these limits, or of all. Each name has its kind in front. common.lua has the fields."""
    if names is None:
        with translating_errors():
            names = {name.decode() for name in store.server.client.sscan_iter(f"{store.keys.scheduler}overrides")}
    for page in pages(names):
        yield from store.run(_command(store, "overrides", json.loads, names=page))


def read_limit(store: Store, name: str) -> Command[LimitView]:
    """Read one run limit. ``name`` has its kind in front, as in "rate:api"."""
    return _command(
        store,
        "limit",
        lambda reply: LimitView(reply[0], reply[1] / 1e6 or None, *map(bool, reply[2:])),
        name=name,
    )


def read_use(store: Store, name: str) -> Command[dict[str, float]]:
    """Read how much of one run limit is in use. The script survey/use has the fields."""
    return _command(store, "use", json.loads, name=name)


def rates_that_backed_off(store: Store, most: int) -> list[str]:
    """Return the names of up to ``most`` rates that have backed off. Some back-offs may have ended since."""
    return [
        name.decode() for name in store.server.execute(("ZRANGE", f"{store.keys.scheduler}back-offs", -most, -1))[0]
    ]


def live_workers(store: Store, broker: str) -> dict[str, float]:
    """Return the seconds since each live worker checked in, by name. A worker's name starts with its process's."""
    found: Reply = store.run(_command(store, "workers", list, broker=broker))
    return {name.decode(): ms / 1000 for name, ms in zip(found[::2], found[1::2], strict=True)}


def connected_workers(store: Store) -> set[str]:
    """Return the workers that subscribe to wake-ups. One that is too busy to check in does; a dead one does not."""
    start, client, channels = Scheduler(store).wake_channel(""), store.server.client, []
    nodes = {"target_nodes": RedisCluster.ALL_NODES} if isinstance(client, RedisCluster) else {}
    with translating_errors(), suppress(ResponseError):  # a confined user may not ask
        channels = client.pubsub_channels("*{scheduler}:wake:*", **nodes)
    return {name.removeprefix(start) for channel in channels if (name := channel.decode()).startswith(start)}


def set_aside(store: Store) -> tuple[str, int, list[str]]:
    """The key of the hash of what the scheduler could not read, how many entries it has, and the names of a few."""
    key = f"{store.keys.scheduler}set-aside"
    count, names = store.server.execute(("HLEN", key), ("HRANDFIELD", key, 3))
    return key, count, sorted(name.decode(errors="replace") for name in names)


def _command(store: Store, script: str, decode: Callable[[Reply], T], /, **arguments: Any) -> Command[T]:
    return replace(Scheduler(store).command(script, decode, **arguments), script=f"survey/{script}")


def _view(fields: dict[str, Any]) -> CallView:
    ahead = [_view(each) for each in fields.pop("ahead", ())]
    return CallView(**fields, ahead=ahead)


def _read_calls(store: Store, ids: Iterable[str]) -> dict[str, CallView]:
    found = (store.run(_command(store, "calls", json.loads, ids=page)) for page in pages(ids))
    return {fields["id"]: _view(fields) for page in found for fields in page}


def _scan(store: Store, script: str) -> Iterator[list[Any]]:
    """Yield each row of a paged script once, though Redis repeats some if the hash shrinks meanwhile."""
    cursor, seen = "0", set[str]()
    while True:
        cursor, *rows = store.run(_command(store, script, json.loads, cursor=cursor))
        yield from (row for row in rows if row[0] not in seen)
        seen.update(row[0] for row in rows)
        if cursor == "0":
            return


def _group_key(store: Store, group: GroupView) -> str:
    return f"{store.keys.scheduler}group:{group.name}"


def _ranked(reply: Reply) -> list[tuple[int, str]]:
    """Each call's rank and id. Redis's third protocol sends them in pairs, and its second in one flat list."""
    pairs = reply if reply and isinstance(reply[0], list) else zip(reply[::2], reply[1::2], strict=True)
    return [(int(float(rank)), call.decode()) for call, rank in pairs]
