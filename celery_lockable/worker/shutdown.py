"""Knowing, from any thread, that the worker is shutting down."""

from __future__ import annotations

from celery.worker import state


def is_cold() -> bool:
    """Its signal handler can raise into any line, so from then on no error may be blamed on a message."""
    return _is_set(state.should_terminate)


def has_begun() -> bool:
    return is_cold() or _is_set(state.should_stop)


def _is_set(exit_code: object) -> bool:
    return exit_code is not None and exit_code is not False
