"""What a prefork child does around a guarded task."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from types import FrameType

from billiard.common import TERM_SIGNAL
from billiard.exceptions import SoftTimeLimitExceeded

from celery_lockable.limits.running import Grant, run_traced
from celery_lockable.worker.descendants import Descendants


def run_in_child(grant: Grant, mark: int, target: Callable[..., object], *args: object) -> object:
    """Run the task, and put ``mark`` on each process that it starts."""
    descendants = Descendants(mark)
    grant.on_error = partial(_stop_if_interrupted, descendants)
    with descendants.marking(), _finishing_first(grant, descendants) if grant.is_replaceable else nullcontext():
        return run_traced(grant, target, *args)


def _stop_if_interrupted(descendants: Descendants, error: BaseException) -> None:
    """Stop the body's processes if ``error`` comes from a soft time limit or from termination.

    The child frees a ``"finished"`` lock itself, so it cannot leave these processes to the main process.
    """
    if isinstance(error, (SoftTimeLimitExceeded, SystemExit)):
        descendants.stop()
    elif error.__context__:  # the body may have answered the signal with a retry, or an error of its own
        _stop_if_interrupted(descendants, error.__context__)


@contextmanager
def _finishing_first(grant: Grant, descendants: Descendants) -> Iterator[None]:
    """Put off a termination signal that comes after the body's end, or a chord might never hear of the result."""
    usual, put_off = signal.getsignal(TERM_SIGNAL), []
    if not callable(usual):
        yield
        return

    def on_signal(number: int, frame: FrameType | None) -> None:
        if grant.body_has_ended:
            put_off.append(number)
            descendants.unmark()  # the main process will think that it has stopped the body
        else:
            usual(number, frame)

    signal.signal(TERM_SIGNAL, on_signal)
    try:
        yield
    finally:
        if signal.getsignal(TERM_SIGNAL) is on_signal:
            signal.signal(TERM_SIGNAL, usual)
        if put_off:
            signal.raise_signal(TERM_SIGNAL)
