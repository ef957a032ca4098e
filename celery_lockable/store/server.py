"""One Redis deployment, and the one place where its errors become ours."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import redis
from redis.cluster import RedisCluster
from redis.exceptions import MovedError, NoScriptError, RedisClusterException

from celery_lockable.errors import LockableError, RedisUnavailable
from celery_lockable.store.clients import Recipe
from celery_lockable.store.native import HubLocal
from celery_lockable.store.scripts import script

Argument = str | bytes | int | float
Command = Sequence[Argument]
#: A script's keys and arguments.
Call = tuple[Sequence[str], Sequence[Argument]]

REDIS_ERRORS = (redis.RedisError, RedisClusterException, OSError)

#: Replies that blame the command or its key. Any other refusal (memory, permissions, a replica) is an outage.
_FAULTS = (
    "WRONGTYPE",
    "user_script:",
    "is not an integer",
    "is not a float",
    "is not a valid float",
    "overflow",
)
_OUTAGES = ("OOM", "READONLY", "NOPERM", "MISCONF", "NOREPLICAS", "can't access", "can't run", "ACL")
#: How a server says that it is no longer the primary, or soon will not be.
_DEMOTIONS = ("READONLY", "NOREPLICAS")


def describe(error: BaseException) -> str:
    """The text of an error from Redis, the broker or the result backend, up to where a password could follow.

    Redis repeats the arguments of a login that it does not know. Some redis-py releases list each Sentinel's options.
    """
    text, *secret = re.split(r", with args beginning| : <redis\.", str(error), maxsplit=1)
    if secret:
        error.args = (text,)  # it stays in tracebacks, as the cause
        if wrapped := error.__cause__:  # kombu repeats redis-py's text
            describe(wrapped)
    return text or type(error).__name__


def _translate(error: Exception) -> LockableError:
    text = describe(error)
    if isinstance(error, MovedError) or text.startswith("MOVED "):
        return RedisUnavailable("Redis is unavailable: it is a node of a Cluster; name it with redis+cluster://")
    # For an outage that redis-py has a class for, it strips the word that tells.
    unclassed = type(error) is redis.ResponseError
    if unclassed and any(word in text for word in _FAULTS) and not any(word in text for word in _OUTAGES):
        return LockableError(f"Redis refused a command: {text}")
    return RedisUnavailable(f"Redis is unavailable: {text}")


@contextmanager
def translating_errors() -> Iterator[None]:
    """Wrap any direct use of :attr:`Server.client` or :meth:`Server.connect` in this."""
    try:
        yield
    except REDIS_ERRORS as error:
        raise _translate(error) from error


class _Link:
    """A client, and the idle connections that we keep beside its pool, each with its count of unread replies."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self.clustered = isinstance(client, RedisCluster)
        self.idle: list[tuple[Any, int]] = []
        self.spare: dict[str | None, list[Any]] = {}

    def drop_idle(self) -> None:
        """What broke one connection has likely broken all, and each would cost a timeout to find out."""
        with suppress(IndexError):
            while True:
                self.idle.pop()[0].disconnect()
        for connections in list(self.spare.values()):
            with suppress(IndexError):
                while True:
                    connections.pop().disconnect()


