"""Changes the value of a rate, a semaphore or a lane's limit while calls wait, and reads the values that hold."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from celery_lockable import runtime, values
from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError
from celery_lockable.locks.rates import interval_of
from celery_lockable.model.run_limits import RATE
from celery_lockable.operations.limit_info import title_of
from celery_lockable.operations.pausing import finish_lane_change
from celery_lockable.operations.scheduler_survey import survey
from celery_lockable.scheduler import Scheduler
from celery_lockable.store import Store
from celery_lockable.store.failures import translating_errors
from celery_lockable.store.scan import pages

logger = logging.getLogger(__name__)

SETTABLE_KINDS = (RATE, "semaphore", "lane")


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
        return show_value(self.value, self.kind, self.burst)

    @property
    def shown_code_value(self) -> str:
        return "not yet known" if self.code_value is None else show_value(self.code_value, self.kind, self.code_burst)


class LimitUse(NamedTuple):
    """The value that holds for a limit, with any override, and how much of it is taken."""

    value: float | None  #: a rate's units a second, or the permits; None if nothing in Redis tells
    burst: int | None  #: a rate's
    used: float  #: the permits that are held, or the units of its burst that a rate has yet to earn back


def set_limit(app: App, kind: str, name: str, value: float | str, *, burst: int | None = None) -> None:
    """Give a "rate", a "semaphore" or a "lane" a value that wins over the code's, until :func:`reset_limit`.

    0 stops all starts. Nothing that runs is interrupted. Without ``burst``, a rate keeps the code's.
    """
    kind, name = values.choice(kind, "kind", SETTABLE_KINDS), values.key(name, "the name")
    number, burst = read_value(kind, value, burst)
    _change(app, kind, name, interval_of(number) if kind == RATE and number else number, burst)
    logger.info("Set the %s to %s", title_of(kind, name), show_value(number, kind, burst))


def reset_limit(app: App, kind: str, name: str) -> bool:
    """Give a limit the code's value again. Return whether it had an override."""
    kind, name = values.choice(kind, "kind", SETTABLE_KINDS), values.key(name, "the name")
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


def show_value(value: float, kind: str, burst: int | None = None) -> str:
    """Write a limit's value for a person."""
    if kind != RATE or not value:
        return f"{value:,.0f}"
    return values.per_time(value) + (f" with a burst of {burst:,}" if burst and burst > 1 else "")


def overrides(app: App) -> list[OverrideInfo]:
    """List the values that operators have set, newest first."""
    store = runtime.store_for(app)
    with translating_errors():
        names = {name.decode() for name in store.server.client.sscan_iter(f"{store.keys.scheduler}overrides")}
    return sorted(_read_overrides(store, names), key=lambda info: info.age)


def override_of(app: App, kind: str, name: str) -> OverrideInfo | None:
    return next(_read_overrides(runtime.store_for(app), [f"{kind}:{name}"]), None)


def use_of(app: App, kind: str, name: str) -> LimitUse:
    store = runtime.store_for(app)
    found: dict[str, Any] = store.run(survey(store, "use", dict, name=f"{kind}:{name}"))
    return LimitUse(_as_users_give_it(kind, found.get("value")), found.get("burst"), found["used"])


def _change(app: App, kind: str, name: str, value: float | None, burst: int | None) -> bool:
    store = runtime.store_for(app)
    return finish_lane_change(app, store, name, store.run(Scheduler(store).set_limit(kind, name, value, burst)))


def _read_overrides(store: Store, full_names: Iterable[str]) -> Iterator[OverrideInfo]:
    for page in pages(full_names):
        for found in store.run(survey(store, "overrides", list, names=page)):
            kind, _, name = found["name"].partition(":")
            value, code = _as_users_give_it(kind, found["value"]), _as_users_give_it(kind, found.get("code"))
            yield OverrideInfo(kind, name, value, found.get("burst"), code, found.get("code_burst"), found["age"])


def _as_users_give_it(kind: str, stored: Any) -> Any:
    """Convert a stored value. For a rate, Redis has the microseconds for one unit."""
    return float(f"{1e6 / stored:.5g}") if kind == RATE and stored else stored
