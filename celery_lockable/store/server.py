"""One Redis deployment, and the one place where its errors become ours."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import redis
from redis.exceptions import AskError, MovedError, NoScriptError, RedisClusterException, TryAgainError

from celery_lockable.errors import LockableError, RedisUnavailable
from celery_lockable.store.clients import Recipe
from celery_lockable.store.cluster import RUN_WHILE_MOVING, Cluster, for_cluster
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
    """A client of one server, and the connections that we keep beside its pool."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self.idle: list[tuple[Any, int]] = []  # each with its count of unread replies
        self.spare: list[Any] = []

    def ask(self, commands: Sequence[Command], awaited: bool = True) -> list[Any]:
        """The replies, with Redis's refusals among them as exceptions."""
        try:
            return _ask(self, *self.idle.pop(), commands, awaited)
        except (IndexError, redis.ConnectionError):  # none was idle, or it died while it was
            return _ask(self, _new_connection(self.client), 0, commands, awaited)

    def drop_idle(self) -> None:
        """What broke one connection has likely broken all, and each would cost a timeout to find out."""
        with suppress(IndexError):
            while True:
                self.idle.pop()[0].disconnect()
        with suppress(IndexError):
            while True:
                self.spare.pop().disconnect()


class Server:
    """Safe across threads, greenlets and forks. It connects on first use.

    A command is sent again if its connection turns out to be dead, so everything given to :meth:`execute` or
    :meth:`run` must be safe to run twice. Other commands go through :attr:`client`.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._links = HubLocal()  # by process id, and a Cluster's nodes by process id and name
        # By process id, the Cluster client that last heard where the slots are. Any thread may read its map.
        self._maps: dict[int, Cluster] = {}

    @property
    def client(self) -> Any:
        """A redis-py client that returns bytes. Do not keep it: another thread or a child may need its own."""
        return self._link().client

    def node_of(self, key: str) -> str | None:
        """The name of the Cluster node that has ``key``, as far as is known without any I/O."""
        with suppress(KeyError, RedisClusterException):
            return str(self._maps[os.getpid()].get_node_from_key(key).name)
        return None

    def connect(self, key: str | None = None, **overrides: Any) -> Any:
        """A new connection, for blocking or subscribing; the caller disconnects it. It reaches ``key``."""
        client = self._recipe(**overrides) if overrides else self._link_to(key).client if key else self.client
        if isinstance(client, Cluster):
            client = client.get_redis_connection(client.get_node_from_key(key) if key else client.get_random_node())
        connection = _new_connection(client)
        connection.keeps_alive = client  # a Sentinel connection holds its pool only weakly
        return connection

    def spare(self, key: str) -> list[Any]:
        """Where to keep connections from :meth:`connect` between uses. It is emptied when the server fails."""
        return self._link_to(key).spare

    def execute(self, *commands: Command) -> list[Any]:
        """Run commands in one round trip, or on a Cluster one each."""
        return [_unwrap(reply) for reply in self._exchange(commands)]

    def count_keys(self, keys: Sequence[str]) -> int:
        """How many of the keys exist. They need not share a hash slot."""
        with translating_errors():
            return int(self.client.exists(*keys))

    def run(self, name: str, keys: Sequence[str], *args: Argument) -> Any:
        """Run the script ``lua/<name>.lua``. If it asks for keys that were not declared, run it again with them."""
        more: Sequence[str] = ()
        while True:
            (reply,) = self.run_many(name, [((*keys, *more), args)])
            if not (isinstance(reply, list) and reply[:1] == [b"declare these keys"]):
                return reply
            more = [key.decode() for key in reply[1:]]

    def run_many(self, name: str, calls: Sequence[Call]) -> list[Any]:
        """Like :meth:`run_each`, but raise the first error."""
        return [_unwrap(reply) for reply in self.run_each(name, calls)]

    def run_each(self, name: str, calls: Sequence[Call]) -> list[Any]:
        """Run a script once for each call, in one round trip to each node.

        It does not raise. A call that failed has its ``LockableError`` in place of its reply.
        """
        replies: list[Any] = [None] * len(calls)
        by_link: dict[_Link, list[int]] = defaultdict(list)
        try:
            for index, (keys, _) in enumerate(calls):
                by_link[self._link_to(keys[0])].append(index)
        except REDIS_ERRORS as error:
            self._look_for_slots()
            return [_reply_or_error(error)] * len(calls)
        for link, indexes in by_link.items():
            for verb in ("EVALSHA", "EVAL"):
                answers = self._run_on(link, verb, name, [calls[index] for index in indexes])
                for index, reply in zip(indexes, answers, strict=True):
                    replies[index] = reply
                if not (indexes := [index for index in indexes if isinstance(replies[index], NoScriptError)]):
                    break
        return [_reply_or_error(reply) for reply in replies]

    def run_unawaited(self, name: str, keys: Sequence[str], *args: Argument) -> None:
        """Send a script whose failure is harmless. It goes whole, as nobody would read a NOSCRIPT."""
        with suppress(*REDIS_ERRORS):
            self._link()  # which tells whether this is a Cluster
            self.execute_unawaited(self._script_command("EVAL", name, keys, args))

    def execute_unawaited(self, command: Command) -> None:
        with suppress(RedisUnavailable):
            list(self._exchange([command], awaited=False))

    def _link(self) -> _Link:
        links: dict[int, _Link] = self._links.here()
        if link := links.get(pid := os.getpid()):
            return link
        client = self._recipe()
        if isinstance(client, Cluster):
            self._maps[pid] = client
        return links.setdefault(pid, _Link(client))

    def _link_to(self, key: str) -> _Link:
        """To the server, or to the Cluster's node for ``key``. Trouble on another node cannot delay it."""
        if (pid := os.getpid()) not in self._maps:
            link = self._link()
            if not isinstance(link.client, Cluster):
                return link
        cluster = self._maps[pid]
        node, links = cluster.get_node_from_key(key), self._links.here()
        found: _Link | None = links.get((pid, node.name))
        return found or links.setdefault((pid, node.name), _Link(cluster.get_redis_connection(node)))

    def _script_command(self, verb: str, name: str, keys: Sequence[str], args: Sequence[Argument]) -> Command:
        (text, sha), keys = for_cluster(name, keys) if os.getpid() in self._maps else (script(name), keys)
        return (verb, text if verb == "EVAL" else sha, len(keys), *keys, *args)

    def _run_on(self, link: _Link, verb: str, name: str, calls: Sequence[Call]) -> list[Any]:
        """The replies of one server or node, with every failure among them as an exception."""
        commands = [self._script_command(verb, name, keys, args) for keys, args in calls]
        wait, key = name not in RUN_WHILE_MOVING, calls[0][0][0]
        node = self.node_of(key)
        try:
            replies = link.ask(commands)
        except REDIS_ERRORS as error:
            self._look_for_slots()
            if self.node_of(key) == node:
                return [error] * len(commands)
            return [self._follow(command, wait) for command in commands]  # a replica has taken over
        if node is None:
            return replies
        elsewhere = (AskError, TryAgainError) if wait else AskError  # MOVED is a kind of ASK
        pairs = zip(commands, replies, strict=True)
        return [self._follow(command, wait) if isinstance(reply, elsewhere) else reply for command, reply in pairs]

    def _look_for_slots(self) -> None:
        """On a Cluster, ask again which node has each slot."""
        if (pid := os.getpid()) in self._maps:
            try:
                self.client.nodes_manager.initialize()
                self._maps[pid] = self.client
            except REDIS_ERRORS:  # the client may have struck off every node that it knew
                self._links.here().pop(pid, None)

    def _follow(self, command: Command, wait: bool) -> Any:
        """Let the Cluster's client find the command's node. Return the reply, or the exception."""
        name = command[0].decode() if isinstance(command[0], bytes) else command[0]
        try:
            client = self._maps[os.getpid()] = self.client
            with suppress(redis.ConnectionError):  # the client then looks the node up again
                return client.follow(name, *command[1:], wait=wait)
            return client.follow(name, *command[1:], wait=wait)
        except REDIS_ERRORS as error:
            if isinstance(error, RedisClusterException):  # the client may have struck off every node that it knew
                self._links.here().pop(os.getpid(), None)
            return error

    def _exchange(self, commands: Sequence[Command], awaited: bool = True) -> Iterable[Any]:
        with translating_errors():
            link = self._link()
            if isinstance(link.client, Cluster):
                return (self._follow(command, wait=awaited) for command in commands)
            return link.ask(commands, awaited)


def _new_connection(client: Any) -> Any:
    pool = client.connection_pool
    connection = pool.connection_class(**pool.connection_kwargs)
    connection.connect()  # left to its first command, a Sentinel connection would not look the primary up
    return connection


def _ask(link: _Link, connection: Any, unread: int, commands: Sequence[Command], awaited: bool) -> list[Any]:
    awaited = awaited or bool(connection.health_check_interval)  # its PING must find no reply unread
    try:
        # Closing a socket with a reply unread resets it, which could discard an unawaited command behind it.
        while unread and not awaited:
            _read(connection)
            unread -= 1
        connection.send_packed_command([_pack(commands)])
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


def _reply_or_error(reply: Any) -> Any:
    if not isinstance(reply, REDIS_ERRORS):
        return reply
    error = _translate(reply)
    error.__cause__ = reply
    return error


def _unwrap(reply: Any) -> Any:
    if isinstance(reply, Exception):
        raise _reply_or_error(reply)
    return reply
