"""Learning whether a message in kombu's ``producer.batch()`` was sent. A batch may flush its messages or drop them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

#: A callback that is given None once the broker has the message, or else the reason why the message was not sent.
OnOutcome = Callable[[BaseException | None], None]


class BatchDiscarded(Exception):
    """The call was made inside a ``producer.batch()`` that was discarded."""


def when_published(producer: object, on_outcome: OnOutcome) -> None:
    """Report on the message that ``producer`` has just been given: at once, unless a batch is keeping it back."""
    batch = getattr(getattr(producer, "_batch_local", None), "current", None)
    if batch and batch.session and batch.session._buffered:
        _awaiting(batch.session).append(on_outcome)
    else:
        on_outcome(None)


def _awaiting(session: Any) -> list[OnOutcome]:
    if not hasattr(session, "lockable_awaiting"):
        session.lockable_awaiting = _hook(session)
    awaiting: list[OnOutcome] = session.lockable_awaiting
    return awaiting


def _hook(session: Any) -> list[OnOutcome]:
    """Wrap the batch's ``flush`` and ``close``, and return the list of callbacks that they report to."""
    flush, close = session.flush, session.close
    awaiting: list[OnOutcome] = []

    def report(error: BaseException | None) -> None:
        reported, awaiting[:] = list(awaiting), []
        for on_outcome in reported:
            on_outcome(error)

    def flush_and_report() -> None:
        flush()
        report(None)

    def close_and_report() -> None:
        close()
        report(BatchDiscarded("the batch that held this call was discarded, or could not be sent"))

    session.flush, session.close = flush_and_report, close_and_report
    return awaiting
