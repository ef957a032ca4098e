"""What holds a lane: ``concurrency_on_failure="pause"``, ``back_off`` and ``concurrency_max_waiting``."""

import time

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from celery_lockable import ConfigurationError, LaneFull, LockableTask, operations, runtime
from celery_lockable.prometheus import LockableCollector
from tests.support import failing_tasks
from tests.support.failing_tasks import command, failure_of, kept, results_of, signals_in, with_a_serial_queue
from tests.support.history import most_at_once
from tests.support.matrix import each_broker, repeat
from tests.support.site import APP as APP_WITHOUT_THESE_TASKS
from tests.support.waiting import stays, wait_for

ONCE = {"then": ["raise"]}
each_pool_on_some_broker = pytest.mark.parametrize(
    ("pool", "broker"),
    [("threads", "redis"), repeat("prefork", "rabbitmq"), repeat("gevent", "redis"), repeat("solo", "rabbitmq")],
)


@pytest.fixture
def site(celery_setup):
    failing_tasks.add_to_site(celery_setup.worker_cluster.site)
    return celery_setup


def post(site, lane, script, task="entry", **options):
    """Send an entry with this script, and a sound one after it. Return their ids."""
    first = site.tasks[task].apply_async((lane, f"{lane} 1"), script, **options)
    return first.id, site.tasks[task].apply_async((lane, f"{lane} 2"), queue=options.get("queue")).id


def task_with(site, **options):
    @site.app.task(base=LockableTask, shared=False, **options)
    def task():
        pass

    return task


def numbers_in(site, lane):
    return [int(label.rpartition(" ")[2]) for label in site.history.labels(key=lane)]


@each_pool_on_some_broker
def test_a_failed_entry_pauses_only_its_lane_and_a_resume_runs_it_again_first(site, pool):
    app = site.app
    site.start_worker(*with_a_serial_queue(site), pool=pool)
    lanes = {queue: post(site, queue, ONCE, queue=queue) for queue in ("celery", "serial")}
    lanes["plain"] = [app.send_task("entry", ("plain", f"plain {n}"), ONCE if n == 1 else {}).id for n in (1, 2)]
    for lane, (failed, _) in lanes.items():
        assert failure_of(app, lane) == operations.LaneFailure("entry", failed, f"ValueError: {lane} 1")
        assert [it.task_id for it in operations.waiting(app, lane)][:1] == [failed]
    assert site.tasks["entry"].delay("other").get(30) == "other"
    for lane, ids in lanes.items():
        assert numbers_in(site, lane) == [1] and app.AsyncResult(ids[0]).failed()
        assert operations.resume(app, lane=lane)
        assert not app.AsyncResult(ids[0]).failed()
        results_of(app, ids)
        assert numbers_in(site, lane) == [1, 1, 2]
    assert sorted(signals_in(site.history, "lane_paused")) == sorted(("entry", it, lanes[it][0]) for it in lanes)
    assert operations.failed(app) == [] and operations.lanes(app).paused_by_failure == 0


@each_broker
def test_no_way_of_failing_lets_the_next_entry_pass(site):
    app = site.app
    site.start_worker(*with_a_serial_queue(site), concurrency=4)
    ways = {
        "MaxRetriesExceededError": ({"then": ["retry_now"] * 3}, {}, 3),
        "WorkerLostError": ({"then": ["die"]}, {}, 1),
        "Reject": ({"then": ["reject"]}, {}, 1),
        "TooManyDeliveries": ({"then": ["requeue"] * 2}, {"task": "entry_late"}, 2),
    }
    too_slow = post(site, "too slow", {"hold": "never"}, time_limit=0.3)
    lanes = {
        f"{error} on {queue}": (post(site, f"{error} on {queue}", script, queue=queue, **options), error, runs)
        for error, (script, options, runs) in ways.items()
        for queue in ("celery", "serial")
    }
    for lane, (ids, error, _) in lanes.items():
        failure = failure_of(app, lane)
        assert (failure.task_id, failure.error.partition(":")[0]) == (ids[0], error)
    assert failure_of(app, "too slow").error.startswith("TimeLimitExceeded")
    assert operations.explain(app, too_slow[1]).state == "paused"
    for lane, (ids, _, runs) in lanes.items():
        assert numbers_in(site, lane) == [1] * runs
        operations.resume(app, lane=lane)
        results_of(app, ids)
        assert numbers_in(site, lane) == [1] * runs + [1, 2] and site.history.runs(f"{lane} 1")[-1].retries == 0


