"""Which Redis is used, and how a wrong way of naming one is refused."""

import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
from celery import Celery
from redis.sentinel import Sentinel

from celery_lockable import ConfigurationError, Lock, runtime, set_redis
from tests.support.topologies import PASSWORD


def app_with(**config):
    app = Celery(set_as_current=False)
    app.conf.update(config)
    return app


def options_of(app=None, source=None):
    return runtime.store_for(app, source).server.client.connection_pool.connection_kwargs


def test_the_argument_wins_over_the_setting_then_set_redis_then_the_broker_then_the_backend(redis_server):
    def url(db):
        return redis_server.url.replace("/0", f"/{db}")

    def database_used(app, source=None):
        app.set_current()
        with Lock("k", redis=source):
            (name,) = redis_server.redis.info("keyspace")
        return name

    backend = {"broker_url": "memory://", "result_backend": url(5)}
    on_broker = app_with(**backend | {"broker_url": url(4)})
    on_its_own = app_with(**backend | {"broker_url": url(4), "lockable_redis": url(2)})
    assert database_used(app_with(**backend)) == "db5"
    assert database_used(on_broker) == "db4"
    set_redis(url(3))
    assert database_used(on_broker) == "db3"
    assert database_used(on_its_own) == "db2"
    assert database_used(on_its_own, url(1)) == "db1"
    set_redis(None)
    assert database_used(on_broker) == "db4"


@pytest.mark.parametrize(
    "config", [{}, {"broker_url": "memory://", "result_backend": "rpc://"}, {"lockable_redis": ""}]
)
def test_without_a_redis_the_error_says_what_to_set(config):
    with pytest.raises(ConfigurationError, match=r"found no Redis.*lockable_redis.*set_redis"):
        runtime.store_for(app_with(**config))


def test_celerys_environment_variables_name_the_redis_too(monkeypatch):
    monkeypatch.setenv("CELERY_RESULT_BACKEND", "redis://results.invalid:7000/1")
    assert options_of(app_with())["host"] == "results.invalid"
    monkeypatch.setenv("CELERY_BROKER_URL", "redis://broker.invalid")
    assert options_of(app_with())["host"] == "broker.invalid"


def test_a_global_keyprefix_applies_only_to_the_redis_that_it_was_set_for():
    config = {"broker_url": "redis://a.invalid", "broker_transport_options": {"global_keyprefix": "shop:"}}
    assert runtime.store_for(app_with(**config)).keys.root == "shop:lockable:v1:"
    assert runtime.store_for(app_with(**config), "redis://a.invalid").keys.root == "lockable:v1:"
    assert runtime.store_for(app_with(**config, lockable_redis="redis://a.invalid")).keys.root == "lockable:v1:"


@pytest.mark.parametrize(
    "source",
    [
        "rediss://:p%40ss@h.invalid:7000/2?socket_timeout=5&ssl_cert_reqs=CERT_REQUIRED",
        {"url": " REDISS://:p%40ss@h.invalid:7000/2 ", "socket_timeout": "5", "password": None, "db": ""},
        {"HOST": "h.invalid ", "PORT": "7000", "DB": "2", "PASSWORD": "p@ss", "SSL": "True", "SOCKET_TIMEOUT": "5"},
    ],
)
def test_options_from_environment_strings_mean_what_they_say(source):
    options = options_of(source=source)
    expected = {"host": "h.invalid", "port": 7000, "db": 2, "password": "p@ss", "socket_timeout": 5}
    assert {name: options[name] for name in expected} == expected
    assert options["ssl_cert_reqs"] == "required"


def test_ssl_written_as_false_is_off():
    assert "ssl_cert_reqs" not in options_of(source={"host": "h.invalid", "ssl": "false"})


