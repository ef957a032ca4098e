"""How much of one run limit is in use."""

from __future__ import annotations

from dataclasses import dataclass

from celery_lockable import runtime
from celery_lockable.compat.types import App
from celery_lockable.model.run_limits import RATE
from celery_lockable.scheduler import scheduler_survey


@dataclass(frozen=True)
class LimitUse:
    """The value that holds for a limit, with any override, and how much of it is taken."""

    value: float | None  #: a rate's units a second, or the permits; None if nothing in Redis tells
    burst: int | None  #: a rate's
    used: float  #: the permits that are held, or the units of its burst that a rate has yet to earn back


def use_of(app: App, kind: str, name: str) -> LimitUse:
    store = runtime.store_for(app)
    found = store.run(scheduler_survey.read_use(store, f"{kind}:{name}"))
    value, burst = found.get("value"), found.get("burst")
    if kind == RATE and value:  # Redis has the microseconds for one unit
        value = float(f"{1e6 / value:.5g}")
    return LimitUse(value, None if burst is None else int(burst), found["used"])
