"""Our threads renew leases even while the worker's loop hangs. That must not hold up other workers."""

from __future__ import annotations

from time import monotonic

from celery.concurrency.solo import TaskPool as SoloPool
from celery.worker import state

from celery_lockable.compat import shutdown
from celery_lockable.store import native
from celery_lockable.worker.dispatcher import Gate

#: Added to the lease, so that a loop that is waiting out one socket timeout is not taken for hung.
_ALLOWANCE = 5


def watch(gate: Gate) -> None:
    """A cold shutdown counts at once: Celery joins the pool inside its signal handler, for up to half a minute."""
    pool, suspect = gate.consumer.pool, False
    tasks_block_the_loop = isinstance(pool, SoloPool) or pool.is_green
    excused_at = 0.0
    while not gate.loop.closed:
        native.sleep(0.5)
        if tasks_block_the_loop and state.active_requests:
            excused_at = monotonic()
        silent = monotonic() > max(gate.swept_at, excused_at) + gate.settings.lease + _ALLOWANCE
        was_suspect, suspect = suspect, silent or shutdown.is_cold()
        gate.hung = suspect and was_suspect  # twice, as the whole process may just have thawed
        if gate.hung:
            for delivery in list(gate.deliveries):
                delivery.let_lapse()
