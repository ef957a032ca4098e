"""``RateLimit`` in ordinary code, on a real Redis."""

import asyncio
import time
from datetime import timedelta
from email.utils import formatdate

import pytest

from celery_lockable import ConfigurationError, LockTimeout, RateLimit, RedisUnavailable, operations
from tests.support.victim import excess
from tests.support.waiting import wait_for


def test_a_burst_goes_at_once_and_then_the_wait_times_out(server):
    limit = RateLimit("api", "1/h", burst=3, timeout=0.05)
    assert [limit.acquire(blocking=False) for _ in range(4)] == [True, True, True, False]
    assert not limit.acquire() and not limit.acquire(timeout=0)
    with pytest.raises(LockTimeout, match=r"'api' had no room within 0.05 s"), limit:
        pass
    assert RateLimit("API", "1/h").acquire(timeout=0)
    assert server.our_keys() == [f"lockable:v1:{{rate:{name}}}:state" for name in ("API", "api")]  # nobody is in line


def test_processes_and_threads_together_are_never_over(server, forks, threads, tmp_path):
    @RateLimit("api", "100/s", burst=5)
    def start():
        with (tmp_path / "starts").open("a") as file:
            file.write(f"{time.time()}\n")

    def twenty():
        for _ in range(20):
            start()

    forks.start(twenty), forks.start(twenty)
    for each in [threads.submit(twenty) for _ in range(3)]:
        each.result(30)
    times = wait_for(lambda: len(it := (tmp_path / "starts").read_text().split()) == 100 and it)
    assert excess(map(float, times), 100, 5, allowance=0.3) <= 0
    wait_for(lambda: not server.our_keys())


def test_threads_are_served_in_order_of_arrival(site, threads):
    limit, order, waiting = RateLimit("api", "5/s", redis=site.config["broker_url"]), [], []
    limit.back_off(1.5)
    for number in range(4):
        waiting.append(threads.submit(limit(order.append), number))
        wait_for(lambda: operations.limit(site.app, "rate", "api").waiting_threads + len(order) == len(waiting))
    for each in waiting:
        each.result(30)
    assert order == [0, 1, 2, 3]


@pytest.mark.parametrize("time_to_wait", [600, " 600 ", timedelta(minutes=10), "a date"])
def test_a_back_off_stops_a_rate_that_has_room_and_is_never_shortened(site, time_to_wait):
    limit = RateLimit("api", 1000, burst=1000)
    limit.back_off(formatdate(time.time() + 600, usegmt=True) if time_to_wait == "a date" else time_to_wait)
    limit.back_off(0)
    assert not limit.acquire(timeout=0)
    assert operations.limit(site.app, "rate", "api").back_off_until == pytest.approx(time.time() + 600, abs=10)
    assert [operations.end_back_off(site.app, "api") for _ in range(2)] == [True, False]
    assert limit.acquire(timeout=0)


async def test_coroutines_wait_without_blocking_the_loop_and_a_cancelled_one_leaves_the_line(server):
    @RateLimit("api", "50/s")
    async def start():
        return time.time()

    assert excess(await asyncio.gather(*(start() for _ in range(30))), 50, allowance=0.3) <= 0
    RateLimit("api", "50/s").back_off(600)
    waiting = [asyncio.create_task(start()) for _ in range(5)]
    with pytest.raises(LockTimeout):
        async with RateLimit("api", "50/s", timeout=0.05):
            pass
    line = "lockable:v1:{rate:api}:threads"
    assert server.redis.zcard(line) == 5
    assert all(each.cancel() for each in waiting)
    await asyncio.wait(waiting)
    wait_for(lambda: not server.redis.exists(line), timeout=5)  # their places would lapse after 11 s


def test_an_interrupted_thread_leaves_the_line_and_a_back_off_leaves_no_key(server, monkeypatch):
    def interrupt(seconds):
        raise KeyboardInterrupt

    limit = RateLimit("api", "1/m")
    limit.acquire()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(time, "sleep", interrupt)
        limit.acquire()
    RateLimit("other", 1).back_off(0.1)
    wait_for(lambda: server.our_keys() == ["lockable:v1:{rate:api}:state"], timeout=5)


def test_without_redis_nobody_gets_through(server):
    server.kill()
    with pytest.raises(RedisUnavailable), RateLimit("api", 1):
        pass


def test_what_cannot_work_is_refused_by_name(site):
    limit = RateLimit("api", 1)
    for message, mistake in {
        "name": lambda: RateLimit("", 1),
        "burst": lambda: RateLimit("api", 1, burst=0),
        "timeout": lambda: RateLimit("api", 1, timeout="soon"),
        "takes no timeout": lambda: limit.acquire(blocking=False, timeout=5),
        "list it in run_limits": lambda: limit(site.app.tasks["plain"]),
        "use a with block": lambda: limit(lambda: (yield)),
    }.items():
        with pytest.raises(ConfigurationError, match=message):
            mistake()
