"""How much longer a plain task waits because guarded calls wait in the same queue, on a worker of four processes."""

import statistics
import time

from benchmarks.bench import bench
from benchmarks.figures import Row, sized
from benchmarks.relay import REFUSING, SILENT

PLAIN_CALLS = 300
#: The guarded calls are in the queue first, and a worker needs this long to read them, as it would plain ones.
SECONDS_TO_READ = 1.5
TROUBLES = {"5 ms away": 0.005, "50 ms away": 0.05, "silent": SILENT, "down": REFUSING}


def slowest_percent(site):
    """The 99th percentile, in ms, of the time from a plain call to its start."""
    sent = {}
    for number in range(-PLAIN_CALLS, 0):
        sent[number] = time.monotonic()
        site.tasks["plain"].delay(number)
        time.sleep(0.005)
    while len(started := {number: moment for number, moment in site.runs(0) if number < 0}) < PLAIN_CALLS:
        time.sleep(0.1)
    site.forget_runs()
    return statistics.quantiles([started[number] - sent[number] for number in sent], n=100)[-1] * 1000


def beside_trouble(site, relay, delay):
    """A third of the guarded calls have a lock, a third a lane, and a third both."""
    relay.delay.value = delay
    for number in range(sized(1000)):
        options = {"concurrency_key": number} if number % 3 else {}
        site.tasks["lockable" if number % 3 == 1 else "finished"].apply_async((next(site.numbers),), **options)
    time.sleep(SECONDS_TO_READ)
    wait = slowest_percent(site)
    relay.delay.value = 0
    site.wait_until_done()
    return wait


def beside_a_crowd(site, name, **options):
    """10,000 accepted calls wait for one whose body is held. For a lock, they have outlasted their period."""
    task, hold = site.tasks[name], f"go-{next(site.numbers)}"
    for _ in range(sized(10_001)):
        task.apply_async((0, hold), retries=1, **options)  # a retry is never rejected
    site.wait_until_read()
    wait = slowest_percent(site)
    (site.directory / hold).touch()
    site.wait_until_done()
    return wait


def rows(rounds):
    """Each case takes long, so it is measured once."""
    for broker, label in (("redis", "Redis"), ("rabbitmq", "RabbitMQ")):
        with bench(broker, own_lock_redis=True) as site:
            relay = site.relay(0)
            site.worker(concurrency=4, lockable_redis=relay.url)
            usual = statistics.median(slowest_percent(site) for _ in range(3))
            waits = {
                f"1,000 wait, Redis {name}": [beside_trouble(site, relay, delay)] for name, delay in TROUBLES.items()
            }
            if broker == "redis":
                waits["10,000 wait in a lane"] = [beside_a_crowd(site, "lockable", concurrency_key="crowd")]
                waits["10,000 wait for a lock"] = [beside_a_crowd(site, "finished", lock=0.001)]
        for name, values in waits.items():
            yield Row(f"A plain task's added ms on {label}: {name}", "", [ms - usual for ms in values])
