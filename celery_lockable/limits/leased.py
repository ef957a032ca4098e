"""The base class for a limit that holds a lease of its own."""

from __future__ import annotations

from collections.abc import Hashable
from time import monotonic

from celery_lockable.limits.running import Grant
from celery_lockable.model.verdicts import Drop, Room, Wait
from celery_lockable.store import Store
from celery_lockable.store.lease import Lease


class LeasedLimit:
    """Starts and stops the renewal of a limit's lease, and gives that lease and its fence to the body's grant."""

    time_limit: float | None = None
    line: Hashable = None

    def __init__(self, store: Store, lease: Lease) -> None:
        self._store, self._lease = store, lease
        #: The fence that ``reserve`` got.
        self._fence = 0
        self._renewed = self._committed = False

    def commit(self, grant: Grant) -> None:
        self._committed = True
        grant.add(self._lease, self._fence)

    async def park(self, wait: Wait, room: Room) -> Drop | Wait | None:
        return None

    def suspend_renewal(self) -> None:
        self._store.renewer.drop(self._lease)

    def resume_renewal(self) -> None:
        if self._renewed:
            self._store.renewer.keep(self._lease)

    def _restart_lease(self) -> None:
        """Count the lease from now. Call this just before asking Redis, so that our copy never outlasts Redis's."""
        self._lease.renewed, self._lease.lost = monotonic(), False

    def _note_renewal(self, asked_at: float) -> None:
        """Note that a command made at ``asked_at`` has given the lease its full length again, and keep renewing it."""
        self._lease.renewed, self._lease.lost = max(self._lease.renewed, asked_at), False
        self._start_renewal()

    def _start_renewal(self) -> None:
        self._renewed = True
        self._store.renewer.keep(self._lease)

    def _stop_renewal(self) -> None:
        self._renewed = False
        self._store.renewer.drop(self._lease)
        if self._committed and not self._lease.valid:  # after a freeze, the renewer may not have noticed yet
            self._store.renewer.report_lost(self._lease)
