"""What an earlier release has stored opens whole in today's, and both share task locks, serial queues and objects.

Set UPGRADE_CALLS to move a larger backlog.
"""

import asyncio
import contextlib
import json
import os
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace

import pytest
from celery.exceptions import WorkerLostError

from celery_lockable import RateLimit, aio, runtime
from celery_lockable.scheduled_calls.migration import has_old_calls
from celery_lockable.scheduler import Scheduler
from tests.support import topologies, upgrade_steps
from tests.support.history import most_at_once
from tests.support.matrix import each_broker, repeat
from tests.support.releases import FIRST_RELEASE, SECOND_RELEASE, unpack
from tests.support.upgrade_steps import lane_of, send
from tests.support.waiting import stays, wait_for

OLD_APP = "tests.support.first_release_app"
BACKLOG = int(os.environ.get("UPGRADE_CALLS", "2000"))

each_way = pytest.mark.parametrize("way", ["old to new", "new to old"])
each_release = pytest.mark.parametrize("commit", [FIRST_RELEASE, SECOND_RELEASE])
second_release = pytest.mark.parametrize("commit", [SECOND_RELEASE])


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return cache(lambda commit: unpack(commit, tmp_path_factory.mktemp(commit)))


class Release:
    """Starts one release's workers, and runs steps with it. Without a folder, it is today's."""

    def __init__(self, site, folder=None):
        self._site, self._folder = site, folder

    def start_worker(self, *arguments, **options):
        own = {"app": OLD_APP, "release": self._folder} if self._folder else {}
        return self._site.start_worker(*arguments, **options, **own)

    def run(self, step, *arguments):
        site = self._site
        if not self._folder:
            return step(site.app, site.history, *arguments)
        name, command = f"old{len(site.processes)}", ["-m", OLD_APP, step.__name__, json.dumps(arguments)]
        process = site.spawn(name, *command, release=self._folder)
        assert process.wait(60 + BACKLOG / 50) == 0, process.logs()
        return site.history.events("answer")[-1]["answer"]


@pytest.fixture
def commit():
    return FIRST_RELEASE


@pytest.fixture
def old(celery_setup, folder_of, commit):
    return Release(celery_setup, folder_of(commit))


@pytest.fixture
def new(celery_setup):
    return Release(celery_setup)


@pytest.fixture
def releases(old, new, way):
    return (old, new) if way == "old to new" else (new, old)


@pytest.fixture
def store(celery_setup, tmp_path, topology):
    with topologies.cluster(tmp_path) if topology == "cluster" else contextlib.nullcontext() as cluster:
        if cluster:
            celery_setup.configure(lockable_redis=cluster.url)
        yield runtime.store_for(celery_setup.app)


@pytest.fixture
def topology():
    return "one server"


def count_scheduled(store):
    return store.server.client.hlen(f"{store.keys.scheduler}calls")


def wait_until_drained(store, timeout=60):
    wait_for(lambda: not (has_old_calls(store) or count_scheduled(store)), timeout)


def kill(worker, redis):
    """On a Redis broker its messages also become overdue, so the next worker puts them back as it starts."""
    worker.kill()
    for tag in redis.zrange("unacked_index", 0, -1):
        redis.zadd("unacked_index", {tag: 1})


def resume(store, lane):
    assert store.run(Scheduler(store).change_lane(lane, paused=False)).status == "changed"


