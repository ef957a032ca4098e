"""What ``celery lockable`` does, for your own scripts and dashboards. Each function takes the Celery app first."""

from celery_lockable.operations.checks import check
from celery_lockable.operations.finding import Finding
from celery_lockable.operations.lanes import LaneInfo, Lanes, lane, lanes, purge
from celery_lockable.operations.locks import LockInfo, holders, list_locks, release
from celery_lockable.operations.quarantine import QuarantinedCall, quarantined
from celery_lockable.operations.queues import QueueInfo, pause, resume, serial_queues

__all__ = [
    "Finding",
    "LaneInfo",
    "Lanes",
    "LockInfo",
    "QuarantinedCall",
    "QueueInfo",
    "check",
    "holders",
    "lane",
    "lanes",
    "list_locks",
    "pause",
    "purge",
    "quarantined",
    "release",
    "resume",
    "serial_queues",
]
