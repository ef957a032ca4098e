"""Knowing, from any thread, that the worker is shutting down, and not holding others up if that hangs."""

from __future__ import annotations

from time import sleep
from typing import TYPE_CHECKING

from celery.worker import state

if TYPE_CHECKING:
    from celery_lockable.worker.gate import Gate


def is_cold() -> bool:
    """Its signal handler can raise into any line, so from then on no error may be blamed on a message."""
    return _is_set(state.should_terminate)


def has_begun() -> bool:
    return is_cold() or _is_set(state.should_stop)


def _is_set(exit_code: object) -> bool:
    return exit_code is not None and exit_code is not False


def watch_for_a_hang(gate: Gate) -> None:
    """Celery joins the pool inside its cold-shutdown signal handler, which can stop the loop for half a minute."""
    while not gate.loop.closed:
        was_cold = is_cold()
        sleep(0.5)
        if was_cold:
            for delivery in list(gate.deliveries):
                delivery.let_lapse()
