"""A Redis that refuses, hangs or moves gives a prompt ``RedisUnavailable``, and is used again once it is well."""

import contextlib
import time
import traceback

import pytest
import redis
from celery import Celery
from redis.cluster import RedisCluster
from redis.sentinel import Sentinel

from celery_lockable import Lock, LockableError, LockableTask, RedisUnavailable, Semaphore, objects, operations, runtime
from celery_lockable.operations import broker
from celery_lockable.serial.redis_watcher import QueueWatcher, Watch
from celery_lockable.store.clients import TIMEOUT
from tests.support import topologies
from tests.support.processes import RedisServer, free_port
from tests.support.topologies import PASSWORD
from tests.support.waiting import wait_for


def works(source=None, name="k"):
    with Lock(name, redis=source, timeout=0) as lock:
        return lock.owned() and not Lock(name, redis=source).acquire(timeout=0.01)


def is_locked(source, name):
    """None during an outage."""
    with contextlib.suppress(RedisUnavailable):
        return Lock(name, redis=source).locked()


def recovers(source, name):
    return wait_for(lambda: is_locked(source, name) is False) and works(source, name)


def refusal(source=None, match=None, name="refused"):
    """Return how long the refusal took."""
    began = time.monotonic()
    with pytest.raises(RedisUnavailable, match=match) as caught:
        Lock(name, redis=source).locked()
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))
    return time.monotonic() - began


def use_app(**config):
    Celery().conf.update(config)


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    with topologies.tls_server(tmp_path_factory.mktemp("tls")) as server:
        yield server


def tls_forms(port, ca):
    url, ssl = f"rediss://127.0.0.1:{port}/0", {"ssl_ca_certs": ca, "ssl_cert_reqs": "required"}
    query = f"?ssl_cert_reqs=required&ssl_ca_certs={ca}"
    return {
        "url": {"lockable_redis": url + query},
        "dict": {"lockable_redis": {"url": url, "ssl_ca_certs": ca}},
        "client": {"lockable_redis": redis.Redis("127.0.0.1", port, ssl=True, **ssl)},
        "broker_url": {"broker_url": url + query},
        "broker_use_ssl": {"broker_url": url.replace("rediss", "redis"), "broker_use_ssl": ssl},
        "redis_backend_use_ssl": {"result_backend": url, "redis_backend_use_ssl": ssl},
    }


@pytest.mark.parametrize("form", tls_forms(0, ""))
def test_a_certificate_is_trusted_only_if_the_given_ca_signed_it(tls, form):
    use_app(**tls_forms(tls.tls_port, tls.certificates.ca)[form])
    assert works()
    use_app(**tls_forms(tls.tls_port, tls.certificates.stranger)[form])
    refusal(match="certificate verify failed")


def test_a_bare_rediss_url_verifies_the_certificate(tls):
    refusal(f"rediss://127.0.0.1:{tls.tls_port}", "certificate verify failed")


def test_a_certificate_for_another_host_is_refused(tls):
    refusal(f"rediss://localhost:{tls.tls_port}?ssl_ca_certs={tls.certificates.ca}", "mismatch")


def test_a_broker_that_is_told_not_to_verify_is_followed(tls):
    use_app(broker_url=f"rediss://127.0.0.1:{tls.tls_port}", broker_use_ssl={"ssl_cert_reqs": None})
    assert works()


def test_a_cluster_keeps_its_tls_however_it_is_named(tmp_path):
    with topologies.tls_server(tmp_path, *topologies.cluster_options(), "--tls-cluster", "yes") as node:
        node.redis.config_set("cluster-announce-ip", "127.0.0.1")
        topologies.form_cluster([node])
        address, ca = f"127.0.0.1:{node.tls_port}", node.certificates.ca
        assert works(f"rediss+cluster://{address}?ssl_ca_certs={ca}")
        assert works(RedisCluster.from_url(f"rediss://{address}", ssl_ca_certs=ca))
        assert works(RedisCluster("127.0.0.1", node.tls_port, ssl=True, ssl_ca_certs=ca, decode_responses=True))
        refusal(f"rediss+cluster://{address}?ssl_ca_certs={node.certificates.stranger}")


