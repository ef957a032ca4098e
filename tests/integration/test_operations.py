"""The operators' Python API, against a real Redis and no worker."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import chain, chord
from celery.exceptions import TaskRevokedError
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from celery_lockable import ConfigurationError, Lock, LockableError, LockableTask, LockLost, Semaphore, runtime
from celery_lockable import operations as ops
from celery_lockable.serial.owners import Membership
from celery_lockable.store.lease import process_name
from tests.integration.test_locks_deployments import cluster
from tests.support.limited_tasks import add_limited_tasks
from tests.support.processes import RedisServer, free_port
from tests.support.waiting import wait_for


@pytest.fixture
def app(site):
    return site.app


@pytest.fixture
def start_redis(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(*options):
            server = RedisServer(tmp_path / str(free_port()), *options)
            stack.callback(server.teardown)
            return server

        yield start


def keys(app, pattern=None):
    return sorted(lock.key for lock in ops.list_locks(app, pattern))


def hold(app, key):
    return app.tasks["job"].apply_async(lock=60, lock_key=key)


def fill(app, lane, count):
    """The first call takes the slot, and the rest wait."""
    return [app.tasks["laned"].delay(lane, number) for number in range(count)]


def stored_calls(server):
    """The scheduler's keys, but for the one that stays, and the notes that expire within a lease."""
    return [key for key in server.our_keys() if "{scheduler}" in key and not re.search(":(state$|ended:|newest:)", key)]


def problems(app):
    found = ops.check(app, timeout=0.01)
    return {(f.level, f.subject): f.message for f in found if f.level != "ok"}


def test_each_kind_of_lock_is_listed_with_its_holder(app):
    first, second = hold(app, "x"), app.tasks["finished"].apply_async(lock_key="y")
    wait_for(lambda: ops.holders(app, "y")[0].state == "queued")
    fill(app, "x", 2)
    with Lock("x"), Semaphore("x", 2), Semaphore("x", 2):
        found = sorted(ops.list_locks(app), key=lambda lock: (lock.kind, lock.key))
    assert [(i.kind, i.key, i.task_name, i.task_id, i.state, i.alive) for i in found] == [
        ("lock", "x", None, None, "held", True),
        ("semaphore", "x", None, None, "held", True),
        ("semaphore", "x", None, None, "held", True),
        ("task", "x", "job", first.id, "period", False),
        ("task", "y", "finished", second.id, "queued", False),
    ]
    assert {lock.host for lock in found} == {process_name()}
    assert found[3].age + found[3].ttl == pytest.approx(60)


def test_a_lapsed_holder_is_not_listed_and_listing_writes_nothing(app, redis_server):
    assert Semaphore("s", 2, lease=60, renew=False).acquire() and Semaphore("s", 2, lease=0.1, renew=False).acquire()
    changes = redis_server.redis.info()["rdb_changes_since_last_save"]
    wait_for(lambda: keys(app) == ["s"])
    assert redis_server.redis.info()["rdb_changes_since_last_save"] == changes


def test_a_pattern_is_text_with_one_wildcard(app):
    for key in ("a[1]", "a1", "a?", "a\\", "b*c", "bc", "ab\nc"):
        hold(app, key)
    assert [keys(app, pattern) for pattern in ("a[1]", "?", "\\", "*c", "a*c", "\n", "z")] == [
        ["a[1]"],
        ["a?"],
        ["a\\"],
        ["ab\nc", "b*c", "bc"],
        ["ab\nc"],
        ["ab\nc"],
        [],
    ]


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from([*'*?[]\\{}:"\n\0 é', "}:leases"]), min_size=1, max_size=6).map("".join))
def test_any_key_is_found_by_itself_and_released(app, key):
    hold(app, key)
    assert keys(app, key) == [key]
    assert (ops.release(app, key), ops.release(app, key), keys(app)) == (True, False, [])


