"""Locks and objects on each kind of Redis that users have, and under gevent."""

import contextlib
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import fakeredis
import pytest
import redis

from celery_lockable import RedisUnavailable, set_redis
from celery_lockable.locks import Lock, Semaphore
from celery_lockable.objects import Counter, Hash, List, Set, SortedSet, Value, WorkQueue
from tests.support.processes import RedisServer, free_port
from tests.support.waiting import wait_for


def cluster(start):
    buses = [free_port(), free_port()]
    nodes = [start("--cluster-enabled", "yes", "--cluster-port", bus) for bus in buses]
    for number, node in enumerate(nodes):
        node.redis.execute_command("CLUSTER SET-CONFIG-EPOCH", number + 1)
        node.redis.execute_command("CLUSTER ADDSLOTS", *range(number * 8192, (number + 1) * 8192))
    nodes[0].redis.execute_command("CLUSTER MEET", "127.0.0.1", nodes[1].port, buses[1])
    wait_for(lambda: all(node.redis.execute_command("CLUSTER INFO")["cluster_state"] == "ok" for node in nodes))
    return f"redis+cluster://127.0.0.1:{nodes[0].port}"


def confined_user(start):
    server = start()
    rules = ("on", ">secret", "~lockable:*", "resetchannels", "+@all", "-@dangerous")
    server.redis.execute_command("ACL SETUSER", "app", *rules)
    return server.url.replace("//", "//app:secret@")


def fake(start):
    return fakeredis.FakeRedis(server=fakeredis.FakeServer())


