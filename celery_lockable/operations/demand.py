"""Estimates how many more calls each queue's workers could start now. An autoscaler can follow that."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from celery_lockable import runtime
from celery_lockable.compat.types import App
from celery_lockable.operations.broker import guarded_tasks
from celery_lockable.operations.scheduler_survey import survey


class GroupDemand(NamedTuple):
    """What one group would ask of its queue's workers."""

    stands_for: float  #: how many groups this one is a sample of
    wanting: int  #: its calls that only a run limit could hold back
    running: int
    is_serial: bool
    #: For each limit that has an end: its name, its free units or permits, and how many of those one call takes.
    rooms: Sequence[tuple[str, float, float]]


class Load(NamedTuple):
    """The calls of one queue that could start now, and those that are running."""

    demand: int
    running: int


def demand(app: App) -> dict[str, int]:
    """Estimate for each queue how many more calls could start now, if it had the workers.

    That includes calls that have fallen due while no worker ran, and leaves out those that a limit holds.
    """
    return {queue: load.demand for queue, load in loads(app).items()}


def loads(app: App) -> dict[str, Load]:
    """Return the load of each queue that has calls or that the app knows. Its cost does not grow with a backlog."""
    store = runtime.store_for(app)
    known = {app.conf.task_default_queue, *app.amqp.queues, *guarded_tasks(app)}
    groups: dict[str, list[GroupDemand]] = {str(name): [] for name in known}
    (queues,) = store.server.execute(("HKEYS", f"{store.keys.scheduler}queues"))
    for queue in map(bytes.decode, queues):  # each has its broker's name in front, and one broker may have several
        rows = store.run(survey(store, "demand", list, queue=queue))
        groups.setdefault(queue.partition("/")[2], []).extend(map(GroupDemand._make, rows))
    return {queue: estimate(groups[queue]) for queue in sorted(groups)}


def estimate(groups: Sequence[GroupDemand]) -> Load:
    """Share each limit's room among one queue's groups, which may be a sample of them all.

    A limit that only one group of the sample needs is taken to be that group's own, as a limit for each customer is.
    So each group that it stands for has one like it.
    """
    users = Counter(name for group in groups for name, _, _ in group.rooms)
    used: dict[str, float] = dict.fromkeys(users, 0)
    wanted = 0.0
    for group in groups:
        calls = group.wanting * group.stands_for
        for name, room, cost in group.rooms:
            copies = group.stands_for if users[name] == 1 else 1
            calls = min(calls, max((room - used[name]) // cost, 0) * copies)
        for name, _, cost in group.rooms:
            used[name] += calls * cost
        wanted += calls
    running = math.ceil(round(sum(group.running * group.stands_for for group in groups), 6))
    most = max(1 - running, 0) if any(group.is_serial for group in groups) else math.inf
    return Load(math.ceil(min(round(wanted, 6), most)), running)
