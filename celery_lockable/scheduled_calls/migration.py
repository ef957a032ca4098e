"""Moves what stored format 1 holds into the scheduler, and reads its headers. No other module knows that format.

Format 1 spread its lanes over 16 shards, whose keys start with ``{lane:NUMBER}:``. Every waiting call was in a lane.
If it had no concurrency key, the name of that lane started with a word in brackets.

    calls:LANE      hash: a call -> its message; also the lane's "limit", and a field for each cancelled call
    waiting:LANE    list: "<ms when parked>:<call>", oldest first
    slots:LANE      hash: a ticket, or a worker's token -> the JSON record of a call that has a slot
    due, sent       sorted sets: "<token>:<lane>" of each slot, by its deadline
    purged, ids     hashes: the calls that are yet to be recorded as revoked, and each task id's call
    tickets         hash: the pauses, and which tickets Redis has given out. It stays, as an old message may yet come.
    joined:CALL:LANE    a string that keeps a copy of a message from joining its lane too

A call moves in three stages, as on a Cluster its old and new keys are in different hash slots. It is taken into a chunk
beside its lane, it is added to the scheduler, and the chunk is deleted. Any worker may repeat a chunk that it finds.
"""

from __future__ import annotations

import json
import logging
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import inf
from time import monotonic
from typing import Any, cast

from celery_lockable import scheduled_calls
from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError, RedisUnavailable
from celery_lockable.fork_gate import FOREIGN_CODE
from celery_lockable.limits.protocol import Limit, Received, Start
from celery_lockable.model.header import HEADER, VERSION, CallPart, LanePart, MalformedHeader, NewerHeader, parse
from celery_lockable.model.message import delay_of
from celery_lockable.model.routes import broker_of
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.model.verdicts import GRANTED, STALE, Verdict, Wait
from celery_lockable.outcome import has_result, record_failure
from celery_lockable.scheduler import Scheduler
from celery_lockable.scheduler.additions import describe_call
from celery_lockable.store import Store
from celery_lockable.store.commands import BlockingCall, Command, Service, ignore
from celery_lockable.store.failures import describe
from celery_lockable.store.lease import millis
from celery_lockable.store.scan import scan
from celery_lockable.values import MAX_COUNT, MAX_SECONDS

logger = logging.getLogger(__name__)

_SHARDS = 16
_DEBOUNCE, _JOINED, _WAITING = "(debounce) ", "(joined to) ", "(waiting for) "
_BRACKETED = (_DEBOUNCE, _JOINED, _WAITING, "(limits) ")
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError, NewerHeader)
#: What the script ``migration/look`` says of a shard that has calls or pauses.
_IN_USE = 2
#: In a translated header: the old lane, the call's name there, its ticket, and its id in the scheduler.
_OLD = "format_1"
#: The scheduler takes the first of these tickets for one that it remembers, and the second for one that it has lost.
_REMEMBERED, _FORGOTTEN = "migrated", "0-0"
#: A worker looks every second for this long after it has met an old call, and otherwise three times a lease.
_WATCHFUL_SECONDS = 600
#: Old messages hold up new calls at most this often, so that a stream of them cannot stop the worker.
_SECONDS_BETWEEN_HOLDS = 0.25


def has_old_calls(store: Store) -> bool:
    """Whether format 1 still holds any call or pause."""
    return _IN_USE in store.run(_look(store))[1]


async def _look(store: Store) -> tuple[bool, list[int]]:
    """Return whether an old worker listens, and the state of each shard. Version 0.1's workers do not listen."""
    shards, channel = [_shard(store, number) for number in range(_SHARDS)], f"{store.keys.root}{{lanes}}:changed"
    together = [[shard] for shard in shards] if store.server.is_named_as_a_cluster() else [shards]
    replies: list[list[int]] = [await Command("migration/look", keys, [channel], list) for keys in together]
    return any(reply[0] for reply in replies), [state for reply in replies for state in reply[1:]]


def _shard(store: Store, number: int) -> str:
    return f"{store.keys.root}{{lane:{number}}}:"


def _shard_of(store: Store, lane: str) -> str:
    return _shard(store, zlib.crc32(lane.encode()) % _SHARDS)


def _has_joined(store: Store, lane: str, call: str) -> Command[bool]:
    return Command("call/read", [f"{_shard_of(store, lane)}joined:{call}:{lane}"], (), bool)


# Headers


