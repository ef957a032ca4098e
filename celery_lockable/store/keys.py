"""The whole key layout. Every key and channel starts with ``<prefix>:v1:``.

The keys that one script touches share a ``{hash tag}``. A tag opens with our own word, so no brace in a user's
name can empty it. A *lease set* is two keys: ``leases``, a sorted set of owner tokens scored by their deadline
in milliseconds on Redis's clock, and ``records``, a hash of what each owner holds. Both expire with the last
deadline.
"""

from __future__ import annotations

import zlib
from typing import NamedTuple

#: The version of everything stored: key names, their contents and parked messages.
FORMAT = 1

#: Lanes are spread over this many hash slots. It is part of the stored format.
LANE_SHARDS = 16


class LeaseSet(NamedTuple):
    leases: str
    records: str


class ShardKeys(NamedTuple):
    due: str  # sorted set: "<token>:<lane>" of each slot, by its deadline
    sent: str  # sorted set: the slots that are in the broker, by when to send another copy


class LaneKeys(NamedTuple):
    due: str
    sent: str
    slots: str  # hash: token -> JSON record of an admitted call
    waiting: str  # list: "<ms when parked>:<call>", oldest first
    calls: str  # hash: call -> its message; also the lane's "limit" and last "fence"
    tickets: str  # hash for the whole shard, which is never removed: its tickets, pauses and calls given up
    ids: str  # hash for the whole shard: see lua/includes/lane_ids.lua


class SerialKeys(NamedTuple):
    leases: str  # one lease for each worker; its record lists the queues that it wants and owns
    records: str
    paused: str  # set of queue names, kept until resumed


class SemaphoreKeys(NamedTuple):
    leases: str  # the holders; each record has "host", "since" and "fence"
    records: str  # also the last "fence"
    waiters: str  # sorted set: "<token> <limit> <host>" of each waiter, by its deadline
    line: str  # sorted set: the same entries, by arrival
    wake: str  # list: the fence of a place just handed to one waiter, which blocks on it


class CallLineKeys(NamedTuple):
    """See lua/includes/call_line.lua."""

    calls: str
    notes: str
    waking: str


class RateKeys(NamedTuple):
    """See lua/includes/rate.lua."""

    state: str
    threads: str
    awake: str
    deadlines: str


class WorkQueueKeys(NamedTuple):
    items: str  # list: the waiting ids, oldest first
    leases: str  # sorted set: each consumer that is handling an id, by its deadline
    backups: str  # sorted set: each consumer that has a backup, in the order in which they took their ids
    backup: str  # list: what one consumer, "<host>:<pid>:<token>", has taken and not finished


