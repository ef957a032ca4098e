"""Batches: what adding an item costs, how fast a backlog of items drains, and how promptly a batch starts."""

import time
from functools import partial

from benchmarks.bench import bench
from benchmarks.calls import CALLS
from benchmarks.figures import Row, interleave, sized
from benchmarks.tasks import BATCH_SIZE, BATCH_WAIT

PEER = "celery-batches"
ITEMS = 3000


def send(site, name, number, **options):
    site.tasks[name].apply_async(([number] if name.startswith("batched") else number,), **options)


def seconds_per_item(site, name):
    """Three whole batches, so the calls that begin and fill one are counted too."""
    began = time.perf_counter()
    for number in range(CALLS):
        send(site, name, number)
    return (time.perf_counter() - began) / CALLS


def adding(rounds):
    with bench() as site:
        variants = {name: partial(seconds_per_item, site, name) for name in ("plain", "batched", PEER)}
        interleave(1, variants)
        times = interleave(rounds * 5, variants)
    yield Row.ratio("Adding an item to a batch: time", "a plain call", times["batched"], times["plain"])
    yield Row.ratio("Adding an item to a batch: time", PEER, times["batched"], times[PEER])


def items_a_second(site, worker, name):
    """The worker is frozen until the backlog is complete. The clock runs from its thaw to the last item's run."""
    count = max(sized(ITEMS) // BATCH_SIZE, 2) * BATCH_SIZE
    site.forget_runs()
    worker.freeze()
    for number in range(count):
        send(site, name, number, queue=name)
    began = time.monotonic()
    worker.thaw()
    runs = site.runs(count)
    assert sorted(number for number, _ in runs) == list(range(count))
    return count / (max(moment for _, moment in runs) - began)


def draining(rounds):
    """Each kind has a worker of two processes. The peer's prefetches without limit, or it could not fill a batch."""
    with bench() as site:
        workers = {
            "plain": site.worker("-Q", "plain", lockable_enabled=False),
            "batched": site.worker("-Q", "batched"),
            PEER: site.worker("-Q", PEER, lockable_enabled=False, worker_prefetch_multiplier=0),
        }
        rate = interleave(rounds, {name: partial(items_a_second, site, it, name) for name, it in workers.items()})
    yield Row(f"Batches of {BATCH_SIZE}, items a second", "", rate["batched"])
    work = f"Batches of {BATCH_SIZE}: items a second"
    yield Row.ratio(work, "one task for each", rate["batched"], rate["plain"])
    yield Row.ratio(work, PEER, rate["batched"], rate[PEER])


def ms_late(site, name, count):
    """A full batch is due as its last item is sent, and any other ``BATCH_WAIT`` after its first."""
    site.forget_runs()
    for number in range(count):
        sent_at = time.monotonic()
        send(site, name, number, queue=name)
    return (site.runs(count)[0][1] - sent_at - (0 if count == BATCH_SIZE else BATCH_WAIT)) * 1000


def lateness(rounds):
    """The peer's timer repeats, and does not count from a batch's first item. So only its full batches compare."""
    with bench() as site:
        site.worker("-Q", "batched,batched soon"), site.worker("-Q", "batched,batched soon")
        site.worker("-Q", PEER, lockable_enabled=False, worker_prefetch_multiplier=0)
        variants = {
            "A batch starts after its batch_wait, ms": partial(ms_late, site, "batched soon", 1),
            "A batch starts after it is full, ms": partial(ms_late, site, "batched", BATCH_SIZE),
            f"A batch of {PEER} starts after it is full, ms": partial(ms_late, site, PEER, BATCH_SIZE),
        }
        late = interleave(rounds * 5, variants)
    for work, values in late.items():
        yield Row(work, "", values)
