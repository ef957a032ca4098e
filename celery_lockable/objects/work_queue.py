"""A light first-in, first-out queue of ids, which loses none when a consumer fails."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple

from celery_lockable import values
from celery_lockable.errors import ConfigurationError, LockableError
from celery_lockable.objects.shared_object import SerializedObject, in_batches
from celery_lockable.store import Store
from celery_lockable.store.blocking import block
from celery_lockable.store.lease import Lease, millis, new_token, process_name

#: The longest that an idle consumer takes to notice ``stop``. A push wakes it at once.
_STOP_CHECK = 0.5

_FINISH_FIRST = "finish the work before returning, for example with asyncio.run"


class Backup(NamedTuple):
    """The ids that one consumer has taken and not finished."""

    consumer: str  # "<host>:<pid>:<token>"
    alive: bool  # whether its handler is still at work
    items: list[Any]


class _Consumer:
    """One call of ``each``. The token keeps it apart from other threads, and from a later process with its pid."""

    def __init__(self, store: Store, queue: str) -> None:
        self.store, self.queue = store, queue
        self.name = f"{process_name()}:{new_token()}"
        self.keys = store.keys.work_queue(queue, self.name)
        self.stopping = False

    def handle_next(self, handler: Callable[[bytes], object]) -> bool:
        """Take the next id under a lease, and pass it to ``handler``. Return False if the queue is empty."""
        server, renewer = self.store.server, self.store.renewer
        lease = Lease("work queue", self.queue, (self.keys.leases,), self.name, self.store.settings.lease)
        item = server.run("work_queue/take", self.keys, self.name, millis(lease.seconds))
        if item is None:
            return False
        try:
            renewer.keep(lease)
            if inspect.iscoroutine(result := handler(item)):  # as from a lambda around an async function
                result.close()
                raise ConfigurationError(f"handler returned a coroutine, which has not run; {_FINISH_FIRST}")
        except BaseException:
            self._let_go(lease)
            with suppress(LockableError):  # then the lease runs out by itself
                server.execute(("ZREM", self.keys.leases, self.name))
            raise
        self._let_go(lease)
        server.run("work_queue/done", self.keys, self.name)
        return True

    def _let_go(self, lease: Lease) -> None:
        self.store.renewer.drop(lease)
        if not lease.valid:  # a frozen process can get here before its renewer wakes
            self.store.renewer.report_lost(lease)

    def wait(self, seconds: float) -> None:
        """Wait until the queue has an id. BLMOVE puts the id back where it was, so a lost reply loses nothing."""
        block(self.store.server, seconds, "BLMOVE", self.keys.items, self.keys.items, "LEFT", "LEFT")


_consumers: set[_Consumer] = set()


class WorkQueue(SerializedObject):
    """A queue of ids, each handled at least once. ``expire`` and ``clear`` concern the waiting ids, not the backups."""

    @property
    def key(self) -> str:
        return self._store.keys.work_queue(self.name).items

    def __len__(self) -> int:
        return int(self._read("llen"))

    def push(self, *ids: object) -> None:
        if any(isinstance(item, (list, set, frozenset, range)) for item in ids):
            raise ConfigurationError(
                "push takes each id as an argument: write push(*ids), or give a tuple for one id of several parts"
            )
        self._write(*in_batches("RPUSH", [self._codec.dump(item) for item in ids]))

    def items(self) -> list[Any]:
        """The waiting ids, the next one first."""
        return [self._codec.load(item) for item in self._ranked("lrange")]

    def each(self, handler: Callable[[Any], object], *, timeout: values.Duration | None = None) -> int:
        """Call ``handler`` with each id, and return how many it handled.

        It waits for more until it is stopped, or has been idle for ``timeout``; 0 returns once the queue is empty.
        If the handler raises, the id stays in this consumer's backup and the exception reaches the caller.
        """
        values.check_runs_when_called(handler, "handler", _FINISH_FIRST)
        patience = math.inf if timeout is None else values.seconds(timeout, "timeout")
        consumer, handled, give_up = _Consumer(self._store, self.name), 0, monotonic() + patience
        _consumers.add(consumer)
        try:
            while not consumer.stopping:
                if consumer.handle_next(lambda item: handler(self._codec.load(item))):
                    handled, give_up = handled + 1, monotonic() + patience
                elif (left := give_up - monotonic()) > 0:
                    consumer.wait(min(left, _STOP_CHECK))
                else:
                    break
        finally:
            _consumers.discard(consumer)
        return handled

    def stop(self) -> None:
        """End this process's running ``each`` calls on this queue, once their handlers return."""
        queue = (self._store.server, self.key)
        for consumer in list(_consumers):
            if (consumer.store.server, consumer.keys.items) == queue:
                consumer.stopping = True

    @staticmethod
    def stop_all() -> None:
        """Do as :meth:`stop` does, for every queue."""
        for consumer in list(_consumers):
            consumer.stopping = True

    def backups(self) -> list[Backup]:
        """The ids that were taken and not finished, by consumer, the oldest first."""
        store, backups = self._store, self._backup_keys()
        keys = (store.keys.work_queue(self.name).leases, *backups.values())
        return [
            Backup(consumer.decode(), bool(alive), [self._codec.load(item) for item in items])
            for consumer, alive, items in store.server.run("work_queue/backups", keys, *backups)
        ]

    def recover(self) -> int:
        """Put the ids of dead or failed consumers back at the front, in their order. Return how many."""
        keys, backups = self._store.keys.work_queue(self.name), self._backup_keys()
        return int(self._run("work_queue/recover", *backups, other_keys=(keys.leases, keys.backups, *backups.values())))

    def _backup_keys(self) -> dict[str, str]:
        """The key of each backup by its consumer, the oldest first. A script must be given each key that it touches."""
        store = self._store
        (consumers,) = store.server.execute(("ZRANGE", store.keys.work_queue(self.name).backups, 0, -1))
        return {name: store.keys.work_queue(self.name, name).backup for name in map(bytes.decode, consumers)}
