"""The pages that change something. A GET says what will happen, and the POST of its form does that and logs it."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from contextlib import suppress

from flask import Blueprint, Response, abort, current_app, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from celery_lockable import operations, text, values
from celery_lockable.errors import ConfigurationError, LockableError
from celery_lockable.model.run_limits import RATE
from celery_lockable.operations.changes import Outcome
from celery_lockable.operations.limit_use import use_of
from celery_lockable.operations.limits import title_of
from celery_lockable.operations.overrides import KINDS as SETTABLE_KINDS
from celery_lockable.operations.overrides import override_of, read_value
from celery_lockable.operations.patterns import CallFilter
from celery_lockable.operations.replaying import count_failed
from celery_lockable.web.dashboard import current
from celery_lockable.web.filters import can_be_cancelled, mark
from celery_lockable.web.outcomes import make_change
from celery_lockable.web.pages import ask_for_slow_parts, typed

blueprint = Blueprint("changes", __name__)

_Progress = Callable[[int], object]
_GET_AND_POST = ["GET", "POST"]


@blueprint.before_request
def refuse_if_read_only() -> None:
    if not current().allow_changes:
        abort(403, f"This dashboard is read-only. To make changes here, {current_app.config['TO_ALLOW_CHANGES']}.")


@blueprint.after_request
def begin_the_slow_readings(response: Response) -> Response:
    """After a change, begin to count the lanes again, so that the overview is ready when the user goes back to it."""
    if request.method == "POST" and response.status_code == 302:
        with suppress(LockableError):
            current().catch_up()
            ask_for_slow_parts(current())
    return response


@blueprint.route("/cancel", methods=_GET_AND_POST)
def cancel() -> ResponseReturnValue:
    app, task_id = current().app, values.key(request.args.get("id", "").strip(), "the task id")
    back = url_for("pages.call", id=task_id)
    if request.method != "POST":
        call = operations.explain(app, task_id)
        return _ask("cancel", back, call=call) if call and can_be_cancelled(call) else redirect(back)

    def work(progress: _Progress) -> Outcome:
        refusal = "The call was not cancelled, as it has started or ended. Nothing was changed."
        return _either(operations.cancel(app, task_id), "Cancelled the call. It will never run.", refusal)

    return make_change(f"cancel task {task_id!r}", f"call:{task_id}", work, back)


@blueprint.route("/purge", methods=_GET_AND_POST)
def purge() -> ResponseReturnValue:
    app, key = current().app, values.key(request.args.get("lane", ""), "the lane's key")
    back = url_for("pages.lane", key=key)
    if request.method != "POST":
        return _ask("purge", back, name=key, count=operations.lane(app, key).purgeable)

    def work(progress: _Progress) -> Outcome:
        count = operations.purge(app, key, on_progress=progress)
        return _either(count, f"Revoked {text.plural(count, 'waiting call')}.", "No call was left to revoke.")

    return make_change(f"purge the lane {key!r}", f"lane:{key}", work, back)


@blueprint.route("/<any(pause, resume):action>", methods=_GET_AND_POST)
def pause_or_resume(action: str) -> ResponseReturnValue:
    app, kind = current().app, "lane" if "lane" in request.args else "queue"
    noun = "lane" if kind == "lane" else "serial queue"
    name = values.key(request.args.get(kind, ""), f"the {noun}")
    back = url_for("pages.lane", key=name) if kind == "lane" else url_for("pages.queue", name=name)
    if request.method != "POST":
        return _ask(action, back, noun=noun, name=name)
    operation, done = (operations.pause, "Paused") if action == "pause" else (operations.resume, "Resumed")

    def work(progress: _Progress) -> Outcome:
        changed = operation(app, lane=name) if kind == "lane" else operation(app, name)
        refusal = f"The {noun} was {'paused already' if action == 'pause' else 'not paused'}."
        return _either(changed, f"{done} the {noun}.", refusal)

    return make_change(f"{action} the {noun} {name!r}", f"{kind}:{name}", work, back)


@blueprint.route("/<any(rerun, skip):action>", methods=_GET_AND_POST)
def rerun_or_skip(action: str) -> ResponseReturnValue:
    """Resume a lane that a failed call has paused, with that call or without it."""
    app, key = current().app, values.key(request.args.get("lane", ""), "the lane's key")
    task_id, back = values.key(request.args.get("id", ""), "the task id"), url_for("pages.lane", key=key)

    def its_failure() -> operations.LaneFailure | None:
        failure = operations.lane(app, key).failure
        return failure if failure and failure.task_id == task_id else None

    if request.method != "POST":
        return _ask(action, back, name=key, failure=failure) if (failure := its_failure()) else redirect(back)

    def work(progress: _Progress) -> Outcome:
        if not its_failure() or (action == "skip" and not operations.cancel(app, task_id)):
            return Outcome("That call no longer holds up the lane. Nothing was changed.", "unchanged")
        operations.resume(app, lane=key)
        return Outcome(f"Resumed the lane. The failed call {'was skipped' if action == 'skip' else 'runs again'}.")

    return make_change(f"{action} task {task_id!r} and resume the lane {key!r}", f"lane:{key}", work, back)


@blueprint.route("/end-back-off", methods=_GET_AND_POST)
def end_back_off() -> ResponseReturnValue:
    app, kind = current().app, "lane" if "lane" in request.args else RATE
    name = values.key(request.args.get(kind, ""), f"the {kind}'s name")
    if request.method != "POST":
        return _ask("end_back_off", _page_of(kind, name), kind=kind, name=name)

    def work(progress: _Progress) -> Outcome:
        if kind == RATE:
            return _either(operations.end_back_off(app, name), "Ended the back-off.", "The rate was not backing off.")
        if operations.lane(app, name).paused:  # ending its back-off would end that too
            return Outcome("The lane has been paused meanwhile. Nothing was changed.", "unchanged")
        return _either(operations.resume(app, lane=name), "Ended the back-off.", "The lane was not backing off.")

    return make_change(f"end the back-off of the {title_of(kind, name)}", f"{kind}:{name}", work, _page_of(kind, name))


@blueprint.route("/release", methods=_GET_AND_POST)
def release() -> ResponseReturnValue:
    """Take a lock from all its holders or, if the URL has the mark of one, from that one alone."""
    app, key, kind = current().app, request.args.get("key", ""), request.args.get("kind", "task")
    back, only = url_for("pages.locks", q=text.shown(key)), request.args.get("holder")

    def find_holders() -> list[operations.LockInfo]:
        return [it for it in operations.holders(app, key, kind=kind) if only in (None, mark(it))]

    if request.method != "POST":
        return _ask("release", back, name=key, holders=find_holders(), is_one=only is not None)
    agreed = set(request.form.get("holders", "").split())

    def work(progress: _Progress) -> Outcome:
        holders = find_holders()
        if set(map(mark, holders)) <= agreed and operations.release(app, key, kind=kind, only=holders):
            return Outcome("Released that holder's place." if only else "Released the lock.")
        if find_holders():
            return Outcome("The lock has changed hands since you were asked, so it was not released.", "unchanged")
        return Outcome("That holder had gone already." if only else "The lock was free already.", "unchanged")

    return make_change(f"release {key!r} ({kind}){' from one holder' if only else ''}", f"{kind}:{key}", work, back)


@blueprint.route("/set-limit", methods=_GET_AND_POST)
def set_limit() -> ResponseReturnValue:
    app, (kind, name) = current().app, _settable_limit()
    value, burst = (request.form.get(field, "").strip() for field in ("value", "burst"))

    def ask(mistake: str = "") -> str:
        now = operations.lane(app, name).limit if kind == "lane" else use_of(app, kind, name).value
        known = {"kind": kind, "name": name, "now": now, "override": override_of(app, kind, name)}
        return _ask("set_limit", _page_of(kind, name), **known, value=value, burst=burst, mistake=mistake)

    if request.method != "POST":
        return ask()
    try:
        number, most = read_value(kind, value, burst or None)
    except ConfigurationError as error:
        return ask(str(error)), 400
    shown = values.per_time(number) if kind == RATE and number else f"{number:,.0f}"
    shown += f" with a burst of {most:,}" if most else ""

    def work(progress: _Progress) -> Outcome:
        operations.set_limit(app, kind, name, value, burst=most)
        return Outcome(f"Set the limit to {shown}.")

    return make_change(f"set the {title_of(kind, name)} to {shown}", f"{kind}:{name}", work, _page_of(kind, name))


@blueprint.route("/reset-limit", methods=_GET_AND_POST)
def reset_limit() -> ResponseReturnValue:
    app, (kind, name) = current().app, _settable_limit()
    back = _page_of(kind, name)
    if request.method != "POST":
        return _ask("reset_limit", back, override=it) if (it := override_of(app, kind, name)) else redirect(back)

    def work(progress: _Progress) -> Outcome:
        changed = operations.reset_limit(app, kind, name)
        return _either(changed, "The limit has the code's value again.", "The limit had the code's value already.")

    return make_change(f"reset the {title_of(kind, name)}", f"{kind}:{name}", work, back)


@blueprint.route("/<any(replay, discard):action>", methods=_GET_AND_POST)
def replay_or_discard(action: str) -> ResponseReturnValue:
    """Deal with the failed call ``id``, or with all that match the patterns ``task`` and ``lane``."""
    app, task_id = current().app, request.args.get("id", "").strip() or None
    task, lane = typed("task") or None, typed("lane") or None
    if task_id is None:
        CallFilter(task, lane).require(action, "a task id")
    back = url_for("pages.failed", task=task and text.shown(task), lane=lane and text.shown(lane))
    which = f"task {task_id!r}" if task_id else f"the failed calls of {CallFilter(task, lane)}"
    if request.method != "POST":
        count = count_failed(app, task_id, task=task, lane=lane)
        return _ask(action, back, task_id=task_id, which=which, count=count)
    operation, done = (operations.replay, "Replayed") if action == "replay" else (operations.discard, "Discarded")

    def work(progress: _Progress) -> Outcome:
        count = operation(app, task_id, task=task, lane=lane, on_progress=progress)
        return _either(count, f"{done} {text.plural(count, 'failed call')}.", f"No failed call was left to {action}.")

    return make_change(f"{action} {which}", "failed", work, back)


def _ask(question: str, back: str, **facts: object) -> str:
    return render_template(f"confirm/{question}.html", back=back, form_id=secrets.token_hex(12), **facts)


def _either(changed: object, if_changed: str, if_not: str) -> Outcome:
    return Outcome(if_changed) if changed else Outcome(if_not, "unchanged")


def _settable_limit() -> tuple[str, str]:
    kind = values.choice(request.args.get("kind", ""), "kind", SETTABLE_KINDS)
    return kind, values.key(request.args.get("name", ""), "the limit's name")


def _page_of(kind: str, name: str) -> str:
    return url_for("pages.lane", key=name) if kind == "lane" else url_for("pages.limit", kind=kind, name=name)
