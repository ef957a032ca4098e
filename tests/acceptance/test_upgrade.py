"""The first release's callers and workers run beside today's, and each release reads what the other stored."""

import asyncio
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from celery_lockable import Lock, aio, operations
from tests.support import upgrade_steps
from tests.support.history import most_at_once
from tests.support.long_lanes import in_the_middle_of_a_long_lane
from tests.support.matrix import each_broker
from tests.support.releases import unpack_first_release
from tests.support.waiting import wait_for

OLD_APP = "tests.support.first_release_app"

each_way = pytest.mark.parametrize("way", ["old to new", "new to old"])


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    """A folder that holds that release's package."""
    return unpack_first_release(tmp_path_factory.mktemp("first-release"))


class Release:
    """Starts one release's workers, and runs steps with it. Without a folder, it is today's."""

    def __init__(self, site, folder=None):
        self._site, self._folder = site, folder

    def start_worker(self, **options):
        return self._site.start_worker(**options, **({"app": OLD_APP, "release": self._folder} if self._folder else {}))

    def run(self, step, *arguments):
        site = self._site
        if not self._folder:
            return step(site.app, site.history, *arguments)
        name, command = f"old{len(site.processes)}", ["-m", OLD_APP, step.__name__, json.dumps(arguments)]
        process = site.spawn(name, *command, release=self._folder)
        assert process.wait() == 0, process.logs()
        return site.history.events("answer")[-1]["answer"]


def only_indexes_left(site):
    """The first release's workers do not know these. One kind expires, and a worker of today's removes the other."""
    wait_for(lambda: all(":call:" in key or key.endswith(":ids") for key in site.redis.our_keys()))


@pytest.fixture
def old(celery_setup, first_release):
    return Release(celery_setup, first_release)


@pytest.fixture
def new(celery_setup):
    return Release(celery_setup)


@pytest.fixture
def releases(old, new, way):
    return (old, new) if way == "old to new" else (new, old)


@each_way
def test_one_releases_calls_keep_their_locks_and_lanes_on_the_others_worker(celery_setup, releases):
    (caller, other), history, job = releases, celery_setup.history, celery_setup.tasks["job"]

    def locked():
        return [mode for mode in upgrade_steps.MODES if job.is_locked(mode)]

    first = caller.run(upgrade_steps.call_each_mode)
    assert other.run(upgrade_steps.call_each_mode) == {mode: [call[0], True] for mode, call in first.items()}
    ids = caller.run(upgrade_steps.fill_lane, "lane", [0, 1, 2, 3])
    other.start_worker(concurrency=4)
    for mode in upgrade_steps.MODES:
        history.started(mode)
    assert locked() == ["period", "finished"]
    history.release("end")
    ids += [task_id for task_id, _ in first.values()]
    assert [celery_setup.app.AsyncResult(task_id).get(30) for task_id in ids] == [0, 1, 2, 3, *first]
    assert history.labels(key="lane") == [0, 0, 1, 2, 2, 3] and most_at_once(history.runs(key="lane")) == 1
    assert [[run.retries for run in history.runs(mode)] for mode in first] == [[0, 1]] * 3
    wait_for(lambda: locked() == ["period"])
    job.unlock("period")
    only_indexes_left(celery_setup)


@each_way
def test_both_releases_drain_the_same_lanes_and_one_takes_over_from_the_other(celery_setup, releases):
    celery_setup.configure(worker_prefetch_multiplier=1)  # one worker can run 4 of the lanes and prefetch 4 more
    history, task = celery_setup.history, celery_setup.tasks["laned_late"]
    victim, survivor = (release.start_worker(pool="threads", concurrency=4, wait=False) for release in releases)
    for worker in (victim, survivor):
        worker.wait_for_log(" ready.")
    lanes = [f"lane {number}" for number in range(12)]
    for lane in lanes:
        for number in range(70):  # a worker keeps a lane for up to 33 calls in a row
            task.delay(lane, f"{lane}/{number}", hold="kill" if number == 68 else None)
    wait_for(lambda: {run.host for run in history.runs() if run.label.endswith("/68")} == {victim.name, survivor.name})
    victim.kill()
    history.release("kill")
    for lane in lanes:
        history.ended(f"{lane}/69")
    only_indexes_left(celery_setup)
    shared = 0
    for lane in lanes:
        runs = history.runs(key=lane)
        killed = [run for run in runs if run.host == victim.name][-1:]  # only this one may run again
        kept = [run for run in runs if run not in killed or len(history.runs(run.label)) == 1]
        assert [run.label for run in kept] == [f"{lane}/{number}" for number in range(70)]
        assert most_at_once(kept) == 1 and [run.fence for run in runs] == sorted({run.fence for run in runs})
        shared += len({run.host for run in runs if int(run.label.split("/")[1]) < 68}) == 2
    assert shared and any(run.end is None for run in history.runs())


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


