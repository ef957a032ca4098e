"""The pages that change nothing. A key or an id travels in the query string, where any character is safe."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from flask import Blueprint, abort, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from celery_lockable import operations, text, values
from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError, RedisUnavailable
from celery_lockable.model.run_limits import RATE
from celery_lockable.operations import broker
from celery_lockable.operations.backlog import MOST_LISTED
from celery_lockable.operations.changes import find_change
from celery_lockable.operations.checks import check_with
from celery_lockable.operations.demand import loads
from celery_lockable.operations.failed_groups import MOST_GROUPED, FailedGroup, failed_groups
from celery_lockable.operations.lane_checks import read_lanes
from celery_lockable.operations.lanes import slots
from celery_lockable.operations.limit_use import use_of
from celery_lockable.operations.limits import KINDS as LIMIT_KINDS
from celery_lockable.operations.limits import findings_in
from celery_lockable.operations.overrides import findings_in as override_findings
from celery_lockable.operations.overrides import override_of
from celery_lockable.operations.replaying import count_failed
from celery_lockable.operations.searching import search
from celery_lockable.web import outcomes
from celery_lockable.web.dashboard import Dashboard, age_of_page, current
from celery_lockable.web.filters import can_be_cancelled
from celery_lockable.web.paging import PAGE_SIZE, wanted_page
from celery_lockable.web.readings import NoAnswerYet, Reading

T = TypeVar("T")

blueprint = Blueprint("pages", __name__)

MOST_LOCKS = 1000
#: A reading that walks through all lanes or keys is used for this many times as long as it took.
_REST_AFTER_A_SCAN = 15
#: Seconds. A lane's page explains the call at its front once that has had its slot for this long.
_LONG_IN_A_SLOT = 3
_WORKERS_TIMEOUT = 1.0


@blueprint.before_request
def begin_page() -> None:
    """Read the change that led to this page. It comes first, so that no figure is older than the outcome above it."""
    board = current()
    with board.forgetting_in_an_outage():
        g.own_change = find_change(board.app, request.args.get("change", ""))
        g.changes = board.catch_up()
    g.reach = board.readings.get("broker", partial(broker.reach, board.app), rest=5)


def ask_for_slow_parts(board: Dashboard) -> tuple[Reading[list[operations.Finding]], Reading[operations.Lanes]]:
    """Ask for the overview's slow readings: the lanes, and ``check``, which waits seconds for the workers."""
    lanes = board.ask(read_lanes, rest=_REST_AFTER_A_SCAN)
    return board.readings.get("check", partial(_check, board.app, lanes), rest=5), lanes


@blueprint.get("/")
def overview() -> str:
    board = current()
    findings, lanes = ask_for_slow_parts(board)
    readings: dict[str, Reading[Any]] = {
        "lanes": lanes,
        "queues": board.ask(operations.serial_queues),
        "limits": _all_limits(board),
        "overrides": board.ask(operations.overrides, rest=_REST_AFTER_A_SCAN),
        "loads": board.ask(loads),
        "quarantined": board.ask(operations.quarantined),
        "repeating": board.ask(operations.repeating),
    }
    found = {name: _if_known(reading) for name, reading in readings.items()}
    return _page(
        "overview.html",
        None,
        **found,
        findings=_findings(findings, found["limits"], found["overrides"]),
        ages={name: reading.age for name, reading in (readings | {"findings": findings}).items()},
        by_age=request.args.get("order") == "oldest",
    )


@blueprint.get("/lane")
def lane() -> str:
    board, key = current(), values.key(request.args.get("key", ""), "the lane's key")
    in_slots, override = board.ask(slots, key), board.ask(override_of, "lane", key)
    info = board.ask(operations.lane, key).value()
    paging = wanted_page(info.waiting)
    calls = board.ask(_waiting, "lane", key, paging.offset)
    front = next((slot for slot in in_slots.value() if slot.age > _LONG_IN_A_SLOT), None)
    return _page(
        "lane.html",
        f"lane:{key}",
        lane=info,
        slots=in_slots.value(),
        override=override.value(),
        front=front and _if_known(board.ask(operations.explain, front.task_id)),
        calls=calls.value(),
        paging=paging,
    )


@blueprint.get("/queue")
def queue() -> str:
    board, name = current(), values.key(request.args.get("name", "").strip(), "the queue's name")
    info = next((it for it in board.ask(operations.serial_queues).value() if it.name == name), None)
    if info is None:
        abort(404, f"No serial queue is named {name!r}. The overview lists them all.")
    paging = wanted_page(info.backlog or 0)
    calls = _if_known(board.ask(broker.queued_calls, name, paging.offset, PAGE_SIZE)) if info.backlog else None
    return _page("queue.html", f"queue:{name}", queue=info, calls=calls, paging=paging)


@blueprint.get("/limit")
def limit() -> str:
    board, name = current(), values.key(request.args.get("name", ""), "the limit's name")
    kind = values.choice(request.args.get("kind", ""), "kind", LIMIT_KINDS)
    holders, use, override = (board.ask(read, kind, name) for read in (_holders, use_of, override_of))
    info = board.ask(operations.limit, kind, name, rest=_REST_AFTER_A_SCAN).value()
    paging = wanted_page(min(info.waiting, MOST_LISTED))
    return _page(
        "limit.html",
        f"{kind}:{name}",
        limit=info,
        use=use.value(),
        override=override.value(),
        holders=holders.value(),
        most_holders=PAGE_SIZE,
        calls=board.ask(_waiting, kind, name, paging.offset, rest=_REST_AFTER_A_SCAN).value(),
        paging=paging,
    )