def translate_header(text: object, *, is_stored: bool = False) -> object:
    """Turn the text of an old header that has a lane into today's. Return anything else as it is."""
    if isinstance(text, str) and '"lane"' in text and not text.startswith(f'{{"v":{VERSION},'):
        with suppress(*_UNREADABLE):
            if (record := parse(text))["v"] in (1, 2):
                return json.dumps(_translate(record, is_stored=is_stored))
    return text


def _translate(old: dict[str, Any], *, is_stored: bool = False) -> dict[str, Any]:
    record = {name: value for name, value in old.items() if name not in ("lane", "turn", "then")}
    if "lane" not in old:
        return record
    lane, call, ticket = old["lane"]["key"], old["lane"]["call"], old["lane"].get("ticket")
    if lane.startswith(_DEBOUNCE) and "then" in old:  # the call's own header, for the lane that it would move on to
        record = _translate(old["then"], is_stored=True)
    else:
        # A call from plain `send_task` is named after its task id, which a call in another lane may have too.
        may_share_name = (is_stored or ticket) and call.startswith(f"{old['id']}.")
        record |= {"v": VERSION, "call": {"id": f"{call}.{zlib.crc32(lane.encode())}" if may_share_name else call}}
    if not lane.startswith(_BRACKETED):
        record["lane"] = {"key": lane, "limit": old["lane"]["limit"]}
    if "joined" in old:
        record["joined"] = old["joined"] | {"awaits": f"task {lane.removeprefix(_JOINED)}", "since": old.get("at", 0)}
        record["then"] = _translate(old["then"], is_stored=True)
    if not is_stored:
        record[_OLD] = [lane, call, ticket, record["call"]["id"]]
        if isinstance(old.get("at"), float) and ("replaces" in old or "debounce" in old):
            record["order"] = int(old["at"] * 1e6)
    return record


# Stored calls


@dataclass
class _Taken:
    """The reply of the script ``migration/take``."""

    cursor: str | None = None  #: None once the search has been through the whole shard
    chunk: list[str] | None = None  #: the name of the chunk, if there is one
    has_more: bool = False  #: a lane is only half moved
    must_wait: bool = False  #: a new call could pass an old one that cannot be moved yet
    is_busy: bool = False  #: another worker is moving a chunk
    has_old_worker: bool = False
    due_in: float = inf  #: the ms until a slot that was left is due


@dataclass
class _Item:
    """One call of a chunk, or its lane's pause."""

    message: bytes
    lane: str
    pauses: bool = False
    place: str | None = None
    limit: int | None = None
    is_paused: bool = False
    leader: str | None = None  #: as JSON, the id and the task that a lane of joined calls now follows
    ending: str | None = None
    slot: dict[str, Any] = field(default_factory=dict)

    def find_ending(self) -> str | None:
        """Return why the call will not simply run, or None. A slot with ``retry`` holds a retry, so it has not died."""
        state = self.slot.get("state")
        if state in ("replaced", "stopped"):
            return str(state)
        if self.slot.get("replaced"):
            return "stopped"
        is_unsettled = state == "finishing" or (state == "running" and not self.slot.get("rerun"))
        return "died" if is_unsettled and not self.slot.get("retry") else self.ending

    def count_redeliveries(self) -> int:
        if self.slot.get("retry"):
            return 0
        has_lost_its_worker = self.slot.get("state") in ("held", "running") and not self.find_ending()
        return int(self.slot.get("redeliveries", 0) + has_lost_its_worker)


