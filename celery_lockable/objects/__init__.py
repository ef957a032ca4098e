"""Counters, values, collections and id queues in Redis, and fields that declare them on a class."""

from celery_lockable.objects.fields import ClassField, Field
from celery_lockable.objects.lists import List
from celery_lockable.objects.mappings import Hash, SortedSet
from celery_lockable.objects.scalars import Counter, Value
from celery_lockable.objects.sets import Set
from celery_lockable.objects.work_queue import WorkQueue

__all__ = ["ClassField", "Counter", "Field", "Hash", "List", "Set", "SortedSet", "Value", "WorkQueue"]