@pytest.fixture(scope="module", params=[cluster, confined_user, fake])
def source(request, tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def start(*options):
            server = RedisServer(tmp_path_factory.mktemp("redis"), *options)
            stack.callback(server.teardown)
            return server

        yield request.param(start)


@pytest.fixture
def deployment(source):
    set_redis(source)


@pytest.mark.parametrize("name", ["a", "b", "}c{"])
def test_waiters_are_woken_and_never_overlap(deployment, name):
    lock, inside = Lock(name), []

    @lock
    def work(_):
        inside.append(lock.fence)
        time.sleep(0.002)
        lock.extend()
        assert (inside, lock.owned(), lock.locked()) == ([lock.fence], True, True)
        return inside.pop()

    began = time.monotonic()
    with ThreadPoolExecutor(3) as threads:
        assert len(set(threads.map(work, range(9)))) == 9
    assert time.monotonic() - began < 9  # unwoken, a waiter would look again after 10 s


def test_a_lapsed_place_goes_to_the_waiter(deployment):
    assert all(Semaphore("s", 2, lease=0.2, renew=False).acquire(timeout=8) for _ in range(3))


def test_every_object_works(deployment):
    counter, value, items = Counter("x", expire=60), Value("x", compression=True), List("x", maxlength=4)
    with counter.incrementing(2) as step:
        assert counter.increment_unless_over(2) is None
        step.undo()
    value.value = {"a": 1}
    items.extend(range(6))
    items[1:2] = ["a"]
    items.reverse()
    assert (counter.value, value.value, items.pop(1), items) == (0, {"a": 1}, 4, [5, "a", 2])

    totals, scores = Hash("x"), SortedSet("x")
    assert [totals.increment("a"), totals.increment("a", 0.5), totals.increment("a")] == [1, 1.5, 2.5]
    assert (totals.get_many(["a", "b"]), totals.popitem()) == ({"a": 2.5}, ("a", 2.5))
    scores.update(a=1, b=2)
    assert (scores.increment("a", 2), scores.rank("a"), scores.range_by_score(3)) == (3, 1, [("a", 3)])
    assert (scores.popitem(), scores) == (("a", 3), {"b": 2})


@pytest.mark.parametrize("tag", ["", "{together}"])
def test_sets_combine_wherever_their_keys_are(deployment, tag):
    a, b, c = (Set(tag + name) for name in "abc")
    a.update({1, 2})
    b.update({2, 3})
    assert (a | b, a & b, a - b, a ^ b) == ({1, 2, 3}, {2}, {1}, {1, 3})
    assert (c.store_union(a, b), c.store_symmetric_difference(c, a), c) == (3, 1, {3})


def test_a_work_queue_blocks_fails_and_recovers(deployment):
    queue, seen = WorkQueue("q"), []
    with ThreadPoolExecutor(1) as threads:
        consumer = threads.submit(queue.each, lambda item: seen.append(1 / item), timeout=30)
        for count in (1, 2, 3):
            queue.push(1)
            wait_for(lambda count=count: len(seen) == count)
        queue.push(0, 2)
        assert isinstance(consumer.exception(30), ZeroDivisionError)
    assert [backup.items for backup in queue.backups()] == [[0]]
    assert (queue.recover(), queue.items()) == (1, [0, 2])


@pytest.mark.parametrize("source", [cluster], indirect=True)
def test_a_cluster_client_does_not_repeat_a_write_whose_reply_is_lost(deployment, monkeypatch):
    counter = Counter("once")
    counter.increment()
    read, losses = redis.Connection.read_response, [redis.ConnectionError("lost")]

    def lose_one(connection, *args, **kwargs):
        reply = read(connection, *args, **kwargs)
        if losses and reply == b"2":
            raise losses.pop()
        return reply

    monkeypatch.setattr(redis.Connection, "read_response", lose_one)
    with pytest.raises(RedisUnavailable):
        counter.increment()
    assert counter.value == 2


GEVENT = """
import sys
from celery_lockable.locks import Lock
from celery_lockable.objects import Counter, WorkQueue
lock = Lock("a", lease=2, redis=sys.argv[1])  # made before the patch, as a module's own would be

from gevent import monkey; monkey.patch_all()
import gevent, time
counter, queue, inside, seen = Counter("c", redis=sys.argv[1]), WorkQueue("q", redis=sys.argv[1]), [], []

@lock
def work(number):
    inside.append(number)
    gevent.sleep(0.002)
    assert inside == [number]
    queue.push(counter.increment())
    inside.pop()

consumer = gevent.spawn(queue.each, lambda item: seen.append(item) or item < 20 or queue.stop())
gevent.joinall([consumer, *(gevent.spawn(work, number) for number in range(20))], raise_error=True)
with lock:
    ends = time.monotonic() + 2.5
    while time.monotonic() < ends:  # no other greenlet runs
        pass
print(seen == list(range(1, 21)))
"""


def test_greenlets_share_a_lock_and_a_busy_one_keeps_it(redis_server):
    run = subprocess.run([sys.executable, "-c", GEVENT, redis_server.url], capture_output=True, text=True, timeout=120)
    assert run.stdout == "True\n", run.stderr
    assert not [key for key in redis_server.our_keys() if "counter" not in key]


SHORT_THREADS = """
from gevent import monkey; monkey.patch_all()
import gc, sys, time, redis
from celery_lockable.objects import Counter
counter, probe, idents = Counter("c", redis=sys.argv[1]), redis.from_url(sys.argv[1]), set()

def work():
    idents.add(monkey.get_original("_thread", "get_ident")())
    counter.increment()

for number in range(1, 11):
    probe.client_pause(50)  # so that the thread has to wait for its reply, in its own hub
    monkey.get_original("_thread", "start_new_thread")(work, ())
    time.sleep(0.1)
    while counter.value < number:
        time.sleep(0.02)
while len(probe.client_list()) > 3:
    gc.collect()
    time.sleep(0.02)
print(len(idents) < 10)
"""


def test_under_gevent_a_thread_does_not_inherit_the_sockets_of_one_that_had_its_id(redis_server):
    command = [sys.executable, "-c", SHORT_THREADS, redis_server.url]
    run = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert (run.stdout, run.stderr) == ("True\n", "")
