"""The pages that change something. A GET says what will happen, and the POST of its form does that and logs it."""

from __future__ import annotations

import hashlib
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager

from flask import Blueprint, abort, flash, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from celery_lockable import operations, text, values
from celery_lockable.errors import LockableError
from celery_lockable.web.dashboard import Dashboard, current
from celery_lockable.web.pages import ask_for_slow_parts

logger = logging.getLogger(__name__)

blueprint = Blueprint("changes", __name__)

#: Seconds for which a request waits for a purge. A longer purge goes on in the background.
_PURGE_WAIT = 2


@blueprint.before_request
def refuse_if_read_only() -> None:
    if not current().allow_changes:
        abort(403, "This dashboard is read-only. To make changes here, start it with --allow-changes.")


@blueprint.route("/cancel", methods=["GET", "POST"])
def cancel() -> ResponseReturnValue:
    app, task_id = current().app, values.key(request.args.get("id", "").strip(), "the task id")
    back = url_for("pages.call", id=task_id)
    if request.method != "POST":
        call = operations.explain(app, task_id)
        return render_template("confirm/cancel.html", call=call, back=back) if call else redirect(back)
    with _logged(f"cancel task {task_id!r}") as report:
        if operations.cancel(app, task_id):
            report("Cancelled the call. It will never run.")
        else:
            report("The call was not cancelled, as it has started or ended. Nothing was changed.", "warning")
    return redirect(back)


@blueprint.route("/purge", methods=["GET", "POST"])
def purge() -> ResponseReturnValue:
    board, key = current(), values.key(request.args.get("lane", ""), "the lane's key")
    back = url_for("pages.lane", key=key)
    if request.method != "POST":
        count = operations.lane(board.app, key).purgeable
        return render_template("confirm/purge.html", name=key, count=count, back=back)
    with _logged(f"purge the lane {key!r}") as report:
        if wait([outcome := _start_purge(board, key)], _PURGE_WAIT).done:
            report(f"Revoked {text.plural(outcome.result(), 'waiting call')}.")
        else:
            outcome.add_done_callback(lambda _: _log_end_of_purge(key, outcome))
            report("The purge has begun, and goes on in the background.")
    return redirect(back)


@blueprint.route("/<any(pause, resume):action>", methods=["GET", "POST"])
def pause_or_resume(action: str) -> ResponseReturnValue:
    app, is_lane = current().app, "lane" in request.args
    noun = "lane" if is_lane else "serial queue"
    name = values.key(request.args.get("lane" if is_lane else "queue", ""), f"the {noun}")
    back = url_for("pages.lane", key=name) if is_lane else url_for("pages.queue", name=name)
    if request.method != "POST":
        return render_template(f"confirm/{action}.html", noun=noun, name=name, back=back)
    operation, done = (operations.pause, "Paused") if action == "pause" else (operations.resume, "Resumed")
    with _logged(f"{action} the {noun} {name!r}") as report:
        if operation(app, lane=name) if is_lane else operation(app, name):
            report(f"{done} the {noun}.")
        else:
            report(f"The {noun} was {'paused already' if action == 'pause' else 'not paused'}.", "warning")
    return redirect(back)


@blueprint.route("/end-back-off", methods=["GET", "POST"])
def end_back_off() -> ResponseReturnValue:
    name = values.key(request.args.get("rate", ""), "the rate's name")
    back = url_for("pages.limit", kind="rate", name=name)
    if request.method != "POST":
        return render_template("confirm/end_back_off.html", name=name, back=back)
    with _logged(f"end the back-off of the rate limit {name!r}") as report:
        if operations.end_back_off(current().app, name):
            report("Ended the back-off.")
        else:
            report("The rate limit was not backing off.", "warning")
    return redirect(back)


@blueprint.route("/release", methods=["GET", "POST"])
def release() -> ResponseReturnValue:
    app, key, kind = current().app, request.args.get("key", ""), request.args.get("kind", "task")
    holders = operations.holders(app, key, kind=kind)
    back, marks = url_for("pages.locks", q=text.shown(key)), {_mark(holder) for holder in holders}
    if request.method != "POST":
        return render_template("confirm/release.html", name=key, holders=holders, marks=marks, back=back)
    with _logged(f"release {key!r} ({kind})") as report:
        is_agreed = marks <= set(request.form.get("holders", "").split())
        if is_agreed and operations.release(app, key, kind=kind, only=holders):
            report("Released the lock.")
        elif operations.holders(app, key, kind=kind):
            report("The lock has changed hands since you were asked, so it was not released.", "warning")
        else:
            report("The lock was free already.", "warning")
    return redirect(back)


@contextmanager
def _logged(change: str) -> Iterator[Callable[..., None]]:
    """Yield a function that reports a change's outcome to the user and the log. Afterwards, drop all readings."""
    who = f"{request.remote_user!r} at {request.remote_addr}" if request.remote_user else request.remote_addr

    def report(outcome: str, level: str = "ok") -> None:
        logger.warning("%s asked the dashboard to %s. %s", who or "Someone", change, outcome)
        flash(outcome, level)

    try:
        yield report
    except LockableError as error:
        report(f"That failed, or is unfinished. {text.line(str(error)):.500}", "fault")
    finally:
        current().readings.forget()
        ask_for_slow_parts(current())  # so that the overview is ready when the user goes back to it


def _mark(holder: operations.LockInfo) -> str:
    """A short text that stands for one hold in the form."""
    return hashlib.sha256(holder.hold.encode()).hexdigest()[:12]


def _start_purge(board: Dashboard, key: str) -> Future[int]:
    """Purge a lane in a thread. A second click joins the first purge, as two at once could call errbacks twice."""
    outcome: Future[int] = Future()

    def run() -> None:
        try:
            outcome.set_result(operations.purge(board.app, key))
        except BaseException as error:
            outcome.set_exception(error)

    running = board.purges.setdefault(key, outcome)
    if running is outcome:
        outcome.add_done_callback(lambda _: board.purges.pop(key))
        threading.Thread(target=run, name="lockable-web-purge", daemon=True).start()
    return running


def _log_end_of_purge(key: str, outcome: Future[int]) -> None:
    if error := outcome.exception():
        logger.error("The dashboard's purge of the lane %r failed. %s", key, error)
    else:
        logger.warning("The dashboard's purge of the lane %r revoked %d calls.", key, outcome.result())
