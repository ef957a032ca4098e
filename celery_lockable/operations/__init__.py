"""What ``celery lockable`` does, for your own scripts and dashboards. Each function takes the Celery app first."""

from celery_lockable.operations.backlog import purge, waiting
from celery_lockable.operations.calls import CallInfo, cancel, explain
from celery_lockable.operations.checks import check
from celery_lockable.operations.finding import Finding
from celery_lockable.operations.lanes import LaneInfo, Lanes, lane, lanes
from celery_lockable.operations.limits import LimitInfo, end_back_off, limit, limits
from celery_lockable.operations.locks import LockInfo, holders, list_locks, release
from celery_lockable.operations.queues import QueueInfo, pause, resume, serial_queues
from celery_lockable.operations.troubled_calls import QuarantinedCall, quarantined, repeating
from celery_lockable.store.survey import RepeatingCall

__all__ = [
    "CallInfo",
    "Finding",
    "LaneInfo",
    "Lanes",
    "LimitInfo",
    "LockInfo",
    "QuarantinedCall",
    "QueueInfo",
    "RepeatingCall",
    "cancel",
    "check",
    "end_back_off",
    "explain",
    "holders",
    "lane",
    "lanes",
    "limit",
    "limits",
    "list_locks",
    "pause",
    "purge",
    "quarantined",
    "release",
    "repeating",
    "resume",
    "serial_queues",
    "waiting",
]
