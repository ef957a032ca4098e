"""Describes the serial queues."""

from __future__ import annotations

import glob
import logging
from collections.abc import Collection
from dataclasses import dataclass

from celery_lockable import runtime
from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError
from celery_lockable.operations import broker
from celery_lockable.serial.owners import Member
from celery_lockable.store import Store
from celery_lockable.store.lease_sets import read_lease_sets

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
    workers, paused = read_roster(store), read_paused(store)
    names = known_queues(app, workers) | paused
    try:
        backlogs = broker.backlogs(app, names) if names or store.settings.serial_queues else {}
    except LockableError as error:
        logger.warning("Cannot count backlogs. %s", error)
        backlogs = {}
    found = []
    for name in sorted(names | backlogs.keys()):
        owner, running = next(((it.host, it.running.get(name)) for it in workers if name in it.owns), (None, None))
        wanting = sorted(it.host for it in workers if name in it.wants)
        found.append(QueueInfo(name, owner, running, backlogs.get(name), name in paused, wanting))
    return found


def known_queues(app: App, workers: Collection[Member]) -> set[str]:
    """Return the serial queues that the app names, or that these workers serve."""
    settings = runtime.settings_for(app)
    named = {name for name in settings.serial_queues if not glob.has_magic(name)}
    declared = {name for name in app.amqp.queues if settings.is_serial(name)}
    return named | declared | {name for worker in workers for name in worker.wants + worker.owns}


def read_roster(store: Store) -> list[Member]:
    """Return the workers that serve serial queues. Unlike a worker's own reading, this does not join the roster."""
    return [Member.from_record(entry.record) for entry in read_lease_sets(store, [store.keys.serial])[0]]


def read_paused(store: Store) -> set[str]:
    return {queue.decode() for queue in store.server.execute(("SMEMBERS", store.keys.serial.paused))[0]}


def write_paused(store: Store, name: str, paused: bool) -> bool:
    """Pause or resume a serial queue, and tell the workers. Return whether that changed anything."""
    arguments = ("SADD" if paused else "SREM", name, store.keys.serial_channel)
    return bool(store.server.run("serial/pause", [store.keys.serial.paused], *arguments))
