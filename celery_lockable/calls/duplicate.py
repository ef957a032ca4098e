"""The result that a duplicate gets: its holder's, which may be ignored, may have expired, or may never come."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from time import monotonic
from typing import Any

from celery import exceptions, states
from celery.result import AsyncResult, EagerResult

from celery_lockable.compat.types import App, Task
from celery_lockable.errors import LockableError, TaskLocked
from celery_lockable.model.header import LockPart
from celery_lockable.outcome import unpack_result
from celery_lockable.scheduler import Scheduler
from celery_lockable.store import Store
from celery_lockable.task_locks.claims import Holder, TaskLock, claims_of, find_lock, is_replaced
from celery_lockable.task_locks.success import no_result_error

_IGNORED, _STORED = "-ignored", "-stored"

#: A result with fewer seconds than this to live is fetched at once, as it could be gone when the caller asks for it.
_NEARLY_GONE = 5


def ticket_suffix(task: Task | None, options: Mapping[str, object]) -> str:
    """The suffix for a lock's ticket that tells duplicates that the call overrides its task's ``ignore_result``."""
    ignored = options.get("ignore_result")
    if ignored is None or bool(ignored) == bool(getattr(task, "ignore_result", False)):
        return ""
    return _IGNORED if ignored else _STORED


def holders_result(app: App, store: Store, result: AsyncResult, lock: LockPart, holder: Holder) -> AsyncResult:
    """Make the result that a duplicate's caller gets, from ``result``, a new AsyncResult with the holder's id."""
    task = app.tasks.get(holder.task_name)
    by_default = getattr(task, "ignore_result", False)
    result.ignored = holder.ticket.endswith(_IGNORED) or (bool(by_default) and not holder.ticket.endswith(_STORED))
    _take_value(result, holder)
    if not result.ignored and holder.result_ttl is not None and holder.result_ttl < _NEARLY_GONE:
        with suppress(Exception):  # the call does not need the backend; `get` will report its trouble
            if result.state == states.PENDING:  # else `result` has kept what it fetched
                return EagerResult(holder.task_id, TaskLocked(lock.key, holder.task_id), states.FAILURE)
    result.__class__ = _watching(result.__class__)
    result.holder_watch = HolderWatch(store, lock, holder, acks_late=bool(task and task.acks_late))
    return result


def _take_value(result: AsyncResult, holder: Holder | None) -> None:
    """Give ``result`` the value that the mark of a success has, as the result backend may lack it."""
    if holder and holder.value:
        with suppress(Exception):  # this process may not accept that serializer
            value = unpack_result(result.backend, holder.value)
            result._cache = {"task_id": holder.task_id, "status": states.SUCCESS, "result": value, "traceback": None}


class HolderWatch:
    """Follows a holder in Redis, to learn whether a result can still come.

    A holder that Redis no longer knows may be dead, or may wait in the broker. Its last known state tells which.
    """

    def __init__(self, store: Store, lock: LockPart, holder: Holder, *, acks_late: bool) -> None:
        self._store, self._id, self._mode, self._acks_late = store, holder.task_id, holder.mode, acks_late
        self._key, self._may_be_marked, self._has_succeeded = lock.key, bool(lock.keeps), holder.state == "succeeded"
        #: The seconds between looks. A dead worker's claim stays for long enough to be seen in its last state.
        self.interval = min(store.settings.lease / 3, 1)
        #: Whether the broker would still deliver the call if its claim were to vanish now.
        self._would_return = acks_late and holder.state != "sending"
        self._is_being_sent = holder.state == "sending"
        #: From about this time on, a claim that we have not seen again may simply have lapsed in the broker.
        self._may_lapse_at = math.inf
        if holder.state in ("queued", "period"):
            self._may_lapse_at = monotonic() + holder.ttl - store.settings.lease

    @property
    def error(self) -> LockableError:
        """What ``get`` raises once the holder is gone."""
        return no_result_error(self._key, self._id) if self._has_succeeded else TaskLocked(self._key, self._id)

    def find_success(self) -> Holder | None:
        """Return the mark of the holder's success, if it has one by now."""
        with suppress(LockableError):
            mark = self._store.run(TaskLock(self._store, self._key).success()) if self._may_be_marked else None
            if mark and mark.task_id == self._id:
                self._has_succeeded = True
                return mark
        return None

    def is_gone(self, result_state: str) -> bool:
        """Whether the holder has left Redis, and the broker will not deliver it again."""
        if result_state == states.RETRY and self._mode != "finished":  # no claim follows such a retry in the broker
            return False
        with suppress(LockableError):
            if self._is_in_redis():
                return False
            return self._has_succeeded or not (self._would_return or monotonic() > self._may_lapse_at)
        return False

    def _is_in_redis(self) -> bool:
        """Whether Redis still knows the holder. Also note whether the broker would deliver the holder again."""
        store = self._store
        if lock := store.run(find_lock(store, self._id)):
            found = {claim["state"] for claim in claims_of(store, lock, self._id)}
            found.discard("succeeded")  # the mark outlasts its call
            # A period's claim stays whatever becomes of its call. It shows only that the call was published.
            if found - {"period"} or (found and self._is_being_sent):
                self._note(found)
            # A holder with no claim is in the broker, unlocked or in its period. But on a Cluster it may be dead, as
            # the index outlasts a death there.
            if found or lock.mode == "period" or not store.server.is_cluster:
                return True
        if store.run(is_replaced(store, self._id)):
            self._would_return = True
        return bool(store.run(Scheduler(store).known_ids([self._id])))

    def _note(self, claim_states: set[str]) -> None:
        unacknowledged = {"period", "queued", "held"} | ({"running", "finishing"} if self._acks_late else set())
        self._would_return, self._is_being_sent = claim_states <= unacknowledged, "sending" in claim_states
        self._may_lapse_at = math.inf


@lru_cache(maxsize=64)
def _watching(base: Any) -> type:
    """The task's own class of result, with a ``get`` that does not wait for a holder that is gone."""

    class DuplicateResult(base):  # type: ignore[misc]
        """A holder's result, whose ``get`` fails with TaskLocked once the holder is gone."""

        holder_watch: HolderWatch | None = None  # a copy has none

        def get(self, timeout: float | None = None, propagate: bool = True, *args: object, **options: object) -> object:
            deadline = monotonic() + timeout if timeout else math.inf
            while (watch := self.holder_watch) and deadline - monotonic() > watch.interval and not self._cache:
                with suppress(exceptions.TimeoutError):  # if the task itself raised that, it is raised again below
                    return super().get(watch.interval, propagate, *args, **options)
                _take_value(self, watch.find_success())
                if watch.is_gone(self.state) and not self.ready():  # a claim outlasts the storing of its result
                    if propagate:
                        raise watch.error
                    return watch.error
            return super().get(timeout and max(deadline - monotonic(), 0.001), propagate, *args, **options)

        wait = get

    return DuplicateResult
