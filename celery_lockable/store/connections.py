"""The connections to one Redis server. We keep them ourselves, because redis-py's pool slows each command down."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from socket import SocketType, socket
from typing import Any, TypeAlias

import redis

from celery_lockable.store.clients import Client
from celery_lockable.store.cluster import Cluster
from celery_lockable.store.commands import Words
from celery_lockable.store.failures import REDIS_ERRORS
from celery_lockable.store.replica import Replica, Writes

#: One of redis-py's connection classes, whose methods have no annotations.
Connection: TypeAlias = Any

#: How a server says that it is no longer the primary, or soon will not be.
_DEMOTIONS = ("READONLY", "NOREPLICAS")
#: So many bytes can be written to an idle socket without waiting.
_SOCKET_BUFFER = 8192


class Unanswered:
    """A command that has been sent, and whose reply is still unread. Any one thread may read that reply."""

    def __init__(self, connection: Connection, read: Callable[[bool], list[object]]) -> None:
        self._read = read
        self.descriptor: int = connection._sock.fileno()

    def reply(self, *, wait: bool = True) -> object:
        """Read the reply. A failure is not raised but returned, as redis-py's exception.

        An event loop that has seen the reply arrive does not ``wait``. Half a reply then counts as a broken connection.
        """
        try:
            return self._read(wait)[0]
        except REDIS_ERRORS as error:
            return error


class Link:
    """A client of one server or Cluster node, and its idle connections."""

    def __init__(self, client: Client, replica: Replica) -> None:
        self.client, self.replica = client, replica
        self.is_cluster = isinstance(client, Cluster)  # asked once, as that class makes `isinstance` slow
        self._idle: list[Connection] = []
        #: Idle connections for blocking commands.
        self.spare: list[Connection] = []

    def ask(self, commands: Sequence[Words], writes: Writes | None = None) -> list[object]:
        """Make one round trip. Return the replies, with Redis's refusals among them as exceptions.

        With ``writes``, wait until a replica has whatever the commands have written.
        """
        try:
            return self._ask_on(self._idle.pop(), commands, writes)
        except (IndexError, redis.ConnectionError):  # none was idle, or it died while it was
            return self._ask_on(new_connection(self.client), commands, writes)

    def send_ahead(self, command: Words) -> Unanswered | None:
        """Send a command without blocking, if a connection is ready for that."""
        try:
            connection = self._idle.pop()
        except IndexError:
            return None
        packed = connection.pack_commands([command])
        is_shareable = isinstance(connection._sock, SocketType)  # unlike gevent's and fakeredis's
        has_more_to_send = connection.health_check_interval or self.replica.has_a_question
        if not is_shareable or has_more_to_send or sum(map(len, packed)) > _SOCKET_BUFFER:
            self._idle.append(connection)
            return None
        try:
            connection.send_packed_command(packed)
        except REDIS_ERRORS:  # redis-py has closed the connection
            return None
        return Unanswered(connection, lambda wait: self._use(connection, _read_one, wait))

    def _ask_on(self, connection: Connection, commands: Sequence[Words], writes: Writes | None) -> list[object]:
        if writes and self.replica.has_a_question:
            return self._use(connection, self._ask_with_replica, commands, writes)
        return self._use(connection, _round_trip, commands)

    def _ask_with_replica(self, connection: Connection, commands: Sequence[Words], writes: Writes) -> list[object]:
        return self.replica.ask(partial(_round_trip, connection), commands, writes, connection.socket_timeout)

    def _use(self, connection: Connection, get_replies: Callable[..., list[object]], *args: object) -> list[object]:
        """Get replies on a connection. Then keep it for later, unless it has failed or its server was demoted."""
        try:
            replies = get_replies(connection, *args)
        except BaseException as error:
            connection.disconnect()
            if isinstance(error, REDIS_ERRORS):
                self._drop_idle()
            raise
        errors = [str(reply) for reply in replies if isinstance(reply, Exception)]
        if errors and any(word in error for error in errors for word in _DEMOTIONS):
            connection.disconnect()  # the next connection looks the primary up again
            self._drop_idle()
            self.client.connection_pool.disconnect(inuse_connections=False)
        else:
            self._idle.append(connection)
        return replies

    def _drop_idle(self) -> None:
        """Close every idle connection. What broke one has likely broken all, and each would cost a timeout."""
        self.replica.forget()
        with suppress(IndexError):
            while True:
                self._idle.pop().disconnect()
        with suppress(IndexError):
            while True:
                self.spare.pop().disconnect()


def _round_trip(connection: Connection, commands: Sequence[Words]) -> list[object]:
    is_one = len(commands) == 1  # that is quicker to pack
    connection.send_packed_command(
        connection.pack_command(*commands[0]) if is_one else connection.pack_commands(commands)
    )
    return [_read(connection) for _ in commands]


def _read_one(connection: Connection, wait: bool) -> list[object]:
    if not wait:
        connection._sock.settimeout(0)
    reply = _read(connection)
    if not wait and connection._sock:  # a Sentinel connection closes itself when its server is demoted
        connection._sock.settimeout(connection.socket_timeout)
    return [reply]


def _read(connection: Connection) -> object:
    try:
        return connection.read_response()
    except redis.ReadOnlyError as error:
        return redis.ResponseError(f"READONLY {error}")
    except redis.ResponseError as error:
        return error


def new_connection(client: Client) -> Connection:
    pool = client.connection_pool
    connection = pool.connection_class(**pool.connection_kwargs)
    connection.connect()  # left to its first command, a Sentinel connection would not look the primary up
    return connection


def socket_of(connection: Connection) -> socket | None:
    """Return a connection's socket, to wait on it and on something else at once, which redis-py does not offer."""
    found: socket | None = connection._sock
    return found
