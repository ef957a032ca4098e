"""The one place where redis-py's errors become ours."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

import redis
from redis.exceptions import MovedError, RedisClusterException

from celery_lockable.errors import ConfigurationError, LockableError, RedisUnavailable

REDIS_ERRORS = (redis.RedisError, RedisClusterException, OSError)

#: Replies that blame the command or its key. Any other refusal (memory, permissions, a replica) may pass.
_FAULTS = (
    "WRONGTYPE",
    "user_script:",
    "is not an integer",
    "is not a float",
    "is not a valid float",
    "overflow",
)
_OUTAGES = ("OOM", "READONLY", "NOPERM", "MISCONF", "NOREPLICAS", "can't access", "can't run", "ACL")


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
    if "hash to the same slot" in text:
        return ConfigurationError(
            "This Redis is sharded, so our keys must share a hash tag. Put one in lockable_key_prefix, as in "
            "'{lockable}'. If it is also the broker of a serial queue, put one in the broker's global_keyprefix."
        )
    # For an outage that redis-py has a class for, it strips the word that tells.
    unclassed = type(error) is redis.ResponseError
    if unclassed and any(word in text for word in _FAULTS) and not any(word in text for word in _OUTAGES):
        return LockableError(f"Redis refused a command: {text}")
    return RedisUnavailable(f"Redis is unavailable: {text}")


def has_timed_out(reply: object) -> bool:
    return isinstance(getattr(reply, "__cause__", None), (redis.TimeoutError, TimeoutError))


def has_hung_up(reply: object) -> bool:
    """Whether the connection was closed. Redis may first blame the protocol."""
    cause = getattr(reply, "__cause__", None)
    return isinstance(cause, (redis.ConnectionError, ConnectionError)) or "Protocol error" in str(cause)


@contextmanager
def translating_errors() -> Iterator[None]:
    """Raise our errors in place of redis-py's. Wrap any direct use of ``Server.client`` or ``.connect`` in this."""
    try:
        yield
    except REDIS_ERRORS as error:
        raise _translate(error) from error


def translated(reply: object) -> object:
    """Return the reply unchanged or, if it is one of redis-py's errors, our error in its place."""
    if not isinstance(reply, REDIS_ERRORS):
        return reply
    error = _translate(reply)
    error.__cause__ = reply
    return error
