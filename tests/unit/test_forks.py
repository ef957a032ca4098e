"""How long a fork waits for our threads. The wait is counted in looks, and the clock moves only with those."""

import logging
import socket
import ssl
import subprocess
import sys
import threading
from functools import partial
from types import SimpleNamespace

import pytest
import redis

from celery_lockable.store.native import Alarm
from celery_lockable.worker import forks
from tests.support.waiting import wait_for

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # servers hang up


@pytest.fixture
def watched(monkeypatch):
    """A guard that sees only the test's thread, as other tests leave threads behind."""
    guard, threads, intervals = forks.ForkGuard(), set(), []
    native = SimpleNamespace(thread_ids=lambda: threads, sleep=lambda _: intervals.append(sys.getswitchinterval()))
    monkeypatch.setattr(forks, "native", native)
    monkeypatch.setattr(forks, "threading", SimpleNamespace(enumerate=list, get_ident=threading.get_ident))
    monkeypatch.setattr(forks, "monotonic", lambda: len(intervals) / 100)

    def start(target, *until_in):
        (thread := threading.Thread(target=target, daemon=True)).start()
        threads.clear(), threads.add(thread.ident)
        wait_for(lambda: forks._stacks()[0][0].f_code.co_name in until_in)
        return thread

    def count_pauses():
        intervals.clear()
        usual = pytest.approx(sys.getswitchinterval(), rel=0.01)
        guard.wait_for_threads()
        guard.let_go()
        assert all(each == usual for each in [*intervals[:-1], sys.getswitchinterval()])
        return len(intervals)

    return SimpleNamespace(start=start, count_pauses=count_pauses, intervals=intervals)


def test_a_thread_that_waits_for_a_silent_redis_does_not_delay_a_fork(watched):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connection = redis.Connection(host="127.0.0.1", port=server.getsockname()[1], socket_timeout=300)
        thread = watched.start(connection.connect, "_read_from_socket", "read_from_socket")
        assert watched.count_pauses() == 1 and watched.intervals[0] > 10 * sys.getswitchinterval()
    thread.join()


def test_a_tls_handshake_that_hangs_delays_one_fork_briefly(watched):
    with socket.create_server(("127.0.0.1", 0)) as server:
        wrap = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_socket
        connection = socket.create_connection(server.getsockname())
        thread = watched.start(partial(wrap, connection, server_hostname="redis"), "do_handshake")
        assert [watched.count_pauses() for _ in range(2)] == [forks._LOOKS_IN_A_CLIENT + 1, 1]
    thread.join()


def test_a_call_that_hangs_in_unknown_code_delays_one_fork(watched):
    def errback(end):
        end.wait()

    for end in (threading.Event(), threading.Event()):  # the next call of the same code gets its own wait
        thread = watched.start(partial(errback, end), "wait")
        assert [watched.count_pauses() for _ in range(2)] == [forks._LOOKS_IN_UNKNOWN_CODE + 1, 1]
        end.set()
        thread.join()


def test_an_idle_thread_that_a_tool_has_wrapped_does_not_delay_a_fork(watched):
    alarm = Alarm()
    watched.start(lambda: alarm.wait(300), "wait")
    assert watched.count_pauses() == 1
    alarm.ring()


def test_a_thread_that_hangs_under_a_known_lock_gets_the_longest_wait_and_a_warning(watched, caplog):
    end = threading.Event()
    handler = logging.StreamHandler(SimpleNamespace(write=lambda text: end.wait()))
    watched.start(partial(handler.handle, logging.makeLogRecord({})), "wait")
    try:
        assert watched.count_pauses() == 100 * forks._LONGEST_WAIT
    finally:
        end.set()
    assert "it may hang" in caplog.text and "< logging" in caplog.text


#: Each collection frees a `threading.local`, and almost every allocation starts one.
COLLECTING = """
import functools, gc, os, threading
from celery_lockable.store import native
from celery_lockable.worker.forks import ForkGuard

ForkGuard().start()
gc.callbacks.append(lambda *_: threading.local() and None)
gc.set_threshold(1, 10**6, 10**6)
for _ in range(10):
    for _ in range(5):
        native.start_thread(functools.partial(native.sleep, 600))
    if not os.fork():
        os._exit(0)
    assert gc.isenabled()
"""


def test_a_garbage_collection_cannot_deadlock_a_look():
    process = subprocess.run([sys.executable, "-c", COLLECTING], capture_output=True, timeout=60, check=False)
    assert process.returncode == 0, process.stderr
