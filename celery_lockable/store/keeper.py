"""The keeper: one native thread that renews this process's leases on one Redis, in batches."""

from __future__ import annotations

import logging
import os
from time import monotonic

from celery_lockable import signals
from celery_lockable.errors import LockableError
from celery_lockable.store import native
from celery_lockable.store.lease import Lease, millis
from celery_lockable.store.server import Server

logger = logging.getLogger(__name__)

_BATCH = 500
_LONGEST_SLEEP = 1.0
_RETRY_SECONDS = 0.2


class Keeper:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._leases: set[Lease] = set()
        self._holds: dict[object, tuple[str, float, float]] = {}
        self._alarm = native.Alarm()
        self._started = native.new_lock()
        self._wakes_at = float("inf")

    def keep(self, lease: Lease) -> None:
        """Renew ``lease`` each third of its length until it is dropped."""
        self._leases.add(lease)
        self._wake_by(lease.renewed + lease.seconds / 3)

    def drop(self, lease: Lease) -> None:
        """Stop renewing. Call it before the release, or the release could be reported as a loss."""
        self._leases.discard(lease)

    def watch(self, holder: object, what: str, seconds: float) -> None:
        """Log one warning about ``what`` unless ``holder`` is unwatched within ``seconds``."""
        self._holds[holder] = (what, seconds, monotonic() + seconds)
        self._wake_by(monotonic() + seconds)

    def unwatch(self, holder: object) -> None:
        self._holds.pop(holder, None)

    def report_lost(self, lease: Lease) -> None:
        """Log and signal the loss, once."""
        if not lease.lost:
            lease.lost = True
            logger.error(
                "Lost the lease on %s %r: it was not renewed within %g s, or Redis forgot it. "
                "Work still running under it may overlap with the next holder's.",
                lease.kind,
                lease.key,
                lease.seconds,
            )
            signals.lease_lost.send(sender=lease.kind, key=lease.key)

    def _wake_by(self, moment: float) -> None:
        if self._started.acquire(blocking=False):
            native.start_thread(self._run)
        elif moment < self._wakes_at:
            self._alarm.ring()

    def _run(self) -> None:
        while True:
            self._wakes_at = float("inf")  # so that a lease kept during this pass rings
            sleep = min(self._renew_due(), _LONGEST_SLEEP)
            self._warn_of_long_holds()
            self._wakes_at = monotonic() + sleep
            self._alarm.wait(sleep)

    def _renew_due(self) -> float:
        """Return the seconds until the next renewal."""
        now = monotonic()
        leases = list(self._leases)
        # Those that are nearly due go along, so that leases taken at different times come to share a batch.
        if any(now >= lease.renewed + lease.seconds / 3 for lease in leases):
            due = [lease for lease in leases if now >= lease.renewed + lease.seconds / 6]
            try:
                for start in range(0, len(due), _BATCH):
                    self._renew(due[start : start + _BATCH])
            except LockableError as error:
                logger.debug("Could not renew %d leases: %s", len(due), error)
                for lease in due:
                    if not lease.valid and lease in self._leases:
                        self.report_lost(lease)  # yet keep trying: nobody may have taken it
                return min(_RETRY_SECONDS, *(lease.seconds / 6 for lease in due))
        moments = (lease.renewed + lease.seconds / 3 for lease in list(self._leases))
        return min(moments, default=float("inf")) - monotonic()

    def _renew(self, leases: list[Lease]) -> None:
        asked = monotonic()
        calls = [(lease.keys, (lease.token, millis(lease.seconds))) for lease in leases]
        for lease, held in zip(leases, self._server.run_many("renew", calls), strict=True):
            if held:
                lease.renewed = asked
            elif lease in self._leases:
                self.drop(lease)
                self.report_lost(lease)

    def _warn_of_long_holds(self) -> None:
        for holder, (what, seconds, moment) in self._holds.copy().items():
            if monotonic() >= moment:
                self.unwatch(holder)
                logger.warning("%s has been held for over %g s; others may be waiting for it", what, seconds)
