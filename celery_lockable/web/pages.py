"""The pages that change nothing. A key or an id travels in the query string, where any character is safe."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from flask import Blueprint, abort, current_app, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from celery_lockable import operations, text, values
from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError, LockableError, RedisUnavailable
from celery_lockable.model.run_limits import RATE
from celery_lockable.operations import broker
from celery_lockable.operations.call_info import MOST_LISTED, search
from celery_lockable.operations.change_log import ChangeInfo, find_change, latest, recent_changes
from celery_lockable.operations.checks import MOST_LANES, check_with
from celery_lockable.operations.demand import loads
from celery_lockable.operations.findings import check_limits
from celery_lockable.operations.kept_calls import MOST_GROUPED, count_failed, failed_groups
from celery_lockable.operations.lane_info import view_lane
from celery_lockable.operations.limit_info import LIMIT_KINDS
from celery_lockable.operations.overrides import override_of, use_of
from celery_lockable.operations.purging import count_batches_not_yet_due
from celery_lockable.web.filters import can_be_cancelled
from celery_lockable.web.readings import NoAnswerYet, Reading, Readings

T = TypeVar("T")

blueprint = Blueprint("pages", __name__)

#: Seconds for which a request waits for its change. A longer change goes on in the background.
LONG_CHANGE = 2.0
#: Seconds for which others see a change that failed, or that went on in the background.
_CHANGE_SHOWN_FOR = 900
_MOST_CHANGES, _MOST_LOCKS, _PAGE_SIZE = 5, 1000, 50
#: A reading is used for this many times as long as it took. One that walks through all lanes or keys rests longer.
_USUAL_REST, _REST_AFTER_A_SCAN = 5, 15
#: Seconds. A lane's page explains the call at its front once that has had its slot for this long.
_LONG_IN_A_SLOT = 3
_WORKERS_TIMEOUT = 1.0


class Paging(NamedTuple):
    """Which page of a long list is shown."""

    number: int
    last: int
    offset: int
    total: int  #: of rows, on all pages


@blueprint.before_request
def begin_page() -> None:
    """Read the change that led to this page. It comes first, so that no figure is older than the outcome above it."""
    try:
        g.own_change = find_change(celery_app(), request.args.get("change", ""))
        g.changes = catch_up()
    except LockableError:
        _readings().forget()  # Redis may come back with other contents
        raise
    g.reach = _readings().get("broker", partial(broker.reach, celery_app()), _USUAL_REST)


@blueprint.get("/")
def overview() -> str:
    check, lanes = ask_for_slow_parts()
    readings: dict[str, Reading[Any]] = {
        "lanes": lanes,
        "queues": _ask(operations.serial_queues),
        "limits": _ask(operations.limits),
        "overrides": _scan(operations.overrides),
        "loads": _ask(loads),
        "quarantined": _ask(operations.quarantined),
        "repeating": _ask(operations.repeating),
    }
    found = {name: reading.if_known() for name, reading in readings.items()}
    return _page(
        "overview.html",
        None,
        **found,
        findings=_findings(check, found["limits"], found["overrides"]),
        ages={name: reading.age for name, reading in (readings | {"findings": check}).items()},
        by_age=request.args.get("order") == "oldest",
    )


@blueprint.get("/lane")
def lane() -> str:
    key = values.key(request.args.get("key", ""), "the lane's key")
    override, view = _ask(override_of, "lane", key), _ask(view_lane, key).value()
    paging = _paging(view.info.waiting)
    calls = _ask(operations.waiting, key, offset=paging.offset, limit=_PAGE_SIZE)
    batches = _scan(count_batches_not_yet_due, key)
    front = next((call for call in view.slots if call.in_slot_for > _LONG_IN_A_SLOT), None)
    return _page(
        "lane.html",
        f"lane:{key}",
        lane=view.info,
        batches=batches.if_known(),
        slots=view.slots + view.bursts,
        override=override.value(),
        front=front and _ask(operations.explain, front.task_id).if_known(),
        calls=calls.value(),
        paging=paging,
    )


@blueprint.get("/queue")
def queue() -> str:
    name = values.key(request.args.get("name", "").strip(), "the queue's name")
    info = next((it for it in _ask(operations.serial_queues).value() if it.name == name), None)
    if info is None:
        abort(404, f"No serial queue is named {name!r}. The overview lists them all.")
    paging = _paging(info.backlog or 0)
    calls = _ask(broker.queued_calls, name, paging.offset, _PAGE_SIZE).if_known() if info.backlog else None
    return _page("queue.html", f"queue:{name}", queue=info, calls=calls, paging=paging)


@blueprint.get("/limit")
def limit() -> str:
    name = values.key(request.args.get("name", ""), "the limit's name")
    kind = values.choice(request.args.get("kind", ""), "kind", LIMIT_KINDS)
    holders, use, override = _ask(_holders, kind, name), _ask(use_of, kind, name), _ask(override_of, kind, name)
    info = _scan(operations.limit, kind, name).value()
    paging = _paging(min(info.waiting, MOST_LISTED))
    return _page(
        "limit.html",
        f"{kind}:{name}",
        limit=info,
        use=use.value(),
        override=override.value(),
        holders=holders.value(),
        most_holders=_PAGE_SIZE,
        calls=_scan(operations.waiting, name, kind=kind, offset=paging.offset, limit=_PAGE_SIZE).value(),
        paging=paging,
    )


@blueprint.get("/locks")
def locks() -> str:
    found = _scan(_locks, pattern := typed("q")).value()
    paging = _paging(len(found))
    shown, is_cut_short = found[paging.offset : paging.offset + _PAGE_SIZE], len(found) == _MOST_LOCKS
    return _page("locks.html", "locks", pattern=pattern, locks=shown, paging=paging, is_cut_short=is_cut_short)


@blueprint.get("/failed")
def failed() -> str:
    chosen = {"task": typed("task") or None, "lane": typed("lane") or None}
    groups, paging = _scan(failed_groups, **chosen), _paging(_scan(count_failed, **chosen).value())
    calls = _scan(operations.failed, **chosen, offset=paging.offset, limit=_PAGE_SIZE).value()
    facts = {"groups": groups.value(), "most_grouped": MOST_GROUPED, "calls": calls, "paging": paging}
    return _page("failed.html", "failed", **chosen, **facts)


@blueprint.get("/call")
def call() -> ResponseReturnValue:
    task_id = values.key(request.args.get("id", "").strip(), "the task id")
    found = _ask(operations.explain, task_id).value()
    can_cancel, search_error = bool(found and can_be_cancelled(found)), None
    if found is None:
        further = _scan(search, task_id)
        search_error = further.error()
        found = None if search_error else further.value()
        if found and found.task_id != task_id:  # it was given as in logs, after its task's name
            return redirect(url_for(".call", id=found.task_id))
    facts = {"task_id": task_id, "call": found, "can_cancel": can_cancel, "search_error": search_error}
    return _page("call.html", f"call:{task_id}", **facts)


@blueprint.get("/find")
def find() -> ResponseReturnValue:
    """Redirect a search for a task id, a debounce key, or the name of a lane, queue, lock or limit, to its page."""
    if not (wanted := typed("q")):
        return redirect(url_for(".overview"))
    if not (wanted.strip() and _ask(operations.explain, wanted).value()):
        if _ask(view_lane, wanted).value().info.is_in_use or _ask(override_of, "lane", wanted).value():
            return redirect(url_for(".lane", key=wanted))
        if any(it.name == wanted for it in _ask(operations.serial_queues).value()):
            return redirect(url_for(".queue", name=wanted))
        if _ask(operations.holders, wanted).value():
            return redirect(url_for(".locks", q=text.shown(wanted)))
        if kind := _kind_of_limit(wanted):
            return redirect(url_for(".limit", kind=kind, name=wanted))
    return redirect(url_for(".call", id=wanted))


def celery_app() -> App:
    app: App = current_app.config["CELERY_APP"]
    return app


def catch_up() -> Reading[list[ChangeInfo]]:
    """Drop what was read before the last change ended, in any process, and ask for the recent changes."""
    begun, ended = latest(celery_app())
    _readings().forget_unless_after(ended)
    return _readings().get(("changes", begun), partial(recent_changes, celery_app()), _USUAL_REST)


def ask_for_slow_parts() -> tuple[Reading[list[operations.Finding]], Reading[operations.Lanes]]:
    """Ask for the overview's slow readings: ``check``, which waits seconds for the workers, and the lanes."""
    lanes = _scan(operations.lanes, top=MOST_LANES)
    return _readings().get("check", partial(_check, celery_app(), lanes), _USUAL_REST), lanes


