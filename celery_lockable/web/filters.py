"""How the templates show keys, numbers, times and the sentences of ``check`` and ``explain``."""

from __future__ import annotations

import ast
import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from time import time
from typing import NamedTuple
from urllib.parse import urlencode

from flask import Blueprint, request, url_for

from celery_lockable import operations, text, values
from celery_lockable.model.run_limits import KINDS, RunLimit
from celery_lockable.operations.limit_info import NOUNS
from celery_lockable.operations.overrides import show_value

blueprint = Blueprint("filters", __name__)
blueprint.add_app_template_filter(text.shown)
blueprint.add_app_template_filter(text.plural)
blueprint.add_app_template_filter(values.duration)
blueprint.add_app_template_filter(show_value, "limit_value")

# A sentence quotes a name as Python's repr does, and puts a command between backticks.
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
#: What a sentence calls a run limit, and the kind of its page.
_LIMITS = {noun: RunLimit(kind, "").namespace for kind, noun in KINDS.items()} | {
    it: kind for kind, it in NOUNS.items()
}
_NAMED = rf"\b(?P<noun>lane|serial queue|its lock|{'|'.join(_LIMITS)}) (?P<name>{_QUOTED})"
_MARKED = re.compile(rf"{_NAMED}|`(?P<command>[a-z][a-z -]*)`")


class Part(NamedTuple):
    """A piece of a sentence: plain text, a link or a command."""

    text: str
    url: str | None = None
    is_command: bool = False


@blueprint.app_template_filter()
def number(count: int) -> str:
    return f"{count:,}"


@blueprint.app_template_filter()
def since(moment: float) -> str:
    return values.duration(max(time() - moment, 0))


@blueprint.app_template_filter()
def until(moment: float) -> str:
    return values.duration(max(moment - time(), 0))


@blueprint.app_template_filter()
def limit_noun(kind: str) -> str:
    return NOUNS.get(kind, kind)


@blueprint.app_template_filter()
def error_type(error: str) -> str:
    """Cut the message off an error, as it may quote one of the call's arguments."""
    return text.shown(error.partition(":")[0])


@blueprint.app_template_filter()
def mark(holder: operations.LockInfo) -> str:
    """Return a short text that stands for one hold, in a form or a URL."""
    return hashlib.sha256(holder.hold.encode()).hexdigest()[:12]


@blueprint.app_template_test("only_bursts")
def has_only_bursts(lane: operations.LaneInfo) -> bool:
    return bool(lane.bursts) and not (lane.waiting or lane.admitted)


def can_be_cancelled(call: operations.CallInfo) -> bool:
    """Whether a call that ``explain`` has found has neither started nor ended."""
    return call.running_for is None and call.state not in ("running", "failed", "ending", "replaced")


@blueprint.app_template_filter()
def parts(sentence: str) -> Iterator[Part]:
    """Split a sentence, so that the template can link each lane, queue, lock and limit that it names."""
    sentence, done = text.line(sentence), 0
    for found in _MARKED.finditer(sentence):
        with suppress(ValueError, SyntaxError):  # a task's name may only look like a quoted key
            group = "command" if found["command"] else "name"
            part = Part(found[group], is_command=True) if found["command"] else _link(found["noun"], found[group])
            yield Part(sentence[done : found.start("name") if part.url else found.start()])
            yield part
            done = found.end()
    yield Part(sentence[done:])


def _link(noun: str, quoted: str) -> Part:
    name = ast.literal_eval(quoted)
    if noun in _LIMITS:
        return Part(quoted, url_for("pages.limit", kind=_LIMITS[noun], name=name))
    if noun == "its lock":
        return Part(quoted, url_for("pages.locks", q=text.shown(name)))
    return Part(quoted, url_for("pages.lane", key=name) if noun == "lane" else url_for("pages.queue", name=name))


@blueprint.app_template_filter()
def task_and_id(running: str) -> tuple[str, str]:
    """Split "name[id]", which is how a serial queue's owner reports what it runs."""
    name, _, task_id = running.removesuffix("]").partition("[")
    return name, task_id


@blueprint.app_template_global()
def url_of_page(number: int) -> str:
    kept = {name: value for name, value in request.args.items() if name != "change"}
    return "?" + urlencode({**kept, "page": number})
