"""Notices when the worker's loop hangs, as our threads would go on renewing its leases and hold up other workers."""

from __future__ import annotations

from time import monotonic

from celery_lockable.compat import shutdown
from celery_lockable.worker.dispatcher import Dispatcher
from celery_lockable.worker.worker import Worker

#: Added to the lease, so that a loop that is waiting out one socket timeout is not taken for hung.
_ALLOWANCE = 5


class Watchdog:
    """Watches the loop from the clock's thread. While the loop hangs, it tells each delivery so."""

    def __init__(self, worker: Worker, dispatcher: Dispatcher) -> None:
        self._worker, self._dispatcher, self._alive_at = worker, dispatcher, monotonic()
        self.is_hung = self._is_suspect = False

    def note_life(self) -> None:
        self._alive_at = monotonic()

    def watch(self) -> None:
        """Look at the loop now, and from then on twice a second, in the clock's thread.

        A cold shutdown counts at once: Celery joins the pool inside its signal handler, for up to half a minute.
        """
        self._worker.loop.clock.call_later(0.5, self.watch)
        if self._worker.pool.is_blocking_the_loop():
            self.note_life()
        is_silent = monotonic() > self._alive_at + self._worker.settings.lease + _ALLOWANCE
        was_suspect, self._is_suspect = self._is_suspect, is_silent or shutdown.is_cold()
        self.is_hung = self._is_suspect and was_suspect  # a process that was frozen looks hung once
        if self.is_hung:
            for delivery in list(self._dispatcher.deliveries):
                delivery.loop_hung()
        self._dispatcher.taker.send_old_reports()
