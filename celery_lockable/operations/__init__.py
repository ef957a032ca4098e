"""What ``celery lockable`` does, for your own scripts and dashboards. Each function takes the Celery app first."""

from celery_lockable.operations.call_info import (
    CallInfo,
    QuarantinedCall,
    RepeatingCall,
    explain,
    quarantined,
    repeating,
    waiting,
)
from celery_lockable.operations.checks import check
from celery_lockable.operations.demand import demand
from celery_lockable.operations.findings import Finding
from celery_lockable.operations.kept_calls import discard, failed, replay
from celery_lockable.operations.lane_info import LaneFailure, LaneInfo, Lanes, lane, lanes
from celery_lockable.operations.limit_info import LimitInfo, limit, limits
from celery_lockable.operations.lock_info import LockInfo, holders, list_locks, release
from celery_lockable.operations.overrides import OverrideInfo, overrides, reset_limit, set_limit
from celery_lockable.operations.pausing import end_back_off, pause, resume
from celery_lockable.operations.purging import cancel, purge
from celery_lockable.operations.queue_info import QueueInfo, serial_queues

__all__ = [
    "CallInfo",
    "Finding",
    "LaneFailure",
    "LaneInfo",
    "Lanes",
    "LimitInfo",
    "LockInfo",
    "OverrideInfo",
    "QuarantinedCall",
    "QueueInfo",
    "RepeatingCall",
    "cancel",
    "check",
    "demand",
    "discard",
    "end_back_off",
    "explain",
    "failed",
    "holders",
    "lane",
    "lanes",
    "limit",
    "limits",
    "list_locks",
    "overrides",
    "pause",
    "purge",
    "quarantined",
    "release",
    "repeating",
    "replay",
    "reset_limit",
    "resume",
    "serial_queues",
    "set_limit",
    "waiting",
]
