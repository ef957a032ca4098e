"""Sends Redis's blocking commands, such as BLPOP, which may wait for longer than the client's socket timeout."""

from __future__ import annotations

import redis
from redis.exceptions import AskError, ClusterDownError

from celery_lockable.store.commands import Reply
from celery_lockable.store.failures import translating_errors
from celery_lockable.store.server import Server

#: Redis looks at its blocked clients ten times a second, or at the very least once.
_LATEST_REPLY = 1.0

#: The connection or the key has gone elsewhere. The caller's next command finds it, or reports the outage.
_INTERRUPTIONS = (redis.ConnectionError, redis.ReadOnlyError, AskError, ClusterDownError)


def block(server: Server, seconds: float, command: str, key: str, *args: str) -> Reply:
    """Send ``command key *args seconds``. None means "look again": the reply may have been lost."""
    with translating_errors():
        idle = server.spare(key)
        try:
            connection = idle.pop()
        except IndexError:
            connection = server.connect(key)
        try:
            connection.send_command(command, key, *args, f"{max(seconds, 0.002):.3f}")  # Redis takes 0 to mean for ever
            connection.can_read(timeout=seconds + _LATEST_REPLY)
            reply = connection.read_response()
        except BaseException as error:
            connection.disconnect()
            if isinstance(error, _INTERRUPTIONS) or _unblocked(error):
                return None
            raise
        idle.append(connection)
        return reply


def _unblocked(error: BaseException) -> bool:
    """Whether the server stopped being the primary during the wait."""
    return isinstance(error, redis.ResponseError) and str(error).startswith("UNBLOCKED")
