"""Runs the scripts that are not safe to run twice, such as one that adds to a counter."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from redis.exceptions import NoScriptError

from celery_lockable.store.cluster import Cluster, for_cluster
from celery_lockable.store.commands import Argument, Reply
from celery_lockable.store.failures import translating_errors
from celery_lockable.store.scripts import script
from celery_lockable.store.server import Server


def run_once(server: Server, name: str, keys: Sequence[str], *args: Argument) -> Reply:
    """Like :meth:`Server.run`, but a lost reply is an error: the script has then run once or not at all."""
    with translating_errors():
        client = server.client
        send, (text, sha) = client.execute_command, script(name)
        if type(client) is Cluster:
            # A Cluster client may repeat a command, unless it is told the node. It still follows redirections.
            send = partial(client.follow, target_nodes=client.get_node_from_key(keys[0]))
            (text, sha), keys = for_cluster(name, keys)
        try:
            return send("EVALSHA", sha, len(keys), *keys, *args)
        except NoScriptError:
            return send("EVAL", text, len(keys), *keys, *args)
