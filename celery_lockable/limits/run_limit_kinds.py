"""Makes a message's run limits, each of its kind."""

from __future__ import annotations

from functools import partial
from time import time

from celery_lockable.limits.lane import HandOff
from celery_lockable.limits.permit import PermitLimit
from celery_lockable.limits.protocol import Limit, Received
from celery_lockable.limits.rate import RateTurn
from celery_lockable.limits.run_limit import Attempt
from celery_lockable.limits.sleepers import InBackground, Sleepers
from celery_lockable.model.run_limits import Turn
from celery_lockable.store.lanes import issued_at


def for_message(received: Received, *, hand_off: HandOff, in_background: InBackground) -> list[Limit]:
    header = received.header
    if not header.limits or (header.lane and not header.lane.ticket):  # that one only joins its lane here
        return []
    if header.turn is None:  # a call arrives at its limits when its lane lets it through
        header.turn = Turn(int(((header.lane and issued_at(header.lane.ticket or "")) or time()) * 1e6))
    sleepers = Sleepers(received.app, received.producer, in_background)
    attempt = Attempt(received, header.turn, sleepers, partial(hand_off, received.message))
    return [(RateTurn if limit.rate else PermitLimit)(attempt, limit) for limit in header.limits]
