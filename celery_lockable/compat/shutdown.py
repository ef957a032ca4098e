"""Knowing, from any thread, that the worker is shutting down."""

from __future__ import annotations

from billiard.einfo import ExceptionInfo
from celery.exceptions import Reject
from celery.worker import state

NEEDS = [("celery.worker.state", "should_stop"), ("celery.worker.state", "should_terminate")]


def is_cold() -> bool:
    """Its signal handler can raise into any line, so from then on no error may be blamed on a message."""
    return _is_set(state.should_terminate)


def has_begun() -> bool:
    return is_cold() or _is_set(state.should_stop)


def has_interrupted(result: object) -> bool:
    """Whether a body failed because a cold shutdown asked the solo pool to kill it.

    That error ends the signal handler, and only Celery 5.7 and later still mark the shutdown, so we match its text.
    """
    return (
        isinstance(result, ExceptionInfo)
        and result.type in (NotImplementedError, Reject)  # `retry` turns any error of its own into a rejection
        and "does not implement kill_job" in str(result.exception)
    )


def _is_set(exit_code: object) -> bool:
    return exit_code is not None and exit_code is not False
