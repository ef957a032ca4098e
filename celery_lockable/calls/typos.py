"""Warn of a call's option that looks like a misspelling of ours, such as ``lokc=10``.

Celery sends any option that it does not know as a property of the message. Such an option may be meant, so it is
not refused.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable
from functools import lru_cache

from celery_lockable.model.header import CALL_OPTIONS
from celery_lockable.text import probably_meant

logger = logging.getLogger(__name__)


def warn_of_typos(sender: str, properties: Iterable[str]) -> None:
    """Log each likely misspelling once. ``sender`` is the task's name, and ``properties`` the names of the options."""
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