def test_an_entry_whose_worker_is_killed_pauses_its_lane_unless_it_runs_again_by_itself(site):
    app, history = site.app, site.history
    worker = site.start_worker(pool="threads")
    lost, late = post(site, "lost", {"hold": "end"}), post(site, "late", {"hold": "end"}, "entry_late")
    wait_for(lambda: len(history.runs()) == 2)
    worker.teardown()
    history.release("end")
    site.start_worker(pool="threads")
    results_of(app, late)
    assert failure_of(app, "lost").error.startswith("WorkerLostError") and numbers_in(site, "lost") == [1]
    operations.resume(app, lane="lost")
    results_of(app, lost)
    assert numbers_in(site, "lost") == numbers_in(site, "late") == [1, 1, 2]


@pytest.mark.slow
def test_a_frozen_workers_entry_runs_neither_after_its_success_nor_twice_after_its_failure(site):
    app, history = site.app, site.history
    frozen = site.start_worker(pool="threads")
    sound = post(site, "sound", {"hold": "end"}, "entry_kept")
    failing = post(site, "failing", {"hold": "end"} | ONCE)
    wait_for(lambda: len(history.runs()) == 2)
    frozen.freeze()
    site.start_worker(pool="threads")
    for lane in ("sound", "failing"):
        failure_of(app, lane)
    history.release("end")
    frozen.thaw()
    results_of(app, sound[:1])
    frozen.wait_for_log("raised unexpected")
    for lane in ("sound", "failing"):
        operations.resume(app, lane=lane)
    results_of(app, [*sound, *failing])
    assert (numbers_in(site, "sound"), numbers_in(site, "failing")) == ([1, 2], [1, 1, 2])
    assert operations.failed(app) == []


def test_an_entry_that_a_worker_cannot_run_or_read_pauses_its_lane_each_time(site):
    app, redis, base = site.app, site.redis.redis, runtime.store_for(site.app).keys.scheduler
    queues = with_a_serial_queue(site)
    lanes = {queue: post(site, queue, {}, queue=queue) for queue in ("celery", "serial")}
    operations.pause(app, lane="damaged")
    damaged, after_it = post(site, "damaged", {})
    redis.hset(f"{base}messages", redis.hget(f"{base}ids", damaged), "nonsense")
    outdated = site.start_worker(*queues, pool="threads", app=APP_WITHOUT_THESE_TASKS)
    for lane, ids in lanes.items():
        assert failure_of(app, lane).error.startswith("NotRegistered")
        operations.resume(app, lane=lane)  # too soon
        assert failure_of(app, lane).task_id == ids[0]
    outdated.teardown()
    site.start_worker(*queues, pool="threads")
    for lane in (*lanes, "damaged"):
        operations.resume(app, lane=lane)
    assert failure_of(app, "damaged").task_id == damaged and not site.history.runs(key="damaged")
    operations.resume(app, lane="damaged")
    results_of(app, [*lanes["celery"], *lanes["serial"], after_it])
    assert numbers_in(site, "celery") == numbers_in(site, "serial") == [1, 2]


def test_operators_see_why_a_lane_is_paused_and_can_skip_or_replay_its_entry(site, caplog):
    app = site.app
    worker = site.start_worker(pool="threads")
    skipped, replayed, resumed = (
        post(site, lane, ONCE | {"data": "SECRET"}, "entry_kept") for lane in ("skip", "replay", "resume")
    )
    for lane in ("skip", "replay", "resume"):
        failure_of(app, lane)
    failed, behind = (operations.explain(app, it) for it in skipped)
    assert (failed.state, failed.position, failed.error) == ("paused", 1, "ValueError: skip 1")
    assert (behind.state, behind.position, behind.error) == ("paused", 2, None) and "`cancel`" in failed.reason
    checked = command(app, "check", "--timeout", "0.05", status=1)
    assert f"The lane 'skip' is paused, as entry_kept[{skipped[0]}] has failed with ValueError" in checked
    (registry := CollectorRegistry()).register(LockableCollector(app))
    assert b"celery_lockable_lanes_paused_by_failure 3.0" in generate_latest(registry)
    assert "SECRET" not in checked + command(app, "status") + command(app, "waiting", "skip") + worker.logs()

    command(app, "cancel", skipped[0])
    assert operations.replay(app, lane="replay") == 1
    assert "wait in 1 paused lane, such as 'replay'" in caplog.text
    for lane in ("skip", "replay", "resume"):
        command(app, "resume", "--lane", lane)
    results_of(app, [skipped[1], *replayed, *resumed])
    assert [numbers_in(site, lane) for lane in ("skip", "replay", "resume")] == [[1, 2], [1, 1, 2], [1, 1, 2]]
    assert list(kept(app, 1)) == [skipped[0]] and app.AsyncResult(skipped[0]).failed()
    assert operations.replay(app, skipped[0]) == 1 and results_of(app, skipped[:1]) == ["skip 1"]
    site.no_keys_left()