def typed(name: str) -> str:
    """Return what someone typed or pasted into a box, or nothing."""
    given = text.typed(request.args.get(name, "").strip())
    return given and values.key(given, "the text to search for")


def _readings() -> Readings:
    readings: Readings = current_app.config["READINGS"]
    return readings


def _ask(operation: Callable[..., T], *args: Hashable, rest: Any = _USUAL_REST, **options: Hashable) -> Reading[T]:
    """Return a recent reading of ``operation(app, *args, **options)``, or begin one."""
    read = partial(operation, celery_app(), *args, **options)
    reading = _readings().get((operation, args, *options.items()), read, rest)
    g.setdefault("readings", []).append(reading)
    return reading


def _scan(operation: Callable[..., T], *args: Hashable, **options: Hashable) -> Reading[T]:
    """Do as ``_ask``, for an operation that may walk through much of Redis."""
    return _ask(operation, *args, rest=_REST_AFTER_A_SCAN, **options)


def _page(template: str, subject: str | None, **facts: object) -> str:
    """Render a page with its oldest reading's age, any trouble with the broker, and the changes to its ``subject``."""
    changes, error = _changes_to_show(subject), g.reach.error()
    facts |= {"broker_error": error, "is_broker_misconfigured": isinstance(error, ConfigurationError)}
    return render_template(template, **facts, changes=changes, age=max(reading.age for reading in g.readings))


