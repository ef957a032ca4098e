import time

import fakeredis
import pytest
import redis

from celery_lockable import RedisUnavailable, runtime, signals
from celery_lockable.store.lease import Lease
from tests.support.waiting import stays, wait_for


def take_lease(store, seconds):
    keys = store.keys.task_lock("k")
    lease = Lease("task lock", "k", keys, "token", seconds)
    store.server.execute(("ZADD", keys.leases, int((time.time() + seconds) * 1000), "token"))
    store.renewer.keep(lease)
    return lease


@pytest.mark.parametrize(
    "form",
    [
        lambda s: s.url,
        lambda s: f"  {s.url.replace('redis', 'REDIS')}\n",
        lambda s: {"host": "127.0.0.1", "port": s.port},
        lambda s: redis.Redis("127.0.0.1", s.port, decode_responses=True),
        lambda s: lambda: redis.Redis("127.0.0.1", s.port, protocol=3),
    ],
)
def test_every_form_reaches_the_same_redis_and_returns_bytes(redis_server, form):
    redis_server.redis.set("a", "b")
    assert runtime.store_for(redis=form(redis_server)).server.execute(("GET", "a")) == [b"b"]


def test_a_fakeredis_client_keeps_its_data():
    client = fakeredis.FakeRedis()
    client.set("a", "b")
    assert runtime.store_for(redis=client).server.execute(("GET", "a")) == [b"b"]


def test_a_stopped_redis_is_a_prompt_error_without_the_password(redis_server):
    redis_server.kill()
    with pytest.raises(RedisUnavailable, match=str(redis_server.port)) as caught:
        runtime.store_for(redis=redis_server.url.replace("//", "//:hunter2@")).server.execute(("PING",))
    assert "hunter2" not in str(caught.value)


def test_the_keeper_outlives_dropped_connections_and_a_flushed_script_cache(redis_server):
    store = runtime.store_for(redis=redis_server.url)
    lease = take_lease(store, 1.5)
    stays(lambda: store.holds(lease), 1)
    redis_server.drop_connections()
    redis_server.redis.script_flush()
    stays(lambda: store.holds(lease) and lease.valid, 2.5)
    store.renewer.drop(lease)
    wait_for(lambda: not redis_server.our_keys())


@pytest.mark.parametrize("fault", ["restart", "kill"])
def test_a_lost_lease_is_logged_and_signalled_once(redis_server, caplog, fault):
    store, lost = runtime.store_for(redis=redis_server.url), []

    def receiver(sender, key, **_):
        if key == "k":  # this process may still renew an earlier test's lease
            lost.append((sender, key))

    signals.lease_lost.connect(receiver)
    lease = take_lease(store, 0.5)
    getattr(redis_server, fault)()
    wait_for(lambda: lost)
    stays(lambda: lost == [("task lock", "k")], 0.6)
    store.renewer.drop(lease)
    assert not lease.valid
    assert "Lost the lease on task lock 'k'" in caplog.text
