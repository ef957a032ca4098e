import socket
import time
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest
import redis
from celery import Celery

from celery_lockable import ConfigurationError, RedisUnavailable, runtime
from celery_lockable.objects import WorkQueue
from celery_lockable.store.connections import Link
from tests.support.waiting import stays, wait_for


@pytest.fixture
def server(redis_server):
    app = Celery(broker=redis_server.url)
    app.conf.lockable_lease = 1
    app.set_default()
    return redis_server


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as pool:
        yield pool
        WorkQueue.stop_all()


def wait_for_idle_consumers(server, count):
    wait_for(lambda: server.redis.info("clients")["blocked_clients"] == count)


def drained(queue):
    seen = []
    assert queue.each(seen.append, timeout=0) == len(seen)
    return seen


def test_ids_come_out_in_order_with_their_types_and_leave_no_key(server):
    queue, ids = WorkQueue("q"), [3, "3", 3, uuid4(), None, ""]
    queue.push(ids[0])
    queue.push(*ids[1:])
    assert (len(queue), queue.items()) == (6, ids)
    assert drained(queue) == ids
    assert (len(queue), server.our_keys()) == (0, [])


def test_each_blocks_for_new_ids_past_the_socket_timeout_and_dropped_connections(server, threads):
    queue, seen = WorkQueue("q", redis=redis.Redis("127.0.0.1", server.port, socket_timeout=0.4)), []
    consumer = threads.submit(queue.each, seen.append)
    wait_for_idle_consumers(server, 1)
    stays(lambda: not consumer.done(), 0.7)
    server.drop_connections()
    wait_for_idle_consumers(server, 1)
    queue.push(1, 2, 3)
    wait_for(lambda: seen == [1, 2, 3])


def test_each_returns_after_it_has_been_idle_for_its_timeout(server):
    began = time.monotonic()
    assert WorkQueue("q").each(pytest.fail, timeout="0.2") == 0
    assert time.monotonic() - began >= 0.2


def test_racing_producers_and_consumers_handle_each_id_once(server, forks):
    queue = WorkQueue("q")

    def work(number):
        seen = []
        if number < 2:
            for item in range(number, 300, 2):
                queue.push(item)
            server.redis.incr("pushed")
        else:
            while server.redis.get("pushed") != b"2" or len(queue):
                queue.each(seen.append, timeout=0.05)
        return seen

    assert sorted(item for seen in forks.race(5, work) for item in seen) == list(range(300))
    assert not server.our_keys()


def test_an_id_whose_handler_raises_stays_in_the_backup_until_it_is_recovered(server):
    queue = WorkQueue("q")
    queue.push(1, 0, 2)
    with pytest.raises(ZeroDivisionError):
        queue.each(lambda item: 1 / item)
    assert [(backup.alive, backup.items) for backup in queue.backups()] == [(False, [0])]
    assert queue.items() == [2]
    assert [queue.recover(), queue.recover()] == [1, 0]
    assert drained(queue) == [0, 2]
    assert not server.our_keys()


def test_dead_consumers_ids_are_recovered_in_order_and_a_live_ones_is_not(server, forks):
    queue, consumers = WorkQueue("q"), []
    queue.push(*range(6))
    for count in range(1, 5):
        consumers.append(forks.start(queue.each, lambda _: time.sleep(600)))
        wait_for(lambda count=count: len(queue.backups()) == count)
    for consumer, backup in zip(consumers, queue.backups(), strict=True):
        assert backup.consumer.startswith(f"{socket.gethostname()}:{consumer.pid}:")
    for number in (3, 0, 2):
        consumers[number].kill()
    wait_for(lambda: [backup.alive for backup in queue.backups()] == [False, True, False, False])
    assert queue.recover() == 3
    stays(lambda: queue.recover() == 0, 0.7)
    assert queue.items() == [0, 2, 3, 4, 5]
    assert [backup.items for backup in queue.backups()] == [[1]]


def test_commands_that_are_sent_twice_skip_no_id(server, monkeypatch):
    queue, ask = WorkQueue("q"), Link.ask

    def twice(*args, **kwargs):
        ask(*args, **kwargs)
        return ask(*args, **kwargs)

    queue.push(1, 2, 3)
    monkeypatch.setattr(Link, "ask", twice)
    assert drained(queue) == [1, 2, 3]


def test_expiry_and_clear_leave_the_backups(server):
    queue = WorkQueue("q", expire=100)
    queue.push(0, 1)
    with pytest.raises(ZeroDivisionError):
        queue.each(lambda item: 1 / item)
    queue.clear()
    assert [server.redis.pttl(key) for key in server.our_keys()] == [-1, -1]
    queue.recover()
    assert queue.items() == [0]
    assert queue.ttl() > 50


def test_stop_ends_one_queue_and_stop_all_the_rest(server, threads):
    first, second, third = (threads.submit(WorkQueue(name).each, pytest.fail) for name in "abc")
    wait_for_idle_consumers(server, 3)
    WorkQueue("a").stop()
    assert first.result(30) == 0
    stays(lambda: not second.done() and not third.done(), 0.6)
    WorkQueue.stop_all()
    assert second.result(30) == third.result(30) == 0


def test_a_handler_can_stop_its_queue_and_the_queue_can_be_used_again(server):
    queue = WorkQueue("q")
    queue.push(1, 2, 3)
    assert queue.each(lambda _: queue.stop()) == 1
    assert (queue.backups(), drained(queue)) == ([], [2, 3])


def test_a_stopped_redis_ends_each_with_our_error(server, threads):
    consumer = threads.submit(WorkQueue("q").each, pytest.fail)
    wait_for_idle_consumers(server, 1)
    server.kill()
    with pytest.raises(RedisUnavailable):
        consumer.result(30)


def test_a_handler_whose_body_runs_later_is_refused_and_no_id_is_lost(server):
    async def coroutine(item):
        pass

    def generator(item):
        yield

    class Handler:
        async def __call__(self, item):
            pass

    queue = WorkQueue("q")
    queue.push(1, 2)
    for handler in (coroutine, generator, Handler(), lambda item: coroutine(item)):
        with pytest.raises(ConfigurationError, match="finish the work before returning"):
            queue.each(handler, timeout=0)
    queue.recover()
    assert queue.items() == [1, 2]


@pytest.mark.parametrize("ids", [[1, 2], {1, 2}, range(2)])
def test_a_collection_is_not_taken_for_one_id(server, ids):
    with pytest.raises(ConfigurationError, match=r"push\(\*ids\)"):
        WorkQueue("q").push(0, ids)
    assert not server.our_keys()


def test_a_handler_that_overran_is_logged_before_the_keeper_notices(server, monkeypatch, caplog):
    monkeypatch.setattr(runtime.store_for().renewer, "keep", lambda lease: None)
    queue = WorkQueue("q")
    queue.push(1)
    queue.each(lambda _: wait_for(lambda: not queue.backups()[0].alive), timeout=0)
    assert "Lost the lease on work queue 'q'" in caplog.text
