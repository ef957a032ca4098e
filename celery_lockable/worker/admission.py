"""Decides what to do with a message that has just arrived. It does no I/O: the message goes in, a plan comes out."""

from __future__ import annotations

from dataclasses import dataclass, replace

from celery.app.task import Context

from celery_lockable.calls.options import CallOptions
from celery_lockable.compat.types import App, Message, Task
from celery_lockable.model.header import CALL_OPTIONS, HEADER, Header, MalformedHeader, NewerHeader
from celery_lockable.model.message import fields_of, is_redelivered, rejections_of, request_in
from celery_lockable.model.second_calls import Circumstances, group_of
from celery_lockable.model.task_class import class_option, guards_itself, is_lockable
from celery_lockable.scheduled_calls.migration import translate_header
from celery_lockable.settings import Settings


@dataclass(frozen=True)
class Guard:
    """The plan to ask the limits that ``header`` names. The other fields are as in ``limits.protocol.Received``."""

    header: Header
    attempt: str | None
    first_delivery: bool


@dataclass(frozen=True)
class Fail:
    """The plan to record the call's failure, as no worker could run it."""

    error: Exception


@dataclass(frozen=True)
class CannotGuard:
    """The plan to neither run nor drop the call, as another worker may be able to run it."""

    reason: str


#: None leaves the call to Celery, which runs it, or reports an unknown task or an unreadable body.
Plan = Guard | Fail | CannotGuard | None


def is_guarded(app: App, message: Message) -> bool:
    """Whether the message's header, its call options or its task's class asks for a limit."""
    fields = fields_of(message)
    name = fields.get("task")
    if not isinstance(name, str) or "id" not in fields:
        return False
    if HEADER in message.headers or not CALL_OPTIONS.isdisjoint(message.properties):
        return True
    task = app.tasks.get(name)
    return is_lockable(task) and guards_itself(task)


def plan_for(
    app: App, settings: Settings, message: Message, header: Header | None = None, *, is_serial: bool = False
) -> Plan:
    """Make the plan for a guarded message. Pass ``header`` if it has been read already."""
    try:
        return _Arrival(app, settings, message, is_serial).plan(header)
    except MalformedHeader as error:
        return Fail(error)
    except NewerHeader as error:
        return CannotGuard(str(error))
    except Exception as error:
        return CannotGuard(f"{type(error).__name__}: {error}")


class _Arrival:
    """The facts about one message from which its plan follows."""

    def __init__(self, app: App, settings: Settings, message: Message, is_serial: bool) -> None:
        self._app, self._settings, self._message, self._is_serial = app, settings, message, is_serial
        self._fields = fields = fields_of(message)
        self._name, self._id, self._retries = fields["task"], fields["id"], fields.get("retries") or 0
        self._rejections, self._is_redelivered = rejections_of(message), is_redelivered(message)

    def plan(self, header: Header | None) -> Plan:
        header = header or Header.decode(translate_header(self._message.headers.get(HEADER)), self._name, self._id)
        header = header and header.for_attempt(self._retries, self._rejections)
        task = self._app.tasks.get(self._name)
        # A sender that lacks the task's code cannot put its run limits in the header.
        has_run_limits = class_option(task, "run_limits") is not None
        if header and header.options is None and (header.limits or header.joined or not has_run_limits):
            return self._guard(header, None)
        request = request_in(self._message)
        try:
            return self._from_options(task, request, header) if task and request else None
        except Exception as error:  # a wrong option, or an error in the task's own key method
            return Fail(error)

    def _from_options(self, task: Task, request: Context, header: Header | None) -> Guard:
        """Make the plan from the call's options, working out the limits that its sender did not."""
        # A sender without this package leaves its call options in the message's properties.
        given = header.options if header else {name: self._message.properties.get(name) for name in CALL_OPTIONS}
        given = {name: value for name, value in (given or {}).items() if value is not None}
        options = CallOptions(self._name, task, request.args, request.kwargs, given)
        lacks_only_run_limits = header is not None and header.options is None
        header = header or Header(self._name, self._id, self._retries)
        lock, lane = header.lock, header.lane
        ticket = lock.ticket if lock else header.call.id if header.call else None
        attempt = f"{self._id}.{self._retries}.{self._fields.get('replaced_task_nesting') or 0}"
        limits = header.limits or options.run_limits()
        if not lacks_only_run_limits:
            lock = lock or options.lock(self._settings, ticket or attempt)
            lane = lane or options.lane()
        header = replace(header, lock=lock, lane=lane, options=None, limits=limits)
        is_first_attempt = not (
            self._retries or self._rejections or lacks_only_run_limits or (header.call and header.call.ticket)
        )
        if is_first_attempt and options.answers_second_calls:
            has_no_time = header.order is None
            options.answer_second_calls(header, self._circumstances(task, request))
            if has_no_time and self._is_redelivered:  # it may be far older than the calls that it would replace
                header.replaces, debounce = None, header.debounce
                header.debounce = debounce and replace(debounce, key=f"{debounce.key} (redelivered)")
        options.check_items()
        header.head_start = header.head_start or options.head_start(header)
        return self._guard(header, None if ticket else attempt)

    def _circumstances(self, task: Task, request: Context) -> Circumstances:
        return Circumstances(
            is_in_a_workflow=any((request.callbacks, request.errbacks, request.chain, request.chord, request.group)),
            is_delayed=bool(request.eta),
            is_eager=False,
            ignores_result=bool(request.ignore_result or getattr(task, "ignore_result", False)),
            group=group_of(request.group, request.chain),
            parent=str(request.parent_id or ""),
            serial_queue=lambda: self._message.delivery_info.get("routing_key") if self._is_serial else None,
            backend=lambda: task.backend,
        )

    def _guard(self, header: Header, attempt: str | None) -> Guard:
        """Make the ``Guard`` plan, deciding whether this message is a new call or the broker's copy of an earlier one.

        The ticket cannot tell: plain calls may share a task id, and a dead letter may be sent back twice. The second
        call must run, so it counts as new unless it may be a copy. A Redis broker copies a message that waits for its
        ETA past the visibility timeout, and the original then lacks the ``redelivered`` flag.
        """
        may_share_name = (attempt is not None and not self._fields.get("eta")) or self._rejections > 0
        return Guard(header, attempt, first_delivery=may_share_name and not self._is_redelivered)
