"""Renews this process's leases on one Redis, in batches, from an operating-system thread.

On a Cluster it has a thread for each node, so that a node that does not answer delays only its own leases.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from time import monotonic

from celery_lockable import signals, threads
from celery_lockable.errors import LockableError
from celery_lockable.per_process import PerProcess
from celery_lockable.store.commands import Command
from celery_lockable.store.lease import Lease, millis
from celery_lockable.store.server import Server

logger = logging.getLogger(__name__)

_BATCH = 500
_LONGEST_SLEEP = 1.0
#: With nothing to renew, the thread sleeps until it is rung. uWSGI's master forks without the interpreter's lock, so a
#: child hangs if it is forked while any thread there runs.
_IDLE_SLEEP = 86400.0
_RETRY_SECONDS = 0.2


class _Thread:
    """One renewing thread's alarm, and the time at which that thread will next wake by itself."""

    def __init__(self) -> None:
        self.alarm = threads.Alarm()
        self.wakes_at = float("inf")


class LeaseRenewer:
    """Renews this process's leases, and reports any that is lost. A forked child starts with no leases or threads."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._leases: PerProcess[dict[Lease, Callable[[], bool] | None]] = PerProcess(dict)
        self._holds: PerProcess[dict[object, tuple[str, float, float]]] = PerProcess(dict)
        self._threads: PerProcess[dict[str | None, _Thread]] = PerProcess(dict)  # by Cluster node

    def keep(self, lease: Lease, holder_is_alive: Callable[[], bool] | None = None) -> None:
        """Renew ``lease`` each third of its length until it is dropped, or its holder is found dead."""
        self._leases.get()[lease] = holder_is_alive
        self._start_thread(self._node_of(lease))
        self._wake_by(lease.renewed + lease.seconds / 3)

    def drop(self, lease: Lease) -> None:
        """Stop renewing. Call it before the release, or the release could be reported as a loss."""
        self._leases.get().pop(lease, None)

    def watch(self, holder: object, what: str, seconds: float) -> None:
        """Log one warning about ``what`` unless ``holder`` is unwatched within ``seconds``."""
        self._holds.get()[holder] = (what, seconds, monotonic() + seconds)
        if not self._threads.get():
            self._start_thread(None)
        self._wake_by(monotonic() + seconds)

    def unwatch(self, holder: object) -> None:
        self._holds.get().pop(holder, None)

    def report_lost(self, lease: Lease) -> None:
        """Log and signal the loss, once."""
        if not (lease.lost or lease.is_sending or lease.is_over):
            lease.lost = True
            logger.error(
                "Lost the lease on %s %r: it was not renewed within %g s, or Redis forgot it. "
                "Work still running under it may overlap with the next holder's.",
                lease.kind,
                lease.key,
                lease.seconds,
            )
            signals.lease_lost.send(sender=lease.kind, key=lease.key)

    def _node_of(self, lease: Lease) -> str | None:
        return self._server.node_of(lease.keys[0])

    def _start_thread(self, node: str | None) -> None:
        """Start the node's renewing thread, unless it has one."""
        by_node = self._threads.get()
        if node not in by_node and by_node.setdefault(node, new := _Thread()) is new:
            threads.start(threads.Role.RENEWER, partial(self._run, node))

    def _wake_by(self, moment: float) -> None:
        for thread in list(self._threads.get().values()):
            if moment < thread.wakes_at:
                thread.alarm.ring()

    def _run(self, node: str | None) -> None:
        thread, was_rung = self._threads.get()[node], True
        while True:
            thread.wakes_at = float("inf")  # so that a lease kept during this pass rings
            sleep = min(self._renew_due(node), _LONGEST_SLEEP)
            self._warn_of_long_holds()
            if not (was_rung or self._leases.get() or self._holds.get()):  # so that brief locks do not each ring
                sleep = _IDLE_SLEEP
            thread.wakes_at = monotonic() + sleep
            was_rung = thread.alarm.wait(sleep)

    def _renew_due(self, node: str | None) -> float:
        """Renew the node's leases. Return the seconds until the next renewal."""
        now, kept = monotonic(), self._leases.get()
        # Nearly due leases are renewed too, so that leases taken at different times come to share a batch.
        nearly_due = [lease for lease in list(kept) if now >= lease.renewed + lease.seconds / 6]
        ours = []
        for lease in nearly_due:
            if (holder_is_alive := kept.get(lease)) and not holder_is_alive():
                self.drop(lease)
                self.unwatch(lease)
            elif (its_node := self._node_of(lease)) == node:
                ours.append(lease)
            else:
                self._start_thread(its_node)  # its slot may have moved to a node that is new to us
        if any(now >= lease.renewed + lease.seconds / 3 for lease in ours):
            shortest = min(lease.seconds for lease in (*ours, *list(kept)))  # it may fall due during a round trip
            for start in range(0, len(ours), _BATCH):
                self._renew(ours[start : start + _BATCH], shortest)
        # Other nodes' leases count too, as a slot can move here at any time.
        return min((_seconds_to_next_try(lease, now) for lease in list(kept)), default=float("inf"))

    def _renew(self, leases: list[Lease], shortest: float) -> None:
        asked, kept = monotonic(), self._leases.get()
        renewals = [_renewal(lease, shortest) for lease in leases]
        for lease, renewal, reply in zip(leases, renewals, self._server.send_all(renewals), strict=True):
            if isinstance(reply, LockableError):
                logger.debug("Could not renew the lease on %s %r: %s", lease.kind, lease.key, reply)
                if not lease.valid and lease in kept:
                    self.report_lost(lease)  # yet keep trying: nobody may have taken it
            elif reply:
                lease.renewed = asked
            elif lease in kept and lease.token == renewal.args[0] and lease.renewed < asked:  # else taken anew
                self.drop(lease)
                lease.was_cancelled = lease.is_cancellable and lease.valid
                if not lease.was_cancelled:
                    self.report_lost(lease)

    def _warn_of_long_holds(self) -> None:
        holds = self._holds.get()
        for holder, (what, seconds, moment) in holds.copy().items():
            if monotonic() >= moment and holds.pop(holder, None) is not None:
                logger.warning("%s has been held for over %g s; others may be waiting for it", what, seconds)


def _renewal(lease: Lease, shortest: float) -> Command[bool]:
    keys = (*lease.keys, lease.index) if lease.index else lease.keys
    arguments = (lease.token, millis(lease.seconds), int(lease.is_sending))
    return Command("lease/renew", keys, arguments, bool, outside_key=lease.index, lease=shortest)


def _seconds_to_next_try(lease: Lease, last_pass: float) -> float:
    due = lease.renewed + lease.seconds / 3
    return due - monotonic() if due > last_pass else min(_RETRY_SECONDS, lease.seconds / 6)
