"""One permit in a semaphore, from joining its line to the release. A lock is a semaphore of one."""

from __future__ import annotations

import math
from collections.abc import Collection
from contextlib import suppress
from time import monotonic

from celery_lockable.errors import LockableError
from celery_lockable.store import Store
from celery_lockable.store.blocking import block
from celery_lockable.store.lease import Lease, millis, new_token, process_name


def count_holders(store: Store, kind: str, name: str) -> int:
    return int(store.server.run("lease/count", store.keys.semaphore(kind, name, "")[:1]))


def already_held(lease: Lease) -> LockableError:
    return LockableError(f"this thread already holds the {lease.kind} {lease.key!r}, which is not reentrant")


class Permit:
    """Used by one thread, for one acquisition."""

    def __init__(self, store: Store, kind: str, name: str, limit: int, seconds: float, renew: bool) -> None:
        token = new_token()
        self._store, self._limit, self._renew = store, limit, renew
        self._keys = store.keys.semaphore(kind, name, token)
        self._entry = f"{token} {limit} {process_name()}"
        self.lease = Lease(kind, name, self._keys[:2], token, seconds)
        self.fence: int | None = None

    def acquire(self, timeout: float, beside: Collection[Permit] = ()) -> bool:
        """``beside`` is what the thread holds already, and so cannot release while it waits."""
        try:
            self.fence = self._wait(timeout, beside)
            if self.fence is not None:
                self._keep()
            elif timeout:
                self.release()  # which also passes on a permit granted at the last moment
        except BaseException:  # such as a soft time limit: the line must not wait a lease for us
            with suppress(LockableError):
                self.release()
            raise
        return self.fence is not None

    def _wait(self, timeout: float, beside: Collection[Permit]) -> int | None:
        server, lease = self._store.server, self.lease
        give_up = monotonic() + timeout
        # A long lease is for the work. A waiter that dies should not hold up the line for that long.
        in_line = min(lease.seconds, self._store.settings.lease)
        lengths = (millis(lease.seconds), millis(in_line) if timeout else 0)
        turn: list[bytes] = []
        while True:
            lease.renewed = monotonic()
            reply = server.run("semaphore/acquire", self._keys, self._entry, *lengths, *turn)
            if not isinstance(reply, list):
                return int(reply) if reply else None
            *turn, next_lapse = reply
            left = give_up - monotonic()
            if left <= 0:
                return None
            if timeout == math.inf and sum(other._keeps_out(self) for other in beside) >= self._limit:
                raise already_held(lease)
            # A release wakes us. A death does not, so look again when someone's lease could have run out.
            woken = block(server, min(left, in_line / 3, next_lapse / 1000), "BLPOP", self._keys.wake)
            # The permit comes with what is left of our time in line. If the renewer can carry on from there, the
            # hand-over needs no further round trip.
            if woken and self._renew and in_line == lease.seconds and monotonic() < lease.renewed + in_line / 2:
                return int(woken[1])

    def _keeps_out(self, waiter: Permit) -> bool:
        """For ever, that is. A permit that is not renewed can be waited out."""
        same = self._store.server is waiter._store.server and self.lease.keys == waiter.lease.keys
        return same and self._renew and self.lease.valid

    def _keep(self) -> None:
        renewer, lease = self._store.renewer, self.lease
        if self._renew:
            renewer.keep(lease)
            renewer.watch(lease, f"The {lease.kind} {lease.key!r}", self._store.settings.long_hold_warning)

    def abandon(self) -> None:
        """Let the lease run out. It does no I/O."""
        self._store.renewer.drop(self.lease)
        self._store.renewer.unwatch(self.lease)

    def release(self) -> bool:
        """Return whether the permit was held to the end."""
        self.abandon()
        return bool(self._store.server.run("semaphore/release", self._keys, self._entry)) and not self.lease.lost

    def extend(self, seconds: float) -> bool:
        lease, asked = self.lease, monotonic()
        if self._renew:  # the renewer counts on a whole lease from its last renewal
            seconds = max(seconds, lease.seconds)
        if lease.lost or not self._store.server.run("lease/renew", lease.keys, lease.token, millis(seconds)):
            return False
        if not self._renew:
            lease.renewed = asked + seconds - lease.seconds
        return True

    def held(self) -> bool:
        return not self.lease.lost and self._store.holds(self.lease)

    def report_if_overrun(self) -> None:
        """For when Redis cannot say. A frozen process can get here before its renewer wakes."""
        if not self.lease.valid:
            self.report_lost()

    def report_lost(self) -> None:
        self.abandon()
        self._store.renewer.report_lost(self.lease)
