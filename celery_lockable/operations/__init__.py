"""What ``celery lockable`` does, for your own scripts and dashboards. Each function takes the Celery app first."""

from celery_lockable.operations.backlog import waiting
from celery_lockable.operations.calls import CallInfo, cancel, explain
from celery_lockable.operations.checks import check
from celery_lockable.operations.demand import demand
from celery_lockable.operations.finding import Finding
from celery_lockable.operations.lanes import LaneFailure, LaneInfo, Lanes, lane, lanes
from celery_lockable.operations.limits import LimitInfo, end_back_off, limit, limits
from celery_lockable.operations.locks import LockInfo, holders, list_locks, release
from celery_lockable.operations.overrides import OverrideInfo, overrides, reset_limit, set_limit
from celery_lockable.operations.purging import purge
from celery_lockable.operations.queues import QueueInfo, pause, resume, serial_queues
from celery_lockable.operations.replaying import discard, failed, replay
from celery_lockable.operations.survey import RepeatingCall
from celery_lockable.operations.troubled_calls import QuarantinedCall, quarantined, repeating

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
