"""The servers of each set-up."""

import contextlib
import random
import time

import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from tests.faults.workload import SECOND_FLEET, SERIAL_QUEUES, SERIAL_TIMEOUT, TIME_LIMIT, VISIBILITY
from tests.support.processes import RedisServer
from tests.support.proxy import Proxy
from tests.support.rabbit import Rabbit4Server, RabbitServer, quorum_queue
from tests.support.site import POOLS
from tests.support.topologies import (
    PASSWORD,
    cluster,
    cluster_options,
    form_cluster,
    require_password,
    sentinels,
    wait_for_cluster,
)
from tests.support.waiting import wait_for

QUEUES = ["celery", *SERIAL_QUEUES, SECOND_FLEET]
#: For how many seconds a replica gets no writes before its primary dies.
LAG = 0.3
#: The package waits for a replica for a second. After that, or while it has seen none, it may go on alone for a few.
_TOO_LONG, _UNTIL_IT_WAITS_AGAIN = 0.8, 4
#: More bytes than the sockets between a primary and its replica can hold.
_CLOG = 16_000_000
#: The large write, and the one behind it. On a Cluster, their hash tag takes them to the scheduler's node.
_CLOG_KEY, _MISSED_KEY = "clog{scheduler}", "missed{scheduler}"

_DURABLE = ("--appendonly", "yes", "--appendfsync", "no", "--auto-aof-rewrite-min-size", "8mb")


