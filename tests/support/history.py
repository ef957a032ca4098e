"""What really ran, as the task bodies wrote it down. It is a file, so it outlives any fault in Redis."""

import itertools
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support.waiting import wait_for


@dataclass
class Run:
    label: object
    key: object
    id: str
    retries: int
    host: str
    pid: int
    fence: int | None
    start: float
    end: float | None = None  # None while it runs, and if it was killed


class History:
    def __init__(self, directory):
        self.directory = Path(directory)
        self._file = self.directory / "history.jsonl"

    def write(self, **event):
        descriptor = os.open(self._file, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(descriptor, json.dumps({"at": time.time(), **event}).encode() + b"\n")
        os.close(descriptor)

    def events(self, kind):
        lines = self._file.read_bytes().split(b"\n")[:-1] if self._file.exists() else []
        return [event for event in map(json.loads, lines) if kind in event]

    def runs(self, label=None, *, key=None):
        """In the order in which they started."""
        runs = {}
        for event in self.events("run"):
            if "started" in event:
                runs[event["run"]] = Run(**event["started"], start=event["at"])
            else:
                runs[event["run"]].end = event["at"]
        return [run for run in runs.values() if label in (None, run.label) and key in (None, run.key)]

    def labels(self, *, key=None):
        return [run.label for run in self.runs(key=key)]

    def started(self, label, count=1, timeout=30):
        """Wait for a label's ``count``-th run to start, and return it."""
        return wait_for(lambda: self.runs(label)[count - 1 :], timeout, what=f"run {count} of {label!r} to start")[0]

    def ended(self, label=None, count=1, timeout=60):
        """Wait until ``count`` runs, of one label or of any, have ended, and return the last."""

        def ended():
            return [run for run in self.runs(label) if run.end][count - 1 :]

        return wait_for(ended, timeout, what=f"{count} runs of {label!r} to end")[0]

    def release(self, hold):
        """Let every body that was given ``hold=`` go on."""
        (self.directory / f"released-{hold}").touch()

    def is_released(self, hold):
        return (self.directory / f"released-{hold}").exists()


def most_at_once(runs):
    """The largest number of these finished runs that overlapped."""
    changes = sorted([(run.start, 1) for run in runs] + [(run.end, -1) for run in runs])
    return max(itertools.accumulate(change for _, change in changes))
