"""A thread that sends the worker's commands to one Redis server, so that the loop never waits for a reply.

Commands that are queued while one round trip is under way share the next. In an outage they wait here, in order.
A command that a working Redis refuses is set aside and tried again later, so it holds up no other.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import cast

from celery_lockable import threads
from celery_lockable.errors import RedisUnavailable
from celery_lockable.store import Store
from celery_lockable.store.commands import Command, Conversation
from celery_lockable.store.failures import describe, has_timed_out
from celery_lockable.store.refusals import is_large, probe, send_alone

logger = logging.getLogger(__name__)

_LARGEST_BATCH, _LARGEST_RETRY = 100, 10
#: The pause between probes in an outage, and between tries of refused commands.
_RETRY_SECONDS, _REFUSED_SECONDS = 0.2, 1.0
#: What we allow for each command's own work, so that a large batch is not taken for a slow network.
_SECONDS_PER_COMMAND = 0.0002
#: Redis counts as silent once a reply is this much later than three round trips. The first needs time to connect.
_PATIENCE, _FIRST_PATIENCE = 0.025, 0.25

OnReply = Callable[[Conversation[object], object], None]


class CommandSender:
    """Sends conversations' commands to one Redis server in batches, and gives each reply to ``on_reply``."""

    def __init__(self, store: Store, node: str | None, on_reply: OnReply) -> None:
        self._server, self._keys, self._node, self._on_reply = store.server, store.keys, node, on_reply
        self._queue: deque[Conversation[object]] = deque()
        self._refused: deque[Conversation[object]] = deque()
        self._retry_at, self._last_refusal = 0.0, ""
        self._alarm = threads.Alarm()
        self._times: deque[float] = deque(maxlen=3)
        self._due_at = float("inf")
        self.is_down = False
        #: Seconds for one round trip: the best of the last few, as a busy processor only ever adds to it.
        self.round_trip = 0.0

    def start(self) -> None:
        threads.start(threads.Role.COMMANDS, self._run)

    @property
    def is_silent(self) -> bool:
        return self.is_down or monotonic() > self._due_at

    def submit(self, conversation: Conversation[object]) -> None:
        if self.is_down and not conversation.retries_in_outage:
            return self._refuse(conversation)
        self._queue.append(conversation)
        self._alarm.ring()

    def stop_retrying(self, conversation: Conversation[object]) -> None:
        """Fail the conversation's command at once, if it waits here for an outage to end or after a refusal."""
        for waiting in (self._refused, self._queue) if self.is_down else (self._refused,):
            try:
                waiting.remove(conversation)
            except ValueError:
                continue
            self._refuse(conversation)

    def _refuse(self, conversation: Conversation[object]) -> None:
        self._on_reply(conversation, RedisUnavailable("Redis is unavailable"))

    def _run(self) -> None:
        while True:
            while self.is_down:
                for conversation in self._refused + self._queue:
                    if not conversation.retries_in_outage:
                        self.stop_retrying(conversation)
                threads.sleep(_RETRY_SECONDS)
                self._note(self._probe())
            if self._refused and monotonic() >= self._retry_at:
                self._send(_take(self._refused, _LARGEST_RETRY))
            if batch := _take(self._queue, _LARGEST_BATCH):
                self._send(batch)
            elif not self.is_down:
                self._alarm.wait(self._retry_at - monotonic() if self._refused else 60)

    def _send(self, batch: list[Conversation[object]]) -> None:
        began = monotonic() + len(batch) * _SECONDS_PER_COMMAND
        self._due_at = began + (_PATIENCE + 3 * self.round_trip if self._times else _FIRST_PATIENCE)
        replies: list[object]
        commands = [_command_of(each) for each in batch]
        try:
            replies = self._server.send_all(commands)
        except Exception as error:  # the user's function for making a client, say
            replies = [_as_outage(error)] * len(batch)
        if any(isinstance(reply, RedisUnavailable) for reply in replies):
            self._look_into_failures(commands, replies)
        else:
            self._times.append(max(monotonic() - began, 0))
            self.round_trip = min(self._times)
        self._due_at = float("inf")
        again = []
        for conversation, reply in zip(batch, replies, strict=True):
            conversation.has_reached_redis = True
            if conversation.retries_in_outage and isinstance(reply, RedisUnavailable):
                again.append(conversation)
            else:
                self._on_reply(conversation, reply)
        if self.is_down:
            self._queue.extendleft(reversed(again))
        elif again:
            self._refused += again
            if self._retry_at <= monotonic():
                self._retry_at = monotonic() + _REFUSED_SECONDS

    def _look_into_failures(self, commands: list[Command[object]], replies: list[object]) -> None:
        """Check whether the failures mean an outage. If not, retry each failed command and update ``replies``.

        When Redis hangs up on one command, all commands in that round trip fail. So each is sent again alone.
        """
        for index, (command, reply) in enumerate(zip(commands, replies, strict=True)):
            if not isinstance(reply, RedisUnavailable):
                continue
            is_silent = has_timed_out(reply) and not any(map(is_large, commands))  # a probe would only time out too
            if outage := reply if is_silent else self._probe():
                return self._note(outage)
            replies[index] = again = send_alone(self._server, self._keys, command)
            if isinstance(again, RedisUnavailable) and (cause := describe(again)) != self._last_refusal:
                self._last_refusal = cause
                logger.warning("Redis refuses a command (%s), so its call waits. %s", command.script, cause)

    def _probe(self) -> RedisUnavailable | None:
        try:
            return probe(self._server, self._keys, self._node)
        except Exception as error:
            return _as_outage(error)

    def _note(self, outage: RedisUnavailable | None) -> None:
        if outage and not self.is_down:
            logger.warning("Guarded tasks wait until Redis is back. %s", describe(outage))
        elif self.is_down and not outage:
            logger.info("Redis is back; guarded tasks go on")
        self.is_down = outage is not None


def _take(waiting: deque[Conversation[object]], most: int) -> list[Conversation[object]]:
    taken: list[Conversation[object]] = []
    with suppress(IndexError):  # the loop may take one out at any time
        while waiting and len(taken) < most:
            taken.append(waiting.popleft())
    return taken


def _command_of(conversation: Conversation[object]) -> Command[object]:
    return cast(Command[object], conversation.awaited)


def _as_outage(error: Exception) -> RedisUnavailable:
    return RedisUnavailable(f"Redis is unavailable: {describe(error)}")
