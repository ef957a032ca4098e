"""The dashboard with 100 lanes, and with 100,000 lanes and a lane of a million; and what open pages cost Redis."""

import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.request import ProxyHandler, build_opener

from benchmarks.bench import bench
from benchmarks.figures import Row, interleave
from celery_lockable import runtime
from celery_lockable.store.scan import pages
from celery_lockable.web.readings import REFRESH

SMALL, LARGE = (100, 100), (100_000, 1_000_000)
WATCH_SECONDS = 30

_open = build_opener(ProxyHandler({})).open


def fill(site, lanes, calls):
    """The lane "long" has ``calls`` waiting, and each other lane has one. All are copies of two real calls."""
    for _ in range(2):
        site.tasks["lockable"].apply_async((0,), concurrency_key="long")
    keys, redis = runtime.store_for(site.app).keys, site.redis
    long = keys.lane("long")
    ((token, slot),), entry = redis.hgetall(long.slots).items(), redis.lindex(long.waiting, 0).decode()
    stored, deadline = redis.hgetall(long.calls), redis.zscore(long.due, token + b":long")
    parked_ms, _, call = entry.partition(":")
    for page in pages(map(str, range(lanes - 1))):
        with redis.pipeline(transaction=False) as pipeline:
            for name in page:
                lane = keys.lane(name)
                pipeline.zadd(lane.due, {f"{token.decode()}:{name}": deadline}).hset(lane.slots, token, slot)
                pipeline.rpush(lane.waiting, entry).hset(lane.calls, mapping=stored)
            pipeline.execute()
    for page in pages(range(1, calls)):
        redis.rpush(long.waiting, *(f"{parked_ms}:{number:024x}" for number in page))
        message = stored[call.encode()] if page[0] < 1000 or page[0] > calls - 1000 else b"[]"
        redis.hset(long.calls, mapping={f"{number:024x}": message for number in page})


def serve(site):
    name = f"web{len(site.processes)}"
    server = site.spawn(name, "-m", "celery", "-A", "benchmarks.worker_app", "lockable", "web", "--port", "0")
    server.wait_for_log("The dashboard is at")
    return re.search(r"http://\S+", server.logs())[0]


def seconds_for(url):
    began = time.perf_counter()
    with _open(url) as response:
        page = response.read().decode()
    seconds = time.perf_counter() - began
    assert ">long<" in page and "Still checking" not in page, f"{url} lacks its data"
    return seconds


def watch(url, seconds):
    """Ask as an open page does, and return each answer's time."""
    times, until = [], time.monotonic() + seconds
    while time.monotonic() < until:
        times.append(seconds_for(url))
        time.sleep(REFRESH)
    return times


def redis_share(site, url, open_pages):
    """The part of one core that Redis uses."""

    def cpu():
        return sum(site.redis.info("cpu")[f"used_cpu_{kind}"] for kind in ("user", "sys"))

    def one_page(number):
        time.sleep(number * REFRESH / open_pages)
        watch(url, WATCH_SECONDS)

    before, began = cpu(), time.monotonic()
    with ThreadPoolExecutor(open_pages) as threads:
        list(threads.map(one_page, range(open_pages)))
    return (cpu() - before) / (time.monotonic() - began)


def first_time(site, path):
    """Of a dashboard that has just started."""
    seconds = seconds_for(serve(site) + path)
    site.processes[-1].kill()
    return seconds


def rows(rounds):
    with bench(lockable_lease=3600) as small, bench(lockable_lease=3600) as large:
        sites = {"small": small, "large": large}
        fill(small, *SMALL), fill(large, *LARGE)
        urls = {size: serve(site) for size, site in sites.items()}
        for page, path in {"overview": "", "lane's page": "lane?key=long"}.items():

            def refresh_time(size, path=path):
                return statistics.median(watch(urls[size] + path, 6 * REFRESH)[1:])

            first = interleave(rounds, {size: partial(first_time, site, path) for size, site in sites.items()})
            later = interleave(rounds, {size: partial(refresh_time, size) for size in sites})
            for when, times in {"first view": first, "refresh": later}.items():
                work = f"The dashboard's {page}, {when}, at 100,000 lanes and a lane of a million"
                yield Row.ratio(work, "at 100", times["large"], times["small"], at_most=2)
                yield Row(f"{work}: ms", "", [seconds * 1000 for seconds in times["large"]])
        seconds_for(urls["large"])
        shares = interleave(rounds, {count: partial(redis_share, large, urls["large"], count) for count in (1, 10)})
        yield Row.ratio("Ten open overviews at that size: Redis's CPU", "one", shares[10], shares[1], at_most=2)
        yield Row("The same: % of a core", "", [100 * share for share in shares[10]])
