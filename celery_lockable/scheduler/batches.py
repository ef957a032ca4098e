"""Batches. A batch is one delayed call, to which later callers add their items until it starts.

Redis keeps the first caller's whole message. Of each later caller it keeps a *contribution*: a label, a line break and
the message's body (``batches.lua``). Redis never reads a body, so any serializer works. The worker that starts the
batch checks each body as Celery would, and joins the items.

All callers of a batch get one task id, which ``scheduled_calls/scheduled_sending.py`` sees to.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple, cast

from celery.backends.rpc import RPCBackend
from kombu import serialization

from celery_lockable import values
from celery_lockable.compat.types import App, Task
from celery_lockable.errors import ConfigurationError
from celery_lockable.model.header import HEADER, Header, LanePart, MalformedHeader, parse
from celery_lockable.model.message import seconds_until
from celery_lockable.model.second_calls import Circumstances
from celery_lockable.model.stored_message import StoredMessage, split_batch
from celery_lockable.model.task_class import class_option
from celery_lockable.scheduler import Addition, Scheduler
from celery_lockable.settings import Settings
from celery_lockable.store import Store
from celery_lockable.store.commands import Command, optional_text
from celery_lockable.store.lease import millis
from celery_lockable.text import plural

logger = logging.getLogger(__name__)

_DEFAULT_SIZE, _DEFAULT_WAIT = 100, 1.0


# The options


@dataclass(frozen=True)
class Batch:
    """The batch that a call adds to: its key, how many items the call brings, and when the batch is due."""

    key: str
    items: int
    size: int
    wait: float


def batch_arg_of(task: Task | None) -> str | None:
    given = class_option(task, "batch_arg")
    if not (given is None or isinstance(given, str)):
        raise values.wrong("batch_arg", "the name of one parameter", given)
    return given if given is None else given.strip()


def uses_the_items(option: str, name: str) -> ConfigurationError:
    """Return the error for an option that depends on the ``batch_arg``."""
    return ConfigurationError(f"{option} cannot use {name!r}, the batch_arg, as a batch has the items of many calls")


class HiddenItems:
    """What an option's method gets in place of the ``batch_arg``. Any use of it raises ``error``."""

    def __init__(self, error: ConfigurationError) -> None:
        self._error = error

    def _refuse(self, *_: object) -> Any:
        raise self._error

    __len__ = __iter__ = __getitem__ = __format__ = __str__ = __repr__ = _refuse


def check_class(task: Task, *, always_locks: bool) -> str | None:
    """Refuse a class whose options of a batch cannot work. Return its ``batch_arg``."""
    if (name := batch_arg_of(task)) is not None:
        others = {option: class_option(task, option) for option in ("debounce_period", "concurrency_replace")}
        _refuse_any({"a task lock": always_locks, **others})
    elif idle := [option for option in ("batch_size", "batch_wait") if class_option(task, option) is not None]:
        raise ConfigurationError(
            f"{' and '.join(idle)} batches nothing without batch_arg; if it is the task's own, rename it"
        )
    return name


def _refuse_any(options: Mapping[str, object]) -> None:
    for other in filter(options.get, options):
        raise ConfigurationError(f"batch_arg cannot go with {other}, which would drop calls and their items")


def batch_for(
    task: Task, header: Header, call: Circumstances, items: int, key_without: Callable[[str], str]
) -> Batch | None:
    """Return the batch for a call with so many ``items``, or None if the call runs alone.

    ``key_without`` makes a key of all arguments but the named one. On a serial queue, ``header`` gets a lane.
    """
    _refuse_any({"lock": header.lock, "debounce_period": header.debounce, "concurrency_replace": header.replaces})
    if call.is_in_a_workflow or call.is_delayed or call.is_eager:
        return None
    if not call.ignores_result and isinstance(call.backend(), RPCBackend):
        raise ConfigurationError(
            f"{header.task}: the callers of a batch share its result, and rpc:// gives a result to only one. "
            "Set ignore_result=True on the task, or use another result_backend."
        )
    key = key_without(str(batch_arg_of(task)))
    if header.lane:
        key = f"{key} in {header.lane.key}"
    elif call.serial_queue():  # several workers publish batches at once, so only a lane keeps them in order
        header.lane = LanePart(key, 1)
    size, wait = class_option(task, "batch_size"), class_option(task, "batch_wait")
    return Batch(
        key,
        items,
        _DEFAULT_SIZE if size is None else values.count(size, "batch_size"),
        _DEFAULT_WAIT if wait is None else values.seconds(wait, "batch_wait"),
    )


