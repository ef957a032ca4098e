"""Which keys the scripts on a Redis declare, and which they touch."""

import re
from contextlib import contextmanager
from functools import cache

import redis


@contextmanager
def keys_of_scripts(server):
    """Once the block has ended, the list has a pair for each script that ran: its declared keys, and those it touched.

    MONITOR shows each script's call, and then each command that the script runs.
    """
    monitor, scripts = redis.Connection(host="127.0.0.1", port=server.port, protocol=2, socket_timeout=30), []
    keys_in = cache(server.redis.command_getkeys)
    monitor.send_command("MONITOR")
    monitor.read_response()
    try:
        yield scripts
        server.redis.echo("the end")
        while "the end" not in (line := monitor.read_response().decode()):
            command = re.findall(r'"((?:[^"\\]|\\.)*)"', line)
            if command[0] in ("EVAL", "EVALSHA"):
                scripts.append((set(command[3 : 3 + int(command[2])]), set()))
            elif " lua] " in line and command[0] not in ("PUBLISH", "PUBSUB", "TIME", "INFO"):
                scripts[-1][1].update(keys_in(*command))
    finally:
        monitor.disconnect()