def _commands_for(app: App, store: Store, item: _Item) -> list[Command[object]]:
    """Return the commands that add the item to the scheduler. Raise one of ``_UNREADABLE`` for a bad message."""
    scheduler, slot, ending = Scheduler(store), item.slot, item.find_ending()
    if item.pauses:
        return [scheduler.command("change_lane", ignore, lane=item.lane.removeprefix(_DEBOUNCE), paused=True)]
    message = StoredMessage.decode(item.message)
    old_header = message.headers.get(HEADER)
    message.headers[HEADER] = translate_header(old_header, is_stored=True)
    header = message.header()
    if header.call is None:
        raise MalformedHeader(f"{header.task}[{header.id}] was stored without its lane")
    if slot.get("state") == "running" and item.lane.startswith(_DEBOUNCE) and (then := parse(old_header).get("then")):
        # Its worker died while it moved the call on to its next lane, which may have it by now.
        next_lane = cast(dict[str, Any], then)["lane"]
        if store.run(_has_joined(store, next_lane["key"], next_lane["call"])):
            return []
    if ending == "died" and slot["state"] == "finishing" and _has_nothing_to_report(app, message):
        return []
    if header.joined and item.leader:
        header.joined.id, header.joined.task = json.loads(item.leader)
    if item.is_paused and not (header.lane or header.joined or item.lane.startswith(_DEBOUNCE)):
        header.lane = LanePart(item.lane, MAX_COUNT)  # so that it waits until someone resumes that name
    message.headers[HEADER] = header.encode()

    new = describe_call(app, store.settings, header, message, None if ending else message.headers.get("expires"))
    new.accepted, new.is_new, new.copy_key = True, False, new.id
    new.call |= {"place": item.place, "sent": item.place, "returns": True, "rank": None if header.lane else item.place}
    new.call["redeliveries"] = item.count_redeliveries() or None
    if header.lane and header.lane.key == item.lane and not item.lane.startswith(_BRACKETED):
        new.call["lane_limit"] = item.limit or header.lane.limit
    state: dict[str, object] = {}
    if ending == "died":
        state = {"ending": ending}
        new.call |= {"token": f"{new.id}.0", "started_at": slot["since"]}
    elif ending:
        state = {"ending": ending}
        new.call["burst"] = None if header.lane else item.lane.removeprefix(_DEBOUNCE)  # the key that it ends under
    elif slot.get("asleep") and slot.get("id"):
        key, period = item.lane.removeprefix(_DEBOUNCE), max(slot["due_in"], 0)
        new.burst, state = {"key": key, "period": period, "max_wait": millis(MAX_SECONDS)}, {"opened_at": slot["since"]}
        new.call |= {"sent": header.sent_at and str(int(header.sent_at * 1e6)), "returns": None, "rank": None}
    elif item.lane.startswith(_WAITING) and not header.lane:
        new.why, new.awaits = "lock", item.lane.removeprefix(_WAITING)
    elif slot and not header.joined and (seconds := delay_of(app, message.headers)):
        state = {"ms": millis(seconds)}
    if state and not new.burst:  # the call is delayed until the second script gives it its state
        new.why, new.awaits, new.delay = "migration", None, millis(MAX_SECONDS)
    restore = scheduler.command("restore_migrated", ignore, id=new.id, **state)
    return [scheduler.add(new, message.encode()), *([restore] if state else [])]


def _has_nothing_to_report(app: App, message: StoredMessage) -> bool:
    """Whether a call whose body had ended keeps no result, and has no later workflow step that waits for it."""
    request = message.request(app)
    with suppress(Exception):
        return not (request.chain or request.callbacks or request.chord) and has_result(app, request) is None
    return False


def _add_chunk(app: App, store: Store, items: Sequence[bytes]) -> None:
    """Add a chunk's calls to the scheduler. To keep their order, a call that takes two scripts ends a round trip."""
    commands: list[Command[object]] = []
    for fields, message in zip(items[::2], items[1::2], strict=True):
        item = _Item(message, **json.loads(fields))
        try:
            its_own = _commands_for(app, store, item)
        except _UNREADABLE as error:
            _fail_unreadable(app, store, item, error)
            continue
        commands += its_own[:1]
        if item.pauses or its_own[1:]:
            store.run_all(commands)
            store.run_all(its_own[1:])
            commands = []
    store.run_all(commands)


def _fail_unreadable(app: App, store: Store, item: _Item, error: Exception) -> None:
    """Fail a call whose message cannot be read, so that its lane goes on. Failing that, set the message aside."""
    logger.error("Failed a call of the lane %r, as its stored message cannot be read: %s", item.lane, error)
    try:
        record_failure(app, StoredMessage.decode(item.message).request(app), error)
    except Exception:
        name = f"migration:{item.place}:{item.lane}"
        store.server.execute(("HSET", f"{store.keys.scheduler}set-aside", name, item.message))


def _move_back_offs(store: Store) -> None:
    """Move back-offs to the scheduler. On one server a rate keeps its key, so this only relists them for operators."""
    listed, scheduler = f"{store.keys.root}{{limits}}:back-offs", Scheduler(store)
    while names := store.server.execute(("ZRANGE", listed, 0, 99))[0]:
        for name in names:
            state = f"{store.keys.root}{{rate:{name.decode()}}}:state"
            until, ms_left = store.server.execute(("HGET", state, "until"), ("PTTL", state))
            if until and ms_left > 0 and (seconds := (int(until) - store.run(scheduler.time_of_sending())) / 1e6) > 0:
                store.run(scheduler.back_off(name.decode(), seconds))
            store.server.execute(("ZREM", listed, name))
    store.server.execute(("UNLINK", f"{store.keys.root}{{limits}}:due"))