def test_a_unix_socket_is_reached_however_it_is_named(tmp_path):
    with topologies.socket_server(tmp_path) as server:
        topologies.require_password(server)
        celerys = f"redis+socket://:{PASSWORD}@{server.socket}?virtual_host=2"
        for config in (
            {"lockable_redis": f"unix://:{PASSWORD}@{server.socket}?db=2"},
            {"lockable_redis": celerys},
            {"lockable_redis": {"unix_socket_path": server.socket, "password": PASSWORD, "db": 2}},
            {"broker_url": celerys},
            {"result_backend": celerys},
        ):
            use_app(**config)
            with Lock("k"):
                assert list(server.redis.info("keyspace")) == ["db2"]


def test_a_cluster_is_used_again_after_all_of_its_nodes_were_down(tmp_path):
    with topologies.cluster(tmp_path) as cluster:
        names, port = [f"k{number}" for number in range(12)], cluster.nodes[0].port
        client = RedisCluster("127.0.0.1", port, decode_responses=True)
        assert all(works(source, name) for source in (cluster.url, client) for name in names)
        with pytest.raises(RedisUnavailable, match=r"redis\+cluster://"):
            [Lock("k", redis=node.url).locked() for node in cluster.nodes]
        for node in cluster.nodes:
            node.kill()
        for name in names:
            refusal(cluster.url, name=name)
        for node in cluster.nodes:
            node.start()
        topologies.wait_for_cluster(cluster.nodes)
        assert all(recovers(cluster.url, name) for name in names)


def test_every_way_of_naming_sentinels_finds_the_successor_of_a_frozen_primary(tmp_path):
    with topologies.sentinels(tmp_path) as group:
        manager = Sentinel(group.addresses, sentinel_kwargs={"password": PASSWORD}, socket_timeout=1)
        backend = Celery(set_as_current=False)
        backend.conf.update(result_backend=group.url, result_backend_transport_options=group.options)
        sources = [
            {"url": group.url, "socket_timeout": 1, **group.options},
            manager.master_for("main", password=PASSWORD, db=1, decode_responses=True),
            None,
        ]
        backend.set_current()
        assert all(works(source) for source in sources)
        held = Lock("held", redis=sources[0], renew=False)
        assert held.acquire()
        group.fail_over("freeze")
        assert all(wait_for(lambda source=source: is_locked(source, "held")) for source in sources)
        assert all(works(source) for source in sources)
        refusal({"url": group.url, **group.options, "master_name": "other"}, "No master found for 'other'")


def test_a_lookup_of_the_primary_misses_no_sentinel_while_another_thread_makes_one():
    source = {"sentinels": [("127.0.0.1", free_port()), ("127.0.0.1", free_port())], "master_name": "main"}
    manager = runtime.store_for(None, source).server.client.connection_pool.sentinel_manager
    dead, live = manager.sentinels
    primary = {"ip": "127.0.0.1", "port": 1, "is_master": True, "is_sdown": False, "is_odown": False}
    live.sentinel_masters = lambda: {"main": primary | {"num-other-sentinels": 0}}

    def fail_once_another_lookup_has_ended():
        del dead.sentinel_masters
        manager.discover_master("main")
        return dead.sentinel_masters()

    dead.sentinel_masters = fail_once_another_lookup_has_ended
    assert manager.discover_master("main") == ("127.0.0.1", 1)
    assert manager.sentinels == [live, dead]


def test_an_unreachable_sentinel_broker_is_reported_without_its_password():
    options = {"master_name": "main", "sentinel_kwargs": {"password": PASSWORD}}
    app = Celery(broker=f"sentinel://127.0.0.1:{free_port()}", broker_transport_options=options)
    with pytest.raises(LockableError, match="No master found for 'main'") as caught:
        broker.consumers(app, 0.1)
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


def test_a_purge_reports_an_unreachable_sentinel_backend_without_its_password(redis_server):
    app = Celery(broker=redis_server.url, backend=f"sentinel://127.0.0.1:{free_port()}")
    options = {"master_name": "main", "sentinel_kwargs": {"password": PASSWORD}, "retry_policy": {"max_retries": 0}}
    app.conf.result_backend_transport_options = options

    @app.task(base=LockableTask, shared=False, ignore_result=True, store_errors_even_if_ignored=True)
    def task():
        pass

    for _ in range(2):
        task.apply_async(concurrency_key="lane")
    with pytest.raises(LockableError, match="No master found for 'main'") as caught:
        operations.purge(app, "lane")
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


def test_a_primary_that_sentinel_replaced_is_left_as_soon_as_it_refuses_a_write(tmp_path):
    with topologies.sentinels(tmp_path) as group:
        source = {"url": group.url, **group.options}
        group.primary.redis.config_set("min-replicas-to-write", 1)
        wait_for(lambda: group.primary.redis.info().get("min_slaves_good_slaves"))
        assert works(source)
        group.hand_over()
        with contextlib.suppress(RedisUnavailable):
            works(source)
        with Lock("k", redis=source):
            assert redis.Redis("127.0.0.1", group.replica.port, 1, PASSWORD).keys("lockable:*")


