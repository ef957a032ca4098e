"""Looking at serial queues, and pausing them."""

from __future__ import annotations

import glob
import logging
from collections.abc import Collection
from dataclasses import dataclass

from celery_lockable import runtime, values
from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError, LockableError
from celery_lockable.operations import broker, survey
from celery_lockable.operations.lanes import set_paused as set_lane_paused
from celery_lockable.operations.limits import set_paused as set_limit_paused
from celery_lockable.serial.owners import Member

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class QueueInfo:
    """One serial queue: its owner, its backlog and its workers."""

    name: str
    owner: str | None
    running: str | None  #: "name[id]", as of up to half a second ago
    backlog: int | None  #: None if the broker did not answer
    paused: bool
    workers: list[str]  #: all the workers that could own the queue

    @property
    def state(self) -> str:
        """The word that ``status`` shows."""
        if self.paused:
            return "pausing" if self.owner else "paused"
        if self.owner:
            return "running" if self.running else "waiting" if self.backlog else "idle"
        return "changing hands" if self.workers else "no worker"


def serial_queues(app: App) -> list[QueueInfo]:
    """List the serial queues that the app names, that any worker serves, or that are paused."""
    store = runtime.store_for(app)
    workers, paused = survey.read_workers(store), survey.read_paused(store)
    names = _known(app, workers) | paused
    try:
        backlogs = broker.backlogs(app, names) if names or store.settings.serial_queues else {}
    except LockableError as error:
        logger.warning("Cannot count backlogs. %s", error)
        backlogs = {}
    return [_info(name, workers, backlogs.get(name), name in paused) for name in sorted(names | backlogs.keys())]


def pause(app: App, queue: str | None = None, *, lane: str | None = None, kind: str | None = None) -> bool:
    """Start no more tasks of a serial queue or a lane until it is resumed. Return False if it was paused already.

    With a ``kind``, ``queue`` is the name of a run limit, which no call may take. Threads still may.
    """
    return _set_paused(app, queue, lane, kind, True)


def resume(app: App, queue: str | None = None, *, lane: str | None = None, kind: str | None = None) -> bool:
    """Undo :func:`pause`. Return False if the queue, lane or run limit was not paused."""
    return _set_paused(app, queue, lane, kind, False)


def _set_paused(app: App, queue: str | None, lane: str | None, kind: str | None, paused: bool) -> bool:
    if lane is not None:
        if queue is not None or kind is not None:
            raise ConfigurationError("name a serial queue, a run limit or a lane, but only one")
        return set_lane_paused(app, lane, paused)
    if kind is not None:
        return set_limit_paused(app, kind, values.key(queue, "the name"), paused)
    store, name = runtime.store_for(app), values.key(queue, "the queue").strip()
    known = _known(app, survey.read_workers(store)) | survey.read_paused(store)
    if name not in known and (glob.has_magic(name) or not store.settings.is_serial(name)):
        patterns = list(store.settings.serial_queues)
        raise ConfigurationError(
            f"{name!r} is not the name of a serial queue; lockable_serial_queues is {patterns}. "
            "For a concurrency key, use --lane"
        )
    changed = survey.set_paused(store, name, paused)
    logger.info("%s the serial queue %r", "Paused" if paused else "Resumed", name)
    return changed


def _known(app: App, workers: Collection[Member]) -> set[str]:
    settings = runtime.settings_for(app)
    named = {name for name in settings.serial_queues if not glob.has_magic(name)}
    declared = {name for name in app.amqp.queues if settings.is_serial(name)}
    return named | declared | {name for worker in workers for name in worker.wants + worker.owns}


def _info(name: str, workers: Collection[Member], backlog: int | None, paused: bool) -> QueueInfo:
    owner = next((worker for worker in workers if name in worker.owns), None)
    wanting = sorted(worker.host for worker in workers if name in worker.wants)
    if owner is None:
        return QueueInfo(name, None, None, backlog, paused, wanting)
    return QueueInfo(name, owner.host, owner.running.get(name), backlog, paused, wanting)
