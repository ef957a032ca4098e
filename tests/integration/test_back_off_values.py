"""Whatever a remote server sends as its Retry-After, the rate backs off, and for no more than a day."""

import time
from datetime import datetime, timedelta, timezone
from email.utils import formatdate

import pytest

from celery_lockable import RateLimit, operations

DAY = 86400


def in_ten_minutes(hours_east=0):
    return datetime.now(timezone(timedelta(hours=hours_east))) + timedelta(minutes=10)


def http_date():
    return formatdate(time.time() + 600, usegmt=True)


@pytest.fixture
def back_off(site, caplog):
    """It returns how long the rate is stopped for, and what was logged."""

    def back_off(value):
        caplog.clear()
        operations.end_back_off(site.app, "api")
        began = time.time()
        RateLimit("api", 1).back_off(value)
        limit = operations.limit(site.app, "rate", "api")
        until = limit and limit.back_off_until
        return pytest.approx(until - began if until else 0, abs=10), caplog.messages

    return back_off


def test_each_clear_form_is_obeyed_without_a_warning(back_off):
    forms = {
        "bytes": lambda: b" 600\r\n",
        "a doubled header": lambda: "600, 600",
        "two headers that differ": lambda: "3,600",
        "a list of headers": lambda: [b"600", "3"],
        "an HTTP date in bytes": lambda: http_date().encode(),
        "a doubled HTTP date": lambda: f"{http_date()}, {http_date()}",
        "seconds and a date": lambda: f"3, {http_date()}",
        "the RFC 850 date": lambda: in_ten_minutes().strftime("%A, %d-%b-%y %H:%M:%S GMT"),
        "the asctime date": lambda: in_ten_minutes().ctime(),
        "an ISO date": lambda: in_ten_minutes().strftime("%Y-%m-%dT%H:%M:%S.1Z"),
        "an ISO date with an offset": lambda: in_ten_minutes(hours_east=9).isoformat(),
        "an ISO date without a zone": lambda: in_ten_minutes().strftime("%Y-%m-%d %H:%M:%S"),
        "a datetime": lambda: in_ten_minutes(hours_east=-5),
        "a Unix time": lambda: time.time() + 600,
        "a Unix time as text": lambda: str(int(time.time()) + 600),
        "a Unix time in milliseconds": lambda: int(time.time() + 600) * 1000,
    }
    for name, form in forms.items():
        assert back_off(form()) == (600, []), name


def test_a_moment_that_has_passed_stops_nothing(back_off):
    for value in (0, "0", time.time() - 60, "1700000000", "Sun, 06 Nov 1994 08:49:37 GMT", "2001-01-01T00:00:00Z"):
        assert back_off(value) == (0, []), value


def test_what_is_unclear_stops_the_rate_for_30_seconds_with_a_warning(back_off):
    bad_dates = ("Fri, 99 Dec 2099 00:00:00 GMT", f"1 Jan {'9' * 30} 00:00:00 GMT", "2099-13-01", "9999-12-31T24:00")
    for value in ("", " ", None, -1, "-5", "soon", "nan", b"\xff", ",", [], {}, True, object(), *bad_dates):
        seconds, (warning,) = back_off(value)
        assert seconds == 30 and "30 s" in warning and "'api'" in warning, value


def test_a_server_stops_the_rate_for_a_day_at_most(back_off):
    far_dates = ("Fri, 31 Dec 2999 23:59:59 GMT", "9999-12-31T23:59:59Z", time.time() + 9 * DAY)
    for value in ("86500", b"31536000", "3, 999999", "9" * 5000, 999_999_999, 10**400, float("inf"), *far_dates):
        seconds, (warning,) = back_off(value)
        assert seconds == DAY and "a day" in warning and len(warning) < 300


def test_a_programs_own_duration_may_be_longer(back_off):
    for value in (30 * DAY, timedelta(days=30)):
        assert back_off(value) == (30 * DAY, [])


def test_a_header_cannot_fake_a_log_line(back_off):
    for value in ("x\r\n[ERROR] paid twice\x1b[2K\u2028", b"x\n[ERROR] paid twice"):
        _, (warning,) = back_off(value)
        assert warning.isprintable() and "paid twice" in warning