class Server:
    """Safe across threads, greenlets and forks. It connects on first use.

    A command is sent again if its connection turns out to be dead, so everything given to :meth:`execute` or
    :meth:`run` must be safe to run twice. Other commands go through :attr:`client`.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._links = HubLocal()  # by process id

    @property
    def client(self) -> Any:
        """A redis-py client that returns bytes. Do not keep it: another thread or a child may need its own."""
        return self._link().client

    def connect(self, key: str | None = None, **overrides: Any) -> Any:
        """A new connection, for blocking or subscribing; the caller disconnects it. It reaches ``key``."""
        client = self._recipe(**overrides) if overrides else self.client
        if isinstance(client, RedisCluster):
            client = client.get_redis_connection(client.get_node_from_key(key) if key else client.get_random_node())
        connection = _new_connection(client)
        connection.keeps_alive = client  # a Sentinel connection holds its pool only weakly
        return connection

    def spare(self, node: str | None) -> list[Any]:
        """Where to keep connections from :meth:`connect` between uses. It is emptied when the server fails."""
        return self._link().spare.setdefault(node, [])

    def execute(self, *commands: Command) -> list[Any]:
        """Run commands in one round trip, or on a Cluster one each."""
        return [_unwrap(reply) for reply in self._exchange(commands)]

    def count_keys(self, keys: Sequence[str]) -> int:
        """How many of the keys exist. They need not share a hash slot."""
        with translating_errors():
            return int(self.client.exists(*keys))

    def run(self, name: str, keys: Sequence[str], *args: Argument) -> Any:
        """Run the script ``lua/<name>.lua``."""
        return self.run_many(name, [(keys, args)])[0]

    def run_many(self, name: str, calls: Sequence[Call]) -> list[Any]:
        text, sha = script(name)
        replies = self._exchange([(b"EVALSHA", sha, len(keys), *keys, *args) for keys, args in calls])
        for index, reply in enumerate(replies):
            if isinstance(reply, NoScriptError):
                keys, args = calls[index]
                (replies[index],) = self._exchange([(b"EVAL", text, len(keys), *keys, *args)])
        return [_unwrap(reply) for reply in replies]

    def run_unawaited(self, name: str, keys: Sequence[str], *args: Argument) -> None:
        """Send a script whose failure is harmless. It goes whole, as nobody would read a NOSCRIPT."""
        self.execute_unawaited((b"EVAL", script(name).text, len(keys), *keys, *args))

    def execute_unawaited(self, command: Command) -> None:
        with suppress(RedisUnavailable):
            self._exchange([command], awaited=False)

    def _link(self) -> _Link:
        links: dict[int, _Link] = self._links.here()
        return links.get(pid := os.getpid()) or links.setdefault(pid, _Link(self._recipe()))

    def _exchange(self, commands: Sequence[Command], awaited: bool = True) -> list[Any]:
        """The replies, with Redis's refusals among them as exceptions."""
        try:
            link = self._link()
            if link.clustered:
                return [_ask_cluster(link.client, command) for command in commands]
            try:
                return _ask(link, *link.idle.pop(), commands, awaited)
            except (IndexError, redis.ConnectionError):  # none was idle, or it died while it was
                return _ask(link, _new_connection(link.client), 0, commands, awaited)
        except REDIS_ERRORS as error:
            if isinstance(error, RedisClusterException):  # the client may have struck off every node that it knew
                self._links.here().pop(os.getpid(), None)
            raise _translate(error) from error


def _new_connection(client: Any) -> Any:
    pool = client.connection_pool
    connection = pool.connection_class(**pool.connection_kwargs)
    connection.connect()  # left to its first command, a Sentinel connection would not look the primary up
    return connection


def _ask(link: _Link, connection: Any, unread: int, commands: Sequence[Command], awaited: bool) -> list[Any]:
    try:
        # Closing a socket with a reply unread resets it, which could discard an unawaited command behind it.
        while unread and not awaited:
            _read(connection)
            unread -= 1
        connection.send_packed_command([_pack(commands)], check_health=False)
        replies = [_read(connection) for _ in range(unread + len(commands))][unread:] if awaited else []
    except BaseException as error:
        connection.disconnect()
        if isinstance(error, REDIS_ERRORS):
            link.drop_idle()
        raise
    if any(isinstance(reply, Exception) and any(word in str(reply) for word in _DEMOTIONS) for reply in replies):
        connection.disconnect()  # the next connection looks the primary up again
        link.drop_idle()
        link.client.connection_pool.disconnect(inuse_connections=False)
    else:
        link.idle.append((connection, 0 if awaited else len(commands)))
    return replies


def _pack(commands: Sequence[Command]) -> bytes:
    """redis-py's packer is several times slower, and every locked call sends two dozen arguments."""
    parts = []
    for command in commands:
        parts.append(b"*%d\r\n" % len(command))
        for argument in command:
            data = argument if isinstance(argument, bytes) else str(argument).encode()
            parts.append(b"$%d\r\n%b\r\n" % (len(data), data))
    return b"".join(parts)


def _read(connection: Any) -> Any:
    try:
        return connection.read_response()
    except redis.ReadOnlyError as error:
        return redis.ResponseError(f"READONLY {error}")
    except redis.ResponseError as error:
        return error


def _ask_cluster(client: Any, command: Command) -> Any:
    name = command[0].decode() if isinstance(command[0], bytes) else command[0]
    try:
        with suppress(redis.ConnectionError):  # the client then looks the node up again
            return client.execute_command(name, *command[1:])
        return client.execute_command(name, *command[1:])
    except redis.ResponseError as error:
        return error


def _unwrap(reply: Any) -> Any:
    if isinstance(reply, Exception):
        raise _translate(reply) from reply
    return reply
