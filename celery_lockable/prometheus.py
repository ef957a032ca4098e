"""Prometheus metrics. They need the ``prometheus`` extra. No label holds a key, a task id or a host."""

from __future__ import annotations

import logging
from collections import Counter as Tally
from collections.abc import Callable, Mapping
from time import time

from celery_lockable import operations, signals, values
from celery_lockable.compat.types import App
from celery_lockable.errors import RedisUnavailable
from celery_lockable.operations.demand import loads
from celery_lockable.operations.kept_calls import count_failed
from celery_lockable.operations.limit_info import LIMIT_KINDS
from celery_lockable.operations.lock_info import LOCK_KINDS

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram
    from prometheus_client.core import GaugeMetricFamily
    from prometheus_client.registry import Collector
except ImportError as error:
    raise ImportError("celery_lockable.prometheus needs its extra: pip install prometheus-client") from error

__all__ = ["LockableCollector", "count_events"]

logger = logging.getLogger(__name__)

_MOST_LABELS = 100
_OTHER = "(other)"
_WAIT_BUCKETS = (0.01, 0.05, 0.25, 1, 5, 15, 60, 300, 900, 3600, 21600, 86400)

#: A gauge's one number, or its number for each value of its label.
_Value = float | Mapping[str, float]

#: Each gauge's meaning, and then its label if it has one.
_GAUGES = {
    "up": ("1 if Redis answered this scrape.",),
    "serial_backlog": ("Messages that wait in the broker.", "queue"),
    "serial_unowned": ("1 if the queue has no owner and is not paused.", "queue"),
    "serial_paused": ("1 if the queue is paused.", "queue"),
    "serial_running": ("1 if a task of the queue is running.", "queue"),
    "serial_workers": ("Workers that could own the queue.", "queue"),
    "demand": ("Calls that could start now, if the queue had the workers.", "queue"),
    "running": ("Scheduled calls that are running.", "queue"),
    "overrides": ("Limits whose value an operator has set.",),
    "failed_calls": ("Failed calls that are kept.",),
    "lanes_paused_by_failure": ("Lanes that a failed call has paused.",),
    "lanes": ("Concurrency keys in use.",),
    "lane_waiting_calls": ("Calls that wait, in all lanes.",),
    "lane_longest_calls": ("Calls that wait in the longest lane.",),
    "lane_oldest_wait_seconds": ("The oldest wait in any lane.",),
    "limit_waiting_calls": ("Calls that wait for run limits.", "kind"),
    "limit_oldest_wait_seconds": ("The oldest wait for a run limit.", "kind"),
    "back_offs": ("Rate limits that are backing off.",),
    "back_off_longest_seconds": ("The time left of the longest back-off.",),
    "lock_holders": ("Holders of locks.", "kind"),
    "lock_oldest_hold_seconds": ("The oldest hold, period locks aside.", "kind"),
}

_EVENTS = (
    (signals.call_rejected, "calls_rejected", "task", "Calls that met a held lock, skipped ones included."),
    (signals.call_skipped, "calls_skipped", "task", "Rejected calls that were also recorded as failed."),
    (signals.call_parked, "calls_parked", "task", "Calls that had to wait in a lane or for a run limit."),
    (signals.call_debounced, "calls_debounced", "task", "Calls that took the place of an earlier one in their burst."),
    (signals.call_batched, "calls_batched", "task", "Calls that added their items to an earlier call's batch."),
    (signals.call_kept, "calls_kept", "task", "Failed calls that were kept."),
    (signals.lane_paused, "lane_pauses", "task", "Failed calls that paused their lane."),
    (signals.call_replaced, "calls_replaced", "task", "Calls that were revoked, as a newer one took their place."),
    (signals.call_joined, "calls_joined", "task", "Duplicates that waited for their holder's result."),
    (signals.lane_lost, "lanes_lost", "task", "Calls whose lane Redis had forgotten, with any calls parked there."),
    (signals.lease_lost, "leases_lost", "kind", "Leases that ran out under a live holder."),
    (signals.owner_changed, "owner_changes", "queue", "Times that a serial queue was taken or given up."),
)


class _Labels:
    """Limits the values of a label. The first names keep their own for the process's life, and later ones share one."""

    def __init__(self) -> None:
        self._known: set[str] = set()

    def __call__(self, name: str) -> str:
        if len(self._known) < _MOST_LABELS:
            self._known.add(name)
        return name if name in self._known else _OTHER


