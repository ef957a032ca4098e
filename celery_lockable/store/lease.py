"""A lease as its holder sees it: one member of a sorted set, scored by its deadline."""

from __future__ import annotations

import math
import os
import socket
from dataclasses import dataclass, field
from time import monotonic

from celery_lockable.per_process import PerProcess

#: How long Redis remembers that a worker or the scheduler took a message, unless it is told that no copy can follow.
DEDUP_SECONDS = 7 * 86400
#: The states of a lock's claim once the body has begun, and while any worker has the call.
BEGUN = ("running", "finishing")
WITH_A_WORKER = ("held", *BEGUN)


def new_token() -> str:
    return os.urandom(12).hex()


def millis(seconds: float) -> int:
    return max(math.ceil(seconds * 1000), 1)


process_name = PerProcess(lambda: f"{socket.gethostname()}:{os.getpid()}").get


@dataclass(eq=False)
class Lease:
    """A hold that ends unless it is renewed. Create it just before asking Redis, so it never outlasts Redis's copy."""

    kind: str  # "task lock", "lane", "call", "serial queue", "lock", "semaphore", "read lock" or "write lock"
    key: str  # the name that the user knows it by
    keys: tuple[str, ...]  # the sorted set, then its records if the two expire together
    token: str
    seconds: float
    renewed: float = field(default_factory=monotonic)
    lost: bool = False
    #: A key to keep alive with it: see ``index_call`` in task_locks/claims.lua.
    index: str = ""
    #: Whether a cancel may remove it, which is then no loss.
    is_cancellable: bool = False
    was_cancelled: bool = False
    #: Whether it is the claim of a call that is being published. No work runs under it, so its end is never a loss.
    is_sending: bool = False
    #: Whether its work has ended. It is then renewed only until Redis hears of that, so its end is no loss either.
    is_over: bool = False

    @property
    def valid(self) -> bool:
        """Whether it is certainly still held, without asking Redis."""
        return not self.lost and monotonic() < self.renewed + self.seconds
