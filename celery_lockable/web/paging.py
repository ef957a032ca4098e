"""Splits a long list into pages."""

from __future__ import annotations

from dataclasses import dataclass

from flask import request

from celery_lockable import values

PAGE_SIZE = 50


@dataclass(frozen=True)
class Paging:
    """Which page of a long list is shown."""

    number: int
    total: int  # of rows, on all pages

    @property
    def last(self) -> int:
        return max(-(-self.total // PAGE_SIZE), 1)

    @property
    def offset(self) -> int:
        return (self.number - 1) * PAGE_SIZE


def wanted_page(total: int) -> Paging:
    """The page that the request asks for, or the last if that is beyond the end, as a list shrinks while it is open."""
    wanted = Paging(values.count(request.args.get("page", 1), "the page"), total)
    return Paging(min(wanted.number, wanted.last), total)
