"""A script's reply is acted on only once Redis's replica has its writes. Without a live replica, nothing is slowed."""

import asyncio
import contextlib
import logging
import os
import re

import pytest
import redis

from celery_lockable import Lock, RedisUnavailable, aio, runtime
from celery_lockable.store import replica as replica_module
from tests.support import topologies
from tests.support.processes import RedisServer
from tests.support.site import Site
from tests.support.waiting import stays, wait_for


@pytest.fixture
def primary(tmp_path, enter):
    """Redis 8 where there is one, as its WAIT covers less than that of Redis 7.0."""
    options, program = ("--repl-diskless-sync-delay", 0), os.environ.get("REDIS8_SERVER")
    primary, replica = (enter(topologies.running(RedisServer(tmp_path, *options, program=program))) for _ in range(2))
    replica.redis.replicaof("127.0.0.1", primary.port)
    wait_for(lambda: primary.redis.info().get("slave0", {}).get("offset") or not primary.redis.incr("written"))
    primary.replica = replica
    return primary


@pytest.fixture
def patient(monkeypatch):
    """However slow the machine is, no wait runs out and the replica counts as live."""
    monkeypatch.setattr(runtime, "WAIT_SECONDS", 60)
    monkeypatch.setattr(replica_module, "_LIVE_REPLICA", re.compile(b"state=online"))
    monkeypatch.setattr("celery_lockable.store.clients.TIMEOUT", 120)


@pytest.fixture
def site_on(tmp_path, enter):
    def site_on(url, **config):
        site = enter(
            topologies.running(
                Site(tmp_path, broker_url="memory://", lockable_redis=url, **{"lockable_lease": 120} | config)
            )
        )
        site.app.set_current()
        return site

    return site_on


def waits_sent(server):
    return server.redis.info("commandstats").get("cmdstat_wait", {}).get("calls", 0)


def held_until_thawed(replica, primary, future):
    """Return the result of work that must stand still for as long as the replica is frozen."""
    wait_for(
        lambda: (
            future.done() or any(each["cmd"] == "wait" and "b" in each["flags"] for each in primary.redis.client_list())
        )
    )
    stays(lambda: not future.done(), 0.2)
    replica.thaw()
    return future.result(30)


def warnings_in(caplog):
    return [
        record.message
        for record in caplog.records
        if record.name == replica_module.__name__ and record.levelno >= logging.WARNING
    ]


def use_a_lock():
    with Lock("a"):
        pass


def wait_until_it_is_awaited(primary):
    before = waits_sent(primary)
    wait_for(lambda: use_a_lock() or waits_sent(primary) >= before + 4)


@pytest.mark.parametrize("is_first", [True, False], ids=["first call", "later call"])
def test_a_call_is_accepted_only_once_the_replica_has_it(primary, patient, site_on, threads, is_first):
    task = site_on(primary.url).app.tasks["laned"]
    if not is_first:
        task.delay("other", "other")
    primary.replica.freeze()
    result = held_until_thawed(primary.replica, primary, threads.submit(task.delay, "k", "only"))
    (records,) = primary.replica.redis.keys("*{scheduler}:calls")
    assert result.id.encode() in b"".join(primary.replica.redis.hvals(records))


def test_a_script_that_is_sent_again_waits_for_what_it_wrote_the_first_time(primary, patient, site_on, threads):
    server = runtime.store_for(site_on(primary.url).app).server
    server.run("lease/count", ["lockable:leases"])
    primary.replica.freeze()
    primary.redis.set("as if by the first try", 1)
    primary.drop_connections()
    held_until_thawed(primary.replica, primary, threads.submit(server.run, "lease/count", ["lockable:leases"]))


def test_an_asyncio_lock_waits_for_the_replica(primary, patient, threads):
    async def take():
        async with aio.Lock("a", redis=primary.url):
            pass

    asyncio.run(take())
    primary.replica.freeze()
    held_until_thawed(primary.replica, primary, threads.submit(asyncio.run, take()))


def test_a_lock_that_is_handed_over_waits_for_the_replica(primary, patient, threads):
    holding = contextlib.ExitStack()
    holding.enter_context(Lock("a", redis=primary.url))
    entered = []

    def follow():
        with Lock("a", redis=primary.url):
            entered.append(True)

    def thaw_if_nobody_enters():
        try:
            wait_for(
                lambda: not any(each["cmd"] == "blpop" and "b" in each["flags"] for each in primary.redis.client_list())
            )
            stays(lambda: not entered, 0.3)
        finally:
            primary.replica.thaw()

    follower = threads.submit(follow)
    wait_for(lambda: any(each["cmd"] == "blpop" for each in primary.redis.client_list()))
    primary.replica.freeze()
    watcher = threads.submit(thaw_if_nobody_enters)
    holding.close()
    watcher.result(30), follower.result(30)
    assert entered


