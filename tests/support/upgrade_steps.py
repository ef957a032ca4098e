"""Steps that earlier releases run too, so this module imports only names that every release has."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal
from importlib import import_module
from unittest import mock

import celery_lockable
from celery_lockable import Lock, Semaphore, objects

MODES = {
    "period": {"lock": 60},
    "started": {"lock_until": "started"},
    "finished": {"lock_until": "finished"},
}


def call_each_mode(app, history):
    """Return each call's id, and whether it was a duplicate."""
    script = {"hold": "end", "then": ["retry"]}
    results = {mode: app.tasks["job"].apply_async((mode,), script, **options) for mode, options in MODES.items()}
    return {mode: [result.id, result.duplicate] for mode, result in results.items()}


def fill_lane(app, history, lane, labels):
    """Each call also holds a lock, and the even ones retry once."""
    options = {"concurrency_key": lane, "lock_until": "finished"}
    return [
        app.tasks["job"]
        .apply_async((lane, n), {"then": [] if n % 2 else ["retry"]}, lock_key=f"{lane}{n}", **options)
        .id
        for n in labels
    ]


def send(app, history, calls):
    """Each call is a task's name, its arguments, and perhaps its keywords and its options. Return their ids."""
    return [
        app.tasks[name].apply_async(args, *more[:1], **(more[1] if more[1:] else {})).id for name, args, *more in calls
    ]


def lane_of(number):
    """Most calls of a backlog are in three long lanes, and each tenth has a lane of its own."""
    return f"long {number % 3}" if number % 10 else f"short {number}"


def store_backlog(app, history, count):
    for number in range(count):
        app.tasks["laned"].apply_async((lane_of(number), number), ignore_result=True)


def operate(app, history, name, *arguments):
    return getattr(import_module("celery_lockable.operations"), name)(app, *arguments)


def cancel_deep_in_a_lane(app, history, lane, task_id):
    """With over 10,000 calls on each side of it, a call is only marked as cancelled. These are just stand-ins."""
    store, padding = celery_lockable.runtime.store_for(app), 10_100
    redis, waiting = store.server.client, store.keys.lane(lane).waiting
    redis.lpush(waiting, *["1:earlier"] * padding), redis.rpush(waiting, *[f"{10**14}:later"] * padding)
    assert operate(app, history, "cancel", task_id)
    redis.ltrim(waiting, padding, -padding - 1)
    assert redis.hexists(store.keys.lane(lane).calls, "cancelled")


def pause_lanes(app, history, *lanes):
    for lane in lanes:
        import_module("celery_lockable.operations.lanes").set_paused(app, lane, True)


def interrupt(app, history, name, *arguments):
    """Begin a purge or a cancel, whose calls then cannot be recorded."""
    with mock.patch.object(type(app.backend), "store_result", side_effect=OSError), contextlib.suppress(Exception):
        operate(app, history, name, *arguments)


def use_rates(app, history, backs_off, is_spent):
    celery_lockable.RateLimit(backs_off, "100/s").back_off(600)
    celery_lockable.RateLimit(is_spent, "1/h").acquire()


def both_have_had_their_turns(history):
    pids = [turn["pid"] for turn in history.events("turn")]
    return len(set(pids)) == 2 and min(map(pids.count, set(pids))) >= 20


def contend(app, history, limit):
    """Take turns in three threads, until two processes have each had twenty."""

    def take_turns(_):
        while not both_have_had_their_turns(history):
            with Lock("shared", timeout=30) if limit == 1 else Semaphore("shared", limit, timeout=30) as held:
                start = time.time()
                time.sleep(0.01)
                history.write(turn=[start, time.time()], pid=os.getpid(), fence=held.fence)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(take_turns, range(3)))


def write_objects(app, history, word):
    """Add ``word`` to one object of each kind, and leave an id in a failed consumer's backup."""
    objects.Counter("c").increment()
    objects.Value("v", compression=True, expire=600).value = [word, Decimal("1.5"), date(2030, 1, 2)]
    objects.List("l", serializer="pickle").append((word, 1))
    objects.Set("s").update([word, ("both", 1)])
    objects.Hash("h").increment(word, 2)
    objects.SortedSet("z").increment(word, len(word))
    objects.WorkQueue("q").push(f"{word} 1", f"{word} 2")
    with contextlib.suppress(ZeroDivisionError):
        objects.WorkQueue("q").each(lambda item: 1 / 0, timeout=0)


def read_objects(app, history):
    """Describe each object, and empty the queue."""
    handled = []
    objects.WorkQueue("q").recover()
    objects.WorkQueue("q").each(handled.append, timeout=0)
    return {
        "counter": objects.Counter("c").value,
        "value": repr(objects.Value("v", compression=True).value),
        "list": repr(list(objects.List("l", serializer="pickle"))),
        "set": sorted(map(repr, objects.Set("s"))),
        "hash": dict(objects.Hash("h")),
        "sorted set": dict(objects.SortedSet("z")),
        "queue": handled,
    }
