"""The Lua scripts in ``lua/``.

A script's first paragraph says what it does and returns, and gives names to its keys and arguments. A line
``--include NAME`` stands for ``includes/NAME.lua``, which only defines functions.
"""

from __future__ import annotations

import hashlib
import re
from functools import cache
from importlib.resources import files
from typing import NamedTuple

_FUNCTION = re.compile(r"^local function (\w+).*?^end$", re.MULTILINE | re.DOTALL)


class Script(NamedTuple):
    text: bytes
    sha: bytes


@cache
def script(name: str, first_line: str = "") -> Script:
    """Leave out comments, indentation and unused functions: Redis defines every function anew on each run."""
    source = f"{first_line}\n{_expand(name, included=set())}"
    for function in reversed(list(_FUNCTION.finditer(source))):
        before, after = source[: function.start()], source[function.end() :]
        if not re.search(rf"\b{function[1]}\b", after):
            source = before + after
    text = "\n".join(filter(None, map(str.strip, source.splitlines()))).encode()
    return Script(text, hashlib.sha1(text, usedforsecurity=False).hexdigest().encode())


def _expand(name: str, included: set[str]) -> str:
    """The file without its comments, and with each include at the place where it is first named."""
    if name in included:
        return ""
    included.add(name)
    source = (files("celery_lockable.store") / "lua" / f"{name}.lua").read_text(encoding="utf-8")
    source = re.sub(r"--include (\w+)", lambda line: _expand(f"includes/{line[1]}", included), source)
    return re.sub(r"(?m)^ *--.*", "", source)
