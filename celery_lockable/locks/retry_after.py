"""How long to back off, from whatever a remote server sent. Nothing here raises, as that would fail the call."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from email.utils import parsedate_to_datetime
from numbers import Real
from time import time

from celery.utils.time import maybe_iso8601

from celery_lockable import text, values

logger = logging.getLogger(__name__)

RetryAfter = values.Duration | bytes | datetime | Sequence[str | bytes] | None

_IF_UNCLEAR, _DAY, _YEAR = 30, 86400, 366 * 86400
#: A number this large is a Unix time, and one that is 1,000 times larger is a Unix time in milliseconds.
_FIRST_UNIX_TIME = 10**9
_WEEKDAY = re.compile(r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6},", re.IGNORECASE)


def seconds_to_back_off(given: object, who: str) -> float:
    """Turn a duration or a Retry-After header into seconds. ``who`` names the task or the rate limit, for a warning.

    A number or a timedelta may be the program's own choice, such as the rest of a monthly quota, so it can be up to a
    year. Anything else comes from a server, which can stop us for a day at most.
    """
    waits = [wait for wait in map(_wait_in, _parts_of(given)) if wait >= 0]
    shown = text.line(values.shown(given))
    if not waits:
        logger.warning("back_off was given %s, which is no clear time, so %s waits %d s", shown, who, _IF_UNCLEAR)
        return _IF_UNCLEAR
    is_own = _plain_seconds(given) <= _YEAR
    if max(waits) > _DAY and not is_own:
        logger.warning("back_off was given %s, which is too long, so %s waits a day", shown, who)
        return _DAY
    return max(waits)


def _parts_of(given: object) -> list[object]:
    """Split a header into its values. One sent twice is a list, or joined by a comma; an HTTP date has a comma too."""
    parts: list[object] = []
    for item in given if isinstance(given, (list, tuple)) else [given]:
        value = item.decode("latin-1") if isinstance(item, (bytes, bytearray)) else item
        parts += _WEEKDAY.sub("", value).split(",") if isinstance(value, str) else [value]
    return parts


def _wait_in(part: object) -> float:
    """The seconds that one value asks for. It is negative or NaN if the value is unclear."""
    number = _plain_seconds(part)
    if isinstance(part, str):
        with suppress(ValueError):
            number = float(part)
    if math.isnan(number):
        moment = _unix_time_of(part)
    elif number >= _FIRST_UNIX_TIME:
        moment = number / 1000 if number >= 1000 * _FIRST_UNIX_TIME else number
    else:
        return number
    return math.nan if moment is None else max(moment - time(), 0)


def _plain_seconds(value: object) -> float:
    """A number or a timedelta as a float, and NaN for anything else."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, (Real, Decimal)) and not isinstance(value, bool):
        with suppress(ArithmeticError):  # a Decimal that is NaN cannot be compared
            return float(max(min(value, 10**18), -1))  # a float cannot hold every int
    return math.nan


def _unix_time_of(date: object) -> float | None:
    """Read a datetime, an HTTP date or an ISO date. Text without a time zone is in UTC."""
    with suppress(ValueError, OverflowError):
        if isinstance(date, datetime):
            return date.timestamp()
    for parse in (parsedate_to_datetime, maybe_iso8601):
        with suppress(Exception):  # each parser has several kinds of error
            if isinstance(date, str) and (moment := parse(date.strip())):
                return float(moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp())
    return None
