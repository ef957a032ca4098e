"""Commands for asyncio code. A thread sends them, so that no event loop ever waits for Redis.

    holder = await sender.run(store.server, lock.holder())

The thread uses the same connections as synchronous code. A command that has been queued is always sent, even if its
task is cancelled or its loop is closed. Commands that are queued during one round trip share the next.
"""

from __future__ import annotations

import asyncio
import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from celery_lockable.store import native
from celery_lockable.store.commands import Command, T
from celery_lockable.store.server import Server, unwrap


@dataclass(slots=True, eq=False)
class Job:
    command: Command[object]
    #: Gets Redis's reply, or the error in its place, as its result.
    reply: asyncio.Future[object] | None = None
    #: A job of the same sender that must be over before this one is sent. A round trip does not keep their order.
    after: Job | None = None
    is_over: bool = False

    @property
    def is_ready(self) -> bool:
        return self.after is None or self.after.is_over


class Sender:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._queue: deque[Job] = deque()
        self._alarm = native.Alarm()

    def put(self, job: Job) -> None:
        self._queue.append(job)
        self._alarm.ring()

    def serve(self) -> None:
        while True:
            self._alarm.wait(60)
            while self._queue:
                jobs = [self._queue.popleft() for _ in range(len(self._queue))]
                self._queue.extendleft(job for job in reversed(jobs) if not job.is_ready)
                self._send([job for job in jobs if job.is_ready])

    def _send(self, jobs: list[Job]) -> None:
        commands = [job.command for job in jobs]
        try:
            replies = self._server.send_all(commands) if len(jobs) > 1 else [self._server.send(commands[0])]
        except Exception as error:
            replies = [error] * len(jobs)
        for job, reply in zip(jobs, replies, strict=True):
            job.is_over, job.after = True, None
            if job.reply:
                call_in_loop(job.reply, settle, job.reply, reply)


_senders: dict[tuple[Server, str | None], Sender] = {}
os.register_at_fork(after_in_child=_senders.clear)


def sender_for(server: Server, key: str) -> Sender:
    """Each node of a Cluster has its own, so that a node that does not answer delays only its own keys."""
    place = (server, server.node_of(key))
    if place not in _senders and _senders.setdefault(place, new := Sender(server)) is new:
        native.start_thread(new.serve)
    return _senders[place]


async def run(server: Server, command: Command[T]) -> T:
    reply = asyncio.get_running_loop().create_future()
    sender_for(server, command.keys[0]).put(Job(command, reply))
    return command.decode(unwrap(await reply))


def call_in_loop(future: asyncio.Future[object], function: Callable[..., None], *args: object) -> None:
    """From any thread, have the future's loop call the function."""
    with suppress(RuntimeError):  # the loop is closed
        future.get_loop().call_soon_threadsafe(function, *args)


def settle(future: asyncio.Future[object], result: object) -> None:
    if not future.done():
        future.set_result(result)
