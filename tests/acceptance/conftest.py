"""pytest-celery's ``celery_setup``, over private processes in place of Docker.

A test starts its own workers. To run on RabbitMQ too, it parametrizes ``broker``:

    rabbitmq    the system's RabbitMQ, with classic queues
    rabbitmq4   RabbitMQ 4, with classic queues
    quorum      RabbitMQ 4, where the default queue and each that Celery creates is a quorum queue
    tls         as rabbitmq4, over TLS
"""

from functools import partial

import pytest
from pytest_celery import CeleryTestBackend, CeleryTestBroker, CeleryTestSetup, CeleryTestWorker, CeleryWorkerCluster

from tests.support import second_call_tasks
from tests.support.limited_tasks import APP as LIMITED_APP
from tests.support.limited_tasks import add_limited_tasks
from tests.support.proxy import Proxy
from tests.support.rabbit import Rabbit4Server, RabbitServer
from tests.support.site import Site
from tests.support.waiting import wait_for

SERVERS = {"redis": "redis_server", "rabbitmq": "rabbit_server"}
SERVERS |= dict.fromkeys(("rabbitmq4", "quorum", "tls"), "rabbit4_server")

QUORUM_SETTINGS = {
    "task_default_queue_type": "quorum",
    "task_create_missing_queue_type": "quorum",
    "broker_transport_options": {"confirm_publish": True},
}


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

    def no_keys_left(self, *, but_for_cancels=False):
        left = []

        def are_gone():
            left[:] = self.redis.our_keys(but_for_cancels=but_for_cancels)
            return not left

        wait_for(are_gone, what=left)


@pytest.fixture(scope="session")
def rabbit_server(tmp_path_factory):
    server = RabbitServer(tmp_path_factory.mktemp("rabbit"))
    yield server
    server.teardown()


@pytest.fixture(scope="session")
def rabbit4_server(tmp_path_factory):
    server = Rabbit4Server(tmp_path_factory.mktemp("rabbit4"))
    yield server
    server.teardown()


@pytest.fixture
def broker():
    return "redis"


@pytest.fixture
def celery_broker(request, broker):
    return CeleryTestBroker(request.getfixturevalue(SERVERS[broker]))


@pytest.fixture
def celery_backend(redis_server):
    return CeleryTestBackend(redis_server)


@pytest.fixture
def celery_worker_cluster(tmp_path, celery_setup_config, broker, celery_broker):
    extra = QUORUM_SETTINGS if broker == "quorum" else celery_broker.container.tls if broker == "tls" else {}
    site = Site(tmp_path, **celery_setup_config | extra)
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


@pytest.fixture
def limited(celery_setup):
    """A site whose producer and workers have the tasks of ``limited_tasks``."""
    site = celery_setup.worker_cluster.site
    add_limited_tasks(site.app, site.directory)
    site.start_worker = partial(site.start_worker, app=LIMITED_APP)
    return celery_setup


@pytest.fixture
def second(celery_setup):
    """A site whose producer and workers have the tasks of ``second_call_tasks`` and ``limited_tasks``."""
    site = celery_setup.worker_cluster.site
    add_limited_tasks(site.app, site.directory)
    second_call_tasks.add_to_site(site)
    return celery_setup
