"""The options that answer a second call: debounce it, let it replace the first, or let it join the first."""

from __future__ import annotations

from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend

from celery_lockable import values
from celery_lockable.calls.options import DEBOUNCE_WITH_A_LOCK, CallOptions, replace_mode
from celery_lockable.errors import ConfigurationError
from celery_lockable.model.header import LATER_CALL_OPTIONS, Header
from celery_lockable.model.second_calls import Circumstances, Debounce, Replace


class AllOptions(CallOptions):
    """A call's options, including ``debounce_period``, ``concurrency_replace`` and ``on_locked="join"``."""

    @property
    def answers_second_calls(self) -> bool:
        """Whether the call may debounce, replace or join. This quick test spares other calls the full checks."""
        own = self._class and (self._call_or_class("debounce_period"), self._call_or_class("concurrency_replace"))
        return (
            self.on_locked == "join" or own not in (None, (None, None)) or not LATER_CALL_OPTIONS.isdisjoint(self.given)
        )

    def answer_second_calls(self, header: Header, call: Circumstances) -> None:
        """Add debounce, replace and join to a first attempt's header, which must have its lock and lane already."""
        header.debounce, header.replaces = self._debounce(header, call), self._replace(header, call)
        header.joins = self.on_locked == "join" and self._may_join(header, call)

    def _debounce(self, header: Header, call: Circumstances) -> Debounce | None:
        given = self.given["debounce_period"] if "debounce_period" in self.given else self._computed("debounce_period")
        if given is None:
            if alone := {"debounce_key", "debounce_max_wait"} & self.given.keys():
                raise ConfigurationError(f"{' and '.join(sorted(alone))} alone debounces nothing: pass debounce_period")
            return None
        if not (period := values.seconds(given, "debounce_period")):
            return None
        if header.lock:
            raise ConfigurationError(DEBOUNCE_WITH_A_LOCK)
        if queue := call.serial_queue():
            raise ConfigurationError(
                f"debounce_period cannot go with the serial queue {queue!r}; use a concurrency_key"
            )
        if call.is_in_a_workflow:
            return None
        if call.is_delayed:
            raise ConfigurationError("debounce_period cannot go with a countdown or an eta, as it sets the time itself")
        most = self._call_or_class("debounce_max_wait")
        max_wait = values.MAX_SECONDS if most is None else values.seconds(most, "debounce_max_wait")
        return Debounce(self.key("debounce_key") or self.default_key("debounce_key"), period, max_wait)

    def _replace(self, header: Header, call: Circumstances) -> Replace | None:
        if (given := self._call_or_class("concurrency_replace")) is None:
            return None
        lane = header.lane
        if lane is None:
            if callable(self._call_or_class("concurrency_key")) and "concurrency_replace" not in self.given:
                return None  # the method gives this call no key
            raise ConfigurationError("concurrency_replace needs a concurrency_key")
        return Replace(replace_mode(given, lane.limit), call.group, call.parent)

    def _may_join(self, header: Header, call: Circumstances) -> bool:
        if header.lock is None and values.flag(self.given.get("lock_bypass", False), "lock_bypass"):
            return False
        if header.lock is None or header.lock.mode == "period":
            raise ConfigurationError("on_locked='join' needs lock_until='started' or 'finished'")
        if self._task is not None and self._class is None:
            raise ConfigurationError(f"on_locked='join' needs a LockableTask, which {self._name} is not")
        if queue := call.serial_queue():
            raise ConfigurationError(f"on_locked='join' cannot go with the serial queue {queue!r}")
        if call.is_eager:
            return False
        backend = call.backend()
        if isinstance(backend, (DisabledBackend, RPCBackend)):
            has = "there is none" if isinstance(backend, DisabledBackend) else "only the caller can read rpc://"
            raise ConfigurationError(f"on_locked='join' needs a result_backend that every worker can read, and {has}")
        if call.ignores_result:
            raise ConfigurationError("on_locked='join' needs stored results, so it cannot go with ignore_result")
        return True