def test_listing_asks_redis_for_little_at_a_time(app, redis_server):
    store, client = runtime.store_for(app), redis_server.redis
    seed = """for i = 1, 3000 do
      local name = ARGV[1] .. (i <= 1000 and '{semaphore:big}' or '{lock:' .. i .. '}')
      redis.call('ZADD', name .. ':leases', 9e12, i)
      redis.call('HSET', name .. ':records', i, '{"host":"h","since":1}')
    end"""
    client.eval(seed, 0, store.keys.root)
    keys(app, "big")
    client.config_resetstat()
    assert len(keys(app)) == 3000
    calls = {name.removeprefix("cmdstat_"): stats["calls"] for name, stats in client.info("commandstats").items()}
    assert calls["scan"] >= 3 and calls["zscan"] >= 2003 and "keys" not in calls


def test_releasing_a_lock_wakes_its_waiter_and_spares_the_other_namespaces(app, redis_server):
    hold(app, "x")
    lock = Lock("x")
    lock.acquire()

    def wait():
        app.set_current()
        with Lock("x", timeout=8):  # unwoken, it would look again after 10 s
            return True

    with ThreadPoolExecutor(1) as threads:
        waiter = threads.submit(wait)
        wait_for(lambda: redis_server.redis.info()["blocked_clients"])
        assert ops.release(app, "x", kind=" Lock ")
        assert waiter.result(30)
    with pytest.raises(LockLost):
        lock.release()
    assert [lock.kind for lock in ops.list_locks(app)] == ["task"]


def test_the_longest_lanes_come_first_with_what_they_wait_for(app):
    first = {lane: fill(app, lane, count)[0] for lane, count in {"a": 2, "b:{}": 4, "c": 1}.items()}
    lanes = ops.lanes(app, top=2)
    assert (lanes.count, lanes.waiting, lanes.unfinished_purges) == (3, 4, {})
    assert [(i.key, i.waiting, i.admitted, i.limit, i.task_name, i.task_id) for i in lanes.longest] == [
        ("b:{}", 3, 1, 1, "laned", first["b:{}"].id),
        ("a", 1, 1, 1, "laned", first["a"].id),
    ]
    assert lanes.oldest_wait >= lanes.longest[1].oldest_wait > 0
    assert ops.lane(app, "none") == ops.LaneInfo("none", 0, 0, 0, 1, None, None, None, None)


def test_a_purge_revokes_the_waiting_calls_of_one_lane_and_leaves_nothing(app, redis_server):
    admitted, *waiting = fill(app, "a", 230)
    other = fill(app, "b", 2)
    assert (ops.purge(app, "a"), ops.purge(app, "a")) == (229, 0)
    assert {result.state for result in waiting} == {"REVOKED"}
    assert {result.state for result in (admitted, *other)} == {"PENDING"}
    with pytest.raises(TaskRevokedError, match="purged from the lane 'a'"):
        waiting[0].get(5)
    assert all(ops.cancel(app, result.id) for result in (admitted, *other)) and not stored_calls(redis_server)


def test_a_purge_frees_the_locks_of_its_calls_and_no_others(app):
    task = app.tasks["job"]
    calls = {key: {"lock_until": "finished", "concurrency_key": "a"} for key in ("admitted", "waiting", "lapsed")}
    for key, options in (calls | {"period": {"lock": 60, "concurrency_key": "a"}}).items():
        task.apply_async(lock_key=key, **options)
    ops.release(app, "lapsed")
    hold(app, "lapsed")
    assert ops.purge(app, "a") == 3
    assert keys(app) == ["admitted", "lapsed"]


def test_nothing_waits_for_ever_on_a_purged_call(site, app):
    laned, echo = app.tasks["laned"], app.tasks["echo"]
    fill(app, "a", 1)
    chained = chain(laned.s("a", 1).on_error(app.tasks["errback"].s()), echo.s()).delay()
    joined = chord([laned.s("a", 2), laned.s("a", 3)], echo.s()).delay()
    assert ops.purge(app, "a") == 3
    assert chained.state == "REVOKED" and joined.ready() and not joined.successful()
    assert [event["error"] for event in site.history.events("errback")] == ["TaskRevokedError"]