def _changes_to_show(subject: str | None) -> list[ChangeInfo]:
    """Choose the change that led to this page, and the long or failed ones about its ``subject``, or about anything."""
    own: ChangeInfo | None = g.own_change
    shown, repeated = [own] if own else [], set()
    for it in g.changes.if_known() or []:
        is_notable = it.state in ("failed", "interrupted") or it.age - it.last_heard > LONG_CHANGE
        is_fresh = it.last_heard < _CHANGE_SHOWN_FOR and it.title not in repeated
        is_about_it = subject in (None, it.subject) or (subject == "locks" and it.title.startswith("release "))
        if (it.state == "running" or (is_notable and is_fresh)) and is_about_it and not (own and own.id == it.id):
            shown.append(it)
        repeated.add(it.title)
    return shown[:_MOST_CHANGES]


def _paging(total: int) -> Paging:
    """Choose the page that was asked for, or the last if that is beyond the end, as a list shrinks while it is open."""
    last = max(-(-total // _PAGE_SIZE), 1)
    number = min(values.count(request.args.get("page", 1), "the page"), last)
    return Paging(number, last, (number - 1) * _PAGE_SIZE, total)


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
    return [it for it in found if it.subject != "limits"] + check_limits(limits, overrides)


def _kind_of_limit(name: str) -> str | None:
    if held := next((kind for kind in LIMIT_KINDS if _ask(_holders, kind, name).value()), None):
        return held
    if busy := next((it.kind for it in _ask(operations.limits).if_known() or [] if it.name == name), None):
        return busy
    return next((kind for kind in (RATE, "semaphore") if _ask(override_of, kind, name).value()), None)


def _holders(app: App, kind: str, name: str) -> list[operations.LockInfo]:
    """List a limit's holders, oldest first. Nobody holds a rate."""
    return [] if kind == RATE else sorted(operations.holders(app, name, kind=kind), key=lambda lock: -lock.age)


def _locks(app: App, pattern: str) -> list[operations.LockInfo]:
    return sorted(islice(operations.list_locks(app, pattern), _MOST_LOCKS), key=lambda lock: (-lock.age, lock.key))
