"""What a Redis Cluster needs beyond redis-py's client, while a node is down or a hash slot moves to another node."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, count
from time import monotonic
from typing import Any

import redis
from redis.cluster import ClusterNode, RedisCluster
from redis.crc import key_slot
from redis.exceptions import ClusterError

from celery_lockable.store.commands import Reply
from celery_lockable.store.scripts import Script, script

#: Scripts that delete no key, so they can run while their slot moves. Leases must be renewed throughout.
RUN_WHILE_MOVING = ("lease/renew",)


class Cluster(RedisCluster):
    """redis-py's Cluster client, made to work while a node is down or a hash slot moves."""

    def get_node(self, host: Any = None, port: Any = None, node_name: str | None = None) -> ClusterNode:
        """Return any node. redis-py knows only those that own slots, but ASK can name one that gets its first."""
        if node_name:
            host, _, port = node_name.rpartition(":")
        return RedisCluster.get_node(self, host, int(port)) or ClusterNode(host, int(port))

    def command(self, **options: object) -> Reply:
        """Ask each primary in turn for COMMAND. redis-py, as it starts, would ask only one, which may be down."""
        *others, last = self.get_primaries()
        for node in others:
            with suppress(redis.ConnectionError, redis.TimeoutError):
                return self.execute_command("COMMAND", target_nodes=node)
        return self.execute_command("COMMAND", target_nodes=last)

    def follow(self, *command: object, wait: bool = True, **options: object) -> Reply:
        """Run a command wherever its keys are. If their slot is moving, wait as long as for a reply."""
        deadline = monotonic() + (self.get_connection_kwargs()["socket_timeout"] if wait else 0)
        while True:
            try:
                return self.execute_command(*command, **options)
            except ClusterError as error:
                # The plain class means that every try, for a third of a second, was redirected. Nothing has run.
                if type(error) is not ClusterError:
                    raise
                if monotonic() >= deadline:
                    raise ClusterError(
                        "the Cluster is still moving the hash slot of these keys to another node. "
                        "If no resharding is under way, run redis-cli --cluster fix"
                    ) from error


def for_cluster(name: str, keys: Sequence[str]) -> tuple[Script, Sequence[str]]:
    """The script and the keys to send to a Cluster, so that the script runs whole or not at all.

    While a slot moves, Redis starts a script if all of its keys exist, but aborts it halfway, without undoing its
    writes, when it touches a key that it has just emptied. So the script declares one more key, which never exists.
    Redis then answers TRYAGAIN until the slot has moved.
    """
    if name in RUN_WHILE_MOVING:
        return script(name), keys
    return script(name, first_line="table.remove(KEYS)"), (*keys, absent_key(keys[0]))


@lru_cache(1024)
def absent_key(key: str) -> str:
    """Name a key that never exists. It has the slot of ``key``, and starts with ``key`` so that an ACL allows it."""
    # The first ending suits a key with a hash tag, and the second a key without braces. Any other key needs a search.
    endings = chain([":~absent", f"{{{key}}}"], (f":~absent{number}" for number in count()))
    slot = key_slot(key.encode())
    return next(key + ending for ending in endings if key_slot((key + ending).encode()) == slot)
