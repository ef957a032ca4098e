"""The scheduler's pace, beside plain Celery, beside a dedicated worker, and behind a backlog of plain tasks."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from benchmarks.bench import bench
from benchmarks.figures import Row, interleave, sized
from benchmarks.run_limits import share_used
from benchmarks.throughput import DEDICATED, drain, lanes

BODY_SECONDS, BACKLOG = 0.15, 400
#: Each one's limits and options, and how many calls take it two seconds.
PACED = {
    'A `"5/s"` rate': (["rate paced 5/s"], {}, 11),
    "A lane": ([], {"concurrency_key": "paced"}, 14),
    "A `Semaphore` of 2": (["semaphore paced 2"], {}, 27),
}


def pace(site, limits, options, count, backlog):
    """Starts a second, from the first to the last."""
    for _ in range(backlog):
        site.tasks["sleep"].delay(BODY_SECONDS)
    for number in range(count):
        site.tasks["limited"].apply_async((number, limits), {"seconds": BODY_SECONDS}, **options)
    starts = sorted(moment for _, moment in site.runs(count))
    site.app.control.purge()
    site.wait_until_done()
    return (count - 1) / (starts[-1] - starts[0])


def backlog(rounds):
    """The tasks only sleep, so the three are measured at once, each with a worker and a Redis of its own."""

    def compare(site, name):
        site.worker(concurrency=4)
        paces = interleave(rounds, {ahead: partial(pace, site, *PACED[name], ahead) for ahead in (0, BACKLOG)})
        work = f"{name} behind {BACKLOG * BODY_SECONDS / 4:g} s of plain tasks: pace"
        return Row.ratio(work, "on an idle worker", paces[BACKLOG], paces[0])

    with ExitStack() as stack, ThreadPoolExecutor(len(PACED)) as threads:
        return list(threads.map(compare, [stack.enter_context(bench()) for _ in PACED], PACED))


def rates_beside_plain(site, rounds, works):
    """Each work has a task's name and its calls' options."""
    variants = {work: partial(drain, site, name, options) for work, (name, options) in works.items()}
    results = interleave(rounds, {"plain": partial(drain, site, "plain")} | variants)
    rates = {work: [rate for rate, _ in each] for work, each in results.items()}
    for work in works:
        yield Row.ratio(f"{work}: rate", "plain Celery", rates[work], rates["plain"])


def no_ops(rounds):
    works = {
        "One lane": ("lockable", lanes(1)),
        "200 lanes": ("lockable", lanes(200)),
        "50 lanes under a `Semaphore` of 6": ("stacked", lanes(50)),
    }
    with bench() as site:
        site.worker(concurrency=4)
        yield from rates_beside_plain(site, rounds, works)


def distant(rounds, works=None):
    """The broker is on loopback, and our Redis is 1 ms away each way."""
    with bench(own_lock_redis=True) as site:
        site.worker(concurrency=8, lockable_redis=site.relay(0.001).url)
        yield from rates_beside_plain(site, rounds, works or {"200 lanes, Redis 1 ms away": ("lockable", lanes(200))})


def rabbitmq(rounds):
    with bench("rabbitmq") as site:
        site.worker("-Q", "dedicated", concurrency=1, lockable_enabled=False), site.worker(concurrency=4)
        variants = {
            "dedicated": partial(drain, site, "plain", lambda number: {"queue": "dedicated"}),
            "lane": partial(drain, site, "lockable", lanes(1)),
        }
        rates = {name: [rate for rate, _ in each] for name, each in interleave(rounds, variants).items()}
    yield Row.ratio("One lane on RabbitMQ: rate", DEDICATED, rates["lane"], rates["dedicated"])


def semaphore(rounds):
    with bench() as site:
        site.worker(concurrency=4), site.worker(concurrency=4)
        used = [share_used(site, "semaphore busy 6", 6, 0, 0.02) for _ in range(rounds)]
    yield Row("A `Semaphore` of 6 with tasks of 20 ms: use", "all of its permits' time", used)
    with bench() as site:
        site.worker(concurrency=6, lockable_enabled=False)
        used = [share_used(site, None, 6, 0, 0.02) for _ in range(rounds)]
    yield Row("A dedicated `-c 6` worker with tasks of 20 ms: use", "all of its processes' time", used)


def scripts_per_debounced_call(site):
    """Of the caller and all workers. Each call is a burst of its own, which is the most work for a call."""
    count = sized(40)
    site.redis.config_resetstat()
    for number in range(count):
        site.tasks["lockable"].apply_async((number,), debounce_period=0.2, debounce_key=number)
        time.sleep(0.05)
    site.runs(count)
    site.wait_until_done()
    return site.scripts()[0] / count


def debounce(rounds):
    with bench() as site:
        site.worker(concurrency=1)
        one = [scripts_per_debounced_call(site) for _ in range(rounds)]
        for _ in range(5):
            site.worker(concurrency=1)
        six = [scripts_per_debounced_call(site) for _ in range(rounds)]
    yield Row("Scripts for each debounced call, with one worker", "", one)
    yield Row.ratio("Scripts for each debounced call, with six workers", "one worker", six, one)
