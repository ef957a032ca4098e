"""``keep_failed``: a call that fails for good is kept, and can be listed, replayed and discarded."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import chord, group
from prometheus_client import CollectorRegistry, generate_latest

from celery_lockable import ConfigurationError, operations
from celery_lockable.prometheus import LockableCollector
from celery_lockable.web import create_app
from tests.support import failing_tasks
from tests.support.failing_tasks import command, kept, results_of, signals_in, with_a_serial_queue
from tests.support.history import most_at_once
from tests.support.matrix import each_broker, each_pool, repeat
from tests.support.processes import RedisServer
from tests.support.site import APP as APP_WITHOUT_THESE_TASKS
from tests.support.waiting import stays, wait_for

ONCE = {"then": ["raise"]}
#: For each kind of guard: a task, and the options of its call.
KINDS = {
    "lane": ("hook", {}),
    "lane and lock": ("hook_locked", {}),
    "countdown": ("hook", {"countdown": 0.1}),
    "run limit": ("kept_limited", {}),
    "lock": ("kept_locked", {}),
    "period": ("kept_period", {}),
    "debounce": ("kept_debounced", {}),
    "no guard": ("kept", {}),
    "serial": ("kept", {"queue": "serial"}),
    "serial lane": ("hook", {"queue": "serial"}),
    "serial run limit": ("kept_limited", {"queue": "serial"}),
}

KILLED_REPLAY = """
import os, signal
from celery_lockable import operations
from tests.support.failing_app import app

forget, forgotten = app.backend.forget, []
def forget_or_die(task_id):
    forgotten.append(forget(task_id))
    if len(forgotten) == 110:
        os.kill(os.getpid(), signal.SIGKILL)