@pytest.mark.parametrize("setting", ["lockable_redis", "broker_url", "result_backend"])
def test_a_frozen_redis_is_an_error_after_one_timeout(redis_server, setting):
    use_app(**{setting: redis_server.url}, broker_transport_options={"socket_timeout": 120})
    assert works()
    redis_server.freeze()
    assert refusal(match="Timeout") < TIMEOUT * 2
    redis_server.thaw()
    assert works()


@pytest.mark.parametrize(
    ("break_it", "mend_it"),
    [
        ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"),
        ("CONFIG SET min-replicas-to-write 1", "CONFIG SET min-replicas-to-write 0"),
        ("REPLICAOF 127.0.0.1 {port}", "REPLICAOF NO ONE"),
        ("ACL SETUSER default -@write", "ACL SETUSER default +@write"),
        ("ACL SETUSER default resetkeys", "ACL SETUSER default allkeys"),
    ],
)
def test_a_redis_that_refuses_writes_is_unavailable_and_not_at_fault(redis_server, break_it, mend_it):
    counter = objects.Counter("n", redis=redis_server.url)
    assert works(redis_server.url)
    redis_server.redis.execute_command(*break_it.format(port=redis_server.port).split())
    for write in (Lock("k", redis=redis_server.url).acquire, counter.increment):
        with pytest.raises(RedisUnavailable):
            write()
    redis_server.redis.execute_command(*mend_it.split())
    assert works(redis_server.url)


def test_a_key_of_the_wrong_type_is_a_fault_and_not_an_outage(redis_server):
    store = runtime.store_for(redis=redis_server.url)
    redis_server.redis.set("k", "text")
    with pytest.raises(LockableError, match="WRONGTYPE") as caught:
        store.server.run("lease/holds", ["k"], "token")
    assert not isinstance(caught.value, RedisUnavailable)


def test_a_refused_login_does_not_repeat_the_password(tmp_path, redis_server):
    redis_server.redis.config_set("requirepass", "another")
    refusal(redis_server.url.replace("//", f"//:{PASSWORD}@"), "password")
    with topologies.running(RedisServer(tmp_path, "--rename-command", "AUTH", "")) as server:
        refusal(server.url.replace("//", f"//:{PASSWORD}@"), "unknown command")


@pytest.mark.parametrize("options", [(), ("--rename-command", "HELLO", "")], ids=["tracking", "no RESP3"])
def test_the_bell_rings_for_each_message_and_only_then(tmp_path, caplog, options):
    with topologies.running(RedisServer(tmp_path, *options, "--requirepass", PASSWORD)) as server:
        client, rings = redis.Redis("127.0.0.1", server.port, password=PASSWORD, protocol=2), []
        bell = QueueWatcher(runtime.store_for(redis=client).server, 600, lambda: None)
        watches = {name: Watch([name], "taken", lambda name=name: rings.append(name)) for name in "ab"}
        bell.start()
        bell.watch(watches["b"], None)
        for count, name in enumerate("aabab", 1):
            client.config_resetstat()
            bell.watch(watches[name], None)
            wait_for(lambda: "cmdstat_exists" in client.info("commandstats"))
            if count == 4:
                client.client_kill_filter(_type="normal", skipme=True)
            client.lpush(name, "message")
            wait_for(lambda count=count: len(rings) == count, 10)
            client.delete(name)
        bell.stop()
    assert rings == list("aabab")
    assert ("polled" in caplog.text) == bool(options)
    assert "unexpected" not in caplog.text and PASSWORD not in caplog.text


def test_the_documented_acl_user_can_use_every_shared_object(redis_server):
    url = topologies.add_user(redis_server, "lockable", topologies.documented_acl_rules())
    with Semaphore("s", 2, redis=url):
        assert objects.Counter("n", redis=url).increment() == 1
    items, members, mapping = (kind("k", redis=url) for kind in (objects.List, objects.Set, objects.Hash))
    items.extend([1, 2])
    members.add(1)
    mapping["a"] = 1
    assert (list(items), set(members), dict(mapping)) == ([1, 2], {1}, {"a": 1})
    with pytest.raises(RedisUnavailable, match="permissions"):
        runtime.store_for(redis=url).server.execute(("GET", "celery"))
