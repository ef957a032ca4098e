"""Calls in trouble: those that a worker holds because it cannot guard them, and those that keep coming back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from celery_lockable import runtime
from celery_lockable.compat.types import App
from celery_lockable.operations import survey
from celery_lockable.operations.finding import Finding
from celery_lockable.operations.survey import RepeatingCall
from celery_lockable.store.lease_sets import read_lease_sets

ADVICE = "Upgrade or restart the worker. Its calls go back to the broker when it stops."


@dataclass(frozen=True)
class QuarantinedCall:
    """A call that a worker holds unacknowledged, because it cannot guard it."""

    task_name: str
    task_id: str
    host: str  #: the worker's machine and process id
    reason: str


def quarantined(app: App) -> list[QuarantinedCall]:
    """The calls that live workers hold unacknowledged, usually because a later release sent them."""
    store = runtime.store_for(app)
    records = [entry.record for entry in read_lease_sets(store, [store.keys.quarantine])[0]]
    calls = [QuarantinedCall(*(str(record[name]) for name in ("task", "id", "host", "reason"))) for record in records]
    return sorted(calls, key=lambda call: (call.host, call.task_name, call.task_id))


def repeating(app: App) -> list[RepeatingCall]:
    """The calls that have just come back, after killing their worker or being requeued three times or more."""
    return sorted(survey.read_repeating(runtime.store_for(app)), key=lambda call: -call.deliveries)


def findings(app: App) -> Iterator[Finding]:
    """Report quarantined and repeating calls. Each worker gets one fault, as it may hold many calls for one reason."""
    by_host = defaultdict(list)
    for call in quarantined(app):
        by_host[call.host].append(call)
    for host, (call, *others) in by_host.items():
        held = f"{call.task_name}[{call.task_id}]" + (f" and {len(others):,} more" if others else "")
        yield Finding("fault", "quarantine", f"The worker {host} cannot run {held}: {call.reason}. {ADVICE}")
    for it in repeating(app)[:10]:
        history = f"has been requeued or lost its worker {it.deliveries} times; cancel it, or set max_deliveries"
        yield Finding("warning", "deliveries", f"{it.task_name}[{it.task_id}] {history}")
