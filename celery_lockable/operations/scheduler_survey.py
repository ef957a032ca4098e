"""Reads the scheduler's calls and groups for operators. Each command reads one page at most, however many calls wait.

``scheduler_survey.lua`` has these scripts, and those that read a lane, a run limit and a queue's demand.
"""

from __future__ import annotations

import heapq
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from celery_lockable.scheduler import Route, Scheduler
from celery_lockable.store import Store
from celery_lockable.store.commands import Command, Reply, T
from celery_lockable.store.scan import pages

#: What operators call a delayed call, by why it is delayed. With any other reason it is "blocked".
_DELAYED = {"burst": "debounced", "batch": "batched", "join": "joined", "retry": "scheduled", "rate_limit": "held"}
#: What they call an ending call, by why it ends. With any other reason it is "ending".
_ENDING = {"replaced": "replaced", "stopped": "replaced", "died": "stalled"}


@dataclass(frozen=True)
class CallView:
    """One call in the scheduler. ``calls.lua`` has its states, but here "waiting" is "blocked" or "ready"."""

    id: str
    task: str
    task_id: str
    state: str
    since: float  #: the Unix time of its arrival, or of its burst's first call
    route: Route
    has_workers: bool
    needs: Sequence[Mapping[str, Any]]
    queue: str | None = None  #: None if only the broker can tell, as for a topic's wildcards
    why: str | None = None
    lane: str | None = None  #: for a burst, its debounce key
    due_in: float = 0  #: seconds until its delay or its lease ends
    host: str = ""  #: where it last started
    is_stalled: bool = False  #: whether it runs, and its worker is overdue with renewing the lease
    is_paused: bool = False  #: whether its lane is paused
    is_stopped: bool = False  #: whether its lane's limit is set to 0
    is_replaced: bool = False
    has_message: bool = False  #: whether it has a message in the broker
    waits_for: str | None = None  #: the limit in whose line its group stands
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
    def shown_state(self) -> str:
        """The word that operators see. ``docs/commands.md`` lists them."""
        if self.state == "running":
            return "stalled" if self.is_stalled else "running"
        if self.state == "ending":
            return _ENDING.get(self.why or "", "ending")
        if self.is_paused and (self.state == "parked" or self.why == "burst"):
            return "paused"
        if self.state == "delayed":
            return _DELAYED.get(self.why or "", "blocked")
        is_left_to_the_broker = self.state == "ready" and self.has_message and self.route != "taken"
        return "queued" if self.state == "published" or is_left_to_the_broker else self.state

    @property
    def runs_on(self) -> str | None:
        return self.host if self.state == "running" else None


class GroupView(NamedTuple):
    """One group: the calls with one queue and the same run limits."""

    name: str
    queue: str  #: with its broker's name in front
    route: Route
    has_workers: bool
    limits: Sequence[str]
    calls: int  #: in any state
    waiting: int  #: the calls that are blocked or ready
    oldest_wait: float  #: the seconds since its first waiting call got its turn
    first_rank: str  #: a whole number, which Lua's JSON would round


def survey(store: Store, script: str, decode: Callable[[Any], T], /, **arguments: Any) -> Command[T]:
    """Make the command for one of the scripts in ``scheduler_survey.lua``. ``decode`` gets its reply, read as JSON."""
    command = Scheduler(store).command(script, lambda reply: decode(json.loads(reply)), **arguments)
    return replace(command, script=f"survey/{script}")


def all_rows(store: Store, script: str) -> Iterator[list[Any]]:
    """Yield each row of a paged script once, though Redis repeats some if the hash shrinks meanwhile."""
    cursor, seen = "0", set[str]()
    while True:
        cursor, *rows = store.run(survey(store, script, list, cursor=cursor))
        yield from (row for row in rows if row[0] not in seen)
        seen.update(row[0] for row in rows)
        if cursor == "0":
            return


def pages_of_hash(store: Store, name: str) -> Iterator[dict[bytes, bytes]]:
    """Yield the contents of one of the scheduler's hashes, in no order. A field may come twice."""
    cursor = 0
    while True:
        ((cursor, page),) = store.server.execute(("HSCAN", f"{store.keys.scheduler}{name}", cursor, "COUNT", 200))
        # A Cluster's client has parsed the reply already.
        yield page if isinstance(page, dict) else dict(zip(page[::2], page[1::2], strict=True))
        if not int(cursor):
            return


def view_of(fields: Mapping[str, Any]) -> CallView:
    return CallView(**{**fields, "ahead": list(map(view_of, fields.get("ahead", ())))})


def find_call(store: Store, task_id: str) -> Command[CallView | None]:
    return survey(store, "call", lambda fields: view_of(fields) if fields else None, task_id=task_id)


def read_calls(store: Store, ids: Iterable[str]) -> Iterator[CallView]:
    """Yield the calls with these ids, leaving out those that have ended."""
    for page in pages(ids):
        yield from map(view_of, store.run(survey(store, "calls", list, ids=page)))


def message_of(store: Store, call: CallView) -> bytes:
    return store.server.execute(("HGET", f"{store.keys.scheduler}messages", call.id))[0] or b""


def all_groups(store: Store) -> Iterator[GroupView]:
    return map(GroupView._make, all_rows(store, "groups"))


def first_waiting(store: Store, lines: Sequence[Iterable[GroupView]], start: int, stop: int) -> list[list[CallView]]:
    """Return, for each list of groups, a slice of all their waiting calls in order of rank."""
    chosen = [heapq.nsmallest(stop, line, key=lambda group: int(group.first_rank)) for line in lines]
    # Each earlier group has at least one earlier call, so a later group can supply fewer.
    commands = [
        ("ZRANGE", f"{store.keys.scheduler}group:{group.name}", 0, stop - index - 1, "WITHSCORES")
        for line in chosen
        for index, group in enumerate(line)
    ]
    replies = (reply for page in pages(commands) for reply in store.server.execute(*page))
    ids = [
        [call for _, call in sorted(it for _ in line for it in _ranked(next(replies)))[start:stop]] for line in chosen
    ]
    views = {view.id: view for view in read_calls(store, {call for line in ids for call in line})}
    return [[views[call] for call in line if call in views] for line in ids]


def ids_in(store: Store, kind: str, name: str) -> Iterator[list[str]]:
    """Yield, in pages, the calls in a sorted set such as "parked" or "group". They may be removed meanwhile.

    It stops at the call that was last at the start, however many come after that.
    """
    key, after, seen = f"{store.keys.scheduler}{kind}:{name}", "-inf", set[str]()
    last = _ranked(store.server.execute(("ZRANGE", key, -1, -1, "WITHSCORES"))[0])
    while last:
        command = ("ZRANGEBYSCORE", key, after, last[0][0], "WITHSCORES", "LIMIT", 0, len(seen) + 200)
        page = _ranked(store.server.execute(command)[0])
        if not (ids := [call for _, call in page if call not in seen]):
            return
        yield ids
        after, seen = str(page[-1][0]), {call for score, call in page if score == page[-1][0]}  # scores may be equal


def live_workers(store: Store, broker: str) -> dict[str, float]:
    """Return the seconds that each live worker's lease has left, by name. That name starts with its process's."""
    return store.run(survey(store, "workers", dict, broker=broker))


def _ranked(reply: Reply) -> list[tuple[int, str]]:
    """Return each call's rank and id. Redis's third protocol sends them in pairs, and its second in one flat list."""
    pairs = reply if reply and isinstance(reply[0], list) else zip(reply[::2], reply[1::2], strict=True)
    return [(int(float(rank)), call.decode()) for call, rank in pairs]
