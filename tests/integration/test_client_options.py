"""redis-py's options mean what its documentation says, and no password reaches Celery's reports."""

import asyncio
import contextlib
import time
from functools import partial

import kombu
import pytest
import redis
from celery import Celery

from celery_lockable import ConfigurationError, Lock, aio, runtime
from celery_lockable.objects import Counter
from tests.support import topologies
from tests.support.proxy import Proxy
from tests.support.topologies import PASSWORD


class Provider(redis.CredentialProvider):
    password = PASSWORD

    def get_credentials(self):
        return "default", self.password


class Streaming(Provider, getattr(redis.credentials, "StreamingCredentialProvider", object)):
    """As redis-py's own, it has room for one callback."""

    callback = "the user's"

    def on_next(self, callback):
        self.callback = callback

    on_error = on_next

    def is_streaming(self):
        return True


class ForgetfulProxy(Proxy):
    forgotten = ()

    def forget_connections(self):
        """As a firewall does with idle connections: nothing more passes on them, and nobody is told."""
        self.forgotten = list(self._sockets)

    def _relay(self, source, sink):
        with contextlib.suppress(OSError):
            while (data := source.recv(65536)) and source not in self.forgotten:
                sink.sendall(data)


@pytest.fixture
def provider_name(monkeypatch):
    monkeypatch.setattr(topologies, "Provider", Provider, raising=False)  # pytest's name for this module has no import
    return "tests.support.topologies.Provider"


@pytest.mark.skipif(kombu.VERSION < (5, 6), reason="kombu has credential_provider from 5.6 on")
def test_a_broker_with_a_credential_provider_keeps_its_connection(redis_server, provider_name):
    topologies.require_password(redis_server)
    app = Celery(set_as_current=False, broker=f"{redis_server.url}?credential_provider={provider_name}")
    runtime.broker_server(app).execute(("PING",))
    before = redis_server.redis.info()["total_connections_received"]
    for _ in range(10):
        runtime.broker_server(app).execute(("PING",))
    assert redis_server.redis.info()["total_connections_received"] == before


def test_a_url_of_ours_can_name_a_credential_provider(redis_server, provider_name):
    topologies.require_password(redis_server)
    assert not Lock("k", redis=f"{redis_server.url}?credential_provider={provider_name}").locked()
    with pytest.raises(ConfigurationError, match="credential_provider"):
        Lock("k", redis=f"{redis_server.url}?credential_provider={provider_name}x").locked()


def test_a_streaming_provider_keeps_its_callback_and_its_next_password_is_used(tmp_path, redis_server):
    with topologies.running(topologies.RedisServer(tmp_path, *topologies.cluster_options())) as node:
        node.redis.config_set("cluster-announce-ip", "127.0.0.1")
        topologies.form_cluster([node])
        for server, url in ((redis_server, redis_server.url), (node, f"redis+cluster://127.0.0.1:{node.port}")):
            topologies.require_password(server)
            source = {"url": url, "credential_provider": (provider := Streaming())}
            with Lock("k", redis=source):
                provider.password = "the next"
                server.redis.config_set("requirepass", provider.password)
                server.drop_connections()  # as a server does when a token expires
            assert provider.callback == "the user's"


@pytest.mark.parametrize("setting", ["lockable_redis", "broker_url"])
def test_a_health_check_replaces_a_connection_that_died_in_silence(redis_server, setting, monkeypatch):
    monkeypatch.setattr("celery_lockable.store.clients.TIMEOUT", 0.5)
    with topologies.running(ForgetfulProxy(redis_server)) as proxy:
        options = {"health_check_interval": 1}
        if setting == "broker_url":
            Celery(broker=proxy.url, broker_transport_options=options)
        else:
            Celery(lockable_redis={"url": proxy.url, **options})
        counter, lock = Counter("c"), Lock("k")
        assert (counter.increment(), lock.locked()) == (1, False)
        proxy.forget_connections()
        time.sleep(1.1)
        assert (counter.increment(), lock.locked()) == (2, False)


@pytest.mark.parametrize("name", ["lockable_redis", "CELERY_LOCKABLE_REDIS"])
def test_celery_hides_lockable_redis_when_it_prints_its_settings(name):
    url = f"redis://:{PASSWORD}@127.0.0.1:1"
    for source in (url, {"url": url}, redis.Redis.from_url(url), partial(redis.Redis, password=PASSWORD)):
        app = Celery(set_as_current=False, broker="memory://")
        app.config_from_object({name: source}, namespace="CELERY" if name.isupper() else None)
        for printed in (app.conf.humanize(), app.bugreport()):
            assert name in printed and PASSWORD not in printed
        assert app.conf.table(censored=False)[name] == source


class InheritsTheRest(redis.CredentialProvider):
    async def get_credentials_async(self):
        return "default", PASSWORD


class HasNothingElse:
    get_credentials_async = InheritsTheRest.get_credentials_async


class AwaitsInThePlainMethod(redis.CredentialProvider):
    get_credentials = InheritsTheRest.get_credentials_async


@pytest.mark.parametrize("provider", [InheritsTheRest, HasNothingElse, AwaitsInThePlainMethod])
def test_a_provider_that_works_only_with_asyncio_is_named_as_the_cause(redis_server, provider):
    address = {"host": "127.0.0.1", "port": redis_server.port, "credential_provider": provider()}
    cluster = {"url": f"redis+cluster://127.0.0.1:{redis_server.port}", "credential_provider": provider()}
    for source in (address, cluster, redis.asyncio.Redis(**address)):
        cause = f"{provider.__name__} has no synchronous get_credentials"
        with pytest.raises(ConfigurationError, match=cause):
            Lock("k", redis=source).locked()
        with pytest.raises(ConfigurationError, match=cause):
            asyncio.run(aio.Lock("k", redis=source).locked())