def test_a_purge_leaves_a_paused_lane_paused_and_its_failed_entry_failed_and_kept(site):
    app = site.app
    site.start_worker(pool="threads")
    ids = post(site, "a", ONCE, "entry_kept")
    failure_of(app, "a")
    assert operations.purge(app, lane="a") == 2
    assert [app.AsyncResult(it).state for it in ids] == ["FAILURE", "REVOKED"]
    assert operations.lane(app, "a").paused and list(kept(app, 1)) == [ids[0]]


def test_resumes_that_race_with_the_pauses_skip_no_entry_and_repeat_none(site):
    app, history, count = site.app, site.history, 25
    site.start_workers(2, pool="threads")
    ids = [site.tasks["entry_kept"].delay("ledger", number, then=["raise"] * 2).id for number in range(count)]
    deadline = time.monotonic() + 60
    while not app.AsyncResult(ids[-1]).successful():
        operations.resume(app, lane="ledger")
        assert time.monotonic() < deadline
    assert history.labels() == sorted([*range(count)] * 3) and most_at_once(history.runs()) == 1
    assert results_of(app, ids) == list(range(count))
    site.no_keys_left()


def test_a_pause_holds_back_a_retry_and_a_back_off(site):
    app, history = site.app, site.history
    site.start_worker(pool="threads")
    scripts = {"retry": {"then": ["retry_now"]}, "back-off": {"back_off": [0.1]}}
    lanes = {lane: post(site, lane, script | {"hold": "paused"}, "hook") for lane, script in scripts.items()}
    for lane in lanes:
        history.started(f"{lane} 1")
        operations.pause(app, lane=lane)
    history.release("paused")
    wait_for(lambda: all(operations.explain(app, ids[0]).state == "paused" for ids in lanes.values()))
    stays(lambda: len(history.runs()) == 2, 0.3)
    for lane, ids in lanes.items():
        operations.resume(app, lane=lane)
        results_of(app, ids)
        assert numbers_in(site, lane) == [1, 1, 2]


@each_pool_on_some_broker
def test_a_back_off_holds_only_its_lane_for_that_long_and_spends_no_retry(site, pool):
    app, history = site.app, site.history
    site.start_worker(*with_a_serial_queue(site), pool=pool, concurrency=1)
    down = post(site, "down", {"back_off": ["3600"]}, "hook")
    wait_for(lambda: "backs off" in operations.explain(app, down[0]).reason)
    assert 3500 < operations.explain(app, down[0]).starts_in <= 3600
    assert operations.lane(app, "down").back_off_until > time.time() + 3500
    for queue in ("celery", "serial"):
        results_of(app, post(site, queue, {"back_off": [0.3, 0, 0, 0, 0]}, "hook", queue=queue))
        runs = history.runs(key=queue)
        assert numbers_in(site, queue) == [1] * 6 + [2] and runs[1].start - runs[0].end >= 0.29
        assert {run.retries for run in runs} == {0}
    assert numbers_in(site, "down") == [1]
    command(app, "resume", "--lane", "down")
    results_of(app, down)
    assert numbers_in(site, "down") == [1, 1, 2] and operations.failed(app) == []


def test_a_back_off_holds_every_slot_of_a_wide_lane_until_a_resume(site):
    app, history, wide = site.app, site.history, {"concurrency_limit": 200}
    site.start_worker(pool="threads")
    first = site.tasks["hook"].apply_async(("wide", "first"), {"back_off": [3600]}, **wide)
    wait_for(lambda: operations.lane(app, "wide").back_off_until)
    ids = [site.tasks["hook"].apply_async(("wide", number), **wide).id for number in range(150)]
    stays(lambda: history.labels() == ["first"], 0.3)
    assert operations.resume(app, lane="wide")
    results_of(app, [first.id, *ids])