@pytest.mark.parametrize(
    ("commit", "topology"),
    [(FIRST_RELEASE, "one server"), repeat(SECOND_RELEASE, "one server"), (SECOND_RELEASE, "cluster")],
)
def test_a_backlog_runs_once_in_order_and_before_newer_calls_though_a_worker_dies_moving_it(
    celery_setup, old, new, store
):
    history, patience = celery_setup.history, 60 + BACKLOG / 50
    lanes = [lane_of(number) for number in range(4)]
    newer = [["laned", [lane, BACKLOG + number]] for number, lane in enumerate(lanes)]
    old.run(upgrade_steps.store_backlog, BACKLOG)
    new.run(send, newer)
    assert has_old_calls(store)

    victim = new.start_worker(pool="threads", wait=False)

    def is_frozen_in_a_batch():
        victim.freeze()
        client = store.server.client
        if count_scheduled(store) > BACKLOG / 10 and any(client.scan_iter("*}:moving:*", count=10 * BACKLOG)):
            return True
        return victim.thaw()

    wait_for(lambda: count_scheduled(store) > BACKLOG / 10, patience)
    wait_for(is_frozen_in_a_batch)
    victim.kill()
    assert has_old_calls(store) and not history.runs()

    began_at, moved = time.monotonic(), count_scheduled(store)
    for _ in range(2):
        new.start_worker(concurrency=2, wait=False)
    wait_for(lambda: not has_old_calls(store), patience)
    print(f"Moved the last {BACKLOG - moved:,} calls in {time.monotonic() - began_at:.1f} s")
    wait_until_drained(store, patience)
    expected, runs = defaultdict(list), defaultdict(list)
    for lane, label in [*((lane_of(number), number) for number in range(BACKLOG)), *(call[1] for call in newer)]:
        expected[lane].append(label)
    for run in history.runs():
        runs[run.key].append(run)
    assert {lane: [run.label for run in runs[lane]] for lane in runs} == expected
    assert all(most_at_once(runs[lane]) == 1 for lane in lanes)
    left = {key.decode().split("}:")[1] for key in store.server.client.scan_iter("*{lane:*", count=1000)}
    assert left <= {"tickets"}


@each_release
@each_broker
def test_a_dead_old_workers_calls_are_settled_first_and_its_retries_and_countdowns_keep_their_time(
    celery_setup, old, new, store
):
    history, result = celery_setup.history, celery_setup.app.AsyncResult
    worker = old.start_worker(pool="threads", concurrency=4)
    lost, *_ = old.run(
        send,
        [
            ["laned", ["early", "early 1"], {"hold": "end"}],
            ["laned", ["early", "early 2"]],
            ["laned_late", ["late", "late 1"], {"hold": "end"}],
            ["laned_late", ["late", "late 2"]],
            ["laned", ["retries", "tomorrow"], {"then": ["retry_tomorrow"]}],
            ["laned", ["retries", "behind the retry"]],
            ["laned", ["delayed", "delayed"], {}, {"countdown": 6}],
        ],
    )
    sent_at = history.started("early 1").start
    history.started("late 1"), history.ended("tomorrow")
    wait_for(lambda: "Retry in" in worker.logs())
    new.run(send, [["laned", ["early", "early 3"]], ["laned_late", ["late", "late 3"]]])
    successor = new.start_worker("-Q", "other", concurrency=4)
    successor.wait_for_log("Stop the old workers")
    kill(worker, celery_setup.redis.redis)
    history.release("end")
    new.start_worker(concurrency=4)

    assert history.ended("delayed").start > sent_at + 5
    history.ended("early 3"), history.ended("late 3")
    assert history.labels(key="early") == ["early 1", "early 2", "early 3"]
    assert isinstance(result(lost).get(30, propagate=False), WorkerLostError)
    assert history.labels(key="late") == ["late 1", "late 1", "late 2", "late 3"]
    wait_for(lambda: not has_old_calls(store) and count_scheduled(store) == 2)
    assert history.labels(key="retries") == ["tomorrow"] and history.labels(key="delayed") == ["delayed"]


