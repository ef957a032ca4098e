"""Deals with the options that reach Celery unread: ours, as from plain ``send_task``, and misspellings of ours."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import lru_cache
from time import time
from typing import Any

from celery_lockable import runtime, values
from celery_lockable.calls.retry import LANE_OPTIONS, LOCK_OPTIONS, completed
from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError
from celery_lockable.model.header import CALL_OPTIONS, HEADER, LATER_CALL_OPTIONS, Header
from celery_lockable.scheduler import Scheduler
from celery_lockable.text import probably_meant

logger = logging.getLogger(__name__)

#: The tasks whose newest call wins, each with its app. Workers may get their plain ``send_task`` calls out of order.
ORDERED_BY_TIME: dict[str, App] = {}


def carry_options(sender: str, body: Any, headers: dict[str, Any], properties: dict[str, Any], **_: object) -> None:
    """On ``before_task_publish``: move call options that reached Celery unread into the header, for the worker.

    Celery leaves them among the message's properties, which RabbitMQ drops.
    """
    warn_of_typos(sender, properties)
    if not CALL_OPTIONS.isdisjoint(properties) or (
        sender in ORDERED_BY_TIME and not _has_own_header(sender, body, headers)
    ):
        given = {name: properties.pop(name) for name in CALL_OPTIONS.intersection(properties)}
        options = {
            name: value.total_seconds() if isinstance(value, timedelta) else values.as_text(value)
            for name, value in given.items()
            if value is not None and (name != "on_locked" or isinstance(value, str))
        }
        fields = headers if "id" in headers else body
        header = Header.decode(headers.get(HEADER), sender, fields["id"])  # task_routes adds options after ours
        retries = fields.get("retries") or 0
        if header and header.retries != retries:  # a retry by a task that is no LockableTask, with the old header
            options = completed(options, header)
            header.lock = header.lock if LOCK_OPTIONS.isdisjoint(options) else None
            header.lane = header.lane if LANE_OPTIONS.isdisjoint(options) else None
        header = header or Header(sender, fields["id"], retries, sent_at=round(time(), 6))
        if not retries and (sender in ORDERED_BY_TIME or not LATER_CALL_OPTIONS.isdisjoint(options)):
            header.order = header.order or _time_of_sending(sender)
        headers[HEADER] = replace(header, options=options).encode()


def _time_of_sending(task: str) -> int | None:
    """The time on Redis's clock, as callers' clocks may differ. With None, the call counts from its arrival."""
    with suppress(LockableError):
        store = runtime.store_for(ORDERED_BY_TIME.get(task))
        return store.run(Scheduler(store).time_of_sending()) if store.settings.enabled else None
    return None


def _has_own_header(task: str, body: Any, headers: dict[str, Any]) -> bool:
    return Header.decode(headers.get(HEADER), task, (headers if "id" in headers else body)["id"]) is not None


def warn_of_typos(sender: str, properties: Iterable[str]) -> None:
    """Log, once for each task, an option whose name looks like a misspelling of ours, such as ``lokc=10``.

    Celery sends any option that it does not know as a property of the message. It may be meant, so it is not refused.
    """
    for name in properties:
        if meant := _resembled_option(name):
            _warn_once(sender, name, meant)


@lru_cache(maxsize=1024)
def _resembled_option(name: str) -> str | None:
    # 0.75 is how alike "lokc" and "lock" are.
    return None if name in CALL_OPTIONS else probably_meant(name.lower(), CALL_OPTIONS, 0.75)


@lru_cache(maxsize=4096)
def _warn_once(task_name: str, name: str, meant: str) -> None:
    logger.warning(
        "A call of %s has the option %r, which celery_lockable does not know; did you mean %r?", task_name, name, meant
    )