@blueprint.get("/locks")
def locks() -> str:
    pattern = typed("q")
    found = current().ask(_locks, pattern, rest=_REST_AFTER_A_SCAN).value()
    paging = wanted_page(len(found))
    shown, is_cut_short = found[paging.offset : paging.offset + PAGE_SIZE], len(found) == MOST_LOCKS
    return _page("locks.html", "locks", pattern=pattern, locks=shown, paging=paging, is_cut_short=is_cut_short)


@blueprint.get("/failed")
def failed() -> str:
    board, task, lane = current(), typed("task") or None, typed("lane") or None
    groups = board.ask(_failed_groups, task, lane, rest=_REST_AFTER_A_SCAN)
    paging = wanted_page(board.ask(_count_failed, task, lane, rest=_REST_AFTER_A_SCAN).value())
    return _page(
        "failed.html",
        "failed",
        task=task,
        lane=lane,
        groups=groups.value(),
        most_grouped=MOST_GROUPED,
        calls=board.ask(_failed, task, lane, paging.offset, rest=_REST_AFTER_A_SCAN).value(),
        paging=paging,
    )


@blueprint.get("/call")
def call() -> ResponseReturnValue:
    board, task_id = current(), values.key(request.args.get("id", "").strip(), "the task id")
    found = board.ask(operations.explain, task_id).value()
    can_cancel, search_error = bool(found and can_be_cancelled(found)), None
    if found is None:
        further = board.ask(search, task_id, rest=_REST_AFTER_A_SCAN)
        search_error = _error_of(further)
        found = None if search_error else further.value()
        if found and found.task_id != task_id:  # it was given as in logs, after its task's name
            return redirect(url_for(".call", id=found.task_id))
    facts = {"task_id": task_id, "call": found, "can_cancel": can_cancel, "search_error": search_error}
    return _page("call.html", f"call:{task_id}", **facts)


@blueprint.get("/find")
def find() -> ResponseReturnValue:
    """Redirect a search for a task id, a debounce key, or the name of a lane, queue, lock or limit, to its page."""
    board, wanted = current(), typed("q")
    if not wanted:
        return redirect(url_for(".overview"))
    if not (wanted.strip() and board.ask(operations.explain, wanted).value()):
        if board.ask(operations.lane, wanted).value().is_in_use or board.ask(override_of, "lane", wanted).value():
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


def _page(template: str, subject: str | None, **facts: object) -> str:
    """Render a page with its age, any outage of the broker, and the changes that are about its ``subject``."""
    changes = outcomes.to_show(_if_known(g.changes) or [], subject)
    return render_template(template, **facts, broker_error=_error_of(g.reach), changes=changes, age=age_of_page())


def _check(app: App, lanes: Reading[operations.Lanes]) -> list[operations.Finding]:
    """Run ``check``. Raise if it met an outage of Redis, so that its findings are not shown for long."""
    found = check_with(app, _WORKERS_TIMEOUT, lanes.outcome.result)
    if found and found[-1].message.startswith("Redis is unavailable"):
        raise RedisUnavailable(found[-1].message)
    return found


def _findings(
    check: Reading[list[operations.Finding]],
    limits: list[operations.LimitInfo] | None,
    overrides: list[operations.OverrideInfo] | None,
) -> list[operations.Finding] | None:
    """Return what ``check`` found, with newer findings about limits. It runs seldom, and could miss a back-off."""
    try:
        found = check.value()
    except RedisUnavailable as error:  # Redis may answer this page, and still refuse to grant locks
        return [operations.Finding("fault", "redis", str(error))]
    except NoAnswerYet:
        return None
    except LockableError as error:
        return [operations.Finding("fault", "settings", f"The check has failed. {error}")]
    if limits is None or overrides is None:
        return found
    return [*(it for it in found if it.subject != "limits"), *findings_in(limits), *override_findings(overrides)]


def _kind_of_limit(board: Dashboard, name: str) -> str | None:
    if held := next((kind for kind in LIMIT_KINDS if board.ask(_holders, kind, name).value()), None):
        return held
    if busy := next((it.kind for it in _if_known(_all_limits(board)) or [] if it.name == name), None):
        return busy
    return next((kind for kind in (RATE, "semaphore") if board.ask(override_of, kind, name).value()), None)


def _holders(app: App, kind: str, name: str) -> list[operations.LockInfo]:
    """A limit's holders, oldest first. Nobody holds a rate."""
    return [] if kind == RATE else sorted(operations.holders(app, name, kind=kind), key=lambda lock: -lock.age)


def _waiting(app: App, kind: str, key: str, offset: int) -> list[operations.CallInfo]:
    return operations.waiting(app, key, offset=offset, limit=PAGE_SIZE, kind=kind)


def _locks(app: App, pattern: str) -> list[operations.LockInfo]:
    return sorted(islice(operations.list_locks(app, pattern), MOST_LOCKS), key=lambda lock: (-lock.age, lock.key))


def _failed(app: App, task: str | None, lane: str | None, offset: int) -> list[operations.CallInfo]:
    return operations.failed(app, task=task, lane=lane, offset=offset, limit=PAGE_SIZE)


def _count_failed(app: App, task: str | None, lane: str | None) -> int:
    return count_failed(app, task=task, lane=lane)


def _failed_groups(app: App, task: str | None, lane: str | None) -> list[FailedGroup]:
    return failed_groups(app, task=task, lane=lane)


def typed(name: str) -> str:
    """What someone typed or pasted into a box, or nothing."""
    given = text.typed(request.args.get(name, "").strip())
    return given and values.key(given, "the text to search for")


def _if_known(reading: Reading[T]) -> T | None:
    """The reading's value, or None if it failed or is late. It is for a part that the page can do without."""
    with suppress(LockableError):
        return reading.value()
    return None


def _error_of(reading: Reading[T]) -> str | None:
    try:
        reading.value()
    except LockableError as error:
        return str(error)
    return None