@second_release
@pytest.mark.parametrize("topology", ["one server", repeat("cluster")])
def test_bursts_joined_calls_run_limits_pauses_cancels_and_purges_all_come_through(second, old, new, store):
    history, result = second.history, second.app.AsyncResult
    second.app.set_default()
    paused_limit = "(limits) lock 'b' for tests/celery"
    worker = old.start_worker(pool="threads", concurrency=4)
    old.run(upgrade_steps.pause_lanes, "paused", "purged", "empty", "(debounce) paused burst", paused_limit)
    held = {"hold": "end"}
    _, stopped, delayed, *_ = old.run(
        send,
        [
            ["finished", ["unlocked", "runs"], held],
            ["newest_running", ["stops", "stopped"], held],
            ["laned", ["delayed"], {}, {"countdown": 600}],
            ["limited_acks_late", [["lock a"], "limited", 0], held],
        ],
    )
    history.started("runs"), history.started("stopped"), history.started(0)
    second.tasks["finished"].unlock("unlocked")
    limited = [["limited_acks_late", [["lock a"], "limited", number]] for number in range(1, 5)]
    old.run(send, [["finished", ["unlocked", "waits"]], ["limited_by_team", [["lock a"], "sleeps"]], *limited])
    wait_for(lambda: any(store.server.client.scan_iter("*slots:(waiting for)*")))
    wait_for(lambda: any(store.server.client.scan_iter("*{lock:a}:calls")))
    assert old.run(upgrade_steps.operate, "cancel", delayed)
    kill(worker, second.redis.redis)
    old.run(upgrade_steps.use_rates, "back-off", "spent")
    hour = {"debounce_period": 3600}
    calls = {
        "stops": ["newest_running", ["stops", "stops"]],
        "holder": ["joining", ["joined", "holder"]],
        "joined 1": ["joining", ["joined", "joined 1"], {}, {"task_id": "joined 1"}],
        "joined 2": ["joining", ["joined", "joined 2"], {}, {"task_id": "joined 2"}],
        "burst 1": ["debounced", ["burst", "burst 1"], {}, hour],
        "burst 2": ["debounced", ["burst", "burst 2"], {}, hour],
        "short 1": ["debounced", ["short", "short 1"], {}, {"concurrency_key": "after a burst"}],
        "paused burst": ["debounced", ["paused burst"]],
        "paused limit": ["limited", [["lock b"], "paused limit"]],
        "backs off": ["limited", [["rate back-off 100/s"], "backs off"]],
        **{f"paused {number}": ["laned", ["paused", f"paused {number}"]] for number in (1, 2)},
        **{f"purged {number}": ["laned", ["purged", f"purged {number}"]] for number in (1, 2)},
        **{f"lane {number}": ["laned", ["lane", f"lane {number}"]] for number in range(5)},
        **{f"newest {number}": ["newest_waiting", ["newest", f"newest {number}"]] for number in range(3)},
    }
    ids = dict(zip(calls, old.run(send, list(calls.values())), strict=True))
    assert old.run(upgrade_steps.operate, "cancel", ids["lane 0"])  # its message is in the broker
    old.run(upgrade_steps.cancel_deep_in_a_lane, "lane", ids["lane 2"])
    old.run(upgrade_steps.interrupt, "cancel", ids["lane 3"])
    old.run(upgrade_steps.interrupt, "purge", "purged")
    assert {result(ids[name]).state for name in ("lane 3", "purged 1", "purged 2")} == {"PENDING"}
    history.release("end")

    new.start_worker(concurrency=4)
    assert [result(ids[name]).get(30) for name in ("holder", "joined 1", "joined 2")] == ["holder"] * 3
    assert [result(ids[name]).get(30) for name in ("short 1", "lane 4", "newest 2")] == [
        "short 1",
        "lane 4",
        "newest 2",
    ]
    for name in ("lane 0", "lane 3", "purged 1", "purged 2", "newest 1"):
        wait_for(lambda name=name: result(ids[name]).state == "REVOKED", what=name)
    history.ended(4), history.ended("sleeps"), history.ended("waits"), history.ended("stops")
    wait_for(lambda: result(stopped).state == "REVOKED")
    assert [len(history.runs(label)) for label in ("stopped", "waits", "sleeps")] == [1, 1, 1]
    assert [run.label for run in history.runs(key="limited") if run.end] == [0, 1, 2, 3, 4]
    assert history.labels(key="lane") == ["lane 1", "lane 4"]
    assert history.labels(key="newest") == ["newest 0", "newest 2"] and history.labels(key="joined") == ["holder"]
    wait_for(lambda: not has_old_calls(store))

    later = second.tasks["debounced"].delay("burst", "burst 3")
    second.tasks["laned"].delay("empty")
    assert later.id == ids["burst 1"] and later.get(30) == "burst 3" and history.labels(key="burst") == ["burst 3"]
    assert not RateLimit("spent", "1/h").acquire(blocking=False)
    held_back = ["paused burst", "paused limit", "empty", "backs off"]
    assert not {"paused", *held_back} & {run.key for run in history.runs()}
    for lane in ("paused", "paused burst", "purged", "empty", paused_limit):
        resume(store, lane)
    assert store.run(Scheduler(store).end_back_off("back-off"))
    wait_until_drained(store)
    wait_for(lambda: not second.redis.redis.hlen("unacked"), what="the cancelled call's message to be dropped")
    assert not history.runs(key="delayed")
    assert history.labels(key="paused") == ["paused 1", "paused 2"] and not history.runs(key="purged")
    assert [len(history.runs(key=key)) for key in held_back] == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("commit", "pool"), [(FIRST_RELEASE, "prefork"), (SECOND_RELEASE, "threads"), repeat(SECOND_RELEASE, "gevent")]
)
def test_old_callers_go_on_and_no_copy_of_an_old_message_runs_its_call_again(celery_setup, old, new, store, pool):
    history, redis = celery_setup.history, celery_setup.redis.redis
    old.run(send, [["laned", ["lane", number]] for number in range(3)])
    (copy,) = redis.lrange("celery", 0, -1)
    redis.lpush("celery", copy)
    new.start_worker(pool=pool, concurrency=4)
    history.ended(2)
    redis.delete(*redis.keys("celery-task-meta-*"))  # so that only the lane's record can say that they have run
    redis.lpush("celery", copy)
    ids = old.run(upgrade_steps.fill_lane, "lane", list(range(3, 9)))
    old.run(send, [["laned", ["lane", number]] for number in range(9, 200)])
    history.ended(199)
    wait_until_drained(store)
    assert [celery_setup.app.AsyncResult(task_id).get(30) for task_id in ids] == list(range(3, 9))
    assert [run.label for run in history.runs() if not run.retries] == list(range(200))
    assert history.labels()[3:12] == [3, 4, 4, 5, 6, 6, 7, 8, 8] and most_at_once(history.runs()) == 1


