"""What a delivery must get past to run. A task lock and a lane's slot are guards."""

from __future__ import annotations

from enum import Enum
from typing import Protocol

from celery_lockable.limits.running import Grant
from celery_lockable.store.lease import Lease


class Refusal(Enum):
    WAIT = "another run must end first"
    OUTAGE = "Redis is unavailable"
    REVOKED = "it was revoked, or has expired"
    COMPLETED = "another delivery of it has run"
    STALE = "its lane has sent it again, or has finished with it"
    FORGOTTEN = "Redis has forgotten its lane"
    RECALLED = "this worker no longer owns its queue"


class Ending(Enum):
    DONE = "done"  # it ran, or never will
    AGAIN = "again"  # it is to be delivered again
    DIED = "died"  # the worker cut it short and the broker has let go of it


class Guard(Protocol):
    """Either method may raise RedisUnavailable, and is then called again."""

    @property
    def lease(self) -> Lease: ...

    def begin(self, grant: Grant, *, rerun: bool) -> Refusal | None:
        """Called just before the body starts. Add to ``grant``, or refuse."""

    def end(self, ending: Ending) -> None:
        """Called once the body has stopped, or when it will not start."""
