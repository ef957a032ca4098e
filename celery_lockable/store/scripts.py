"""The Lua scripts in ``lua/``. A line ``--include NAME`` stands for the file ``includes/NAME.lua``."""

from __future__ import annotations

import hashlib
from functools import cache
from importlib.resources import files
from typing import NamedTuple


class Script(NamedTuple):
    text: bytes
    sha: bytes


@cache
def script(name: str, first_line: str = "") -> Script:
    lines = _lines(name)
    if first_line:
        lines.insert(1 if lines[0].startswith("#!") else 0, first_line)
    text = "\n".join(lines).encode()
    return Script(text, hashlib.sha1(text, usedforsecurity=False).hexdigest().encode())


def _lines(name: str) -> list[str]:
    """The script's lines, without comments or indentation, as some scripts are sent whole."""
    lines = []
    source = (files("celery_lockable.store") / "lua" / f"{name}.lua").read_text(encoding="utf-8")
    for line in map(str.strip, source.splitlines()):
        if line.startswith("--include "):
            lines += _lines(f"includes/{line.split()[1]}")
        elif line and not line.startswith("--"):
            lines.append(line)
    return lines
