"""Which worker should own which queue. Every worker works this out alike, from the same roster."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping

from celery_lockable.serial.owners import Member

#: How long a message waits for a full pool before its queue is offered to others.
STALL_SECONDS = 0.25


class PoolGauge:
    """Decides whether a worker tells the others that its pool is full, whether or not it owns a queue.

    One look may fall between two tasks, or on a brief one. So the answer changes only when every look for
    ``STALL_SECONDS`` has disagreed with it, which takes at least two.
    """

    def __init__(self) -> None:
        self.is_full = False
        self._disagreed_since: float | None = None

    def note(self, looks_full: bool, now: float) -> None:
        if looks_full == self.is_full:
            self._disagreed_since = None
        elif self._disagreed_since is None:
            self._disagreed_since = now
        elif now >= self._disagreed_since + STALL_SECONDS:
            self.is_full, self._disagreed_since = looks_full, None


def assign(members: Mapping[str, Member], paused: Collection[str], stalled: Collection[str] = ()) -> dict[str, str]:
    """Map each wanted queue to a worker's token. A queue stays put unless moving it evens the workers' loads.

    One that is ``stalled`` also moves, from a full pool to one with room. None moves the other way.
    """
    candidates: dict[str, list[str]] = {}
    for token, member in sorted(members.items()):
        for queue in member.wants:
            if queue not in paused:
                candidates.setdefault(queue, []).append(token)
    plan = {queue: token for token in members for queue in members[token].owns if token in candidates.get(queue, ())}
    load = Counter(plan.values())

    def best(queue: str) -> str:
        return min(candidates[queue], key=lambda token: (members[token].full, load[token]))

    for queue in sorted(candidates.keys() - plan.keys()):
        plan[queue] = best(queue)
        load[plan[queue]] += 1
    for queue, owner in sorted(plan.items()):
        other = best(queue)
        finds_room = queue in stalled and members[owner].full and not members[other].full
        if finds_room or load[owner] - load[other] > 1:
            plan[queue] = other
            load[owner] -= 1
            load[other] += 1
    return plan
