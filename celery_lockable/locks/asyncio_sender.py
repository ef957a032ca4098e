"""Sends the Redis commands of asyncio code, which must never wait for Redis on its loop.

A thread sends them, on the same connections as synchronous code. A command that has been queued is always sent, even
if its task is cancelled or its loop is closed. Commands that are queued during one round trip share the next.

Waking the thread takes about as long as a nearby Redis does. So a lone command is written to a ready connection at
once, and the loop reads the reply when it has come. The thread takes over if the reply is late, is an error, or
asks for more keys.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from celery_lockable import threads
from celery_lockable.per_process import PerProcess
from celery_lockable.store.commands import Command, with_more_keys
from celery_lockable.store.server import Server

#: How long the loop watches for a reply before it leaves that to the thread.
_PATIENCE = 0.05


@dataclass(eq=False)
class _Queued:
    """A command that the thread has yet to finish. See :meth:`AsyncioSender.put`."""

    command: Command[object]
    author: object
    reply: asyncio.Future[object] | None
    first_reply: Callable[[], object] | None


class AsyncioSender:
    """The queue of asyncio commands for one server or Cluster node. Its thread runs :meth:`serve`."""

    def __init__(self, server: Server) -> None:
        self._server, self._alarm = server, threads.Alarm()
        self._queue: dict[_Queued, None] = {}  # in order, and each until it has been answered
        self._loop_watches_until = 0.0  # a time and not a flag, as the loop may be closed meanwhile

    async def ask(self, command: Command[object], author: object) -> object:
        """Return Redis's reply, or the error in its place. The commands of one ``author`` reach Redis in order."""
        is_alone, first_reply = not self._queue and monotonic() > self._loop_watches_until, None
        if is_alone and (sent := self._server.send_ahead(command)):
            try:
                has_come = await self._watch(sent.descriptor)
            except BaseException:  # a cancellation
                self.put(command, author, first_reply=sent.reply)
                raise
            reply = sent.reply(wait=False) if has_come else None
            if has_come and not (isinstance(reply, Exception) or with_more_keys(command, reply)):
                return reply
            first_reply = (lambda: reply) if has_come else sent.reply
        self.put(command, author, future := asyncio.get_running_loop().create_future(), first_reply)
        return await future

    def put(
        self,
        command: Command[object],
        author: object,
        reply: asyncio.Future[object] | None = None,
        first_reply: Callable[[], object] | None = None,
    ) -> None:
        """From any thread: leave a command to the sender's thread, which gives ``reply`` what :meth:`ask` would return.

        If the loop has sent the command already, ``first_reply`` returns Redis's reply to that.
        """
        self._queue[_Queued(command, author, reply, first_reply)] = None
        self._alarm.ring()

    async def _watch(self, descriptor: int) -> object:
        """Wait briefly for a socket to be readable, and return whether it is."""
        loop = asyncio.get_running_loop()
        is_readable, self._loop_watches_until = loop.create_future(), monotonic() + _PATIENCE
        timer = loop.call_later(_PATIENCE, settle, is_readable, False)
        loop.add_reader(descriptor, settle, is_readable, True)
        try:
            return await is_readable
        finally:
            loop.remove_reader(descriptor)
            timer.cancel()
            self._loop_watches_until = 0

    def serve(self) -> None:
        while True:
            self._alarm.wait(60)
            while self._queue:
                self._send_a_batch()

    def _send_a_batch(self) -> None:
        """Send the first command of each author. Within one round trip, the order would not be certain."""
        firsts: dict[object, _Queued] = {}
        for item in list(self._queue):
            firsts.setdefault(item.author, item)
        batch, server = list(firsts.values()), self._server
        try:
            replies = {item: server.finish(item.command, item.first_reply()) for item in batch if item.first_reply}
            unsent = [item for item in batch if not item.first_reply]
            replies.update(zip(unsent, server.send_all([item.command for item in unsent]), strict=True))
        except Exception as error:  # from the user's function for making a client, say
            replies = dict.fromkeys(batch, error)
        for item in batch:
            del self._queue[item]
            if item.reply:
                call_in_loop(item.reply, settle, item.reply, replies[item])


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
