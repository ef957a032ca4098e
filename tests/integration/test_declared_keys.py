"""Redis requires a script to declare each key that it touches. Proxies and some hosted servers enforce that.

The scheduler learns its keys from its records, so it declares only their start, up to the end of its hash tag.
``test_cluster_slots`` has the run limits' keys, which it also touches.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from celery_lockable import Lock, Semaphore
from celery_lockable.objects import WorkQueue
from celery_lockable.store.keys import Keys
from tests.support.monitor import keys_of_scripts
from tests.support.waiting import wait_for


@pytest.fixture(autouse=True)
def every_key_is_declared(server):
    with keys_of_scripts(server) as scripts:
        yield
    assert any(touched for _, touched in scripts)
    for declared, touched in scripts:
        starts = tuple(key for key in declared if key.endswith("}:"))
        assert not {key for key in touched - declared if not key.startswith(starts)}


def keys_of(name, token="", kind="lock"):
    return Keys("lockable").semaphore(kind, name, token)


def test_places_are_handed_to_waiters(server):
    def pass_through():
        with Semaphore("s", 3):
            pass

    assert all(Semaphore("s", 3, lease=1, renew=False).acquire() for _ in range(2))  # these two lapse
    with ThreadPoolExecutor(5) as threads:
        with Semaphore("s", 3):
            waiters = [threads.submit(pass_through) for _ in range(5)]
            wait_for(lambda: server.redis.zcard(keys_of("s", kind="semaphore").line) == 5)
        assert [waiter.result(8) for waiter in waiters] == [None] * 5


@pytest.mark.parametrize("freed_by", ["a release", "a newcomer"])
def test_a_waiter_is_woken_through_its_own_list_as_earlier_versions_expect(server, freed_by):
    keys, entry = keys_of("a", "theirs"), "theirs 1 host:1"
    with Lock("a") if freed_by == "a release" else nullcontext():
        server.redis.zadd(keys.line, {entry: 1})
        server.redis.zadd(keys.waiters, {entry: (server.redis.time()[0] + 30) * 1000})
    if freed_by == "a newcomer":
        assert not Lock("a").acquire(timeout=0)
    assert server.redis.lrange(keys.wake, 0, -1) == [server.redis.hget(keys.records, "fence")]
    assert server.redis.zrange(keys.leases, 0, -1) == [b"theirs"]


def test_a_work_queue_lists_and_recovers_its_backups():
    queue = WorkQueue("q")
    queue.push(1, 2, 3)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            queue.each(lambda item: item / 0)
    assert [backup.items for backup in queue.backups()] == [[1], [2]]
    assert (queue.recover(), queue.items()) == (2, [1, 2, 3])


def test_a_worker_runs_task_locks_lanes_and_a_serial_queue(site):
    site.configure(lockable_serial_queues=["ledger"])
    tasks = site.app.tasks
    for number in range(3):
        tasks["finished"].delay(number, then=["retry"])
        tasks["period"].delay(f"period {number}")
        tasks["coalesced"].delay(f"coalesced {number}")
        tasks["laned"].delay("lane", f"lane {number}", then=["retry"])
        tasks["plain"].apply_async((f"serial {number}",), queue="ledger")
    site.start_worker(pool="threads")
    site.history.ended(count=21)
