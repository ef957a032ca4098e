"""Replaying 100,000 failed calls and then purging them, beside 10,000. Each has a stored result, and no worker runs."""

import time
from dataclasses import replace
from functools import partial

from benchmarks.bench import bench
from benchmarks.figures import Row, interleave, sized
from celery_lockable import operations, runtime
from celery_lockable.model.header import HEADER, CallPart, LanePart
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.scheduled_calls import keeping
from celery_lockable.scheduler import failed_calls
from celery_lockable.store.scan import pages

LANES = 100


def fail_one(site):
    """Keep one real call as failed. Return what Redis had of it, and leave nothing behind."""
    app, store, error = site.app, runtime.store_for(site.app), ValueError("refused")
    result, base = site.tasks["lockable"].apply_async((0,), concurrency_key="first"), store.keys.scheduler
    message = StoredMessage.decode(site.redis.hget(f"{base}messages", site.redis.hget(f"{base}ids", result.id)))
    store.run(keeping.settle(app, store, message, error))
    app.backend.mark_as_failure(result.id, error)
    call = store.run(failed_calls.find(store, result.id))
    found = call, *failed_calls.messages_of(store, [call]), app.backend.get(app.backend.get_key_for_task(result.id))
    site.redis.flushdb()
    return found


def keep_copies(site, count):
    """Keep so many failed calls, through the real script."""
    store, (original, data, stored_failure) = runtime.store_for(site.app), fail_one(site)
    message = StoredMessage.decode(data)
    header = message.header()

    def copy(name, lane):
        own = replace(header, id=name, call=CallPart(name), lane=LanePart(lane, 1))
        message.headers |= {"id": name, HEADER: own.encode()}
        addition = original.addition | {"id": name, "call": original.addition["call"] | {"task_id": name, "lane": lane}}
        call = replace(original, task_id=name, lane=lane, addition=addition)
        return failed_calls.fail(store, call, message.encode(), keep_for=3600, next_run=None, start=None, watch=None)

    for numbers in pages(range(count)):
        names = {f"{number:036}": f"hook:acme:{number % LANES}" for number in numbers}
        store.run_all([copy(name, lane) for name, lane in names.items()])
        site.redis.mset(dict.fromkeys(map(site.app.backend.get_key_for_task, names), stored_failure))


def measure(count):
    """For each operation, return its seconds for each call, and the ms of Redis's longest command."""
    with bench(results=True, lockable_keep_failed=3600) as site:
        keep_copies(site, count)
        site.redis.config_set("slowlog-log-slower-than", 200, "slowlog-max-len", 1_000_000)
        figures = {}
        for operation in (operations.replay, operations.purge):
            site.redis.slowlog_reset()
            began = time.perf_counter()
            assert operation(site.app, lane="hook:acme:*") == count
            seconds = time.perf_counter() - began
            longest = max((entry["duration"] for entry in site.redis.slowlog_get(-1)), default=200)
            figures[operation.__name__] = (seconds / count, longest / 1000)
        return figures


def rows(rounds):
    many, few = sized(100_000), sized(10_000)
    measure(20)  # a process prepares each script on its first use
    found = interleave(rounds, {count: partial(measure, count) for count in (few, many)})
    for name in ("replay", "purge"):
        work = f"A {name} of {many:,} calls"
        ours, theirs = ([each[name][0] for each in found[count]] for count in (many, few))
        yield Row.ratio(f"{work}: the time for each", f"{few:,} calls", ours, theirs)
        yield Row(f"{work}: calls a second", "", [1 / seconds for seconds in ours])
        yield Row(f"{work}: Redis's longest command, ms", "", [each[name][1] for each in found[many]])
