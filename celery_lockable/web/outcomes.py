"""Makes the change that a form confirms, logs it, and chooses the outcomes that a page shows.

Each form has a random id. Redis keeps the change under that id, so a second click changes nothing more, and the page
that follows can show the progress and the outcome, whichever process serves it.
"""

from __future__ import annotations

import hashlib
import logging
from concurrent.futures import wait
from contextlib import suppress
from time import monotonic, sleep

from flask import g, redirect, render_template, request
from flask.typing import ResponseReturnValue

from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError
from celery_lockable.operations.changes import ChangeInfo, Work, find_change, outcome_of_error, start_change
from celery_lockable.web.dashboard import current
from celery_lockable.web.proxy import address_for_the_log

logger = logging.getLogger(__name__)

#: Seconds for which a request waits for its change. A longer change goes on in the background.
_WAIT = 2.0
#: Seconds for which others see a change that failed, or that went on in the background.
_SHOWN_FOR = 900
_MOST_SHOWN = 5


def make_change(title: str, subject: str, work: Work, back: str) -> ResponseReturnValue:
    """Do the ``work`` once for this form, and send the browser ``back`` to a page that shows how it goes."""
    app, address = current().app, address_for_the_log()
    who = f"{request.remote_user!r} at {address}" if request.remote_user else address
    # The title counts too, as someone may go back and send the same form with another value.
    change_id = hashlib.sha256(ascii((request.form["form_id"], title)).encode()).hexdigest()[:24]

    def log(sentence: str) -> None:
        logger.warning("%s asked the dashboard to %s. %s", who or "Someone", title, sentence)

    try:
        reported = start_change(app, change_id, title, subject, work, lambda outcome: log(outcome.sentence))
    except LockableError as error:
        log(sentence := outcome_of_error(error).sentence)
        return render_template("refusal.html", heading=f"Could not {title}", message=sentence), 503
    if reported is None:
        _wait_for_first_click(app, change_id)
    elif not wait([reported], _WAIT).done:
        log("It goes on in the background.")
    return redirect(f"{back}{'&' if '?' in back else '?'}change={change_id}")


def _wait_for_first_click(app: App, change_id: str) -> None:
    deadline = monotonic() + _WAIT
    with suppress(LockableError):
        while monotonic() < deadline and (change := find_change(app, change_id)) and change.state == "running":
            sleep(0.05)


def to_show(recent: list[ChangeInfo], subject: str | None) -> list[ChangeInfo]:
    """Choose the change that led to this page, and the long or failed ones about its ``subject``, or about anything."""
    own: ChangeInfo | None = g.own_change
    shown, repeated = [own] if own else [], set()
    for it in recent:
        is_notable = it.state in ("failed", "interrupted") or it.age - it.last_heard > _WAIT
        is_news = it.state == "running" or (is_notable and it.last_heard < _SHOWN_FOR and it.title not in repeated)
        is_about_it = subject in (None, it.subject) or (subject == "locks" and it.title.startswith("release "))
        if is_news and is_about_it and not (own and own.id == it.id):
            shown.append(it)
        repeated.add(it.title)
    return shown[:_MOST_SHOWN]
