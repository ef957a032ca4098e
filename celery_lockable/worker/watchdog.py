"""Notices when the worker's loop hangs, as our threads would go on renewing its leases and hold up other workers."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic

from celery_lockable.background.loop import Loop
from celery_lockable.compat import shutdown
from celery_lockable.compat.pool import Pool
from celery_lockable.worker.dispatcher import Dispatcher

#: Added to the lease, so that a loop that is waiting out one socket timeout is not taken for hung.
_ALLOWANCE = 5


class Watchdog:
    """Watches the loop from the clock's thread. While the loop hangs, it tells each delivery so."""

    def __init__(
        self, dispatcher: Dispatcher, pool: Pool, loop: Loop, lease: float, send_reports: Callable[[], object]
    ) -> None:
        self._dispatcher, self._pool, self._loop, self._patience = dispatcher, pool, loop, lease + _ALLOWANCE
        self._send_reports, self._excused_at = send_reports, 0.0
        self.is_hung = self._is_suspect = False

    def watch(self) -> None:
        """Look at the loop now, and from then on twice a second, in the clock's thread.

        A cold shutdown counts at once: Celery joins the pool inside its signal handler, for up to half a minute.
        """
        self._loop.clock.call_later(0.5, self.watch)
        if self._pool.is_blocking_the_loop():
            self._excused_at = monotonic()
        is_silent = monotonic() > max(self._dispatcher.ticked_at, self._excused_at) + self._patience
        was_suspect, self._is_suspect = self._is_suspect, is_silent or shutdown.is_cold()
        self.is_hung = self._is_suspect and was_suspect  # a process that was frozen looks hung once
        if self.is_hung:
            for delivery in list(self._dispatcher.deliveries):
                delivery.loop_hung()
        self._send_reports()
