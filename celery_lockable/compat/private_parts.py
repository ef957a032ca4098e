"""Lists the private parts that this package uses, and checks them as a worker starts.

Without one, a task could run unguarded and nobody would know, so the worker refuses to start.
"""

from __future__ import annotations

from importlib import import_module, metadata
from operator import attrgetter
from typing import Any

import amqp
from billiard.pool import ApplyResult
from celery.worker.request import Request

from celery_lockable.compat.brokers import KOMBU_OPTIONS
from celery_lockable.compat.messages import LocalMessage
from celery_lockable.errors import ConfigurationError

_IN_MODULES = {
    "amqp": "Channel._callbacks",
    "celery._state": "get_current_app get_current_task _get_active_apps",
    "celery.app.amqp": "Queues._consume_from",
    "celery.app.base": "pydantic_wrapper.__code__",
    "celery.app.builtins": "add_map_task add_starmap_task",
    "celery.backends.base": "Backend._call_task_errbacks",
    "celery.concurrency.base": "BasePool.uses_semaphore BasePool.is_green",
    "celery.worker.state": (
        "requests reserved_requests active_requests revoked task_ready task_reserved should_stop should_terminate"
    ),
    "kombu": "Consumer._basic_consume Consumer.cancel_by_queue Message._state Message._decoded_cache",
    "kombu.transport.redis": " ".join(f"Channel.{name}" for name in KOMBU_OPTIONS),
    "kombu.utils.functional": "sleep",
}
_CONSUMER = (
    "create_task_handler on_task_request ensure_connected call_soon blueprint.state hub task_buckets "
    "disable_rate_limits _restore_prefetch_count_after_connection_restart conninfo.transport.driver_type"
)
_STARTED_CONSUMER = (
    "max_prefetch_count qos.callback qos.increment_eventually qos.decrement_eventually "
    "task_consumer._active_tags task_consumer._receive_callback task_consumer._add_tag"
)
_WORKER = "semaphore hub time_limit soft_time_limit max_concurrency autoscaler task_events"
_REQUEST = "_on_ack on_reject _already_cancelled _announce_cancelled request_dict execute_using_pool message"
_JOB = "_job _cache _write_to _worker_pid _accepted _time_accepted"
_PREFORK = "_pool._pool _pool._cache _pool._maintain_pool _pool._state flush maintain_pool"
_PREFORK_WITH_A_HUB = (
    "_pool.outbound_buffer _pool._busy_workers _pool.on_job_process_down _pool.process_flush_queues "
    "_pool._result_handler._recv_message _pool._result_handler.fileno_to_outq _pool._track_child_process "
    "_pool._untrack_child_process"
)


def probe(consumer: Any) -> None:
    """Raise ConfigurationError if a private part is missing. ``probe_started`` checks those that appear later."""
    for module, attributes in _IN_MODULES.items():
        _require(import_module(module), module, attributes, module.partition(".")[0])
    _require(consumer, "the worker's Consumer", _CONSUMER, "celery")
    _require(consumer.controller, "the worker", _WORKER, "celery")
    message = LocalMessage(lambda *_: None, headers={"id": "probe", "task": "celery.map"})
    request = Request(message, app=consumer.app, body=((), {}, None), decoded=True)
    _require(request, "Celery's Request", _REQUEST, "celery")
    if semaphore := consumer.controller.semaphore:
        _require(semaphore, "the pool's semaphore", "_waiting value", "kombu")
    if consumer.pool.uses_semaphore:
        _require(ApplyResult({}, None), "billiard's ApplyResult", _JOB, "billiard")


def probe_started(consumer: Any) -> None:
    """Check the parts that exist only once the pool has started, which is still before the first message."""
    _require(consumer, "the worker's Consumer", _STARTED_CONSUMER, "celery")
    if isinstance(connection := consumer.connection.connection, amqp.Connection):
        _require(connection, "the broker's connection", "transport._read_buffer", "amqp")
    pool = consumer.pool
    if pool.uses_semaphore:
        _require(pool, "the prefork pool", f"{_PREFORK} {_PREFORK_WITH_A_HUB if consumer.hub else ''}", "billiard")
        of_a_child = "_is_alive pid inq._reader inqW_fd" if consumer.hub else "_is_alive pid"
        for child in pool._pool._pool:
            _require(child, "a child of the prefork pool", of_a_child, "billiard")
    elif pool.is_green:
        _require(pool, "the gevent pool", "spawn_n", "celery")


def _require(owner: object, described: str, attributes: str, package: str) -> None:
    for attribute in attributes.split():
        try:
            attrgetter(attribute)(owner)
        except AttributeError:
            raise ConfigurationError(
                f"celery_lockable cannot guard tasks with {package} {metadata.version(package)}: {described} has no "
                f"attribute {attribute!r}. Upgrade celery_lockable, or install an earlier {package}."
            ) from None