@pytest.mark.parametrize(
    "sentinels", ["a.invalid, [::1]:7000", ["a.invalid", "[::1]:7000"], [["a.invalid", "26379"], ("::1", 7000)]]
)
def test_sentinels_are_listed_in_any_usual_way(sentinels):
    pool = runtime.store_for(redis={"sentinels": sentinels, "master_name": "m"}).server.client.connection_pool
    listed = [client.connection_pool.connection_kwargs for client in pool.sentinel_manager.sentinels]
    assert [(each["host"], each["port"]) for each in listed] == [("a.invalid", 26379), ("::1", 7000)]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (f":{PASSWORD}@h.invalid:6379", "must start with"),
        (f"amqp://u:{PASSWORD}@h.invalid", "must start with"),
        (f"redis://:{PASSWORD}@h.invalid:port", "not a valid Redis URL"),
        (f"redis://:{PASSWORD}@h.invalid/cache", "not a valid Redis URL"),
        *((f"redis://:x@{PASSWORD}{mark}y@h.invalid", "percent-encode") for mark in "/?#"),
        (f"sentinel://:1;{PASSWORD}@h.invalid?master_name=m", "percent-encode"),
        (f"redis://:{PASSWORD}@", "names no server"),
        ({"host": None, "password": PASSWORD}, "names no server"),
        ({"host": "h.invalid", "port": PASSWORD}, "invalid port"),
        ({"host": "h.invalid", "pasword": PASSWORD}, "pasword"),
        ({"startup_nodes": "h.invalid", "pasword": PASSWORD}, "pasword"),
        (f"sentinel://:{PASSWORD}@h.invalid", "no master_name"),
        (f"redis+cluster://:{PASSWORD}@h.invalid/1", "only database 0"),
        (f"redis://:{PASSWORD}@h.invalid?ssl_ca_certs=ca.pem", "need a rediss://"),
        (f"redis+cluster://:{PASSWORD}@h.invalid?ssl_ca_certs=ca.pem", "need a rediss://"),
        (f"rediss://:{PASSWORD}@h.invalid?ssl_cert_reqs=requierd", "invalid ssl_cert_reqs"),
        (f"redis://:{PASSWORD}@h.invalid".encode(), "not builtins.bytes"),
    ],
)
def test_a_wrong_source_is_refused_by_name_and_without_its_password(source, cause):
    for name, use in {
        "lockable_redis": lambda: runtime.settings_for(app_with(lockable_redis=source)),
        "set_redis": lambda: set_redis(source),
        "redis=": lambda: runtime.store_for(redis=source),
    }.items():
        with pytest.raises(ConfigurationError, match=f"{name}.*{cause}") as caught:
            use()
        assert PASSWORD not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("setting", ["broker_url", "result_backend"])
def test_a_malformed_url_of_celerys_is_refused_by_name_and_without_its_password(setting):
    app = app_with(**{setting: f"redis://:{PASSWORD}/@h.invalid"})
    with pytest.raises(ConfigurationError, match=f"{setting}.*percent-encode") as caught:
        runtime.store_for(app)
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


def test_no_repr_has_the_password():
    app = app_with(lockable_redis=(url := f"redis://:{PASSWORD}@h.invalid"))
    store = runtime.store_for(app)
    assert PASSWORD not in repr([store, store.settings, store.server.client, Lock("k", redis=url)])


def test_a_client_made_for_each_request_costs_no_thread_or_connection(redis_server):
    def use():
        pool = redis.BlockingConnectionPool(host="127.0.0.1", port=redis_server.port)
        with Lock("k", redis=redis.Redis(connection_pool=pool)):
            return runtime.store_for(redis=redis.Redis(connection_pool=pool)).renewer

    keeper, connections = use(), redis_server.redis.info()["total_connections_received"]
    assert {use() for _ in range(10)} == {keeper}
    assert redis_server.redis.info()["total_connections_received"] == connections


def test_clients_share_a_store_only_if_they_name_the_same_redis():
    def store(master="m", host="a.invalid", **options):
        return runtime.store_for(redis=Sentinel([(host, 26379)]).master_for(master, **options))

    assert store() is store()
    assert len({id(each) for each in (store(), store("other"), store(host="b.invalid"), store(db=1))}) == 4


def test_another_thread_finds_the_one_app_and_refuses_to_guess_among_several(redis_server):
    apps = [Celery(broker=redis_server.url, changes={"lockable_key_prefix": "shop"})]
    with ThreadPoolExecutor(1) as thread, Lock("k"):
        assert thread.submit(Lock("k").locked).result()
        apps.append(Celery(broker=redis_server.url))
        with pytest.raises(ConfigurationError, match="set_default"):
            thread.submit(Lock("k").locked).result()
        apps[0].set_default()
        assert thread.submit(Lock("k").locked).result()


def test_a_callable_written_inline_costs_no_thread(redis_server):
    stores = [runtime.store_for(redis=lambda: redis_server.redis) for _ in range(3)]
    assert len({store.renewer for store in stores}) == 1
