"""What really ran, in a file that every worker appends to."""

import json
import os
import time
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

#: The labels of the calls that are debounced, and of those that keep to RATE, which is in calls a second.
EDITS = REQUESTS = "123456"
RATE = 2


@dataclass
class Run:
    job: str
    label: str
    worker: str
    start: float
    end: float | None = None  # None while it runs, and if it was killed


@dataclass
class Record:
    calls: list[float]  # when each call of refresh was made
    entries: list[str]  # the labels of the ledger's tasks, in the order they were sent
    letters: list[str]  # and those of the ordinary queue's
    victim: str
    killed_at: float
    runs: list[Run]

    def of(self, job):
        return [run for run in self.runs if run.job == job]

    def end_of(self, run):
        return run.end or (self.killed_at if run.worker == self.victim else time.time())

    def overlap(self, one, other):
        return one.start < self.end_of(other) and other.start < self.end_of(one)


@contextmanager
def recording(job, label, hostname):
    run = uuid.uuid4().hex
    _append(run, job=job, label=label, worker=hostname.partition("@")[0], start=time.time())
    yield
    _append(run, end=time.time())


def read_runs(job=None):
    """In the order in which they started."""
    fields = {}
    for run, more in map(json.loads, _path().read_text().split("\n")[:-1]):
        fields.setdefault(run, {}).update(more)
    return sorted((Run(**run) for run in fields.values() if job in (None, run["job"])), key=lambda run: run.start)


def _append(run, **fields):
    with _path().open("a") as file:
        file.write(json.dumps([run, fields]) + "\n")


def _path():
    return Path(os.environ["DEMO_RECORD"])
