"""Quarantine, for a message that this worker cannot guard."""

from __future__ import annotations

import json

from celery_lockable.limits.protocol import LeasedLimit, Start
from celery_lockable.model.verdicts import GRANTED, Cause, Drop, Ending, Verdict
from celery_lockable.store import Store
from celery_lockable.store.commands import Command, ignore
from celery_lockable.store.lease import Lease, millis, new_token, process_name


class Quarantine(LeasedLimit):
    """The limit that never lets a message start here, and lists it for operators for as long as it is held."""

    def __init__(self, store: Store, task: str, task_id: str, reason: str) -> None:
        super().__init__(store, Lease("quarantine", task_id, store.keys.quarantine, new_token(), store.settings.lease))
        self._record = json.dumps({"task": task, "id": task_id, "host": process_name(), "reason": reason})

    async def on_receive(self) -> Verdict:
        self._restart_lease()
        lease = self._lease
        await Command("lease/put", lease.keys, (lease.token, self._record, millis(lease.seconds)), ignore)
        self._start_renewal()
        return GRANTED

    async def reserve(self, start: Start) -> Verdict:
        return Drop(Cause.NOT_OURS, "this worker cannot guard it")

    async def release(self, ending: Ending) -> None:
        self._stop_renewal()
        await Command("lease/remove", self._lease.keys, (self._lease.token,), ignore)
