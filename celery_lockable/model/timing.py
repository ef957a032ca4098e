"""When a message is due, and when it expires."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from time import time
from typing import cast

from celery.utils.time import maybe_iso8601, maybe_make_aware

from celery_lockable.compat.types import App


def seconds_until(app: App, moment: object) -> float | None:
    """Return the seconds until ``moment``, or None if it is missing or invalid. Celery reports an invalid one.

    ``moment`` is as Celery takes it: seconds from now, a datetime or ISO text.
    """
    if moment is None:
        return None
    try:
        if isinstance(moment, (str, datetime)):
            return float(maybe_make_aware(maybe_iso8601(moment), app.timezone).timestamp()) - time()
        return float(cast(float, moment))
    except (TypeError, ValueError, OverflowError, AttributeError):
        return None


def delay_of(app: App, fields: Mapping[str, object]) -> float:
    """Seconds until a call is due, from its options or its message's headers."""
    return max(seconds_until(app, fields.get("countdown") or fields.get("eta")) or 0, 0)


def has_expired(app: App, fields: Mapping[str, object]) -> bool:
    return (seconds_until(app, fields.get("expires")) or 0) < 0


def longest_wait(app: App, period: float, fields: Mapping[str, object]) -> float:
    """How long a lock may wait in the broker with its call."""
    wait, expires = period + delay_of(app, fields), seconds_until(app, fields.get("expires"))
    return wait if expires is None else min(wait, expires)
