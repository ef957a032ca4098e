"""What callers and workers do with a call that the scheduler stores.

In the order of a call's life: ``scheduled_sending`` adds it, or else ``arriving`` does, in a worker. ``started`` holds
its limits while it runs, or ``in_place`` on a serial queue. ``chores`` publishes it or records its ending, and
``keeping`` sees to it if it fails.
"""

from __future__ import annotations

from celery_lockable.limits.protocol import Limit, Received
from celery_lockable.scheduled_calls.arriving import AddingLimits, Arriving
from celery_lockable.scheduled_calls.in_place import InPlace


def for_message(received: Received) -> list[Limit]:
    """Return the limit that connects a received message with the scheduler, if the message needs one."""
    header, stored = received.header, received.stored_header
    if received.start:
        has_more_limits = stored and (header.lane, header.limits) != (stored.lane, stored.limits)
        return [AddingLimits(received, stored)] if stored and has_more_limits else []
    if not header.is_scheduled:
        return []
    is_stored = header.call is not None and header.call.ticket is not None
    # Only the scheduler knows whether a lane has room, or whether a batch already has this call's items.
    must_be_added = header.lane is not None or header.items_at is not None
    if received.is_serial and (is_stored or not must_be_added):
        header.call = header.call if is_stored else None
        return [InPlace(received)]
    return [Arriving(received)]
