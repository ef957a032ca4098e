"""A real worker guards tasks on each kind of Redis that people run."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import redis

from celery_lockable import Lock, RedisUnavailable
from celery_lockable.store.keys import Keys
from tests.support import topologies
from tests.support.history import most_at_once
from tests.support.processes import RedisServer, program_in
from tests.support.site import Site
from tests.support.topologies import PASSWORD
from tests.support.waiting import wait_for

#: A wait for something that has to be woken is shorter than this, and a rescue by the lease's timers longer.
PROMPTLY = 8


@pytest.fixture
def start(tmp_path, enter):
    """Start an app with one worker. Afterwards, its log has neither a password nor a surprise."""
    sites = []

    def start(pool="prefork", **config):
        directory = tmp_path / f"site-{len(sites)}"
        directory.mkdir()
        site = Site(directory, lockable_serial_queues=["ledger"], lockable_lease=60, **config)
        sites.append(enter(topologies.running(site)))
        site.app.set_current()
        site.worker = site.start_worker(pool=pool, concurrency=3)
        return site

    yield start
    for site in sites:
        log = "".join(process.logs() for process in site.processes)
        print(log[-6000:])
        # On redis-py 6, Celery's own report of a failed Sentinel lookup has the password.
        assert not [line for line in log.splitlines() if PASSWORD in line and "consumer: Cannot connect" not in line]
        assert "met an unexpected error" not in log


def exercise(site, key="k"):
    """A task lock, a lane, a serial queue, a debounce and a Lock each keep their promise."""
    tasks, history = site.app.tasks, site.history
    site.app.set_current()

    first = tasks["finished"].delay(key, hold=key)
    history.started(key)
    second = tasks["finished"].delay(key)
    assert (first.duplicate, second.duplicate, second.id) == (False, True, first.id)
    history.release(key)
    wait_for(lambda: not tasks["finished"].is_locked(key), PROMPTLY)

    lane, serial = f"{key} lane", f"{key} serial"
    for number in range(4):
        tasks["laned"].delay(lane, f"{lane} {number}", seconds=0.02)
        tasks["plain"].apply_async((serial, f"{serial} {number}"), {"seconds": 0.02}, queue="ledger")
    for name in (lane, serial):
        history.ended(f"{name} 3", timeout=PROMPTLY * 2)
        assert history.labels(key=name) == [f"{name} {number}" for number in range(4)]
        assert most_at_once(history.runs(key=name)) == 1

    for number in range(3):
        burst = {"debounce_period": 0.5, "debounce_key": key, "concurrency_key": lane, "concurrency_replace": "running"}
        tasks["job"].apply_async((key, f"{key} edit {number}"), **burst)
    history.ended(f"{key} edit 2", timeout=PROMPTLY)

    with Lock(key):
        assert not Lock(key).acquire(timeout=0.05)
    assert not Lock(key).locked()

    for label in (f"{key} woken", f"{key} woken again"):  # the queue is idle by now
        tasks["plain"].apply_async((label,), queue="ledger")
        history.ended(label, timeout=PROMPTLY)


def databases_with_ours(server, prefix="lockable"):
    options = {"password": server.redis.connection_pool.connection_kwargs.get("password")}
    return [db for db in range(4) if redis.Redis("127.0.0.1", server.port, db, **options).keys(f"{prefix}:v1:*")]


def when_available(action):
    def attempt():
        with contextlib.suppress(RedisUnavailable):
            return [action()]

    return wait_for(attempt, what="Redis to be found again")[0]


@pytest.mark.parametrize(("variable", "name"), [("REDIS8_SERVER", "Redis 8"), ("VALKEY_SERVER", "Valkey")])
def test_a_newer_server_is_both_the_broker_and_the_home_of_the_locks(tmp_path, enter, start, variable, name):
    server = enter(topologies.running(RedisServer(tmp_path, program=program_in(variable, name))))
    info = server.redis.info()
    assert name in (info.get("server_name", "").title(), f"Redis {info['redis_version'].split('.')[0]}")
    site = start(broker_url=server.url, result_backend=server.url)
    exercise(site)
    assert databases_with_ours(server) == [0]
    assert "idle serial queues are polled" not in site.worker.logs()


def test_a_sentinel_with_tls_serves_as_the_broker_and_as_lockable_redis(tmp_path, enter, start):
    group = enter(topologies.tls_sentinel(tmp_path))
    exercise(start(broker_url=group.url, broker_transport_options=group.options, broker_use_ssl=group.ssl))
    named = {"url": group.url, "ssl": True, **group.ssl, **group.options}
    with Lock("one server"):
        assert Lock("one server", redis=named).locked()


def test_a_sentinel_broker_needs_no_second_configuration_and_survives_a_failover(tmp_path, enter, start):
    group = enter(topologies.sentinels(tmp_path))
    site = start(broker_url=group.url, broker_transport_options=group.options)
    exercise(site)
    assert databases_with_ours(group.primary) == [1]
    with Lock("across") as lock:
        group.fail_over()
        assert when_available(lock.owned)
    site.worker.wait_for_log("Connected to sentinel", count=2)
    exercise(site, "after")


def test_work_under_way_finishes_in_order_when_the_sentinel_of_lockable_redis_fails_over(
    tmp_path, enter, start, redis_server
):
    group = enter(topologies.sentinels(tmp_path))
    site = start(broker_url=redis_server.url, lockable_redis={"url": group.url, **group.options})
    tasks, history = site.app.tasks, site.history
    first = tasks["finished"].delay("held", hold="failover")
    for number in range(3):
        tasks["laned"].delay("lane", f"lane {number}", hold="failover")
        tasks["plain"].apply_async(("serial", f"serial {number}"), {"hold": "failover"}, queue="ledger")
    for label in ("held", "lane 0", "serial 0"):
        history.started(label)
    group.fail_over()
    assert when_available(lambda: tasks["finished"].delay("held")).id == first.id
    history.release("failover")
    for key in ("lane", "serial"):
        history.ended(f"{key} 2")
        assert history.labels(key=key) == [f"{key} {number}" for number in range(3)]
    exercise(site)
    assert not redis_server.our_keys("lockable:v1:{")


@pytest.mark.parametrize(("scheme", "pool"), [("redis", "prefork"), ("rediss", "gevent")])
def test_tls_set_only_in_broker_use_ssl_is_used(tmp_path, enter, start, scheme, pool):
    server = enter(topologies.tls_server(tmp_path))
    topologies.require_password(server)
    ssl = {"ssl_ca_certs": server.certificates.ca, "ssl_cert_reqs": "required"}
    exercise(start(pool, broker_url=f"{scheme}://:{PASSWORD}@127.0.0.1:{server.tls_port}/2", broker_use_ssl=ssl))
    assert databases_with_ours(server) == [2]


def test_a_unix_socket_broker_is_used_with_its_database(tmp_path, enter, start):
    server = enter(topologies.socket_server(tmp_path))
    options = {"socket_keepalive": True}
    exercise(start(broker_url=f"redis+socket://{server.socket}?virtual_host=3", broker_transport_options=options))
    assert databases_with_ours(server) == [3]


def test_the_documented_acl_user_needs_nothing_outside_its_prefix(start, redis_server):
    url = topologies.add_user(redis_server, "lockable", topologies.documented_acl_rules())
    exercise(start(broker_url=redis_server.url, lockable_redis=url.replace("/0", "/1")))
    assert 1 in databases_with_ours(redis_server)
    assert {entry["object"] for entry in redis_server.redis.acl_log()} <= {
        "client|setinfo",
        "client",
    }  # redis-py tries it


def test_a_broker_user_denied_tracking_and_our_channel_still_runs_serial_queues(start, redis_server):
    url = topologies.add_user(redis_server, "app", "~* resetchannels +@all -client|tracking")
    site = start(broker_url=url, worker_enable_remote_control=False)
    exercise(site)
    assert site.worker.logs().count("idle serial queues are polled") == 1


def test_two_apps_with_the_same_task_names_and_their_own_global_keyprefix_do_not_collide(start, redis_server):
    def start_app(name):
        url = topologies.add_user(redis_server, name, f"~{name}:* allchannels +@all")
        return start("threads", broker_url=url, broker_transport_options={"global_keyprefix": f"{name}:"})

    busy, other = start_app("shop"), start_app("blog")
    tasks = busy.app.tasks
    tasks["finished"].delay("k", hold="end")
    tasks["laned"].delay("k lane", hold="end")
    tasks["plain"].apply_async(("ledger",), {"hold": "end"}, queue="ledger")
    for label in ("k", "k lane", "ledger"):
        busy.history.started(label)
    busy.app.set_current()
    assert Lock("k", renew=False).acquire()
    exercise(other)
    assert [run.end for run in busy.history.runs()] == [None] * 3
    assert redis_server.our_keys("shop:lockable:v1:") and not redis_server.our_keys()


def fill_lanes(site, lanes, numbers, **script):
    for number in numbers:
        for lane in lanes:
            site.app.tasks["laned"].delay(lane, number, **script)


def check_lanes(site, lanes, count):
    site.history.ended(count=len(lanes) * count, timeout=PROMPTLY * 3)
    for lane in lanes:
        assert site.history.labels(key=lane) == list(range(count))
        assert most_at_once(site.history.runs(key=lane)) == 1


def test_busy_lanes_go_on_in_order_while_their_slots_move_to_a_new_node(tmp_path, enter, start, redis_server):
    cluster = enter(topologies.cluster(tmp_path))
    patient = {"url": cluster.url, "socket_timeout": 30}  # on a busy machine, a move outlasts the usual 3 s
    site = start(broker_url=redis_server.url, lockable_redis=patient)
    lanes, new = ["a", "b"], cluster.add_node()
    fill_lanes(site, lanes, range(10), seconds=0.05)
    with ThreadPoolExecutor(1) as threads:
        with cluster.moving(Keys("lockable").scheduler, new) as move_one:
            calls = threads.submit(fill_lanes, site, lanes, range(10, 20), seconds=0.05)
            time.sleep(0.5)  # a slot with large keys takes this long
            move_one()
            time.sleep(0.5)
        calls.result()
    check_lanes(site, lanes, 20)
    assert "wait until Redis is back" not in site.worker.logs()


def test_work_under_way_finishes_in_order_when_a_clusters_replica_takes_over(tmp_path, enter, start, redis_server):
    cluster = enter(topologies.cluster(tmp_path, "--cluster-node-timeout", 1500))
    primary = cluster.owner(Keys("lockable").scheduler)
    replica = cluster.add_replica(primary)
    site = start(broker_url=redis_server.url, lockable_redis=cluster.url)
    lanes = ["a", "b"]
    fill_lanes(site, lanes, range(5), hold="failover")
    site.history.started(0, count=2)
    written = primary.redis.info()["master_repl_offset"]
    wait_for(lambda: replica.redis.info()["master_repl_offset"] >= written, what="the replica to catch up")
    primary.kill()
    site.history.release("failover")
    replica.wait_for_log("Failover election won")
    check_lanes(site, lanes, 5)
    when_available(lambda: site.app.tasks["laned"].delay("a", 5))
    site.history.ended(5)


def test_a_cluster_holds_the_locks_on_all_of_its_nodes(tmp_path, enter, start, redis_server):
    cluster = enter(topologies.cluster(tmp_path))
    site = start(broker_url=redis_server.url, lockable_redis=cluster.url)
    exercise(site)
    for number in range(20):
        site.app.tasks["period"].delay(number)
        site.app.tasks["laned"].delay(f"lane {number}")
    for number in range(20):
        site.history.ended(f"lane {number}")
    assert all(node.our_keys() for node in cluster.nodes)
    for node in cluster.nodes:
        node.drop_connections()
        node.redis.script_flush()
    exercise(site, "after")


@pytest.mark.parametrize("decode_responses", [True, False])
def test_a_users_own_client_outlives_dropped_connections_and_a_flushed_script_cache(
    tmp_path, enter, start, redis_server, decode_responses
):
    ours = enter(topologies.running(RedisServer(tmp_path)))
    make_client = partial(redis.Redis, "127.0.0.1", ours.port, decode_responses=decode_responses)
    site = start(broker_url=redis_server.url, lockable_redis=make_client)
    exercise(site)
    assert databases_with_ours(ours) == [0]
    ours.drop_connections()
    for server in (ours, redis_server):
        server.redis.script_flush()
    exercise(site, "after")


@pytest.mark.parametrize("broker", ["rabbitmq"])  # which sends it to a process that has a RabbitMQ
def test_with_rabbitmq_the_locks_live_in_the_result_backend(start, redis_server, rabbit_server, broker):
    topologies.require_password(redis_server)
    site = start(
        broker_url=rabbit_server.url,
        result_backend=f"redis://:{PASSWORD}@127.0.0.1:{redis_server.port}/2",
        result_backend_transport_options={"global_keyprefix": "shop"},
    )
    site.queues.add("ledger")
    exercise(site)
    assert databases_with_ours(redis_server, "shop_lockable") == [2]


def test_a_silent_node_holds_up_only_the_calls_whose_keys_it_has(tmp_path, enter, start, redis_server):
    cluster = enter(topologies.cluster(tmp_path, "--cluster-node-timeout", 600_000))
    config = {"broker_url": redis_server.url, "result_backend": redis_server.url}
    site = start(lockable_redis={"url": cluster.url, "socket_timeout": 100}, **config)
    task, keys = site.app.tasks["laned"], Keys("lockable")
    scheduler = cluster.owner(keys.scheduler)
    stuck = next(it for it in map(str, range(100)) if cluster.owner(keys.task_lock(it).leases) is not scheduler)
    locked = {"lock_until": "finished", "lock_key": stuck}
    task.delay("lane", "first").get(30)  # a new worker first asks every node for the calls of an earlier version
    site.app.tasks["finished"].apply_async(("stuck",), {"hold": "end"}, ignore_result=True, **locked)
    site.history.started("stuck")
    (silent := cluster.owner(keys.task_lock(stuck).leases)).freeze()
    site.history.release("end")
    site.history.ended("stuck")
    assert [task.delay("lane", number).get(30) for number in range(3)] == [0, 1, 2]
    silent.thaw()
    wait_for(lambda: not silent.redis.exists(keys.task_lock(stuck).leases))
