"""Small steps that the tests of locks share."""

import time

from celery_lockable import runtime
from celery_lockable.locks import held_by_worker
from celery_lockable.locks.semaphores import PermitRequest
from tests.support.waiting import wait_for


def wait_for_waiters(server, count, tag="lock:a"):
    wait_for(lambda: server.redis.zcard(f"lockable:v1:{{{tag}}}:line") == count, what=f"{count} waiters")


def scripts_run(server):
    stats = server.redis.info("commandstats")
    return sum(stats.get(f"cmdstat_{name}", {}).get("calls", 0) for name in ("eval", "evalsha"))


def hold_for_ever(lock):
    lock.acquire()
    time.sleep(600)


def pass_through(lock):
    with lock:
        return lock.fence


def request(lock, token):
    return PermitRequest(runtime.store_for(), lock._wanted, token, 30)


def as_in_a_task(lock):
    store, taken = runtime.store_for(), request(lock, "worker")
    fence = store.run(taken.take_if_free())
    taken.lease.renewed -= 3600  # a pool process does not see the renewals
    return held_by_worker(store, lock._wanted, taken.lease, fence, lock._reentrant)
