"""As a worker starts: check that each private part that this package uses is there.

Without one, a task could run unguarded and nobody would know, so the worker refuses to start. Each module of this
package lists what it uses in ``NEEDS``, as pairs of a module and a dotted attribute.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Iterable
from importlib import import_module, metadata
from operator import attrgetter
from typing import Any

import amqp
from billiard.pool import ApplyResult

from celery_lockable import compat
from celery_lockable.compat.amqp import CONNECTION_NEEDS
from celery_lockable.compat.consumer import CONSUMER_NEEDS, STARTED_CONSUMER_NEEDS
from celery_lockable.compat.pool import (
    CHILD_NEEDS,
    CHILD_NEEDS_WITH_A_HUB,
    JOB_NEEDS,
    PREFORK_NEEDS,
    PREFORK_NEEDS_WITH_A_HUB,
    SEMAPHORE_NEEDS,
    WORKER_NEEDS,
)
from celery_lockable.compat.requests import REQUEST_NEEDS, sample_request
from celery_lockable.errors import ConfigurationError


def probe(consumer: Any) -> None:
    """Raise ConfigurationError if a private part is missing. ``probe_started`` checks those that appear later."""
    for module in pkgutil.iter_modules(compat.__path__, f"{compat.__name__}."):
        for owner, attribute in getattr(import_module(module.name), "NEEDS", ()):
            _require(import_module(owner), owner, [attribute], owner.partition(".")[0])
    _require(consumer, "the worker's Consumer", CONSUMER_NEEDS, "celery")
    _require(consumer.controller, "the worker", WORKER_NEEDS, "celery")
    _require(sample_request(consumer.app), "Celery's Request", REQUEST_NEEDS, "celery")
    if semaphore := consumer.controller.semaphore:
        _require(semaphore, "the pool's semaphore", SEMAPHORE_NEEDS, "kombu")
    if consumer.pool.uses_semaphore:
        _require(ApplyResult({}, None), "billiard's ApplyResult", JOB_NEEDS, "billiard")


def probe_started(consumer: Any) -> None:
    """Check the parts that exist only once the pool has started, which is still before the first message."""
    _require(consumer, "the worker's Consumer", STARTED_CONSUMER_NEEDS, "celery")
    if isinstance(connection := consumer.connection.connection, amqp.Connection):
        _require(connection, "the broker's connection", CONNECTION_NEEDS, "amqp")
    pool = consumer.pool
    if pool.uses_semaphore:
        pool_needs = PREFORK_NEEDS + (PREFORK_NEEDS_WITH_A_HUB if consumer.hub else ())
        child_needs = CHILD_NEEDS + (CHILD_NEEDS_WITH_A_HUB if consumer.hub else ())
        _require(pool, "the prefork pool", pool_needs, "billiard")
        for child in pool._pool._pool:
            _require(child, "a child of the prefork pool", child_needs, "billiard")
    elif pool.is_green:
        _require(pool, "the gevent pool", ["spawn_n"], "celery")


def _require(owner: object, described: str, attributes: Iterable[str], package: str) -> None:
    for attribute in attributes:
        try:
            attrgetter(attribute)(owner)
        except AttributeError:
            raise ConfigurationError(
                f"celery_lockable cannot guard tasks with {package} {metadata.version(package)}: {described} has no "
                f"attribute {attribute!r}. Upgrade celery_lockable, or install an earlier {package}."
            ) from None
