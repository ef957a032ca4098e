"""The pages that change something. A GET says what will happen, and the POST of its form does that and logs it.

Each form has a random id. Redis keeps the change under that id, so a second click changes nothing more, and the page
that follows can show the progress and the outcome, whichever process serves it.
"""

from __future__ import annotations

import hashlib
import logging
import secrets
from contextlib import suppress
from time import monotonic, sleep

from flask import Blueprint, abort, current_app, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from celery_lockable import operations, text, values
from celery_lockable.errors import ConfigurationError, LockableError
from celery_lockable.model.run_limits import RATE
from celery_lockable.operations.change_log import Outcome, Work, find_change, outcome_of_error, start_change
from celery_lockable.operations.kept_calls import count_failed
from celery_lockable.operations.limit_info import title_of
from celery_lockable.operations.overrides import SETTABLE_KINDS, override_of, read_value, show_value, use_of
from celery_lockable.operations.patterns import CallFilter
from celery_lockable.operations.purging import Progress, count_purgeable
from celery_lockable.web import pages
from celery_lockable.web.filters import can_be_cancelled, mark
from celery_lockable.web.pages import celery_app, typed
from celery_lockable.web.proxy import address_for_the_log

logger = logging.getLogger(__name__)

blueprint = Blueprint("changes", __name__)

_GET_AND_POST = ["GET", "POST"]


@blueprint.before_request
def refuse_if_read_only() -> None:
    if not current_app.config["ALLOW_CHANGES"]:
        abort(403, f"This dashboard is read-only. To make changes here, {current_app.config['TO_ALLOW_CHANGES']}.")


@blueprint.route("/cancel", methods=_GET_AND_POST)
def cancel() -> ResponseReturnValue:
    app, task_id = celery_app(), values.key(request.args.get("id", "").strip(), "the task id")
    back = url_for("pages.call", id=task_id)
    if request.method != "POST":
        call = operations.explain(app, task_id)
        return _ask("cancel", back, call=call) if call and can_be_cancelled(call) else redirect(back)

    def work(progress: Progress) -> Outcome:
        refusal = "The call was not cancelled, as it has started or ended. Nothing was changed."
        return _either(operations.cancel(app, task_id), "Cancelled the call. It will never run.", refusal)

    return _make_change(f"cancel task {task_id!r}", f"call:{task_id}", work, back)


@blueprint.route("/purge", methods=_GET_AND_POST)
def purge() -> ResponseReturnValue:
    app, key = celery_app(), values.key(request.args.get("lane", ""), "the lane's key")
    back = url_for("pages.lane", key=key)
    if request.method != "POST":
        return _ask("purge", back, name=key, count=count_purgeable(app, key))

    def work(progress: Progress) -> Outcome:
        count = operations.purge(app, key, on_progress=progress)
        return _either(count, f"Revoked {text.plural(count, 'waiting call')}.", "No call was left to revoke.")

    return _make_change(f"purge the lane {key!r}", f"lane:{key}", work, back)


@blueprint.route("/<any(pause, resume):action>", methods=_GET_AND_POST)
def pause_or_resume(action: str) -> ResponseReturnValue:
    app, kind = celery_app(), "lane" if "lane" in request.args else "queue"
    noun = "lane" if kind == "lane" else "serial queue"
    name = values.key(request.args.get(kind, ""), f"the {noun}")
    back = url_for("pages.lane", key=name) if kind == "lane" else url_for("pages.queue", name=name)
    if request.method != "POST":
        return _ask(action, back, noun=noun, name=name)
    operation, done = (operations.pause, "Paused") if action == "pause" else (operations.resume, "Resumed")

    def work(progress: Progress) -> Outcome:
        changed = operation(app, lane=name) if kind == "lane" else operation(app, name)
        refusal = f"The {noun} was {'paused already' if action == 'pause' else 'not paused'}."
        return _either(changed, f"{done} the {noun}.", refusal)

    return _make_change(f"{action} the {noun} {name!r}", f"{kind}:{name}", work, back)


