"""Walks Redis's keys in pages that are too small to hold up any other client."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

from celery_lockable.store.failures import translating_errors
from celery_lockable.store.server import Server

T = TypeVar("T")

_PAGE = 200


def pages(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    while page := list(islice(rest, _PAGE)):
        yield page


def scan(server: Server, start: str, end: str = "", redis_type: str | None = None) -> Iterator[str]:
    """Each key that starts and ends with these texts, once, from every node of a Cluster."""
    pattern = "*".join(re.sub(r"[\\*?\[\]]", r"\\\g<0>", text) for text in (start, end))
    seen: set[bytes] = set()
    with translating_errors():
        for key in server.client.scan_iter(match=pattern, count=1000, _type=redis_type):
            if key not in seen:
                seen.add(key)
                yield key.decode(errors="replace")