def test_a_purge_spares_calls_that_come_after_it_began(app):
    @app.task(name="resend", shared=False)
    def resend(request, error, traceback):
        wait_for(lambda: ops.lane(app, "a").oldest_wait > 0.005 or not ops.lane(app, "a").waiting)
        later.append(app.tasks["laned"].delay("a"))

    later = []
    fill(app, "a", 1)
    app.tasks["laned"].apply_async(("a",), link_error=resend.s())
    fill(app, "a", 110)
    assert ops.purge(app, "a") == 111
    assert ([result.state for result in later], ops.lane(app, "a").waiting) == (["PENDING"], 1)


def test_a_purge_that_cannot_record_loses_nothing(site, app, start_redis):
    results = start_redis()
    site.configure(result_backend=results.url)
    waiting = fill(app, "a", 4)[1:]
    results.redis.config_set("maxmemory", 1)
    with pytest.raises(LockableError, match="stopped after 0 calls; purge it again"):
        ops.purge(app, "a")
    assert any("'a' has yet to record 3 calls" in finding.message for finding in ops.check(app, timeout=0.01))
    results.redis.config_set("maxmemory", 0)
    assert ops.purge(app, "a") == 3
    assert ({result.state for result in waiting}, ops.lanes(app).unfinished_purges) == ({"REVOKED"}, {})


def test_a_purge_works_when_redis_is_full(site, app, start_redis):
    locks = start_redis()
    site.configure(lockable_redis=locks.url)
    fill(app, "a", 3)
    locks.redis.config_set("maxmemory", 1)
    assert ops.purge(app, "a") == 2


def test_a_serial_queue_can_be_paused_when_redis_is_full(site, app, start_redis):
    locks = start_redis()
    site.configure(lockable_redis=locks.url, lockable_serial_queues="ledger")
    locks.redis.config_set("maxmemory", 1)
    assert [ops.pause(app, "ledger"), ops.resume(app, "ledger")] == [True, True]


def test_serial_queues_show_owners_and_backlogs_of_every_priority(site, app, redis_server):
    site.configure(lockable_serial_queues="ledger, t.*", broker_transport_options={"global_keyprefix": "[p]:"})
    for queue, priority in [("ledger", 0), ("ledger", 9), ("t.1", 5), ("celery", 0)]:
        app.send_task("plain", queue=queue, priority=priority)
    del app.amqp.queues["t.1"]  # as in another process, only the broker knows of it
    redis_server.redis.rpush("[p]:t.the-applications-own", "x")
    store = runtime.store_for(app)
    Membership(store, "w1").sync(["ledger"], ["ledger"], False, {"ledger": "plain[1]"}, news=False)
    Membership(store, "w2").sync(["ledger"], [], False, {}, news=False)
    assert [ops.pause(app, " t.2 "), ops.pause(app, "t.2")] == [True, False]
    assert ops.serial_queues(app) == [
        ops.QueueInfo("ledger", "w1", "plain[1]", 2, False, ["w1", "w2"]),
        ops.QueueInfo("t.1", None, None, 1, False, []),
        ops.QueueInfo("t.2", None, None, 0, True, []),
    ]


def test_only_a_serial_queue_is_paused_but_any_paused_one_is_resumed(site, app):
    site.configure(lockable_serial_queues="ledger, t.*")
    for name in ("Ledger", "celery", "t.*", " "):
        with pytest.raises(ConfigurationError, match="not the name of a serial queue"):
            ops.pause(app, name)
    assert [ops.resume(app, "ledger"), ops.pause(app, "ledger")] == [False, True]
    site.configure(lockable_serial_queues=[])
    assert ops.resume(app, "ledger")


@pytest.mark.parametrize("start", ["redis://:hunter2", "pyamqp://user:hunter2", "pyamqp://user:hunter2/"])
def test_a_dead_broker_hides_only_the_backlog(site, app, redis_server, start):
    broker = f"{start}@127.0.0.1:{free_port()}"
    site.configure(broker_url=broker, lockable_redis=redis_server.url, lockable_serial_queues="ledger")
    assert ops.serial_queues(app) == [ops.QueueInfo("ledger", None, None, None, False, [])]
    assert ("not a valid URL" if start.endswith("/") else "is unavailable") in problems(app)["fault", "broker"]
    assert "hunter2" not in str(problems(app))


