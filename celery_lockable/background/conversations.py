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
from typing import Any

from celery_lockable.background.blocking_calls import BlockingCalls, CallbackRunners
from celery_lockable.background.command_sender import CommandSender
from celery_lockable.background.loop import Loop
from celery_lockable.errors import RedisUnavailable
from celery_lockable.store import Store
from celery_lockable.store.commands import BlockingCall, Command, Conversation, Service, T, ignore

#: Redis counts as silent once a pool's thread has waited this many seconds for it.
_POOL_PATIENCE = 0.25


class Conversations:
    """Runs the worker's conversations. ``on_wait`` is called whenever one of them begins to wait for Redis."""

    def __init__(self, loop: Loop, store: Callable[[], Store], on_wait: Callable[[], None]) -> None:
        self._loop, self._store, self._on_wait = loop, store, on_wait
        #: By Cluster node, so that a node that does not answer holds up only its own keys.
        self._senders: dict[str | None, CommandSender] = {}
        self.callbacks = CallbackRunners()
        self._blocking_calls = {it: BlockingCalls(it, loop.clock, self.callbacks, self._on_reply) for it in Service}
        self._in_order: dict[Hashable, deque[Conversation[object]]] = {}
        #: The conversations that are not over, each with its ``then`` and its ``order_key`` (see :meth:`run`).
        self.unfinished: dict[Conversation[object], tuple[Callable[[Any], object], Hashable]] = {}
        #: The commands that the pool's threads wait for themselves, by ``id``, and when each reply is overdue.
        self._asked_by_pool: dict[int, float] = {}

    def run(
        self,
        work: Awaitable[T],
        then: Callable[[T | Exception], object],
        *,
        retry_in_outage: bool,
        order_key: Hashable = None,
    ) -> Conversation[T] | None:
        """Start ``work``, and give ``then`` its result or exception. Return None if the work ended at once.

        With ``retry_in_outage``, work waits out an outage, and goes on from the command that failed. Other work gets
        RedisUnavailable. Work with the same ``order_key`` is done one piece at a time, in order.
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
        self.unfinished[conversation] = (then, order_key)
        if order_key is not None:
            self._in_order.setdefault(order_key, deque()).append(conversation)
        if order_key is None or self._in_order[order_key][0] is conversation:
            self._submit(conversation)
        return conversation

    def run_now(self, work: Awaitable[T]) -> T:
        """Do ``work`` in the calling pool thread, and wait. In a known outage, raise RedisUnavailable at once."""
        return Conversation(work).finish(self._send_now)

    def call_until_it_works(self, service: Service, do: Callable[[], object]) -> None:
        """From any thread: make a blocking call in the background, however many tries that takes."""
        self._loop.post(partial(self.run, BlockingCall(service, do, until_it_works=True), ignore, retry_in_outage=True))

    def time_a_round_trip(self) -> None:
        """Connect and time a reply before the first message, or a distant Redis would seem silent at first."""

        async def ask_twice() -> None:
            for _ in range(2):
                await Command("lease/count", self._store().keys.quarantine[:1], (), ignore)

        self._loop.post(partial(self.run, ask_twice(), ignore, retry_in_outage=False))

    def stop_retrying(self, conversation: Conversation[object]) -> None:
        """Let the conversation finish if it can, but not wait for Redis or the result backend to come back."""
        conversation.retries_in_outage = False
        for sender in list(self._senders.values()):
            sender.stop_retrying(conversation)
        self._blocking_calls[Service.BACKEND].stop_retrying(conversation)

    def stop_retrying_cancels(self) -> None:
        """Stop retrying cancels, as this worker is leaving. Every other worker has heard the same revokes."""
        for conversation in list(self.unfinished):
            if isinstance(awaited := conversation.awaited, BlockingCall) and awaited.service is Service.ALL:
                conversation.retries_in_outage = False
                self._blocking_calls[Service.ALL].stop_retrying(conversation)

    @property
    def is_redis_down(self) -> bool:
        return any(sender.is_down for sender in list(self._senders.values()))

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
        return self._blocking_calls[Service.BACKEND].is_in_trouble or self.callbacks.are_backed_up

    def _submit(self, conversation: Conversation[object]) -> None:
        if isinstance(awaited := conversation.awaited, BlockingCall):
            self._blocking_calls[awaited.service].submit(conversation)
        elif awaited:
            self._sender_for(awaited).submit(conversation)
            self._on_wait()

    def _sender_for(self, command: Command[object]) -> CommandSender:
        node = self._store().server.node_of(command.keys[0])
        if node not in self._senders:
            new = CommandSender(self._store(), node, self._on_reply)
            if self._senders.setdefault(node, new) is new:
                new.start()
        return self._senders[node]

    def _on_reply(self, conversation: Conversation[object], reply: object) -> None:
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
        then, order_key = self.unfinished.pop(conversation)
        if waiting := self._in_order.get(order_key):
            waiting.popleft()
            if not waiting:
                del self._in_order[order_key]
            elif isinstance(outcome, RedisUnavailable) and not waiting[0].retries_in_outage:
                self._on_reply(waiting[0], outcome)  # fail the next too, or it would overtake the failed one
            else:
                self._submit(waiting[0])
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


class Repeater:
    """Runs ``work`` repeatedly, never twice at once. ``work`` returns the seconds until its next run."""

    def __init__(self, work: Callable[[], Awaitable[float]], loop: Loop, conversations: Conversations) -> None:
        self._work, self._loop, self._conversations = work, loop, conversations
        self._due_at, self._is_running = math.inf, False

    def run_soon(self) -> None:
        """From any thread: run the work without waiting for its pause to end."""
        self._loop.post(self._make_due)

    def _make_due(self) -> None:
        self._due_at = 0
        self._run_if_due()

    def _run_if_due(self) -> None:
        if not (self._is_running or self._loop.closed) and monotonic() >= self._due_at:
            self._due_at, self._is_running = math.inf, True
            self._conversations.run(self._work(), self._on_end, retry_in_outage=False)

    def _on_end(self, pause: float | Exception) -> None:
        self._is_running = False
        if isinstance(pause, Exception):
            raise pause
        self._due_at = min(self._due_at, monotonic() + pause)
        self._loop.later(self._due_at - monotonic(), self._run_if_due)
