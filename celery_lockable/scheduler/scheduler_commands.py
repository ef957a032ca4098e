"""The names that ``scheduler_survey`` uses."""

from celery_lockable.scheduler import Route, Scheduler

__all__ = ["Route", "Scheduler"]
