"""The store: everything that is kept in Redis, and the code that talks to it. Nothing here knows of Celery."""

from __future__ import annotations

from collections.abc import Awaitable, Sequence
from dataclasses import dataclass

from celery_lockable.errors import RedisUnavailable
from celery_lockable.settings import Settings
from celery_lockable.store.commands import BlockingCall, Command, Conversation, T
from celery_lockable.store.keys import Keys
from celery_lockable.store.lease import Lease
from celery_lockable.store.refusals import is_large, probe, send_alone
from celery_lockable.store.renewer import LeaseRenewer
from celery_lockable.store.server import Server, unwrap


@dataclass(frozen=True)
class Store:
    """One Redis under one key prefix: its connections, its lease renewer, its key names and the settings."""

    server: Server
    renewer: LeaseRenewer
    keys: Keys
    settings: Settings

    def run(self, work: Awaitable[T]) -> T:
        """Run a command, or a coroutine that awaits commands, and wait for the result."""
        return Conversation(work).finish(self.send)

    def run_all(self, commands: Sequence[Command[T]]) -> list[T]:
        """Run commands that do not depend on each other in one round trip. Raise the first one's error, if any."""
        replies = self.server.send_all(commands)
        return [command.decode(unwrap(reply)) for command, reply in zip(commands, replies, strict=True)]

    def send(self, command: Command[object] | BlockingCall[object]) -> object:
        """Send a command or make a blocking call. Return Redis's reply undecoded, or what the call returned."""
        if isinstance(command, BlockingCall):
            return command.do()
        try:
            return self.server.send(command)
        except RedisUnavailable:
            if not is_large(command) or probe(self.server, self.keys, self.server.node_of(command.keys[0])):
                raise
        return unwrap(send_alone(self.server, self.keys, command))

    def holds(self, lease: Lease) -> bool:
        """Ask Redis whether the lease is still held."""
        return bool(self.server.run("lease/holds", lease.keys[:1], lease.token))
