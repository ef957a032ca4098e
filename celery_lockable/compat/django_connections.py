"""Closes the connections that Django opens in our threads, as Celery does after each task.

Django gives each thread its own connection, and leaves closing it to the end of a request. A thread that never closes
its own keeps it after the database has dropped it, and never returns it to a pool.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

logger = logging.getLogger(__name__)


@contextmanager
def closing_connections() -> Iterator[None]:
    """Close the connections that the block opens. Any already open belong to the caller and its transaction."""
    already_open = _open_connections()
    try:
        yield
    finally:
        for connection in _open_connections():
            if connection not in already_open:
                _close(connection)
        if caches := _handler("django.core.cache", "caches"):
            for cache in caches.all(initialized_only=True):
                _close(cache)


def close_pools() -> None:
    """Close this process's open pools, whose sockets a forked child would share."""
    connections = _handler("django.db", "connections")
    aliases = [alias for alias in connections or () if connections.settings[alias]["OPTIONS"].get("pool")]
    pooled = [connections[alias] for alias in aliases if connections[alias].vendor == "postgresql"]
    for connection in pooled:
        if not connection.pool.closed:
            connection.close_pool()


def _open_connections() -> list[Any]:
    connections = _handler("django.db", "connections")
    return [each for each in connections.all(initialized_only=True) if each.connection] if connections else []


def _handler(module: str, name: str) -> Any:
    """Django's ``connections`` or ``caches``. None unless ``module`` is imported and Django 4.1 or later is set up."""
    handler = getattr(sys.modules.get(module), name, None)
    is_usable = handler and sys.modules["django"].VERSION >= (4, 1) and sys.modules["django.conf"].settings.configured
    return handler if is_usable else None


def _close(connection: Any) -> None:
    try:
        connection.close()
    except Exception as error:  # the server has dropped it, most likely
        logger.debug("Could not close a connection of Django's: %s", type(error).__name__)
