"""Loads the Lua scripts. Each feature keeps its own in a ``.lua`` file beside the code that sends them.

In such a file, the line ``--script NAME`` begins a script. Its first paragraph says what it does and returns, and
gives names to its keys and arguments. The line ``--library NAME`` begins some functions, which any script or library
can have by writing ``--include NAME``.
"""

from __future__ import annotations

import hashlib
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

_SECTION = re.compile(r"^--(script|library) (\S+)\n(.*?)(?=^--script |^--library |\Z)", re.MULTILINE | re.DOTALL)
_FUNCTION = re.compile(r"^local function (\w+).*?^end$", re.MULTILINE | re.DOTALL)
_WORD = re.compile(r"\w+")


class Script(NamedTuple):
    """A script's text as it is sent to Redis, and its SHA-1 for EVALSHA."""

    text: bytes
    sha: bytes


@cache
def script(name: str, first_line: str = "") -> Script:
    """Build a script without comments, indentation or unused functions, which Redis would define anew on each run."""
    source = f"{first_line}\n{_expand('script', name, included=set())}"
    named_later: set[str] = set()
    end = len(source)
    for function in reversed(list(_FUNCTION.finditer(source))):
        named_later.update(_WORD.findall(source, function.end(), end))
        if function[1] in named_later:
            named_later.update(_WORD.findall(function[0]))
        else:
            source = source[: function.start()] + source[function.end() :]
        end = function.start()
    text = "\n".join(filter(None, map(str.strip, source.splitlines()))).encode()
    return Script(text, hashlib.sha1(text, usedforsecurity=False).hexdigest().encode())


@cache
def sources() -> dict[tuple[str, str], str]:
    """The text of each script and library, by its kind and its name."""
    texts = (path.read_text(encoding="utf-8") for path in Path(__file__).parents[1].rglob("*.lua"))
    return {(kind, name): source for text in texts for kind, name, source in _SECTION.findall(text)}


def _expand(kind: str, name: str, included: set[str]) -> str:
    """The source without its comments, and with each library at the place where it is first named."""
    if name in included:
        return ""
    included.add(name)
    source = re.sub(r"--include (\w+)", lambda line: _expand("library", line[1], included), sources()[kind, name])
    return re.sub(r"(?m)^ *--.*", "", source)
