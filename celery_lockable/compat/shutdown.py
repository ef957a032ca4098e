"""Knowing, from any thread, that the worker is shutting down."""

from __future__ import annotations

from billiard.einfo import ExceptionInfo
from celery import signals
from celery.exceptions import Reject
from celery.worker import state

_interrupted: set[str] = set()


def is_cold() -> bool:
    """Whether a cold shutdown has begun. Its signal handler can raise in any line, so blame no error on a message."""
    return _is_set(state.should_terminate)


def has_begun() -> bool:
    return is_cold() or _is_set(state.should_stop)


def has_interrupted(task_id: str, result: object) -> bool:
    """Whether a run ended because a cold shutdown asked the solo pool to kill it."""
    was_noted = task_id in _interrupted
    _interrupted.discard(task_id)
    return was_noted or _is_interruption(result)


def note_interruptions() -> None:
    """Start recording the solo tasks that a cold shutdown interrupts just before their bodies.

    Celery reports such a task as a success. It also sends ``task_internal_error``, so we listen for that.
    """
    signals.task_internal_error.connect(_note)


def _note(task_id: str, einfo: ExceptionInfo, **_: object) -> None:
    if _is_interruption(einfo):
        _interrupted.add(task_id)


def _is_interruption(result: object) -> bool:
    """Whether ``result`` is the error that the solo pool raises when a cold shutdown asks it to kill a task.

    That error ends the signal handler, and only Celery 5.7 and later mark the shutdown, so we match its text.
    """
    return (
        isinstance(result, ExceptionInfo)
        and result.type in (NotImplementedError, Reject)  # `retry` turns any error of its own into a rejection
        and "does not implement kill_job" in str(result.exception)
    )


def _is_set(exit_code: object) -> bool:
    return exit_code is not None and exit_code is not False
