"""Private Redis deployments other than one plain server. Each is a context manager."""

import contextlib
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import redis
from redis.crc import key_slot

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


class Cluster:
    """Three primaries, in ``nodes``. More nodes can join, as replicas or to be given slots."""

    def __init__(self, directory, stack, options):
        self._directory, self._stack, self._options = directory, stack, ["--repl-diskless-sync-delay", 0, *options]
        self.nodes = [self._start() for _ in range(3)]
        form_cluster(self.nodes)
        self.url = ";".join(f"redis+cluster://127.0.0.1:{node.port}" for node in self.nodes)

    def _start(self):
        return self._stack.enter_context(running(RedisServer(self._directory, *cluster_options(), *self._options)))

    def _wait_until_all_say(self, text):
        def said():
            return all(text in _command(node, "NODES").decode() for node in self.nodes)

        wait_for(said, what=f"every node to list {text!r}")

    def add_node(self):
        new = self._start()
        for node in self.nodes:
            _command(new, "MEET", "127.0.0.1", node.port, node.redis.config_get("cluster-port")["cluster-port"])
        self.nodes.append(new)
        for node in self.nodes:
            self._wait_until_all_say(_id(node))
        wait_for_cluster(self.nodes)
        return new

    def add_replica(self, primary):
        replica = self.add_node()
        _command(replica, "REPLICATE", _id(primary))
        wait_for(lambda: replica.redis.info().get("master_link_status") == "up", what="the replica")
        self._wait_until_all_say(f"slave {_id(primary)}")
        return replica

    def owner(self, key):
        slot = key_slot(key.encode())
        port = next(node[1] for first, last, node, *_ in _command(self.nodes[0], "SLOTS") if first <= slot <= last)
        return next(node for node in self.nodes if node.port == port)

    @contextlib.contextmanager
    def moving(self, key, target):
        """Move the key's slot, as ``redis-cli --cluster reshard`` does. The function that it yields moves one key."""
        slot, source = key_slot(key.encode()), self.owner(key)

        def move_one():
            keys = _command(source, "GETKEYSINSLOT", slot, 1)
            return keys and source.redis.migrate("127.0.0.1", target.port, keys, 0, 10_000)

        _command(target, "SETSLOT", slot, "IMPORTING", _id(source))
        _command(source, "SETSLOT", slot, "MIGRATING", _id(target))
        yield move_one
        while move_one():
            pass
        for node in dict.fromkeys([target, source, *self.nodes]):
            with contextlib.suppress(redis.ResponseError):  # a replica hears it from the others
                _command(node, "SETSLOT", slot, "NODE", _id(target))


def _command(node, *arguments):
    """A CLUSTER command's reply, as the server sent it."""
    with contextlib.closing(redis.Redis("127.0.0.1", node.port, protocol=2)) as client:
        return client.execute_command("CLUSTER", *arguments)


def _id(node):
    return _command(node, "MYID").decode()


@contextlib.contextmanager
def cluster(directory, *options):
    with contextlib.ExitStack() as stack:
        yield Cluster(directory, stack, options)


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


@contextlib.contextmanager
def tls_sentinel(directory):
    """A primary and its Sentinel, which clients reach by TLS alone."""
    with tls_server(directory) as primary:
        require_password(primary)
        files, port, config = primary.certificates, free_port(), Path(directory) / "sentinel.conf"
        config.write_text(
            f"bind 127.0.0.1\nport 0\ntls-port {port}\ntls-replication yes\ntls-auth-clients no\n"
            f"tls-cert-file {files.cert}\ntls-key-file {files.key}\ntls-ca-cert-file {files.ca}\n"
            f"sentinel monitor main 127.0.0.1 {primary.tls_port} 1\nsentinel auth-pass main {PASSWORD}\n"
        )
        with running(Process("sentinel", [primary.popen.args[0], config, "--sentinel"], directory)) as sentinel:
            sentinel.wait_for_log("+monitor")
            ssl = {"ssl_ca_certs": files.ca, "ssl_cert_reqs": "required"}
            options = {"master_name": "main", "sentinel_kwargs": {"ssl": True, **ssl}}
            url = f"sentinel://:{PASSWORD}@127.0.0.1:{port}/1"
            yield SimpleNamespace(primary=primary, url=url, ssl=ssl, options=options)
