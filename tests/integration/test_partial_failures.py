"""Trouble with one key, one hash slot or one node of a Cluster stays there."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_lockable import Lock, LockableError, LockLost, RedisUnavailable, runtime, set_redis
from celery_lockable.objects import Counter, List
from celery_lockable.store.commands import Command
from celery_lockable.store.keys import Keys
from celery_lockable.store.lease import Lease, millis
from tests.support import topologies
from tests.support.site import LEASE
from tests.support.waiting import stays


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with topologies.cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster, request):
    """Each test has a client of its own, which has yet to connect."""
    set_redis({"url": shared_cluster.url, "client_name": request.node.name})
    return shared_cluster


def key_of(lock_name, *, on_a_cluster=True):
    return Keys("lockable", lambda: on_a_cluster).semaphore("lock", lock_name, "").leases


def task_lock_on(cluster, node, word):
    """Task locks are spread over the nodes. Every ``Lock`` is on the scheduler's."""
    locks = (Keys("lockable").task_lock(f"{word} {number}") for number in itertools.count())
    return next(keys for keys in locks if cluster.owner(keys.leases) is node)


def test_a_lease_that_cannot_be_renewed_costs_no_other_lease(server):
    broken = [Lock(f"broken {number}", lease=LEASE) for number in range(10)]
    for number, lock in enumerate(broken):
        lock.acquire()
        server.redis.set(key_of(f"broken {number}", on_a_cluster=False), "the wrong type")
    with Lock("healthy", lease=LEASE) as healthy:
        stays(healthy.owned, LEASE * 1.3)
    server.redis.flushall()
    for lock in broken:
        with pytest.raises(LockLost):
            lock.release()


@pytest.mark.parametrize(("fault", "cure"), [("freeze", "thaw"), ("kill", "start")])
def test_leases_on_healthy_nodes_are_renewed_while_another_node_is_down(cluster, fault, cure):
    def keep_a_lease_on(node):
        lease = Lease("task lock", fault, task_lock_on(cluster, node, fault), "token", LEASE)
        store.server.run("lease/put", lease.keys, lease.token, "{}", millis(LEASE))
        store.renewer.keep(lease)
        return lease

    store, (down, *others) = runtime.store_for(), cluster.nodes[:3]
    doomed, *kept = map(keep_a_lease_on, (down, *others))
    try:
        getattr(down, fault)()
        stays(lambda: all(node.redis.exists(it.keys[0]) for node, it in zip(others, kept, strict=True)), LEASE * 1.5)
        assert not doomed.valid
    finally:
        for lease in (doomed, *kept):
            store.renewer.drop(lease)
        getattr(down, cure)()
        topologies.wait_for_cluster(cluster.nodes)


def test_a_new_process_reaches_the_healthy_nodes_while_the_first_node_is_down(cluster):
    keys = [task_lock_on(cluster, node, "batch").leases for node in cluster.nodes[:3]]
    cluster.nodes[1].redis.set(keys[1], "the wrong type")
    cluster.nodes[0].kill()
    try:
        down, broken, healthy = runtime.store_for().server.send_all(
            [Command("lease/count", [key], (), int) for key in keys]
        )
    finally:
        cluster.nodes[0].start()
        topologies.wait_for_cluster(cluster.nodes)
    assert (type(down), type(broken), healthy) == (RedisUnavailable, LockableError, 0)


def test_a_write_to_a_moving_slot_waits_and_is_not_left_half_done(cluster):
    items = List("moving")
    items.extend([1, 2, 3])
    target = next(node for node in cluster.nodes if node is not cluster.owner(items.key))
    with ThreadPoolExecutor(1) as threads:
        with cluster.moving(items.key, target):
            write = threads.submit(items.reverse)  # it deletes the key, then fills it again
            time.sleep(0.7)
        write.result()
    assert items == [3, 2, 1]


def test_leases_and_reads_follow_their_keys_to_a_node_that_has_no_slots_yet(cluster):
    counter, new = Counter("{scheduler}"), cluster.add_node()
    counter.increment()
    with Lock("followed", lease=LEASE), cluster.moving(key_of("followed"), new) as move_one:
        while move_one():
            pass
        stays(lambda: counter.value == 1, LEASE * 1.3)


def test_a_slot_that_never_finishes_moving_is_named_as_the_cause(cluster):
    lock = Lock("stuck", redis={"url": cluster.url, "socket_timeout": 0.5})
    target = next(node for node in cluster.nodes if node is not cluster.owner(key_of("stuck")))
    with cluster.moving(key_of("stuck"), target), pytest.raises(RedisUnavailable, match="moving the hash slot"):
        lock.acquire()
