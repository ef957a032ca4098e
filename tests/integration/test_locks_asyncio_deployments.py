"""``celery_lockable.aio`` on each kind of Redis, from the app's settings and from the user's own asyncio client."""

import asyncio
import subprocess
import sys

import fakeredis
import pytest
import redis.asyncio
from celery import Celery

from celery_lockable import ReadWriteLock, aio, runtime
from tests.support import topologies
from tests.support.processes import RedisServer
from tests.support.topologies import PASSWORD


def cluster(directory):
    with topologies.cluster(directory) as nodes:
        yield {"lockable_redis": nodes.url}, redis.asyncio.RedisCluster("127.0.0.1", nodes.nodes[0].port)


def sentinel_with_tls(directory):
    with topologies.tls_sentinel(directory) as group:
        address = ("127.0.0.1", int(group.url.rpartition(":")[2].partition("/")[0]))
        sentinel = redis.asyncio.Sentinel([address], sentinel_kwargs=group.options["sentinel_kwargs"])
        settings = {"broker_url": group.url, "broker_use_ssl": group.ssl, "broker_transport_options": group.options}
        yield settings, sentinel.master_for("main", db=1, password=PASSWORD, ssl=True, **group.ssl)


def tls(directory):
    with topologies.tls_server(directory) as server:
        url = f"rediss://127.0.0.1:{server.tls_port}/2?ssl_ca_certs={server.certificates.ca}"
        yield {"lockable_redis": url}, redis.asyncio.from_url(url, decode_responses=True, protocol=3)


def unix_socket(directory):
    with topologies.socket_server(directory) as server:
        yield {"broker_url": f"redis+socket://{server.socket}"}, redis.asyncio.Redis(unix_socket_path=server.socket)


def confined_user(directory):
    with topologies.running(RedisServer(directory)) as server:
        url = topologies.add_user(server, "app", "~lockable:* resetchannels +@all -@dangerous")
        yield {"lockable_redis": url}, lambda: redis.asyncio.from_url(url, health_check_interval=1)


def fake(directory):
    client = fakeredis.FakeRedis(server=fakeredis.FakeServer())
    yield {"lockable_redis": client}, client


@pytest.fixture(params=[cluster, sentinel_with_tls, tls, unix_socket, confined_user, fake])
def deployment(request, tmp_path):
    """Celery's settings, and a client of the same Redis."""
    yield from request.param(tmp_path)


async def test_tasks_are_woken_and_never_overlap(deployment):
    settings, client = deployment
    app = Celery()
    app.conf.update(settings)
    inside = set()

    async def work(name, source):
        async with aio.ReadWriteLock(name, redis=source).write as lock:
            assert name not in inside
            inside.add(name)
            await lock.extend()
            assert await lock.owned() and ReadWriteLock(name).read.locked()
            inside.remove(name)

    everyone = [work(name, source) for name in ("a", "b", "}c{") for source in (None, client) * 3]
    await asyncio.wait_for(asyncio.gather(*everyone), 8)  # unwoken, a waiter would look again after 10 s


async def test_a_silent_node_of_a_cluster_holds_up_no_lock_that_is_on_another(tmp_path):
    async def hold_briefly():
        async with aio.Lock("a", redis=source) as lock:
            await asyncio.sleep(0.05)
            return lock.fence

    with topologies.cluster(tmp_path, "--cluster-node-timeout", 600_000) as cluster:
        source = cluster.url + "?socket_timeout=60"
        await hold_briefly()
        for node in set(cluster.nodes) - {cluster.owner("{scheduler}")}:
            node.freeze()
        assert len(set(await asyncio.wait_for(asyncio.gather(*(hold_briefly() for _ in range(3))), 8))) == 3


def test_a_client_that_is_made_for_each_request_shares_one_store(redis_server):
    first, second = (runtime.store_for(redis=redis.asyncio.from_url(redis_server.url)) for _ in range(2))
    assert first is second and first.server.is_same_as(runtime.store_for(redis=redis_server.url).server)


GEVENT = """
from gevent import monkey; monkey.patch_all()
import asyncio, sys
from celery_lockable import Lock, aio

async def work():
    async with aio.Lock("a", redis=sys.argv[1]) as lock:
        return lock.fence

async def main():
    Lock("a", redis=sys.argv[1]).locked()  # which leaves this thread a connection that no other may use
    print(len(set(await asyncio.wait_for(asyncio.gather(*(work() for _ in range(9))), 8))), flush=True)

asyncio.run(main())
"""


def test_a_loop_runs_under_gevent(redis_server):
    run = subprocess.run([sys.executable, "-c", GEVENT, redis_server.url], capture_output=True, text=True, timeout=60)
    assert (run.stdout, run.stderr) == ("9\n", "")
