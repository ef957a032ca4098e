"""Find the options on a LockableTask's class that may not do what they seem to.

None of these is refused. A call may pass the option that is missing, and an attribute may be the task's own. What can
never work is refused by ``options.check_task``.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from celery_lockable import values
from celery_lockable.calls.options import CLASS_OPTIONS, LATER_CLASS_OPTIONS, always_locks, parameters_of
from celery_lockable.calls.route import serial_queue_of
from celery_lockable.compat.types import Task
from celery_lockable.errors import ConfigurationError
from celery_lockable.model.header import HEADER, LATER_CALL_OPTIONS
from celery_lockable.model.task_class import GUARDS, class_option
from celery_lockable.text import probably_meant

logger = logging.getLogger(__name__)

#: A task may have had an attribute of its own with a name like these, so a near miss of one is not refused.
_LATER_OPTIONS = ("max_deliveries", "head_start", *LATER_CLASS_OPTIONS, *sorted(LATER_CALL_OPTIONS))


class Mistake(NamedTuple):
    """One doubtful use of options on a task's class."""

    #: The end of the sentence "The task NAME ...".
    words: str
    #: The mistake does not affect a call that passes any of these options.
    cured_by: tuple[str, ...] = ()
    #: Whether it is wrong however the task is called.
    is_certain: bool = False


def mistakes_in(task: Task) -> list[Mistake]:
    return [*_of_its_calls(task), *_idle_max_deliveries(task), *_unfilled_placeholders(task)]


def warn_if_unguarded(task: Task, call_options: Mapping[str, object]) -> None:
    """Log each mistake that affects this call, once in each process."""
    if "_lockable_to_warn_of" not in vars(task):
        vars(task)["_lockable_to_warn_of"] = dict.fromkeys(_of_its_calls(task), True)
    left: dict[Mistake, bool] = vars(task)["_lockable_to_warn_of"]
    if left and not _is_sent_again(call_options):
        for mistake in list(left):
            if call_options.keys().isdisjoint(mistake.cured_by) and left.pop(mistake, False):
                logger.warning("The task %s %s", task.name, mistake.words)


def _is_sent_again(call_options: Mapping[str, Any]) -> bool:
    """Whether the call is a retry or a back-off, which keeps the first call's guards without naming them."""
    return bool(call_options.get("retries")) or HEADER in (call_options.get("headers") or ())


def _of_its_calls(task: Task) -> Iterator[Mistake]:
    """The mistakes that leave a call without a guard."""
    yield from _idle_lock_options(task)
    if class_option(task, "debounce_period") is None:
        yield from _idle_debounce_options(task)
    idle = _those_set(task, "concurrency_limit", "concurrency_replace")
    if idle and class_option(task, "concurrency_key") is None:
        yield Mistake(
            f"sets {idle} but no concurrency_key, so a call that passes no key has no limit; "
            "give the task a concurrency_key, or pass these options on each call.",
            cured_by=("concurrency_key",),
        )
    for name in sorted(set(dir(task)).difference(CLASS_OPTIONS, _LATER_OPTIONS)):
        if close := probably_meant(name, _LATER_OPTIONS, 0.85):
            yield Mistake(f"has the attribute {name!r}; did you mean {close}?")


def _those_set(task: Task, *options: str) -> str:
    return " and ".join(option for option in options if getattr(task, option) is not None)


def _idle_lock_options(task: Task) -> Iterator[Mistake]:
    idle = _those_set(task, "lock_args", "lock_ignore", "lock_key", "lock_until", "on_locked")
    with suppress(ConfigurationError):  # check_task reports a wrong lock_until
        if idle and class_option(task, "lock_period") is None and not always_locks(task):
            yield Mistake(
                f"sets {idle} but no lock_period, so a call without lock= takes no lock; "
                "set lock_period or lock_until='finished', or lock_period=0 if each call chooses.",
                cured_by=("lock", "lock_until", "lock_bypass"),
            )


def _idle_debounce_options(task: Task) -> Iterator[Mistake]:
    if has_debounce_for_a_period(task):
        yield Mistake(
            "sets debounce, which is not an option, so its calls are not debounced; "
            "write debounce_period, or rename the attribute if it is the task's own.",
            cured_by=("debounce_period",),
            is_certain=True,
        )
    elif idle := _those_set(task, "debounce_key", "debounce_max_wait"):
        yield Mistake(
            f"sets {idle} but no debounce_period, so a call without debounce_period= is not debounced; "
            "set debounce_period, to 0 if each call chooses.",
            cured_by=("debounce_period",),
        )


def has_debounce_for_a_period(task: Task) -> bool:
    """Whether its attribute ``debounce`` is a duration or True. Anything else, such as a method, is the task's own."""
    given = getattr(task, "debounce", None)
    with suppress(ConfigurationError):
        return given is True or values.seconds(given, "debounce") > 0
    return False


def _idle_max_deliveries(task: Task) -> Iterator[Mistake]:
    """Find a ``max_deliveries`` that has no effect.

    A caller cannot judge this, as it may lack the worker's ``task_acks_late`` and serial queues.
    """
    if class_option(task, "max_deliveries") is None:
        return
    if not task.acks_late:
        yield Mistake("sets max_deliveries but not acks_late, so no call of it is delivered again; set acks_late=True.")
    elif not _those_set(task, *GUARDS):
        with suppress(Exception):  # a router may need the arguments of a real call
            if not serial_queue_of(task, (), {}):
                yield Mistake(
                    "sets max_deliveries but has no lock, concurrency_key, run limit or serial queue, "
                    "so a call that brings none may repeat for ever; give the task one of those."
                )


def _unfilled_placeholders(task: Task) -> Iterator[Mistake]:
    """Look for a forgotten ``f`` before a string. Only a call can tell for sure, and that call is refused."""
    for option in ("run_limits", "lock_key", "concurrency_key", "debounce_key"):
        method = getattr(task, option)
        code = getattr(method, "__code__", None)
        if code is None or {"format", "format_map", "replace"} & set(code.co_names):
            continue
        for text in code.co_consts:
            is_docstring = text is method.__doc__
            if isinstance(text, str) and not is_docstring and parameters_of(task).unfilled_in(text, (), {}):
                yield Mistake(
                    f"has {values.shown(text)} in its {option} method, whose result is not filled in, "
                    "so a call that gets this name is refused; write an f-string."
                )