def test_check_reads_eviction_and_persistence(app, redis_server):
    assert list(problems(app)) == [("warning", "persistence")]
    redis_server.redis.config_set("appendonly", "yes")
    assert (problems(app), redis_server.our_keys()) == ({}, [])
    redis_server.redis.config_set("maxmemory-policy", "volatile-lru")
    assert "volatile-lru" in problems(app)["fault", "eviction"]


@pytest.mark.parametrize("setting", ["maxmemory", "min-replicas-to-write"])
def test_check_faults_a_redis_that_answers_but_grants_no_lock(app, redis_server, setting):
    redis_server.redis.config_set(setting, 1)
    assert list(problems(app)) == [("fault", "redis")]


def test_check_names_bad_task_options_and_queues_without_workers(site, app):
    site.configure(lockable_serial_queues="ledger")

    @app.task(name="bad", base=LockableTask, lock_args=["missing"], lock_period=5, shared=False)
    def bad(): ...

    assert "task bad: lock_args names 'missing'" in problems(app)["fault", "settings"]
    assert "No worker consumes the serial queue 'ledger'" in problems(app)["fault", "serial"]
    site.configure(lockable_serial_queues="t.*", lockable_enabled=False)
    assert "matches 't.*'" in problems(app)["fault", "serial"]
    assert "lockable_enabled" in problems(app)["warning", "settings"]


def on_cluster(start):
    return {"lockable_redis": cluster(start)}, {"persistence"}


def as_confined_user(start):
    server = start()
    server.redis.execute_command("ACL SETUSER app on >secret ~lockable:* resetchannels +@all -@dangerous")
    return {"lockable_redis": server.url.replace("//", "//app:secret@")}, {"eviction", "persistence"}


def under_a_glob_prefix(start):
    url = start().url
    assert Lock("another app's", renew=False, redis=url).acquire()
    return {"lockable_redis": url, "lockable_key_prefix": "[l]ock?ble\\*"}, {"persistence"}


@pytest.mark.parametrize("deployment", [on_cluster, as_confined_user, under_a_glob_prefix])
def test_every_operation_works(site, app, start_redis, deployment):
    config, warnings = deployment(start_redis)
    site.configure(**config, lockable_serial_queues="ledger")
    names = list("abcdef")
    for name in names:
        hold(app, name)
        fill(app, name, 2)
    assert (keys(app), ops.lanes(app).waiting) == (names, 6)
    assert [(ops.release(app, name), ops.purge(app, name)) for name in names] == [(True, 1)] * 6
    assert (keys(app), ops.lanes(app).waiting) == ([], 0)
    assert ops.pause(app, "ledger") and ops.serial_queues(app)[0].paused and ops.resume(app, "ledger")
    assert set(problems(app)) == {("fault", "serial"), ("fault", "lanes"), *(("warning", it) for it in warnings)}


@pytest.mark.parametrize("top", [0, "0"])
def test_lanes_can_give_the_totals_alone(app, top):
    app.tasks["laned"].delay("a")
    lanes = ops.lanes(app, top=top)
    assert (lanes.count, lanes.longest) == (1, [])


def test_resuming_a_lane_fills_all_of_its_300_slots(app):
    ops.pause(app, lane="a")
    calls = [app.tasks["laned"].apply_async(("a",), concurrency_limit=300, ignore_result=True) for _ in range(302)]
    assert ops.resume(app, lane="a") and (ops.lane(app, "a").admitted, ops.lane(app, "a").waiting) == (300, 2)
    assert [(info.state, info.position) for info in (ops.explain(app, call) for call in calls[299:301])] == [
        ("ready", 300),
        ("parked", 1),
    ]


@pytest.mark.parametrize("options", [{}, {"concurrency_key": "other"}], ids=["alone", "with a concurrency key"])
def test_a_burst_is_paused_and_purged_under_its_own_key(app, redis_server, options):
    burst = app.tasks["job"].apply_async(debounce_period=600, debounce_key="doc:7", **options)
    info = ops.lane(app, "doc:7")
    assert (info.bursts, info.waiting, info.task_id, info.state) == (1, 0, burst.id, "debounced")
    assert ops.pause(app, lane="doc:7") and ops.explain(app, burst).state == "paused" and ops.resume(app, lane="doc:7")
    assert (ops.purge(app, "doc:7"), burst.state, stored_calls(redis_server)) == (1, "REVOKED", [])