app.backend.forget = forget_or_die
operations.replay(app, lane="*")
"""


@pytest.fixture
def site(celery_setup):
    failing_tasks.add_to_site(celery_setup.worker_cluster.site)
    return celery_setup


@each_pool
@each_broker
def test_a_failed_call_of_any_kind_is_kept_and_a_replay_runs_it_once_under_its_own_id(site, pool):
    app, history = site.app, site.history
    worker = site.start_worker(*with_a_serial_queue(site), pool=pool)
    ids = {}
    for kind, (task, options) in KINDS.items():
        ids[kind] = site.tasks[task].apply_async((kind,), ONCE, **options).id
        ids[f"plain {kind}"] = app.send_task(task, (f"plain {kind}",), ONCE, **options).id
    assert kept(app, len(ids)) == dict.fromkeys(ids.values(), "ValueError")
    wait_for(lambda: sorted(it for _, _, it in signals_in(history, "call_kept")) == sorted(ids.values()))
    assert [it.task_id for it in operations.failed(app, lane="debounce")] == [ids["debounce"]]

    assert (operations.replay(app, task="*"), operations.replay(app, task="*")) == (len(ids), 0)
    assert results_of(app, ids.values()) == list(ids)
    assert {kind: [run.id for run in history.runs(kind)] for kind in ids} == {it: [ids[it]] * 2 for it in ids}
    assert operations.failed(app) == [] and ": WARNING/" not in worker.logs()
    for kind in ("period", "plain period"):
        site.tasks["kept_period"].unlock(kind)
    wait_for(lambda: not [key for key in site.redis.our_keys() if "{scheduler}" in key])


@each_broker
def test_every_way_of_failing_for_good_keeps_the_call(site):
    app, expected = site.app, {}
    site.start_worker(*with_a_serial_queue(site), concurrency=4)
    ways = {
        "MaxRetriesExceededError": ({"then": ["retry_now"] * 3}, {}),
        "TimeLimitExceeded": ({"hold": "never"}, {"time_limit": 0.3}),
        "SoftTimeLimitExceeded": ({"hold": "never"}, {"soft_time_limit": 2}),
        "WorkerLostError": ({"then": ["die"]}, {}),
        "Reject": ({"then": ["reject"]}, {}),
        "UnprintableError": ({"data": "unprintable"}, {}),
    }
    for task in ("hook", "kept_locked"):
        for error, (script, options) in ways.items():
            expected[site.tasks[task].apply_async((f"{task} {error}",), script, **options).id] = error
    for queue in ("celery", "serial"):
        again = site.tasks["hook_late"].apply_async((queue,), {"then": ["requeue"] * 2}, queue=queue)
        expected[again.id] = "TooManyDeliveries"
    assert kept(app, len(expected)) == expected

    for task_id in [it for it, error in expected.items() if "TimeLimit" in error or error == "UnprintableError"]:
        assert operations.discard(app, task_id) == 1
        del expected[task_id]
    assert operations.replay(app, task="*") == len(expected)
    wait_for(lambda: len([it for it in expected if app.AsyncResult(it).successful()]) == len(expected))
    for task in ("hook", "kept_locked"):
        assert [run.retries for run in site.history.runs(f"{task} MaxRetriesExceededError")] == [0, 1, 2, 0]


def test_a_call_that_has_not_failed_for_good_is_not_kept(site):
    app, tasks = site.app, site.tasks
    site.configure(lockable_keep_failed="600")
    tasks["hook"].delay("busy", hold="end")
    operations.cancel(app, tasks["hook"].delay("busy", "cancelled"))
    tasks["hook"].apply_async(("busy", "expired"), expires=0.01)
    site.start_worker(pool="threads", concurrency=4)
    tasks["kept_locked"].delay("held", hold="end")
    duplicate = app.send_task("kept_locked", ("held",))
    for task in ("hook", "kept"):
        for how in ("retry_now", "ignore", "replace"):
            tasks[task].delay(f"{task} {how}", then=[how])
    unstored = tasks["hook"].delay("its body returns", data="unstorable")
    for task in ("plain", "never_kept"):
        tasks[task].delay(task, **ONCE)
    by_the_setting = tasks["laned"].delay("setting", **ONCE)
    wait_for(lambda: duplicate.failed() and unstored.failed())
    site.history.release("end")
    site.history.ended(count=16)
    wait_for(lambda: not operations.lanes(app).count)
    stays(lambda: kept(app, 1) == {by_the_setting.id: "ValueError"}, 0.3)
    assert operations.discard(app, task="*") == 1
    site.no_keys_left(but_for_cancels=True)


@pytest.mark.parametrize(
    ("pool", "broker"), [("threads", "redis"), repeat("prefork", "rabbitmq"), repeat("gevent", "redis")]
)
def test_the_calls_of_a_killed_worker_are_kept_unless_they_run_again_by_themselves(site, pool):
    app, history, names = site.app, site.history, ["hook", "kept_limited", "kept_locked", "kept", "hook_late"]
    worker = site.start_worker(pool=pool, concurrency=len(names))
    *lost, late = (site.tasks[name].delay(name, hold="end").id for name in names)
    wait_for(lambda: len(history.runs()) == len(names))
    site.wait_until_listening(worker)  # by then it has acknowledged the messages
    worker.teardown()
    history.release("end")
    site.start_worker(pool="threads")
    assert results_of(app, [late]) == ["hook_late"]
    assert kept(app, len(lost)) == dict.fromkeys(lost, "WorkerLostError")
    assert operations.replay(app, task="*") == len(lost)
    assert results_of(app, lost) == names[:-1]
    assert sorted(history.labels()) == sorted(names * 2)


FAILING_BACKEND = """
from celery.backends.base import Backend
from tests.support.failing_app import app

def fail(*_, **__):
    raise OSError("the result backend is down")
