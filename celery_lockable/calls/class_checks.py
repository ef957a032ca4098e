"""Checks the options on a task's class, in three degrees.

- ``check_task`` refuses what can never work.
- ``warn_if_unguarded`` logs what may not do what it seems to. A call may still pass the option that is missing, and an
  attribute may be the task's own.
- ``task_faults`` and ``task_warnings`` list the tasks of a whole app that look guarded but would run unguarded.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import celery

from celery_lockable import values
from celery_lockable.calls import listed_limits
from celery_lockable.calls.key import placeholders
from celery_lockable.calls.options import (
    CLASS_OPTIONS,
    LATER_CLASS_OPTIONS,
    limits_listed_by,
    mode_of,
    on_locked_of,
    once_per_task,
    option_meant_by,
    parameters_of,
    replace_mode,
)
from celery_lockable.compat.types import App, Task
from celery_lockable.errors import ConfigurationError
from celery_lockable.model.header import HEADER, LATER_CALL_OPTIONS
from celery_lockable.model.routes import serial_queue_of
from celery_lockable.model.second_calls import REPLACE_MODES
from celery_lockable.model.task_class import GUARDS, class_option, guards_itself, is_lockable, pauses_on_failure
from celery_lockable.scheduler import batches, debounce
from celery_lockable.task_locks import success
from celery_lockable.text import probably_meant

logger = logging.getLogger(__name__)

#: A task may have had an attribute of its own with a name like these, so a near miss of one is not refused.
_LATER_OPTIONS = ("max_deliveries", "head_start", *sorted(LATER_CLASS_OPTIONS | LATER_CALL_OPTIONS))
#: Another library, or the task itself, may have an attribute with one of these names.
_MAYBE_OURS = {"lock_key", "on_locked", "debounce_key", "debounce_max_wait", "max_deliveries", "head_start"}
_ONLY_OURS = (CLASS_OPTIONS | LATER_CLASS_OPTIONS | LATER_CALL_OPTIONS) - _MAYBE_OURS - {"batch_size", "batch_wait"}


@once_per_task
def check_task(task: Task) -> None:
    """Refuse a class whose options no call could use."""
    try:
        _check_names(task)
        _check_values(task)
        _check_combinations(task)
        _check_batches(task)
        if listed_limits.is_in_rate_limit(task):
            raise ConfigurationError(listed_limits.NOT_IN_RATE_LIMIT)
    except ConfigurationError as error:
        raise ConfigurationError(f"task {task.name}: {error}") from None


def check_for_workers(task: Task) -> None:
    """Refuse a LockableTask that no worker should start with. Callers may lack the settings that this looks at."""
    check_task(task)
    period = class_option(task, "lock_period")
    if mode_of(class_option(task, "lock_until")) == "succeeded" and period is not None and not callable(period):
        success.check_period(task, values.seconds(period, "lock_period"))


def _check_names(task: Task) -> None:
    if getattr(task, "lock", None) is not None:
        raise ConfigurationError("lock is a call option; on a class, set lock_period")
    if getattr(task, "lock_bypass", None) is not None:
        raise ConfigurationError("lock_bypass is a call option, not one of a class")
    for name in set(dir(task)) - CLASS_OPTIONS:
        if (meant := option_meant_by(name)) and meant != name:
            raise ConfigurationError(f"{name} is not an option; did you mean {meant}?")


def _always_locks(task: Task) -> bool:
    return bool(class_option(task, "lock_period")) or mode_of(class_option(task, "lock_until")) != "period"


def _check_combinations(task: Task) -> None:
    if class_option(task, "debounce_period") and _always_locks(task):
        raise ConfigurationError(debounce.NOT_WITH_A_LOCK)
    mode, limit = class_option(task, "concurrency_replace"), class_option(task, "concurrency_limit")
    if mode is not None and limit is not None and not callable(limit):
        replace_mode(mode, values.count(limit, "concurrency_limit"))


def _check_batches(task: Task) -> None:
    if (name := batches.check_class(task, always_locks=_always_locks(task))) is None:
        return
    parameters_of(task).check_takes_one_value(name, "batch_arg")
    templates = [("concurrency_key", class_option(task, "concurrency_key"))]
    templates += [("run_limits", text) for limit in limits_listed_by(task) for text in (limit.name, limit.cost)]
    for option, text in templates:
        if isinstance(text, str) and name in placeholders(text, option):
            raise batches.uses_the_items(option, name)


def _check_values(task: Task) -> None:
    readers: dict[str, Callable[[object, str], object]] = {
        "lock_period": values.seconds,
        "debounce_period": values.seconds,
        "concurrency_limit": values.count,
        "head_start": values.head_start,
    }
    may_be_methods = set(readers)
    readers |= dict.fromkeys(("debounce_max_wait", "batch_wait", "keep_failed"), values.seconds)
    readers |= dict.fromkeys(("max_deliveries", "batch_size"), values.count)
    readers["concurrency_max_waiting"] = partial(values.count, least=0)
    readers["concurrency_replace"] = partial(values.choice, choices=REPLACE_MODES)
    for option, read in readers.items():
        if (value := getattr(task, option)) is not None and not (callable(value) and option in may_be_methods):
            read(value, option)
    pauses_on_failure(task)
    mode_of(class_option(task, "lock_until"))
    on_locked_of(class_option(task, "on_locked"))
    for option in ("lock_args", "lock_ignore"):
        if (value := getattr(task, option)) is not None:
            parameters_of(task).check(values.names(value, option), option)
    for option in ("lock_key", "concurrency_key", "debounce_key"):
        if (value := getattr(task, option)) is not None and not callable(value):
            parameters_of(task).check(placeholders(values.key(value, option), option), option)
    for limit in limits_listed_by(task):
        parameters_of(task).check(placeholders(limit.name, "run_limits"), "run_limits")
        if isinstance(limit.cost, str):
            parameters_of(task).check(placeholders(limit.cost, "cost"), f"the cost of the {limit}")


def _those_set(task: Task, *options: str) -> str:
    """Those of the options that the task sets, as "a and b"."""
    return " and ".join(option for option in options if getattr(task, option, None) is not None)


class Mistake(NamedTuple):
    """One doubtful use of options on a task's class."""

    #: The end of the sentence "The task NAME ...".
    words: str
    #: The mistake does not affect a call that passes any of these options.
    cured_by: tuple[str, ...] = ()
    #: Whether it is wrong however the task is called.
    is_certain: bool = False