class Servers(contextlib.ExitStack):
    """``redis`` holds the locks, and ``broker_link`` is what drops the broker's connections.

    On a Cluster, ``redis`` is the scheduler's node, and ``other_nodes`` have a share of the task locks and objects.
    """

    def __init__(self, directory, seed):
        super().__init__()
        self.directory, self._seed = directory, seed
        #: Celery's settings.
        self.config = {}
        #: The workers that can be cut off from Redis, by pool. Relaying them all would cost too much processor time.
        self.links = {}
        self.other_nodes, self._failovers = [], 0

    def start_servers(self, setup):
        self.backend = self._redis("results")
        SETUPS[setup](self)
        self.config["result_backend"] = self.backend.url

    def own(self, thing):
        self.callback(thing.teardown)
        return thing

    def _redis(self, name, *options):
        return self.own(RedisServer(self.directory / name, *_DURABLE, *options))

    def _one_redis(self):
        self.redis = self._redis("redis")
        self.links = {pool: self.own(Proxy(self.redis)) for pool in random.Random(self._seed).sample(POOLS, 2)}
        self.config["lockable_redis"] = self.redis.url

    def _redis_broker(self, server):
        self.broker_name, self.broker, self.broker_link = "redis", server, server
        options = {"visibility_timeout": VISIBILITY, "unacked_mutex_expire": 1}
        self.config |= {"broker_url": server.url, "broker_transport_options": options}

    def _rabbit_broker(self, server, entrance):
        self.broker_name, self.broker, self.broker_link = "rabbitmq", server, self.own(Proxy(entrance))
        # Without confirmations, Celery loses what it sends into a dead connection.
        self.config |= {"broker_url": self.broker_link.url, "broker_transport_options": {"confirm_publish": True}}

    def start_redis(self):
        self._one_redis()
        self._redis_broker(self.redis)

    def start_with_interventions(self):
        self.start_rabbitmq()
        self.config |= {"has_interventions": True, SERIAL_TIMEOUT: TIME_LIMIT}

    def start_rabbitmq(self):
        self._one_redis()
        server = self.own(RabbitServer(self.directory / "rabbit"))
        self._rabbit_broker(server, server)

    def start_rabbitmq4(self):
        self._one_redis()
        server = self.own(Rabbit4Server(self.directory / "rabbit"))
        self.config |= server.tls | {"task_queues": [quorum_queue(name) for name in QUEUES]}
        self._rabbit_broker(server, server.tls_entrance)

    def start_sentinel(self):
        self._group = self.enter_context(sentinels(self.directory / "sentinel"))
        self.redis, self._replica = self._group.primary, self._group.replica
        self.config["lockable_redis"] = {"url": self._group.url.replace("/1;", "/0;")[:-1] + "0", **self._group.options}
        self._redis_broker(self._redis("broker"))

    def start_cluster(self):
        nodes = [self._redis(f"node-{number}", *cluster_options()) for number in range(3)]
        form_cluster(nodes)
        self.config["lockable_redis"] = ";".join(f"redis+cluster://127.0.0.1:{node.port}" for node in nodes)
        self.redis = nodes.pop(key_slot(b"{scheduler}") * len(nodes) // REDIS_CLUSTER_HASH_SLOTS)
        self.other_nodes = nodes
        self._redis_broker(self._redis("broker"))

    def start_cluster_with_a_replica(self):
        group = self.enter_context(cluster(self.directory / "cluster", "--cluster-node-timeout", 1500))
        self.config["lockable_redis"], self.redis = group.url, group.owner("{scheduler}")
        self.other_nodes = [node for node in group.nodes if node is not self.redis]
        self._replica = group.add_replica(self.redis)
        self._redis_broker(self._redis("broker"))

    def fail_over(self):
        """Kill the primary after its replica has missed some writes, and wait until the replica is the primary."""
        old, new = self.redis, self._replica
        while not self._let_the_replica_fall_behind():  # the machine has held this process up
            new.thaw()
            old.redis.delete(_CLOG_KEY, _MISSED_KEY)
            time.sleep(_UNTIL_IT_WAITS_AGAIN)
        old.kill()
        old.teardown()
        new.thaw()
        self._failovers += 1
        if self.other_nodes:
            wait_for(lambda: new.redis.info()["role"] == "master", 60, what="the replica to win its election")
            wait_for_cluster([new, *self.other_nodes])
        else:
            self._group.sentinel.wait_for_log("+switch-master", self._failovers)
        assert not new.redis.exists(_MISSED_KEY), "the failover lost no write"
        self.redis, self._replica = new, old

    def _let_the_replica_fall_behind(self):
        """It stays connected, and writes wait in the primary behind a large one. Return whether that was quick."""
        since = time.monotonic()
        self._replica.freeze()
        self.redis.redis.set(_CLOG_KEY, bytes(_CLOG))
        self.redis.redis.set(_MISSED_KEY, self._failovers)
        time.sleep(LAG)
        return time.monotonic() < since + _TOO_LONG

    def replace_replica(self):
        """The old primary comes back, and follows the new one. In a Cluster it does that by itself."""
        replica = self._replica
        replica.start()
        if not self.other_nodes:
            self._bring_back_under_sentinel(replica)
        wait_for(lambda: replica.redis.info().get("master_link_status") == "up", 60, what="the new replica")
        time.sleep(_UNTIL_IT_WAITS_AGAIN / 2)  # each process looks for it once a second

    def _bring_back_under_sentinel(self, replica):
        replica.redis = redis.Redis("127.0.0.1", replica.port)
        require_password(replica)
        replica.redis.replicaof("127.0.0.1", self.redis.port)
        with contextlib.closing(redis.Redis("127.0.0.1", self._group.port, password=PASSWORD)) as sentinel:

            def is_ready():
                (seen,) = sentinel.sentinel_slaves("main")
                return seen["flags"] == "slave" and seen["master-link-status"] == "ok"

            wait_for(is_ready, 60, what="Sentinel to see the new replica")


SETUPS = {
    "redis": Servers.start_redis,
    "rabbitmq": Servers.start_rabbitmq,
    "rabbitmq4": Servers.start_rabbitmq4,
    "sentinel": Servers.start_sentinel,
    "cluster": Servers.start_cluster,
    "cluster-replica": Servers.start_cluster_with_a_replica,
    "interventions": Servers.start_with_interventions,
    "upgrade": Servers.start_redis,
}
