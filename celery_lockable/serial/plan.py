"""Which worker should own which queue. Every worker works this out alike, from the same roster."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping

from celery_lockable.serial.owners import Member


def assign(members: Mapping[str, Member], paused: Collection[str], stalled: Collection[str] = ()) -> dict[str, str]:
    """Map each wanted queue to a worker's token. A queue stays put unless it is ``stalled``, or moving evens loads."""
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
        if not members[other].full and (load[owner] - load[other] > 1 or (queue in stalled and members[owner].full)):
            plan[queue] = other
            load[owner] -= 1
            load[other] += 1
    return plan
