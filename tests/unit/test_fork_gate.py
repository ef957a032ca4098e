"""How long a fork waits for our threads, and that a child inherits none of their locks."""

import subprocess
import sys
import threading

import pytest

from celery_lockable import fork_gate
from celery_lockable.fork_gate import Gate
from tests.support.waiting import stays, wait_for


@pytest.fixture
def pauses(monkeypatch):
    """The fork's pauses take no time. After each, the function that the test has put under its number is called."""

    class Pauses(dict):
        count = 0

        def __call__(self, seconds):
            self.count += 1
            self.get(self.count, lambda: None)()

    monkeypatch.setattr(fork_gate, "sleep", pause := Pauses())
    return pause


def thread_inside(gate):
    """Return what makes it leave."""
    has_entered, may_leave = threading.Event(), threading.Event()

    def stay():
        with gate.inside():
            has_entered.set()
            may_leave.wait()

    (thread := threading.Thread(target=stay, daemon=True)).start()
    has_entered.wait()
    return lambda: (may_leave.set(), thread.join())


def test_a_fork_does_not_wait_for_an_empty_gate_nor_for_its_own_thread(pauses):
    gate = Gate(patience=1)
    with gate.inside():
        assert gate.close() and pauses.count == 0


def test_a_fork_waits_until_the_last_thread_has_left(pauses):
    gate = Gate(patience=1)
    pauses.update({3: thread_inside(gate), 7: thread_inside(gate)})
    assert gate.close() and pauses.count == 7


def test_each_thread_that_leaves_gives_the_others_their_time_anew(pauses):
    gate = Gate(patience=100 * fork_gate._PAUSE_SECONDS)
    pauses.update({number: thread_inside(gate) for number in (90, 180, 270)})
    assert gate.close() and pauses.count == 270


def test_a_call_that_hangs_delays_only_one_fork(pauses):
    gate = Gate(patience=100.5 * fork_gate._PAUSE_SECONDS)
    leave = thread_inside(gate)
    assert not gate.close() and pauses.count == 100
    assert gate.close() and pauses.count == 100
    leave()


def test_no_thread_comes_in_until_the_fork_is_over():
    gate, entered = Gate(patience=1), []
    gate.close()
    threading.Thread(target=lambda: entered.append(gate.enter()), daemon=True).start()
    stays(lambda: not entered, 0.2)
    gate.is_closed = False
    wait_for(lambda: entered)


#: A runner and the clock each hold a lock nearly all of the time. Each child exits with the number that it finds held.
FORKING = """
import os, sys, threading, time
from celery_lockable.fork_gate import guard_forks
from celery_lockable.background.loop import Clock
from celery_lockable.background.blocking_calls import Runner

locks, runner, clock = [threading.Lock(), threading.Lock()], Runner(), Clock()

def hold(lock, again):
    with lock:
        time.sleep(0.003)
    again(lambda: hold(lock, again))

if sys.argv[1] == "guarded":
    guard_forks()
hold(locks[0], runner.submit), hold(locks[1], lambda work: clock.call_later(0.0001, work))
held = 0
for _ in range(60):
    time.sleep(0.002)
    if not os.fork():
        os._exit(sum(lock.locked() for lock in locks))
    held += os.waitstatus_to_exitcode(os.wait()[1])
print(held)
"""


@pytest.mark.parametrize("how", ["guarded", "unguarded"])
def test_a_child_inherits_a_held_lock_only_without_the_gate(how):
    process = subprocess.run([sys.executable, "-c", FORKING, how], capture_output=True, timeout=60, check=True)
    assert (int(process.stdout) == 0) == (how == "guarded")
