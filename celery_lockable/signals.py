"""Celery-style signals. Receivers take ``**kwargs``; their exceptions are logged, not raised."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial

from celery.utils import dispatch

__all__ = [
    "call_batched",
    "call_debounced",
    "call_joined",
    "call_kept",
    "call_parked",
    "call_rejected",
    "call_replaced",
    "call_skipped",
    "lane_lost",
    "lane_paused",
    "lease_lost",
    "owner_changed",
    "run_ended",
    "run_started",
]

#: How the current thread calls receivers, if it is one of ours. Any other thread calls them directly.
call_receivers: ContextVar[Callable[[Callable[[], object]], None]] = ContextVar("celery_lockable_receivers")


class Signal(dispatch.Signal):  # type: ignore[misc]
    """A Celery signal that, in our own threads, calls its receivers through ``call_receivers``."""

    def send(self, sender: object, **named: object) -> object:
        if self.receivers and (call := call_receivers.get(None)):
            return call(partial(super().send, sender, **named))
        return super().send(sender, **named)


#: A call met a held lock and was not run. The sender is the task's name.
call_rejected = Signal(name="call_rejected", providing_args={"conflict"})

#: A rejected call was also recorded as failed on its own id. The sender is the task's name.
call_skipped = Signal(name="call_skipped", providing_args={"conflict", "task_id"})

#: A call has to wait in its lane, or for a run limit. The sender is the task's name.
call_parked = Signal(name="call_parked", providing_args={"key", "task_id"})

#: A call has taken the place of its burst's earlier call, and put off the run. The sender is the task's name.
call_debounced = Signal(name="call_debounced", providing_args={"key", "task_id"})

#: A call has added its items to the batch that an earlier call began. The sender is the task's name.
call_batched = Signal(name="call_batched", providing_args={"key", "task_id"})

#: A failed call has been kept, so that it can be replayed. The sender is the task's name.
call_kept = Signal(name="call_kept", providing_args={"key", "task_id"})

#: A failed call has paused its lane. The sender is the task's name.
lane_paused = Signal(name="lane_paused", providing_args={"key", "task_id"})

#: A call has been recorded as revoked, as a newer one took its place. The sender is the older call's task's name.
call_replaced = Signal(name="call_replaced", providing_args={"key", "task_id"})

#: A duplicate now waits for the result of ``holder_id``, which holds its lock. The sender is the task's name.
call_joined = Signal(name="call_joined", providing_args={"key", "task_id", "holder_id"})

#: A worker met a call that Redis has forgotten, so others may be lost. The sender is the task's name.
lane_lost = Signal(name="lane_lost", providing_args={"key"})

#: A lease ran out, or Redis forgot it. Sent from a background thread. The sender is the kind of lease.
lease_lost = Signal(name="lease_lost", providing_args={"key"})

#: This worker took or gave up a serial queue. Sent from a background thread. The sender is the queue's name.
owner_changed = Signal(name="owner_changed", providing_args={"hostname", "owned"})

#: A guarded body is about to start. ``waited`` is the seconds since its call or ETA. The sender is the task's name.
run_started = Signal(name="run_started", providing_args={"task_id", "waited"})

#: A guarded body has stopped, however it ended, after ``seconds``. The sender is the task's name.
run_ended = Signal(name="run_ended", providing_args={"task_id", "waited", "seconds"})
