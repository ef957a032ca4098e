"""Remembers which permits each thread, greenlet or asyncio task holds."""

from __future__ import annotations

import asyncio
import inspect
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType

from celery_lockable.locks.permit import Permit
from celery_lockable.locks.semaphores import Wanted
from celery_lockable.per_process import PerProcess
from celery_lockable.store import Store
from celery_lockable.store.lease import Lease

_PRUNE_EVERY = 1024
_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class Holdings(dict[Hashable, Permit]):
    """The permits that one owner has acquired: by the lock object, or for an ``RLock`` by :func:`full_name`."""

    def __init__(self, owner_is_alive: Callable[[], bool] | None = None) -> None:
        self.owner_is_alive = owner_is_alive
        #: What a worker holds for the task that runs here, by :func:`full_name`.
        self.from_worker: dict[Hashable, Permit] = {}

    def add(self, key: Hashable, permit: Permit) -> None:
        if lapsed_one := self.get(key):
            lapsed_one.abandon()
        self[key] = permit
        if len(self) % _PRUNE_EVERY == 0:  # locks that are left to expire must not pile up
            for lapsed in [key for key, permit in self.items() if not permit.is_valid]:
                self.pop(lapsed).abandon()


def full_name(store: Store, wanted: Wanted) -> Hashable:
    """A key that is equal for all objects that stand for one lock in one Redis."""
    return store.server.identity, store.keys.root, wanted.kind.namespace, wanted.name


class _ThreadEnd:
    """Stops renewing a thread's permits when that thread ends, as nobody else can release them.

    ``Holdings`` cannot do this itself, because a traceback could keep it alive.
    """

    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings

    def __del__(self) -> None:
        for permit in self._holdings.values():
            permit.abandon()


#: The thread-local storage, one for each ``local`` class, as gevent may replace ``threading.local`` after our import.
_locals: PerProcess[dict[type, threading.local]] = PerProcess(dict)


def of_this_thread() -> Holdings:
    by_class = _locals.get()
    local = by_class.get(threading.local) or by_class.setdefault(threading.local, threading.local())
    if not hasattr(local, "holdings"):
        local.holdings = Holdings()
        local.end = _ThreadEnd(local.holdings)
    holdings: Holdings = local.holdings
    return holdings


_of_tasks: PerProcess[weakref.WeakKeyDictionary[asyncio.Task[object], Holdings]] = PerProcess(weakref.WeakKeyDictionary)


def of_this_task() -> Holdings | None:
    """The permits that the current asyncio task holds, or None outside any task."""
    try:
        task = asyncio.current_task()
    except RuntimeError:
        return None
    if task is None:
        return None
    by_task = _of_tasks.get()
    if (holdings := by_task.get(task)) is None:
        holdings = by_task[task] = Holdings(partial(_can_go_on, weakref.ref(task)))
    return holdings


def _can_go_on(reference: weakref.ref[asyncio.Task[object]]) -> bool:
    task = reference()
    return task is not None and not task.done() and not task.get_loop().is_closed()


#: By :func:`generator_id`, the owner of each ``with`` block that is open in a generator, outermost first. Another
#: thread or task may resume or close the generator, as with a streamed response, and must then find the permit.
_in_generators: PerProcess[dict[int, list[Holdings]]] = PerProcess(dict)


def generator_id(frame: FrameType) -> int | None:
    """An id for the generator that runs in this frame, or None if the frame is not a generator's."""
    return id(frame) if frame.f_code.co_flags & _GENERATOR else None


def note_entry(generator: int, holdings: Holdings) -> None:
    _in_generators.get().setdefault(generator, []).append(holdings)


def who_entered(generator: int | None) -> Holdings | None:
    """Remove and return the holdings of whoever entered the generator's innermost open block, if it has one."""
    if not (generator and (blocks := _in_generators.get().get(generator))):
        return None
    if len(blocks) == 1:
        del _in_generators.get()[generator]
    return blocks.pop()


@contextmanager
def held_by_worker(store: Store, wanted: Wanted, lease: Lease, fence: int, reentrant: bool) -> Iterator[None]:
    """In this block, count the thread as the holder of a permit that the worker renews and releases.

    If ``reentrant``, an ``RLock`` of that name is entered with no round trip. Any other object of that name raises
    instead of waiting for its own task. All of them report the permit through ``fence`` and ``owned()``.
    """
    permit = Permit(store, wanted, lease.token, lease.seconds, renew=True, reentrant=reentrant)
    permit.lease, permit.fence, permit.is_the_workers = lease, fence, True
    holdings = of_this_thread()
    before = holdings.from_worker
    holdings.from_worker = {**before, full_name(store, wanted): permit}
    try:
        yield
    finally:
        holdings.from_worker = before


def let_go_under(root: str) -> None:
    """Forget this thread's permits under a key prefix whose keys are being deleted."""
    holdings = of_this_thread()
    for key in [key for key, permit in holdings.items() if permit.lease.keys[0].startswith(root)]:
        holdings.pop(key).abandon()
