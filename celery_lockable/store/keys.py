"""The whole key layout. Every key and channel starts with ``<prefix>:v1:``.

The keys that one script touches share a ``{hash tag}``. A tag opens with our own word, so no brace in a user's
name can empty it. A *lease set* is two keys: ``leases``, a sorted set of owner tokens scored by their deadline
in milliseconds on Redis's clock, and ``records``, a hash of what each owner holds. Both expire with the last
deadline.

The scheduler's scripts make their own keys, which all start with ``{scheduler}:``. That is stored format 2.

    calls, groups, lanes, limits    hashes of JSON records: see scheduler/scripts/records.lua
    messages                        hash: a call -> its message
    ids                             hash: a task id -> its newest call
    queues, nudged                  hashes: a queue -> how many calls it has, and when it was last given a nudge
    timers                          sorted set: every timer, leases included, by when it is due
    state                           hash: the last number given out, the timekeeper, and each life of Redis
    parked:LANE, slots:LANE         sorted sets of calls: by their place, and by when they got their slot
    purged:LANE                     sorted set: the calls that a purge has ended, until they are recorded
    group:GROUP, awaiting:NAME      sorted sets of calls: by rank, and by arrival
    ready:QUEUE, line:QUEUE:LIMIT   sorted sets of groups, by rank
    groups:QUEUE, due:GROUP         for `demand`: a set of groups, and a sorted set of calls by when they are due
    overrides                       set: the limits and lanes that an operator has given a value
    batches, batch:CALL             a hash: a batch's key -> the call that is filling; a string: its later messages
    failed:..., failed, failed-until, watched      the failed calls that are kept: see scheduler/failed_calls.lua
    out:LIMIT                       sorted set: the calls that have a message in the broker
    to-record:NAME, to-publish:NAME sorted sets: the calls with a chore, for a queue's or a broker's workers
    leaders, stopping, set-aside    whom joined calls follow; the replaced starts; what could not be read
    workers:...                     who serves each queue, who is idle, each one's last step, and names of brokers
    added:, ended:, reported:, replayed:, newest:, expected:, given-up, back-offs   notes that expire by themselves
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple


class LeaseSet(NamedTuple):
    """The two keys of a lease set, which the module's docstring describes."""

    leases: str
    records: str


class SerialKeys(NamedTuple):
    """The keys of the roster of workers that serve serial queues."""

    leases: str  # one lease for each worker; its record lists the queues that it wants and owns
    records: str
    paused: str  # set of queue names, kept until resumed


class SemaphoreKeys(NamedTuple):
    """The keys of one lock or semaphore, with one waiter's wake list."""

    leases: str  # the holders; each record has "host", "since" and "fence"
    records: str  # also the last "fence"
    waiters: str  # sorted set: "<token> <limit> <host>" of each waiter, by its deadline
    line: str  # sorted set: the same entries, by arrival
    override: str  # string: an operator's limit for a semaphore, as common.lua describes it
    wake: str  # list: the fence of a place just handed to one waiter, which blocks on it


class RateKeys(NamedTuple):
    """The keys of one rate limit, which rates.lua describes."""

    state: str
    threads: str
    deadlines: str
    override: str


class WorkQueueKeys(NamedTuple):
    """The keys of one work queue, with one consumer's backup list."""

    items: str  # list: the waiting ids, oldest first
    leases: str  # sorted set: each consumer that is handling an id, by its deadline
    backups: str  # sorted set: each consumer that has a backup, in the order in which they took their ids
    backup: str  # list: what one consumer, "<host>:<pid>:<token>", has taken and not finished


class ChangeKeys(NamedTuple):
    """The keys of the changes that were made in the dashboard. All expire a day after the last change."""

    records: str  # hash: a change's id -> its record, as JSON
    order: str  # sorted set: the same ids, by when each was last written
    last_begun: str  # string: the token of the change that began last
    last_ended: str  # string: the token of the change that ended last


