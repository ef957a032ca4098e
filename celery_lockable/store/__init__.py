"""Everything kept in Redis. Nothing here knows of Celery."""

from __future__ import annotations

from dataclasses import dataclass

from celery_lockable.settings import Settings
from celery_lockable.store.keeper import Keeper
from celery_lockable.store.keys import Keys
from celery_lockable.store.lease import Lease
from celery_lockable.store.server import Server


@dataclass(frozen=True)
class Store:
    """One Redis, under one prefix."""

    server: Server
    keeper: Keeper
    keys: Keys
    settings: Settings

    def holds(self, lease: Lease) -> bool:
        """Ask Redis whether the lease is still held."""
        return bool(self.server.run("holds", lease.keys[:1], lease.token))
