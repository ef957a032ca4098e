"""Reads one call's options, laid over its task's, and works out the call's lock, lane and other limits from them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any, Literal, TypeVar, get_args

from celery_lockable import values
from celery_lockable.calls import listed_limits
from celery_lockable.calls.key import Parameters, as_dict, convert_models, key_data
from celery_lockable.compat.types import Task
from celery_lockable.compat.validation import Arguments
from celery_lockable.errors import ConfigurationError
from celery_lockable.model.header import (
    CALL_OPTIONS,
    FIRST_CALL_OPTIONS,
    LATER_CALL_OPTIONS,
    Header,
    LanePart,
    LockPart,
)
from celery_lockable.model.run_limits import RunLimit
from celery_lockable.model.second_calls import REPLACE_MODES, Circumstances, Debounce, Replace
from celery_lockable.model.task_class import class_option, guards_itself, is_lockable, pauses_on_failure
from celery_lockable.outcome import Conflict
from celery_lockable.scheduler import batches
from celery_lockable.scheduler.batches import Batch, batch_arg_of, batch_for
from celery_lockable.scheduler.debounce import debounce_for
from celery_lockable.settings import Settings
from celery_lockable.task_locks import joining
from celery_lockable.text import probably_meant

CLASS_OPTIONS = FIRST_CALL_OPTIONS - {"lock", "lock_bypass"} | {"lock_period", "lock_args", "lock_ignore"}

#: These are options of a class too, which a call cannot have. A near miss of one may be the task's own attribute.
LATER_CLASS_OPTIONS = frozenset({"run_limits", "keep_failed", "concurrency_on_failure", "concurrency_max_waiting"})
LATER_CLASS_OPTIONS |= {"batch_arg", "batch_size", "batch_wait"}

T = TypeVar("T")
LockUntil = Literal["period", "started", "finished", "succeeded"]
OnLocked = Literal["raise", "join"] | Callable[[Conflict], object]
ReplaceMode = Literal["waiting", "running"]

_MODES = get_args(LockUntil)
_OUR_PREFIXES = ("lock_", "concurrency_", "on_lock")
_INSTEAD = {"lock_period": "; on a call, pass lock=", "run_limits": "; it may be a method of the arguments"}


def take_call_options(options: dict[str, object]) -> dict[str, object]:
    """Remove our options from ``options``, which leaves Celery's, and return them."""
    ours = {name: options.pop(name) for name in list(options) if _looks_like_ours(name)}
    for name in ours.keys() - CALL_OPTIONS:
        if name in CLASS_OPTIONS | LATER_CLASS_OPTIONS:
            raise ConfigurationError(f"{name} is an option of the task's class{_INSTEAD.get(name, '')}")
        raise ConfigurationError(f"{name} is not a call option; those are {', '.join(sorted(CALL_OPTIONS))}")
    if ours.get("lock", 0) is None and len(ours) > 1:  # lock=None means no lock, even beside a lock_key
        ours["lock"] = 0
    return {name: value for name, value in ours.items() if value is not None}


@lru_cache(maxsize=1024)
def _looks_like_ours(name: str) -> bool:
    return name in CALL_OPTIONS | LATER_CLASS_OPTIONS or name.startswith(_OUR_PREFIXES) or bool(option_meant_by(name))


@lru_cache(maxsize=1024)
def option_meant_by(name: str) -> str | None:
    """The option of which ``name`` is likely a misspelling."""
    close = probably_meant(name, CLASS_OPTIONS | {"lock_bypass"}, 0.85)
    return close if close and close[0] == name[0] else None


def replace_mode(given: object, limit: int) -> str:
    """Check a value of ``concurrency_replace``, also against the lane's limit, and return it."""
    mode = values.choice(given, "concurrency_replace", REPLACE_MODES)
    if mode == "running" and limit != 1:
        raise ConfigurationError(f"concurrency_replace='running' needs a concurrency_limit of 1, not {limit}")
    return mode


def once_per_task(work: Callable[[Task], T]) -> Callable[[Task], T]:
    """Keep the function's result on the task. ``lru_cache`` would keep every task, and so its app, alive."""
    name = f"_lockable_{work.__name__}"

    def kept(task: Task) -> T:
        known: dict[str, T] = vars(task)
        return known[name] if name in known else known.setdefault(name, work(task))

    return kept


@once_per_task
def limits_listed_by(task: Task) -> tuple[RunLimit, ...]:
    """The task's ``run_limits``, with their names not yet filled in. Empty if ``run_limits`` is a method."""
    listed = class_option(task, "run_limits")
    return () if listed_limits.is_method(listed) else listed_limits.read(listed)


