"""Private Redis deployments other than one plain server. Each is a context manager."""

import contextlib
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import redis

from tests.support.processes import Process, RedisServer, find_program, free_port
from tests.support.waiting import wait_for

#: Every server here that has a password has this one, so that tests can look for it in logs and errors.
PASSWORD = "hunter2"
MANUAL = Path(__file__).parents[2] / "docs" / "redis.md"


@contextlib.contextmanager
def running(process):
    try:
        yield process
    finally:
        process.teardown()


def require_password(server):
    server.redis.config_set("requirepass", PASSWORD)
    server.redis = redis.Redis("127.0.0.1", server.port, password=PASSWORD)


def add_user(server, name, rules):
    """Return the user's URL."""
    server.redis.execute_command("ACL", "SETUSER", name, "on", f">{PASSWORD}", *rules.split())
    return server.url.replace("//", f"//{name}:{PASSWORD}@")


def documented_acl_rules():
    return re.search(r"^ACL SETUSER lockable on >\S+ (.*)$", MANUAL.read_text(), re.MULTILINE)[1]


def make_certificates(directory):
    """A private CA, a certificate from it for 127.0.0.1, and a CA that signed nothing."""
    openssl, directory = find_program("openssl"), Path(directory)
    (directory / "empty.cnf").write_text("[req]\ndistinguished_name=dn\n[dn]\n")

    def make(name, *options):
        new = ["req", "-x509", "-config", "empty.cnf", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.crt"]
        subprocess.run([openssl, *new, *files, *options], cwd=directory, check=True, capture_output=True)
        return str(directory / f"{name}.crt")

    identifier = ["-addext", "subjectKeyIdentifier=hash"]
    authority = [*identifier, "-addext", "basicConstraints=critical,CA:TRUE", "-addext", "keyUsage=keyCertSign"]
    leaf = [*identifier, "-addext", "subjectAltName=IP:127.0.0.1", "-addext", "authorityKeyIdentifier=keyid"]
    return SimpleNamespace(
        ca=make("ca", *authority),
        stranger=make("stranger", *authority),
        cert=make("server", *leaf, "-CA", "ca.crt", "-CAkey", "ca.key"),
        key=str(directory / "server.key"),
    )


@contextlib.contextmanager
def tls_server(directory, *options):
    """``tls_port`` speaks TLS. The plain port is for the test to look in."""
    files, port = make_certificates(directory), free_port()
    tls = ["--tls-port", port, "--tls-cert-file", files.cert, "--tls-key-file", files.key]
    tls += ["--tls-ca-cert-file", files.ca, "--tls-auth-clients", "no"]
    with running(RedisServer(directory, *tls, *options)) as server:
        server.tls_port, server.certificates = port, files
        yield server


@contextlib.contextmanager
def socket_server(directory):
    with tempfile.TemporaryDirectory() as short:  # a socket's path has about 100 characters
        path = f"{short}/redis.sock"
        with running(RedisServer(directory, "--unixsocket", path)) as server:
            server.socket = path
            yield server


def cluster_options():
    bus = free_port()
    return ["--cluster-enabled", "yes", "--cluster-port", bus, "--cluster-config-file", f"nodes-{bus}.conf"]


def form_cluster(nodes):
    for index, node in enumerate(nodes):
        first, last = (16384 * end // len(nodes) for end in (index, index + 1))
        node.redis.execute_command("CLUSTER", "ADDSLOTSRANGE", first, last - 1)
        node.redis.execute_command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
    for index, node in enumerate(nodes):
        bus = node.redis.config_get("cluster-port")["cluster-port"]
        for earlier in nodes[:index]:
            earlier.redis.execute_command("CLUSTER", "MEET", "127.0.0.1", node.port, bus)
    wait_for_cluster(nodes)


def wait_for_cluster(nodes):
    wait_for(lambda: all(node.redis.cluster("INFO")["cluster_state"] == "ok" for node in nodes), what="the Cluster")


@contextlib.contextmanager
def cluster(directory):
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(running(RedisServer(directory, *cluster_options()))) for _ in range(3)]
        form_cluster(nodes)
        url = ";".join(f"redis+cluster://127.0.0.1:{node.port}" for node in nodes)
        yield SimpleNamespace(nodes=nodes, url=url)


class Sentinels:
    """A primary, a replica and a Sentinel, all with a password. The URL first lists a Sentinel that is down."""

    def __init__(self, directory, stack):
        options = ["--masterauth", PASSWORD, "--repl-diskless-sync-delay", 0]
        self.primary, self.replica = (
            stack.enter_context(running(RedisServer(Path(directory) / name, *options))) for name in ("a", "b")
        )
        for server in (self.primary, self.replica):
            require_password(server)
        self.replica.redis.replicaof("127.0.0.1", self.primary.port)
        wait_for(lambda: self.replica.redis.info()["master_link_status"] == "up", what="the replica")
        self.port = free_port()
        self.addresses = [("127.0.0.1", free_port()), ("127.0.0.1", self.port)]
        self.url = ";".join(f"sentinel://:{PASSWORD}@{host}:{port}/1" for host, port in self.addresses)
        self.options = {"master_name": "main", "sentinel_kwargs": {"password": PASSWORD}}
        config = Path(directory) / "sentinel.conf"
        config.write_text(
            f"bind 127.0.0.1\nport {self.port}\nrequirepass {PASSWORD}\n"
            f"sentinel monitor main 127.0.0.1 {self.primary.port} 1\nsentinel auth-pass main {PASSWORD}\n"
            "sentinel down-after-milliseconds main 1500\nsentinel failover-timeout main 3000\n"
        )
        command = [self.primary.popen.args[0], config, "--sentinel"]
        self.sentinel = stack.enter_context(running(Process("sentinel", command, directory)))
        self.sentinel.wait_for_log("+slave")

    def fail_over(self, fault="kill"):
        """Nothing written so far is lost."""
        pipeline = self.primary.redis.pipeline(transaction=False)
        assert pipeline.set("replicated", 1).wait(1, 20_000).execute()[1] == 1
        getattr(self.primary, fault)()
        self.sentinel.wait_for_log("+switch-master")

    def hand_over(self):
        """A planned failover, which the old primary hears of only some seconds later."""
        client = redis.Redis("127.0.0.1", self.port, password=PASSWORD)

        def accepted():
            with contextlib.suppress(redis.ResponseError):  # Sentinel has not looked at the replica yet
                return client.execute_command("SENTINEL", "FAILOVER", "main")

        wait_for(accepted, what="Sentinel to begin the failover")
        self.sentinel.wait_for_log("+switch-master")


@contextlib.contextmanager
def sentinels(directory):
    with contextlib.ExitStack() as stack:
        yield Sentinels(directory, stack)
