"""Use each feature on fakeredis, and print its version of Lua. ``FAKEREDIS_LUA_VERSION`` must be 5.4."""

from concurrent.futures import ThreadPoolExecutor

import fakeredis
from celery import Celery
from celery.contrib.testing.worker import start_worker
from fakeredis.commands_mixins.scripting_mixin import LUA_MODULE

from celery_lockable import Lock, LockableTask, RateLimit, ReadWriteLock, Semaphore, operations
from celery_lockable.objects import Counter
from tests.support.waiting import wait_for

make_runtime = LUA_MODULE.LuaRuntime


def runtime_with_unpack(**options):
    """Lua 5.2 moved ``unpack``. A server that runs Redis's scripts has to put it back, and fakeredis does not."""
    runtime = make_runtime(**options)
    runtime.execute("unpack = table.unpack")
    return runtime


def use_a_rate():
    limit = RateLimit("api", "7/s")
    assert limit.acquire(timeout=0) and limit.acquire(timeout=30) and limit.acquire(timeout=30)
    limit.back_off(600.0005)
    assert not limit.acquire(timeout=0.05)
    assert operations.end_back_off(app, "api") and limit.acquire(timeout=30)


def pass_to_a_waiter(lock):
    def take_and_release():
        with lock:
            return lock.fence

    with ThreadPoolExecutor() as threads, lock:
        fence, waiter = lock.fence, threads.submit(take_and_release)
        wait_for(lambda: redis.keys("*:line"))
        lock.extend()
    assert waiter.result() > fence


def send_calls():
    @app.task(base=LockableTask)
    def job(): ...

    assert [job.apply_async(lock=10.0005).duplicate for _ in range(2)] == [False, True]
    assert [job.apply_async(debounce_period=60.0005).duplicate for _ in range(2)] == [False, True]
    results = [job.apply_async(concurrency_key="k") for _ in range(3)]
    assert [operations.explain(app, result.id).state for result in results[1:]] == ["parked", "parked"]


def run_calls():
    """Each call waits in Redis at least once, so a worker's step starts it."""

    @app.task(base=LockableTask, bind=True, run_limits=[Lock("held"), Semaphore("s", 2), RateLimit("r", "70/s")])
    def limited(self, label):
        if label == "retried" and not self.request.retries:
            raise self.retry(countdown=0.0505)
        return label

    with start_worker(app, perform_ping_check=False):
        with Lock("held"):
            results = [limited.apply_async((label,), concurrency_key="lane") for label in ("retried", "behind")]
            results.append(limited.apply_async(("burst",), debounce_period=0.0505, priority=5))
            newest = {"concurrency_key": "newest", "concurrency_replace": "running"}
            replaced = limited.apply_async(("replaced",), **newest)
            results.append(limited.apply_async(("newest",), **newest))
            expired = limited.apply_async(("expired",), expires=0.0505)
            wait_for(lambda: expired.state == replaced.state == "REVOKED")
        assert [result.get(30, interval=0.01) for result in results] == ["retried", "behind", "burst", "newest"]
    assert not redis.keys("*set-aside")


LUA_MODULE.LuaRuntime = runtime_with_unpack
redis = fakeredis.FakeRedis()
app = Celery(broker="memory://", backend="cache+memory://", broker_transport_options={"polling_interval": 0.01})
app.conf.lockable_redis = redis
app.set_default()

use_a_rate()
for each in (Lock("a", timeout=30), Semaphore("a", 1, timeout=30), ReadWriteLock("a", timeout=30).write):
    pass_to_a_waiter(each)
run_calls()
send_calls()
assert [Counter("a", expire=60.0005).increment() for _ in range(2)] == [1, 2]
print(redis.eval("return _VERSION", 0).decode())
