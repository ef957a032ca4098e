"""The dashboard with 100 lanes, and with 100,000 lanes and a lane of a million; and what open pages cost Redis."""

import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import product
from urllib.request import ProxyHandler, build_opener

from benchmarks.bench import bench
from benchmarks.figures import Row, interleave, sized
from benchmarks.filling import add_copies, add_to_lanes, step
from celery_lockable.web.readings import REFRESH

SMALL, LARGE = (100, 100), (100_000, 1_000_000)
PAGES = {"overview": "", "lane's page": "lane?key=long"}
WATCH_SECONDS = 24

_open = build_opener(ProxyHandler({})).open


def fill(site, lanes, calls):
    """Each lane has a running call. The lane "long" has ``calls`` waiting, and each other lane has one."""
    *_, waiting = (site.tasks["lockable"].apply_async((0,), concurrency_key="long") for _ in range(2))
    add_copies(site, waiting, sized(calls) - 1)
    add_to_lanes(site, waiting, 2 * [str(number) for number in range(sized(lanes) - 1)])
    # A ready call would make both sizes wait another second for workers to answer, and so flatter the ratios.
    while step(site, 500):
        pass


@contextmanager
def served(site):
    name = f"web{len(site.processes)}"
    server = site.spawn(name, "-m", "celery", "-A", "benchmarks.worker_app", "lockable", "web", "--port", "0")
    server.wait_for_log("The dashboard is at")
    yield re.search(r"http://\S+", server.logs())[0]
    server.kill()


def seconds_for(url):
    began = time.perf_counter()
    with _open(url) as response:
        page = response.read().decode()
    seconds = time.perf_counter() - began
    assert ">long<" in page and not re.search("Still checking|not been (read|counted) yet", page), (
        f"{url} lacks its data"
    )
    return seconds


def watch(url, seconds):
    """Ask as an open page does, and return each answer's time."""
    times, until = [], time.monotonic() + seconds
    while time.monotonic() < until:
        times.append(seconds_for(url))
        time.sleep(REFRESH)
    return times


def open_pages(site, count):
    """Of a dashboard that has just started: the part of one core that Redis uses, and the slowest refresh."""

    def cpu():
        return sum(site.redis.info("cpu")[f"used_cpu_{kind}"] for kind in ("user", "sys"))

    def one_page(number):
        time.sleep(number * REFRESH / count)
        return max(watch(url, WATCH_SECONDS)[1:])

    with served(site) as url, ThreadPoolExecutor(count) as threads:
        before, began = cpu(), time.monotonic()
        slowest = max(threads.map(one_page, range(count)))
        return (cpu() - before) / (time.monotonic() - began), slowest


def first_time(site, path):
    with served(site) as url:
        return seconds_for(url + path)


@contextmanager
def filled(lanes, calls):
    with bench(lockable_lease=3600) as site:
        fill(site, lanes, calls)
        yield site


def compared(work, small, large):
    work = f"The dashboard's {work}, at 100,000 lanes and a lane of a million"
    yield Row.ratio(work, "at 100", large, small)
    yield Row(f"{work}: ms", "", [seconds * 1000 for seconds in large])


def first_view(rounds):
    """The first view of a dashboard that has just started."""
    with filled(*SMALL) as small, filled(*LARGE) as large:
        for page, path in PAGES.items():
            times = interleave(rounds, {site: partial(first_time, site, path) for site in (small, large)})
            yield from compared(f"{page}, first view", times[small], times[large])


def refreshing(rounds):
    """Both pages are open. A round is the median of four refreshes."""

    def medians(url):
        def one_page(number, path):
            time.sleep(number * REFRESH / len(PAGES))
            return statistics.median(watch(url + path, 4 * REFRESH))

        with ThreadPoolExecutor(len(PAGES)) as threads:
            return dict(zip(PAGES, threads.map(one_page, range(len(PAGES)), PAGES.values()), strict=True))

    with filled(*SMALL) as few, filled(*LARGE) as many, served(few) as small, served(many) as large:
        for url, path in product((small, large), PAGES.values()):
            seconds_for(url + path)
        times = interleave(rounds, {url: partial(medians, url) for url in (small, large)})
    for page in PAGES:
        yield from compared(f"{page}, refresh", *([each[page] for each in times[url]] for url in (small, large)))


def with_ten_pages(rounds):
    with filled(*LARGE) as site:
        results = interleave(rounds, {count: partial(open_pages, site, count) for count in (1, 10)})
    (one, _), (ten, slowest) = (zip(*results[count], strict=True) for count in (1, 10))
    yield Row.ratio("Ten open overviews at 100,000 lanes: Redis's CPU", "one", ten, one)
    yield Row("The same: % of a core", "", [100 * share for share in ten])
    yield Row("The same: the slowest refresh, in ms", "", [1000 * seconds for seconds in slowest])