@blueprint.route("/<any(rerun, skip):action>", methods=_GET_AND_POST)
def rerun_or_skip(action: str) -> ResponseReturnValue:
    """Resume a lane that a failed call has paused, with that call or without it."""
    app, key = celery_app(), values.key(request.args.get("lane", ""), "the lane's key")
    task_id, back = values.key(request.args.get("id", ""), "the task id"), url_for("pages.lane", key=key)

    def its_failure() -> operations.LaneFailure | None:
        failure = operations.lane(app, key).failure
        return failure if failure and failure.task_id == task_id else None

    if request.method != "POST":
        return _ask(action, back, name=key, failure=failure) if (failure := its_failure()) else redirect(back)

    def work(progress: Progress) -> Outcome:
        if not its_failure() or (action == "skip" and not operations.cancel(app, task_id)):
            return Outcome("That call no longer holds up the lane. Nothing was changed.", "unchanged")
        operations.resume(app, lane=key)
        return Outcome(f"Resumed the lane. The failed call {'was skipped' if action == 'skip' else 'runs again'}.")

    return _make_change(f"{action} task {task_id!r} and resume the lane {key!r}", f"lane:{key}", work, back)


@blueprint.route("/end-back-off", methods=_GET_AND_POST)
def end_back_off() -> ResponseReturnValue:
    app, kind = celery_app(), "lane" if "lane" in request.args else RATE
    name = values.key(request.args.get(kind, ""), f"the {kind}'s name")
    if request.method != "POST":
        return _ask("end_back_off", _page_of(kind, name), kind=kind, name=name)

    def work(progress: Progress) -> Outcome:
        if kind == RATE:
            return _either(operations.end_back_off(app, name), "Ended the back-off.", "The rate was not backing off.")
        if operations.lane(app, name).paused:  # ending its back-off would end that too
            return Outcome("The lane has been paused meanwhile. Nothing was changed.", "unchanged")
        return _either(operations.resume(app, lane=name), "Ended the back-off.", "The lane was not backing off.")

    return _make_change(f"end the back-off of the {title_of(kind, name)}", f"{kind}:{name}", work, _page_of(kind, name))


@blueprint.route("/release", methods=_GET_AND_POST)
def release() -> ResponseReturnValue:
    """Take a lock from all its holders or, if the URL has the mark of one, from that one alone."""
    app, key, kind = celery_app(), request.args.get("key", ""), request.args.get("kind", "task")
    back, only = url_for("pages.locks", q=text.shown(key)), request.args.get("holder")

    def find_holders() -> list[operations.LockInfo]:
        return [it for it in operations.holders(app, key, kind=kind) if only in (None, mark(it))]

    if request.method != "POST":
        return _ask("release", back, name=key, holders=find_holders(), is_one=only is not None)
    agreed = set(request.form.get("holders", "").split())

    def work(progress: Progress) -> Outcome:
        holders = find_holders()
        if set(map(mark, holders)) <= agreed and operations.release(app, key, kind=kind, only=holders):
            return Outcome("Released that holder's place." if only else "Released the lock.")
        if find_holders():
            return Outcome("The lock has changed hands since you were asked, so it was not released.", "unchanged")
        return Outcome("That holder had gone already." if only else "The lock was free already.", "unchanged")

    return _make_change(f"release {key!r} ({kind}){' from one holder' if only else ''}", f"{kind}:{key}", work, back)


@blueprint.route("/set-limit", methods=_GET_AND_POST)
def set_limit() -> ResponseReturnValue:
    app, (kind, name) = celery_app(), _settable_limit()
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
    shown = show_value(number, kind) + (f" with a burst of {most:,}" if most else "")

    def work(progress: Progress) -> Outcome:
        operations.set_limit(app, kind, name, value, burst=most)
        return Outcome(f"Set the limit to {shown}.")

    return _make_change(f"set the {title_of(kind, name)} to {shown}", f"{kind}:{name}", work, _page_of(kind, name))