Backend.mark_as_retry = fail
"""


@pytest.mark.parametrize("pool", ["gevent", repeat("prefork")])
def test_a_call_that_a_cold_shutdown_stops_is_kept_even_if_celery_cannot_record_that(site, pool):
    (site.directory / "failing_backend.py").write_text(FAILING_BACKEND)
    worker = site.start_worker(app="failing_backend", pool=pool)
    stopped = site.tasks["hook"].delay(hold="never")
    site.history.started("k")
    wait_for(lambda: any(site.app.control.inspect(limit=1).active().values()))
    worker.kill("SIGQUIT")
    worker.wait()
    site.start_worker(pool="threads")
    assert kept(site.app, 1) == {stopped.id: "WorkerLostError"}


@pytest.mark.slow
def test_a_message_that_comes_back_after_its_call_was_replayed_does_not_run_it_again(site):
    """Under solo, Celery acknowledges a message only after its task. A Redis broker brings it back much later."""
    app, history = site.app, site.history
    worker = site.start_worker(pool="solo")
    result = site.tasks["kept"].delay(hold="end")
    history.started("k")
    worker.teardown()
    history.release("end")
    worker = site.start_worker(pool="threads")
    assert kept(app, 1) == {result.id: "WorkerLostError"}
    assert operations.replay(app, result) == 1 and results_of(app, [result.id]) == ["k"]
    with app.connection_for_write() as connection:
        (tag,) = site.redis.redis.hkeys("unacked")
        connection.default_channel.qos.restore_by_tag(tag)
    worker.wait_for_log("it was kept as failed, and has been replayed")
    assert len(history.runs()) == 2 and operations.failed(app) == []


@pytest.mark.slow
def test_a_call_whose_worker_was_only_frozen_is_not_run_again_once_it_has_succeeded(site):
    app, history = site.app, site.history
    frozen = site.start_worker(pool="threads")
    ids = [site.tasks[name].delay(name, hold="end").id for name in ("hook", "kept")]
    wait_for(lambda: len(history.runs()) == 2)
    frozen.freeze()
    site.start_worker(pool="threads")
    kept(app, 2)
    history.release("end")
    frozen.thaw()
    results_of(app, ids)
    assert operations.replay(app, task="*") == 0 and operations.failed(app) == []
    assert len(history.runs()) == 2


def test_a_call_that_a_faulty_deploy_cannot_run_is_kept_until_a_worker_can(site):
    app, tasks = site.app, site.tasks
    faulty = site.start_worker(pool="threads", is_faulty=True)
    bad_option = app.send_task("hook", ("a",))
    assert kept(app, 1) == {bad_option.id: "ConfigurationError"}
    faulty.teardown()

    faulty = site.start_worker(*with_a_serial_queue(site), pool="threads", app=APP_WITHOUT_THESE_TASKS)
    unknown = [tasks["hook_late"].apply_async((queue,), queue=queue).id for queue in ("celery", "serial")]
    kept(app, 3)
    assert operations.replay(app, task="hook_late") == 2  # too soon, so they must be kept again
    assert [kept(app, 3)[it] for it in unknown] == ["NotRegistered"] * 2
    faulty.teardown()

    site.start_worker(*with_a_serial_queue(site), pool="threads")
    assert operations.replay(app, task="*") == 3
    assert results_of(app, [bad_option.id, *unknown]) == ["a", "celery", "serial"]


def test_replayed_calls_go_first_in_their_old_order_and_only_the_chosen_ones(site):
    app, task, history = site.app, site.tasks["hook"], site.history
    worker = site.start_worker(pool="threads")
    acme = [task.delay("hook:acme:1", number, **ONCE).id for number in range(4)]
    others = [task.delay(lane, lane, **ONCE).id for lane in ("hook:acme2:1", "hook:[a]?:1")]
    kept(app, 6)
    assert operations.replay(app, acme[0]) == 1
    results_of(app, acme[:1])
    assert [it.task_id for it in operations.failed(app)] == acme[1:] + others
    assert [it.task_id for it in operations.failed(app, task="h*k", offset=2, limit="2")] == [acme[3], others[0]]
    assert [it.task_id for it in operations.failed(app, lane="hook:[a]?:*")] == others[1:]
    assert operations.failed(app, lane="hook:acme") == operations.failed(app, task="kept", lane="*") == []
    worker.kill("SIGTERM")
    worker.wait()

    for label in ("new 1", "new 2"):
        task.delay("hook:acme:1", label)
    assert operations.replay(app, acme[3]) == 1 and operations.replay(app, lane="hook:acme:*") == 2
    site.start_worker(pool="threads")
    history.ended("new 2")
    assert history.labels(key="hook:acme:1") == [0, 1, 2, 3, 0, 1, 2, 3, "new 1", "new 2"]
    assert list(kept(app, 2)) == others


@pytest.mark.slow
def test_two_operators_and_a_killed_replay_run_each_call_once_and_in_order(site):
    app, history, lanes, count = site.app, site.history, ["even", "odd"], 240
    site.start_worker(pool="threads")
    ids = [site.tasks["hook"].delay(lanes[number % 2], number, fails_until="fixed").id for number in range(count)]
    kept(app, count)
    history.release("fixed")
    killed = site.spawn("replay", "-c", KILLED_REPLAY)
    assert killed.wait() == -signal.SIGKILL, killed.logs()
    assert list(kept(app, count - 100)) == ids[100:]
    with ThreadPoolExecutor() as threads:
        replays = [threads.submit(operations.replay, app, lane="*") for _ in range(2)]
    assert sum(it.result() for it in replays) == count - 100
    assert results_of(app, ids) == list(range(count))
    for first, lane in enumerate(lanes):
        assert history.labels(key=lane) == list(range(first, count, 2)) * 2
        assert most_at_once(history.runs(key=lane)) == 1
    site.no_keys_left()


@pytest.mark.slow
def test_a_call_that_fails_again_during_a_replay_is_kept_again_and_not_replayed_twice(site):
    app = site.app
    site.start_worker(pool="threads")
    for number in range(110):
        site.tasks["hook"].delay("lane", number, fails_until="never")
    kept(app, 110)
    progress = []
    assert (
        operations.replay(app, lane="lane", on_progress=lambda count: progress.append(count) or kept(app, 110)) == 110
    )
    assert progress == [100, 110] and site.history.labels() == list(range(110)) * 2


def test_a_body_that_is_revoked_while_it_runs_is_not_kept(site):
    site.wait_until_listening(site.start_worker())
    results = [site.tasks[name].delay(name, hold="never") for name in ("hook", "kept")]
    wait_for(lambda: len(site.history.runs()) == 2)
    for result in results:
        result.revoke(terminate=True)
    assert site.tasks["hook"].delay("hook", "next").get(30) == "next"
    site.no_keys_left(but_for_cancels=True)


def test_a_chain_goes_on_and_a_chords_member_runs_alone(site):
    app, tasks, history = site.app, site.tasks, site.history
    site.start_worker(pool="threads")
    fails, plain = (lambda label: tasks["hook"].si(label, **ONCE)), tasks["plain"].si
    simple = (plain("before") | fails("step") | plain("after")).delay()
    into_a_chord = (fails("first") | group(plain("left"), plain("right")) | plain("joined")).delay()
    broken = chord([fails("member"), fails("chain in it") | plain("its end"), plain("sibling")], plain("body")).delay()
    kept(app, 4)
    wait_for(lambda: app.AsyncResult(broken.id).failed())
    assert app.AsyncResult(simple.id).failed()

    assert operations.replay(app, task="hook") == 4
    assert not app.AsyncResult(simple.id).failed()
    assert results_of(app, [simple.id, into_a_chord.id]) == ["after", "joined"]
    history.ended("member", 2)
    history.ended("its end")
    stays(lambda: not history.runs("body"), 0.3)
    assert [len(history.runs(label)) for label in ("before", "after", "left", "sibling")] == [1] * 4
    assert app.AsyncResult(broken.id).failed()


def test_kept_calls_leave_redis_with_no_worker_running(site):
    worker = site.start_worker(pool="threads")
    for name in ("hook_briefly", "kept_briefly"):
        site.tasks[name].delay(name, **ONCE)
    wait_for(lambda: len(signals_in(site.history, "call_kept")) == 2 and not operations.lanes(site.app).count)
    worker.teardown()
    site.no_keys_left()
    assert operations.failed(site.app) == [] and operations.replay(site.app, task="*") == 0


def test_operators_see_a_kept_call_everywhere_and_its_arguments_nowhere(site, caplog):
    app, seen = site.app, []
    caplog.set_level("DEBUG", "celery_lockable")
    worker = site.start_worker(pool="threads")
    first, second, third = (site.tasks["hook"].delay(f"t:{n}", f"no\x1b[2J {n}", data="SECRET", **ONCE) for n in "123")
    kept(app, 3)
    wait_for(lambda: not operations.lanes(app).count)  # a call is kept just before its run is reported as over

    def run(*arguments, **keywords):
        seen.append(command(app, *arguments, **keywords))
        return seen[-1]

    info = operations.explain(app, first)
    assert (info.state, info.task_name, info.key, info.error) == ("failed", "hook", "t:1", "ValueError: no\x1b[2J 1")
    assert "`replay`" in run("explain", first.id) and "3 failed calls are kept" in run("check", "--timeout", "0.05")
    assert first.id in run("failed") and "3 failed calls kept" in seen[-1] and "\x1b" not in seen[-1]
    assert [it["task_id"] for it in json.loads(run("failed", "--lane", "*:2", "--json"))] == [second.id]
    (registry := CollectorRegistry()).register(LockableCollector(app))
    seen.append(generate_latest(registry).decode())
    assert "celery_lockable_failed_calls 3.0" in seen[-1]
    client = create_app(app, is_allowed=lambda request: True).test_client()
    seen.append(client.get("/call", query_string={"id": first.id}).text)
    assert "is kept" in seen[-1]

    for verb in ("replay", "discard"):
        assert f"{verb} needs" in run(verb, "--yes", status=1)
        assert "No kept call matches" in run(verb, "--lane", "t", "--yes", status=1)
        assert "No kept call matches" in run(verb, first.id, "--lane", "t:2", status=1)
        assert "nothing was changed" in run(verb, "--task", "*", answer="n", status=1)
        with pytest.raises(ConfigurationError, match=f"{verb} needs"):
            getattr(operations, verb)(app)
    assert json.loads(run("discard", f" {first.id} ", "--json")) == {"discarded": 1}
    assert "Replayed 2 failed calls." in run("replay", "--task", " hook ", answer="y")
    results_of(app, [second.id, third.id])
    assert app.AsyncResult(first.id).failed() and operations.explain(app, first) is None
    assert "SECRET" not in "".join([*seen, worker.logs(), caplog.text, str(site.history.events("signal"))])
    site.no_keys_left()


def test_a_full_redis_keeps_nothing_says_so_and_stops_no_lane(site, tmp_path, request):
    full = RedisServer(tmp_path / "locks")
    request.addfinalizer(full.teardown)
    site.configure(lockable_redis=full.url)
    app, tasks = site.app, site.tasks
    lost = [tasks["hook"].delay("lane", "fails", **ONCE), tasks["kept"].delay("alone", **ONCE)]
    lost.append(tasks["entry_kept"].delay("ledger", "entry", **ONCE))
    after = tasks["hook"].delay("lane", "after")
    full.redis.config_set("maxmemory", 1)
    worker = site.start_worker(pool="threads")
    assert after.get(30) == "after"
    for result in lost:
        worker.wait_for_log(f"[{result.id}] has failed, and was not kept, as over 90% of Redis's maxmemory")
    assert operations.failed(app) == [] and not signals_in(site.history, "call_kept")
    assert failing_tasks.failure_of(app, "ledger").task_id == lost[-1].id
    full.redis.config_set("maxmemory", 0)
    operations.resume(app, lane="ledger")
    assert results_of(app, [lost[-1].id]) == ["entry"]


def test_a_call_is_kept_at_the_size_at_which_it_was_sent_and_a_larger_one_says_that_it_was_not(site):
    site.configure(lockable_lane_max_message_bytes=2000)
    worker, large = site.start_worker(pool="threads"), ONCE | {"data": "x" * 50_000}
    packed = [site.tasks[name].apply_async((name,), large, compression="zlib").id for name in ("hook", "kept")]
    too_large = site.tasks["kept"].delay("too large", **large)
    worker.wait_for_log(f"[{too_large.id}] has failed, and was not kept: this call of kept is 50,")
    assert kept(site.app, 2).keys() == set(packed)
    assert operations.replay(site.app, task="*") == 2 and results_of(site.app, packed) == ["hook", "kept"]
