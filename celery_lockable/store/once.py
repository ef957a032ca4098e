"""Scripts that are not safe to run twice, such as one that adds to a counter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from redis.cluster import RedisCluster
from redis.exceptions import NoScriptError

from celery_lockable.store.scripts import script
from celery_lockable.store.server import Argument, Server, translating_errors


def run_once(server: Server, name: str, keys: Sequence[str], *args: Argument) -> Any:
    """Like :meth:`Server.run`, but a lost reply is an error: the script has then run once or not at all."""
    text, sha = script(name)
    with translating_errors():
        client = server.client
        # A Cluster client may repeat a command, unless it is told the node. It still follows redirections.
        node = {"target_nodes": client.get_node_from_key(keys[0])} if isinstance(client, RedisCluster) else {}
        try:
            return client.execute_command("EVALSHA", sha, len(keys), *keys, *args, **node)
        except NoScriptError:
            return client.execute_command("EVAL", text, len(keys), *keys, *args, **node)
