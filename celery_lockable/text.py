"""Text for a terminal or a page. Keys and names come from users' data, so none may move the cursor or fake a line."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from difflib import get_close_matches

_WIDEST_COLUMN = 80


def shown(text: str) -> str:
    """The text itself or, if that could mislead, a JSON string."""
    plain = text.isprintable() and text == text.strip() and not text.startswith('"')
    return text if plain else json.dumps(text)


def typed(text: str) -> str:
    """The key that an operator means: the reverse of :func:`shown`."""
    with suppress(ValueError):
        if text.startswith('"') and shown(key := json.loads(text)) == text:
            return str(key)
    return text


def line(text: str) -> str:
    """A message, with whatever is not printable escaped."""
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)


def probably_meant(written: str, names: Iterable[str], likeness: float = 0.6) -> str | None:
    """The name that is most like what someone has written, if any is at least so alike, from 0 to 1."""
    return next(iter(get_close_matches(written, names, 1, likeness)), None)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Lay out the rows in columns. A cell is never cut short, as a key must be copied whole."""
    cells = [list(headings), *(["-" if cell is None else shown(str(cell)) for cell in row] for row in rows)]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