def test_a_primary_that_is_demoted_during_the_wait_accepts_nothing(primary, patient, site_on, threads):
    task = site_on(primary.url).app.tasks["laned"]
    primary.replica.freeze()
    call = threads.submit(task.delay, "k", "only")
    wait_for(lambda: primary.redis.info()["blocked_clients"])
    primary.redis.replicaof("127.0.0.1", primary.replica.port)
    with pytest.raises(RedisUnavailable):
        call.result(30)


def test_a_silent_replica_costs_one_wait_and_one_warning_and_is_awaited_again_when_it_is_back(primary, site_on, caplog):
    site_on(primary.url)
    wait_until_it_is_awaited(primary)
    caplog.clear()
    before = waits_sent(primary)
    primary.replica.freeze()
    stays(lambda: not use_a_lock(), 6)
    assert waits_sent(primary) == before + 1
    assert ["does not answer in time" in each for each in warnings_in(caplog)] == [True]
    primary.replica.thaw()
    wait_until_it_is_awaited(primary)


def test_a_replica_that_has_gone_is_warned_of_once(primary, site_on, caplog):
    site_on(primary.url)
    wait_until_it_is_awaited(primary)
    caplog.clear()
    primary.replica.kill()
    wait_for(lambda: not primary.redis.info()["connected_slaves"])
    primary.drop_connections()
    before = waits_sent(primary)
    stays(lambda: not use_a_lock(), 1.5)
    assert (waits_sent(primary), len(warnings_in(caplog))) == (before, 1)


@pytest.mark.parametrize(("rule", "cause"), [("-wait", "refuses WAIT"), ("-info", "may not run INFO")])
def test_a_redis_that_refuses_to_wait_is_warned_of_once(primary, patient, site_on, caplog, rule, cause):
    site_on(topologies.add_user(primary, "app", f"{topologies.documented_acl_rules()} {rule}"))
    stays(lambda: not use_a_lock(), 1.5)
    assert [cause in each for each in warnings_in(caplog)] == [True]


def test_the_documented_user_may_wait(primary, patient, site_on, caplog):
    site_on(topologies.add_user(primary, "app", topologies.documented_acl_rules()))
    use_a_lock()
    assert waits_sent(primary) >= 2
    assert warnings_in(caplog) == []


def test_a_redis_without_a_replica_is_never_waited_for(redis_server, site_on, caplog):
    site_on(redis_server.url)
    use_a_lock()
    assert (waits_sent(redis_server), warnings_in(caplog)) == (0, [])


def test_the_setting_turns_waiting_off(primary, site_on):
    site_on(primary.url, lockable_wait_for_replica=" False ")
    use_a_lock()
    assert waits_sent(primary) == 0


def test_a_cluster_waits_for_the_replica_of_the_keys_node(tmp_path, enter, patient, site_on, threads):
    cluster = enter(topologies.cluster(tmp_path))
    site = site_on(cluster.url)
    node = cluster.owner(runtime.store_for(site.app).keys.scheduler)
    replica = cluster.add_replica(node)
    wait_for(lambda: node.redis.info()["slave0"]["state"] == "online")
    replica.freeze()
    held_until_thawed(replica, node, threads.submit(site.app.tasks["laned"].delay, "k", "only"))


@pytest.mark.parametrize("waits", [True, False])
def test_a_primarys_crash_loses_accepted_calls_only_with_waiting_turned_off(primary, patient, site_on, threads, waits):
    task, accepted = site_on(primary.url, lockable_wait_for_replica=waits).app.tasks["laned"], []

    def call_until_it_fails():
        with contextlib.suppress(RedisUnavailable):
            while True:
                accepted.append(task.delay("k", len(accepted)).id)

    caller = threads.submit(call_until_it_fails)
    wait_for(lambda: len(accepted) > 20 and primary.replica.redis.keys("*{scheduler}:calls"))
    primary.replica.freeze()
    primary.redis.client_kill_filter(_type="replica")  # or its socket would keep the writes for it
    count = len(accepted)
    wait_for(lambda: len(accepted) > count + 5 or primary.redis.info()["blocked_clients"])
    primary.kill()
    caller.result(30)
    primary.replica.thaw()
    survivor = redis.Redis("127.0.0.1", primary.replica.port)

    def lost():
        stored = b"".join(survivor.hvals(*survivor.keys("*{scheduler}:calls")))
        return [task_id for task_id in accepted if task_id.encode() not in stored]

    assert bool(lost()) is not waits
