"""Where a call without a lane waits for a limit. A waiting room is a lane whose first call sleeps until it is woken."""

from __future__ import annotations

from dataclasses import replace

from celery_lockable.errors import LaneFull
from celery_lockable.limits.lane_sending import Sender, join, send_slots
from celery_lockable.limits.protocol import Received
from celery_lockable.model.header import WAITING_ROOM, Header, LanePart
from celery_lockable.model.parked import Parked
from celery_lockable.model.verdicts import Drop, Room, Why
from celery_lockable.store.lanes import Joined, Joining, Lane
from celery_lockable.store.refusals import MessageTooLarge
from celery_lockable.values import MAX_KEY_LENGTH


def room_name(awaited: str) -> str:
    """A long name is cut short to fit a key. Two calls that then share a room only wait in one line."""
    return f"{WAITING_ROOM}{awaited}"[:MAX_KEY_LENGTH]


class WaitingRoom:
    """One delivery's entry. ``dedup_key`` keeps a copy of its message from entering too."""

    def __init__(self, received: Received, name: str, dedup_key: str) -> None:
        self._received, self._dedup_key = received, dedup_key
        self._lane = Lane(received.store, name)

    async def enter(self, header: Header, room: Room | None = None) -> Drop | None:
        """Return None if the call is too large for a lane. With ``room``, it sleeps at once if it is the first."""
        received, lane = self._received, self._lane
        part = LanePart(lane.name, 1, received.delivery_id)
        header = replace(header, lane=part, replaces=None)
        message = Parked.from_delivery(received.message, header)
        sender = Sender(received.app, received.store, received.producer)
        how = Joining(self._dedup_key, received.first_delivery, even_if_full=True)
        try:
            status, slots = await join(sender, header, part, message, how, already_accepted=True)
        except (MessageTooLarge, LaneFull):
            return None
        if status is Joined.ALREADY_FINISHED:
            return Drop(Why.STALE, "a copy of it has been through its waiting room")
        if room and slots and slots[-1].call == part.call:  # it is first, and has only just been told to wait
            first = slots.pop()
            room.on_sleep(await lane.sleep(first.token, first.token, room.seconds))
        await send_slots(received.app, lane, slots, received.producer)
        return Drop(Why.PARKED, f"it waits in the lane {lane.name!r}")

    async def forget_message(self) -> None:
        if self._received.message.acknowledged:
            await self._lane.shorten_dedup_key(self._dedup_key)