def _mistakes_in(task: Task) -> list[Mistake]:
    return [*_of_its_calls(task), *_idle_max_deliveries(task), *_unfilled_placeholders(task)]


def warn_if_unguarded(task: Task, call_options: Mapping[str, object]) -> None:
    """Log each mistake that affects this call, once in each process."""
    left = _not_yet_logged(task)
    if left and not _is_sent_again(call_options):
        for mistake in list(left):
            if call_options.keys().isdisjoint(mistake.cured_by) and left.pop(mistake, False):
                logger.warning("The task %s %s", task.name, mistake.words)


@once_per_task
def _not_yet_logged(task: Task) -> dict[Mistake, bool]:
    return dict.fromkeys(_of_its_calls(task), True)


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


def _idle_lock_options(task: Task) -> Iterator[Mistake]:
    idle = _those_set(task, "lock_args", "lock_ignore", "lock_key", "lock_until", "on_locked")
    with suppress(ConfigurationError):  # check_task reports a wrong lock_until
        if idle and class_option(task, "lock_period") is None and not _always_locks(task):
            yield Mistake(
                f"sets {idle} but no lock_period, so a call without lock= takes no lock; "
                "set lock_period or lock_until='finished', or lock_period=0 if each call chooses.",
                cured_by=("lock", "lock_until", "lock_bypass"),
            )


def _idle_debounce_options(task: Task) -> Iterator[Mistake]:
    if _has_debounce_for_a_period(task):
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


def _has_debounce_for_a_period(task: Task) -> bool:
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


def task_faults(app: App) -> list[str]:
    """One sentence for each fault, which says what is wrong and what to do."""
    return [fault for task in _tasks_of(app) for fault in _faults_in(task) if fault]


def task_warnings(app: App) -> list[str]:
    """One sentence for each doubtful option. Tasks that share a warning, as through a base class, share a sentence."""
    tasks_by_words: dict[str, list[str]] = {}
    for task in _tasks_of(app):
        for words in _warnings_of(task):
            tasks_by_words.setdefault(words, []).append(task.name)
    return [
        f"{'Each of the tasks' if len(names) > 1 else 'The task'} {', '.join(names)} {words}"
        for words, names in tasks_by_words.items()
    ]


def _tasks_of(app: App) -> list[Task]:
    return [task for name, task in sorted(app.tasks.items()) if not name.startswith("celery.")]


def _faults_in(task: Task) -> Iterator[str | None]:
    yield _own_strategy(task)
    if is_lockable(task):
        yield from (f"The task {task.name} {it.words}" for it in _mistakes_in(task) if it.is_certain)
        return
    if options := _those_set(task, *sorted(_ONLY_OURS)):
        yield f"The task {task.name} {_lacks_our_base(options)}"
    if listed_limits.is_in_rate_limit(task):  # for a LockableTask, check_task says this
        yield f"The task {task.name} stops its workers from starting: {listed_limits.NOT_IN_RATE_LIMIT}."


def _warnings_of(task: Task) -> list[str]:
    if is_lockable(task):
        return [mistake.words for mistake in _mistakes_in(task) if not mistake.is_certain]
    has_another_library = getattr(type(task), "apply_async", None) is not celery.Task.apply_async
    if has_another_library or _those_set(task, *sorted(_ONLY_OURS)):
        return []
    options = _those_set(task, *["debounce"] * _has_debounce_for_a_period(task), *sorted(_MAYBE_OURS))
    return [_lacks_our_base(options)] if options else []


def _lacks_our_base(options: str) -> str:
    return f"sets {options} but is not a LockableTask, so it runs unguarded; give it base=LockableTask."


def _own_strategy(task: Task) -> str | None:
    """Describe the fault if a guarded task replaces Celery's Strategy, which hands its messages to the pool.

    Only Celery's own strategy passes the messages through our guards.
    """
    if task.Strategy == celery.Task.Strategy:
        return None
    cause = f"The task {task.name} replaces Celery's Strategy, as celery-batches does, so"
    if is_lockable(task) and guards_itself(task):
        return f"{cause} a worker cannot hold its lock, concurrency key or run limits; use a Lock in its body instead."
    with suppress(Exception):  # a router may need the arguments of a real call
        if queue := serial_queue_of(task, (), {}):
            return f"{cause} the serial queue {queue!r} cannot run it in its turn; route it to another queue."
    return None