# The caller


def id_of_open_batch(store: Store, key: str) -> Command[str | None]:
    return Scheduler(store).command("batch_id", optional_text, key=key)


def describe_contribution(
    settings: Settings, header: Header, batch: Batch, new: Addition, message: StoredMessage
) -> dict[str, object]:
    """Return the ``batch`` of an ``Addition``. Only calls of one ``kind`` can share a message and a result."""
    ignores_result = bool(message.headers.get("ignore_result"))
    return {
        "key": batch.key,
        "kind": f"{new.group.name} {message.content_type} {message.content_encoding} {ignores_result}",
        "label": json.dumps([header.items_at, message.headers.get("compression"), message.headers.get("expires")]),
        "items": batch.items,
        "size": batch.size,
        "bytes": len(message.plain_body),
        "most_bytes": settings.lane_max_message_bytes,
        "wait": millis(batch.wait),
    }


# The worker


class _Contribution(NamedTuple):
    """One caller's contribution to a batch, decoded."""

    payload: Any
    items_at: int | str
    items: list[object]
    expires: object


def whole_message(app: App, data: bytes) -> StoredMessage:
    """Read a call's stored message. For a batch, that is its first caller's, with the items of all its callers.

    Raise MalformedHeader if the message is unusable.
    """
    first, (_, *later) = StoredMessage.decode(data), split_batch(data)
    readable = _read_all(app, first, later) if later else []
    if not readable:  # if none can be read, Celery will report why
        return first
    payload, items_at = _changeable(readable[0].payload), readable[0].items_at
    _arguments_with(payload, items_at)[items_at] = [item for each in readable for item in each.items]
    expires = max((each.expires for each in readable), key=lambda moment: seconds_until(app, moment) or inf)
    if isinstance(payload, dict):  # Celery's first protocol
        payload |= {"id": first.task_and_id()[1], "expires": expires}
    else:
        first.headers["expires"] = expires
    try:
        return first.with_payload(payload)
    except Exception as error:
        raise MalformedHeader(f"this worker cannot encode a batch as {first.content_type}: {error!r}") from error


def _read_all(app: App, first: StoredMessage, later: list[bytes]) -> list[_Contribution]:
    """Decode the contributions. Leave out those that Celery would refuse, as for a bad signature, and log that."""
    accept = serialization.prepare_accept_content(app.conf.accept_content)
    callers = [(first, parse(first.headers[HEADER]).get("items_at"), first.headers.get("expires"))]
    for label, _, body in (each.partition(b"\n") for each in later):
        items_at, packing, expires = json.loads(label)
        callers.append((replace(first, headers={"compression": packing}, body=body), items_at, expires))
    readable, errors = [], []
    for message, place, expires in callers:
        try:
            payload, items_at = message.payload(accept), cast("int | str", place)
            expiry = payload.get("expires") if isinstance(payload, dict) else expires
            readable.append(
                _Contribution(payload, items_at, list(_arguments_with(payload, items_at)[items_at]), expiry)
            )
        except Exception as error:
            errors.append(f"{error!r:.200}")
    if readable and errors:
        batch, left_out = "{}[{}]".format(*first.task_and_id()), plural(len(errors), "call")
        logger.error("The batch %s runs without %s that this worker cannot read: %s", batch, left_out, errors[0])
    return readable


def _changeable(payload: Any) -> Any:
    """Return the payload with lists in place of the tuples that pickle keeps."""
    if isinstance(payload, dict):
        return payload | {"args": list(payload["args"])}
    return [list(payload[0]), *payload[1:]]


def _arguments_with(payload: Any, items_at: int | str | None) -> Any:
    """Return the payload's ``args`` or its ``kwargs``, whichever has the items."""
    if isinstance(items_at, str):
        return payload["kwargs" if isinstance(payload, dict) else 1]
    return payload["args" if isinstance(payload, dict) else 0]
