"""Changing a rate, a semaphore or a lane's limit while calls wait."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from celery_lockable import runtime, values
from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError
from celery_lockable.locks.rates import interval_of
from celery_lockable.model.run_limits import RATE
from celery_lockable.operations.finding import Finding
from celery_lockable.operations.limits import title_of
from celery_lockable.scheduled_calls.chores import record_all
from celery_lockable.scheduler import Scheduler, scheduler_survey

logger = logging.getLogger(__name__)

KINDS = (RATE, "semaphore", "lane")
_MOST_FINDINGS = 20


@dataclass(frozen=True)
class OverrideInfo:
    """A value that an operator has set. A rate's values are units a second."""

    kind: str  #: "rate", "semaphore" or "lane"
    name: str
    value: float
    burst: int | None  #: None if the code's burst holds
    code_value: float | None  #: None until a call or a thread has brought one
    code_burst: int | None
    age: float  #: seconds

    @property
    def title(self) -> str:
        return title_of(self.kind, self.name)

    @property
    def shown_value(self) -> str:
        return _shown(self.kind, self.value, self.burst)

    @property
    def shown_code_value(self) -> str:
        return "not yet known" if self.code_value is None else _shown(self.kind, self.code_value, self.code_burst)


def set_limit(app: App, kind: str, name: str, value: float | str, *, burst: int | None = None) -> None:
    """Give a "rate", a "semaphore" or a "lane" a value that wins over the code's, until :func:`reset_limit`.

    0 stops all starts. Nothing that runs is interrupted. Without ``burst``, a rate keeps the code's.
    """
    kind, name = values.choice(kind, "kind", KINDS), values.key(name, "the name")
    number, burst = read_value(kind, value, burst)
    _change(app, kind, name, interval_of(number) if kind == RATE and number else number, burst)
    logger.info("Set the %s to %s", title_of(kind, name), _shown(kind, number, burst))


def reset_limit(app: App, kind: str, name: str) -> bool:
    """Give a limit the code's value again. Return whether it had an override."""
    kind, name = values.choice(kind, "kind", KINDS), values.key(name, "the name")
    if changed := _change(app, kind, name, None, None):
        logger.info("Reset the %s to the code's value", title_of(kind, name))
    return changed


def read_value(kind: str, value: object, burst: object) -> tuple[float, int | None]:
    """Check a value and a burst for a limit of this kind, and return them as numbers."""
    if kind != RATE:
        if burst is not None:
            raise ConfigurationError(f"only a rate has a burst, and a {kind} does not")
        return values.count(value, f"the limit of a {kind}", least=0), None
    most = None if burst is None else values.count(burst, "burst")
    return values.rate(value, "rate", burst=most or 1, may_be_zero=True), most


def overrides(app: App) -> list[OverrideInfo]:
    """List the values that operators have set, newest first."""
    return sorted(map(_info, scheduler_survey.read_overrides(runtime.store_for(app))), key=lambda info: info.age)


def override_of(app: App, kind: str, name: str) -> OverrideInfo | None:
    return next(map(_info, scheduler_survey.read_overrides(runtime.store_for(app), [f"{kind}:{name}"])), None)


def findings(app: App) -> Iterator[Finding]:
    return findings_in(overrides(app))


def findings_in(found: list[OverrideInfo]) -> Iterator[Finding]:
    found = sorted(found, key=lambda info: bool(info.value))
    for info in found[:_MOST_FINDINGS]:
        effect = "" if info.value else ", so nothing starts"
        facts = f"was set to {info.shown_value} ({values.duration(info.age)} ago){effect}"
        cure = f"the code's value is {info.shown_code_value}, and `reset-limit` brings that back"
        yield Finding("warning", "limits", f"The {info.title} {facts}; {cure}")
    if more := found[_MOST_FINDINGS:]:
        yield Finding("warning", "limits", f"{len(more):,} more limits have been set; `status` lists them")


def _change(app: App, kind: str, name: str, value: float | None, burst: int | None) -> bool:
    store = runtime.store_for(app)
    first = answer = store.run(Scheduler(store).set_limit(kind, name, value, burst))
    while answer.unfinished:
        answer = store.run(Scheduler(store).change_lane(name))
        store.run(record_all(app, store, answer.handed))
    return first.status == "changed"


def _info(fields: Mapping[str, Any]) -> OverrideInfo:
    kind, _, name = fields["name"].partition(":")
    value, code = fields["value"], fields.get("code")
    if kind == RATE:  # Redis has the microseconds for one unit
        value, code = (interval and float(f"{1e6 / interval:.5g}") for interval in (value, code))
    return OverrideInfo(kind, name, value, fields.get("burst"), code, fields.get("code_burst"), fields["age"])


def _shown(kind: str, value: float, burst: int | None) -> str:
    if kind != RATE or not value:
        return f"{value:,.0f}"
    return values.per_time(value) + (f" with a burst of {burst:,}" if burst and burst > 1 else "")
