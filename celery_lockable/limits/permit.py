"""A lock or a semaphore, as a run limit. The worker holds a permit from just before the body until its end."""

from __future__ import annotations

from time import monotonic

from celery_lockable.limits.leased import LeasedLimit
from celery_lockable.limits.protocol import Start
from celery_lockable.limits.run_limit import Attempt, InLine
from celery_lockable.limits.running import Grant
from celery_lockable.model.run_limits import RunLimit
from celery_lockable.model.verdicts import GRANTED, Ending, Verdict
from celery_lockable.store.call_lines import PermitLine
from celery_lockable.store.lease import new_token, process_name
from celery_lockable.store.semaphores import Kind, PermitRequest, Wanted

#: How often a call asks again if it cannot leave the worker, as on a serial queue.
_PAUSE = 0.05


class PermitLimit(InLine, LeasedLimit):
    def __init__(self, attempt: Attempt, limit: RunLimit) -> None:
        store, self._wanted = attempt.received.store, Wanted(Kind(limit.kind), limit.name, limit.limit)
        self._permits = PermitLine(store, self._wanted)
        request = PermitRequest(store, self._wanted, new_token(), limit.lease or store.settings.lease)
        InLine.__init__(self, attempt, limit, self._permits, request.lease.token)
        LeasedLimit.__init__(self, store, request.lease)

    async def reserve(self, start: Start) -> Verdict:
        self._begin_to_ask()
        asked_at = monotonic()
        outcome = await self._permits.take(self._attempt.waiter, self._lease.token, process_name(), self._lease.seconds)
        if outcome.to_wake:  # the body must not wait for the broker
            self._attempt.sleepers.follow_up_soon(self._permits, outcome)
        if not outcome.fence:
            return self._wait(_PAUSE, is_long=True)
        self._fence = outcome.fence
        self._note_renewal(asked_at)
        return GRANTED

    def commit(self, grant: Grant) -> None:
        super().commit(grant)
        grant.permits.append((self._wanted, self._lease, self._fence, self._limit.reentrant))

    async def undo(self) -> None:
        self._stop_renewal()
        await self._leave(self._kept_for)

    async def release(self, ending: Ending) -> None:
        self._stop_renewal()
        await super().release(ending)