def test_status_and_purge_work_on_calls_that_the_first_release_parked(celery_setup, old):
    app = celery_setup.app
    admitted, *parked = old.run(upgrade_steps.fill_lane, "lane", [1, 2, 3])
    (lane,) = operations.lanes(app).longest
    assert (lane.key, lane.waiting, lane.task_name, lane.task_id, lane.queue) == ("lane", 2, "job", admitted, "celery")
    assert {lock.task_id for lock in operations.list_locks(app)} == {admitted, *parked}
    assert operations.purge(app, "lane") == 2
    assert [app.AsyncResult(task_id).state for task_id in (admitted, *parked)] == ["PENDING", "REVOKED", "REVOKED"]
    assert [lock.task_id for lock in operations.list_locks(app)] == [admitted]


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


def test_calls_that_the_first_release_parked_are_listed_and_check_names_its_workers(celery_setup, old, new):
    ids = old.run(upgrade_steps.fill_lane, "lane", [0, 1, 2])
    assert [call.task_id for call in operations.waiting(celery_setup.app, "lane")] == ids[1:]
    old_worker, new_worker = old.start_worker(), new.start_worker()
    (message,) = wait_for(lambda: [it.message for it in operations.check(celery_setup.app) if it.subject == "workers"])
    assert old_worker.name in message and new_worker.name not in message
    assert celery_setup.app.AsyncResult(ids[-1]).get(30) == 2


def test_the_first_release_never_runs_a_call_that_this_one_has_cancelled(celery_setup, old):
    app, tasks, history = celery_setup.app, celery_setup.tasks, celery_setup.history
    laned = [tasks["laned"].delay("lane", number) for number in range(5)]
    locked = [tasks[name].delay(name) for name in ("finished", "period")]
    with in_the_middle_of_a_long_lane(app, celery_setup.redis.redis, "lane"):
        assert operations.cancel(app, laned[2].id)
    assert all(operations.cancel(app, result.id) for result in (laned[0], laned[3], *locked))
    old.start_worker()
    assert [laned[4].get(30), tasks["plain"].delay("last").get(30)] == [4, "last"]
    assert history.labels() == [1, 4, "last"] and laned[2].state == "REVOKED"


def test_a_revoke_that_both_releases_hear_outlasts_them_and_the_lane_moves_on(celery_setup, old, new):
    app, task, history = celery_setup.app, celery_setup.tasks["laned_late"], celery_setup.history
    first, revoked, last = (task.delay("lane", number, hold="end") for number in range(3))
    workers = [old.start_worker(), new.start_worker()]
    history.started(0)
    celery_setup.wait_until_listening(*workers)
    revoked.revoke()
    wait_for(lambda: operations.explain(app, revoked.id) is None and not operations.lanes(app).unfinished_purges)
    for worker in workers:
        worker.kill()
    history.release("end")
    old.start_worker()
    assert (first.get(30), last.get(30), revoked.state) == (0, 2, "REVOKED") and not history.runs(1)


def test_calls_with_run_limits_share_a_lock_with_the_first_release_and_its_workers_refuse_them(limited, first_release):
    def old(code):
        program = f"from {OLD_APP} import app; from celery_lockable import *; import sys, time\n{code}"
        return limited.spawn(f"old{len(limited.processes)}", "-c", program, release=first_release)

    limited.start_worker()
    holder = old(
        "import os\nwith Lock('a'):\n print('held')\n while not os.path.exists('released-go'): time.sleep(0.02)"
    )
    holder.wait_for_log("held")
    sender = old("for key in 'ab': send_task(app, 'limited', (['lock a'], key), concurrency_key=key)")
    result = limited.tasks["limited"].delay(["lock a"], "new")
    wait_for(lambda: len(operations.limit(limited.app, "lock", "a").first_calls) == 3)
    assert sender.wait() == 0 and not limited.history.runs()
    limited.history.release("go")
    limited.history.ended(count=3)
    assert holder.wait() == 0 and result.get(30) == "new" and most_at_once(limited.history.runs()) == 1

    limited.tasks["job"].run_limits = [Lock("a")]  # the old worker has this task, without the option
    worker = limited.start_worker("-Q", "mixed", app=OLD_APP, release=first_release)
    refused = limited.tasks["job"].apply_async(("refused",), queue="mixed")
    worker.wait_for_log("format 2")
    assert not limited.history.runs("refused")
    worker.kill("SIGTERM"), worker.wait()
    limited.start_worker("-Q", "mixed")
    assert refused.get(30) == "refused"
