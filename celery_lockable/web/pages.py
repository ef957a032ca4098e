"""The pages that change nothing. A key or an id travels in the query string, where any character is safe."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TypeVar

from flask import Blueprint, abort, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from celery_lockable import operations, text, values
from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError
from celery_lockable.model.run_limits import RATE
from celery_lockable.operations import broker
from celery_lockable.operations.backlog import MOST_LISTED
from celery_lockable.operations.checks import check_with
from celery_lockable.operations.lane_checks import read_lanes
from celery_lockable.operations.lanes import slots
from celery_lockable.operations.limits import KINDS as LIMIT_KINDS
from celery_lockable.operations.limits import findings_in
from celery_lockable.web.dashboard import Dashboard, current
from celery_lockable.web.readings import Reading

T = TypeVar("T")

blueprint = Blueprint("pages", __name__)

PAGE_SIZE = 50
MOST_LOCKS = 1000
#: A reading that walks through all lanes or keys is used for this many times as long as it took.
_REST_AFTER_A_SCAN = 15
#: Seconds. A lane's page explains the call at its front once that has had its slot for this long.
_LONG_IN_A_SLOT = 3
_WORKERS_TIMEOUT = 1.0


@dataclass(frozen=True)
class Paging:
    """Which page of a long list is shown."""

    number: int
    total: int  # of rows, on all pages

    @property
    def last(self) -> int:
        return max(-(-self.total // PAGE_SIZE), 1)

    @property
    def offset(self) -> int:
        return (self.number - 1) * PAGE_SIZE


def ask_for_slow_parts(board: Dashboard) -> tuple[Reading[list[operations.Finding]], Reading[operations.Lanes]]:
    """Ask for the overview's slow readings: the lanes, and ``check``, which waits seconds for the workers."""
    lanes = board.ask(read_lanes, rest=_REST_AFTER_A_SCAN)
    check = partial(check_with, board.app, _WORKERS_TIMEOUT, lanes.outcome.result)
    return board.readings.get("check", check, rest=5), lanes


@blueprint.get("/")
def overview() -> str:
    board = current()
    findings, lanes = ask_for_slow_parts(board)
    queues, limits, reach = board.ask(operations.serial_queues), _all_limits(board), board.ask(broker.reach)
    quarantined, repeating = board.ask(operations.quarantined), board.ask(operations.repeating)
    return render_template(
        "overview.html",
        quarantined=quarantined.value(),  # first, as it is the quickest to notice that Redis is down
        repeating=repeating.value(),
        lanes=_if_known(lanes),
        lanes_age=lanes.age,
        by_age=request.args.get("order") == "oldest",
        queues=_if_known(queues),
        limits=_if_known(limits),
        limits_age=limits.age,
        findings=_with_new_back_offs(_if_known(findings), _if_known(limits)),
        findings_age=findings.age,
        broker_error=_error_of(reach),
    )


@blueprint.get("/lane")
def lane() -> str:
    board, key = current(), values.key(request.args.get("key", ""), "the lane's key")
    reach, in_slots = board.ask(broker.reach), board.ask(slots, key)
    info = board.ask(operations.lane, key).value()
    paging = _paging(info.waiting)
    calls = board.ask(_waiting, "lane", key, paging.offset)
    front = next((slot for slot in in_slots.value() if slot.age > _LONG_IN_A_SLOT), None)
    return render_template(
        "lane.html",
        lane=info,
        slots=in_slots.value(),
        front=front and _if_known(board.ask(operations.explain, front.task_id)),
        calls=calls.value(),
        paging=paging,
        is_purging=key in board.purges,
        broker_error=_error_of(reach),
    )


@blueprint.get("/queue")
def queue() -> str:
    board, name = current(), values.key(request.args.get("name", "").strip(), "the queue's name")
    reach = board.ask(broker.reach)
    info = next((it for it in board.ask(operations.serial_queues).value() if it.name == name), None)
    if info is None:
        abort(404, f"No serial queue is named {name!r}. The overview lists them all.")
    paging = _paging(info.backlog or 0)
    calls = _if_known(board.ask(broker.queued_calls, name, paging.offset, PAGE_SIZE)) if info.backlog else None
    return render_template("queue.html", queue=info, calls=calls, paging=paging, broker_error=_error_of(reach))


