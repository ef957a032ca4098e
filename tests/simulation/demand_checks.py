"""The promises of ``operations.demand``, and of the counts that it reads."""

import json
from collections import Counter

from celery_lockable import operations
from tests.simulation.broken import Broken

_COUNTED = ("published", "running", "ending")


def due_time(record):
    return record.get("due_at") if record["state"] == "delayed" and "after" not in record else None


class DemandChecks:
    def __init__(self, world):
        self._world = world
        #: As Redis has them: the groups, and each call's group and time in the sets of due calls.
        self.groups, self.due = {}, {}

    def on_event(self, kind, name, text):
        found = self.groups if kind == "groups" else self.due
        found.pop(name, None)
        if text:
            found[name] = json.loads(text)

    def check_counts(self, records):
        counts = Counter((it["group"], what) for it in records.values() for what in ("calls", it["state"]))
        for name in self.groups.keys() | {group for group, _ in counts}:
            for what in ("calls", *_COUNTED):
                if (stored := self.groups.get(name, {}).get(what, 0)) != counts[name, what]:
                    raise Broken(f"a group miscounts its {what}: {stored}, and not {counts[name, what]}")
        due = {name: [it["group"], due_time(it)] for name, it in records.items() if due_time(it)}
        if due != self.due:
            raise Broken(f"the sets of due calls have {self.due}, and not {due}")

    def check_demand(self, could_start, not_held):
        """Each is a list of records: the calls that certainly could start now, and all that possibly could."""
        demand = self._world.look(operations.demand)
        for record in could_start:
            if not demand[self._queue_of(record)]:
                raise Broken(f"the demand is 0, though {record['name']} could start")
        most = Counter(map(self._queue_of, not_held))
        for queue, calls in demand.items():
            if calls > most[queue]:
                raise Broken(f"the demand for {queue} is {calls}, though only {most[queue]} calls could start")

    def _queue_of(self, record):
        return self.groups[record["group"]]["queue"].partition("/")[2]