class LockableCollector(Collector):
    """Gauges of the state that all processes share. Each scrape reads all of it, so register this in one process.

    ``scan_locks`` adds the gauges of held locks, which walk every key of Redis.
    """

    def __init__(self, app: App, *, scan_locks: bool = False) -> None:
        self._app, self._queue_label = app, _Labels()  # the app may not be configured yet
        self._load_label, self._loaded_queues = _Labels(), set[str]()
        self._scan_locks = values.flag(scan_locks, "scan_locks")

    def describe(self) -> list[GaugeMetricFamily]:
        """Name every gauge, without asking Redis. A scrape with ``?name[]=`` finds its collector by these names."""
        return [_family(name, {}) for name in _GAUGES]

    def collect(self) -> list[GaugeMetricFamily]:
        try:
            gauges = {"up": 1, **self._queues(), **self._loads(), **self._lanes(), **self._limits(), **self._locks()}
        except RedisUnavailable as error:
            logger.warning("Cannot collect metrics. %s", error)
            gauges = {"up": 0}
        return [_family(name, value) for name, value in gauges.items()]

    def _queues(self) -> Mapping[str, _Value]:
        gauges: dict[str, Tally[str]] = {name: Tally() for name in _GAUGES if name.startswith("serial_")}
        for queue in operations.serial_queues(self._app):
            label = self._queue_label(queue.name)
            if queue.backlog is not None:
                gauges["serial_backlog"][label] += queue.backlog
            gauges["serial_unowned"][label] += not (queue.owner or queue.paused)
            gauges["serial_paused"][label] += queue.paused
            gauges["serial_running"][label] += queue.running is not None
            gauges["serial_workers"][label] += len(queue.workers)
        return gauges

    def _loads(self) -> Mapping[str, _Value]:
        """Read each queue's load. One that once had calls stays at 0, as an autoscaler may take a gap for an error."""
        demand, running = Tally(dict.fromkeys(self._loaded_queues, 0)), Tally(dict.fromkeys(self._loaded_queues, 0))
        for queue, load in loads(self._app).items():
            self._loaded_queues.add(label := self._load_label(queue))
            demand[label] += load.demand
            running[label] += load.running
        return {"demand": demand, "running": running}

    def _lanes(self) -> Mapping[str, _Value]:
        lanes = operations.lanes(self._app, top=1)
        return {
            "overrides": len(operations.overrides(self._app)),
            "failed_calls": count_failed(self._app),
            "lanes": lanes.count,
            "lanes_paused_by_failure": lanes.paused_by_failure,
            "lane_waiting_calls": lanes.waiting,
            "lane_longest_calls": lanes.longest[0].waiting if lanes.longest else 0,
            "lane_oldest_wait_seconds": lanes.oldest_wait,
        }

    def _limits(self) -> Mapping[str, _Value]:
        limits = operations.limits(self._app)
        waiting, oldest = dict.fromkeys(LIMIT_KINDS, 0.0), dict.fromkeys(LIMIT_KINDS, 0.0)
        for limit in limits:
            waiting[limit.kind] += limit.waiting
            oldest[limit.kind] = max(oldest[limit.kind], limit.oldest_wait)
        left = [max(limit.back_off_until - time(), 0) for limit in limits if limit.back_off_until]
        return {
            "limit_waiting_calls": waiting,
            "limit_oldest_wait_seconds": oldest,
            "back_offs": len(left),
            "back_off_longest_seconds": max(left, default=0),
        }

    def _locks(self) -> Mapping[str, _Value]:
        if not self._scan_locks:
            return {}
        counts, ages = dict.fromkeys(LOCK_KINDS, 0.0), dict.fromkeys(LOCK_KINDS, 0.0)
        for lock in operations.list_locks(self._app):
            counts[lock.kind] += 1
            if lock.state not in ("period", "succeeded"):  # these last as long as the user has asked for
                ages[lock.kind] = max(ages[lock.kind], lock.age)
        return {"lock_holders": counts, "lock_oldest_hold_seconds": ages}


def count_events(registry: CollectorRegistry = REGISTRY) -> None:
    """Count this process's signals from now on. Call it once in each program whose events you want."""
    for signal, name, label, meaning in _EVENTS:
        signal.connect(_receiver(Counter(f"celery_lockable_{name}", meaning, [label], registry=registry)), weak=False)
    meaning, task_label = "Seconds from a guarded call, or its ETA, to the start of its body.", _Labels()
    waits = Histogram("celery_lockable_run_wait_seconds", meaning, ["task"], registry=registry, buckets=_WAIT_BUCKETS)
    signals.run_started.connect(
        lambda sender, waited, **_: waits.labels(task_label(sender)).observe(waited), weak=False
    )


def _receiver(counter: Counter) -> Callable[..., None]:
    label = _Labels()
    return lambda sender, **_: counter.labels(label(sender)).inc()


def _family(name: str, value: _Value) -> GaugeMetricFamily:
    meaning, *labels = _GAUGES[name]
    family = GaugeMetricFamily(f"celery_lockable_{name}", meaning, labels=labels)
    for label, number in value.items() if isinstance(value, Mapping) else [("", value)]:
        family.add_metric([label] if labels else [], float(number))
    return family
