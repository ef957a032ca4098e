"""The options that answer a second call: debounce it, batch it, let it replace the first, or let it join that."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend

from celery_lockable import values
from celery_lockable.calls.options import CallOptions, replace_mode
from celery_lockable.errors import ConfigurationError
from celery_lockable.model.header import LATER_CALL_OPTIONS, Header
from celery_lockable.model.second_calls import Circumstances, Debounce, Replace
from celery_lockable.scheduler.batches import Batch, batch_arg_of, batch_for
from celery_lockable.scheduler.debounce import debounce_for


class AllOptions(CallOptions):
    """A call's options, with ``debounce_period``, ``batch_arg``, ``concurrency_replace`` and ``on_locked="join"``."""

    @property
    def answers_second_calls(self) -> bool:
        """Whether the call may debounce, replace or join. This quick test spares other calls the full checks."""
        own = self._class and (self._call_or_class("debounce_period"), self._call_or_class("concurrency_replace"))
        may_join = self.on_locked == "join" or self.locks_until_success
        return may_join or own not in (None, (None, None)) or not LATER_CALL_OPTIONS.isdisjoint(self.given)

    def answer_second_calls(self, header: Header, call: Circumstances) -> None:
        """Add debounce, replace and join to a first attempt's header, which must have its lock and lane already."""
        header.debounce, header.replaces = self._debounce(header, call), self._replace(header, call)
        header.joins = self.on_locked == "join" and self._may_join(header, call)
        if header.lock and header.lock.keeps and self.on_locked != "raise":
            with suppress(ConfigurationError):  # without stored results, say, a duplicate is skipped as usual
                header.joins = self._may_join(header, call)

    def check_items(self) -> int | str | None:
        """Refuse a ``batch_arg`` that is no list. Return its place among the arguments, or None if it has none."""
        if (name := batch_arg_of(self._class)) is None:
            return None
        place = self._parameters.place_of(name, self._args, self._kwargs)
        if place is not None and not isinstance(items := self._argument_at(place), (list, tuple)):
            raise ConfigurationError(
                f"{self.name}: {name!r} is its batch_arg, so it must be a list, not a {type(items).__name__}; "
                "put a single item in brackets"
            )
        return place

    def batch(self, header: Header, place: int | str, call: Circumstances) -> Batch | None:
        """Return the batch that the call adds to, or None if it runs alone. Its items are at ``place``."""
        assert self._class
        return batch_for(self._class, header, call, len(self._argument_at(place)), self._batch_key)

    def _batch_key(self, batch_arg: str) -> str:
        try:
            return self.default_key("batch_key", ignore=[batch_arg])
        except ConfigurationError:
            return f"{self.name}:{self._parameters.pickled_digest(self._args, self._kwargs, batch_arg)}"

    def _argument_at(self, place: int | str) -> Any:
        return self._args[place] if isinstance(place, int) else self._kwargs[place]

    def _debounce(self, header: Header, call: Circumstances) -> Debounce | None:
        given = self.given["debounce_period"] if "debounce_period" in self.given else self._computed("debounce_period")
        if given is None:
            if alone := {"debounce_key", "debounce_max_wait"} & self.given.keys():
                raise ConfigurationError(f"{' and '.join(sorted(alone))} alone debounces nothing: pass debounce_period")
            return None
        most = self._call_or_class("debounce_max_wait")
        return debounce_for(
            header, call, given, most, lambda: self.key("debounce_key") or self.default_key("debounce_key")
        )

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
            raise ConfigurationError(f"on_locked='join' needs a LockableTask, which {self.name} is not")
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
