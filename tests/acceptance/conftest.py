"""pytest-celery's ``celery_setup``, over private processes in place of Docker.

A test starts its own workers. To run on RabbitMQ too, it parametrizes ``broker``.
"""

import pytest
from pytest_celery import CeleryTestBackend, CeleryTestBroker, CeleryTestSetup, CeleryTestWorker, CeleryWorkerCluster

from tests.support.proxy import Proxy
from tests.support.rabbit import RabbitServer
from tests.support.site import Site
from tests.support.waiting import wait_for


class Workers(CeleryWorkerCluster):
    """Whichever processes the site has started so far."""

    def __init__(self, site):
        self.site = site

    @property
    def nodes(self):
        return tuple(CeleryTestWorker(process, self.site.app) for process in self.site.processes)


class Setup(CeleryTestSetup):
    """It also has all that a Site has."""

    def __getattr__(self, name):
        return getattr(self.worker_cluster.site, name)

    @property
    def tasks(self):
        return self.app.tasks

    @property
    def redis(self):
        """The server that holds results and, unless the test says otherwise, locks."""
        return self.backend.container

    def no_keys_left(self):
        wait_for(lambda: not self.redis.our_keys(), what="every key of ours to go")


@pytest.fixture(scope="session")
def rabbit_server(tmp_path_factory):
    server = RabbitServer(tmp_path_factory.mktemp("rabbit"))
    yield server
    server.teardown()


@pytest.fixture
def broker():
    return "redis"


@pytest.fixture
def celery_broker(request, broker):
    return CeleryTestBroker(request.getfixturevalue({"redis": "redis_server", "rabbitmq": "rabbit_server"}[broker]))


@pytest.fixture
def celery_backend(redis_server):
    return CeleryTestBackend(redis_server)


@pytest.fixture
def celery_worker_cluster(tmp_path, celery_setup_config):
    site = Site(tmp_path, **celery_setup_config)
    site.app.set_current()
    yield Workers(site)
    site.teardown()
    logs = {process.name: process.logs() for process in site.processes}
    for name, log in logs.items():
        print(f"----- {name} -----\n{log[-6000:]}")
    assert not [name for name, log in logs.items() if "met an unexpected error" in log]


@pytest.fixture
def celery_setup_app(celery_worker_cluster):
    return celery_worker_cluster.site.app


@pytest.fixture
def celery_setup_cls():
    return Setup


@pytest.fixture
def proxy_to():
    proxies = []
    yield lambda server: proxies.append(Proxy(server)) or proxies[-1]
    for proxy in proxies:
        proxy.teardown()