class Keys:
    def __init__(self, prefix: str) -> None:
        self.root = f"{prefix}:v{FORMAT}:"
        self.serial = SerialKeys(*self._lease_set("serial"), f"{self.root}{{serial}}:paused")
        #: The messages that workers hold because they cannot read them. A record has "task", "id", "host", "reason".
        self.quarantine = self._lease_set("quarantine")
        #: The calls that keep being delivered again. A record has "task", "id" and "starts".
        self.repeating = self._lease_set("repeating")
        self.serial_channel = f"{self.root}{{serial}}:changed"
        #: Each message is the ms until some slot of a lane is due, when that is sooner than workers may expect.
        self.lanes_channel = f"{self.root}{{lanes}}:changed"
        #: A sorted set, and its channel: see lua/includes/limit_index.lua.
        self.limits_due, self.limits_channel = f"{self.root}{{limits}}:due", f"{self.root}{{limits}}:changed"
        #: A sorted set, for operators: the names of the rates that back off, by when that ends in ms.
        self.back_offs = f"{self.root}{{limits}}:back-offs"

    def probe(self, number: int) -> str:
        """A key that is never written. On a Cluster, the number picks its hash slot."""
        return f"{self.root}{{probe:{number}}}"

    def _lease_set(self, tag: str) -> LeaseSet:
        return LeaseSet(f"{self.root}{{{tag}}}:leases", f"{self.root}{{{tag}}}:records")

    def task_lock(self, key: str) -> LeaseSet:
        return self._lease_set(f"task:{key}")

    def task_attempt(self, ticket: str) -> LeaseSet:
        """The deliveries of one attempt in period mode, where the lock does not follow the task."""
        return self._lease_set(f"attempt:{ticket}")

    def task_done(self, claims: LeaseSet, ticket: str) -> str:
        """A string that marks one attempt as completed, for a lease."""
        return f"{claims.leases}:{ticket}:done"

    def task_unconfirmed(self, claims: LeaseSet, ticket: str) -> str:
        """A string: a copy of a period's claim, until its call is known to be in the broker."""
        return f"{claims.leases}:{ticket}:unconfirmed"

    def task_sleepers(self, claims: LeaseSet) -> str:
        """A sorted set, oldest first: "<ticket>:<lane>" of each slot that sleeps until a run under this lock ends."""
        return f"{claims.leases}:sleepers"

    def task_accepted(self, claims: LeaseSet, ticket: str) -> str:
        """A string that marks a message as accepted by a worker, while the broker may deliver it again."""
        return f"{claims.leases}:{ticket}:accepted"

    def shard(self, number: int) -> ShardKeys:
        return ShardKeys(f"{self.root}{{lane:{number}}}:due", f"{self.root}{{lane:{number}}}:sent")

    def lane(self, name: str) -> LaneKeys:
        number = _shard_of(name)
        base = f"{self.root}{{lane:{number}}}"
        own = (f"{base}:slots:{name}", f"{base}:waiting:{name}", f"{base}:calls:{name}")
        return LaneKeys(*self.shard(number), *own, self.lane_tickets(number), self.lane_ids(number))

    def lane_tickets(self, shard: int) -> str:
        """It also has a field "paused:<lane>" for each paused lane."""
        return f"{self.root}{{lane:{shard}}}:tickets"

    def lane_ids(self, shard: int) -> str:
        return f"{self.root}{{lane:{shard}}}:ids"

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

    def lane_joined(self, name: str, call: str) -> str:
        """A string that marks a message as taken by the lane, so that a copy from the broker does not join too."""
        return f"{self.root}{{lane:{_shard_of(name)}}}:joined:{call}:{name}"

    def lane_newest(self, name: str, task: str = "") -> str:
        """A string: when the newest call that replaces others was sent. See lua/includes/lane_entry.lua.

        In a lane of bursts, each ``task`` has its own.
        """
        return f"{self.root}{{lane:{_shard_of(name)}}}:newest:{name}{task and f' of {task}'}"

    def lane_expected(self, name: str) -> str:
        """A set: the ids of the calls that replace others, and will join the lane at their ETA."""
        return f"{self.root}{{lane:{_shard_of(name)}}}:expected:{name}"

    def purged(self, lane: LaneKeys | ShardKeys) -> str:
        """A hash for each shard: "<call>:<lane>" -> the message of a purged call, until it is recorded as revoked."""
        return lane.due.removesuffix("due") + "purged"

    def serial_taken(self, queue: str) -> str:
        """On a Redis broker: a sorted set of the messages taken from a serial queue, by when each is due."""
        return f"{self.root}taken:{queue}"

    def serial_saved(self, queue: str) -> str:
        """A sorted set, oldest first, of the messages that a serial queue's owner has moved here from RabbitMQ."""
        return f"{self.root}{{serial}}:saved:{queue}"

    def semaphore(self, kind: str, name: str, token: str) -> SemaphoreKeys:
        """``kind`` is "lock", "semaphore" or "read-write"."""
        base = self.limit(kind, name)
        return SemaphoreKeys(
            f"{base}:leases", f"{base}:records", f"{base}:waiters", f"{base}:line", f"{base}:wake:{token}"
        )

    def limit(self, namespace: str, name: str) -> str:
        """The start of every key of one lock, semaphore or rate."""
        return f"{self.root}{{{namespace}:{name}}}"

    def call_line(self, limit: str) -> CallLineKeys:
        return CallLineKeys(f"{limit}:calls", f"{limit}:notes", f"{limit}:waking")

    def rate(self, name: str) -> RateKeys:
        base = self.limit("rate", name)
        return RateKeys(f"{base}:state", f"{base}:threads", f"{base}:awake", f"{base}:deadlines")

    def shared_object(self, kind: str, name: str) -> str:
        """One key of the Redis type that suits ``kind``. It has no tag, so the user's name may bring one."""
        return f"{self.root}{kind}:{name}"

    def work_queue(self, name: str, consumer: str = "") -> WorkQueueKeys:
        base = f"{self.root}{{work-queue:{name}}}"
        return WorkQueueKeys(f"{base}:items", f"{base}:leases", f"{base}:backups", f"{base}:backup:{consumer}")


def _shard_of(lane: str) -> int:
    return zlib.crc32(lane.encode()) % LANE_SHARDS
