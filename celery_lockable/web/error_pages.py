"""The pages for a request that cannot be answered."""

from __future__ import annotations

from flask import Blueprint, g, render_template
from flask.typing import ResponseReturnValue
from flask_wtf.csrf import CSRFError
from werkzeug.exceptions import HTTPException, SecurityError

from celery_lockable.errors import ConfigurationError, LockableError, RedisUnavailable

blueprint = Blueprint("failures", __name__)


@blueprint.app_errorhandler(LockableError)
def outage(error: LockableError) -> ResponseReturnValue:
    """Show that Redis or the broker gave no answer. This page refreshes too, so an open page comes back by itself."""
    changes, is_redis = list(filter(None, [g.get("own_change")])), isinstance(error, RedisUnavailable)
    return render_template("outage.html", message=str(error), is_redis=is_redis, changes=changes), 503


@blueprint.app_errorhandler(ConfigurationError)
def bad_value(error: ConfigurationError) -> ResponseReturnValue:
    message = str(error)
    return _refusal("That cannot be used", message[:1].upper() + message[1:], 400)


@blueprint.app_errorhandler(CSRFError)
def bad_form(error: CSRFError) -> ResponseReturnValue:
    if "referrer" in str(error.description):
        advice = "Behind a proxy, give the dashboard the address that browsers use, as --public-url or public_url."
    else:
        advice = "Go back, reload the page and try again. Processes that serve one dashboard must share a secret_key."
    return _refusal("Nothing was changed", f"{error.description} {advice}", 400)


@blueprint.app_errorhandler(SecurityError)
def foreign_host(error: SecurityError) -> ResponseReturnValue:
    advice = (
        "If that is the dashboard's name, add it with --allow-host, or to create_app's hosts. "
        "Behind a proxy, give the address that browsers use, as --public-url or public_url."
    )
    return _refusal("Bad request", f"{error.description} {advice}", 400)


@blueprint.app_errorhandler(HTTPException)
def other(error: HTTPException) -> ResponseReturnValue:
    return _refusal(error.name, error.description or "", error.code or 500)


def _refusal(heading: str, message: str, status: int) -> ResponseReturnValue:
    if not g.get("is_admitted"):  # a page would show the app's name
        return f"{message}\n", status, {"Content-Type": "text/plain; charset=utf-8"}
    return render_template("refusal.html", heading=heading, message=message), status