def test_a_lane_at_its_cap_refuses_new_calls_but_no_retry_and_no_replay(site):
    app, task = site.app, site.tasks["hook_capped"]
    ids = [task.delay("a", 0, hold="end", then=["retry_now"]).id, task.delay("a", 1).id, task.delay("a", 2).id]
    with pytest.raises(LaneFull, match="'a' has 2 waiting calls, the most that concurrency_max_waiting allows"):
        task.delay("a", "refused")
    ids += [task.delay("b").id, site.tasks["hook"].delay("a", "of another task").id]
    site.start_worker(pool="threads")
    plain = app.send_task("hook_capped", ("a", "plain"))
    assert kept(app, 1) == {plain.id: "LaneFull"} and plain.failed()
    assert operations.replay(app, plain) == 1
    site.history.release("end")
    results_of(app, [*ids, plain.id])
    assert site.history.labels(key="a") == [0, 0, 1, 2, "of another task", "plain"]


def test_a_cap_of_0_takes_a_call_only_while_the_lane_is_free(site):
    task = task_with(site, concurrency_key="k", concurrency_max_waiting=0)
    first = task.delay()
    with pytest.raises(LaneFull):
        task.delay()
    operations.cancel(site.app, first)
    assert not task.delay().duplicate


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concurrency_on_failure": "pause"}, "concurrency_on_failure needs a concurrency_key"),
        ({"concurrency_max_waiting": 5}, "concurrency_max_waiting needs a concurrency_key"),
        ({"concurrency_key": "k", "concurrency_on_failure": "stop"}, "concurrency_on_failure"),
        ({"concurrency_key": "k", "concurrency_max_waiting": -1}, "concurrency_max_waiting"),
        ({"keep_failed": True}, "keep_failed"),
    ],
)
def test_an_option_that_is_wrong_or_does_nothing_alone_is_named(site, options, message):
    with pytest.raises(ConfigurationError, match=message):
        task_with(site, **options).delay()


def test_an_eager_call_fails_to_its_caller_and_waits_out_its_own_back_off(site):
    site.configure(task_always_eager=True)
    assert isinstance(site.tasks["entry_kept"].delay("a", "fails", **ONCE).result, ValueError)
    assert site.tasks["entry_kept"].delay("a", "waits", back_off=[0.1]).get() == "waits"
    first, second = site.history.runs("waits")
    assert second.start - first.end >= 0.1 and not site.redis.our_keys()


def test_a_failed_entry_goes_before_any_head_start(site):
    site.start_worker(pool="threads")
    entry = site.tasks["entry"]
    ids = [entry.delay("k", "k 1", hold="fail", **ONCE).id]
    site.history.started("k 1")
    ids.append(entry.apply_async(("k", "k 2"), head_start=120).id)
    site.history.release("fail")
    failure_of(site.app, "k")
    ids.append(entry.apply_async(("k", "k 3"), head_start=60).id)
    assert [it.task_id for it in operations.waiting(site.app, "k")] == ids
    assert operations.lane(site.app, "k").oldest_wait < 3600
    operations.resume(site.app, lane="k")
    results_of(site.app, ids)
    assert numbers_in(site, "k") == [1, 1, 2, 3]


def test_a_serial_call_keeps_its_task_lock_when_its_lane_takes_it_back(site):
    site.start_worker(*with_a_serial_queue(site), pool="threads")
    app, task = site.app, site.tasks["locked_and_limited"]
    operations.pause(app, "database", kind="semaphore")
    result = task.apply_async(queue="serial")
    wait_for(lambda: [lock.state for lock in operations.list_locks(app)] == ["held"])
    operations.set_limit(app, "lane", "k", 0)
    wait_for(lambda: [lock.state for lock in operations.list_locks(app)] != ["held"])
    assert task.apply_async(queue="serial").id == result.id
    operations.reset_limit(app, "lane", "k"), operations.resume(app, "database", kind="semaphore")
    assert result.get(30) == "k" and len(site.history.runs()) == 1


def test_a_limit_that_is_set_before_a_replay_can_be_changed_and_reset(site):
    site.start_worker(pool="threads")
    app, task = site.app, site.tasks["kept_hourly"]
    operations.set_limit(app, "rate", "hourly", "100/s")
    ids = [task.delay("k", f"k {number}", **ONCE).id for number in range(2)]
    kept(app, 2)
    wait_for(lambda: not site.redis.redis.exists("lockable:v1:{rate:hourly}:state"))
    operations.reset_limit(app, "rate", "hourly")
    wait_for(lambda: not site.redis.redis.exists("lockable:v1:{rate:hourly}:state"))
    operations.set_limit(app, "rate", "hourly", "100/s")
    assert operations.replay(app, ids[0]) == 1 and results_of(app, ids[:1])
    assert operations.overrides(app)[0].shown_code_value == "1/h"
