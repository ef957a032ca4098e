"""Runs a guarded body in a prefork child, and finds and stops the processes that it has started.

The tree of processes cannot say which those are. A process leaves the tree when its parent dies, and the child may
also have processes that earlier tasks left running. A process group for each body would hide it from Ctrl-C.

So on Linux the body runs with a *mark*: a random, huge value of the soft limit ``RLIMIT_RSS``, which Linux does not
enforce. Each process that the body starts inherits the mark, whatever becomes of its parent, session or environment.

Other systems cannot read a process's limits. There we note the child's tree just before the body is told to stop.
"""

from __future__ import annotations

import logging
import os
import secrets
import signal
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from time import monotonic
from types import FrameType

import psutil
from billiard.common import TERM_SIGNAL
from billiard.exceptions import SoftTimeLimitExceeded

from celery_lockable import threads
from celery_lockable.limits.running import Grant, run_traced

if os.name == "posix":  # elsewhere, a worker that has no guarded task must still be able to import this
    import resource

logger = logging.getLogger(__name__)

#: How long a process has to clean up after SIGTERM.
GRACE_SECONDS = 1

_HAS_MARKS = sys.platform == "linux"


def new_mark() -> int:
    """Return a random mark. It is odd, unlike any limit that a person sets, and it is within the hard limit."""
    hard = resource.getrlimit(resource.RLIMIT_RSS)[1]
    highest = sys.maxsize if hard == resource.RLIM_INFINITY else hard
    return (highest - 1 - secrets.randbelow(highest // 2 + 1)) | 1


def run_in_child(grant: Grant, mark: int, target: Callable[..., object], *args: object) -> object:
    """Run the task, and put ``mark`` on each process that it starts."""
    descendants = Descendants(mark)
    grant.on_error = partial(_stop_if_interrupted, descendants)
    with descendants.marking(), _finishing_first(grant, descendants) if grant.is_replaceable else nullcontext():
        return run_traced(grant, target, *args)


def _stop_if_interrupted(descendants: Descendants, error: BaseException) -> None:
    """Stop the body's processes if ``error`` comes from a soft time limit or from termination.

    The child frees a ``"finished"`` lock itself, so it cannot leave these processes to the main process.
    """
    if isinstance(error, (SoftTimeLimitExceeded, SystemExit)):
        descendants.stop()
    elif error.__context__:  # the body may have answered the signal with a retry, or an error of its own
        _stop_if_interrupted(descendants, error.__context__)


@contextmanager
def _finishing_first(grant: Grant, descendants: Descendants) -> Iterator[None]:
    """Put off a termination signal that comes after the body's end, or a chord might never hear of the result."""
    usual, put_off = signal.getsignal(TERM_SIGNAL), []
    if not callable(usual):
        yield
        return

    def on_signal(number: int, frame: FrameType | None) -> None:
        if grant.body_has_ended:
            put_off.append(number)
            descendants.unmark()  # the main process will think that it has stopped the body
        else:
            usual(number, frame)

    signal.signal(TERM_SIGNAL, on_signal)
    try:
        yield
    finally:
        if signal.getsignal(TERM_SIGNAL) is on_signal:
            signal.signal(TERM_SIGNAL, usual)
        if put_off:
            signal.raise_signal(TERM_SIGNAL)


class Descendants:
    """The processes that one body has started. The main process and the child each make one, with the same mark."""

    def __init__(self, mark: int) -> None:
        self._mark, self._child = mark, os.getpid()
        self._known: set[psutil.Process] = set()  # psutil signals none of these once another process has its pid
        self._kill_at: float | None = None

    @contextmanager
    def marking(self) -> Iterator[None]:
        """In the child: mark each process that starts meanwhile."""
        usual = resource.getrlimit(resource.RLIMIT_RSS)
        try:
            if _HAS_MARKS:
                with suppress(ValueError):  # an earlier task has lowered the hard limit
                    resource.setrlimit(resource.RLIMIT_RSS, (self._mark, usual[1]))
            yield
        finally:
            if _HAS_MARKS and resource.getrlimit(resource.RLIMIT_RSS)[0] == self._mark:
                resource.setrlimit(resource.RLIMIT_RSS, usual)

    def unmark(self) -> None:
        """In the child: let the processes run on, even if the child is now terminated."""
        for process in self._marked():
            with suppress(psutil.Error):
                hard = process.rlimit(resource.RLIMIT_RSS)[1]
                process.rlimit(resource.RLIMIT_RSS, (hard, hard))

    def note(self, child: int, started_at: float) -> None:
        """Note the child's pid and, without marks, the processes begun since the body's Unix time ``started_at``.

        The main process calls this just before it signals the child.
        """
        self._child = child
        if not _HAS_MARKS:
            own = [process for process in _children_by_parent()[child] if process.create_time() >= started_at]
            self._known = _with_descendants([*self._known, *own])

    def find(self) -> set[psutil.Process]:
        """Return the body's processes that are still running."""
        self._known = found = _with_descendants([*self._known, *self._marked()])
        return found

    def stop(self) -> None:
        """Send SIGTERM, and after the grace SIGKILL. Return when the processes are gone. Safe from many threads."""
        out_of_reach: set[psutil.Process] = set()
        if self._kill_at is None:
            self._kill_at = monotonic() + GRACE_SECONDS
            _send(signal.SIGTERM, self.find())
        while left := self.find() - out_of_reach:
            if monotonic() > self._kill_at:
                out_of_reach |= _send(signal.SIGKILL, left)
            threads.sleep(0.05)
        for process in out_of_reach:
            logger.warning("A stopped task started process %s, which this worker is not allowed to kill", process.pid)

    def _marked(self) -> list[psutil.Process]:
        marked = []
        for pid in psutil.pids() if _HAS_MARKS else ():
            with suppress(OSError, psutil.Error):  # it has ended, or is another user's
                if pid != self._child and resource.prlimit(pid, resource.RLIMIT_RSS)[0] == self._mark:
                    marked.append(_process(pid))
        return marked


def _with_descendants(processes: list[psutil.Process]) -> set[psutil.Process]:
    """Return these processes and their descendants, leaving out any that have ended."""
    found: set[psutil.Process] = set()
    children = _children_by_parent() if processes else {}
    while processes:
        process = processes.pop()
        with suppress(psutil.Error):
            if process not in found and process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.add(process)
                processes += children[process.pid]
    return found


def _children_by_parent() -> dict[int, list[psutil.Process]]:
    children = defaultdict(list)
    for pid in psutil.pids():
        with suppress(psutil.Error):
            process = _process(pid)
            children[process.ppid()].append(process)
    return children


def _process(pid: int) -> psutil.Process:
    process = psutil.Process(pid)
    process.create_time()  # psutil keeps the answer, so we can ask again after the process has ended
    return process


def _send(number: int, processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    """Signal the processes, oldest first, or a script would run its next command. Return any that deny us access."""
    refused = set()
    for process in sorted(processes, key=lambda process: (process.create_time(), process.pid)):
        try:
            process.send_signal(number)
        except psutil.AccessDenied:
            refused.add(process)
        except psutil.NoSuchProcess:
            pass
    return refused