def _move_rates(store: Store) -> None:
    """On a Cluster, move each rate's debt to the scheduler's hash slot. That takes one search of all keys, once."""
    state, start, end = f"{store.keys.scheduler}state", f"{store.keys.root}{{rate:", "}:state"
    if store.keys.limits_root == store.keys.root or store.server.execute(("HGET", state, "has moved rates"))[0]:
        return
    for key in scan(store.server, start, end):
        if paid := store.server.execute(("HGET", key, "paid"))[0]:
            store.server.run("migration/rate", store.keys.rate(key[len(start) : -len(end)]), paid)
    with suppress(LockableError):  # a full Redis must not keep its calls from starting
        store.server.execute(("HSET", state, "has moved rates", 1))


# The worker


class Migration:
    """Moves old calls for one worker, and says whether that worker may start scheduled calls.

    The worker calls :meth:`look` again and again, and sooner after ``look_soon``.
    """

    def __init__(
        self,
        app: App,
        store: Callable[[], Store],
        *,
        is_stopping: Callable[[], bool],
        look_soon: Callable[[], None],
        on_change: Callable[[], None],
    ) -> None:
        """``on_change`` is called when calls may start again, or some have been moved. Any thread may call these."""
        self._app, self._store, self._is_stopping, self._on_change = app, store, is_stopping, on_change
        self.look_soon, self._started_at, self._met_old_call_at = look_soon, monotonic(), -inf
        self._is_behind, self._sees_old_worker, self._last_failure = True, False, ""
        self._is_held_for_message, self._next_hold_at = False, 0.0

    def may_start(self) -> bool:
        """Whether scheduled calls may start: not while one could pass an old call of its lane, or run beside it."""
        return not (self._is_behind or self._is_held_for_message)

    def for_message(self, received: Received) -> list[Limit]:
        """Return the limits of ``scheduled_calls.for_message``, after any that the migration needs for this message."""
        header, first = received.header, list[Limit]()
        match header.unknown.pop(_OLD, None):
            case [str(lane), str(call), ticket, call_id] if header.call and header.call.id == call_id:
                if isinstance(ticket, str):
                    header.call.ticket = _REMEMBERED
                    first.append(_Ticketed(self, received, header.call, lane, ticket))
                    self._is_held_for_message |= monotonic() > self._next_hold_at
                    self.look_soon()
                else:
                    first.append(_Unticketed(received.store, lane, call))
            case _ if received.attempt and received.redelivered and header.lane:
                first.append(_Unticketed(received.store, header.lane.key, received.attempt))
        if received.is_serial and header.is_scheduled:
            first.append(_OnSerialQueue(self))
        return [*first, *scheduled_calls.for_message(received)]

    async def look(self) -> float:
        """Look for old calls and old workers, and move what can be moved. Return the seconds until the next look."""
        could_start, was_held, began_at = self.may_start(), self._is_held_for_message, monotonic()
        try:
            pause, self._last_failure = await self.move_all(), ""
        except Exception as error:
            cause = f"{type(error).__name__}: {describe(error)}"
            if cause != self._last_failure and not isinstance(error, RedisUnavailable):
                log = logger.warning if isinstance(error, LockableError) else logger.exception
                log("Could not look for calls that an earlier version stored, or move them. %s", cause)
            self._last_failure = cause
            return 0.5
        if was_held:
            self._is_held_for_message, self._next_hold_at = False, monotonic() + _SECONDS_BETWEEN_HOLDS
        if self.may_start() and (not could_start or self._met_old_call_at >= began_at):
            self._on_change()
        return pause

    async def move_all(self, *, in_a_hurry: bool = False) -> float:
        """Move every call that no old process may still act on. Return the seconds until the next look."""
        store, longest = self._store(), self._store().settings.lease / 3
        is_listening, shards = await _look(store)
        replies: list[_Taken] = []
        if not is_listening and (_IN_USE in shards or self._is_behind):
            service = Service.ALL if in_a_hurry else Service.MIGRATION  # so that it need not wait for a long move
            replies = await BlockingCall(service, partial(self._move, shards, in_a_hurry), until_it_works=in_a_hurry)
        self._note_old_worker(is_listening or any(reply.has_old_worker for reply in replies))
        must_wait = any(reply.must_wait or (reply.is_busy and self._is_behind) for reply in replies)
        self._is_behind = self._sees_old_worker or must_wait
        if self._is_behind or monotonic() < self._met_old_call_at + _WATCHFUL_SECONDS:
            longest = min(longest, 1)
        return min([longest, *(reply.due_in / 1000 for reply in replies)])

    def _move(self, shards: list[int], in_a_hurry: bool) -> list[_Taken]:
        _move_back_offs(self._store())
        if any(shards) and self._is_behind:
            _move_rates(self._store())
        in_use = [number for number, state in enumerate(shards) if state == _IN_USE]
        return [reply for number in in_use for reply in self._move_shard(number, in_a_hurry)]

    def _move_shard(self, number: int, in_a_hurry: bool) -> list[_Taken]:
        app, store, replies = self._app, self._store(), [_Taken("0")]
        always = {"broker": broker_of(app).name, "tasks": dict.fromkeys(app.tasks, True), "in_a_hurry": in_a_hurry}
        while (last := replies[-1]).cursor or last.chunk or last.has_more:
            with FOREIGN_CODE.outside():  # or a fork would wait for the whole move
                if self._is_stopping():
                    return [_Taken(must_wait=True)]
            step = {"cursor": last.cursor, "done": last.chunk, "age": millis(monotonic() - self._started_at)}
            arguments = json.dumps(always | {name: value for name, value in step.items() if value is not None})
            fields, *items = store.server.run("migration/take", [_shard(store, number)], arguments)
            replies.append(_Taken(**json.loads(fields)))
            self._is_behind |= replies[-1].has_more
            if items:
                if monotonic() > self._met_old_call_at + _WATCHFUL_SECONDS:
                    logger.info("Moving the calls that an earlier version of celery_lockable stored")
                self._met_old_call_at = monotonic()
                _add_chunk(app, store, items)
        return replies

    def _note_old_worker(self, sees_one: bool) -> None:
        if sees_one and not self._sees_old_worker:
            logger.warning(
                "A worker with an earlier version of celery_lockable uses this Redis server and prefix, or has just "
                "died. Until it has gone, this worker starts no call that has a concurrency key or run limits, or "
                "that is debounced or joined. Stop the old workers."
            )
        elif self._sees_old_worker and not sees_one:
            logger.info("The last old worker has gone, so this worker starts scheduled calls")
        self._sees_old_worker = sees_one


