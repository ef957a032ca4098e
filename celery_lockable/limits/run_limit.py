"""What a call's run limits share, in a worker: its turn in their lines, and sleeping until that turn comes."""

from __future__ import annotations

from collections.abc import Hashable

from celery_lockable.limits.protocol import Received
from celery_lockable.limits.sleepers import Sleepers, TakeHere
from celery_lockable.model.run_limits import RunLimit, Turn
from celery_lockable.model.verdicts import GRANTED, Ending, Room, Verdict, Wait
from celery_lockable.store.call_lines import CallLine, Waiter
from celery_lockable.store.lanes import Lane, lane_and_token

#: A wait of up to this many seconds is spent in the worker. A call that cannot leave the worker asks this often.
SHORT_WAIT = 0.5
#: After this many refusals by changing limits, a call keeps what it has got while it waits for the rest.
_REFUSALS_TO_INSIST = 3


class Attempt:
    """One delivery's tries to get all of its run limits."""

    def __init__(self, received: Received, turn: Turn, sleepers: Sleepers, take_next: TakeHere) -> None:
        self.received, self.turn, self.sleepers, self.take_next = received, turn, sleepers, take_next
        header = received.header
        self._name = header.lane.call if header.lane else received.delivery_id
        #: The limits before this position are kept for the call, for ``keep_for`` seconds, if its start is undone.
        self.keep_before, self.keep_for = 0, 0.0

    @property
    def waiter(self) -> Waiter:
        return Waiter(self._name, self.turn.since, self.received.header.task, self.received.header.id)

    @property
    def is_insistent(self) -> bool:
        return self.turn.refusals >= _REFUSALS_TO_INSIST


class InLine:
    """The part of a ``Limit`` that every kind of run limit has."""

    # Before the task lock and the lane, so that a call which has to wait is never shown as running.
    arrival_order = start_order = 5
    time_limit: float | None = None
    line: Hashable = None

    def __init__(self, attempt: Attempt, limit: RunLimit, calls: CallLine, token: str = "") -> None:
        """``token`` is that of the permit which the call will hold, if the limit has permits."""
        self._attempt, self._limit, self._calls, self._token = attempt, limit, calls, token
        self._position = attempt.received.header.limits.index(limit)
        #: Whether Redis may have a place, a reservation or a permit for this call.
        self._is_known = attempt.turn.waits_for == limit.id or attempt.is_insistent
        self._was_asked = False
        self._sleeps_in: str | None = None

    async def on_receive(self) -> Verdict:
        return GRANTED

    async def park(self, wait: Wait, room: Room) -> None:
        return None

    async def release(self, ending: Ending) -> None:
        if self._sleeps_in:
            await self._sleep(self._sleeps_in)
        elif ending is Ending.PARKED and self._kept_for:
            pass
        elif self._is_known and (ending is not Ending.DIED or self._was_asked):  # an old copy must change nothing
            await self._leave(take_here=self._attempt.take_next if ending is Ending.DONE else None)

    @property
    def _kept_for(self) -> float:
        return self._attempt.keep_for if self._position < self._attempt.keep_before else 0

    def _begin_to_ask(self) -> None:
        self._is_known = self._was_asked = True
        self._attempt.keep_before = 0

    def _wait(self, seconds: float, *, is_long: bool, may_insist: bool = True) -> Wait:
        """This limit refuses the call, which is now in its line."""
        attempt, lease = self._attempt, self._calls.store.settings.lease
        if attempt.turn.waits_for != self._limit.id:
            attempt.turn.waits_for, attempt.turn.refusals = self._limit.id, attempt.turn.refusals + 1
        if not is_long or (attempt.is_insistent and may_insist):
            attempt.keep_before, attempt.keep_for = self._position, lease if is_long else 2 * SHORT_WAIT
        # The call sleeps for a lease at most, in case this worker dies before it tells the line how to wake it.
        # A call that keeps other limits meanwhile wakes sooner, to renew them.
        room = Room("", lease / 3 if attempt.keep_before else lease, self._note_slot, holds_up_others=True)
        return Wait(min(seconds, SHORT_WAIT), f"the {self._limit}", room if is_long else None)

    def _note_slot(self, slot: str | None) -> None:
        self._sleeps_in = slot

    async def _sleep(self, slot: str) -> None:
        """Each step leaves something that will wake the call, in case this worker dies before the next."""
        store = self._calls.store
        await self._attempt.sleepers.follow_up(self._calls, await self._calls.sleep(self._attempt.waiter, slot))
        if not self._attempt.keep_before:
            name, ticket = lane_and_token(slot)
            await Lane(store, name).doze(ticket, store.settings.queued_period)

    async def _leave(self, keep: float = 0, take_here: TakeHere | None = None) -> None:
        outcome = await self._calls.leave(self._attempt.waiter.name, self._token, keep)
        self._is_known = bool(keep)
        await self._attempt.sleepers.follow_up(self._calls, outcome, take_here)
