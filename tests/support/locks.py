"""Small steps that the tests of locks share."""

import time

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
