"""Faults of ours that are known and not yet fixed. The report lists their findings apart. Delete each with its fix.

Each function returns the fault's name if it explains the finding, or None.
"""

from tests.faults.timeline import GRACE
from tests.faults.workload import LEASE

LANE_BEHIND_PLAIN_TASKS = "each call of a lane or a limit queues behind the plain tasks"
#: How long a limit keeps a turn for a call that it has sent to the broker.
_TURN = 1


def behind_backlog(timeline, start, end, allowed, also_without=(), trips=2):
    """The wait would have been short enough without so many trips through a queue in which plain tasks waited too."""
    backlogs = timeline.backlogs(start, end)
    longest_trip = max((timeline.calm(since - GRACE, until, also_without) for since, until in backlogs), default=0)
    is_in_backlog = timeline.calm(start, end, [*backlogs, *also_without]) <= allowed
    is_explained = is_in_backlog and timeline.calm(start, end, also_without) <= allowed + trips * longest_trip
    return LANE_BEHIND_PLAIN_TASKS if is_explained else None


def turns_of_a_stopped_fleet(timeline, waiting, start, end, excess):
    """``waiting`` are the second fleet's calls in the limit's line. Each of their lanes may use up one turn."""
    is_down = timeline.struck({"fleet outage"}, None, start - LEASE, end, anyone=True)
    is_explained = is_down and excess <= _TURN * len({call.plan.key for call in waiting})
    return "a shared limit keeps turns for a fleet that is down" if is_explained else None


def chord_not_told(body, record, timeline):
    """The worker of an ``acks_late`` member in a lane died after it had stored the result, so it never ran again."""
    for member in body.after if body.plan.workflow == "chord" else ():
        is_stored = record.results.get(member.id) == member.number
        is_untold = member.plan.late and member.kind.lane and is_stored and not member.has_succeeded
        if is_untold and timeline.died(member.returns[-1]):
            return "a chord is not told of a member that died after storing its result"
    return None
