"""Runs commands on one Redis deployment: one at a time, or many in one round trip to each node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import cast

import redis
from redis.exceptions import AskError, NoScriptError, RedisClusterException, TryAgainError

from celery_lockable.per_process import PerProcess
from celery_lockable.store.clients import Client, ClientFactory, address_of, makes_clusters
from celery_lockable.store.cluster import RUN_WHILE_MOVING, Cluster, for_cluster
from celery_lockable.store.commands import Argument, Command, Reply, Words, ignore, with_more_keys
from celery_lockable.store.connections import Connection, Link, Unanswered, new_connection
from celery_lockable.store.failures import REDIS_ERRORS, translated, translating_errors
from celery_lockable.store.replica import WAIT_SECONDS, Replica, Writes
from celery_lockable.store.scripts import script
from celery_lockable.threads import HubLocal


class _Connected:
    """One process's links to a server."""

    def __init__(self) -> None:
        self.links = HubLocal()  # the server's own under None, and a Cluster's nodes by name
        #: The Cluster client that last heard where the slots are. Any thread may read its map.
        self.cluster: Cluster | None = None


class Server:
    """Sends commands to one Redis. It connects on first use, and is safe across threads, greenlets and forks.

    A command is sent again if its connection turns out to be dead, so everything given to :meth:`execute` or
    :meth:`run` must be safe to run twice. Other commands go through :attr:`client`.

    A script's reply is returned only once a replica has its writes, if there is one: see replica.py.
    ``replica_seconds`` is the longest wait for that, and 0 turns it off.
    """

    def __init__(self, make_client: ClientFactory, *, replica_seconds: float = WAIT_SECONDS) -> None:
        self._make_client = make_client
        self._connected = PerProcess(_Connected)
        self._replicas: dict[str | None, Replica] = defaultdict(partial(Replica, replica_seconds))
        #: Whether this Redis is a Cluster. That is known only once this process, or its parent, has connected.
        self.is_cluster = False

    @property
    def client(self) -> Client:
        """A redis-py client that returns bytes. Do not keep it: another thread or a child may need its own."""
        return self._link().client

    @cached_property
    def identity(self) -> Hashable:
        """A value shared by servers that name one database and login, however written. This does not connect."""
        return address_of(self._make_client) or self

    def is_named_as_a_cluster(self) -> bool:
        """Whether the user's address or client is for a Cluster. Unlike ``is_cluster``, this needs no connection."""
        return makes_clusters(self._make_client)

    def is_same_as(self, other: Server) -> bool:
        return self.identity == other.identity

    def node_of(self, key: str) -> str | None:
        """The name of the Cluster node that has ``key``, as far as is known without any I/O."""
        if cluster := self.is_cluster and self._connected.get().cluster:
            with suppress(KeyError, RedisClusterException):
                return str(cluster.get_node_from_key(key).name)
        return None

    def has_shown_a_replica(self, key: str) -> bool:
        """Whether we wait for replicas, and have ever seen one of the server that has ``key``. This does no I/O."""
        return self._replicas[self.node_of(key)].has_been_seen

    def connect(self, key: str | None = None, **overrides: object) -> Connection:
        """Open a connection for blocking or subscribing, to the node of any ``key``. The caller disconnects it."""
        client = self._make_client(**overrides) if overrides else self._link_to(key).client if key else self.client
        if isinstance(client, Cluster):
            client = client.get_redis_connection(client.get_node_from_key(key) if key else client.get_random_node())
        connection = new_connection(client)
        connection.keeps_alive = client  # a Sentinel connection holds its pool only weakly
        return connection

    def spare(self, key: str) -> list[Connection]:
        """The list that keeps connections from :meth:`connect` between uses. It is emptied when the server fails."""
        return self._link_to(key).spare

    def execute(self, *commands: Words) -> list[Reply]:
        """Run commands in one round trip, or on a Cluster one each."""
        with translating_errors():
            link = self._link()
            replies = (self._follow(each, wait=True) for each in commands) if link.is_cluster else link.ask(commands)
        return [unwrap(reply) for reply in replies]

    def run(self, name: str, keys: Sequence[str], *args: Argument) -> Reply:
        """Run the script that has this name."""
        return self.send(Command(name, keys, args, ignore))

    def send(self, command: Command[object]) -> Reply:
        """Send one command and return its reply, not yet decoded."""
        return unwrap(self.send_all([command])[0])

    def send_ahead(self, command: Command[object]) -> Unanswered | None:
        """Send a command, and leave its reply for :meth:`finish`. Return None if sending it now could block."""
        link = self._links().get(None)
        return link.send_ahead(self._words(b"EVALSHA", command)) if link and not link.is_cluster else None

    def finish(self, command: Command[object], reply: object) -> Reply:
        """Turn an ``Unanswered``'s reply into what :meth:`send_all` would return. This may take a round trip."""
        if isinstance(reply, (NoScriptError, redis.ConnectionError)) or with_more_keys(command, reply):
            return self.send_all([command])[0]
        return translated(reply)

    def send_all(self, commands: Sequence[Command[object]]) -> list[Reply]:
        """Send commands in one round trip to each node, and return their replies, not yet decoded.

        It does not raise. A command that failed has its ``LockableError`` in place of its reply. Commands that are
        sent together must not depend on each other's order, as one is sent again afterwards if Redis lacks its script,
        or if the script asks for more keys.
        """
        replies: list[object] = [None] * len(commands)
        by_link: dict[Link, list[int]] = defaultdict(list)
        try:
            for index, command in enumerate(commands):
                by_link[self._link_to(command.keys[0])].append(index)
        except REDIS_ERRORS as error:
            self._look_for_slots()
            return [translated(error)] * len(commands)
        for link, indexes in by_link.items():
            for verb in (b"EVALSHA", b"EVAL"):
                answers = self._run_on(link, verb, [commands[index] for index in indexes])
                for index, reply in zip(indexes, answers, strict=True):
                    replies[index] = reply
                if not (indexes := [index for index in indexes if isinstance(replies[index], NoScriptError)]):
                    break
        if again := {n: more for n, reply in enumerate(replies) if (more := with_more_keys(commands[n], reply))}:
            for index, reply in zip(again, self.send_all(list(again.values())), strict=True):
                replies[index] = reply
        return [translated(reply) for reply in replies]

    def _links(self) -> dict[str | None, Link]:
        return self._connected.get().links.here()

    def _link(self) -> Link:
        links = self._links()
        if link := links.get(None):
            return link
        client = self._make_client()
        if isinstance(client, Cluster):
            self._connected.get().cluster, self.is_cluster = client, True
        return links.setdefault(None, Link(client, self._replicas[None]))

    def _link_to(self, key: str) -> Link:
        """The link to the server, or to the Cluster's node for ``key``. Trouble on another node cannot delay it."""
        if (cluster := self._connected.get().cluster) is None:
            link = self._link()
            return self._link_to(key) if link.is_cluster else link
        node, links = cluster.get_node_from_key(key), self._links()
        return links.get(node.name) or links.setdefault(
            node.name, Link(cluster.get_redis_connection(node), self._replicas[node.name])
        )

    def _words(self, verb: bytes, command: Command[object]) -> Words:
        name, keys, is_cluster = command.script, command.keys, self.is_cluster
        if is_cluster and command.outside_key:
            keys = [keys[0] if key == command.outside_key else key for key in keys]
        (text, sha), keys = for_cluster(name, keys) if is_cluster else (script(name), keys)
        # redis-py packs bytes faster than text and numbers.
        return (verb, text if verb == b"EVAL" else sha, b"%d" % len(keys), *map(str.encode, keys), *command.args)

    def _run_on(self, link: Link, verb: bytes, commands: Sequence[Command[object]]) -> list[object]:
        """Send commands to one server or node. Return the replies, with every failure among them as an exception."""
        words, keys = [self._words(verb, command) for command in commands], [command.keys[0] for command in commands]
        key = keys[0]
        wait, node = any(command.script not in RUN_WHILE_MOVING for command in commands), self.node_of(key)
        try:
            replies = link.ask(words, Writes(key, min(command.lease for command in commands)))
        except REDIS_ERRORS as error:
            self._look_for_slots()
            if self.node_of(key) == node:
                return [error] * len(commands)
            return [self._follow(*pair, wait=wait) for pair in zip(words, keys, strict=True)]  # a replica took over
        if node is None:
            return replies
        elsewhere = (AskError, TryAgainError) if wait else AskError  # MOVED is a kind of ASK
        return [
            self._follow(each, its_key, wait=wait) if isinstance(reply, elsewhere) else reply
            for each, its_key, reply in zip(words, keys, replies, strict=True)
        ]

    def _look_for_slots(self) -> None:
        """On a Cluster, ask again which node has each slot."""
        if (connected := self._connected.get()).cluster:
            try:
                self.client.nodes_manager.initialize()
                connected.cluster = self.client
            except REDIS_ERRORS:  # the client may have struck off every node that it knew
                self._links().pop(None, None)

    def _follow(self, command: Words, key: str | None = None, *, wait: bool) -> object:
        """Let the Cluster's client find the command's node. Return the reply, or the exception.

        Give a script's ``key``, to wait until the replica of that key's node has the script's writes.
        """
        name = command[0].decode() if isinstance(command[0], bytes) else command[0]
        try:
            client = self._connected.get().cluster = self.client
            try:
                reply = client.follow(name, *command[1:], wait=wait)
            except redis.ConnectionError:  # the client then looks the node up again
                reply = client.follow(name, *command[1:], wait=wait)
            if key:  # the command went over the client's own connection, so wait as after a broken one
                link = self._link_to(key)
                link.replica.forget()
                link.ask([], Writes(key))
        except REDIS_ERRORS as error:
            if isinstance(error, RedisClusterException):  # the client may have struck off every node that it knew
                self._links().pop(None, None)
            return error
        return reply


def unwrap(reply: object) -> Reply:
    """Return the reply, or raise it if it is an error."""
    if isinstance(reply, Exception):
        raise cast(Exception, translated(reply))
    return reply
