"""How long a fork waits for our threads. The wait is counted in looks, which take no time here."""

import logging
import socket
import sys
import threading
from functools import partial
from types import SimpleNamespace

import pytest
import redis

from celery_lockable.worker import forks
from tests.support.waiting import wait_for


@pytest.fixture
def watched(monkeypatch):
    """A guard that sees only the test's thread, as other tests leave threads behind."""
    guard, looks, threads = forks.ForkGuard(), [], set()
    monkeypatch.setattr(forks, "native", SimpleNamespace(thread_ids=lambda: threads, sleep=looks.append))
    monkeypatch.setattr(forks, "threading", SimpleNamespace(enumerate=list, get_ident=threading.get_ident))

    def start(target, *, until_in):
        (thread := threading.Thread(target=target, daemon=True)).start()
        threads.add(thread.ident)
        wait_for(lambda: sys._current_frames()[thread.ident].f_code.co_name in until_in)
        return thread

    def count_looks():
        looks.clear()
        usual = sys.getswitchinterval()
        guard.wait_for_threads()
        assert sys.getswitchinterval() > usual
        guard.let_go()
        assert sys.getswitchinterval() == pytest.approx(usual, rel=0.01)
        return len(looks)

    return SimpleNamespace(start=start, count_looks=count_looks)


@pytest.fixture
def end():
    yield (event := threading.Event())
    event.set()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # the server hangs up
def test_a_thread_that_waits_for_a_silent_redis_does_not_delay_a_fork(watched):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connection = redis.Connection(host="127.0.0.1", port=server.getsockname()[1], socket_timeout=300)
        thread = watched.start(connection.connect, until_in=("_read_from_socket", "read_from_socket"))
        assert watched.count_looks() == 1
    thread.join()


def test_a_thread_that_hangs_in_unknown_code_delays_only_the_first_fork(watched, end, caplog):
    watched.start(lambda: end.wait(), until_in=["wait"])
    assert [watched.count_looks() for _ in range(2)] == [forks._LOOKS_FOR_AN_OUTAGE + 1, 1]
    assert not caplog.text


def test_a_thread_that_hangs_under_a_known_lock_gets_the_longest_wait_and_a_warning(watched, end, caplog):
    handler = logging.StreamHandler(SimpleNamespace(write=lambda text: end.wait()))
    watched.start(partial(handler.handle, logging.makeLogRecord({})), until_in=["wait"])
    assert watched.count_looks() == forks._MOST_LOOKS
    assert "it may hang" in caplog.text and "< logging" in caplog.text
