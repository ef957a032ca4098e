"""While Redis is down, guarded work waits here in order, and the worker's other tasks go on."""

from __future__ import annotations

import logging
from collections import deque
from contextlib import suppress
from time import monotonic, sleep
from typing import Any

from celery_lockable import runtime
from celery_lockable.errors import LockableError, RedisUnavailable
from celery_lockable.store import native
from celery_lockable.store.server import describe
from celery_lockable.worker.loop import Loop, Step

logger = logging.getLogger(__name__)

_PROBE_SECONDS = 0.2


class OutageQueue:
    """Use it from the loop. A step is run again from its start, so it must be safe to repeat."""

    def __init__(self, app: Any, loop: Loop) -> None:
        self._app, self._loop = app, loop
        self._waiting: deque[Step] = deque()
        self.down = self._probing = self._started = False

    def run(self, step: Step) -> bool:
        """Return whether the step ran now."""
        if not self.down:
            try:
                step()
                return True
            except RedisUnavailable as error:
                self.trip(error)
        self._waiting.append(step)
        return False

    def trip(self, error: BaseException) -> None:
        if not self.down:
            self.down = self._probing = True
            logger.warning("Guarded tasks wait until Redis is back. %s", describe(error))
        if not self._started:
            self._started = True
            native.start_thread(self._probe)

    def finish(self, seconds: float) -> None:
        """Before the worker exits. A call whose end Redis never hears of would be taken for interrupted."""
        deadline = monotonic() + seconds
        while not self._run_waiting() and monotonic() < deadline:
            sleep(_PROBE_SECONDS)

    def _probe(self) -> None:
        """In a thread, as each try can take a whole timeout. It stays: under gevent each new one would leak a hub."""
        while True:
            native.sleep(_PROBE_SECONDS)
            if self._loop.closed:
                return
            if self._probing:
                with suppress(LockableError):
                    store = runtime.store_for(self._app)
                    store.server.count_keys([store.keys.serial.leases])
                    self._probing = False
                    self._loop.post(self._resume)

    def _resume(self) -> None:
        if self._run_waiting():
            self.down = False
            logger.info("Redis is back; guarded tasks go on")
        else:
            self._probing = True

    def _run_waiting(self) -> bool:
        with self._loop.mutex:
            while self._waiting:
                try:
                    self._waiting[0]()
                except RedisUnavailable:
                    return False
                except Exception:
                    logger.exception("celery_lockable met an unexpected error and carries on")
                self._waiting.popleft()
            return True
