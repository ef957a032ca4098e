"""What a prefork child does around a guarded task."""

from __future__ import annotations

import signal
from collections.abc import Callable
from types import FrameType

from celery_lockable.limits.running import Grant, run_granted
from celery_lockable.store.commands import T


def run_replaceable(grant: Grant, target: Callable[..., T], *args: object) -> T:
    """In a prefork child. Once the body has ended, SIGTERM waits, or a chord might never hear of the stored result."""
    usual, put_off = signal.getsignal(signal.SIGTERM), []
    if not callable(usual):
        return run_granted(grant, target, *args)

    def on_signal(number: int, frame: FrameType | None) -> None:
        if grant.body_has_ended:
            put_off.append(number)
        else:
            usual(number, frame)

    signal.signal(signal.SIGTERM, on_signal)
    try:
        return run_granted(grant, target, *args)
    finally:
        if signal.getsignal(signal.SIGTERM) is on_signal:
            signal.signal(signal.SIGTERM, usual)
        if put_off:
            signal.raise_signal(signal.SIGTERM)