parameters_of = once_per_task(Parameters)


def mode_of(value: object) -> str:
    return "period" if value is None else values.choice(value, "lock_until", _MODES)


def on_locked_of(value: object) -> Callable[..., object] | str | None:
    """Check a value of ``on_locked``, and return it."""
    if value is None or callable(value):
        return value
    if isinstance(value, str) and (word := value.strip().lower()) in ("raise", "join"):
        return word
    raise values.wrong("on_locked", "a function, 'raise' or 'join'", value)


class CallOptions:
    """A call's options together with its task's; the call's win. ``task`` is None if this process lacks its code."""

    def __init__(
        self,
        name: str,
        task: Task | None,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        given: Mapping[str, object],
    ) -> None:
        self.name, self._task, self.given = name, task, given
        self._class = task if is_lockable(task) else None
        self._args, self._kwargs = args, kwargs
        self.on_locked = on_locked_of(self._call_or_class("on_locked"))

    @classmethod
    def of_running(cls, task: Task) -> CallOptions:
        """The task's own options, with the arguments of the call that it is running."""
        return cls(task.name, task, task.request.args or (), task.request.kwargs or {}, {})

    @property
    def asks_for_guard(self) -> bool:
        return bool(self.given) or (self._class is not None and guards_itself(self._class))

    def lock(self, settings: Settings, ticket: str) -> LockPart | None:
        mode = mode_of(self._call_or_class("lock_until"))
        period = values.seconds(self.given.get("lock", 0), "lock")
        if "lock_bypass" in self.given and values.flag(self.given["lock_bypass"], "lock_bypass"):
            return None
        if (own := self._computed("lock_period")) is not None:
            period = values.seconds(own, "lock_period") or period
        if mode == "period" and not period:
            if "lock_key" in self.given and "lock" not in self.given and self._call_or_class("lock_period") is None:
                raise ConfigurationError("lock_key alone takes no lock: pass lock=SECONDS or lock_until= with it")
            return None
        if mode != "succeeded":
            return LockPart(self.lock_key(), mode, period or settings.queued_period, ticket)
        if not period:
            raise ConfigurationError("lock_until='succeeded' needs a period: set lock_period, or pass lock=SECONDS")
        if self._class is None:
            raise ConfigurationError(f"lock_until='succeeded' needs a LockableTask, which {self.name} is not")
        return LockPart(self.lock_key(), "finished", settings.queued_period, ticket, keeps=period, digest=self.digest())

    @property
    def locks_until_success(self) -> bool:
        return mode_of(self._call_or_class("lock_until")) == "succeeded"

    def digest(self) -> str:
        """The md5 of the arguments, by which a call with another's ``lock_key`` is told from a true duplicate."""
        if self._call_or_class("lock_key") is None:
            return ""
        try:
            return self._key_from_arguments().removeprefix(self.name).removeprefix(":")
        except ConfigurationError as error:
            raise ConfigurationError(
                f"{self.name}: lock_until='succeeded' compares the calls' arguments, and JSON cannot encode one of "
                "these. Leave it out with lock_ignore."
            ) from error

    def lock_key(self) -> str:
        return self.key("lock_key") or self._key_from_arguments()

    def _key_from_arguments(self) -> str:
        only, ignore = getattr(self._class, "lock_args", None), getattr(self._class, "lock_ignore", None)
        only = None if only is None else values.names(only, "lock_args")
        if only == ():
            return self.name
        return self.default_key("lock_key", only, values.names(ignore, "lock_ignore") if ignore else ())

    def default_key(self, option: str, only: Sequence[str] | None = None, ignore: Sequence[str] = ()) -> str:
        """The task's name and the md5 of its arguments. ``option`` is what would give another key."""
        if self._task is None:
            raise ConfigurationError(f"the code of {self.name} is not at hand to bind its arguments; pass {option}=")
        args, kwargs = self._args, self._kwargs
        if self._parameters.validate:
            args, kwargs = convert_models(self._validated or (args, kwargs), key_data)
        return f"{self.name}:{self._parameters.digest(args, kwargs, only, ignore, option)}"

    def lane(self) -> LanePart | None:
        key = self.key("concurrency_key")
        if key is None:
            if "concurrency_limit" in self.given:
                raise ConfigurationError("concurrency_limit needs a concurrency_key")
            return None
        limit = 1 if self._call_or_class("concurrency_limit") is None else self.given.get("concurrency_limit")
        if limit is None:
            limit = self._computed("concurrency_limit")
        return LanePart(key, values.count(limit, "concurrency_limit"))

    def head_start(self, header: Header) -> float:
        """Return the call's head start. Refuse the options that only a call which waits in ``header``'s way can use."""
        given = self.given["head_start"] if "head_start" in self.given else self._computed("head_start")
        seconds = 0 if given is None else values.head_start(given, "head_start")
        has_key = header.lane or class_option(self._class, "concurrency_key") is not None
        if seconds and self._task and not (has_key or header.debounce or self._class_makes_calls_wait()):
            raise ConfigurationError("head_start does nothing without a concurrency_key or run_limits")
        if not has_key and pauses_on_failure(self._class):
            raise ConfigurationError("concurrency_on_failure needs a concurrency_key")
        if not has_key and class_option(self._class, "concurrency_max_waiting") is not None:
            raise ConfigurationError("concurrency_max_waiting needs a concurrency_key")
        return seconds

    def _class_makes_calls_wait(self) -> bool:
        is_set = any(class_option(self._class, option) is not None for option in ("run_limits", "batch_arg"))
        return is_set or bool(class_option(self._class, "debounce_period"))

    def run_limits(self) -> tuple[RunLimit, ...]:
        if self._class is None or (listed := class_option(self._class, "run_limits")) is None:
            return ()
        if listed_limits.is_method(listed):
            limits = listed_limits.read(self._computed("run_limits"))
            for limit in limits:
                self._refuse_if_unfilled(limit.name, "run_limits")
                if isinstance(limit.cost, str):
                    raise ConfigurationError(
                        f"the run_limits method of {self.name} gave the {limit} the cost {limit.cost!r}; give a number"
                    )
            return limits
        return listed_limits.filled_in(limits_listed_by(self._class), self.filled_in)

    @property
    def answers_second_calls(self) -> bool:
        """Whether the call may debounce, replace or join. This quick test spares other calls the full checks."""
        own = self._class and (self._call_or_class("debounce_period"), self._call_or_class("concurrency_replace"))
        may_join = self.on_locked == "join" or self.locks_until_success
        return may_join or own not in (None, (None, None)) or not LATER_CALL_OPTIONS.isdisjoint(self.given)

    def answer_second_calls(self, header: Header, call: Circumstances) -> None:
        """Add debounce, replace and join to a first attempt's header, which must have its lock and lane already."""
        header.debounce, header.replaces = self._debounce(header, call), self._replace(header, call)
        header.joins = self.on_locked == "join" and self._may_join(header, call)
        if header.lock and header.lock.keeps and self.on_locked != "raise":
            with suppress(ConfigurationError):  # without stored results, say, a duplicate is skipped as usual
                header.joins = self._may_join(header, call)

    def check_items(self) -> int | str | None:
        """Refuse a ``batch_arg`` that is no list. Return its place among the arguments, or None if it has none."""
        if (name := batch_arg_of(self._class)) is None:
            return None
        place = self._parameters.place_of(name, self._args, self._kwargs)
        if place is not None and not isinstance(items := self._argument_at(place), (list, tuple)):
            raise ConfigurationError(
                f"{self.name}: {name!r} is its batch_arg, so it must be a list, not a {type(items).__name__}; "
                "put a single item in brackets"
            )
        return place

    def batch(self, header: Header, place: int | str, call: Circumstances) -> Batch | None:
        """Return the batch that the call adds to, or None if it runs alone. Its items are at ``place``."""
        assert self._class
        return batch_for(self._class, header, call, len(self._argument_at(place)), self._batch_key)

    def _batch_key(self, batch_arg: str) -> str:
        try:
            return self.default_key("batch_key", ignore=[batch_arg])
        except ConfigurationError:
            return f"{self.name}:{self._parameters.pickled_digest(self._args, self._kwargs, batch_arg)}"

    def _argument_at(self, place: int | str) -> Any:
        return self._args[place] if isinstance(place, int) else self._kwargs[place]

    def _debounce(self, header: Header, call: Circumstances) -> Debounce | None:
        given = self.given["debounce_period"] if "debounce_period" in self.given else self._computed("debounce_period")
        if given is None:
            if alone := {"debounce_key", "debounce_max_wait"} & self.given.keys():
                raise ConfigurationError(f"{' and '.join(sorted(alone))} alone debounces nothing: pass debounce_period")
            return None
        most = self._call_or_class("debounce_max_wait")
        return debounce_for(
            header, call, given, most, lambda: self.key("debounce_key") or self.default_key("debounce_key")
        )

    def _replace(self, header: Header, call: Circumstances) -> Replace | None:
        if (given := self._call_or_class("concurrency_replace")) is None:
            return None
        lane = header.lane
        if lane is None:
            if callable(self._call_or_class("concurrency_key")) and "concurrency_replace" not in self.given:
                return None  # the method gives this call no key
            raise ConfigurationError("concurrency_replace needs a concurrency_key")
        return Replace(replace_mode(given, lane.limit), call.group, call.parent)

    def _may_join(self, header: Header, call: Circumstances) -> bool:
        if header.lock is None and values.flag(self.given.get("lock_bypass", False), "lock_bypass"):
            return False
        if header.lock is None or header.lock.mode == "period":
            raise ConfigurationError("on_locked='join' needs lock_until='started' or 'finished'")
        if self._task is not None and self._class is None:
            raise ConfigurationError(f"on_locked='join' needs a LockableTask, which {self.name} is not")
        return joining.can_share_results(call)

    def filled_in(self, text: str) -> str:
        """A run limit's name or cost, with its placeholders filled in from this call's arguments."""
        return self._from_arguments(partial(self._parameters.format, text, "run_limits"))

    def key(self, option: str) -> str | None:
        """The ``lock_key``, ``concurrency_key`` or ``debounce_key`` that the call or its class gives, filled in."""
        value = self._call_or_class(option)
        if value is None:
            return None
        if option not in self.given:
            if isinstance(value, str):
                value = self._from_arguments(partial(self._parameters.format, value, option))
            else:
                value = self._computed(option)
                self._refuse_if_unfilled(value, option)
        elif self._task and isinstance(value, str) and "{" in value and self._parameters.is_template(value):
            raise ConfigurationError(f"on a call, {option} is the key itself, so fill in {value!r:.80} first")
        return values.key(value, option)

    def has_arguments_of(self, other: CallOptions) -> bool:
        return (tuple(self._args), self._kwargs) == (tuple(other._args), other._kwargs)

    def _refuse_if_unfilled(self, name: object, option: str) -> None:
        """Refuse a method's result that still has a placeholder, as every call would then get the same name."""
        if isinstance(name, str) and "{" in name and self._parameters.unfilled_in(name, self._args, self._kwargs):
            raise ConfigurationError(
                f"the {option} method of {self.name} returned {values.shown(name)}, which is not filled in; "
                "write an f-string"
            )

    def _call_or_class(self, option: str) -> object:
        return self.given[option] if option in self.given else getattr(self._class, option, None)

    def _computed(self, option: str) -> object:
        """The class's option or, if that is a method, its result for this call."""
        value = getattr(self._class, option, None)
        return self._from_arguments(partial(self._call_method, option, value)) if callable(value) else value

    def _call_method(
        self, option: str, method: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        if name := batch_arg_of(self._class):
            hidden = batches.HiddenItems(batches.uses_the_items(option, name))
            place = self._parameters.place_of(name, args, kwargs)
            args = [hidden if index == place else value for index, value in enumerate(args)]
            kwargs = {key: hidden if key == place else value for key, value in kwargs.items()}
        if isinstance(result := method(*args, **kwargs), batches.HiddenItems):
            raise batches.uses_the_items(option, str(name))
        return result

    @property
    def _parameters(self) -> Parameters:
        assert self._task is not None
        return parameters_of(self._task)

    @cached_property
    def _validated(self) -> Arguments | None:
        """The arguments of a pydantic task, with models in place of dicts.

        None if they fail validation here. That is for the worker to report, as some validators work only there.
        """
        if validate := self._parameters.validate:
            with suppress(Exception):
                return validate(self._args, self._kwargs)
        return None

    def _from_arguments(self, read: Callable[[Sequence[object], Mapping[str, object]], T]) -> T:
        """Call ``read``, which is a format string or a method, with the call's arguments.

        For a pydantic task, ``read`` gets the models. If it fails on those, it is tried again with dicts.
        """
        if not self._parameters.validate:
            return read(self._args, self._kwargs)
        wrong_shape = (ConfigurationError, TypeError, AttributeError, LookupError)
        if self._validated is None:
            try:
                return read(self._args, self._kwargs)
            except wrong_shape as error:
                raise ConfigurationError(
                    f"{self.name}: its options need this call's arguments, which do not pass pydantic's validation"
                ) from error
        try:
            return read(*self._validated)
        except wrong_shape:
            with suppress(*wrong_shape):
                return read(self._args, self._kwargs)
            with suppress(*wrong_shape):
                return read(*convert_models(self._validated, as_dict))
            raise
