"""Runs the limits' coroutines for the loop, which never waits for Redis, the broker or the result backend.

A coroutine starts on the loop. Each thing that it awaits goes to the thread for that service, and the coroutine goes on
in that thread. So a lane's next call is sent even while the loop is busy. The result comes back to the loop.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from time import monotonic
from typing import cast

from celery_lockable.background import callbacks
from celery_lockable.background.blocking_calls import BlockingCalls
from celery_lockable.background.command_sender import CommandSender
from celery_lockable.background.loop import Loop
from celery_lockable.errors import RedisUnavailable
from celery_lockable.store import Store
from celery_lockable.store.commands import BlockingCall, Command, Conversation, Service, T, ignore

#: Redis counts as silent once a pool's thread has waited this many seconds for it.
_POOL_PATIENCE = 0.25


class Conversations:
    """Runs the worker's conversations: coroutines that await Redis commands or blocking calls."""

    def __init__(self, loop: Loop, store: Callable[[], Store]) -> None:
        self._loop, self._store = loop, store
        #: By Cluster node, so that a node that does not answer holds up only its own keys.
        self._senders: dict[str | None, CommandSender] = {}
        self._blocking_calls = {it: BlockingCalls(it, loop.clock, self._answer, self._note_under_way) for it in Service}
        self._lines: dict[Hashable, deque[Conversation[object]]] = {}
        #: The conversations that are not over, each with its ``then`` and its ``line`` (see :meth:`run`).
        self.unfinished: dict[Conversation[object], tuple[Callable[[object], object], Hashable]] = {}
        #: The commands that the pool's threads wait for themselves, by ``id``, and when each reply is overdue.
        self._asked_by_pool: dict[int, float] = {}

    def run(
        self,
        work: Awaitable[T],
        then: Callable[[T | Exception], object],
        *,
        retry_in_outage: bool,
        line: Hashable = None,
    ) -> Conversation[T] | None:
        """Start ``work``, and give ``then`` its result or exception. Return None if the work ended at once.

        With ``retry_in_outage``, work waits out an outage, and goes on from the command that failed. Other work gets
        RedisUnavailable. Work with the same ``line`` is done one piece at a time, in order.
        """
        try:
            conversation = Conversation(work)
        except Exception as error:
            then(error)
            return None
        if conversation.awaited is None:
            then(conversation.result)
            return None
        conversation.retries_in_outage = retry_in_outage
        self.unfinished[conversation] = (cast(Callable[[object], object], then), line)
        if line is not None:
            self._lines.setdefault(line, deque()).append(conversation)
        if line is None or self._lines[line][0] is conversation:
            self._submit(conversation)
        return conversation

    def run_now(self, work: Awaitable[T]) -> T:
        """Do ``work`` in the calling pool thread, and wait. In a known outage, raise RedisUnavailable at once."""
        return Conversation(work).finish(self._send_now)

    def record_later(self, record: Callable[[], object]) -> None:
        """From any thread: write to the result backend, however many tries that takes."""
        call = BlockingCall(Service.BACKEND, record, until_it_works=True)
        self._loop.post(partial(self.run, call, ignore, retry_in_outage=True))

    def cancel_later(self, cancel: Callable[[], object]) -> None:
        """From any thread: cancel a call, however many tries that takes."""
        self._loop.post(
            partial(self.run, BlockingCall(Service.ALL, cancel, until_it_works=True), ignore, retry_in_outage=True)
        )

    def stop_retrying_cancels(self) -> None:
        """Stop retrying cancels, as this worker is leaving. Every other worker has heard the same revokes."""
        for conversation in list(self.unfinished):
            if isinstance(awaited := conversation.awaited, BlockingCall) and awaited.service is Service.ALL:
                conversation.retries_in_outage = False
                self._blocking_calls[Service.ALL].stop_retrying(conversation)

    def time_a_round_trip(self) -> None:
        """Connect and time a reply before the first message, or a distant Redis would seem silent at first."""

        async def ask_twice() -> None:
            for _ in range(2):
                await Command("lease/count", self._store().keys.quarantine[:1], (), ignore)

        self._loop.post(partial(self.run, ask_twice(), ignore, retry_in_outage=False))

    def stop_retrying(self, conversation: Conversation[object]) -> None:
        """Let the conversation finish if it can, but not wait for an outage to end."""
        conversation.retries_in_outage = False
        for sender in list(self._senders.values()):
            sender.stop_retrying(conversation)
        self._blocking_calls[Service.BACKEND].stop_retrying(conversation)

    @property
    def is_redis_down(self) -> bool:
        return True in [sender.is_down for sender in self._senders.copy().values()]

    @property
    def is_redis_silent(self) -> bool:
        """True if Redis is down, or a reply is overdue."""
        if self._asked_by_pool and monotonic() > min(self._asked_by_pool.copy().values(), default=math.inf):
            return True
        return any(sender.is_silent for sender in list(self._senders.values()))

    @property
    def is_waiting(self) -> bool:
        return bool(self.unfinished or self._asked_by_pool)

    @property
    def round_trip(self) -> float:
        return max((sender.round_trip for sender in list(self._senders.values())), default=0)

    @property
    def is_backend_in_trouble(self) -> bool:
        """True if recording a call is likely to take long. That includes its callbacks."""
        return self._blocking_calls[Service.BACKEND].is_in_trouble or callbacks.are_backed_up()

    def _note_under_way(self) -> Callable[[], None]:
        """From any thread: count other work as unfinished, so that a shutdown waits for it. Return what ends that."""
        marker = Conversation(BlockingCall(Service.BACKEND, lambda: None))
        self.unfinished[marker] = (ignore, None)
        return partial(self._answer, marker, None)

    def _submit(self, conversation: Conversation[object]) -> None:
        if isinstance(awaited := conversation.awaited, BlockingCall):
            self._blocking_calls[awaited.service].submit(conversation)
        elif awaited:
            self._sender_for(awaited).submit(conversation)

    def _sender_for(self, command: Command[object]) -> CommandSender:
        server = self._store().server
        node = server.node_of(command.keys[0])
        if node not in self._senders:
            new = CommandSender(self._store(), node, self._answer)
            if self._senders.setdefault(node, new) is new:
                new.start()
        return self._senders[node]

    def _answer(self, conversation: Conversation[object], reply: object) -> None:
        """From any thread: give the conversation its reply, then submit what it awaits next or post its outcome."""
        try:
            conversation.answer(reply)
            if conversation.awaited is not None:
                return self._submit(conversation)
            outcome = conversation.result
        except Exception as error:
            outcome = error
        self._loop.post(partial(self._conclude, conversation, outcome))

    def _conclude(self, conversation: Conversation[object], outcome: object) -> None:
        then, line = self.unfinished.pop(conversation)
        if line is not None:
            self._lines[line].popleft()
            if not self._lines[line]:
                del self._lines[line]
            elif isinstance(outcome, RedisUnavailable) and not self._lines[line][0].retries_in_outage:
                self._answer(self._lines[line][0], outcome)  # fail the next too, or it would overtake the failed one
            else:
                self._submit(self._lines[line][0])
        then(outcome)

    def _send_now(self, awaited: Command[object] | BlockingCall[object]) -> object:
        if not isinstance(awaited, Command):
            return self._store().send(awaited)
        if self._sender_for(awaited).is_down:
            raise RedisUnavailable("Redis is unavailable")
        self._asked_by_pool[id(awaited)] = monotonic() + _POOL_PATIENCE
        try:
            return self._store().send(awaited)
        finally:
            del self._asked_by_pool[id(awaited)]