@pytest.mark.parametrize(
    ("name", "advice"), [("(debounce) doc:7", "plain debounce key, 'doc:7'"), ("(limits) lock 'a' for x/y", "--kind")]
)
def test_a_bracketed_lane_is_an_error_that_says_what_to_use_instead(app, name, advice):
    for operation in (ops.lane, ops.waiting, ops.purge, lambda app, key: ops.pause(app, lane=key)):
        with pytest.raises(ConfigurationError, match=advice):
            operation(app, name)
    fill(app, name, 2)  # a concurrency key may look like that
    assert ops.purge(app, name) == 1


def test_calls_with_different_limits_are_listed_and_purged_in_the_order_of_their_shared_limit(site, app):
    add_limited_tasks(app, site.directory)
    with Lock("repo"):
        calls = [app.tasks["limited"].delay(["lock repo", f"semaphore s{number % 3} 1"]) for number in range(130)]
        other, ids = app.tasks["limited"].delay(["lock other"]), [call.id for call in calls]
        info = ops.limit(app, "lock", "repo")
        assert (info.waiting, info.waiting_threads, info.first_calls) == (130, 0, [("limited", it) for it in ids[:20]])
        assert [(it.state, it.position) for it in (ops.explain(app, ids[n]) for n in (0, 1, 128))] == [
            ("blocked", 1),
            ("blocked", 2),
            ("blocked", 129),
        ]
        assert [call.task_id for call in ops.waiting(app, "repo", kind="lock", offset=100)] == ids[100:]
        assert ops.purge(app, "repo", kind="lock") == 130
    assert ({call.state for call in calls}, other.state, ops.limits(app)) == ({"REVOKED"}, "PENDING", [])


def test_a_huge_backlog_is_read_in_as_few_commands_as_a_small_one(site, app, redis_server):
    add_limited_tasks(app, site.directory)
    redis, base = redis_server.redis, runtime.store_for(app).keys.scheduler
    with Lock("repo"):
        last = [app.tasks["limited"].delay(["lock repo"]) for _ in range(120)][-1]
    fill(app, "a", 120)
    wait_for(lambda: not ops.holders(app, "repo", kind="lock"))  # the lock is kept for the calls for a moment

    def commands_for_a_look():
        redis.config_resetstat()
        assert ops.lanes(app).count and ops.limits(app) and ops.explain(app, last).position == 120
        assert len(ops.waiting(app, "a")) == len(ops.waiting(app, "repo", kind="lock")) == 100
        stats = redis.info("commandstats")
        return {name: it["calls"] for name, it in stats.items() if name.startswith(("cmdstat_z", "cmdstat_h"))}

    few = commands_for_a_look()
    for key in (f"{base}parked:a", *redis.keys(f"{base}group:*")):
        redis.eval("for i = 1, 50000 do redis.call('ZADD', KEYS[1], 9e15, i) end", 1, key)
    assert commands_for_a_look() == few and ops.limit(app, "lock", "repo").waiting == 50_120


def test_check_faults_a_burst_that_is_due_in_a_queue_without_a_worker(app):
    burst = app.tasks["job"].apply_async(debounce_period=0.01, debounce_key="doc:7")
    wait_for(lambda: "start a worker, which runs it" in ops.explain(app, burst).reason)
    assert "No worker consumes the queue 'celery', so the lane 'doc:7' waits for job" in problems(app)["fault", "lanes"]
    assert ops.cancel(app, burst) and ("fault", "lanes") not in problems(app)


def test_check_faults_a_record_that_the_scheduler_has_set_aside(app, redis_server):
    base = runtime.store_for(app).keys.scheduler
    redis_server.redis.hset(f"{base}lanes", "damaged", "no JSON")
    assert "set aside 1 record that it could not use, such as lanes:damaged" in problems(app)["fault", "lanes"]