@blueprint.get("/limit")
def limit() -> str:
    board, name = current(), values.key(request.args.get("name", ""), "the limit's name")
    kind = values.choice(request.args.get("kind", ""), "kind", LIMIT_KINDS)
    reach, holders = board.ask(broker.reach), board.ask(_holders, kind, name)
    info = board.ask(operations.limit, kind, name, rest=_REST_AFTER_A_SCAN).value()
    paging = _paging(min(info.waiting, MOST_LISTED))
    return render_template(
        "limit.html",
        limit=info,
        holders=holders.value(),
        most_holders=PAGE_SIZE,
        calls=board.ask(_waiting, kind, name, paging.offset, rest=_REST_AFTER_A_SCAN).value(),
        paging=paging,
        broker_error=_error_of(reach),
    )


@blueprint.get("/locks")
def locks() -> str:
    board, pattern = current(), _typed("q")
    reach, reading = board.ask(broker.reach), board.ask(_locks, pattern, rest=_REST_AFTER_A_SCAN)
    paging = _paging(len(found := reading.value()))
    return render_template(
        "locks.html",
        pattern=pattern,
        locks=found[paging.offset : paging.offset + PAGE_SIZE],
        paging=paging,
        is_cut_short=len(found) == MOST_LOCKS,
        age=reading.age,
        broker_error=_error_of(reach),
    )


@blueprint.get("/call")
def call() -> str:
    board, task_id = current(), values.key(request.args.get("id", "").strip(), "the task id")
    reach, info = board.ask(broker.reach), board.ask(operations.explain, task_id)
    return render_template("call.html", task_id=task_id, call=info.value(), broker_error=_error_of(reach))


@blueprint.get("/find")
def find() -> ResponseReturnValue:
    """Redirect a search for a task id, a debounce key, or the name of a lane, queue, lock or limit, to its page."""
    board, wanted = current(), _typed("q")
    if not wanted:
        return redirect(url_for(".overview"))
    if not (wanted.strip() and board.ask(operations.explain, wanted).value()):
        if board.ask(operations.lane, wanted).value().is_in_use:
            return redirect(url_for(".lane", key=wanted))
        if any(it.name == wanted for it in board.ask(operations.serial_queues).value()):
            return redirect(url_for(".queue", name=wanted))
        if board.ask(operations.holders, wanted).value():
            return redirect(url_for(".locks", q=text.shown(wanted)))
        if kind := _kind_of_limit(board, wanted):
            return redirect(url_for(".limit", kind=kind, name=wanted))
    return redirect(url_for(".call", id=wanted))


def _all_limits(board: Dashboard) -> Reading[list[operations.LimitInfo]]:
    return board.ask(operations.limits, rest=5)


def _with_new_back_offs(
    findings: list[operations.Finding] | None, limits: list[operations.LimitInfo] | None
) -> list[operations.Finding] | None:
    """Update the findings about limits. ``check`` runs so seldom that it could miss a short back-off."""
    if findings is None or limits is None:
        return findings
    return [*(it for it in findings if it.subject != "limits"), *findings_in(limits)]


def _kind_of_limit(board: Dashboard, name: str) -> str | None:
    if held := next((kind for kind in LIMIT_KINDS if board.ask(_holders, kind, name).value()), None):
        return held
    return next((it.kind for it in _if_known(_all_limits(board)) or [] if it.name == name), None)


def _holders(app: App, kind: str, name: str) -> list[operations.LockInfo]:
    """A limit's holders, oldest first. Nobody holds a rate."""
    return [] if kind == RATE else sorted(operations.holders(app, name, kind=kind), key=lambda lock: -lock.age)


def _waiting(app: App, kind: str, key: str, offset: int) -> list[operations.CallInfo]:
    return operations.waiting(app, key, offset=offset, limit=PAGE_SIZE, kind=kind)


def _locks(app: App, pattern: str) -> list[operations.LockInfo]:
    return sorted(islice(operations.list_locks(app, pattern), MOST_LOCKS), key=lambda lock: (-lock.age, lock.key))


def _typed(name: str) -> str:
    """What someone typed or pasted into a box, or nothing."""
    given = text.typed(request.args.get(name, "").strip())
    return given and values.key(given, "the text to search for")


def _paging(total: int) -> Paging:
    """The page that the request asks for, or the last if that is beyond the end, as a list shrinks while it is open."""
    wanted = Paging(values.count(request.args.get("page", 1), "the page"), total)
    return Paging(min(wanted.number, wanted.last), total)


def _if_known(reading: Reading[T]) -> T | None:
    """The reading's value, or None if it failed or is late. It is for a part that the page can do without."""
    with suppress(LockableError):
        return reading.value()
    return None


def _error_of(reading: Reading[None]) -> str | None:
    try:
        return reading.value()
    except LockableError as error:
        return str(error)