class Keys:
    """Makes the name of each key under one prefix."""

    def __init__(self, prefix: str, is_cluster: Callable[[], bool] = lambda: False) -> None:
        self.root, self._is_cluster = f"{prefix}:v1:", is_cluster
        #: The start of all the scheduler's keys, which the module's docstring lists.
        self.scheduler = f"{self.root}{{scheduler}}:"
        self.serial = SerialKeys(*self._lease_set("serial"), f"{self.root}{{serial}}:paused")
        #: The messages that workers hold because they cannot read them. A record has "task", "id", "host", "reason".
        self.quarantine = self._lease_set("quarantine")
        #: The calls that keep being delivered again. A record has "task", "id" and "starts".
        self.repeating = self._lease_set("repeating")
        self.serial_channel = f"{self.root}{{serial}}:changed"
        names = ("records", "order", "last-begun", "last-ended")
        self.changes = ChangeKeys(*(f"{self.root}{{changes}}:{name}" for name in names))

    def probe(self, number: int) -> str:
        """A key that holds nothing between scripts. On a Cluster, the number picks its hash slot."""
        return f"{self.root}{{probe:{number}}}"

    def _lease_set(self, tag: str) -> LeaseSet:
        return LeaseSet(f"{self.root}{{{tag}}}:leases", f"{self.root}{{{tag}}}:records")

    def task_lock(self, key: str) -> LeaseSet:
        return self._lease_set(f"task:{key}")

    def task_attempt(self, ticket: str) -> LeaseSet:
        """The lease set of one attempt's deliveries in period mode, where the lock does not follow the task."""
        return self._lease_set(f"attempt:{ticket}")

    def task_done(self, claims: LeaseSet, ticket: str) -> str:
        """A string that marks one attempt as completed, for a lease. With a token, it marks a delivery's end."""
        return f"{claims.leases}:{ticket}:done"

    def task_unconfirmed(self, claims: LeaseSet, ticket: str) -> str:
        """A string: a copy of a period's claim, until its call is known to be in the broker."""
        return f"{claims.leases}:{ticket}:unconfirmed"

    def task_sleepers(self, claims: LeaseSet) -> str:
        """A sorted set, oldest first: what calls await in the scheduler until a run under this lock ends."""
        return f"{claims.leases}:sleepers"

    def task_accepted(self, claims: LeaseSet, ticket: str) -> str:
        """A string that marks a message as accepted by a worker, while the broker may deliver it again."""
        return f"{claims.leases}:{ticket}:accepted"

    def call_lock(self, task_id: str) -> str:
        """A string, as JSON: the ticket, the mode and the key of this call's task lock."""
        return f"{self.root}call:{task_id}"

    def call_replaced(self, task_id: str) -> str:
        """A string that marks a locked call as having called ``self.replace``, so its result is still to come."""
        return f"{self.root}replaced:{task_id}"

    def call_delayed(self, task_id: str) -> str:
        """A string, as JSON: a call that will join its lane at its ETA. Its cancel adds ":cancelled:<call>"."""
        return f"{self.root}{{delayed:{task_id}}}"

    def starts(self, task_id: str) -> str:
        """A string, as JSON: how often this call's latest attempt has started."""
        return f"{self.root}{{repeating}}:starts:{task_id}"

    def serial_taken(self, queue: str) -> str:
        """On a Redis broker: a sorted set of the messages taken from a serial queue, by when each is due."""
        return f"{self.root}taken:{queue}"

    def serial_saved(self, queue: str) -> str:
        """A sorted set, oldest first, of the messages that a serial queue's owner has moved here from RabbitMQ."""
        return f"{self.root}{{serial}}:saved:{queue}"

    def semaphore(self, kind: str, name: str, token: str) -> SemaphoreKeys:
        """The keys of a "lock", "semaphore" or "read-write" lock, with the wake list of ``token``."""
        base = self.limit(kind, name)
        return SemaphoreKeys(
            f"{base}:leases",
            f"{base}:records",
            f"{base}:waiters",
            f"{base}:line",
            f"{base}:override",
            f"{base}:wake:{token}",
        )

    @cached_property
    def limits_root(self) -> str:
        """The start of the limits' keys. On a Cluster it has the scheduler's hash tag, as its scripts touch them."""
        return self.scheduler if self._is_cluster() else self.root

    def limit(self, namespace: str, name: str) -> str:
        """The start of every key of one lock, semaphore or rate."""
        return f"{self.limits_root}{{{namespace}:{name}}}"

    def rate(self, name: str) -> RateKeys:
        base = self.limit("rate", name)
        return RateKeys(f"{base}:state", f"{base}:threads", f"{base}:deadlines", f"{base}:override")

    def shared_object(self, kind: str, name: str) -> str:
        """One key of the Redis type that suits ``kind``. It has no tag, so the user's name may bring one."""
        return f"{self.root}{kind}:{name}"

    def work_queue(self, name: str, consumer: str = "") -> WorkQueueKeys:
        base = f"{self.root}{{work-queue:{name}}}"
        return WorkQueueKeys(f"{base}:items", f"{base}:leases", f"{base}:backups", f"{base}:backup:{consumer}")