@blueprint.route("/reset-limit", methods=_GET_AND_POST)
def reset_limit() -> ResponseReturnValue:
    app, (kind, name) = celery_app(), _settable_limit()
    back = _page_of(kind, name)
    if request.method != "POST":
        return _ask("reset_limit", back, override=it) if (it := override_of(app, kind, name)) else redirect(back)

    def work(progress: Progress) -> Outcome:
        changed = operations.reset_limit(app, kind, name)
        return _either(changed, "The limit has the code's value again.", "The limit had the code's value already.")

    return _make_change(f"reset the {title_of(kind, name)}", f"{kind}:{name}", work, back)


@blueprint.route("/<any(replay, discard):action>", methods=_GET_AND_POST)
def replay_or_discard(action: str) -> ResponseReturnValue:
    """Deal with the failed call ``id``, or with all that match the patterns ``task`` and ``lane``."""
    app, task_id = celery_app(), request.args.get("id", "").strip() or None
    task, lane = typed("task") or None, typed("lane") or None
    if task_id is None:
        CallFilter(task, lane).require(action, "a task id")
    back = url_for("pages.failed", task=task and text.shown(task), lane=lane and text.shown(lane))
    which = f"task {task_id!r}" if task_id else f"the failed calls of {CallFilter(task, lane)}"
    if request.method != "POST":
        count = count_failed(app, task_id, task=task, lane=lane)
        return _ask(action, back, task_id=task_id, which=which, count=count)
    operation, done = (operations.replay, "Replayed") if action == "replay" else (operations.discard, "Discarded")

    def work(progress: Progress) -> Outcome:
        count = operation(app, task_id, task=task, lane=lane, on_progress=progress)
        return _either(count, f"{done} {text.plural(count, 'failed call')}.", f"No failed call was left to {action}.")

    return _make_change(f"{action} {which}", "failed", work, back)


def _make_change(title: str, subject: str, work: Work, back: str) -> ResponseReturnValue:
    """Do the ``work`` once for this form, and send the browser ``back`` to a page that shows how it goes."""
    app, address = celery_app(), address_for_the_log()
    who = f"{request.remote_user!r} at {address}" if request.remote_user else address
    # The title counts too, as someone may go back and send the same form with another value.
    change_id = hashlib.sha256(ascii((request.form["form_id"], title)).encode()).hexdigest()[:24]

    def log(sentence: str) -> None:
        logger.warning("%s asked the dashboard to %s. %s", who or "Someone", title, sentence)

    try:
        reporter = start_change(app, change_id, title, subject, work, log)
    except LockableError as error:
        log(sentence := outcome_of_error(error).sentence)
        return render_template("refusal.html", heading=f"Could not {title}", message=sentence), 503
    with suppress(LockableError):
        if reporter is None:
            _wait_for_first_click(change_id)
        else:
            reporter.join(pages.LONG_CHANGE)
            if reporter.is_alive():
                log("It goes on in the background.")
        # Begin to count the lanes again, so that the overview is ready when the user goes back to it.
        pages.catch_up()
        pages.ask_for_slow_parts()
    return redirect(f"{back}{'&' if '?' in back else '?'}change={change_id}")


def _wait_for_first_click(change_id: str) -> None:
    deadline = monotonic() + pages.LONG_CHANGE
    while monotonic() < deadline and (change := find_change(celery_app(), change_id)) and change.state == "running":
        sleep(0.05)


def _ask(action: str, back: str, **facts: object) -> str:
    return render_template("confirm.html", action=action, back=back, form_id=secrets.token_hex(12), **facts)


def _either(changed: object, if_changed: str, if_not: str) -> Outcome:
    return Outcome(if_changed) if changed else Outcome(if_not, "unchanged")


def _settable_limit() -> tuple[str, str]:
    kind = values.choice(request.args.get("kind", ""), "kind", SETTABLE_KINDS)
    return kind, values.key(request.args.get("name", ""), "the limit's name")


def _page_of(kind: str, name: str) -> str:
    return url_for("pages.lane", key=name) if kind == "lane" else url_for("pages.limit", kind=kind, name=name)
