"""Real RabbitMQ nodes on free loopback ports."""

import os
import shutil
import ssl
from pathlib import Path
from types import SimpleNamespace

import kombu
import pytest

from tests.support.processes import Process, find_program, free_port
from tests.support.topologies import make_certificates
from tests.support.waiting import wait_for

QUORUM = {"x-queue-type": "quorum"}


def quorum_queue(name, arguments=None):
    return kombu.Queue(name, kombu.Exchange(name), name, queue_arguments=QUORUM | (arguments or {}))


class RabbitServer(Process):
    """A RabbitMQ node with its own epmd. ``RABBITMQ_SERVER`` names another program than Debian's.

    ``settings`` are lines for rabbitmq.conf.
    """

    def __init__(self, directory, *settings, program=None):
        self.port = free_port()
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}//"
        directory = Path(directory)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "plugins").write_text("[].")
        lines = ["distribution.listener.interface = 127.0.0.1", *settings]
        (directory / "rabbitmq.conf").write_text("".join(f"{line}\n" for line in lines))
        program = program or find_program(
            os.environ.get("RABBITMQ_SERVER"), "/usr/lib/rabbitmq/bin/rabbitmq-server", "rabbitmq-server"
        )
        path = f"{Path(program).parent}{os.pathsep}{os.environ['PATH']}"
        env = {
            "PATH": path,
            "HOME": str(directory),
            "RABBITMQ_NODENAME": f"rabbit{self.port}@localhost",
            "RABBITMQ_NODE_IP_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODE_PORT": str(self.port),
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONFIG_FILE": str(directory / "rabbitmq.conf"),
            "RABBITMQ_MNESIA_BASE": str(directory / "data"),
            "RABBITMQ_LOG_BASE": str(directory / "log"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(directory / "plugins"),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 1:1 +sbwt none +sbwtdcpu none +sbwtdio none -start_epmd false",
            "RABBITMQ_SERVER_START_ARGS": "-rabbit channel_tick_interval 500",  # how often consumer_timeout is checked
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(free_port()),
        }
        self.epmd = Process("epmd", [shutil.which("epmd", path=path)], directory, env)
        super().__init__(f"rabbit-{self.port}", [program], directory, env)

    def start(self):
        super().start()
        try:  # nodes that start side by side on a busy machine can take minutes
            wait_for(self._accepts, 300, what="RabbitMQ to start")
        except BaseException:
            self.teardown()
            raise

    def _accepts(self):
        assert self.status == "running", self.logs()
        connection = self._connection()
        try:
            return connection.connect()
        except (OSError, *connection.connection_errors, kombu.exceptions.OperationalError):
            return False
        finally:
            connection.release()

    def _connection(self):
        return kombu.Connection(self.url, connect_timeout=5)

    @property
    def celeryconfig(self):
        return {"url": self.url, "host_url": self.url}

    def stop(self):
        """Shut down in good order, as for an upgrade."""
        self.kill("SIGTERM")
        self.wait()

    def restart(self, timeout=None):
        super().teardown()
        self.start()

    def teardown(self):
        super().teardown()
        self.epmd.teardown()


class Rabbit4Server(RabbitServer):
    """The RabbitMQ 4 that ``RABBITMQ4_SERVER`` names. Celery's settings in ``tls`` lead to its TLS port."""

    def __init__(self, directory, *settings):
        if not (program := os.environ.get("RABBITMQ4_SERVER")):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("RABBITMQ4_SERVER does not name RabbitMQ 4's server")
        program = find_program(program)
        Path(directory).mkdir(parents=True, exist_ok=True)
        files, port = make_certificates(directory), free_port()
        self.tls = {
            "broker_url": f"amqps://guest:guest@127.0.0.1:{port}//",
            "broker_use_ssl": {"ca_certs": files.ca, "cert_reqs": ssl.CERT_REQUIRED},
            "broker_connection_timeout": 30,  # on a busy machine a handshake can outlast Celery's 4 s
        }
        #: For a Proxy.
        self.tls_entrance = SimpleNamespace(port=port, url=self.tls["broker_url"])
        listener = [
            f"listeners.ssl.1 = 127.0.0.1:{port}",
            f"ssl_options.certfile = {files.cert}",
            f"ssl_options.keyfile = {files.key}",
            "ssl_options.verify = verify_none",
        ]
        super().__init__(directory, *listener, *settings, program=program)

    def _connection(self):
        """The first TLS handshake after a start is several times slower than the rest, so no test should make it."""
        return kombu.Connection(self.tls["broker_url"], ssl=self.tls["broker_use_ssl"], connect_timeout=30)
