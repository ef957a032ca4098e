"""Tells a Redis that is down from one that refuses a single command.

The error alone cannot tell. Redis hangs up on a command that is too large, just as it does when it stops. So we send
a trivial write. If Redis accepts that, the fault lies with the command.
"""

from __future__ import annotations

from celery_lockable.errors import ConfigurationError, RedisUnavailable
from celery_lockable.store.commands import Command, ignore
from celery_lockable.store.failures import has_hung_up
from celery_lockable.store.keys import Keys
from celery_lockable.store.server import Server

#: No setting makes Redis refuse a command for its size if it has fewer bytes than this.
_ALWAYS_FITS = 1_000_000


class MessageTooLarge(ConfigurationError):
    """A call is too large for a lane, or for Redis. No later try would change that."""


def is_large(command: Command[object]) -> bool:
    return _size_of(command) > _ALWAYS_FITS


def probe(server: Server, keys: Keys, node: str | None) -> RedisUnavailable | None:
    """Return the outage of the server, or of that node of a Cluster, if it has one.

    The probe is a write that changes nothing. A replica refuses it, and a full Redis does not.
    """
    candidates = (keys.probe(number) for number in range(10_000))
    key = next((key for key in candidates if server.node_of(key) == node), keys.probe(0))
    (reply,) = server.send_all([Command("probe", [key], (), ignore)])
    return reply if isinstance(reply, RedisUnavailable) else None


def send_alone(server: Server, keys: Keys, command: Command[object]) -> object:
    """Resend a failed command by itself, to a Redis that has just passed a probe. Return the reply or error."""
    (reply,) = server.send_all([command])
    if is_large(command) and has_hung_up(reply) and not probe(server, keys, server.node_of(command.keys[0])):
        return MessageTooLarge(
            f"Redis refuses a message of {_size_of(command):,} bytes. Pass a reference to the data, or raise Redis's "
            "proto-max-bulk-len and client-query-buffer-limit."
        )
    return reply


def _size_of(command: Command[object]) -> int:
    return sum(len(argument) for argument in command.args if isinstance(argument, (str, bytes)))
