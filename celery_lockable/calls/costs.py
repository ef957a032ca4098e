"""``self.report_cost(actual)``: correct what a running call's start has cost at a rate."""

from __future__ import annotations

import logging

from celery_lockable import runtime, values
from celery_lockable.calls.options import CallOptions, check_task
from celery_lockable.compat.types import Task
from celery_lockable.errors import ConfigurationError
from celery_lockable.limits.running import current_grant
from celery_lockable.locks.rates import need_of_rate
from celery_lockable.model.run_limits import RunLimit
from celery_lockable.rate_limit import correct_cost

logger = logging.getLogger(__name__)


def report_cost(task: Task, actual: object, name: str | None) -> None:
    """Correct the call's cost at one rate. A direct call has taken no limits, so it has nothing to correct."""
    check_task(task)
    units, request, grant = values.cost(actual, "the reported cost"), task.request, current_grant(task)
    options = CallOptions(task.name, task, request.args or (), request.kwargs or {}, {})
    counted = grant.rates if grant else []
    rates = choose_rates(options, counted or [it for it in options.run_limits() if it.rate], name, "report_cost")
    rate, *others = [it for it in rates if it.cost is not None] or rates
    if others:
        names = " and ".join(repr(it.name) for it in (rate, *others))
        raise ConfigurationError(f"report_cost needs name=, as {task.name} has the rate limits {names}")
    reported = vars(request).setdefault("lockable_reported", set())
    if rate.name in reported:
        return logger.warning("Ignored a second cost from %s[%s] for the %s", task.name, request.id, rate)
    reported.add(rate.name)
    if eager_rate := request.get("lockable_rates", {}).get(rate.name):
        eager_rate.report_cost(units)
    elif grant and counted:
        need = need_of_rate(rate.name, rate.rate, rate.limit)
        correct_cost(runtime.store_for(task.app), need, units - rate.units, grant.started_at)


def choose_rates(
    options: CallOptions, rates: list[RunLimit], name: str | None, method: str, also_lacks: str = ""
) -> list[RunLimit]:
    """Return the call's rates, or only the one called ``name``, which may be as written in the list or filled in."""
    chosen = [rate for rate in rates if name is None or rate.name == name]
    if not chosen and isinstance(name, str) and "{" in name:
        chosen = [rate for rate in rates if rate.name == options.filled_in(name)]
    if not chosen:
        has = f"its rate limits are {', '.join(repr(rate.name) for rate in rates)}" if rates else "it has none"
        wanted = "a RateLimit" if name is None else f"the RateLimit {values.shown(name)}"
        raise ConfigurationError(f"{method} needs {wanted} in the run_limits of {options.name}, and {has}{also_lacks}")
    return chosen