@second_release
def test_an_old_message_runs_once_if_redis_has_lost_its_lane(celery_setup, old, new, store):
    history, redis = celery_setup.history, celery_setup.redis.redis
    (task_id,) = old.run(send, [["laned", ["lane", "lost"]]])
    redis.lpush("celery", *redis.lrange("celery", 0, -1))
    redis.delete(*celery_setup.redis.our_keys())
    new.start_worker().wait_for_log("Redis has lost its record of the lane 'lane'", count=2)
    assert celery_setup.app.AsyncResult(task_id).get(30) == "lost"
    wait_until_drained(store)
    assert history.labels() == ["lost"]


def test_a_stored_call_that_cannot_be_read_fails_and_its_lane_moves_on(celery_setup, old, new, store):
    redis = celery_setup.redis.redis
    _, broken, last = old.run(send, [["laned", ["lane", number]] for number in range(3)])
    (calls,) = redis.keys("*:calls:lane")
    ((name, message),) = [call for call in redis.hgetall(calls).items() if broken.encode() in call[1]]
    redis.hset(calls, name, message.replace(rb"\"limit\":1", rb"\"limit\":0"))
    new.start_worker()
    assert celery_setup.app.AsyncResult(last).get(30) == 2 and celery_setup.history.labels() == [0, 2]
    assert "lane.limit" in str(celery_setup.app.AsyncResult(broken).get(30, propagate=False))


@second_release
def test_an_old_lanes_message_keeps_its_place_in_a_serial_queue(celery_setup, old, new, store):
    celery_setup.configure(lockable_serial_queues=["ledger"])
    names = ["plain", "laned", "plain", "laned"]
    old.run(send, [[name, ["lane", number], {}, {"queue": "ledger"}] for number, name in enumerate(names)])
    new.start_worker(pool="threads")
    celery_setup.history.ended(3)
    wait_until_drained(store)
    assert celery_setup.history.labels() == [0, 1, 2, 3]


@second_release
def test_a_new_worker_waits_for_an_old_one_which_quarantines_new_calls(celery_setup, old, new):
    history, tasks = celery_setup.history, celery_setup.tasks
    old_worker = old.start_worker("-Q", "old")
    wait_for(lambda: celery_setup.redis.redis.pubsub_numsub("lockable:v1:{lanes}:changed")[0][1])
    refused = tasks["laned"].apply_async(("refused",), queue="old")
    old_worker.wait_for_log("format 3")
    new.start_worker().wait_for_log("Stop the old workers")
    held = tasks["laned"].delay("held")
    assert tasks["plain"].delay("plain").get(30) == "plain"
    stays(lambda: history.labels() == ["plain"], 1)
    old_worker.kill("SIGTERM"), old_worker.wait()
    assert held.get(30) == "held"
    new.start_worker("-Q", "old")
    assert refused.get(30) == "refused" and history.labels() == ["plain", "held", "refused"]


def test_the_first_release_runs_no_new_scheduled_call_and_loses_none(celery_setup, old, new):
    worker = old.start_worker()
    refused = celery_setup.tasks["laned"].delay("refused")
    worker.wait_for_log("format 3")
    worker.kill("SIGTERM"), worker.wait()
    assert not celery_setup.history.runs()
    new.start_worker()
    assert refused.get(30) == "refused"


