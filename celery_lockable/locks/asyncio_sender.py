"""Sends the Redis commands of asyncio code, which must never wait for Redis on its loop.

A thread sends them, on the same connections as synchronous code. A command that has been queued is always sent, even
if its task is cancelled or its loop is closed. Commands that are queued during one round trip share the next.

Waking the thread takes about as long as a nearby Redis does. So a lone command is written to a ready connection at
once, and the loop reads the reply when it has come. The thread takes over if the reply is late, is an error, or
asks for more keys.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from celery_lockable import threads
from celery_lockable.per_process import PerProcess
from celery_lockable.store.commands import Command, with_more_keys
from celery_lockable.store.connections import Unanswered
from celery_lockable.store.server import Server

#: How long the loop watches for a reply before it leaves that to the thread.
_PATIENCE = 0.05


class QueuedCommand:
    """A command that waits to be sent. The future ``reply`` gets Redis's reply, or the error, as its result.

    ``after`` is an earlier command of the same task and sender. It goes first, which one round trip would not ensure.
    """

    is_over = False
    #: Set while the loop watches for the reply. Calling it stops that, and gives the command to the thread.
    leave_to_thread: Callable[[], None] | None = None
    #: Set if the loop has sent the command. Calling it returns Redis's reply.
    first_reply: Callable[[], object] | None = None

    def __init__(
        self, command: Command[object], reply: asyncio.Future[object] | None = None, after: QueuedCommand | None = None
    ) -> None:
        self.command, self.reply = command, reply
        self.after = after if after and not after.is_over else None

    @property
    def is_ready(self) -> bool:
        return self.after is None or self.after.is_over


class AsyncioSender:
    """The queue of asyncio commands for one server or Cluster node. Its thread runs :meth:`serve`."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._queue: deque[QueuedCommand] = deque()
        self._alarm = threads.Alarm()
        self._is_sending = False
        self._loop_watches_until = 0.0  # a time and not a flag, as the loop may be closed meanwhile

    def put(self, item: QueuedCommand) -> None:
        if item.after and item.after.leave_to_thread:
            item.after.leave_to_thread()
        is_alone = not (item.after or self._queue or self._is_sending) and monotonic() > self._loop_watches_until
        if is_alone and item.reply and (sent := self._server.send_ahead(item.command)):
            self._watch_in_loop(item, item.reply, sent)
        else:
            self._give_to_thread(item)

    def _watch_in_loop(self, item: QueuedCommand, future: asyncio.Future[object], sent: Unanswered) -> None:
        def stop_watching() -> None:
            loop.remove_reader(sent.descriptor)
            timer.cancel()
            item.leave_to_thread, self._loop_watches_until = None, 0

        def leave_to_thread() -> None:
            stop_watching()
            item.first_reply = sent.reply
            self._give_to_thread(item)

        def read() -> None:
            stop_watching()
            reply = sent.reply(wait=False)
            if isinstance(reply, Exception) or with_more_keys(item.command, reply):
                item.first_reply = lambda: reply
                return self._give_to_thread(item)
            item.is_over = True
            settle(future, reply)

        loop = future.get_loop()
        item.leave_to_thread, self._loop_watches_until = leave_to_thread, monotonic() + _PATIENCE
        timer = loop.call_later(_PATIENCE, leave_to_thread)
        loop.add_reader(sent.descriptor, read)

    def _give_to_thread(self, item: QueuedCommand) -> None:
        self._queue.append(item)
        self._alarm.ring()

    def serve(self) -> None:
        while True:
            self._alarm.wait(60)
            while self._queue:
                self._is_sending = True
                self._send_what_is_ready()

    def _send_what_is_ready(self) -> None:
        items = [self._queue.popleft() for _ in range(len(self._queue))]
        self._queue.extendleft(item for item in reversed(items) if not item.is_ready)
        items = [item for item in items if item.is_ready]
        try:
            replies = self._replies_to(items)
        except Exception as error:  # from the user's function for making a client, say
            replies = dict.fromkeys(items, error)
        self._is_sending = False
        for item in items:
            item.is_over = True
            if item.reply:
                call_in_loop(item.reply, settle, item.reply, replies[item])

    def _replies_to(self, items: list[QueuedCommand]) -> dict[QueuedCommand, object]:
        replies = {item: self._server.finish(item.command, item.first_reply()) for item in items if item.first_reply}
        unsent = [item for item in items if not item.first_reply]
        return replies | dict(zip(unsent, self._server.send_all([item.command for item in unsent]), strict=True))


_senders: PerProcess[dict[tuple[Server, str | None], AsyncioSender]] = PerProcess(dict)


def sender_for(server: Server, key: str) -> AsyncioSender:
    """Return the sender for ``key``. Each Cluster node has its own, so a silent node delays only its own keys."""
    senders, place = _senders.get(), (server, server.node_of(key))
    if place not in senders and senders.setdefault(place, new := AsyncioSender(server)) is new:
        threads.start(threads.Role.ASYNCIO_COMMANDS, new.serve)
    return senders[place]


def call_in_loop(future: asyncio.Future[object], function: Callable[..., None], *args: object) -> None:
    """From any thread, have the future's loop call the function."""
    with suppress(RuntimeError):  # the loop is closed
        future.get_loop().call_soon_threadsafe(function, *args)


def settle(future: asyncio.Future[object], result: object) -> None:
    if not future.done():
        future.set_result(result)
