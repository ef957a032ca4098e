"""A run's history, read into calls, runs and faults."""

import json
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import NamedTuple

from tests.faults.workload import KINDS, Plan


class Receipt(NamedTuple):
    """A worker took a message."""

    at: float
    attempt: int
    process: str


@dataclass(eq=False)
class Call:
    number: int
    plan: Plan
    process: str
    began: float
    answered: float = inf
    answer: str | None = None  # "accepted", "rejected", "error" or "local"; None if its producer died first
    id: str | None = None  # if rejected, the holder's
    error: str | None = None
    receipts: list = field(default_factory=list)
    runs: list = field(default_factory=list)

    @property
    def kind(self):
        return KINDS[self.plan.kind]

    def __str__(self):
        return f"call {self.number} ({self.plan.key}, {'late' if self.plan.late else 'early'} ack)"


@dataclass(eq=False)
class Run:
    """One execution of a task's body or, with no ``attempt``, of a block under a Lock."""

    call: Call
    attempt: int | None
    process: str
    pid: int
    fence: int | None
    start: float
    seen: float  # when it was last known to be running
    outcome: str | None = None  # "done", "retry", "retry unsent" or "cut"; None if it never wrote an end

    @property
    def interrupted(self):
        return self.outcome in (None, "cut")

    @property
    def granted(self):
        """When it was allowed to start. A fence is Redis's clock in microseconds, and Redis shares our clock."""
        return min(self.fence / 1e6, self.start) if self.fence else self.start

    @property
    def received(self):
        mine = (each.at for each in self.call.receipts if each[1:] == (self.attempt, self.process))
        return max((at for at in mine if at <= self.start), default=self.start)

    def __str__(self):
        return f"{self.call} attempt {self.attempt} on {self.process} from {self.start:.3f} to {self.seen:.3f}"


@dataclass(eq=False)
class Fault:
    name: str
    process: str | None  # None if it struck a server, and so everyone
    pid: int | None
    at: float
    until: float = inf
    cause: str = ""  # of a crash: its entry in the log

    def meets(self, start, end):
        return self.at <= end and start <= self.until


class Record:
    def __init__(self):
        self.broker = None
        self.calls, self.runs, self.faults = {}, {}, {}
        self.by_id, self.pools = {}, {}
        self.lost_leases, self.timeouts, self.hung, self.logged, self.keys_left = [], [], [], [], []
        self.failed_ids = set()
        self.last_event = 0
        self._offset = 0

    def read(self, directory):
        """Take in what has been written since the last time."""
        with (Path(directory) / "history.jsonl").open("rb") as file:
            file.seek(self._offset)
            text = file.read().rpartition(b"\n")[0]
        for line in text.splitlines():
            self._offset += len(line) + 1
            self.add(**json.loads(line[line.rindex(b'{"at"') :]))  # SIGKILL can cut the write before it short
        return self

    def add(self, event, at, **fields):
        self.last_event = at
        getattr(self, f"_{event}")(at, **fields)

    def _setup(self, at, broker):
        self.broker = broker

    def _worker(self, at, process, pool):
        self.pools[process] = pool

    def _call(self, at, call, plan, process):
        self.calls[call] = Call(call, Plan(**plan), process, at)

    def _answer(self, at, call, **answer):
        vars(self.calls[call]).update(answer, answered=at)
        if answer["answer"] == "accepted":
            self.by_id[answer["id"]] = self.calls[call]

    def _received(self, at, call, attempt, id, process):
        self.by_id[id] = self.calls[call]
        self.calls[call].receipts.append(Receipt(at, attempt, process))

    def _start(self, at, run, call, attempt, fence, process, pid):
        self.runs[run] = Run(self.calls[call], attempt, process, pid, fence, at, at)
        if attempt is not None:
            self.calls[call].runs.append(self.runs[run])

    def _tick(self, at, run):
        self.runs[run].seen = at

    def _end(self, at, run, outcome):
        self.runs[run].seen, self.runs[run].outcome = at, outcome

    def _timeout(self, at, key):
        self.timeouts.append((at, key))

    def _lease_lost(self, at, key, process):
        self.lost_leases.append((at, key.split(", "), process))  # one lease covers all of a worker's serial queues

    def _fault(self, at, fault, name, process=None, pid=None, cause=""):
        self.faults[fault] = Fault(name, process, pid, at, cause=cause)

    def _mended(self, at, fault):
        self.faults[fault].until = at

    def _hung(self, at, process, stacks, aborted=False):
        self.hung.append((process, stacks, aborted))

    def _logged(self, at, process, entry):
        self.logged.append((process, entry))

    def _aftermath(self, at, keys, failed_ids):
        self.keys_left, self.failed_ids = keys, set(failed_ids)