@each_way
def test_one_releases_calls_keep_their_locks_on_the_others_worker(celery_setup, releases):
    (caller, other), history, job = releases, celery_setup.history, celery_setup.tasks["job"]

    def locked():
        return [mode for mode in upgrade_steps.MODES if job.is_locked(mode)]

    first = caller.run(upgrade_steps.call_each_mode)
    assert other.run(upgrade_steps.call_each_mode) == {mode: [call[0], True] for mode, call in first.items()}
    other.start_worker(concurrency=4)
    for mode in upgrade_steps.MODES:
        history.started(mode)
    assert locked() == ["period", "finished"]
    history.release("end")
    assert [celery_setup.app.AsyncResult(task_id).get(30) for task_id, _ in first.values()] == [*first]
    assert [[run.retries for run in history.runs(mode)] for mode in first] == [[0, 1]] * 3
    wait_for(lambda: locked() == ["period"])


@each_broker
def test_a_serial_queue_goes_from_the_first_release_to_this_one_and_back(celery_setup, old, new):
    celery_setup.configure(lockable_serial_queues=["ledger"])
    history, holds = celery_setup.history, {4: "upgrade", 14: "roll back"}
    for number in range(30):
        celery_setup.tasks["plain"].apply_async(("k", number), {"hold": holds.get(number)}, queue="ledger")
    workers = [old.start_worker(pool="threads")]
    for (number, hold), successor in zip(holds.items(), (new, old), strict=True):
        assert history.started(number).host == workers[-1].name
        workers.append(successor.start_worker(pool="threads"))
        workers[-2].kill("SIGTERM")
        workers[-2].wait_for_log("Warm shutdown")
        history.release(hold)
        assert workers[-2].wait() == 0
    assert history.ended(29).host == workers[-1].name
    assert history.labels() == list(range(30)) and most_at_once(history.runs()) == 1


def contend_in_tasks(app, history, limit):
    """As ``upgrade_steps.contend`` does in threads. A waiter that the other release did not wake would time out."""

    async def take_turns():
        while not upgrade_steps.both_have_had_their_turns(history):
            async with aio.RLock("shared") if limit == 1 else aio.Semaphore("shared", limit) as held:
                start = time.time()
                await asyncio.sleep(0.01)
                history.write(turn=[start, time.time()], pid=os.getpid(), fence=held.fence)

    async def main():
        await asyncio.wait_for(asyncio.gather(*(take_turns() for _ in range(3))), 9)

    asyncio.run(main())


@pytest.mark.parametrize("contend", [upgrade_steps.contend, contend_in_tasks], ids=["threads", "asyncio"])
@pytest.mark.parametrize("limit", [1, 2], ids=["Lock", "Semaphore"])
def test_both_releases_share_a_lock(celery_setup, old, new, limit, contend):
    celery_setup.app.set_default()  # for the threads
    history = celery_setup.history
    with ThreadPoolExecutor(1) as thread:
        theirs = thread.submit(old.run, upgrade_steps.contend, limit)
        wait_for(lambda: history.events("turn") or theirs.done())
        assert not theirs.done(), theirs.result()
        new.run(contend, limit)
        theirs.result()
    turns = history.events("turn")
    assert most_at_once([SimpleNamespace(start=turn["turn"][0], end=turn["turn"][1]) for turn in turns]) == limit
    fences = [turn["fence"] for turn in turns]
    assert len(set(fences)) == len(fences) and (limit > 1 or fences == sorted(fences))
    celery_setup.no_keys_left()


@each_way
def test_each_release_reads_and_changes_the_others_shared_objects(releases):
    first, second = releases
    first.run(upgrade_steps.write_objects, "one")
    assert second.run(upgrade_steps.read_objects)["queue"] == ["one 1", "one 2"]
    second.run(upgrade_steps.write_objects, "three")
    assert first.run(upgrade_steps.read_objects) == {
        "counter": 2,
        "value": "['three', Decimal('1.5'), datetime.date(2030, 1, 2)]",
        "list": "[('one', 1), ('three', 1)]",
        "set": ["'one'", "'three'", "('both', 1)"],
        "hash": {"one": 2, "three": 2},
        "sorted set": {"one": 3, "three": 5},
        "queue": ["three 1", "three 2"],
    }
