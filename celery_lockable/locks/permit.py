"""One permit, from joining the line to the release. Threads and asyncio share this code: see ``waiting``."""

from __future__ import annotations

import math
from asyncio import CancelledError
from collections.abc import Callable, Iterable
from time import monotonic

from celery_lockable.compat.apps import current_call
from celery_lockable.errors import LockableError, LockLost
from celery_lockable.locks.semaphores import InLine, PermitRequest, Wanted
from celery_lockable.locks.waiting import Waiter
from celery_lockable.store import Store


class Permit:
    """One owner's place in a lock or a semaphore, for one acquisition."""

    #: Whether a worker holds it for the running task. The worker then renews and releases it.
    is_the_workers = False
    #: The renewer asks this before each renewal, if the owner can end without telling us.
    owner_is_alive: Callable[[], bool] | None = None

    def __init__(self, store: Store, wanted: Wanted, token: str, seconds: float, renew: bool, reentrant: bool) -> None:
        self.store, self.wanted, self._renew, self.reentrant = store, wanted, renew, reentrant
        self._request = PermitRequest(store, wanted, token, seconds, current_call())
        self.lease = self._request.lease
        self.fence: int | None = None
        #: How often its owner has acquired it and not yet released it.
        self.depth = 1

    @property
    def is_valid(self) -> bool:
        """Whether the permit still holds, without asking Redis. A pool process assumes its worker's renewals."""
        return not self.lease.lost if self.is_the_workers else self.lease.valid

    async def acquire(self, waiter: Waiter, timeout: float, beside: Iterable[Permit]) -> bool:
        """Try for up to ``timeout`` seconds to get the permit, and return whether it came.

        ``beside`` is what the owner holds already, and so cannot release while it waits.
        """
        try:
            if timeout:
                self.fence = await self._wait(waiter, timeout, beside)
            else:
                self.fence = await waiter.run(self.store, self._request.take_if_free())
            if self.fence is not None:
                self._keep()
            elif timeout:
                await self.release(waiter)  # which also passes on a permit granted at the last moment
        except GeneratorExit:  # the task is being destroyed and cannot wait, so its turn lapses
            raise
        except BaseException:  # such as a soft time limit or a cancellation: the line must not wait a lease for us
            self.abandon()
            await waiter.clean_up(self.store, self._request.give_up())
            raise
        return self.fence is not None

    async def _wait(self, waiter: Waiter, timeout: float, beside: Iterable[Permit]) -> int | None:
        """Wait in line for the permit. Return its fence, or None after ``timeout``."""
        store, lease = self.store, self.lease
        give_up = monotonic() + timeout
        # A long lease is for the work. A waiter that dies should not hold up the line for that long.
        in_line = min(lease.seconds, store.settings.lease)
        turn = None
        while True:
            lease.renewed = monotonic()
            answer = await waiter.run(store, self._request.take_or_wait(in_line, turn))
            if not isinstance(answer, InLine):
                return answer
            turn, left = answer.turn, give_up - monotonic()
            if left <= 0:
                return None
            if timeout == math.inf:
                self._refuse_to_wait_for_itself(waiter, beside)
            # A release wakes us. A death does not, so look again when someone's lease could have run out.
            woken = await waiter.wait(store, self._request, turn, min(left, in_line / 3, answer.next_lapse))
            # The permit comes with what is left of our time in line. If the renewer can carry on from there, the
            # hand-over needs no further round trip, except to make sure that Redis's replica has it.
            can_carry_on = self._renew and in_line == lease.seconds and monotonic() < lease.renewed + in_line / 2
            if woken and can_carry_on and not store.server.has_shown_a_replica(lease.keys[0]):
                return self._request.handed_over(woken)

    def _refuse_to_wait_for_itself(self, waiter: Waiter, held: Iterable[Permit]) -> None:
        """Raise if the owner's own permits would block it for ever. One that is not renewed can be waited out."""
        own = [other for other in held if other.lease.keys == self.lease.keys and other._renew and other.is_valid]
        own = [other for other in own if other.store.server.is_same_as(self.store.server)]
        # A reader waits only behind a writer, who in turn waits for the reader's first permit.
        if len(own) >= (1 if self.wanted.kind.is_side else self.wanted.limit):
            raise own[0].already_held(waiter.owner, self.wanted)

    def already_held(self, owner: str, wanted: Wanted) -> LockableError:
        """The error for an owner that asks for ``wanted`` while it holds this permit."""
        held = f"this {owner} already holds the {self.lease.kind} {self.lease.key!r}"
        if self.is_the_workers:
            held += " through its task's run_limits"
        if wanted.kind is not self.wanted.kind:
            return LockableError(f"{held}, so it cannot take the {wanted.kind.noun}; release the one first")
        return LockableError(f"{held}, which is not reentrant")

    def _keep(self) -> None:
        renewer, lease = self.store.renewer, self.lease
        if self._renew:
            renewer.keep(lease, self.owner_is_alive)
            renewer.watch(lease, f"The {lease.kind} {lease.key!r}", self.store.settings.long_hold_warning)

    def abandon(self) -> None:
        """Stop renewing the lease, so that it runs out. This does no I/O."""
        if not self.is_the_workers:
            self.store.renewer.drop(self.lease)
            self.store.renewer.unwatch(self.lease)

    async def release(self, waiter: Waiter) -> bool:
        """Give the permit back, and return whether it was held to the end."""
        self.abandon()
        try:
            return await waiter.run(self.store, self._request.give_up()) and not self.lease.lost
        except CancelledError:  # the release is on its way, and should be over when the task is
            await waiter.clean_up(self.store, self._request.give_up())
            raise

    async def extend(self, waiter: Waiter, seconds: float) -> bool:
        lease, asked = self.lease, monotonic()
        if self._renew:  # the renewer counts on a whole lease from its last renewal
            seconds = max(seconds, lease.seconds)
        if lease.lost or not await waiter.run(self.store, self._request.extend(seconds)):
            return False
        if not self._renew:
            lease.renewed = asked + seconds - lease.seconds
        return True

    async def is_held(self, waiter: Waiter) -> bool:
        return not self.lease.lost and await waiter.run(self.store, self._request.is_held())

    def report_lost(self) -> LockLost:
        """Log and signal the loss, and return the error to raise."""
        self.abandon()
        self.store.renewer.report_lost(self.lease)
        return LockLost(
            f"the {self.lease.kind} {self.lease.key!r} was lost while it was held: its lease of "
            f"{self.lease.seconds:g} s ran out, or Redis forgot it. Another holder may have run meanwhile."
        )
