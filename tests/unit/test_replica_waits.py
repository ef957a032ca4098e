"""How long a process waits for Redis's replica, and for how long it stops after a wait has run out."""

import pytest
import redis

from celery_lockable.store import replica as replica_module
from celery_lockable.store.replica import Replica, Writes

LIVE = b"role:master\r\nslave0:ip=127.0.0.1,port=1,state=online,offset=9,lag=0\r\n"


@pytest.fixture
def clock(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(replica_module, "monotonic", lambda: now[0])
    return now


def ask(replica, waited=lambda: 1, writes=None, timeout=3):
    """Send one script, and return the timeouts of the WAITs that went with it."""
    timeouts = []

    def round_trip(commands):
        if commands[-1][0] == b"INFO":
            return ["reply", LIVE]
        timeouts.append(int(commands[-1][2]))
        return ["reply", waited()]

    assert replica.ask(round_trip, [("EVALSHA",)], writes or Writes("key"), timeout) == ["reply"]
    return timeouts


@pytest.mark.parametrize(("lease", "timeout", "ms"), [(30, 3, 1000), (0.5, 3, 250), (30, 0.4, 200)])
def test_a_wait_ends_before_a_lease_or_the_socket_would(lease, timeout, ms):
    assert ask(Replica(1), writes=Writes("key", lease), timeout=timeout) == [ms]


def seconds_until_it_asks(replica, clock):
    began = clock[0]
    while not replica.has_a_question:
        clock[0] += 1
    return clock[0] - began


def test_a_replica_that_stays_behind_is_tried_ever_less_often_until_it_has_caught_up(clock):
    replica = Replica(1)
    pauses = [ask(replica, lambda: 0) and seconds_until_it_asks(replica, clock) for _ in range(6)]
    assert pauses == [3, 6, 12, 24, 30, 30]
    ask(replica), ask(replica), ask(replica, lambda: 0)
    assert seconds_until_it_asks(replica, clock) == 3


def test_waits_that_run_out_together_count_as_one(clock):
    replica = Replica(1)
    ask(replica)
    ask(replica, lambda: ask(replica, lambda: ask(replica, lambda: 0) and 0) and 0)
    assert seconds_until_it_asks(replica, clock) == 3


def test_a_busy_redis_has_its_scripts_sent_again_and_is_still_waited_for(clock):
    replica = Replica(1)
    with pytest.raises(redis.ConnectionError):
        ask(replica, lambda: redis.ResponseError("BUSY Redis is busy running a script."))
    assert replica.has_a_question