class _Ticketed(Limit):
    """The limit for a message that an old lane sent. The lane has the call too, so the message is normally dropped.

    The message counts if Redis has lost the call. On a serial queue it also starts the moved call, so that the call
    keeps its place among that queue's messages.
    """

    arrival_order = -10

    def __init__(self, migration: Migration, received: Received, call: CallPart, lane: str, ticket: str) -> None:
        self._migration, self._received, self._call, self._lane, self._ticket = migration, received, call, lane, ticket

    async def on_receive(self) -> Verdict:
        received = self._received
        keys, broker = [_shard_of(received.store, self._lane)], broker_of(received.app).name
        status = await Command("migration/receive", keys, (self._lane, self._ticket, broker), bytes.decode)
        if status == "forgotten":
            self._call.ticket = _FORGOTTEN
            return GRANTED
        keeps_its_place = received.is_serial and received.header.lane
        if status == "stored" and keeps_its_place:
            await self._migration.move_all(in_a_hurry=True)
        if status == "stored":
            self._migration.look_soon()
        return GRANTED if keeps_its_place else STALE


class _Unticketed(Limit):
    """The limit for a message on its way to its lane. It drops the message if a copy has joined the old lane."""

    arrival_order = -10

    def __init__(self, store: Store, lane: str, call: str) -> None:
        self._has_joined = partial(_has_joined, store, lane, call)

    async def on_receive(self) -> Verdict:
        return STALE if await self._has_joined() else GRANTED


class _OnSerialQueue(Limit):
    """The limit that holds a serial queue's call until ``may_start``, as such a queue starts its own calls."""

    def __init__(self, migration: Migration) -> None:
        self._migration = migration

    async def reserve(self, start: Start) -> Verdict:
        return GRANTED if self._migration.may_start() else Wait(0.05, "the calls and workers of an earlier version")
